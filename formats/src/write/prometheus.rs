//! Scrapes of vLLM's `/metrics` over simulated time, as one file with a timestamp on each value.

use std::io::{self, Write};

use dryserve_sim::{
    Arrival, Launch, Load, Nanos, Observer, Outcome, Phase, Record, RequestId, Update,
};

use super::{Export, Finished, entry};

/// Scrapes are a second apart, or as many doublings of that as keep them this few.
const MOST_SCRAPES: usize = 128;

/// vLLM's bucket bounds.
const TTFT: &[f64] = &[
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0,
    20.0, 40.0, 80.0, 160.0, 640.0, 2560.0,
];
const GAP: &[f64] = &[
    0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0,
    40.0, 80.0,
];
const REQUEST: &[f64] = &[
    0.3, 0.5, 0.8, 1.0, 1.5, 2.0, 2.5, 5.0, 10.0, 15.0, 20.0, 30.0, 40.0, 50.0, 60.0, 120.0, 240.0,
    480.0, 960.0, 1920.0, 7680.0,
];
const LENGTH: &[f64] = &[
    1., 2., 5., 10., 20., 50., 100., 200., 500., 1e3, 2e3, 5e3, 1e4, 2e4, 5e4, 1e5,
];
const BATCH: &[f64] = &[
    1., 8., 16., 32., 64., 128., 256., 512., 1024., 2048., 4096., 8192., 16384.,
];

#[derive(Clone, Copy)]
enum Counter {
    PromptTokens,
    GenerationTokens,
    Queries,
    Hits,
    Preemptions,
    Stop,
    Length,
    Abort,
}

/// The name, the help and any label of each [`Counter`].
const COUNTERS: [(&str, &str, &str); 8] = [
    (
        "prompt_tokens_total",
        "Prompt tokens, cached ones included.",
        "",
    ),
    ("generation_tokens_total", "Output tokens.", ""),
    (
        "prefix_cache_queries_total",
        "Tokens looked up in the prefix cache.",
        "",
    ),
    (
        "prefix_cache_hits_total",
        "Tokens found in the prefix cache.",
        "",
    ),
    ("num_preemptions_total", "Preemptions.", ""),
    (
        "request_success_total",
        "Requests that ended.",
        r#"finished_reason="stop","#,
    ),
    (
        "request_success_total",
        "Requests that ended.",
        r#"finished_reason="length","#,
    ),
    (
        "request_success_total",
        "Requests that ended.",
        r#"finished_reason="abort","#,
    ),
];

#[derive(Clone, Copy)]
enum Observed {
    Ttft,
    Itl,
    Tpot,
    E2el,
    Queue,
    Prompt,
    Generation,
    Iteration,
}

/// The name, the help and the bounds of each [`Observed`] quantity's histogram.
const HISTOGRAMS: [(&str, &str, &[f64]); 8] = [
    ("time_to_first_token_seconds", "Time to first token.", TTFT),
    (
        "inter_token_latency_seconds",
        "Gaps between a request's outputs.",
        GAP,
    ),
    (
        "request_time_per_output_token_seconds",
        "A request's mean time per output token.",
        GAP,
    ),
    (
        "e2e_request_latency_seconds",
        "End-to-end latency.",
        REQUEST,
    ),
    (
        "request_queue_time_seconds",
        "Time until a request is first scheduled.",
        REQUEST,
    ),
    ("request_prompt_tokens", "Prompt lengths.", LENGTH),
    ("request_generation_tokens", "Output lengths.", LENGTH),
    ("iteration_tokens_total", "Tokens in a step.", BATCH),
];

/// The name, the help and the value of each gauge.
type Gauge = (&'static str, &'static str, fn(Load) -> f64);
const GAUGES: [Gauge; 3] = [
    (
        "num_requests_running",
        "Requests that are admitted.",
        |load| load.running.into(),
    ),
    ("num_requests_waiting", "Requests that wait.", |load| {
        load.waiting.into()
    }),
    (
        "kv_cache_usage_perc",
        "The share of KV pages held, from 0 to 1.",
        |load| f64::from(load.total_pages - load.free_pages) / f64::from(load.total_pages.max(1)),
    ),
];

/// What one engine did between two scrapes.
#[derive(Debug, Clone, Default)]
struct Interval {
    counters: [u64; COUNTERS.len()],
    /// The sum of each histogram's values, and the count in each of its buckets.
    histograms: [(f64, [u64; TTFT.len() + 1]); HISTOGRAMS.len()],
    /// The load at the last launch, and when that batch ends.
    load: Option<(Load, Nanos)>,
}

