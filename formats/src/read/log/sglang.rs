//! SGLang's batch lines. They have no step times, and only one decode step in 40 has a line.

use std::collections::BTreeMap;

use dryserve_reports::{Sample, ratio};

use super::cursor::{LineCursor, LineFlaw, number_after};
use crate::read::round::{FigureCurve, Round};

const SECONDS_A_DAY: u32 = 86_400;

/// What the lines of one round add up to.
#[derive(Debug, Default)]
pub(super) struct SglangBatches {
    prefills: u64,
    decode_lines: u64,
    new_sequences: u64,
    new_tokens: u64,
    cached_tokens: u64,
    retracted: u64,
    throughputs: Vec<f64>,
    clock: Option<LogClock>,
    /// By data-parallel rank, the last state in each second since the first line.
    states: BTreeMap<u32, Vec<(u64, SchedulerGauges)>>,
    peaks: SchedulerGauges,
}

/// The time of the latest line. Lines give no date.
#[derive(Debug, Clone, Copy)]
struct LogClock {
    time_of_day_s: u32,
    since_first_s: u64,
}

#[derive(Debug, Clone, Copy, Default)]
struct SchedulerGauges {
    running: f64,
    waiting: f64,
    /// From 0 to 1, or NaN if the line does not say.
    kv_use: f64,
}

/// The `name: value` fields of one line.
#[derive(Default)]
struct BatchFields {
    new_sequences: Option<f64>,
    new_tokens: Option<f64>,
    cached_tokens: Option<f64>,
    running: Option<f64>,
    waiting: Option<f64>,
    kv_use: Option<f64>,
    throughput: Option<f64>,
}

impl BatchFields {
    fn parse(text: &[u8]) -> Result<Self, LineFlaw> {
        let mut fields = Self::default();
        let mut rest = LineCursor(text);
        while let Some(colon) = memchr::memchr(b':', rest.0) {
            let before = &rest.0[..colon];
            rest.0 = rest.0[colon + 1..].trim_ascii_start();
            let slots = [
                ("#new-seq", &mut fields.new_sequences),
                ("#new-token", &mut fields.new_tokens),
                ("#cached-token", &mut fields.cached_tokens),
                ("#running-req", &mut fields.running),
                ("#queue-req", &mut fields.waiting),
                ("token usage", &mut fields.kv_use),
                ("gen throughput (token/s)", &mut fields.throughput),
            ];
            for (name, slot) in slots {
                if before.ends_with(name.as_bytes()) {
                    // A hybrid model has several usages, of which that of full attention comes first.
                    slot.get_or_insert(rest.decimal(name)?);
                    break;
                }
            }
        }
        Ok(fields)
    }
}

impl SglangBatches {
    /// Reads a line that has ` batch` between `prefix` and `rest`, unless it is another message.
    pub fn add(&mut self, prefix: &[u8], rest: &[u8]) -> Option<Result<(), LineFlaw>> {
        let prefill = prefix.ends_with(b"Prefill");
        let is_ours = (prefill || prefix.ends_with(b"Decode")) && rest.contains(&b'#');
        is_ours.then(|| self.add_fields(prefill, prefix, rest))
    }

    fn add_fields(&mut self, prefill: bool, prefix: &[u8], rest: &[u8]) -> Result<(), LineFlaw> {
        let fields = BatchFields::parse(rest)?;
        let state = SchedulerGauges {
            running: fields.running.ok_or(LineFlaw::Damaged)?,
            waiting: fields.waiting.ok_or(LineFlaw::Damaged)?,
            kv_use: fields.kv_use.unwrap_or(f64::NAN),
        };
        if prefill {
            let new_sequences = fields.new_sequences.ok_or(LineFlaw::Damaged)?;
            let new_tokens = fields.new_tokens.ok_or(LineFlaw::Damaged)?;
            let cached_tokens = fields.cached_tokens.ok_or(LineFlaw::Damaged)?;
            self.prefills += 1;
            self.new_sequences += new_sequences as u64;
            self.new_tokens += new_tokens as u64;
            self.cached_tokens += cached_tokens as u64;
        } else {
            self.decode_lines += 1;
        }
        self.throughputs.extend(fields.throughput);
        self.add_state(prefix, state);
        Ok(())
    }

    /// Reads a retraction from just after `#retracted_reqs: `.
    pub fn add_retraction(&mut self, rest: &mut LineCursor<'_>) -> Result<(), LineFlaw> {
        self.retracted += u64::from(rest.count("#retracted_reqs")?);
        Ok(())
    }

    fn add_state(&mut self, prefix: &[u8], state: SchedulerGauges) {
        self.peaks.running = self.peaks.running.max(state.running);
        self.peaks.waiting = self.peaks.waiting.max(state.waiting);
        self.peaks.kv_use = self.peaks.kv_use.max(state.kv_use);
        let Some(now_s) = time_of_day(prefix) else {
            return;
        };
        let clock = self.clock.get_or_insert(LogClock {
            time_of_day_s: now_s,
            since_first_s: 0,
        });
        let step_s = (now_s + SECONDS_A_DAY - clock.time_of_day_s) % SECONDS_A_DAY;
        // A line that is under a minute late is not nearly a day early.
        if step_s <= SECONDS_A_DAY - 60 {
            clock.time_of_day_s = now_s;
            clock.since_first_s += u64::from(step_s);
        }
        let second = clock.since_first_s;
        let rank = number_after(prefix, " DP").unwrap_or(0);
        let states = self.states.entry(rank).or_default();
        states.pop_if(|(last, _)| *last == second);
        states.push((second, state));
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
        round.set_count("peak_running", Some(self.peaks.running));
        round.set_count("peak_waiting", Some(self.peaks.waiting));
        round.set("peak_kv_cache_usage", self.peaks.kv_use);
        round.note(
            "SGLang logs no step times and only some decode steps, so the ctx-phase ratio and the \
             number of steps are unknown.",
        );
        for (rank, states) in &self.states {
            let label = if self.states.len() > 1 {
                format!("DP{rank}")
            } else {
                String::new()
            };
            let curve = |key, gauge: fn(&SchedulerGauges) -> f64| {
                let points = states
                    .iter()
                    .map(|(second, state)| (*second as f64, gauge(state)));
                FigureCurve {
                    key,
                    label: label.clone(),
                    points: points.collect(),
                }
            };
            round.plotted.curves.extend([
                curve("running", |state| state.running),
                curve("waiting", |state| state.waiting),
                curve("kv_cache_usage", |state| state.kv_use),
            ]);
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
