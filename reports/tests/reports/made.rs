//! Made-up runs whose figures can be worked out by hand.

use dryserve_sim::{Nanos, Outcome, Record, RunResult, Text, Workload, random};

/// A workload and what became of it.
#[derive(Default)]
pub struct MadeUpRun {
    pub workload: Workload,
    pub result: RunResult,
}

impl MadeUpRun {
    /// Adds a completed request with a 100-token prompt. It is scheduled when it starts.
    pub fn add(&mut self, [sent, start, first, end]: [f64; 4], output_tokens: u32) -> &mut Record {
        let prompt = self.workload.corpus.append(Text::EMPTY, 100);
        self.workload
            .push(Nanos::from_secs(sent), prompt, output_tokens);
        self.result.records.push(Record {
            sent: Nanos::from_secs(sent),
            first_token: Nanos::from_secs(first),
            end: Nanos::from_secs(end),
            queued_ms: ((start - sent) * 1e3) as f32,
            output_tokens,
            outcome: Outcome::Length,
            ..Record::default()
        });
        self.result.records.last_mut().unwrap()
    }

    /// One slot that serves each request in 100 ms, first come first served.
    pub fn one_slot(arrivals: impl IntoIterator<Item = f64>) -> Self {
        let mut run = Self::default();
        let mut free = 0.0f64;
        for sent in arrivals {
            let start = free.max(sent);
            free = start + 0.1;
            run.add([sent, start, free, free], 1);
        }
        run
    }
}

/// Poisson arrivals at `rate` for `seconds`.
pub fn poisson(rate: f64, seconds: f64, seed: u64) -> impl Iterator<Item = f64> {
    let gaps = (0..).map(move |i| -random::share(seed, i).ln() / rate);
    let times = gaps.scan(0.0, |now, gap| {
        *now += gap;
        Some(*now)
    });
    times.take_while(move |&now| now < seconds)
}
