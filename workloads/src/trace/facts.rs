//! What a trace holds, before any server sees it.

use dryserve_sim::quantile::{RankRule, select_by};
use dryserve_sim::{Nanos, Request, SegmentId, Workload};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use super::assemble::Assembler;
use super::outliers::assume_max_tokens;
use super::read::read_with;
use super::row::{RowStatus, TraceRow};
use crate::{Error, WorkloadOptions, edit};

/// Counts and statistics of a whole trace file. What the file cannot tell is `None`, and is left
/// out when serialised.
#[derive(Debug, Clone, Default, Serialize)]
pub struct TraceFacts {
    /// The name of its format.
    pub format: &'static str,
    /// Request rows, with failed and empty ones.
    pub requests: u64,
    /// Prompt tokens in those rows.
    pub input_tokens: u64,
    /// Output tokens in those rows.
    pub output_tokens: u64,
    /// The latest arrival minus the earliest, to the microsecond.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration_s: Option<f64>,
    /// The tokens of the longest prompt.
    pub max_input: u32,
    /// The tokens of the longest output.
    pub max_output: u32,
    /// Rows with no prompt.
    pub zero_input: u64,
    /// Rows with no output.
    pub zero_output: u64,
    /// Rows with an output of one token, which have no time per output token.
    pub one_token_output: u64,
    /// How many different arrival times there are.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub distinct_times: Option<u64>,
    /// Rows that arrive before the row above them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backward_steps: Option<u64>,
    /// The tokens that a hash id stands for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub block_tokens: Option<u32>,
    /// How many different hash ids there are.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub distinct_ids: Option<u64>,
    /// Like `hit_tokens_full`, but a partial last block can hit too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hit_tokens_any: Option<u64>,
    /// Prompt tokens in full blocks that an unlimited cache of earlier prompts would hold.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hit_tokens_full: Option<u64>,
    /// How many sessions are named.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sessions: Option<u32>,
    /// Prompt tokens that the file says are the conversation so far.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefix_len_sum: Option<u64>,
    /// All think times together.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delay_ms_sum: Option<u64>,
    /// Requests that sub-agents sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nested_requests: Option<u64>,
    /// Requests a second. Like `burstiness`, it is of the times that a run would use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub request_rate: Option<f64>,
    /// The `--burstiness` whose gaps vary as much as these: 1 is Poisson, and lower is burstier.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub burstiness: Option<f64>,
    /// The share of prompt tokens, from 0 to 1, that an unlimited cache would hold: by
    /// `hit_tokens_full` or, with sessions and no hash ids, by the turns that quote earlier ones.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ideal_hit_rate: Option<f64>,
    /// The prompt lengths of the requests that a run would send.
    pub input_len: LengthStats,
    /// Their output lengths.
    pub output_len: LengthStats,
    /// What the user should know, such as rows that a run would leave out.
    pub notes: Vec<String>,
    /// Those requests, for plots: in order, at the times that a run would use.
    #[serde(skip)]
    pub workload: Workload,
}

/// How lengths are distributed. Percentiles are by nearest rank.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct LengthStats {
    /// The mean, in tokens like the rest.
    pub mean: f64,
    /// The median.
    pub median: u32,
    /// The 90th percentile.
    pub p90: u32,
    /// The 99th percentile.
    pub p99: u32,
}

impl LengthStats {
    fn of(requests: &[Request], length: fn(&Request) -> u32) -> Self {
        let mut lengths: Vec<u32> = requests.iter().map(length).collect();
        let count = lengths.len();
        let mean = lengths.iter().map(|&n| u64::from(n)).sum::<u64>() as f64 / count as f64;
        let mut at =
            |share| select_by(&mut lengths, share, RankRule::AtLeast, u32::cmp).unwrap_or(0);
        Self {
            mean,
            median: at(0.5),
            p90: at(0.9),
            p99: at(0.99),
        }
    }
}

impl TraceFacts {
    /// Sets the rate and the burstiness from sorted arrival times.
    fn measure_rate(&mut self, times: &[Nanos]) {
        let gaps = || times.windows(2).map(|pair| (pair[1] - pair[0]).as_secs());
        let span_s = (times[times.len() - 1] - times[0]).as_secs();
        let mean = span_s / gaps().len() as f64;
        let variance = gaps().map(|gap| (gap - mean).powi(2)).sum::<f64>() / gaps().len() as f64;
        self.request_rate = Some(times.len() as f64 / span_s).filter(|rate| rate.is_finite());
        self.burstiness = Some(mean * mean / variance).filter(|shape| *shape < 1e12);
    }
}

