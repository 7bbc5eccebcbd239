//! Runs and requests as rows for a spreadsheet.

use std::io::{self, Write};

use dryserve_sim::{Nanos, Outcome, RunResult, Workload};
use serde::Serialize;
use serde_json::Value;

use super::RunView;
use super::tables::{setting, split_settings};
use crate::Table;
use crate::text::spreadsheet_text;

/// One row for each run: its label, the settings that differ, and every figure of its summary.
pub fn summary_csv(runs: &[RunView<'_>]) -> Vec<u8> {
    let figures = |summary: &crate::Summary| match serde_json::to_value(summary) {
        Ok(Value::Object(all)) => all
            .into_iter()
            .filter(|(_, value)| !value.is_object() && !value.is_array())
            .collect(),
        _ => Vec::new(),
    };
    let (differing, _) = split_settings(runs);
    let names = figures(&crate::Summary::default())
        .into_iter()
        .map(|(name, _)| name);
    let header = ["run"]
        .iter()
        .chain(&differing)
        .map(|&name| name.to_owned())
        .chain(names);
    let mut table = Table::new(header);
    for run in runs {
        let settings = differing
            .iter()
            .map(|name| setting(run, name).unwrap_or_default());
        let values = figures(run.summary)
            .into_iter()
            .map(|(_, value)| match value {
                Value::Null => String::new(),
                value => value.to_string(),
            });
        table.row(
            [run.label]
                .into_iter()
                .chain(settings)
                .map(str::to_owned)
                .chain(values),
        );
    }
    table.csv()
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
        .map(|c| spreadsheet_text(&c.name))
        .collect();
    let mut writer = csv::Writer::from_writer(out);
    for (row, request) in rows(workload, result).zip(&workload.requests) {
        writer.serialize(RequestRow {
            class: &classes[usize::from(request.class)],
            ..row
        })?;
    }
    writer.flush()
}

/// The rows of [`write_requests_csv`], for tables of other kinds.
pub fn request_rows(workload: &Workload, result: &RunResult) -> impl Iterator<Item: Serialize> {
    rows(workload, result)
}

fn rows<'a>(workload: &'a Workload, result: &RunResult) -> impl Iterator<Item = RequestRow<'a>> {
    workload
        .requests
        .iter()
        .zip(&result.records)
        .enumerate()
        .map(|(id, (request, record))| {
            let was_served = !matches!(record.outcome, Outcome::Unfinished | Outcome::Rejected(_));
            RequestRow {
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
        })
}
