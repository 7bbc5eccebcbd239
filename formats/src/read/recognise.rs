//! Telling the kinds of file apart by their first bytes.

use super::lines::NO_BREAK_SPACE;
use crate::marks::{ROUND_MARK, SUMMARY_MARK};

/// Text that only a log has.
const LOG_SIGNS: [&str; 6] = [
    ", global_rank = ",
    " context requests, ",
    "Prefill batch",
    "Decode batch",
    ROUND_MARK,
    SUMMARY_MARK,
];

/// A kind of file that this module reads.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MeasurementFormat {
    /// An engine's or a benchmark client's output, for [`read_log`](super::read_log).
    Log,
    /// Prometheus text, for [`read_scrapes`](super::read_scrapes).
    Scrape,
    /// A benchmark client's JSON, for [`read_results`](super::read_results).
    Results,
    /// AIPerf's summary as CSV, for [`read_aiperf_csv`](super::read_aiperf_csv).
    AiperfCsv,
}

impl MeasurementFormat {
    /// The format of a file that starts with `head`. A log may give no sign so early.
    pub fn recognise(head: &[u8]) -> Option<Self> {
        let head = String::from_utf8_lossy(head).replace(NO_BREAK_SPACE, " ");
        let has_line = |start: &str| {
            head.lines()
                .any(|line| line.trim_start().starts_with(start))
        };
        let has_log_sign = LOG_SIGNS.iter().any(|sign| head.contains(sign));
        // A result may quote a log's words among its generated texts.
        let is_result_document = head.trim_start().starts_with('{') && has_result_keys(&head);
        if has_log_sign && !is_result_document {
            Some(Self::Log)
        } else if has_line("# TYPE ") || has_line("# HELP ") || has_line("vllm:") {
            Some(Self::Scrape)
        } else if has_line("{") || has_line("[{") {
            has_result_keys(&head).then_some(Self::Results)
        } else if head.to_lowercase().contains("request latency (") {
            Some(Self::AiperfCsv)
        } else {
            None
        }
    }
}

fn has_result_keys(json: &str) -> bool {
    let has = |key: &str| json.contains(&format!("\"{key}\""));
    // A trace may have a `completed` or a `duration` too.
    let only_vllms = ["backend", "num_prompts", "request_rate", "mean_ttft_ms"];
    let is_vllm = has("completed") && has("duration") && only_vllms.into_iter().any(has);
    let is_aiperf_records = has("request_start_ns") && has("metrics");
    let is_aiperf_summary = has("avg") && (has("request_latency") || has("request_throughput"));
    let is_guidellm = has("guidellm_version") || (has("benchmarks") && has("type_"));
    is_vllm || is_aiperf_records || is_aiperf_summary || is_guidellm
}
