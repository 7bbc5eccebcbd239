//! Times CUDA kernels for dryserve's GPU profiles.
//!
//! A [`TimingPlan`] lists the [`TimingJob`]s that a deployment needs. [`Calibration::measure`]
//! times them on a [`TimedDevice`] through a [`DeviceTimer`], and keeps each result in a
//! [`MeasurementJournal`]. The timings are fitted by `dryserve_cost`, as anyone's are. CUDA is
//! loaded by [`Gpu::open`] and not before.
//! Without the default `cuda` feature, that call returns an error and everything else works.
//!
//! ```no_run
//! use dryserve_calibrate::{Calibration, TimedDevice, Gpu, MeasurementJournal, TimingPlan};
//! use dryserve_cost::DeploymentOptions;
//!
//! let deployment = DeploymentOptions::default().resolve()?;
//! let gpu = Gpu::open(deployment.gpus())?;
//! let sheet = gpu.card().data_sheet();
//! let plan = TimingPlan::new(&deployment, &sheet, gpu.gpus());
//! let journal = MeasurementJournal::open("measurements.jsonl".as_ref(), gpu.card())?;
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
mod error;
mod grid;
mod journal;
mod measure;
#[cfg(not(feature = "cuda"))]
mod no_cuda;
mod plan;
mod timer;
mod work;

pub use calibration::Calibration;
pub use compare::{TimePair, TimingComparison};
#[cfg(feature = "cuda")]
pub use cuda::{Compiled, Gpu, compile_kernels};
#[cfg(feature = "cuda")]
pub use cudarc;
pub use device::{Captured, Card, Library, TimedDevice};
pub use error::Error;
pub(crate) use error::Result;
pub use journal::MeasurementJournal;
pub use measure::{Measurement, TimingJob, TimingMethod};
#[cfg(not(feature = "cuda"))]
pub use no_cuda::Gpu;
pub use plan::TimingPlan;
pub use timer::{DeviceClock, DeviceTimer};
pub use work::{DenseModel, HeadShape, TimedBatch, Work};
