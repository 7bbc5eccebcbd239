//! Reading what real engines and benchmark clients write.
//!
//! Logs, `/metrics` scrapes and result files all become [`Round`]s, whose figures have the names of
//! a [`Summary`](crate::Summary)'s. Readers take UTF-8 text: opening and inflating is the caller's.

mod accuracy;
mod lines;
mod log;
mod metrics;
mod report;
mod results;
mod round;

use std::io;

pub use accuracy::{Accuracy, Difference, Measured};
pub use log::{LogOptions, StepTimeLine, read_log, script_csv, script_text};
pub(crate) use log::{NO_SLEEP_MARK, ROUND_MARK, SUMMARY_MARK};
use memchr::memmem;
pub use metrics::{Scrape, Scrapes, read_scrapes};
pub use report::{rounds_page, rounds_text};
pub use results::{BenchResult, read_aiperf_csv, read_bench_results, read_results};
pub use round::Round;

/// Why a file cannot be read. The caller adds the file's name.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// Its bytes could not be had.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// One of its lines is wrong.
    #[error("line {0}: {1}")]
    Line(u64, String),
    /// It is wrong as a whole.
    #[error("{0}")]
    File(String),
    /// It has no line that the reader knows.
    #[error("it has no iteration or batch line of an engine, and no benchmark summary")]
    NotALog,
}

/// A kind of file that this module reads.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Format {
    /// An engine's or a benchmark client's output, for [`read_log`].
    Log,
    /// Prometheus text, for [`read_scrapes`].
    Scrape,
    /// A benchmark client's JSON, for [`read_results`].
    Results,
    /// AIPerf's summary as CSV, for [`read_aiperf_csv`].
    AiperfCsv,
}

impl Format {
    /// The format of a file that starts with `head`. A log may give no sign so early.
    pub fn recognise(head: &[u8]) -> Option<Self> {
        let has = |text: &str| memmem::find(head, text.as_bytes()).is_some();
        let has_line = |start: &str| {
            let mut lines = head.split(|&byte| byte == b'\n');
            lines.any(|line| line.trim_ascii_start().starts_with(start.as_bytes()))
        };
        let is_result = || {
            (has("\"completed\"") && has("\"duration\""))
                || (has("\"request_start_ns\"") && has("\"metrics\""))
                || (has("\"avg\"") && (has("\"request_latency\"") || has("\"request_throughput\"")))
                || has("\"guidellm_version\"")
                || has("\"benchmarks\"")
        };
        if head.trim_ascii_start().starts_with(b"{") && is_result() {
            Some(Self::Results)
        } else if log::SIGNS.into_iter().any(has) {
            Some(Self::Log)
        } else if ["# TYPE ", "# HELP ", "vllm:", "vllm_"].into_iter().any(has_line) {
            Some(Self::Scrape)
        } else {
            (has("Metric") && has("Request Latency (")).then_some(Self::AiperfCsv)
        }
    }
}

/// The start of `text`, to quote in a message.
fn excerpt(text: &[u8]) -> String {
    let shown = crate::text::printable(&String::from_utf8_lossy(&text[..text.len().min(60)]));
    if text.len() > 60 { shown + "…" } else { shown }
}
