//! Judging a short sample of a rate by what that rate does in the long run.

use dryserve_reports::Summary;
use dryserve_reports::text::{count, number};
use dryserve_sim::{Detail, Observer, RunError, Workload};
use dryserve_workloads::{Pace, WorkloadOptions};

use super::{Check, Judgement, Subject, keep_worst};
use crate::{Error, Fleet, Load};

/// The requests that make a stable p99, and that show an overload of about 1%.
pub(crate) const TAIL_REQUESTS: u32 = 10_000;
/// A fleet plainly keeps up if the rate is under this share of its throughput on the sample sent
/// all at once. That takes far less time to find out than the long run does.
const PLAINLY_ENOUGH: f64 = 0.8;

/// The longer load that a short one is a sample of.
#[derive(Debug, Clone)]
pub(crate) struct SustainedLoad {
    workload: Workload,
    rate: f64,
    /// Whether the targets must hold on it too. They must if the sample's length is only a default;
    /// a length that the user chose is the run that the targets are about.
    judges_targets: bool,
    /// The sample sent all at once, if its throughput can stand in for the long run.
    backlog: Option<Workload>,
}

impl SustainedLoad {
    /// The longer form of `sample`, unless that is long enough itself.
    pub fn new(
        options: &WorkloadOptions,
        sample: &Workload,
        pace: Pace,
        seed: u64,
    ) -> Result<Option<Self>, Error> {
        let Some(workload) = options.lengthened(sample, seed, pace.steady_s(TAIL_REQUESTS))? else {
            return Ok(None);
        };
        let judges_targets = options.has_default_length(sample);
        // Sessions, a cap and loads of different lengths all behave otherwise in the long run.
        let is_plain = sample.max_concurrency.is_none()
            && !options.is_mix_of_loads()
            && sample.requests.iter().all(|request| !request.follow_up);
        let backlog = (is_plain && !judges_targets).then(|| options.backlog(sample, usize::MAX));
        Ok(Some(Self {
            workload,
            rate: pace.rate,
            judges_targets,
            backlog,
        }))
    }

    /// Adds what the long run shows to the `judgement` of the sample in `load`.
    ///
    /// `observers` see nothing of it, but can stop it. It returns whether they did.
    pub fn judge(
        &self,
        fleet: &Fleet,
        load: &Load,
        observers: &[&mut dyn Observer],
        judgement: &mut Judgement,
    ) -> Result<bool, RunError> {
        let mut stop = StopOnly(observers);
        if let Some(backlog) = &self.backlog {
            let result = fleet.simulate(backlog, load.seed, &mut [&mut stop])?;
            let throughput = Summary::new(backlog, &result)
                .request_throughput
                .unwrap_or(0.0);
            if result.stopped_early || self.rate < PLAINLY_ENOUGH * throughput {
                return Ok(result.stopped_early);
            }
        }
        let result = fleet.simulate(&self.workload, load.seed, &mut [&mut stop])?;
        if result.stopped_early {
            return Ok(true);
        }
        let summary = Summary::new(&self.workload, &result);
        let mut checks =
            Judgement::new(&load.targets, fleet, &self.workload, &result, &summary).checks;
        let is_about_rate =
            |check: &Check| matches!(check.subject, Subject::Queue | Subject::ConcurrencyCap);
        checks.retain(|check| self.judges_targets || is_about_rate(check));

        let requests = count(self.workload.requests.len() as u64);
        if let Some(check) = checks
            .iter()
            .find(|check| is_about_rate(check) && !check.met)
        {
            judgement.warnings.push(format!(
                "Overloaded. The fleet cannot keep up with {} requests a second. This run is too \
                 short to show it, but in a run of {requests} requests {}.",
                number(self.rate),
                check.clause()
            ));
        }
        for check in &mut checks {
            check.scope = Some(format!("in a run of {requests} requests"));
        }
        keep_worst(&mut judgement.checks, checks);
        Ok(false)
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