impl Interval {
    fn count(&mut self, counter: Counter, amount: u32) {
        self.counters[counter as usize] += u64::from(amount);
    }

    fn observe(&mut self, quantity: Observed, value: f64) {
        let (sum, counts) = &mut self.histograms[quantity as usize];
        *sum += value;
        counts[HISTOGRAMS[quantity as usize]
            .2
            .partition_point(|&bound| bound < value)] += 1;
    }

    /// This interval and `next` as one.
    fn plus(mut self, next: &Self) -> Self {
        self.counters
            .iter_mut()
            .zip(next.counters)
            .for_each(|(sum, count)| *sum += count);
        for (ours, theirs) in self.histograms.iter_mut().zip(&next.histograms) {
            ours.0 += theirs.0;
            ours.1
                .iter_mut()
                .zip(theirs.1)
                .for_each(|(sum, count)| *sum += count);
        }
        Self {
            load: next.load.or(self.load),
            ..self
        }
    }
}

/// Gathers counters, and writes them when the run has ended. Each rank is an `engine`.
#[derive(Debug)]
pub struct Prometheus<W> {
    out: W,
    model_name: String,
    period: Nanos,
    ranks: usize,
    /// By engine, and then by time.
    intervals: Vec<Vec<Interval>>,
    /// By request: its prompt's length, and its rank.
    requests: Vec<(u32, u32)>,
    end: Nanos,
}

impl<W> Prometheus<W> {
    /// Scrapes with the label `model_name`, which will go to `out`.
    pub fn new(out: W, model_name: &str) -> Self {
        let model_name = model_name
            .replace('\\', r"\\")
            .replace('"', "\\\"")
            .replace('\n', r"\n");
        let (period, end) = (Nanos::from_secs(1.0), Nanos::ZERO);
        Self {
            out,
            model_name,
            period,
            ranks: 1,
            intervals: Vec::new(),
            requests: Vec::new(),
            end,
        }
    }

    fn at(&mut self, time: Nanos, replica: u32, rank: u32) -> &mut Interval {
        self.end = self.end.max(time);
        while time.0 / self.period.0 >= MOST_SCRAPES as u64 {
            for intervals in &mut self.intervals {
                let merged =
                    |pair: &[Interval]| pair.iter().fold(Interval::default(), Interval::plus);
                *intervals = intervals.chunks(2).map(merged).collect();
            }
            self.period = self.period * 2;
        }
        let engine = entry(
            &mut self.intervals,
            replica as usize * self.ranks + rank as usize,
        );
        entry(engine, (time.0 / self.period.0) as usize)
    }
}

impl<W> Observer for Prometheus<W> {
    fn on_arrival(&mut self, arrival: &Arrival<'_>) {
        entry(&mut self.requests, arrival.id as usize).0 = arrival.request.prompt_len;
    }

    fn on_schedule(&mut self, launch: &Launch<'_>) {
        self.ranks = self.ranks.max(launch.outputs.len());
        for (rank, output) in (0..).zip(launch.outputs) {
            for new in output
                .scheduled
                .iter()
                .filter(|entry| entry.phase == Phase::New)
            {
                let request = entry(&mut self.requests, new.id as usize);
                request.1 = rank;
                let prompt_len = request.0;
                let interval = self.at(launch.at, launch.replica, rank);
                interval.count(Counter::Queries, prompt_len);
                interval.count(Counter::Hits, new.num_computed_tokens);
            }
            let interval = self.at(launch.at, launch.replica, rank);
            interval.count(Counter::Preemptions, output.preempted_req_ids.len() as u32);
            if !output.scheduled.is_empty() {
                interval.observe(
                    Observed::Iteration,
                    output.total_num_scheduled_tokens.into(),
                );
            }
            if !launch.is_empty() {
                interval.load = Some((output.load, launch.end));
            }
        }
    }

    fn on_update(&mut self, update: &Update<'_>) {
        for batch in update.emitted.chunk_by(|a, b| a.rank == b.rank) {
            let interval = self.at(update.at, update.replica, batch[0].rank);
            for emitted in batch {
                interval.count(Counter::GenerationTokens, emitted.tokens);
                emitted
                    .gap
                    .inspect(|gap| interval.observe(Observed::Itl, gap.as_secs()));
            }
        }
    }

