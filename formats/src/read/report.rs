//! Rounds as a table and a page.

use std::collections::BTreeSet;

use dryserve_reports::plot::{Axis, Figure, over_time};
use dryserve_reports::text::{
    attribute_to_labels, count, fixed, number, optional, percent, remarks,
};
use dryserve_reports::{Latency, LatencyKey, Page, PlottedRun, Table, standard_figures};
use serde_json::Value;

use super::metrics::CURVES;
use super::round::Round;

/// A terminal shows this many rounds side by side.
const COLUMNS: usize = 6;
/// Only so many rounds are plotted, since more cannot be told apart.
const MAX_PLOTTED: usize = 8;

/// How a figure is written.
type Show = fn(f64) -> String;
/// A row of the table.
struct FigureRow {
    key: &'static str,
    name: &'static str,
    show: Show,
}

const fn row(key: &'static str, name: &'static str, show: Show) -> FigureRow {
    FigureRow { key, name, show }
}

fn whole(value: f64) -> String {
    count(value as u64)
}

/// Logs are checked against upstream's script, which gives two decimals.
fn fine_percent(share: f64) -> String {
    format!("{}%", fixed(share * 100.0, 2))
}

const REQUESTS: &[FigureRow] = &[
    row("completed", "Completed", whole),
    row("failed", "Failed", whole),
    row("aborted", "Aborted", whole),
    row("total_input_tokens", "Input tokens", whole),
    row("total_output_tokens", "Output tokens", whole),
    row("duration", "Duration (s)", number),
    row("request_rate", "Rate asked for (requests/s)", number),
    row("max_concurrency", "Concurrency limit", whole),
];
const THROUGHPUT: &[FigureRow] = &[
    row("request_throughput", "Requests/s", number),
    row("input_throughput", "Input tokens/s", number),
    row("output_throughput", "Output tokens/s", number),
    row(
        "median_gen_throughput",
        "Output tokens/s, median logged",
        number,
    ),
    row("request_goodput", "Goodput (requests/s)", number),
];
const CTX_PHASE: &[FigureRow] = &[
    row("ctx_iterations", "Iterations", whole),
    row("ctx_time_ms", "Time (ms)", number),
    row("ctx_requests", "Prefill requests", whole),
    row("ctx_tokens", "Prefill tokens", whole),
];
const GEN_PHASE: &[FigureRow] = &[
    row("gen_iterations", "Iterations", whole),
    row("gen_time_ms", "Time (ms)", number),
    row("gen_requests", "Requests over all iterations", whole),
    row("decode_lines", "Logged decode batches", whole),
];
const ENGINE: &[FigureRow] = &[
    row("ctx_phase_ratio", "Ctx-phase ratio", fine_percent),
    row(
        "prefix_cache_hit_rate",
        "Prefix-cache hit rate",
        fine_percent,
    ),
    row("draft_acceptance_rate", "Draft tokens accepted", percent),
    row("steps", "Steps", whole),
    row("preemptions", "Preemptions", whole),
    row("ranks", "Ranks", whole),
    row("running", "Requests running", whole),
    row("waiting", "Requests waiting", whole),
    row("kv_cache_usage", "KV cache use", percent),
    row("peak_running", "Peak requests running", whole),
    row("peak_waiting", "Peak requests waiting", whole),
    row("peak_kv_cache_usage", "Peak KV cache use", percent),
    row("num_gpu_blocks", "KV cache blocks", whole),
    row("block_size", "Block size (tokens)", whole),
];

/// The name of the figure `key` and how it is written, if it is one of a table's rows.
pub(super) fn row_of(key: &str) -> Option<(String, Show)> {
    if let Ok(key) = key.parse::<LatencyKey>() {
        return Some((format!("{} (ms)", key.title()), number));
    }
    let mut rows = [REQUESTS, THROUGHPUT, ENGINE].into_iter().flatten();
    let row = rows.find(|row| row.key == key)?;
    Some((row.name.to_owned(), row.show))
}

/// The table of rounds, as it is built.
struct RoundRows<'a> {
    table: Table,
    rounds: &'a [Round],
}

