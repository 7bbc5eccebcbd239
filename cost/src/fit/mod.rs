//! Fits a profile to kernel timings, whoever measured them.
//!
//! Timings come from a [table](read_table) or from the [published] ones, and [`fit_profile`] makes
//! a [`Surface`](crate::Surface) of each engine's kernel in each precision.

pub mod published;
mod solve;
mod surface;
mod table;
mod timing;

pub use surface::fit_profile;
pub use table::{TimingRow, read_table, write_table};
pub use timing::KernelTiming;
