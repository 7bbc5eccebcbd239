//! What a command needs from the program that runs it.

use std::path::PathBuf;

use dryserve_settings::{any_path, heading};
use schemars::JsonSchema;
use serde::Deserialize;

use super::plugins::PolicySource;
use crate::Error;
use crate::jobs::{Cancel, Executor, Job, Local, Outcome};

/// The settings that every command has, and that change no result.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(transform = heading("Output"))]
pub struct OutputOptions {
    /// The folder for the report and its files [default on the command line: dryserve-report, or
    /// dryserve-inspect for inspect; none with --json]
    #[schemars(extend("value_name" = "DIR", "path" = true))]
    #[schemars(with = "Option<PathBuf>")]
    #[serde(with = "any_path")]
    pub out: Option<PathBuf>,
    /// Threads to use. Results do not depend on it [default: all cores]
    #[schemars(range(min = 1, max = 1024), extend("value_name" = "N", "short" = "j"))]
    pub jobs: Option<u16>,
}

/// Where a command writes its files.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Destination {
    /// It writes none.
    Nowhere,
    /// The command's usual folder, in the working folder.
    DefaultFolder,
    /// A folder that the user named.
    Folder(PathBuf),
}

/// Adds finished work to a progress bar, which goes when this is dropped.
pub type ProgressFn = Box<dyn Fn(u64) + Send + Sync>;

/// The last writes of a command.
pub type WriteFiles<'a> = Box<dyn FnOnce() -> Result<(), Error> + 'a>;

/// How a command reaches its user while it works. By default it is silent.
pub trait Frontend: Sync {
    /// Tells the user something that is no part of the result.
    fn say(&self, _message: &str) {}

    /// Starts a progress bar for `total` of some `unit`, such as "requests", if it can show one.
    fn progress(&self, _total: u64, _unit: &'static str) -> Option<ProgressFn> {
        None
    }

    /// Does `write`, and makes a Ctrl-C wait until it is done.
    fn uninterrupted(&self, write: WriteFiles<'_>) -> Result<(), Error> {
        write()
    }
}

struct Silent;

impl Frontend for Silent {}

/// All that a command is given beside its options. It works on the current rayon pool.
pub struct CommandRuntime<'a> {
    /// The policies that names can refer to.
    pub policies: &'a dyn PolicySource,
    /// Takes messages and progress.
    pub frontend: &'a dyn Frontend,
    /// Ends the command early, with [`Error::Cancelled`].
    pub cancel: Cancel,
    /// Runs batches of simulations in place of this process's threads.
    pub cluster: Option<&'a dyn Executor>,
    /// Where the report and its files go.
    pub destination: Destination,
    /// The file that the options came from, which no output may replace.
    pub scenario_file: Option<PathBuf>,
}

impl<'a> CommandRuntime<'a> {
    /// A silent runtime that writes no files.
    pub fn new(policies: &'a dyn PolicySource) -> Self {
        Self {
            policies,
            frontend: &Silent,
            cancel: Cancel::default(),
            cluster: None,
            destination: Destination::Nowhere,
            scenario_file: None,
        }
    }

    /// `files` and the scenario file: all that a command reads.
    pub fn inputs(&self, files: impl IntoIterator<Item = PathBuf>) -> Vec<PathBuf> {
        let scenario_file = self.scenario_file.clone();
        files.into_iter().chain(scenario_file).collect()
    }

    /// An executor that knows the policies that have been imported so far.
    pub(super) fn executor(&self) -> impl Executor + '_ {
        RuntimeExecutor {
            local: Local::new(&self.policies.registry()).cancelled_by(&self.cancel),
            cluster: self.cluster,
            frontend: self.frontend,
        }
    }
}

/// Runs each batch here or on the cluster, and shows its progress.
struct RuntimeExecutor<'a> {
    local: Local,
    cluster: Option<&'a dyn Executor>,
    frontend: &'a dyn Frontend,
}

impl Executor for RuntimeExecutor<'_> {
    fn run(
        &self,
        jobs: &[Job],
        done: &(dyn Fn(usize, &Outcome) + Sync),
    ) -> Result<Vec<Outcome>, Error> {
        let progress = self.frontend.progress(jobs.len() as u64, "runs");
        let executor = self.cluster.unwrap_or(&self.local);
        executor.run(jobs, &|index, outcome| {
            done(index, outcome);
            if let Some(add) = &progress {
                add(1);
            }
        })
    }
}
