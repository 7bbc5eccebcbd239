//! AIPerf's summary, as JSON or as CSV.

use std::collections::BTreeMap;
use std::io::{BufRead, Read};

use dryserve_reports::{Latency, Stats};
use serde::Deserialize;

use super::aiperf::{LATENCIES, unit_ms};
use super::object::LazyObject;
use crate::read::error::{ReadError, all_plausible, excerpt};
use crate::read::lines::NO_BREAK_SPACE;
use crate::read::round::Round;

/// A count in a summary.
struct CountNames {
    /// Its key in a round.
    key: &'static str,
    json_name: &'static str,
    /// Its title in the CSV, in lower case and with `_` for spaces.
    csv_title: &'static str,
}

const COUNTS: [CountNames; 4] = [
    CountNames {
        key: "completed",
        json_name: "request_count",
        csv_title: "request_count",
    },
    CountNames {
        key: "failed",
        json_name: "error_request_count",
        csv_title: "error_request_count",
    },
    CountNames {
        key: "total_input_tokens",
        json_name: "total_isl",
        csv_title: "total_input_sequence_length",
    },
    CountNames {
        key: "total_output_tokens",
        json_name: "total_osl",
        csv_title: "total_output_sequence_length",
    },
];
/// Each rate's key in a round, and its name in a summary.
const RATES: [(&str, &str); 3] = [
    ("request_throughput", "request_throughput"),
    ("output_throughput", "output_token_throughput"),
    ("request_goodput", "goodput"),
];
const DURATION: &str = "benchmark_duration";

const LARGEST_CSV_MIB: u64 = 16;

/// One metric of a summary.
#[derive(Default, Deserialize)]
struct SummaryMetric {
    #[serde(default)]
    unit: String,
    avg: Option<f64>,
    p50: Option<f64>,
    p90: Option<f64>,
    p99: Option<f64>,
}

/// The round of `profile_export_aiperf.json`.
pub(super) fn from_json(file: &LazyObject) -> Result<Round, String> {
    let mut names = COUNTS.map(|count| count.json_name).to_vec();
    names.extend(names_in_both_forms());
    let mut metrics = BTreeMap::new();
    for name in names {
        if let Some(metric) = file.get(name)? {
            metrics.insert(name, metric);
        }
    }
    summary_round(&metrics)
}

/// The metrics that the JSON and the CSV name alike.
fn names_in_both_forms() -> Vec<&'static str> {
    let mut names = RATES.map(|(_, name)| name).to_vec();
    names.extend(LATENCIES);
    names.push(DURATION);
    names
}

fn name_of_csv_title(title: &str) -> Option<&'static str> {
    let title = title.replace(' ', "_");
    match COUNTS.iter().find(|count| count.csv_title == title) {
        Some(count) => Some(count.json_name),
        None => names_in_both_forms()
            .into_iter()
            .find(|name| *name == title),
    }
}

/// The round of AIPerf's `profile_export_aiperf.csv`.
pub fn read_aiperf_csv(input: impl BufRead) -> Result<Round, ReadError> {
    let mut text = Vec::new();
    let limit_bytes = LARGEST_CSV_MIB << 20;
    input.take(limit_bytes).read_to_end(&mut text)?;
    if text.len() as u64 == limit_bytes {
        return Err(ReadError::File(format!(
            "AIPerf's summary may have {LARGEST_CSV_MIB} MiB"
        )));
    }
    let text = String::from_utf8_lossy(&text)
        .replace(NO_BREAK_SPACE, " ")
        .to_lowercase();
    let header = text
        .lines()
        .find(|line| line.contains("metric") && line.contains("avg"));
    let delimiter = header.and_then(|line| line.bytes().find(|byte| b",;\t|".contains(byte)));
    let mut reader = csv::ReaderBuilder::new();
    reader
        .has_headers(false)
        .flexible(true)
        .trim(csv::Trim::All)
        .delimiter(delimiter.unwrap_or(b','));
    // The file is several tables, each under a header of its own.
    let mut columns = Vec::new();
    let mut metrics = BTreeMap::new();
    for row in reader.from_reader(text.as_bytes()).into_records() {
        let row = row.map_err(|error| ReadError::File(error.to_string()))?;
        let cells: Vec<_> = row.iter().map(str::to_owned).collect();
        if cells.iter().any(|cell| cell == "metric") {
            columns = cells;
        } else {
            let line = row.position().map_or(0, csv::Position::line);
            metrics.extend(
                csv_metric(&columns, &cells).map_err(|cause| ReadError::Line(line, cause))?,
            );
        }
    }
    summary_round(&metrics).map_err(ReadError::File)
}

/// The metric and the figures of a row, if it is one that is read.
fn csv_metric(
    columns: &[String],
    cells: &[String],
) -> Result<Option<(&'static str, SummaryMetric)>, String> {
    let cell = |name: &str| {
        let mut pairs = columns.iter().zip(cells);
        let (_, cell) = pairs.find(|(column, cell)| *column == name && !cell.is_empty())?;
        Some(cell.as_str())
    };
    // Such as `request latency (ms)`.
    let title = cell("metric").unwrap_or("");
    let (title, unit) = title
        .trim_end_matches(')')
        .split_once(" (")
        .unwrap_or((title, ""));
    let Some(name) = name_of_csv_title(title) else {
        return Ok(None);
    };
    let number = |column: &str| cell(column).map(parse_number).transpose();
    let metric = SummaryMetric {
        unit: unit.to_owned(),
        avg: number("avg")?.or(number("value")?),
        p50: number("p50")?,
        p90: number("p90")?,
        p99: number("p99")?,
    };
    Ok(Some((name, metric)))
}

fn parse_number(text: &str) -> Result<f64, String> {
    text.parse().map_err(|_| {
        let shown = excerpt(text.as_bytes());
        format!("`{shown}` is not a number such as 1234.5")
    })
}

fn summary_round(metrics: &BTreeMap<&str, SummaryMetric>) -> Result<Round, String> {
    if metrics.values().all(|metric| metric.avg.is_none()) {
        let cause =
            "it is not a result of vllm bench serve or GuideLLM, and has no `avg` of AIPerf's";
        return Err(cause.to_owned());
    }
    for (name, metric) in metrics {
        let values = [metric.avg, metric.p50, metric.p90, metric.p99];
        all_plausible(name, values.iter().flatten())?;
    }
    let mut round = Round::new("aiperf", "AIPerf");
    let average = |name: &str| metrics.get(name)?.avg;
    for count in COUNTS {
        round.set_count(count.key, average(count.json_name));
    }
    for (key, name) in RATES {
        round.set(key, average(name));
    }
    if let Some(metric) = metrics.get(DURATION)
        && let Some(duration) = metric.avg
    {
        round.set(
            "duration",
            duration * (unit_ms(DURATION, &metric.unit)? / 1e3),
        );
    }
    for (latency, name) in Latency::ALL.into_iter().zip(LATENCIES) {
        let Some(metric) = metrics.get(name) else {
            continue;
        };
        let scale = unit_ms(name, &metric.unit)?;
        let stats = Stats {
            mean: metric.avg,
            median: metric.p50,
            p90: metric.p90,
            p99: metric.p99,
        };
        round.set_latency(latency, |statistic| Some(stats.get(statistic)? * scale));
    }
    Ok(round)
}
