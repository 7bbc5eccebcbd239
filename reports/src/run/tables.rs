//! Runs side by side, and what must be said about them.

use unicode_width::UnicodeWidthStr;

use super::RunView;
use crate::text::{attribute_to_labels, count, number, optional, percent, printable, remarks};
use crate::{LatencyKey, Summary, Table};

/// Labels move above the terminal's table if they would make its figures wider than this.
const WIDEST_COLUMNS: usize = 72;

/// Which end of a row is the good one.
#[derive(Clone, Copy, PartialEq)]
enum Best {
    Lowest,
    Highest,
    Neither,
}

/// The table of summaries, as it is built.
struct Rows<'a> {
    table: Table,
    summaries: Vec<&'a Summary>,
    ranked: bool,
}

impl Rows<'_> {
    /// Adds a row, unless no run has the figure.
    fn add(
        &mut self,
        name: &str,
        show: fn(f64) -> String,
        best: Best,
        figure: impl Fn(&Summary) -> Option<f64>,
    ) {
        let values: Vec<_> = self
            .summaries
            .iter()
            .map(|summary| figure(summary))
            .collect();
        let pick = if best == Best::Lowest {
            f64::min
        } else {
            f64::max
        };
        let Some(winner) = values.iter().flatten().copied().reduce(pick).map(show) else {
            return;
        };
        let cells: Vec<String> = values
            .into_iter()
            .map(|value| optional(value, show))
            .collect();
        self.table
            .row([name].into_iter().chain(cells.iter().map(String::as_str)));
        if self.ranked && best != Best::Neither && cells.iter().any(|cell| *cell != winner) {
            let winners = (1..).zip(&cells).filter(|(_, cell)| **cell == winner);
            winners.for_each(|(column, _)| _ = self.table.highlight(column));
        }
    }

    fn count(&mut self, name: &str, figure: impl Fn(&Summary) -> u64) {
        self.add(
            name,
            |n| count(n as u64),
            Best::Neither,
            |summary| Some(figure(summary) as f64),
        );
    }

    fn any(&self, test: impl Fn(&Summary) -> bool) -> bool {
        self.summaries.iter().any(|summary| test(summary))
    }
}

