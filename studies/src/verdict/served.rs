//! Which requests of a run were served as they asked, and how each target fares on those.

use std::collections::BTreeMap;

use dryserve_reports::Latency;
use dryserve_sim::{
    Histogram, Nanos, Outcome, Record, Rejection, Request, RequestId, RunResult, Workload,
};

use super::check::Check;
use super::targets::{Goodput, Targets};
use super::windows::windows;

/// The tokens of the longest prompt together with its output.
pub(crate) fn longest_request(workload: &Workload) -> u32 {
    let lengths = workload
        .requests
        .iter()
        .map(|request| request.prompt_len + request.output_len);
    lengths.max().unwrap_or(0)
}

/// Whether the client got only a part of the output that it asked for.
pub(crate) fn is_cut_short(request: &Request, record: &Record) -> bool {
    record.outcome.is_completed()
        && record.output_tokens < request.output_len.min(request.max_tokens)
}

/// Whether the fleet could never serve a request of this length.
pub(crate) fn is_too_long(record: &Record) -> bool {
    matches!(
        record.outcome,
        Outcome::Rejected(Rejection::ContextLimit | Rejection::KvPool | Rejection::TokenBudget)
    )
}

/// A run's requests, and which of them were served as they asked.
pub(super) struct ServedRequests<'a> {
    pub workload: &'a Workload,
    pub result: &'a RunResult,
    /// For each request, whether a concurrency cap made it late. It is `None` without a cap, and
    /// in a closed loop, where no request has a time of its own to be late for.
    pub held_back: Option<Vec<bool>>,
}

impl<'a> ServedRequests<'a> {
    pub fn new(workload: &'a Workload, result: &'a RunResult) -> Self {
        let has_own_time = |request: &Request| !request.follow_up && request.arrival > Nanos::ZERO;
        let is_capped =
            workload.max_concurrency.is_some() && workload.requests.iter().any(has_own_time);
        Self {
            workload,
            result,
            held_back: is_capped.then(|| held_back(workload, result)),
        }
    }

    /// The record of a request, unless it is a miss whatever its latencies.
    fn record(&self, id: RequestId) -> Option<&'a Record> {
        let index = id as usize;
        let record = &self.result.records[index];
        let is_held = self
            .held_back
            .as_ref()
            .is_some_and(|held_back| held_back[index]);
        let is_whole =
            record.outcome.is_completed() && !is_cut_short(&self.workload.requests[index], record);
        (is_whole && !is_held).then_some(record)
    }

    /// The worst that each target fares, over the whole run and in any window.
    pub fn target_checks(&self, targets: &Targets) -> Vec<Check> {
        if targets.is_empty() {
            return Vec::new();
        }
        let all = 0..self.result.records.len() as RequestId;
        let mut checks = self.checks_over(targets, all, &self.result.itl);
        for window in windows(&self.result.records, targets.window) {
            let itl = self.result.itl_during(window.places.clone());
            let in_window = self.checks_over(targets, window.requests.iter().copied(), &itl);
            for (check, own) in checks.iter_mut().zip(in_window) {
                if own.share_of_limit > check.share_of_limit {
                    *check = Check {
                        scope: Some(window.scope(targets.window)),
                        ..own
                    };
                }
            }
        }
        checks
    }

    fn checks_over(
        &self,
        targets: &Targets,
        ids: impl Iterator<Item = RequestId> + Clone,
        itl: &Histogram,
    ) -> Vec<Check> {
        let mut checks = Vec::new();
        for slo in &targets.slos {
            let records = ids.clone().map(|id| self.record(id));
            checks.push(Check::of_latency(slo, slo.value_ms(records, itl)));
        }
        for goodput in &targets.goodputs {
            checks.push(self.goodput_check(goodput, ids.clone()));
        }
        checks
    }

    fn goodput_check(&self, goodput: &Goodput, ids: impl Iterator<Item = RequestId>) -> Check {
        let class = &goodput.class;
        let mut members = 0u64;
        let mut good = 0u64;
        let mut late_ttft = 0u64;
        let mut late_tpot = 0u64;
        for id in ids.filter(|&id| self.workload.requests[id as usize].class == goodput.index) {
            members += 1;
            let Some(record) = self.record(id) else {
                continue;
            };
            late_ttft += u64::from(!class.meets_ttft(record));
            late_tpot += u64::from(!class.meets_tpot(record));
            good += u64::from(class.meets_ttft(record) && class.meets_tpot(record));
        }
        let attained = if members == 0 {
            1.0
        } else {
            good as f64 / members as f64
        };
        let is_tpot = late_tpot > late_ttft || class.ttft_target.is_none();
        Check::of_goodput(
            goodput,
            attained,
            if is_tpot {
                Latency::Tpot
            } else {
                Latency::Ttft
            },
        )
    }
}

/// For each request, whether it was sent later than it was due.
fn held_back(workload: &Workload, result: &RunResult) -> Vec<bool> {
    let mut session_ends = BTreeMap::new();
    let mut held_back = Vec::with_capacity(result.records.len());
    for (request, record) in workload.requests.iter().zip(&result.records) {
        let previous_end = session_ends.insert(request.session, record.end);
        let due = match previous_end.filter(|_| request.follow_up) {
            Some(end) => end + request.arrival,
            None => request.arrival,
        };
        held_back.push(record.sent > due);
    }
    held_back
}
