//! Reading what real engines and benchmark clients write.
//!
//! Logs, `/metrics` scrapes and result files all become [`Round`]s, whose figures have the names of
//! a [`Summary`](dryserve_reports::Summary)'s. Readers take UTF-8 text: opening and inflating is the caller's.

mod accuracy;
mod error;
mod lines;
mod log;
mod metrics;
mod recognise;
mod report;
mod results;
mod round;

pub use accuracy::{Accuracy, MeasuredRound, RunErrors};
pub use error::ReadError;
pub use log::{LogOptions, StepTimeLine, read_log, script_csv, script_text};
pub use metrics::{Scrape, Scrapes, read_scrapes};
pub use recognise::MeasurementFormat;
pub use report::{rounds_page, rounds_text};
pub use results::{BenchResult, read_aiperf_csv, read_bench_results, read_results};
pub use round::Round;
