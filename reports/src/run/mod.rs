//! The report of one run, or of several side by side.

mod csv;
mod plots;
mod tables;

use dryserve_sim::RunResult;

pub use self::csv::{request_rows, summary_csv, write_requests_csv};
pub use plots::{PlottedRun, standard_figures};
pub use tables::{summary_table, text_table, warnings};

use crate::plot::Figure;
use crate::{OutFile, PAGE_FILE, Page, Summary, Timeline};

/// The name of the table of summaries among a report's files.
const SUMMARY_FILE: &str = "summary.csv";

/// One run, as reports see it.
#[derive(Debug, Clone, Copy)]
pub struct RunView<'a> {
    /// Its name, such as the policy's.
    pub label: &'a str,
    /// The name and value of each of its settings.
    pub settings: &'a [(String, String)],
    /// Sentences on what makes its figures easy to misread.
    pub warnings: &'a [String],
    /// Other sentences that its reader should know. One that all runs have is shown once.
    pub notes: &'a [String],
    /// Its figures.
    pub summary: &'a Summary,
    /// Its raw results.
    pub result: &'a RunResult,
    /// How it went over time. An empty one leaves out those plots.
    pub timeline: &'a Timeline,
}

/// The plots of `runs`.
pub fn figures(runs: &[RunView<'_>]) -> Vec<Figure> {
    let subjects = runs.iter().map(|run| PlottedRun {
        label: run.label,
        simulated: true,
        ctx_phase_ratio: run.summary.ctx_phase_ratio,
        ttft: run.summary.stats(crate::Latency::Ttft),
        tpot: run.summary.stats(crate::Latency::Tpot),
        records: &run.result.records,
        timeline: run.timeline,
    });
    standard_figures(&subjects.collect::<Vec<_>>())
}

/// The page of `runs`: warnings, the table, the plots, notes and settings. More can be added to it.
pub fn report_page(title: &str, runs: &[RunView<'_>]) -> Page {
    let mut page = Page::new(title);
    warnings(runs)
        .into_iter()
        .for_each(|warning| _ = page.warning(warning));
    page.section("Results");
    if runs.len() > 1 && tables::completed_the_same(runs) {
        page.paragraph("All runs completed the same requests. The best of a row is highlighted.");
    }
    page.table(summary_table(runs));
    if let Some(classes) = tables::class_table(runs) {
        page.section("Classes").table(classes);
    }
    page.section("Plots").figures(figures(runs));
    let notes = tables::notes(runs);
    if !notes.is_empty() {
        page.section("Notes").list(notes);
    }
    let (differing, shared) = tables::settings_tables(runs);
    if !differing.is_empty() {
        page.section("Settings that differ").table(differing);
    }
    if !shared.is_empty() {
        page.section(if runs.len() > 1 {
            "Shared settings"
        } else {
            "Settings"
        })
        .table(shared);
    }
    page
}

/// The files of a report: `page` (usually a [`report_page`]), its plots and the summaries as CSV.
pub fn report_files(page: &Page, runs: &[RunView<'_>]) -> Vec<OutFile> {
    let mut files = page.files();
    files.push(OutFile::new(SUMMARY_FILE, summary_csv(runs)));
    files
}

/// The names that [`report_files`] may use for so many runs, to check before they start.
pub fn report_file_names(runs: usize) -> Vec<String> {
    let plots = plots::names(runs).map(|name| format!("{name}.svg"));
    [PAGE_FILE, SUMMARY_FILE]
        .map(str::to_owned)
        .into_iter()
        .chain(plots)
        .collect()
}
