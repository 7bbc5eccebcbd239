//! Judging a short sample of a rate by what that rate does in the long run.
//!
//! A short run can be wrong either way. It may end before an overload shows, and a batch that is
//! still filling looks like one. So where a longer run exists, it alone says whether the fleet
//! keeps up.

use dryserve_policies::Registry;
use dryserve_reports::Summary;
use dryserve_reports::text::{count, number};
use dryserve_sim::{Detail, Observer, RunResult, Workload};
use dryserve_workloads::{Course, Pace, WorkloadOptions};

use super::check::{Check, CheckSubject, keep_worst};
use super::judgement::Judgement;
use crate::load::{Load, LoadForm};
use crate::{Error, Fleet};

/// The requests that make a stable p99, and that show an overload of about 1%.
pub(crate) const TAIL_REQUESTS: u32 = 10_000;
/// A fleet plainly keeps up if the rate is under this share of its throughput on the sample sent
/// all at once. That takes far less time to find out than the long run does.
const PLAINLY_ENOUGH: f64 = 0.8;
/// A run with no targets is taken at its word if it lasts this many times its median request.
const TRUSTED_LATENCIES: f64 = 16.0;
/// It is also taken at its word if the longer run would have more requests than this.
const MAX_UNASKED_REQUESTS: f64 = 50_000.0;

/// What is known of a run's load in the long run.
pub(crate) enum LongRun {
    /// The run itself is all that there is to judge.
    NotNeeded,
    /// The run is too short to show an overload, and nothing longer is run.
    Unknown,
    PlainlyKeepsUp,
    Ran(LongRunResult),
    /// An observer asked to stop.
    Stopped,
}

pub(crate) struct LongRunResult {
    rate: f64,
    requests: u64,
    overloaded: Option<bool>,
    /// The checks that the long run decides.
    checks: Vec<Check>,
}

/// Finds out what [`LongRun`] applies to one run.
pub(crate) struct LongRunTrial<'a, 'b> {
    pub fleet: &'a Fleet,
    pub load: &'a Load,
    /// They see nothing of a longer run, but can stop it.
    pub observers: &'a [&'b mut dyn Observer],
}

impl LongRunTrial<'_, '_> {
    /// `summary` is that of the load as it was given.
    pub fn run(&self, summary: &Summary) -> Result<LongRun, Error> {
        let load = self.load;
        let is_wanted = match load.form {
            LoadForm::Judged => !load.targets.is_empty() || self.is_in_doubt(summary),
            LoadForm::Sample => summary.overloaded == Some(true),
            LoadForm::Sustained(_) | LoadForm::Backlog(_) => false,
        };
        let pace = if is_wanted {
            load.options.pace(&load.workload)
        } else {
            None
        };
        let Some(pace) = pace else {
            return Ok(LongRun::NotNeeded);
        };
        match pace.course {
            Course::Ramp => return Ok(LongRun::NotNeeded),
            Course::Burst => return Ok(LongRun::Unknown),
            Course::Sustained => {}
        }
        let long_requests = pace.rate * pace.steady_s(TAIL_REQUESTS);
        if load.targets.is_empty() && long_requests > MAX_UNASKED_REQUESTS {
            return Ok(LongRun::NotNeeded);
        }
        // A length that the user chose is the run that the targets are about. A default is not.
        let judges_targets = load.options.has_default_length(&load.workload);
        if judges_targets
            && load.form == LoadForm::Judged
            && let Some(peak) = load.options.at_daily_peak()
        {
            let sample = peak.build(load.seed)?.workload;
            let pace = peak.pace(&sample).unwrap_or(pace);
            return self.run_longer(&peak, &sample, pace, judges_targets);
        }
        if !load
            .options
            .is_short(&load.workload, pace.steady_s(TAIL_REQUESTS))
        {
            return Ok(LongRun::NotNeeded);
        }
        if load.form == LoadForm::Sample {
            return Ok(LongRun::Unknown);
        }
        let judges_targets = judges_targets && !load.targets.is_empty();
        if !judges_targets && self.plainly_keeps_up(pace)? {
            return Ok(LongRun::PlainlyKeepsUp);
        }
        self.run_longer(&load.options, &load.workload, pace, judges_targets)
    }

