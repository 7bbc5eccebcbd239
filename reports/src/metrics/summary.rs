//! The summary of a run.

use std::collections::BTreeMap;

use dryserve_sim::{Class, Record, RunResult, Workload};
use serde::{Deserialize, Serialize};

use super::counts::RequestCounts;
use super::latency::{Latency, LatencyKey};
use super::overload::is_overloaded;
use super::ratio::ratio;
use super::sample::{Sample, Stats};
use crate::text::count;

/// The figures of a run, named and defined as in `vllm bench serve`. Undefined ones are `None`.
///
/// Token counts, throughputs and latencies are those of completed requests.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Summary {
    /// Requests that got their whole output.
    pub completed: u64,
    /// Requests that could never be served.
    pub rejected: u64,
    /// Requests whose clients gave up.
    pub aborted: u64,
    /// Requests that the policy gave up on.
    pub dropped: u64,
    /// Prompt tokens, cached ones included.
    pub total_input_tokens: u64,
    /// Tokens generated, with the first of each request.
    pub total_output_tokens: u64,
    /// Seconds from the start of the run to the last response.
    pub duration: f64,
    /// Requests a second.
    pub request_throughput: Option<f64>,
    /// Output tokens a second.
    pub output_throughput: Option<f64>,
    /// The mean time to first token.
    pub mean_ttft_ms: Option<f64>,
    /// The median time to first token.
    pub median_ttft_ms: Option<f64>,
    /// The p90 time to first token.
    pub p90_ttft_ms: Option<f64>,
    /// The p99 time to first token.
    pub p99_ttft_ms: Option<f64>,
    /// The mean time per output token after the first.
    pub mean_tpot_ms: Option<f64>,
    /// The median time per output token after the first.
    pub median_tpot_ms: Option<f64>,
    /// The p90 time per output token after the first.
    pub p90_tpot_ms: Option<f64>,
    /// The p99 time per output token after the first.
    pub p99_tpot_ms: Option<f64>,
    /// The mean gap between a request's outputs.
    pub mean_itl_ms: Option<f64>,
    /// The median gap between a request's outputs.
    pub median_itl_ms: Option<f64>,
    /// The p90 gap between a request's outputs.
    pub p90_itl_ms: Option<f64>,
    /// The p99 gap between a request's outputs.
    pub p99_itl_ms: Option<f64>,
    /// The mean end-to-end latency.
    pub mean_e2el_ms: Option<f64>,
    /// The median end-to-end latency.
    pub median_e2el_ms: Option<f64>,
    /// The p90 end-to-end latency.
    pub p90_e2el_ms: Option<f64>,
    /// The p99 end-to-end latency.
    pub p99_e2el_ms: Option<f64>,
    /// The time of the steps in which any rank computes prefill tokens, over the time of all steps.
    pub ctx_phase_ratio: Option<f64>,
    /// The share of admitted prompt tokens that the prefix cache had.
    pub prefix_cache_hit_rate: Option<f64>,
    /// Forward passes. Ranks in lockstep make one.
    pub steps: u64,
    /// How many times a running request lost its KV cache to another.
    pub preemptions: u64,
    /// Whether the backlog grew for as long as requests arrived. Only open-loop load can tell.
    pub overloaded: Option<bool>,
    /// How many requests ended by `stop`, `length` and `abort`.
    pub finish_reasons: BTreeMap<String, u64>,
    /// How many were rejected for each reason.
    pub rejections: BTreeMap<String, u64>,
    /// The share of the tokens through the model that belonged to no request.
    pub padding_share: Option<f64>,
    /// With several ranks, their mean tokens over their most, averaged over steps.
    pub balance_ratio: Option<f64>,
    /// The share of speculative draft tokens that were accepted.
    pub draft_acceptance_rate: Option<f64>,
    /// If any class has targets, the requests a second that completed within those of theirs.
    pub request_goodput: Option<f64>,
    /// Those requests as a share of all, whatever their outcome.
    pub attainment: Option<f64>,
    /// Each class's figures, if there are several.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub classes: Vec<ClassSummary>,
}

