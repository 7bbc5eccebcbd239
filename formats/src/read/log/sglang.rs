//! SGLang's batch lines. They have no step times, and only one decode step in 40 has a line.

use std::collections::BTreeMap;

use super::cursor::{Cursor, Flaw};
use super::number_after;
use crate::read::Round;
use crate::read::round::Curve;
use dryserve_reports::Sample;
use dryserve_reports::ratio;

const SECONDS_A_DAY: u32 = 86_400;

/// What the lines of one round add up to.
#[derive(Debug, Default)]
pub(super) struct Batches {
    prefills: u64,
    decode_lines: u64,
    new_sequences: u64,
    new_tokens: u64,
    cached_tokens: u64,
    retracted: u64,
    throughputs: Vec<f64>,
    /// The latest line's time of day, and its seconds since the first.
    clock: Option<(u32, u64)>,
    /// By data-parallel rank, the last state in each second: running, waiting and KV use.
    gauges: BTreeMap<u32, Vec<(u64, [f64; 3])>>,
    peaks: [f64; 3],
}

impl Batches {
    /// Reads a line that has ` batch` between `prefix` and `rest`, unless it is another message.
    pub fn add(&mut self, prefix: &[u8], rest: &[u8]) -> Option<Result<(), Flaw>> {
        let prefill = prefix.ends_with(b"Prefill");
        let is_ours = (prefill || prefix.ends_with(b"Decode")) && rest.contains(&b'#');
        is_ours.then(|| self.add_fields(prefill, prefix, rest))
    }

    fn add_fields(&mut self, prefill: bool, prefix: &[u8], rest: &[u8]) -> Result<(), Flaw> {
        let (mut counts, mut gauges, mut throughput) = ([None; 3], [None; 3], None);
        let mut fields = Cursor(rest);
        while let Some(colon) = memchr::memchr(b':', fields.0) {
            let name = &fields.0[..colon];
            fields.0 = fields.0[colon + 1..].trim_ascii_start();
            let is = |known: &str| name.ends_with(known.as_bytes());
            let counters = ["#new-seq", "#new-token", "#cached-token"]
                .into_iter()
                .zip(&mut counts);
            let levels = ["#running-req", "#queue-req", "token usage"]
                .into_iter()
                .zip(&mut gauges);
            let rate = [("gen throughput (token/s)", &mut throughput)];
            // A hybrid model has several usages, of which that of full attention comes first.
            if let Some((name, slot)) = counters
                .chain(levels)
                .chain(rate)
                .find(|(name, _)| is(name))
            {
                *slot = slot.or(Some(fields.decimal(name)?));
            }
        }
        let [Some(running), Some(waiting), kv_use] = gauges else {
            return Err(Flaw::Damaged);
        };
        match counts {
            _ if !prefill => self.decode_lines += 1,
            [Some(sequences), Some(new), Some(cached)] => {
                self.prefills += 1;
                self.new_sequences += sequences as u64;
                self.new_tokens += new as u64;
                self.cached_tokens += cached as u64;
            }
            _ => return Err(Flaw::Damaged),
        }
        self.throughputs.extend(throughput);
        self.sample(prefix, [running, waiting, kv_use.unwrap_or(f64::NAN)]);
        Ok(())
    }

    /// Reads a retraction from just after `#retracted_reqs: `.
    pub fn add_retraction(&mut self, rest: &mut Cursor<'_>) -> Result<(), Flaw> {
        rest.count("#retracted_reqs")
            .map(|count| self.retracted += u64::from(count))
    }

    fn sample(&mut self, prefix: &[u8], state: [f64; 3]) {
        self.peaks = std::array::from_fn(|index| self.peaks[index].max(state[index]));
        let Some(now) = time_of_day(prefix) else {
            return;
        };
        let (before, elapsed) = self.clock.unwrap_or((now, 0));
        // A line that is a little late is not a day early.
        if !(1..60).contains(&((before + SECONDS_A_DAY - now) % SECONDS_A_DAY)) {
            let step = (now + SECONDS_A_DAY - before) % SECONDS_A_DAY;
            self.clock = Some((now, elapsed + u64::from(step)));
        }
        let second = self.clock.map_or(0, |(_, elapsed)| elapsed);
        let samples = self
            .gauges
            .entry(number_after(prefix, " DP").unwrap_or(0))
            .or_default();
        samples.pop_if(|(last, _)| *last == second);
        samples.push((second, state));
    }

    pub fn is_empty(&self) -> bool {
        self.prefills + self.decode_lines == 0
    }

    pub fn describe(self, round: &mut Round) {
        let admitted = (self.cached_tokens + self.new_tokens) as f64;
        round.set(
            "prefix_cache_hit_rate",
            ratio(self.cached_tokens as f64, admitted),
        );
        round.set("preemptions", self.retracted);
        round.set("ctx_iterations", self.prefills);
        round.set("ctx_requests", self.new_sequences);
        round.set("ctx_tokens", self.new_tokens);
        round.set("cached_tokens", self.cached_tokens);
        round.set("decode_lines", self.decode_lines);
        round.set(
            "median_gen_throughput",
            Sample::default().fill(self.throughputs).percentile(50.0),
        );
        round.set_count("peak_running", Some(self.peaks[0]));
        round.set_count("peak_waiting", Some(self.peaks[1]));
        round.set("peak_kv_cache_usage", self.peaks[2]);
        round.note(
            "SGLang logs no step times and only some decode steps, so the ctx-phase ratio and the \
             number of steps are unknown.",
        );
        for (rank, samples) in &self.gauges {
            for (index, key) in ["running", "waiting", "kv_cache_usage"]
                .into_iter()
                .enumerate()
            {
                let points = samples
                    .iter()
                    .map(|(second, state)| (*second as f64, state[index]));
                let label = if self.gauges.len() > 1 {
                    format!("DP{rank}")
                } else {
                    String::new()
                };
                round.plotted.curves.push(Curve {
                    key,
                    label,
                    points: points.collect(),
                });
            }
        }
    }
}

/// The seconds since midnight of the first `HH:MM:SS` in `prefix`.
fn time_of_day(prefix: &[u8]) -> Option<u32> {
    prefix.windows(8).find_map(|text| {
        let &[h, hh, b':', m, mm, b':', s, ss] = text else {
            return None;
        };
        let pair = |tens: u8, ones: u8| {
            Some(char::from(tens).to_digit(10)? * 10 + char::from(ones).to_digit(10)?)
        };
        Some((pair(h, hh)? * 3600 + pair(m, mm)? * 60 + pair(s, ss)?) % SECONDS_A_DAY)
    })
}
