//! GuideLLM's report.
//!
//! Its `inter_token_latency_ms` is a request's mean gap, which is vLLM's TPOT. Its
//! `time_per_output_token_ms` counts the first token too, and has no counterpart.

use serde::Deserialize;
use serde_json::Value;

use super::Object;
use crate::read::Round;
use crate::read::round::plausible;
use dryserve_reports::{Latency, Stats};

#[derive(Deserialize)]
struct Benchmark {
    duration: Option<f64>,
    config: Option<Config>,
    /// Where older reports have the strategy.
    args: Option<Config>,
    /// Where they have the counts of requests.
    request_totals: Option<Totals>,
    metrics: Object,
}

#[derive(Deserialize)]
struct Config {
    strategy: Value,
}

#[derive(Deserialize)]
struct Totals {
    successful: u64,
    errored: u64,
    incomplete: u64,
}

#[derive(Deserialize)]
struct Metric {
    successful: Distribution,
}

#[derive(Deserialize)]
struct Distribution {
    mean: f64,
    median: f64,
    count: u64,
    total_sum: Option<f64>,
    percentiles: Percentiles,
}

#[derive(Deserialize)]
struct Percentiles {
    p90: f64,
    p99: f64,
}

/// One round for each load level.
pub(super) fn rounds(file: &Object) -> Result<Vec<Round>, String> {
    let benchmarks: Vec<Benchmark> = file.require("benchmarks")?;
    benchmarks
        .into_iter()
        .enumerate()
        .map(|(index, benchmark)| round(index, benchmark))
        .collect()
}

fn round(index: usize, benchmark: Benchmark) -> Result<Round, String> {
    let Benchmark {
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
    let metric = |name: &str| -> Result<Option<Distribution>, String> {
        let Some(Metric { successful: d }) = metrics.get(name)? else {
            return Ok(None);
        };
        let values = [d.mean, d.median, d.percentiles.p90, d.percentiles.p99].into_iter();
        values
            .chain(d.total_sum)
            .try_for_each(|value| plausible(name, value).map(drop))?;
        Ok(Some(d))
    };
    let totals: Totals = request_totals.map_or_else(|| metrics.require("request_totals"), Ok)?;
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
        metric("prompt_token_count")?.and_then(|d| d.total_sum),
    );
    round.set_count(
        "total_output_tokens",
        metric("output_token_count")?.and_then(|d| d.total_sum),
    );
    round.set(
        "request_throughput",
        metric("requests_per_second")?.map(|d| d.mean),
    );
    round.set(
        "output_throughput",
        metric("output_tokens_per_second")?.map(|d| d.mean),
    );
    let latencies = [
        (Latency::Ttft, "time_to_first_token_ms", 1.0),
        (Latency::Tpot, "inter_token_latency_ms", 1.0),
        (Latency::E2el, "request_latency", 1e3),
    ];
    for (latency, name, to_ms) in latencies {
        let Some(d) = metric(name)?.filter(|d| d.count > 0) else {
            continue;
        };
        let [mean, median, p90, p99] = [d.mean, d.median, d.percentiles.p90, d.percentiles.p99]
            .map(|value| Some(value * to_ms));
        round.set_latency(latency, |statistic| {
            Stats {
                mean,
                median,
                p90,
                p99,
            }
            .get(statistic)
        });
    }
    round.note(
        "GuideLLM does not interpolate percentiles, and weighs each request's TPOT by its tokens.",
    );
    round.forget_latencies_of_no_request();
    Ok(round)
}