/// The figures of one class of requests. They mean what they do in [`Summary`].
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClassSummary {
    /// The class's name, as `--class` gives it.
    pub name: String,
    /// Its requests, whatever their outcome.
    pub requests: u64,
    /// Those that got their whole output.
    pub completed: u64,
    /// Output tokens a second.
    pub output_throughput: Option<f64>,
    /// The median time to first token.
    pub median_ttft_ms: Option<f64>,
    /// The p99 time to first token.
    pub p99_ttft_ms: Option<f64>,
    /// The median time per output token.
    pub median_tpot_ms: Option<f64>,
    /// The p99 time per output token.
    pub p99_tpot_ms: Option<f64>,
    /// Requests a second that completed within the class's targets, if it has any.
    pub request_goodput: Option<f64>,
    /// Those requests as a share of all in the class.
    pub attainment: Option<f64>,
}

impl Summary {
    /// Summarises a run of `workload`.
    pub fn new(workload: &Workload, result: &RunResult) -> Self {
        let rows = workload.requests.iter().zip(&result.records);
        let counts = RequestCounts::new(rows, &workload.classes);
        let duration = counts.last_response.as_secs();
        let mut sample = Sample::with_capacity(result.records.len());
        let ttft = stats(&mut sample, Latency::Ttft, result.records.iter());
        let tpot = stats(&mut sample, Latency::Tpot, result.records.iter());
        let e2el = stats(&mut sample, Latency::E2el, result.records.iter());
        let itl = Stats::of_histogram(&result.itl);
        let good = workload
            .classes
            .iter()
            .any(Class::has_targets)
            .then_some(counts.good as f64);
        let totals = &result.totals;
        Self {
            completed: counts.completed(),
            rejected: counts.rejections.values().sum(),
            aborted: counts.aborted,
            dropped: counts.dropped,
            total_input_tokens: counts.input_tokens,
            total_output_tokens: counts.output_tokens,
            duration,
            request_throughput: ratio(counts.completed() as f64, duration),
            output_throughput: ratio(counts.output_tokens as f64, duration),
            mean_ttft_ms: ttft.mean,
            median_ttft_ms: ttft.median,
            p90_ttft_ms: ttft.p90,
            p99_ttft_ms: ttft.p99,
            mean_tpot_ms: tpot.mean,
            median_tpot_ms: tpot.median,
            p90_tpot_ms: tpot.p90,
            p99_tpot_ms: tpot.p99,
            mean_itl_ms: itl.mean,
            median_itl_ms: itl.median,
            p90_itl_ms: itl.p90,
            p99_itl_ms: itl.p99,
            mean_e2el_ms: e2el.mean,
            median_e2el_ms: e2el.median,
            p90_e2el_ms: e2el.p90,
            p99_e2el_ms: e2el.p99,
            ctx_phase_ratio: ratio(totals.context_time.0 as f64, totals.step_time.0 as f64),
            prefix_cache_hit_rate: ratio(totals.prefix_hits as f64, totals.prefix_queries as f64),
            steps: totals.steps,
            preemptions: totals.preemptions,
            overloaded: is_overloaded(workload, result),
            finish_reasons: counts.finish_reasons(),
            rejections: counts
                .rejections
                .iter()
                .map(|(why, &n)| (why.to_string(), n))
                .collect(),
            padding_share: ratio(totals.padding_tokens as f64, totals.tokens as f64),
            balance_ratio: ratio(totals.balance_sum, totals.steps as f64).filter(|&r| r > 0.0),
            draft_acceptance_rate: ratio(totals.accepted_drafts as f64, totals.drafts as f64),
            request_goodput: good.and_then(|good| ratio(good, duration)),
            attainment: good.and_then(|good| ratio(good, counts.requests as f64)),
            classes: match workload.classes.len() {
                0 | 1 => Vec::new(),
                _ => class_summaries(workload, result, duration, &mut sample),
            },
        }
    }

    /// All its requests.
    pub fn requests(&self) -> u64 {
        self.completed + self.not_served()
    }