impl RoundRows<'_> {
    /// Adds a row, unless no round has the figure.
    fn add(&mut self, name: &str, show: Show, figure: impl Fn(&Round) -> Option<f64>) {
        if self.rounds.iter().any(|round| figure(round).is_some()) {
            let mut cells = vec![name.to_owned()];
            cells.extend(
                self.rounds
                    .iter()
                    .map(|round| optional(figure(round), show)),
            );
            self.table.row(cells);
        }
    }

    fn add_group(&mut self, heading: &str, rows: &[FigureRow]) {
        self.table.heading(heading);
        for row in rows {
            self.add(row.name, row.show, |round| round.get(row.key));
        }
    }

    /// Adds a row for each finish reason in the figure `key`, which is a map.
    fn add_by_reason(&mut self, heading: &str, key: &str, show: Show) {
        self.table.heading(heading);
        let mut reasons = BTreeSet::new();
        for round in self.rounds {
            if let Some(Value::Object(by_reason)) = round.figures.get(key) {
                reasons.extend(by_reason.keys());
            }
        }
        for reason in reasons {
            self.add(reason, show, |round| {
                round.figures.get(key)?[reason].as_f64()
            });
        }
    }
}

/// The figures that any of `rounds` has, one column each.
fn table(rounds: &[Round]) -> Table {
    let mut header = vec![""];
    header.extend(rounds.iter().map(|round| round.label.as_str()));
    let mut rows = RoundRows {
        table: Table::new(header),
        rounds,
    };
    rows.add_group("Requests", REQUESTS);
    rows.add_group("Throughput", THROUGHPUT);
    rows.add_by_reason("Finish reasons", "finish_reasons", whole);
    rows.add_by_reason(
        "Finish reasons per second",
        "finish_reasons_per_second",
        number,
    );
    rows.table.heading("Latency (ms)");
    for key in LatencyKey::all() {
        rows.add(&key.title(), number, |round| round.get(&key.to_string()));
    }
    rows.add_group("Ctx phase", CTX_PHASE);
    rows.add_group("Gen phase", GEN_PHASE);
    rows.add_group("Engine", ENGINE);
    rows.table
}

fn notes(rounds: &[Round]) -> Vec<String> {
    attribute_to_labels(
        rounds
            .iter()
            .map(|round| (&*round.label, round.notes.clone())),
    )
}

/// What a terminal shows of `rounds`: their figures and the notes on them.
pub fn rounds_text(rounds: &[Round]) -> String {
    let mut parts = Vec::new();
    for columns in rounds.chunks(COLUMNS) {
        parts.push(table(columns).text());
    }
    parts.push(remarks("Note", notes(rounds)));
    parts.retain(|part| !part.is_empty());
    parts.join("\n")
}

/// The page of `rounds`, with those of a simulated run's plots that they have the data for.
pub fn rounds_page(title: &str, rounds: &[Round]) -> Page {
    let mut page = Page::new(title);
    page.section("Results");
    for columns in rounds.chunks(COLUMNS) {
        page.table(table(columns));
    }
    let plotted = &rounds[..rounds.len().min(MAX_PLOTTED)];
    let subjects = plotted.iter().map(|round| PlottedRun {
        label: &round.label,
        simulated: false,
        ctx_phase_ratio: round.get("ctx_phase_ratio"),
        ttft: round.stats(Latency::Ttft),
        tpot: round.stats(Latency::Tpot),
        records: &round.plotted.records,
        timeline: &round.plotted.timeline,
    });
    let mut figures = standard_figures(&subjects.collect::<Vec<_>>());
    figures.extend(CURVES.into_iter().filter_map(|key| curve(key, plotted)));
    if !figures.is_empty() {
        page.section("Plots");
        if plotted.len() < rounds.len() {
            page.paragraph(format!("These show the first {MAX_PLOTTED} columns."));
        }
        if plotted
            .iter()
            .any(|round| round.plotted.timeline.end().0 > 0)
        {
            page.paragraph("A log's time axis is the sum of its step times, without idle time.");
        }
        page.figures(figures);
    }
    let notes = notes(rounds);
    if !notes.is_empty() {
        page.section("Notes").list(notes);
    }
    page
}

/// The figure `key` over time.
fn curve(key: &str, rounds: &[Round]) -> Option<Figure> {
    let (name, _) = row_of(key)?;
    let is_share = key.ends_with("_rate") || key.ends_with("_usage");
    let axis = if is_share {
        Axis::percent(&name)
    } else {
        Axis::linear(&name)
    };
    let mut lines = Vec::new();
    for round in rounds {
        for curve in &round.plotted.curves {
            if curve.key == key {
                lines.push((
                    format!("{} {}", round.label, curve.label),
                    curve.points.clone(),
                ));
            }
        }
    }
    over_time(
        &key.replace('_', "-"),
        &format!("{name} over time"),
        axis,
        lines,
    )
}
