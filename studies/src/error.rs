//! Everything that can go wrong.

use std::fmt::Display;
use std::path::Path;

use dryserve_settings::SettingError;
use dryserve_sim::{RunError, UnknownName};

/// Why there is no answer. Each message names the place and the cure.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Options or a file that cannot be used.
    #[error("{0}")]
    Input(String),
    /// A name that matches nothing.
    #[error(transparent)]
    Unknown(#[from] UnknownName),
    /// The workload cannot be made.
    #[error(transparent)]
    Workload(#[from] dryserve_workloads::Error),
    /// The model, the GPU or their pairing cannot be used.
    #[error(transparent)]
    Cost(#[from] dryserve_cost::Error),
    /// The GPU cannot be timed.
    #[error(transparent)]
    Calibrate(#[from] dryserve_calibrate::Error),
    /// A policy's options cannot be used.
    #[error(transparent)]
    Policy(#[from] dryserve_policies::SetupError),
    /// A file cannot be written.
    #[error(transparent)]
    Out(#[from] dryserve_reports::OutError),
    /// The caller asked for the work to stop.
    #[error("cancelled")]
    Cancelled,
    /// A policy broke an invariant.
    #[error("{policy}: {violation}")]
    Violation {
        /// The policy.
        policy: String,
        /// What it did.
        violation: RunError,
    },
}

/// Refuses the input with `problem` unless `condition` holds.
pub(crate) fn require(condition: bool, problem: &str) -> Result<(), Error> {
    if condition {
        Ok(())
    } else {
        Err(Error::Input(problem.to_owned()))
    }
}

impl From<SettingError> for Error {
    fn from(error: SettingError) -> Self {
        match error {
            SettingError::Unknown(unknown) => Self::Unknown(unknown),
            SettingError::Invalid(problem) => Self::Input(problem),
        }
    }
}

impl Error {
    /// A fault in a file, at a line counted from 1.
    pub fn at(path: &Path, line: usize, problem: impl Display) -> Self {
        Self::Input(format!("{}, line {line}: {problem}", path.display()))
    }

    /// A fault in a file as a whole.
    pub fn file(path: &Path, problem: impl Display) -> Self {
        Self::Input(format!("{}: {problem}", path.display()))
    }

    /// The name that matched nothing, if that is the fault.
    pub fn unknown_name(&self) -> Option<&str> {
        match self {
            Self::Unknown(unknown)
            | Self::Workload(dryserve_workloads::Error::Unknown(unknown))
            | Self::Cost(dryserve_cost::Error::Unknown(unknown))
            | Self::Cost(dryserve_cost::Error::UnknownModel(unknown))
            | Self::Policy(dryserve_policies::SetupError::Unknown(unknown)) => Some(&unknown.name),
            Self::Cost(dryserve_cost::Error::UnknownCheckpoint(id)) => Some(id),
            _ => None,
        }
    }
}
