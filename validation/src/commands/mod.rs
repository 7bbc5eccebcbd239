//! The commands that need real measurements. See [`dryserve_studies::commands`].

mod calibrate;
mod validate;

pub use calibrate::{CalibrateCommand, GpuTimingOptions};
pub use validate::ValidateCommand;