    fn on_finish(&mut self, id: RequestId, record: &Record) {
        let reason = match record.outcome {
            Outcome::Stop => Counter::Stop,
            Outcome::Length => Counter::Length,
            // vLLM has one finish reason for both.
            Outcome::Abort | Outcome::Dropped => Counter::Abort,
            Outcome::Unfinished | Outcome::Rejected(_) => {
                return self.end = self.end.max(record.end);
            }
        };
        let (prompt_len, rank) = *entry(&mut self.requests, id as usize);
        if let Some(ttft) = record.ttft() {
            let interval = self.at(record.first_token, record.replica.into(), rank);
            interval.count(Counter::PromptTokens, prompt_len);
            interval.observe(Observed::Ttft, ttft.as_secs());
        }
        let interval = self.at(record.end, record.replica.into(), rank);
        interval.count(reason, 1);
        if record.outcome.is_completed() {
            interval.observe(Observed::E2el, record.e2el().as_secs());
            interval.observe(Observed::Queue, f64::from(record.queued_ms) / 1e3);
            interval.observe(Observed::Prompt, prompt_len.into());
            interval.observe(Observed::Generation, record.output_tokens.into());
            record
                .tpot_ms()
                .inspect(|ms| interval.observe(Observed::Tpot, ms / 1e3));
        }
    }
}

/// One engine's totals at one time, in milliseconds.
type Scrape = (u64, Interval);

impl<W: Write> Export for Prometheus<W> {
    fn finish(mut self: Box<Self>, _: Finished<'_>) -> io::Result<()> {
        self.at(self.end, 0, 0);
        let (period_ms, last) = (self.period.0 / 1_000_000, self.end.0 / self.period.0);
        let end_ms = self.end.0.div_ceil(1_000_000).max(last * period_ms + 1);
        let scrapes_of = |intervals: Vec<Interval>| {
            let mut scrapes = vec![(0, Interval::default())];
            for index in 0..=last as usize {
                let totals = intervals
                    .get(index)
                    .into_iter()
                    .fold(scrapes[index].1.clone(), Interval::plus);
                scrapes.push((end_ms.min((index as u64 + 1) * period_ms), totals));
            }
            scrapes
        };
        let engines: Vec<Vec<Scrape>> = self.intervals.into_iter().map(scrapes_of).collect();
        let mut file = File {
            out: self.out,
            model_name: &self.model_name,
            engines: &engines,
            family: "",
        };
        file.write_metrics()
    }
}

/// The format wants all the values of a metric together.
struct File<'a, W> {
    out: W,
    model_name: &'a str,
    engines: &'a [Vec<Scrape>],
    /// The metric that is being written.
    family: &'static str,
}

impl<W: Write> File<'_, W> {
    fn write_metrics(&mut self) -> io::Result<()> {
        for (name, help, value) in GAUGES {
            self.start(name, "gauge", help)?;
            self.series("", "", |(ms, totals)| {
                let busy = totals.load.filter(|(_, until)| until.0 / 1_000_000 >= *ms);
                busy.map_or(0.0, |(load, _)| value(load))
            })?;
        }
        for (index, (name, help, label)) in COUNTERS.into_iter().enumerate() {
            self.start(name, "counter", help)?;
            self.series("", label, |(_, totals)| totals.counters[index] as f64)?;
        }
        for (index, (name, help, bounds)) in HISTOGRAMS.into_iter().enumerate() {
            self.start(name, "histogram", help)?;
            let up_to = |(_, totals): &Scrape, bucket: usize| {
                totals.histograms[index].1[..=bucket].iter().sum::<u64>() as f64
            };
            let labels = bounds
                .iter()
                .map(|bound| format!("{bound:?}"))
                .chain(["+Inf".to_owned()]);
            for (bucket, bound) in labels.enumerate() {
                self.series("_bucket", &format!("le=\"{bound}\","), |scrape| {
                    up_to(scrape, bucket)
                })?;
            }
            self.series("_count", "", |scrape| up_to(scrape, bounds.len()))?;
            self.series("_sum", "", |(_, totals)| totals.histograms[index].0)?;
        }
        Ok(())
    }

    fn start(&mut self, family: &'static str, kind: &str, help: &str) -> io::Result<()> {
        if std::mem::replace(&mut self.family, family) == family {
            return Ok(());
        }
        writeln!(
            self.out,
            "# HELP vllm:{family} {help}\n# TYPE vllm:{family} {kind}"
        )
    }

    fn series(
        &mut self,
        suffix: &str,
        label: &str,
        value: impl Fn(&Scrape) -> f64,
    ) -> io::Result<()> {
        let Self {
            family, model_name, ..
        } = *self;
        for (engine, scrapes) in self.engines.iter().enumerate() {
            let series = format!(
                r#"vllm:{family}{suffix}{{engine="{engine}",{label}model_name="{model_name}"}}"#
            );
            for scrape in scrapes {
                writeln!(self.out, "{series} {:?} {}", value(scrape), scrape.0)?;
            }
        }
        Ok(())
    }
}
