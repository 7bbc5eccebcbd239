//! Whether a run meets its targets. Every command takes its verdict and its warnings from here.
//!
//! A run passes if each target holds over the whole run and in every window of it, the fleet keeps
//! up with the rate, and no request is too long for it.

mod check;
mod sustained;
mod targets;
mod windows;

pub use check::{Check, Subject};
pub(crate) use check::{all_met, faults, keep_worst, tightest};
use dryserve_reports::text::{count, number};
use dryserve_reports::{Latency, Slo, Summary};
use dryserve_sim::{
    Histogram, Nanos, Outcome, Record, Rejection, Request, RequestId, RunResult, Workload,
};
use serde::{Deserialize, Serialize};
pub(crate) use sustained::{SustainedLoad, TAIL_REQUESTS};
pub(crate) use targets::parse_share;
pub use targets::{Attainment, Goodput, Targets};

use crate::Fleet;

/// A concurrency cap may hold back this share of the requests, as it does in a rare burst.
const MAX_HELD_BACK: f64 = 0.01;

/// How a run did.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Judgement {
    /// One check for each `--slo` and each class's target, in that order, and then the conditions
    /// that they rest on.
    pub checks: Vec<Check>,
    /// Sentences on what makes its figures easy to misread.
    pub warnings: Vec<String>,
}

/// How a run did against one `--slo`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct SloVerdict {
    /// The target.
    pub slo: Slo,
    /// Whether the run meets it.
    pub met: bool,
    /// The worst that its figure gets. It is `None` if unserved requests decide it (a miss), or if
    /// no request has this latency (not a miss).
    pub value_ms: Option<f64>,
}

impl Judgement {
    /// Judges what `fleet` made of `workload`.
    pub(crate) fn new(
        targets: &Targets,
        fleet: &Fleet,
        workload: &Workload,
        result: &RunResult,
        summary: &Summary,
    ) -> Self {
        let served = Served::new(workload, result);
        let mut judgement = Self {
            checks: served.target_checks(targets),
            warnings: summary.warnings(),
        };
        if let Some(is_overloaded) = summary.overloaded {
            judgement.checks.push(Check::of_queue(is_overloaded));
        }
        judgement.check_concurrency_cap(&served, summary);
        judgement.check_lengths(&served, fleet);
        judgement
    }

    /// Whether the user set any target.
    pub fn has_targets(&self) -> bool {
        self.checks.iter().any(|check| check.latency().is_some())
    }

    /// Whether the targets are met. A run that has none meets them.
    pub fn meets_targets(&self) -> bool {
        !self.has_targets() || all_met(&self.checks)
    }

    /// The first condition that fails. No target counts as met then, whatever its figure.
    fn broken_condition(&self) -> Option<&Check> {
        self.checks
            .iter()
            .find(|check| check.latency().is_none() && !check.met)
    }

    /// The verdict on each of the `targets` that this judges.
    pub(crate) fn slo_verdicts(&self, targets: &Targets) -> Vec<SloVerdict> {
        let is_sound = self.broken_condition().is_none();
        let verdict = |(&slo, check): (&Slo, &Check)| SloVerdict {
            slo,
            met: check.met && is_sound,
            value_ms: check.value,
        };
        targets.slos.iter().zip(&self.checks).map(verdict).collect()
    }

    /// Says how each target fares: in a warning if it is missed, and otherwise in `notes`.
    pub(crate) fn conclude(&mut self, targets: &Targets, notes: &mut Vec<String>) {
        let broken = self.broken_condition().map(Check::clause);
        let slos = targets.slos.iter().map(Slo::to_string);
        let goodputs = targets.goodputs.iter().map(Goodput::words);
        for (target, check) in slos.chain(goodputs).zip(&self.checks) {
            let result = check.scoped_result();
            match &broken {
                None if check.met => notes.push(format!("The target {target} is met ({result}).")),
                Some(fault) if check.met => self
                    .warnings
                    .push(format!("The target {target} is MISSED, because {fault}.")),
                _ => self
                    .warnings
                    .push(format!("The target {target} is MISSED ({result}).")),
            }
        }
    }

    fn check_concurrency_cap(&mut self, served: &Served<'_>, summary: &Summary) {
        let (Some(cap), Some(held_back)) = (served.workload.max_concurrency, &served.held_back)
        else {
            return;
        };
        let held = held_back.iter().filter(|&&is_held| is_held).count() as u64;
        let all = held_back.len() as u64;
        let result = format!("holds back {} of {} requests", count(held), count(all));
        let met = held as f64 <= MAX_HELD_BACK * all as f64;
        let subject = Subject::ConcurrencyCap;
        self.checks.push(Check::of_condition(
            subject,
            "Client",
            "sends on time",
            &result,
            met,
        ));
        if held > 0 {
            self.warnings.push(format!(
                "--max-concurrency {cap} {result}, and {} a second are served. The wait for a free \
                 slot is in no latency, so these requests count as misses.",
                number(summary.request_throughput.unwrap_or(0.0))
            ));
        }
    }

    fn check_lengths(&mut self, served: &Served<'_>, fleet: &Fleet) {
        let mut cut = 0;
        let mut rejected = 0;
        for (request, record) in served.workload.requests.iter().zip(&served.result.records) {
            cut += u64::from(is_cut_short(request, record));
            rejected += u64::from(is_too_long(record));
        }
        if cut > 0 {
            let limit = fleet.facts().max_model_len;
            let cause = match longest_request(served.workload) > limit {
                true => format!("the context limit of {} tokens", count(limit.into())),
                false => "the policy, or the size of the KV cache".to_owned(),
            };
            self.warnings
                .push(format!("{} answers were cut short by {cause}.", count(cut)));
        }
        if cut + rejected > 0 {
            let result = format!("{} cut short, {} rejected", count(cut), count(rejected));
            let subject = Subject::RequestLength;
            self.checks.push(Check::of_condition(
                subject, "Requests", "all fit", &result, false,
            ));
        }
    }
}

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
struct Served<'a> {
    workload: &'a Workload,
    result: &'a RunResult,
    /// For each request, whether a concurrency cap made it late. It is `None` without a cap, and
    /// in a closed loop, where no request has a time of its own to be late for.
    held_back: Option<Vec<bool>>,
}

impl<'a> Served<'a> {
    fn new(workload: &'a Workload, result: &'a RunResult) -> Self {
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
    fn target_checks(&self, targets: &Targets) -> Vec<Check> {
        if targets.is_empty() {
            return Vec::new();
        }
        let all = 0..self.result.records.len() as RequestId;
        let mut checks = self.checks_over(targets, all, &self.result.itl);
        for window in windows::windows(&self.result.records, targets.window) {
            let itl = self.result.itl_during(window.places.clone());
            let in_window = self.checks_over(targets, window.requests.iter().copied(), &itl);
            for (check, own) in checks.iter_mut().zip(in_window) {
                if own.strain > check.strain {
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
    let mut session_ends = std::collections::BTreeMap::new();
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
