//! What every part of a plan works with.

use dryserve_policies::Registry;

use super::Candidate;
use super::bounds::Demand;
use super::kind::Kind;
use super::targets::Targets;
use crate::jobs::{Executor, Figures, Job, Outcome};
use crate::{Error, Load, Scenario};

/// The question, and the means to try fleets against it.
#[derive(Clone)]
pub(super) struct Lab<'a> {
    pub scenario: &'a Scenario,
    pub load: &'a Load,
    pub demand: &'a Demand,
    pub targets: Targets,
    /// The load's requests a second, if they arrive at their own pace.
    pub rate: Option<f64>,
    pub registry: &'a Registry,
    pub executor: &'a dyn Executor,
}

impl Lab<'_> {
    /// A run that stops once it cannot pass.
    pub fn trial(&self, scenario: &Scenario) -> Job {
        Job { give_up: true, attainment: self.targets.attainment.clone(), ..Job::new(scenario) }
    }

    pub fn run(&self, jobs: &[Job]) -> Result<Vec<Outcome>, Error> {
        if jobs.is_empty() { Ok(Vec::new()) } else { self.executor.run(jobs, &|_, _| {}) }
    }

    /// Runs jobs that neither give up nor can be refused.
    pub fn finish(&self, jobs: impl IntoIterator<Item = Job>) -> Result<Vec<Figures>, Error> {
        let figures = |outcome| match outcome {
            Outcome::Finished(figures) => Ok(*figures),
            Outcome::Refused(reason) => Err(Error::Input(reason)),
            Outcome::GaveUp(_) => {
                Err(Error::Input("the executor stopped a run unasked".to_owned()))
            }
        };
        self.run(&jobs.into_iter().collect::<Vec<_>>())?.into_iter().map(figures).collect()
    }

    /// Runs each kind with so many replicas to the end.
    pub fn candidates(&self, fleets: &[(&Kind, u32)]) -> Result<Vec<Candidate>, Error> {
        let runs = self.finish(
            fleets.iter().map(|(kind, replicas)| Job::new(&kind.with_replicas(*replicas))),
        )?;
        let candidate = |(&(kind, replicas), run): (&(&Kind, u32), &Figures)| {
            Candidate::new(kind, kind.with_replicas(replicas), run, &self.targets)
        };
        Ok(fleets.iter().zip(&runs).map(candidate).collect())
    }

    /// The least multiple of the load that still has requests: a `--duration` has fewer as it slows.
    pub fn least_factor(&self) -> f64 {
        let requests = self.load.workload.requests.len() as f64;
        self.scenario.workload.duration.map_or(0.0, |_| (20.0 / requests).min(1.0))
    }
}
