//! The figures of a run.

mod latency;
mod overload;
mod sample;
mod slo;
mod summary;

pub use latency::{Latency, LatencyKey, Statistic};
pub use sample::{Sample, Stats};
pub use slo::{Slo, SloError};
pub use summary::{ClassSummary, Summary};

/// `part / whole`, which is undefined unless `whole` is positive.
pub fn ratio(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| part / whole)
}
