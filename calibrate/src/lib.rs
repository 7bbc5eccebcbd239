//! Times CUDA kernels for dryserve's GPU profiles.
//!
//! A [`Plan`] lists the [`Job`]s that a deployment needs. [`Calibration::measure`] times them on a
//! [`Device`] through a [`DeviceTimer`], and keeps each result in a [`Journal`]. The timings are
//! fitted by `dryserve_cost`, as anyone's are. CUDA is loaded by [`Gpu::open`] and not before.
//! Without the default `cuda` feature, that call returns an error and everything else works.
//!
//! ```no_run
//! use dryserve_calibrate::{Calibration, Device, Gpu, Journal, Plan};
//! use dryserve_cost::DeploymentOptions;
//!
//! let deployment = DeploymentOptions::default().resolve()?;
//! let gpu = Gpu::open(deployment.gpus())?;
//! let sheet = gpu.card().data_sheet();
//! let plan = Plan::new(&deployment, &sheet, gpu.gpus());
//! let journal = Journal::open("measurements.jsonl".as_ref(), gpu.card())?;
//! let calibration = Calibration::measure(&gpu, sheet, &plan, journal, |_| {})?;
//! println!("{}", calibration.profile()?.to_toml());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod calibration;
mod compare;
#[cfg(feature = "cuda")]
#[allow(unsafe_code)]
mod cuda;
mod device;
mod journal;
mod measure;
#[cfg(not(feature = "cuda"))]
mod no_cuda;
mod plan;
mod timer;
mod work;

use std::path::PathBuf;

pub use calibration::Calibration;
pub use compare::{Comparison, Pair};
#[cfg(feature = "cuda")]
pub use cuda::{Compiled, Gpu, compile_kernels};
#[cfg(feature = "cuda")]
pub use cudarc;
pub use device::{Captured, Card, Device, Library};
pub use journal::Journal;
pub use measure::{Job, Measurement, Method};
#[cfg(not(feature = "cuda"))]
pub use no_cuda::Gpu;
pub use plan::Plan;
pub use timer::{Clock, DeviceTimer};
pub use work::{Batch, Dense, HeadShape, Work};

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

type Result<T, E = Error> = std::result::Result<T, E>;
