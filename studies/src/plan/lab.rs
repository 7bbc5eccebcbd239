//! What every part of a plan works with.

use dryserve_policies::Registry;

use super::Candidate;
use super::bounds::Demand;
use super::kind::Kind;
use super::question::Question;
use crate::jobs::{Executor, Figures, Job, Outcome};
use crate::{Error, LoadForm, Scenario};

/// The question, and the means to try fleets against it.
pub(super) struct Lab<'a> {
    pub question: &'a Question,
    pub demand: &'a Demand,
    /// Whether every run is held to the invariants.
    pub check: bool,
    pub registry: &'a Registry,
    pub executor: &'a dyn Executor,
}

impl Lab<'_> {
    /// A run that lasts long enough for a steady state, if the load is traffic that goes on.
    pub fn steady_job(&self, scenario: &Scenario) -> Job {
        let form = match self.question.sustained_rate {
            Some(_) => LoadForm::Sustained(self.question.sustained_requests),
            None => LoadForm::Sample,
        };
        Job {
            form,
            ..Job::new(scenario)
        }
    }

    pub fn run(&self, mut jobs: Vec<Job>) -> Result<Vec<Outcome>, Error> {
        if jobs.is_empty() {
            return Ok(Vec::new());
        }
        for job in &mut jobs {
            job.check = self.check;
        }
        self.executor.run(&jobs, &|_, _| {})
    }

    /// Runs jobs that neither give up nor can be refused.
    pub fn finish(&self, jobs: impl IntoIterator<Item = Job>) -> Result<Vec<Figures>, Error> {
        let figures = |outcome| match outcome {
            Outcome::Finished(figures) => Ok(*figures),
            Outcome::Refused(reason) => Err(Error::Input(reason)),
            Outcome::GaveUp(_) => Err(Error::Input(
                "the executor stopped a run unasked".to_owned(),
            )),
        };
        self.run(jobs.into_iter().collect())?
            .into_iter()
            .map(figures)
            .collect()
    }

    /// Runs each kind with so many replicas to the end, as `dryserve run` would.
    pub fn candidates(&self, fleets: &[(&Kind, u32)]) -> Result<Vec<Candidate>, Error> {
        let jobs = fleets
            .iter()
            .map(|(kind, replicas)| Job::new(&kind.with_replicas(*replicas)));
        let runs = self.finish(jobs)?;
        let candidate = |(&(kind, replicas), run): (&(&Kind, u32), &Figures)| {
            Candidate::new(self.question, kind, replicas, run)
        };
        Ok(fleets.iter().zip(&runs).map(candidate).collect())
    }
}
