//! Rounds as a table and a page.

use super::Round;
use dryserve_reports::plot::{Axis, Figure, over_time};
use dryserve_reports::text::attribute_to_labels;
use dryserve_reports::text::{count, fixed, number, optional, percent, remarks};
use dryserve_reports::{Latency, LatencyKey, Page, Table};
use dryserve_reports::{PlottedRun, standard_figures};

/// A terminal shows this many rounds side by side.
const COLUMNS: usize = 6;
/// Only so many rounds are plotted, since more cannot be told apart.
const MOST_PLOTTED: usize = 8;

/// How a figure is written.
type Show = fn(f64) -> String;
/// A figure's key, its name, and how it is written.
type Row = (&'static str, &'static str, Show);

fn whole(value: f64) -> String {
    count(value as u64)
}

/// Logs are checked against upstream's script, which gives two decimals.
fn fine_percent(share: f64) -> String {
    format!("{}%", fixed(share * 100.0, 2))
}

const REQUESTS: &[Row] = &[
    ("completed", "Completed", whole),
    ("failed", "Failed", whole),
    ("aborted", "Aborted", whole),
    ("total_input_tokens", "Input tokens", whole),
    ("total_output_tokens", "Output tokens", whole),
    ("duration", "Duration (s)", number),
    ("request_rate", "Rate asked for (requests/s)", number),
    ("max_concurrency", "Concurrency limit", whole),
];
const THROUGHPUT: &[Row] = &[
    ("request_throughput", "Requests/s", number),
    ("input_throughput", "Input tokens/s", number),
    ("output_throughput", "Output tokens/s", number),
    (
        "median_gen_throughput",
        "Output tokens/s, median logged",
        number,
    ),
    ("request_goodput", "Goodput (requests/s)", number),
];
const CTX_PHASE: &[Row] = &[
    ("ctx_iterations", "Iterations", whole),
    ("ctx_time_ms", "Time (ms)", number),
    ("ctx_requests", "Context requests", whole),
    ("ctx_tokens", "Context tokens", whole),
];
const GEN_PHASE: &[Row] = &[
    ("gen_iterations", "Iterations", whole),
    ("gen_time_ms", "Time (ms)", number),
    ("gen_requests", "Requests over all iterations", whole),
    ("decode_lines", "Logged decode batches", whole),
];
const ENGINE: &[Row] = &[
    ("ctx_phase_ratio", "Ctx-phase ratio", fine_percent),
    (
        "prefix_cache_hit_rate",
        "Prefix-cache hit rate",
        fine_percent,
    ),
    ("draft_acceptance_rate", "Drafts accepted", percent),
    ("steps", "Steps", whole),
    ("preemptions", "Preemptions", whole),
    ("ranks", "Ranks", whole),
    ("running", "Requests running", whole),
    ("waiting", "Requests waiting", whole),
    ("kv_cache_usage", "KV use", percent),
    ("peak_running", "Peak requests running", whole),
    ("peak_waiting", "Peak requests waiting", whole),
    ("peak_kv_cache_usage", "Peak KV use", percent),
    ("num_gpu_blocks", "KV pages", whole),
    ("block_size", "Tokens a page", whole),
];

/// The name of the figure `key` and how it is written, if it is one of a table's rows.
pub(super) fn row_of(key: &str) -> Option<(String, Show)> {
    if let Ok(key) = key.parse::<LatencyKey>() {
        return Some((format!("{} (ms)", key.title()), number));
    }
    let mut rows = [REQUESTS, THROUGHPUT, ENGINE].into_iter().flatten();
    rows.find(|row| row.0 == key)
        .map(|&(_, name, show)| (name.to_owned(), show))
}

/// The figures that any of `rounds` has, one column each.
fn table(rounds: &[Round]) -> Table {
    let mut table = Table::new(
        [""].into_iter()
            .chain(rounds.iter().map(|round| &*round.label)),
    );
    let add = |table: &mut Table, name: &str, show: Show, of: &dyn Fn(&Round) -> Option<f64>| {
        if rounds.iter().any(|round| of(round).is_some()) {
            let cells = rounds.iter().map(|round| optional(of(round), show));
            table.row([name.to_owned()].into_iter().chain(cells));
        }
    };
    let group = |table: &mut Table, heading: &str, rows: &[Row]| {
        table.heading(heading);
        rows.iter()
            .for_each(|&(key, name, show)| add(table, name, show, &|round| round.get(key)));
    };
    group(&mut table, "Requests", REQUESTS);
    group(&mut table, "Throughput", THROUGHPUT);
    let by_reason: [Row; 2] = [
        ("finish_reasons", "Finish reasons", whole),
        (
            "finish_reasons_per_second",
            "Finish reasons per second",
            number,
        ),
    ];
    for (key, heading, show) in by_reason {
        table.heading(heading);
        let maps = rounds
            .iter()
            .filter_map(|round| round.figures.get(key)?.as_object());
        for reason in maps
            .flat_map(|map| map.keys())
            .collect::<std::collections::BTreeSet<_>>()
        {
            add(&mut table, reason, show, &|round| {
                round.figures.get(key)?[reason].as_f64()
            });
        }
    }
    table.heading("Latency (ms)");
    for key in LatencyKey::all() {
        add(&mut table, &key.title(), number, &|round| {
            round.get(&key.to_string())
        });
    }
    group(&mut table, "Ctx phase", CTX_PHASE);
    group(&mut table, "Gen phase", GEN_PHASE);
    group(&mut table, "Engine", ENGINE);
    table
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
    let tables = rounds.chunks(COLUMNS).map(|rounds| table(rounds).text());
    let parts = tables
        .chain([remarks("Note", notes(rounds))])
        .filter(|part| !part.is_empty());
    parts.collect::<Vec<_>>().join("\n")
}

/// The page of `rounds`, with those of a simulated run's plots that they have the data for.
pub fn rounds_page(title: &str, rounds: &[Round]) -> Page {
    let mut page = Page::new(title);
    page.section("Results");
    rounds
        .chunks(COLUMNS)
        .for_each(|rounds| _ = page.table(table(rounds)));
    let plotted = &rounds[..rounds.len().min(MOST_PLOTTED)];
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
    figures.extend(
        super::metrics::CURVES
            .into_iter()
            .filter_map(|key| curve(key, plotted)),
    );
    if !figures.is_empty() {
        page.section("Plots");
        if plotted.len() < rounds.len() {
            page.paragraph(format!("These show the first {MOST_PLOTTED} columns."));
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
    let lines = rounds.iter().flat_map(|round| {
        let curves = round.plotted.curves.iter().filter(|curve| curve.key == key);
        curves.map(|curve| {
            (
                format!("{} {}", round.label, curve.label),
                curve.points.clone(),
            )
        })
    });
    over_time(
        &key.replace('_', "-"),
        &format!("{name} over time"),
        axis,
        lines.collect(),
    )
}