    /// Requests that ended without a whole output: the rejected, the aborted and the dropped.
    pub fn not_served(&self) -> u64 {
        self.rejected + self.aborted + self.dropped
    }

    /// Sentences on what makes its figures easy to misread: overload, and missing requests.
    pub fn warnings(&self) -> Vec<String> {
        let all = self.requests();
        let share = |some: u64| format!("{} of {} requests", count(some), count(all));
        let mut warnings = Vec::new();
        if self.overloaded == Some(true) {
            warnings.push(
                "Overloaded. The backlog grew for as long as requests arrived, so a longer run \
                 would have longer latencies."
                    .to_owned(),
            );
        }
        for (why, &rejected) in &self.rejections {
            warnings.push(format!("Rejected {}: {why}.", share(rejected)));
        }
        if self.aborted > 0 {
            warnings.push(format!(
                "{} were aborted, and are in no latency.",
                share(self.aborted)
            ));
        }
        if self.dropped > 0 {
            let dropped = share(self.dropped);
            warnings.push(format!(
                "The policy dropped {dropped}, which are in no latency."
            ));
        }
        warnings
    }

    /// The statistics of one latency.
    pub fn stats(&self, latency: Latency) -> Stats {
        match latency {
            Latency::Ttft => Stats {
                mean: self.mean_ttft_ms,
                median: self.median_ttft_ms,
                p90: self.p90_ttft_ms,
                p99: self.p99_ttft_ms,
            },
            Latency::Tpot => Stats {
                mean: self.mean_tpot_ms,
                median: self.median_tpot_ms,
                p90: self.p90_tpot_ms,
                p99: self.p99_tpot_ms,
            },
            Latency::Itl => Stats {
                mean: self.mean_itl_ms,
                median: self.median_itl_ms,
                p90: self.p90_itl_ms,
                p99: self.p99_itl_ms,
            },
            Latency::E2el => Stats {
                mean: self.mean_e2el_ms,
                median: self.median_e2el_ms,
                p90: self.p90_e2el_ms,
                p99: self.p99_e2el_ms,
            },
        }
    }

    /// The figure named `key`, which is one of [`LatencyKey::all`].
    pub fn latency(&self, key: &str) -> Option<f64> {
        let key: LatencyKey = key.parse().ok()?;
        self.stats(key.latency).get(key.statistic)
    }
}

fn class_summaries(
    workload: &Workload,
    result: &RunResult,
    duration: f64,
    sample: &mut Sample,
) -> Vec<ClassSummary> {
    let mut members = vec![Vec::<u32>::new(); workload.classes.len()];
    for (id, request) in (0..).zip(&workload.requests).take(result.records.len()) {
        members[usize::from(request.class)].push(id);
    }
    let mut summaries = Vec::new();
    for (class, ids) in workload.classes.iter().zip(&members) {
        let requests = ids.iter().map(|&id| &workload.requests[id as usize]);
        let records = ids.iter().map(|&id| &result.records[id as usize]);
        let counts = RequestCounts::new(requests.zip(records.clone()), &workload.classes);
        let ttft = stats(sample, Latency::Ttft, records.clone());
        let tpot = stats(sample, Latency::Tpot, records);
        let good = class.has_targets().then_some(counts.good as f64);
        summaries.push(ClassSummary {
            name: class.name.clone(),
            requests: counts.requests,
            completed: counts.completed(),
            output_throughput: ratio(counts.output_tokens as f64, duration),
            median_ttft_ms: ttft.median,
            p99_ttft_ms: ttft.p99,
            median_tpot_ms: tpot.median,
            p99_tpot_ms: tpot.p99,
            request_goodput: good.and_then(|good| ratio(good, duration)),
            attainment: good.and_then(|good| ratio(good, counts.requests as f64)),
        });
    }
    summaries
}

/// The statistics of `latency` over those of `records` that completed.
fn stats<'a>(
    sample: &mut Sample,
    latency: Latency,
    records: impl Iterator<Item = &'a Record>,
) -> Stats {
    let completed = records.filter(|record| record.outcome.is_completed());
    sample
        .fill(completed.filter_map(|record| latency.of(record)))
        .stats()
}
