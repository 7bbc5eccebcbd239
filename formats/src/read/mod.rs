//! Reading what real engines and benchmark clients write.
//!
//! Logs, `/metrics` scrapes and result files all become [`Round`]s, whose figures have the names of
//! a [`Summary`](dryserve_reports::Summary)'s. Readers take UTF-8 text: opening and inflating is the caller's.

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

pub use metrics::{Scrape, Scrapes, read_scrapes};
pub use report::{rounds_page, rounds_text};
pub use results::{BenchResult, read_aiperf_csv, read_bench_results, read_results};
pub use round::Round;

const NO_BREAK_SPACE: &str = "\u{a0}";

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
        let head = String::from_utf8_lossy(head).replace(NO_BREAK_SPACE, " ");
        let has = |text: &str| head.contains(text);
        let has_key = |key: &str| has(&format!("\"{key}\""));
        let lines = || head.lines().map(str::trim_start);
        let has_line = |start: &str| lines().any(|line| line.starts_with(start));
        // vLLM's, AIPerf's and GuideLLM's keys. A trace may have a `completed` or a `duration` too.
        let is_result = || {
            let of_vllm = ["backend", "num_prompts", "request_rate", "mean_ttft_ms"];
            (has_key("completed") && has_key("duration") && of_vllm.into_iter().any(has_key))
                || (has_key("request_start_ns") && has_key("metrics"))
                || (has_key("avg") && (has_key("request_latency") || has_key("request_throughput")))
                || has_key("guidellm_version")
                || (has_key("benchmarks") && has_key("type_"))
        };
        if log::SIGNS.into_iter().any(has) && !(head.trim_start().starts_with('{') && is_result()) {
            Some(Self::Log)
        } else if ["# TYPE ", "# HELP ", "vllm:"].into_iter().any(has_line) {
            Some(Self::Scrape)
        } else if has_line("{") || has_line("[{") {
            is_result().then_some(Self::Results)
        } else {
            head.to_lowercase()
                .contains("request latency (")
                .then_some(Self::AiperfCsv)
        }
    }
}

/// The start of `text`, to quote in a message.
fn excerpt(text: &[u8]) -> String {
    let shown =
        dryserve_reports::text::printable(&String::from_utf8_lossy(&text[..text.len().min(60)]));
    if text.len() > 60 {
        shown + "…"
    } else {
        shown
    }
}