    /// Whether a run with no targets may have `overloaded` wrong. A user's own policy may be slow,
    /// or keep count of its calls, so it is run again only for a verdict.
    fn is_in_doubt(&self, summary: &Summary) -> bool {
        let Some(overloaded) = summary.overloaded else {
            return false;
        };
        let starts = self
            .load
            .workload
            .requests
            .iter()
            .filter(|request| !request.follow_up);
        let span_ms = starts
            .map(|request| request.arrival)
            .max()
            .unwrap_or_default()
            .as_millis();
        let is_brief = span_ms < TRUSTED_LATENCIES * summary.median_e2el_ms.unwrap_or(0.0);
        let is_built_in = || {
            let registry = Registry::default();
            let pools = [Some(self.fleet), self.fleet.prefill.as_deref()];
            pools
                .into_iter()
                .flatten()
                .all(|pool| registry.find(&pool.policy.name).is_ok())
        };
        (overloaded || is_brief) && is_built_in()
    }

    fn plainly_keeps_up(&self, pace: Pace) -> Result<bool, Error> {
        let sample = &self.load.workload;
        // Sessions, a cap and loads of different lengths all behave otherwise in the long run.
        let is_plain = sample.max_concurrency.is_none()
            && !self.load.options.is_mix_of_loads()
            && sample.requests.iter().all(|request| !request.follow_up);
        if !is_plain {
            return Ok(false);
        }
        let backlog = self.load.options.backlog(sample, usize::MAX);
        let Some(result) = self.simulate(&backlog)? else {
            return Ok(false);
        };
        let throughput = Summary::new(&backlog, &result)
            .request_throughput
            .unwrap_or(0.0);
        Ok(pace.rate < PLAINLY_ENOUGH * throughput)
    }

    /// Runs `sample`, which `options` built, for long enough to reach a steady state.
    fn run_longer(
        &self,
        options: &WorkloadOptions,
        sample: &Workload,
        pace: Pace,
        judges_targets: bool,
    ) -> Result<LongRun, Error> {
        let longer = options.lengthened(sample, self.load.seed, pace.steady_s(TAIL_REQUESTS))?;
        let workload = longer.as_ref().unwrap_or(sample);
        let Some(result) = self.simulate(workload)? else {
            return Ok(LongRun::Stopped);
        };
        let summary = Summary::new(workload, &result);
        let mut checks =
            Judgement::new(&self.load.targets, self.fleet, workload, &result, &summary).checks;
        checks.retain(|check| {
            judges_targets
                || matches!(
                    check.subject,
                    CheckSubject::Queue | CheckSubject::ConcurrencyCap
                )
        });
        Ok(LongRun::Ran(LongRunResult {
            rate: pace.rate,
            requests: summary.requests(),
            overloaded: summary.overloaded,
            checks,
        }))
    }

    /// The result of `workload`, unless an observer stops it.
    fn simulate(&self, workload: &Workload) -> Result<Option<RunResult>, Error> {
        let mut stop = StopOnly(self.observers);
        let result = self
            .fleet
            .simulate(workload, self.load.seed, &mut [&mut stop]);
        let result = result.map_err(|violation| Error::Violation {
            policy: self.fleet.policy.to_string(),
            violation,
        })?;
        Ok(if result.stopped_early {
            None
        } else {
            Some(result)
        })
    }
}

impl LongRun {
    /// Judges the run of `load` that gave `result`, and corrects its `summary` on overload.
    pub(crate) fn judge(
        self,
        fleet: &Fleet,
        load: &Load,
        result: &RunResult,
        summary: &mut Summary,
    ) -> Judgement {
        if summary.overloaded == Some(true) {
            summary.overloaded = match &self {
                Self::NotNeeded | Self::Stopped => Some(true),
                Self::Unknown => None,
                Self::PlainlyKeepsUp => Some(false),
                Self::Ran(long) => long.overloaded,
            };
        }
        let mut judgement = Judgement::new(&load.targets, fleet, &load.workload, result, summary);
        let Self::Ran(mut long) = self else {
            return judgement;
        };

        let requests = count(long.requests);
        if long.overloaded == Some(true) && summary.overloaded != Some(true) {
            summary.overloaded = Some(true);
            judgement.warnings.push(format!(
                "Overloaded. The fleet cannot keep up with {} requests a second. This run is too \
                 short to show it, but in a run of {requests} requests the backlog keeps growing.",
                number(long.rate)
            ));
        }
        for check in &mut long.checks {
            check.scope = Some(format!("in a run of {requests} requests"));
        }
        keep_worst(&mut judgement.checks, long.checks);
        judgement
    }
}

/// Stops a run when any of these observers wants to, and shows them nothing.
struct StopOnly<'a, 'b>(&'a [&'b mut dyn Observer]);

impl Observer for StopOnly<'_, '_> {
    fn detail(&self) -> Detail {
        Detail::Requests
    }

    fn wants_to_stop(&self) -> bool {
        self.0.iter().any(|observer| observer.wants_to_stop())
    }
}