impl WorkloadOptions {
    /// The facts of the whole of `trace`. Only the flags that say how to read it may be set.
    pub fn facts(&self) -> Result<TraceFacts, Error> {
        self.check()?;
        let reading = [
            "trace",
            "trace_column",
            "trace_time_unit",
            "trace_block_size",
            "trace_exact_times",
        ];
        for (key, _) in self.settings() {
            if !reading.contains(&key.as_str()) {
                let flag = dryserve_settings::flag_for(&key);
                return Err(Error::Options(format!(
                    "{flag} does not apply to the facts of a trace"
                )));
            }
        }
        let Some(path) = &self.trace else {
            return Err(Error::Options("there is no --trace to describe".to_owned()));
        };
        let mut counter = RowCounter::default();
        let mut trace = read_with(Assembler::new(path, false), self, |row| counter.count(row))?;
        assume_max_tokens(&mut trace.workload.requests);
        let mut facts = counter.finish();
        if trace.has_adjusted_times && facts.duration_s.is_some() {
            let times: Vec<Nanos> = edit::start_times(&trace.workload).collect();
            facts.measure_rate(&times);
        }
        let requests = &trace.workload.requests;
        facts.sessions = Some(edit::session_count(&trace.workload)).filter(|&count| count > 0);
        facts.input_len = LengthStats::of(requests, |request| request.prompt_len);
        facts.output_len = LengthStats::of(requests, |request| request.output_len);
        if trace.block_tokens.is_some() || facts.sessions.is_some() {
            let hits = ideal_hits(&trace.workload, trace.block_tokens.unwrap_or(1));
            facts.ideal_hit_rate = Some(hits.in_full_blocks as f64 / facts.input_tokens as f64);
            if trace.block_tokens.is_some() {
                facts.hit_tokens_any = Some(hits.all);
                facts.hit_tokens_full = Some(hits.in_full_blocks);
            }
        }
        // This format can show sub-agents, so having none is a fact too.
        if trace.format == "weka" {
            facts.nested_requests.get_or_insert(0);
        }
        Ok(TraceFacts {
            format: trace.format,
            block_tokens: trace.block_tokens,
            notes: trace.notes,
            workload: trace.workload,
            ..facts
        })
    }
}

/// The facts that come from counting rows.
#[derive(Default)]
struct RowCounter {
    facts: TraceFacts,
    times: Vec<Nanos>,
    ids: FxHashSet<(u32, u64)>,
    think_time: Option<Nanos>,
}

impl RowCounter {
    fn count(&mut self, row: &mut TraceRow) {
        if row.status == RowStatus::Other {
            return;
        }
        let input = row.prompt_len();
        let output = row.output_len();
        let facts = &mut self.facts;
        facts.requests += 1;
        facts.input_tokens += u64::from(input);
        facts.output_tokens += u64::from(output);
        facts.max_input = facts.max_input.max(input);
        facts.max_output = facts.max_output.max(output);
        facts.zero_input += u64::from(input == 0);
        facts.zero_output += u64::from(output == 0);
        facts.one_token_output += u64::from(output == 1);
        if let Some(history) = row.history {
            *facts.prefix_len_sum.get_or_insert(0) += u64::from(history);
        }
        if row.nested {
            *facts.nested_requests.get_or_insert(0) += 1;
        }
        if let Some(pause) = row.delay.or(row.wait_after) {
            *self.think_time.get_or_insert_default() += pause;
        }
        self.times.extend(row.time);
        self.ids
            .extend(row.ids.iter().map(|&id| (row.id_scope, id)));
        // Facts are about what was recorded, so a recorded time comes before a think time.
        if row.time.is_some() {
            row.delay = None;
        }
    }

    fn finish(self) -> TraceFacts {
        let Self {
            mut facts,
            mut times,
            ids,
            think_time,
        } = self;
        facts.distinct_ids = Some(ids.len() as u64).filter(|&count| count > 0);
        facts.delay_ms_sum = think_time.map(|sum| sum.as_millis().round() as u64);
        if times.len() as u64 == facts.requests {
            facts.backward_steps = Some(times.windows(2).filter(|t| t[1] < t[0]).count() as u64);
            times.sort_unstable();
            facts.distinct_times = Some(times.chunk_by(|a, b| a == b).count() as u64);
            let span = times[times.len() - 1] - times[0];
            facts.duration_s = Some((span.0 as f64 / 1e3).round() / 1e6);
            facts.measure_rate(&times);
        }
        facts
    }
}

/// The prompt tokens that earlier requests also have.
#[derive(Default)]
struct IdealHits {
    all: u64,
    in_full_blocks: u64,
}

fn ideal_hits(workload: &Workload, block_tokens: u32) -> IdealHits {
    // How far into each segment earlier requests have read.
    let mut reach: FxHashMap<SegmentId, u32> = FxHashMap::default();
    let mut hits = IdealHits::default();
    for request in &workload.requests {
        let mut hit = 0;
        for part in workload.corpus.ancestors(request.transcript()) {
            let seen = reach.entry(part.segment()).or_insert(0);
            hit = part.tokens().min(*seen).min(request.prompt_len);
            *seen = part.tokens().max(*seen);
            if hit > 0 {
                break;
            }
        }
        hits.all += u64::from(hit);
        hits.in_full_blocks += u64::from(hit / block_tokens * block_tokens);
    }
    hits
}
