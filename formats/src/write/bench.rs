//! The file of `vllm bench serve --save-result --save-detailed`.

use std::io::{self, Write};

use dryserve_reports::{Latency, LatencyKey, Sample, Statistic, ratio};
use dryserve_sim::{Nanos, Observer, Outcome, Record, Update};
use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::{Value, json};

use super::export::{Export, Finished, entry};

/// What the client would have been told.
#[derive(Debug, Clone, Default)]
pub struct BenchSettings {
    /// The model's name.
    pub model_id: String,
    /// The run's name.
    pub label: String,
    /// Requests a second. Without one, load that arrives over time gets its mean rate.
    pub request_rate: Option<f64>,
    /// The shape of the gaps between requests. The default is 1.
    pub burstiness: Option<f64>,
}

/// Gathers every gap between tokens, and writes the result when the run has ended.
#[derive(Debug)]
pub struct BenchJson<W> {
    out: W,
    settings: BenchSettings,
    /// By request.
    gaps: Vec<Vec<Nanos>>,
}

impl<W: Write> BenchJson<W> {
    /// A result that will go to `out`.
    pub fn new(out: W, settings: BenchSettings) -> Self {
        Self {
            out,
            settings,
            gaps: Vec::new(),
        }
    }
}

impl<W> Observer for BenchJson<W> {
    fn on_update(&mut self, update: &Update<'_>) {
        for emitted in update.emitted {
            entry(&mut self.gaps, emitted.id as usize).extend(emitted.gap);
        }
    }
}

impl<W: Write> Export for BenchJson<W> {
    fn finish(self: Box<Self>, run: Finished<'_>) -> io::Result<()> {
        let Self {
            mut out,
            settings,
            mut gaps,
        } = *self;
        let records = &run.result.records;
        gaps.resize_with(records.len(), Vec::new);
        // The client keeps a failed request's place, with nothing in it.
        for (gaps, record) in gaps.iter_mut().zip(records) {
            if !completed(record) {
                gaps.clear();
            }
        }
        let or_zero = |seconds: fn(&Record) -> f64| {
            JsonArray(records.iter().map(move |record| {
                if completed(record) {
                    seconds(record)
                } else {
                    0.0
                }
            }))
        };

        let mut json = serde_json::Serializer::new(&mut out);
        let mut map = json.serialize_map(None)?;
        for (key, value) in figures(&settings, run, &gaps) {
            map.serialize_entry(&key, &value)?;
        }
        map.serialize_entry(
            "input_lens",
            &JsonArray(run.workload.requests.iter().map(|r| r.prompt_len)),
        )?;
        let output_lens = records
            .iter()
            .map(|r| if completed(r) { r.output_tokens } else { 0 });
        map.serialize_entry("output_lens", &JsonArray(output_lens))?;
        map.serialize_entry(
            "ttfts",
            &or_zero(|record| (record.first_token - record.sent).as_secs()),
        )?;
        let itls = gaps
            .iter()
            .map(|gaps| JsonArray(gaps.iter().map(|gap| gap.as_secs())));
        map.serialize_entry("itls", &JsonArray(itls))?;
        map.serialize_entry("latencies", &or_zero(|record| record.e2el().as_secs()))?;
        map.serialize_entry(
            "start_times",
            &JsonArray(records.iter().map(|r| r.sent.as_secs())),
        )?;
        map.serialize_entry("generated_texts", &JsonArray(records.iter().map(|_| "")))?;
        map.serialize_entry("errors", &JsonArray(records.iter().map(error)))?;
        map.end()?;
        writeln!(out)
    }
}

fn completed(record: &Record) -> bool {
    record.outcome.is_completed()
}

fn error(record: &Record) -> String {
    match record.outcome {
        Outcome::Stop | Outcome::Length => String::new(),
        Outcome::Rejected(reason) => format!("rejected: {reason}"),
        other => other.name().to_owned(),
    }
}

/// All but the arrays. As in vLLM, a figure that is undefined is 0.
fn figures(
    settings: &BenchSettings,
    run: Finished<'_>,
    gaps: &[Vec<Nanos>],
) -> Vec<(String, Value)> {
    let Finished {
        workload,
        result,
        summary,
    } = run;
    let requests = workload.requests.len() as u64;
    let span = workload
        .requests
        .iter()
        .filter(|r| !r.follow_up)
        .map(|r| r.arrival)
        .max();
    let rate = settings
        .request_rate
        .or(ratio(requests as f64, span.unwrap_or_default().as_secs()));
    let tokens = summary.total_input_tokens + summary.total_output_tokens;
    let leading = [
        // Simulated time starts with 1970.
        ("date", json!("19700101-000000")),
        ("endpoint_type", json!("dryserve")),
        ("backend", json!("dryserve")),
        ("label", json!(settings.label)),
        ("model_id", json!(settings.model_id)),
        ("tokenizer_id", json!(settings.model_id)),
        ("num_prompts", json!(requests)),
        (
            "request_rate",
            rate.filter(|rate| rate.is_finite())
                .map_or(json!("inf"), Value::from),
        ),
        ("burstiness", json!(settings.burstiness.unwrap_or(1.0))),
        ("max_concurrency", json!(workload.max_concurrency)),
        ("duration", json!(summary.duration)),
        ("completed", json!(summary.completed)),
        ("failed", json!(requests - summary.completed)),
        ("total_input_tokens", json!(summary.total_input_tokens)),
        ("total_output_tokens", json!(summary.total_output_tokens)),
        (
            "request_throughput",
            json!(summary.request_throughput.unwrap_or(0.0)),
        ),
        ("request_goodput", json!(summary.request_goodput)),
        (
            "output_throughput",
            json!(summary.output_throughput.unwrap_or(0.0)),
        ),
        (
            "total_token_throughput",
            json!(ratio(tokens as f64, summary.duration).unwrap_or(0.0)),
        ),
    ];
    let mut figures: Vec<_> = leading.map(|(key, value)| (key.to_owned(), value)).into();
    figures.extend(latency_figures(&result.records, gaps));
    figures
}

fn latency_figures(records: &[Record], gaps: &[Vec<Nanos>]) -> Vec<(String, Value)> {
    let mut figures = Vec::new();
    let mut sample = Sample::default();
    for latency in Latency::ALL {
        match latency {
            Latency::Itl => sample.fill(gaps.iter().flatten().map(|gap| gap.as_millis())),
            _ => sample.fill(
                records
                    .iter()
                    .filter(|r| completed(r))
                    .filter_map(|r| latency.of(r)),
            ),
        };
        figures.push((
            format!("std_{}_ms", latency.name()),
            json!(sample.std().unwrap_or(0.0)),
        ));
        for statistic in Statistic::USUAL {
            let ms = sample.statistic(statistic).unwrap_or(0.0);
            figures.push((LatencyKey { statistic, latency }.to_string(), json!(ms)));
        }
    }
    figures
}

/// An iterator that serialises as an array.
struct JsonArray<I>(I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for JsonArray<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}
