//! GuideLLM's report.
//!
//! Its `inter_token_latency_ms` is a request's mean gap, which is vLLM's TPOT. Its
//! `time_per_output_token_ms` counts the first token too, and has no counterpart.

use dryserve_reports::{Latency, Stats};
use serde::Deserialize;
use serde_json::Value;

use super::object::LazyObject;
use crate::read::error::{all_plausible, plausible};
use crate::read::round::Round;

#[derive(Deserialize)]
struct LoadLevel {
    duration: Option<f64>,
    config: Option<LevelConfig>,
    /// Where older reports have the strategy.
    args: Option<LevelConfig>,
    /// Where they have the counts of requests.
    request_totals: Option<RequestTotals>,
    metrics: LazyObject,
}

#[derive(Deserialize)]
struct LevelConfig {
    strategy: Value,
}

#[derive(Deserialize)]
struct RequestTotals {
    successful: u64,
    errored: u64,
    incomplete: u64,
}

#[derive(Deserialize)]
struct MetricByStatus {
    successful: MetricStats,
}

#[derive(Deserialize)]
struct MetricStats {
    mean: f64,
    median: f64,
    count: u64,
    total_sum: Option<f64>,
    percentiles: MetricPercentiles,
}

#[derive(Deserialize)]
struct MetricPercentiles {
    p90: f64,
    p99: f64,
}

/// One round for each load level.
pub(super) fn rounds(file: &LazyObject) -> Result<Vec<Round>, String> {
    let benchmarks: Vec<LoadLevel> = file.require("benchmarks")?;
    benchmarks
        .into_iter()
        .enumerate()
        .map(|(index, benchmark)| round(index, benchmark))
        .collect()
}

fn round(index: usize, benchmark: LoadLevel) -> Result<Round, String> {
    let LoadLevel {
        duration,
        config,
        args,
        request_totals,
        metrics,
    } = benchmark;
    let strategy = config
        .or(args)
        .map_or(Value::Null, |config| config.strategy);
    let kind = strategy["type_"].as_str().unwrap_or("benchmark");
    let mut round = Round::new("guidellm", format!("{kind} {index}"));
    let metric = |name: &str| -> Result<Option<MetricStats>, String> {
        let Some(MetricByStatus { successful: stats }) = metrics.get(name)? else {
            return Ok(None);
        };
        all_plausible(
            name,
            &[
                stats.mean,
                stats.median,
                stats.percentiles.p90,
                stats.percentiles.p99,
            ],
        )?;
        all_plausible(name, &stats.total_sum)?;
        Ok(Some(stats))
    };
    let totals: RequestTotals = match request_totals {
        Some(totals) => totals,
        None => metrics.require("request_totals")?,
    };
    round.set("completed", totals.successful);
    round.set("failed", totals.errored);
    round.set("aborted", totals.incomplete);
    round.set(
        "duration",
        duration
            .map(|seconds| plausible("duration", seconds))
            .transpose()?,
    );
    round.set("request_rate", strategy["rate"].as_f64());
    round.set("max_concurrency", strategy["streams"].as_u64());
    round.set_count(
        "total_input_tokens",
        metric("prompt_token_count")?.and_then(|stats| stats.total_sum),
    );
    round.set_count(
        "total_output_tokens",
        metric("output_token_count")?.and_then(|stats| stats.total_sum),
    );
    round.set(
        "request_throughput",
        metric("requests_per_second")?.map(|stats| stats.mean),
    );
    round.set(
        "output_throughput",
        metric("output_tokens_per_second")?.map(|stats| stats.mean),
    );
    let latencies = [
        (Latency::Ttft, "time_to_first_token_ms", 1.0),
        (Latency::Tpot, "inter_token_latency_ms", 1.0),
        (Latency::E2el, "request_latency", 1e3),
    ];
    for (latency, name, to_ms) in latencies {
        let Some(stats) = metric(name)?.filter(|stats| stats.count > 0) else {
            continue;
        };
        let stats_ms = Stats {
            mean: Some(stats.mean * to_ms),
            median: Some(stats.median * to_ms),
            p90: Some(stats.percentiles.p90 * to_ms),
            p99: Some(stats.percentiles.p99 * to_ms),
        };
        round.set_latency(latency, |statistic| stats_ms.get(statistic));
    }
    round.note(
        "GuideLLM does not interpolate percentiles, and weighs each request's TPOT by its tokens.",
    );
    round.forget_latencies_of_no_request();
    Ok(round)
}
