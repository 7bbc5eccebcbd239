//! Each command's whole work, from typed options to a [`Report`] and its folder.
//!
//! The command line and the Python package only fill in a [`Study`] and a [`CommandRuntime`], and show
//! the report.
//!
//! ```
//! use dryserve_studies::commands::{CompareCommand, CommandRuntime, Study};
//! use dryserve_studies::Registry;
//!
//! let mut command = CompareCommand::default();
//! command.0.scenario.workload.num_prompts = Some(20);
//! let report = command.execute(&CommandRuntime::new(&Registry::default()))?;
//! assert!(report.passed() && report.text().contains("sglang"));
//! # Ok::<(), dryserve_studies::Error>(())
//! ```

mod check;
mod finished_run;
mod folder;
mod inspect;
mod plan;
mod plugins;
mod policies;
mod replay;
mod report;
mod run;
mod runtime;
mod sweep;

pub use check::CheckCommand;
pub use finished_run::{FinishedRun, StepRow};
pub use folder::ResultFolder;
pub use inspect::InspectCommand;
pub use plan::PlanCommand;
pub use plugins::{Plugin, PolicySource};
pub use policies::PoliciesCommand;
pub use replay::ReplayCommand;
pub use report::{Render, Report, Study, pretty_json};
pub use run::{CompareCommand, RunCommand};
pub use runtime::{CommandRuntime, Destination, Frontend, OutputOptions, ProgressFn, WriteFiles};
pub use sweep::SweepCommand;
