//! Running a [`Case`]: the usual loop and policies, with a step counter for a clock.

mod config;
mod recording;
mod replay;

pub(crate) use config::is_shared;
pub use dryserve_workloads::{Case, CaseRequest};
pub use recording::{
    AdmittedRequest, BlockIds, DraftCount, KnownRequest, RecordedStep, TokenCount,
};
pub(crate) use recording::{StepRecorder, step_at};
pub use replay::Replay;
