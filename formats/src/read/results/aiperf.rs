//! AIPerf's records of single requests.
//!
//! Its `inter_token_latency` is a request's mean gap, which is vLLM's TPOT. vLLM's ITL is its
//! `inter_chunk_latency`.

use dryserve_reports::{Latency, Sample, ratio};
use dryserve_sim::{Nanos, Record};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::object::LazyObject;
use crate::read::error::{excerpt, plausible};
use crate::read::round::{Round, completed_record};

/// The metric of each latency, in the order of [`Latency::ALL`].
pub(super) const LATENCIES: [&str; 4] = [
    "time_to_first_token",
    "inter_token_latency",
    "inter_chunk_latency",
    "request_latency",
];

/// The milliseconds in one `unit`.
pub(super) fn unit_ms(name: &str, unit: &str) -> Result<f64, String> {
    match unit {
        "ns" => Ok(1e-6),
        "us" => Ok(1e-3),
        "ms" => Ok(1.0),
        "s" | "sec" => Ok(1e3),
        _ => Err(format!(
            "`{name}` is in `{}`, not in ns, us, ms or sec",
            excerpt(unit.as_bytes())
        )),
    }
}

#[derive(Deserialize)]
struct RecordMetadata {
    request_start_ns: u64,
    request_end_ns: Option<u64>,
    benchmark_phase: Option<String>,
}

#[derive(Deserialize)]
struct RecordMetric {
    value: OneOrMany,
    #[serde(default)]
    unit: String,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "its value is not a number or a list of numbers")]
enum OneOrMany {
    One(f64),
    Many(Vec<f64>),
}

/// The values of the metric `name`, if there is one, times what `scale_of` gives for its unit.
fn metric_values(
    metrics: &LazyObject,
    name: &str,
    scale_of: impl Fn(&str) -> Result<f64, String>,
) -> Result<Vec<f64>, String> {
    let Some(RecordMetric { value, unit }) = metrics.get(name)? else {
        return Ok(Vec::new());
    };
    let scale = scale_of(&unit)?;
    let mut values = match value {
        OneOrMany::One(value) => vec![value],
        OneOrMany::Many(values) => values,
    };
    for value in &mut values {
        *value = plausible(name, *value * scale)?;
    }
    Ok(values)
}

/// The records of `profile_export.jsonl`, added up.
#[derive(Default)]
pub(super) struct AiperfRecords {
    completed: u64,
    failed: u64,
    warm_ups: u64,
    input_tokens: Option<f64>,
    output_tokens: Option<f64>,
    /// Like `last_end`, it counts from the epoch.
    first_start: Option<Nanos>,
    last_end: Nanos,
    /// In the order of [`Latency::ALL`].
    latencies_ms: [Vec<f64>; 4],
    records: Vec<Record>,
}

impl AiperfRecords {
    pub fn add(&mut self, line: &LazyObject) -> Result<(), String> {
        let metadata: RecordMetadata = line.require("metadata")?;
        if metadata
            .benchmark_phase
            .is_some_and(|phase| phase == "warmup")
        {
            self.warm_ups += 1;
            return Ok(());
        } else if line.get::<IgnoredAny>("error")?.is_some() {
            self.failed += 1;
            return Ok(());
        }
        self.completed += 1;
        let start = Nanos(metadata.request_start_ns);
        let end = Nanos(metadata.request_end_ns.unwrap_or(0));
        self.first_start = Some(self.first_start.map_or(start, |first| first.min(start)));
        self.last_end = self.last_end.max(end);
        self.add_metrics(&line.require("metrics")?)
    }

    fn add_metrics(&mut self, metrics: &LazyObject) -> Result<(), String> {
        let mut ttft_ms = None;
        let mut e2el_ms = None;
        for (index, name) in LATENCIES.into_iter().enumerate() {
            let values_ms = metric_values(metrics, name, |unit| unit_ms(name, unit))?;
            match Latency::ALL[index] {
                Latency::Ttft => ttft_ms = values_ms.first().copied(),
                Latency::E2el => e2el_ms = values_ms.first().copied(),
                Latency::Tpot | Latency::Itl => {}
            }
            self.latencies_ms[index].extend(values_ms);
        }
        let tokens = |name| metric_values(metrics, name, |_| Ok(1.0));
        if let Some(input) = tokens("input_sequence_length")?.pop() {
            *self.input_tokens.get_or_insert(0.0) += input;
        }
        if let Some(output) = tokens("output_sequence_length")?.pop() {
            *self.output_tokens.get_or_insert(0.0) += output;
            if let Some(ttft_ms) = ttft_ms
                && let Some(e2el_ms) = e2el_ms
            {
                self.records.push(completed_record(
                    0.0,
                    ttft_ms / 1e3,
                    e2el_ms / 1e3,
                    output as u32,
                ));
            }
        }
        Ok(())
    }

    pub fn round(self) -> Option<Round> {
        if self.completed + self.failed + self.warm_ups == 0 {
            return None;
        }
        let mut round = Round::new("aiperf", "AIPerf");
        let duration = self
            .first_start
            .map(|start| (self.last_end - start).as_secs());
        round.set("completed", self.completed);
        round.set("failed", self.failed);
        round.set_count("total_input_tokens", self.input_tokens);
        round.set_count("total_output_tokens", self.output_tokens);
        round.set("duration", duration);
        let rate = |total: Option<f64>| ratio(total?, duration?);
        round.set("request_throughput", rate(Some(self.completed as f64)));
        round.set("output_throughput", rate(self.output_tokens));
        let mut sample = Sample::default();
        for (latency, values) in Latency::ALL.into_iter().zip(self.latencies_ms) {
            sample.fill(values);
            round.set_latency(latency, |statistic| sample.statistic(statistic));
        }
        if self.warm_ups > 0 {
            round.note(format!("Warm-up requests are left out: {}.", self.warm_ups));
        }
        round.plotted.records = self.records;
        Some(round)
    }
}
