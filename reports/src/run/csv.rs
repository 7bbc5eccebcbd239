//! Runs and requests as rows for a spreadsheet.

use std::io::{self, Write};

use dryserve_sim::{Nanos, Outcome, Record, RunResult, Workload};
use serde::Serialize;
use serde_json::{Map, Value};

use super::settings::{SettingNames, setting};
use super::view::RunView;
use crate::metrics::Summary;
use crate::page::Table;
use crate::text::spreadsheet_text;

/// One row for each run: its label, the settings that differ, and every figure of its summary.
pub fn summary_csv(runs: &[RunView<'_>]) -> Vec<u8> {
    let differing = SettingNames::of(runs).differing;
    let mut header = vec!["run".to_owned()];
    header.extend(differing.iter().map(|&name| name.to_owned()));
    header.extend(scalar_figures(&Summary::default()).keys().cloned());
    let mut table = Table::new(header);
    for run in runs {
        let mut cells = vec![run.label.to_owned()];
        for name in &differing {
            cells.push(setting(run, name).unwrap_or_default().to_owned());
        }
        for value in scalar_figures(run.summary).values() {
            cells.push(if value.is_null() {
                String::new()
            } else {
                value.to_string()
            });
        }
        table.row(cells);
    }
    table.csv()
}

/// The summary's figures that fit in one cell, in its order.
fn scalar_figures(summary: &Summary) -> Map<String, Value> {
    let Ok(Value::Object(mut figures)) = serde_json::to_value(summary) else {
        return Map::new();
    };
    figures.retain(|_, value| !value.is_object() && !value.is_array());
    figures
}

#[derive(Serialize)]
struct RequestRow<'a> {
    id: usize,
    class: &'a str,
    session: Option<u32>,
    replica: u16,
    sent_s: f64,
    input_tokens: u32,
    cached_tokens: u32,
    output_tokens: u32,
    queue_ms: Option<f32>,
    ttft_ms: Option<f64>,
    tpot_ms: Option<f64>,
    e2el_ms: Option<f64>,
    preemptions: u8,
    outcome: &'static str,
    reason: Option<String>,
}

/// Writes one row for each request, in the workload's order. Undefined cells are empty.
pub fn write_requests_csv(
    out: impl Write,
    workload: &Workload,
    result: &RunResult,
) -> io::Result<()> {
    let classes: Vec<_> = workload
        .classes
        .iter()
        .map(|class| spreadsheet_text(&class.name))
        .collect();
    let mut writer = csv::Writer::from_writer(out);
    for (id, record) in result.records.iter().enumerate() {
        let mut row = RequestRow::new(workload, id, record);
        row.class = &classes[usize::from(workload.requests[id].class)];
        writer.serialize(row)?;
    }
    writer.flush()
}

/// The rows of [`write_requests_csv`], for tables of other kinds.
pub fn request_rows(workload: &Workload, result: &RunResult) -> impl Iterator<Item: Serialize> {
    let records = result.records.iter().enumerate();
    records.map(|(id, record)| RequestRow::new(workload, id, record))
}

impl<'a> RequestRow<'a> {
    fn new(workload: &'a Workload, id: usize, record: &Record) -> Self {
        let request = &workload.requests[id];
        let was_served = !matches!(record.outcome, Outcome::Unfinished | Outcome::Rejected(_));
        Self {
            id,
            class: &workload.classes[usize::from(request.class)].name,
            session: (request.session > 0).then_some(request.session),
            replica: record.replica,
            sent_s: record.sent.as_secs(),
            input_tokens: request.prompt_len,
            cached_tokens: record.cached_tokens,
            output_tokens: record.output_tokens,
            queue_ms: (record.output_tokens > 0).then_some(record.queued_ms),
            ttft_ms: record.ttft().map(Nanos::as_millis),
            tpot_ms: record
                .tpot_ms()
                .filter(|_| was_served)
                .map(|ms| (ms * 1e6).round() / 1e6),
            e2el_ms: was_served.then(|| record.e2el().as_millis()),
            preemptions: record.preemptions,
            outcome: record.outcome.name(),
            reason: match record.outcome {
                Outcome::Rejected(reason) => Some(reason.to_string()),
                _ => None,
            },
        }
    }
}
