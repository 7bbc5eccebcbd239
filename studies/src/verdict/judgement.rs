//! The verdict on one run, with its warnings.

use dryserve_reports::text::{count, number, percent};
use dryserve_reports::{Slo, Summary};
use dryserve_sim::{RunResult, Workload};
use serde::{Deserialize, Serialize};

use super::check::{Check, CheckSubject, all_met};
use super::served::{ServedRequests, is_cut_short, is_too_long, longest_request};
use super::targets::{Goodput, Targets};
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
        let served = ServedRequests::new(workload, result);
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

    fn check_concurrency_cap(&mut self, served: &ServedRequests<'_>, summary: &Summary) {
        let (Some(cap), Some(held_back)) = (served.workload.max_concurrency, &served.held_back)
        else {
            return;
        };
        let held = held_back.iter().filter(|&&is_held| is_held).count() as u64;
        let all = held_back.len() as u64;
        let result = format!(
            "holds back {} of the requests",
            percent(held as f64 / all as f64)
        );
        let met = held as f64 <= MAX_HELD_BACK * all as f64;
        let subject = CheckSubject::ConcurrencyCap;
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
                 slot is in no latency, so these requests count as misses. Raise the cap, or leave \
                 it out.",
                number(summary.request_throughput.unwrap_or(0.0))
            ));
        }
    }

    fn check_lengths(&mut self, served: &ServedRequests<'_>, fleet: &Fleet) {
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
            let subject = CheckSubject::RequestLength;
            self.checks.push(Check::of_condition(
                subject, "Requests", "all fit", &result, false,
            ));
        }
    }
}
