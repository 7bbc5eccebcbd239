//! The metrics of vLLM's that are read, without their `vllm:` prefix.

use dryserve_reports::Latency;

const GAUGES: [&str; 6] = [
    "num_requests_running",
    "num_requests_waiting",
    "kv_cache_usage_perc",
    "gpu_cache_usage_perc",
    "gpu_prefix_cache_hit_rate",
    "cache_config_info",
];

/// Each counter's key in a delta, and its metric's names from the newest.
pub(super) const COUNTERS: [(&str, &[&str]); 9] = [
    ("input", &["prompt_tokens_total"]),
    ("output", &["generation_tokens_total"]),
    ("finished", &["request_success_total"]),
    ("preemptions", &["num_preemptions_total"]),
    ("steps", &["iteration_tokens_total_count"]),
    (
        "queries",
        &[
            "prefix_cache_queries_total",
            "gpu_prefix_cache_queries_total",
        ],
    ),
    (
        "hits",
        &["prefix_cache_hits_total", "gpu_prefix_cache_hits_total"],
    ),
    ("drafts", &["spec_decode_num_draft_tokens_total"]),
    ("accepted", &["spec_decode_num_accepted_tokens_total"]),
];

/// The names of a latency's histogram, from the newest.
pub(super) fn histogram_names(latency: Latency) -> &'static [&'static str] {
    match latency {
        Latency::Ttft => &["time_to_first_token_seconds"],
        Latency::Tpot => &["request_time_per_output_token_seconds"],
        Latency::Itl => &[
            "inter_token_latency_seconds",
            "time_per_output_token_seconds",
        ],
        Latency::E2el => &["e2e_request_latency_seconds"],
    }
}

/// Whether `name` is one of those gauges or counters, or a part of one of those histograms.
pub(super) fn is_read(name: &str) -> bool {
    if GAUGES.contains(&name) || COUNTERS.iter().any(|(_, names)| names.contains(&name)) {
        return true;
    }
    let Some((family, "bucket" | "count" | "sum")) = name.rsplit_once('_') else {
        return false;
    };
    Latency::ALL
        .into_iter()
        .any(|latency| histogram_names(latency).contains(&family))
}
