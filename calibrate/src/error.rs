//! Why something could not be timed.

use std::path::PathBuf;

/// Why something could not be timed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The machine lacks a GPU or a library. The text says how to get it.
    #[error("{0}")]
    Missing(String),
    /// This work cannot run here, though other work may.
    #[error("{0}")]
    Unsupported(String),
    /// A call to CUDA or one of its libraries failed.
    #[error("{0}")]
    Cuda(String),
    /// A kernel disagrees with its CPU reference.
    #[error("{0}, so it is not timed; please report this with the GPU's name")]
    Wrong(String),
    /// The journal cannot be used.
    #[error("{}: {}", .0.display(), .1)]
    Journal(PathBuf, String),
    /// The cost model refused.
    #[error(transparent)]
    Cost(#[from] dryserve_cost::Error),
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;
