//! What every part of a plan works with.

use dryserve_policies::Registry;

use super::bounds::Demand;
use super::candidate::Candidate;
use super::layout::SizedFleet;
use super::options::Options;
use super::question::Question;
use crate::jobs::{Executor, Figures, Job, Outcome};
use crate::{Error, LoadForm, Scenario};

/// The question, and the means to try fleets against it.
pub(super) struct Planner<'a> {
    pub question: &'a Question,
    pub demand: &'a Demand,
    pub options: &'a Options,
    pub registry: &'a Registry,
    pub executor: &'a dyn Executor,
}

impl Planner<'_> {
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
            job.check = self.options.check;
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

    /// Runs each fleet to the end, as `dryserve run` would.
    pub fn candidates(&self, fleets: &[SizedFleet<'_>]) -> Result<Vec<Candidate>, Error> {
        let runs = self.finish(fleets.iter().map(|fleet| Job::new(&fleet.scenario())))?;
        let pairs = fleets.iter().zip(&runs);
        Ok(pairs
            .map(|(&fleet, run)| Candidate::new(self.question, fleet, run))
            .collect())
    }

    pub fn candidate(&self, fleet: SizedFleet<'_>) -> Result<Candidate, Error> {
        Ok(self.candidates(&[fleet])?.remove(0))
    }
}
