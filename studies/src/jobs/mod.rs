//! Batches of simulations, which can run anywhere.
//!
//! A study asks an [`Executor`] for one batch of [`Job`]s after another. Jobs and their
//! [`Outcome`]s serialise, and the batches depend only on earlier outcomes, so a study gives the
//! same bytes whatever runs them. [`Local`] uses this process's threads.
//!
//! ```
//! use dryserve_studies::jobs::{Executor, Job, Local, Outcome};
//! use dryserve_studies::{Error, Registry, Scenario};
//!
//! /// Sends each job through JSON, as a cluster would.
//! struct Remote(Local);
//!
//! impl Executor for Remote {
//!     fn run(&self, jobs: &[Job], done: &(dyn Fn(usize, &Outcome) + Sync)) -> Result<Vec<Outcome>, Error> {
//!         let far_away = |(index, job)| {
//!             let job = serde_json::from_str(&serde_json::to_string(job).unwrap()).unwrap();
//!             self.0.run_one(&job).inspect(|outcome| done(index, outcome))
//!         };
//!         jobs.iter().enumerate().map(far_away).collect()
//!     }
//! }
//!
//! let job = Job::new(&Scenario::from_args(["--num-prompts=10"])?);
//! let outcomes = Remote(Local::new(&Registry::default())).run(&[job], &|_, _| {})?;
//! assert_eq!(outcomes[0].finished().unwrap().summary.completed, 10);
//! # Ok::<(), Error>(())
//! ```

mod diagnosis;
mod give_up;
mod local;
mod run_json;

pub use diagnosis::{Diagnosis, TtftParts, Window};
use dryserve_reports::Summary;
pub(crate) use give_up::decisive_misses;
pub use local::{Cancel, Local};
pub use run_json::RunJson;
use serde::{Deserialize, Serialize};

use crate::verdict::Judgement;
use crate::{Error, LoadForm, Scenario, Slowdown};

/// Runs batches of jobs.
pub trait Executor: Sync {
    /// The outcome of each job, in order. It calls `done` with each job's index as the job ends.
    ///
    /// Any error ends the study, so [`Error::Cancelled`] is the way to cancel one.
    fn run(
        &self,
        jobs: &[Job],
        done: &(dyn Fn(usize, &Outcome) + Sync),
    ) -> Result<Vec<Outcome>, Error>;
}

/// One simulation.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Job {
    /// What to simulate. Only its first policy runs.
    pub scenario: Scenario,
    /// Whether to stop once a target is sure to be missed.
    pub give_up: bool,
    /// The form in which its load is sent.
    pub form: LoadForm,
    /// Whether to hold every batch to the invariants, which takes much longer.
    pub check: bool,
    /// How much longer than predicted its steps take.
    pub slowdown: Slowdown,
    /// Whether to make a [`Diagnosis`], which takes longer.
    pub diagnose: bool,
}

impl Job {
    /// A whole run of `scenario`.
    pub fn new(scenario: &Scenario) -> Self {
        Self {
            scenario: scenario.clone(),
            ..Self::default()
        }
    }
}

/// How a job ended.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// It ran to the end.
    Finished(Box<Figures>),
    /// It gave up, once so many requests had ended.
    GaveUp(u64),
    /// Its settings do not go together, or its model does not fit. The text says why.
    Refused(String),
}

impl Outcome {
    /// Its figures, if it ran to the end.
    pub fn finished(&self) -> Option<&Figures> {
        if let Self::Finished(figures) = self {
            Some(figures)
        } else {
            None
        }
    }
}

/// What a whole run gives.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Figures {
    /// Throughput, latencies and counts.
    pub summary: Summary,
    /// Whether it meets its targets, and what makes its figures easy to misread.
    pub judgement: Judgement,
    /// Whether its load was longer than its scenario says, as [`LoadForm::Sustained`] may make it.
    pub is_lengthened: bool,
    /// All that `dryserve run --json` prints.
    pub json: RunJson,
    /// What a reader should know about its load and its fleet.
    pub notes: Vec<String>,
    /// The flags that were given and mean nothing to its policy.
    pub unused_flags: Vec<String>,
    /// Where its time went, if the job asked.
    pub diagnosis: Option<Diagnosis>,
}

impl Figures {
    /// The number that `dryserve run --json` prints as `key`.
    pub fn number(&self, key: &str) -> Option<f64> {
        self.json.number(key)
    }
}

/// Refuses an input that can be read only once, such as a pipe, since each job reads its own.
pub(crate) fn require_files(scenario: &Scenario) -> Result<(), Error> {
    let is_stream = |found: std::fs::Metadata| !found.is_file() && !found.is_dir();
    for path in scenario.inputs() {
        if path.metadata().is_ok_and(is_stream) {
            let problem = "many runs must read it; save it to a file first";
            return Err(Error::file(&path, problem));
        }
    }
    Ok(())
}

/// Whether `error` is about settings that do not go together, rather than a wrong name or file.
pub(crate) fn is_refusal(error: &Error) -> bool {
    use dryserve_cost::Error::{DoesNotFit, Invalid};
    matches!(
        error,
        Error::Cost(DoesNotFit(_) | Invalid(_))
            | Error::Policy(dryserve_policies::SetupError::Invalid { .. })
    )
}
