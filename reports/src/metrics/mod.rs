//! The figures of a run.

mod counts;
mod latency;
mod overload;
mod ratio;
mod sample;
mod slo;
mod summary;

pub use latency::{Latency, LatencyKey, Statistic};
pub use ratio::ratio;
pub use sample::{Sample, Stats};
pub use slo::{Slo, SloError};
pub use summary::{ClassSummary, Summary};
