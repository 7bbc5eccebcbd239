//! AIPerf's records and summaries.
//!
//! Its `inter_token_latency` is a request's mean gap, which is vLLM's TPOT. vLLM's ITL is its
//! `inter_chunk_latency`.

use std::collections::BTreeMap;
use std::io::{BufRead, Read};

use dryserve_sim::{Nanos, Record};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::{Object, record};
use crate::read::round::plausible;
use crate::read::{NO_BREAK_SPACE, ReadError, Round, excerpt};
use dryserve_reports::ratio;
use dryserve_reports::{Latency, Sample, Statistic};

/// The metric of each latency, in the order of [`Latency::ALL`].
const LATENCIES: [&str; 4] = [
    "time_to_first_token",
    "inter_token_latency",
    "inter_chunk_latency",
    "request_latency",
];

/// A summary's counts: our key, the metric, and the title that the CSV gives it.
const COUNTS: [(&str, &str, &str); 4] = [
    ("completed", "request_count", "request_count"),
    ("failed", "error_request_count", "error_request_count"),
    (
        "total_input_tokens",
        "total_isl",
        "total_input_sequence_length",
    ),
    (
        "total_output_tokens",
        "total_osl",
        "total_output_sequence_length",
    ),
];
const RATES: [(&str, &str); 3] = [
    ("request_throughput", "request_throughput"),
    ("output_throughput", "output_token_throughput"),
    ("request_goodput", "goodput"),
];
const DURATION: &str = "benchmark_duration";

const LARGEST_CSV_MIB: u64 = 16;

/// The milliseconds in one `unit`.
fn unit_ms(name: &str, unit: &str) -> Result<f64, String> {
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
struct Metadata {
    request_start_ns: u64,
    request_end_ns: Option<u64>,
    benchmark_phase: Option<String>,
}

#[derive(Deserialize)]
struct Measured {
    value: Values,
    #[serde(default)]
    unit: String,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "its value is not a number or a list of numbers")]
enum Values {
    One(f64),
    Many(Vec<f64>),
}

/// The records of `profile_export.jsonl`, added up.
#[derive(Default)]
pub(super) struct Records {
    completed: u64,
    failed: u64,
    warm_ups: u64,
    tokens: [Option<f64>; 2],
    /// The first start and the last end, in nanoseconds since the epoch.
    span: Option<(u64, u64)>,
    latencies_ms: [Vec<f64>; 4],
    records: Vec<Record>,
}

impl Records {
    pub fn add(&mut self, line: &Object) -> Result<(), String> {
        let metadata: Metadata = line.require("metadata")?;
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
        let (start, end) = (
            metadata.request_start_ns,
            metadata.request_end_ns.unwrap_or(0),
        );
        self.span = Some(
            self.span
                .map_or((start, end), |span| (span.0.min(start), span.1.max(end))),
        );

        let metrics: Object = line.require("metrics")?;
        let values = |name: &str, is_time: bool| -> Result<Vec<f64>, String> {
            let Some(Measured { value, unit }) = metrics.get(name)? else {
                return Ok(Vec::new());
            };
            let scale = if is_time { unit_ms(name, &unit)? } else { 1.0 };
            let values = match value {
                Values::One(value) => vec![value],
                Values::Many(values) => values,
            };
            values
                .into_iter()
                .map(|value| plausible(name, value * scale))
                .collect()
        };
        let mut latest = [None; 4];
        for ((name, all), latest) in LATENCIES
            .into_iter()
            .zip(&mut self.latencies_ms)
            .zip(&mut latest)
        {
            let values = values(name, true)?;
            *latest = values.first().copied();
            all.extend(values);
        }
        let input = values("input_sequence_length", false)?.pop();
        let output = values("output_sequence_length", false)?.pop();
        for (total, tokens) in self.tokens.iter_mut().zip([input, output]) {
            *total = tokens
                .map(|tokens| tokens + total.unwrap_or(0.0))
                .or(*total);
        }
        if let ([Some(ttft), _, _, Some(e2el)], Some(output)) = (latest, output) {
            self.records
                .push(record(0.0, ttft / 1e3, e2el / 1e3, output as u32));
        }
        Ok(())
    }