/// The figures of `runs`, one column each. The best of a row is highlighted only if all of them
/// completed the same requests.
pub fn summary_table(runs: &[RunView<'_>]) -> Table {
    let mut rows = Rows {
        table: Table::new([""].into_iter().chain(runs.iter().map(|run| run.label))),
        summaries: runs.iter().map(|run| run.summary).collect(),
        ranked: completed_the_same(runs),
    };
    rows.table.heading("Requests");
    rows.count("Completed", |s| s.completed);
    if rows.any(|s| s.rejected > 0) {
        rows.count("Rejected", |s| s.rejected);
    }
    if rows.any(|s| s.aborted > 0) {
        rows.count("Aborted", |s| s.aborted);
    }
    if rows.any(|s| s.dropped > 0) {
        rows.count("Dropped", |s| s.dropped);
    }
    rows.count("Input tokens", |s| s.total_input_tokens);
    rows.count("Output tokens", |s| s.total_output_tokens);
    rows.add("Duration (s)", number, Best::Neither, |s| Some(s.duration));
    let yes_or_no = |flag| if flag > 0.0 { "yes" } else { "no" }.to_owned();
    rows.add("Overloaded", yes_or_no, Best::Neither, |s| {
        s.overloaded.map(f64::from)
    });

    rows.table.heading("Throughput");
    rows.add("Requests/s", number, Best::Highest, |s| {
        s.request_throughput
    });
    rows.add("Output tokens/s", number, Best::Highest, |s| {
        s.output_throughput
    });
    rows.add("Goodput (requests/s)", number, Best::Highest, |s| {
        s.request_goodput
    });
    rows.add("Within targets", percent, Best::Highest, |s| s.attainment);

    rows.table.heading("Latency (ms)");
    for key in LatencyKey::all() {
        rows.add(&key.title(), number, Best::Lowest, |s| {
            s.stats(key.latency).get(key.statistic)
        });
    }

    rows.table.heading("Engine");
    rows.add("Ctx-phase ratio", percent, Best::Neither, |s| {
        s.ctx_phase_ratio
    });
    rows.add("Prefix-cache hit rate", percent, Best::Highest, |s| {
        s.prefix_cache_hit_rate
    });
    rows.add("Padding share", percent, Best::Neither, |s| s.padding_share);
    rows.add("Balance ratio", percent, Best::Highest, |s| s.balance_ratio);
    rows.add("Drafts accepted", percent, Best::Neither, |s| {
        s.draft_acceptance_rate
    });
    rows.count("Steps", |s| s.steps);
    rows.count("Preemptions", |s| s.preemptions);
    rows.table
}

/// What a terminal shows of `runs`: the table, each class's figures, the warnings and the notes.
pub fn text_table(runs: &[RunView<'_>]) -> String {
    let mut table = summary_table(runs);
    let mut parts = Vec::new();
    let width: usize = runs.iter().map(|run| run.label.width() + 2).sum();
    if runs.len() > 1 && width > WIDEST_COLUMNS {
        let key = |(number, run): (usize, &RunView<'_>)| {
            table.header[number] = format!("#{number}");
            format!("#{number}  {}\n", printable(run.label))
        };
        parts.push((1..).zip(runs).map(key).collect());
    }
    parts.push(table.text());
    parts.extend(class_table(runs).as_ref().map(Table::text));
    parts.push(remarks("Warning", warnings(runs)) + &remarks("Note", notes(runs)));
    parts.retain(|part| !part.is_empty());
    parts.join("\n")
}

/// Whether the runs' figures are about the same requests.
pub(super) fn completed_the_same(runs: &[RunView<'_>]) -> bool {
    fn completed<'a>(run: &RunView<'a>) -> impl Iterator<Item = Option<u32>> + 'a {
        let records = run.result.records.iter();
        records.map(|record| {
            record
                .outcome
                .is_completed()
                .then_some(record.output_tokens)
        })
    }
    runs.windows(2).all(|pair| {
        pair[0].summary.total_input_tokens == pair[1].summary.total_input_tokens
            && completed(&pair[0]).eq(completed(&pair[1]))
    })
}

/// The warnings of `runs`, and one more if they cannot be compared.
pub fn warnings(runs: &[RunView<'_>]) -> Vec<String> {
    let mut warnings =
        attribute_to_labels(runs.iter().map(|run| (run.label, run.warnings.to_vec())));
    if !completed_the_same(runs) {
        let text = "The runs completed different requests, so their figures do not rank them.";
        warnings.push(text.to_owned());
    }
    warnings
}

pub(super) fn notes(runs: &[RunView<'_>]) -> Vec<String> {
    attribute_to_labels(runs.iter().map(|run| (run.label, run.notes.to_vec())))
}

/// `items` without repeats, in the order of their first appearance.
fn distinct<T: Ord + Copy>(items: impl Iterator<Item = T>) -> Vec<T> {
    let mut seen = std::collections::BTreeSet::new();
    items.filter(|&item| seen.insert(item)).collect()
}

/// Each run's classes, if there are several.
pub(super) fn class_table(runs: &[RunView<'_>]) -> Option<Table> {
    let mut table = Table::new([
        "Class (times in ms)",
        "Requests",
        "Completed",
        "TTFT median",
        "TTFT p99",
        "TPOT median",
        "TPOT p99",
        "Within targets",
    ]);
    for run in runs {
        if runs.len() > 1 {
            table.heading(run.label);
        }
        for c in &run.summary.classes {
            let times = [
                c.median_ttft_ms,
                c.p99_ttft_ms,
                c.median_tpot_ms,
                c.p99_tpot_ms,
            ];
            let cells = [c.name.clone(), count(c.requests), count(c.completed)].into_iter();
            let cells = cells.chain(times.map(|ms| optional(ms, number)));
            table.row(cells.chain([optional(c.attainment, percent)]));
        }
    }
    (!table.is_empty()).then_some(table)
}

pub(super) fn setting<'a>(run: &RunView<'a>, name: &str) -> Option<&'a str> {
    run.settings
        .iter()
        .find(|(key, _)| key == name)
        .map(|(_, value)| value.as_str())
}

/// The names of the settings that differ between `runs`, and of those that do not.
pub(super) fn split_settings<'a>(runs: &[RunView<'a>]) -> (Vec<&'a str>, Vec<&'a str>) {
    let names = distinct(
        runs.iter()
            .flat_map(|run| run.settings)
            .map(|(name, _)| name.as_str()),
    );
    let differs = |name: &&str| {
        runs.iter()
            .any(|run| setting(run, name) != setting(&runs[0], name))
    };
    names.into_iter().partition(differs)
}

/// The settings that differ, by run, and those that are shared.
pub(super) fn settings_tables(runs: &[RunView<'_>]) -> (Table, Table) {
    let table = |names: Vec<&str>, runs: &[RunView<'_>], header: Vec<&str>| {
        let mut table = Table::new(["Setting"].into_iter().chain(header)).left_aligned();
        for name in names {
            let values = runs
                .iter()
                .map(|run| optional(setting(run, name), str::to_owned));
            table.row([name.to_owned()].into_iter().chain(values));
        }
        table
    };
    let (differing, shared) = split_settings(runs);
    let labels = runs.iter().map(|run| run.label).collect();
    (
        table(differing, runs, labels),
        table(shared, &runs[..runs.len().min(1)], vec!["Value"]),
    )
}