    pub fn round(self) -> Option<Round> {
        if self.completed + self.failed + self.warm_ups == 0 {
            return None;
        }
        let mut round = Round::new("aiperf", "AIPerf");
        let duration = self
            .span
            .map(|(start, end)| (Nanos(end) - Nanos(start)).as_secs());
        round.set("completed", self.completed);
        round.set("failed", self.failed);
        round.set_count("total_input_tokens", self.tokens[0]);
        round.set_count("total_output_tokens", self.tokens[1]);
        round.set("duration", duration);
        let rate = |total: Option<f64>| ratio(total?, duration?);
        round.set("request_throughput", rate(Some(self.completed as f64)));
        round.set("output_throughput", rate(self.tokens[1]));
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

/// One metric of a summary.
#[derive(Default, Deserialize)]
struct Block {
    #[serde(default)]
    unit: String,
    avg: Option<f64>,
    p50: Option<f64>,
    p90: Option<f64>,
    p99: Option<f64>,
}

/// The round of `profile_export_aiperf.json`.
pub(super) fn summary(file: &Object) -> Result<Round, String> {
    let names = COUNTS
        .iter()
        .map(|count| count.1)
        .chain(RATES.map(|rate| rate.1));
    let mut blocks = BTreeMap::new();
    for name in names.chain(LATENCIES).chain([DURATION]) {
        blocks.extend(file.get(name)?.map(|block| (name.to_owned(), block)));
    }
    summary_round(&blocks)
}

/// The round of AIPerf's `profile_export_aiperf.csv`.
pub fn read_aiperf_csv(input: impl BufRead) -> Result<Round, ReadError> {
    let mut text = Vec::new();
    if input.take(LARGEST_CSV_MIB << 20).read_to_end(&mut text)? as u64 == LARGEST_CSV_MIB << 20 {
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
    let (mut columns, mut blocks) = (Vec::new(), BTreeMap::new());
    for row in reader.from_reader(text.as_bytes()).into_records() {
        let row = row.map_err(|error| ReadError::File(error.to_string()))?;
        let cells: Vec<_> = row.iter().map(str::to_owned).collect();
        if cells.iter().any(|cell| cell == "metric") {
            columns = cells;
        } else {
            let line = row.position().map_or(0, csv::Position::line);
            blocks
                .extend(csv_block(&columns, &cells).map_err(|cause| ReadError::Line(line, cause))?);
        }
    }
    summary_round(&blocks).map_err(ReadError::File)
}

/// The metric and the figures of a row, if it is one that is read.
fn csv_block(columns: &[String], cells: &[String]) -> Result<Option<(String, Block)>, String> {
    let cell = |name: &str| {
        columns
            .iter()
            .zip(cells)
            .find(|(column, cell)| *column == name && !cell.is_empty())
    };
    let title = cell("metric").map_or("", |(_, title)| title);
    let (title, unit) = title
        .trim_end_matches(')')
        .split_once(" (")
        .unwrap_or((title, ""));
    let title = title.replace(' ', "_");
    let name = COUNTS
        .iter()
        .find(|count| count.2 == title)
        .map(|count| count.1);
    let mut others = LATENCIES
        .into_iter()
        .chain(RATES.map(|rate| rate.1))
        .chain([DURATION]);
    let Some(name) = name.or_else(|| others.find(|name| *name == title)) else {
        return Ok(None);
    };
    let number = |column: &str| {
        let parse = |(_, text): (_, &String)| {
            let shown = excerpt(text.as_bytes());
            text.parse()
                .map_err(|_| format!("`{shown}` is not a number such as 1234.5"))
        };
        cell(column).map(parse).transpose()
    };
    let (avg, unit) = (number("avg")?.or(number("value")?), unit.to_owned());
    let block = Block {
        unit,
        avg,
        p50: number("p50")?,
        p90: number("p90")?,
        p99: number("p99")?,
    };
    Ok(Some((name.to_owned(), block)))
}

fn summary_round(blocks: &BTreeMap<String, Block>) -> Result<Round, String> {
    if blocks.values().all(|block| block.avg.is_none()) {
        let cause =
            "it is not a result of vllm bench serve or GuideLLM, and has no `avg` of AIPerf's";
        return Err(cause.to_owned());
    }
    for (
        name,
        Block {
            avg, p50, p90, p99, ..
        },
    ) in blocks
    {
        [avg, p50, p90, p99]
            .into_iter()
            .flatten()
            .try_for_each(|&v| plausible(name, v).map(drop))?;
    }
    let mut round = Round::new("aiperf", "AIPerf");
    let average = |name: &str| blocks.get(name)?.avg;
    COUNTS
        .into_iter()
        .for_each(|(key, name, _)| round.set_count(key, average(name)));
    RATES
        .into_iter()
        .for_each(|(key, name)| round.set(key, average(name)));
    if let Some(Block {
        unit,
        avg: Some(duration),
        ..
    }) = blocks.get(DURATION)
    {
        round.set("duration", duration * (unit_ms(DURATION, unit)? / 1e3));
    }
    for (latency, name) in Latency::ALL.into_iter().zip(LATENCIES) {
        let Some(block) = blocks.get(name) else {
            continue;
        };
        let scale = unit_ms(name, &block.unit)?;
        let stats = dryserve_reports::Stats {
            mean: block.avg,
            median: block.p50,
            p90: block.p90,
            p99: block.p99,
        };
        round.set_latency(latency, |statistic: Statistic| {
            Some(stats.get(statistic)? * scale)
        });
    }
    Ok(round)
}
