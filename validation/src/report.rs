//! A validation as text and as a page.

use dryserve_reports::plot::{Axis, Bars, Chart, Figure, Series};
use dryserve_reports::text::{count, optional};
use dryserve_reports::{Page, Table};

use super::{Figures, Metric, Score, ServerFit, Validation};

const METHOD: &str = "Each figure is the mean absolute percentage error within a group of one GPU, \
    model and engine; the last row is the mean over groups.";
/// The skipped points that are named.
const MOST_NAMED: usize = 20;

/// A row of `labels`, and then each error.
pub(super) fn error_row(labels: impl IntoIterator<Item = String>, errors: &Figures) -> Vec<String> {
    let cell = |metric| optional(errors.get(metric), |pct| format!("{pct:.1}%"));
    labels.into_iter().chain(Metric::ALL.map(cell)).collect()
}

/// A table with `labels` and then a column for each metric.
pub(super) fn error_table(labels: &[&'static str]) -> Table {
    Table::new(labels.iter().copied().chain(Metric::ALL.map(Metric::name)))
}

fn groups(score: &Score) -> Table {
    let mut table = error_table(&["GPU, model, engine", "Points"]);
    for group in &score.groups {
        let name = format!("{}, {}, {}", group.gpu, group.model, group.engine);
        table.row(error_row([name, group.points.to_string()], &group.mape));
    }
    table.row(error_row(
        ["Mean over groups".to_owned(), score.points().to_string()],
        &score.mape,
    ));
    table
}

/// Each table that has anything to show, with its heading.
fn tables(validation: &Validation) -> Vec<(&'static str, Table)> {
    let errors = &validation.errors;
    let scores = [
        ("Known set-up", &errors.known_setup),
        ("Partly known set-up", &errors.partial_setup),
    ];
    let scored = scores.into_iter().filter(|(_, score)| score.points() > 0);
    let mut tables: Vec<_> = scored
        .map(|(heading, score)| (heading, groups(score)))
        .collect();
    let mut peers = error_table(&["Simulator", "Points"]);
    for peer in &errors.peers {
        peers.row(error_row(
            [peer.name.clone(), peer.points.to_string()],
            &peer.theirs,
        ));
        peers.row(error_row(
            ["  dryserve on those".to_owned(), peer.points.to_string()],
            &peer.ours,
        ));
    }
    let mut unmeasured = error_table(&["Point (ms, and tokens/s)"]);
    let mut skipped = Table::new(["Point", "Reason"]).left_aligned();
    for prediction in &validation.points {
        let id = prediction.point.id.clone();
        if let (Ok(figures), true) = (
            &prediction.figures,
            prediction.point.measured == Figures::default(),
        ) {
            let cell = |metric| optional(figures.get(metric), dryserve_reports::text::number);
            unmeasured.row([id].into_iter().chain(Metric::ALL.map(cell)));
        }
    }
    let reasons = validation
        .points
        .iter()
        .filter_map(|p| Some([&p.point.id, p.figures.as_ref().err()?]));
    reasons
        .take(MOST_NAMED)
        .for_each(|row| _ = skipped.row(row));
    let mut steps = Table::new(["Run, phase", "Steps", "Median error", "Median bias"]);
    for error in &errors.steps {
        let figures = [
            format!("{:.1}%", error.median_pct),
            format!("{:+.1}%", error.bias_pct),
        ];
        steps.row(
            [
                format!("{}, {}", error.run, error.phase),
                count(error.steps as u64),
            ]
            .into_iter()
            .chain(figures),
        );
    }
    let others = [
        ("Recorded steps", steps),
        ("Other simulators, on known set-ups", peers),
        ("Predictions without a measurement", unmeasured),
        ("Skipped (--json lists them all)", skipped),
    ];
    tables.extend(others.into_iter().filter(|(_, table)| !table.is_empty()));
    tables
}

fn tally(validation: &Validation) -> String {
    let predicted = validation
        .points
        .iter()
        .filter(|point| point.figures.is_ok())
        .count();
    format!(
        "Predicted {} of {} points.",
        count(predicted as u64),
        count(validation.points.len() as u64)
    )
}

/// The errors by group, for a terminal.
pub fn text(validation: &Validation) -> String {
    let sections = tables(validation)
        .into_iter()
        .map(|(heading, table)| format!("{heading}\n{}\n", table.text()));
    format!(
        "{}{} {METHOD}\n",
        sections.collect::<String>(),
        tally(validation)
    )
}

/// The errors by group, with plots of predicted against measured.
pub fn page(validation: &Validation) -> Page {
    let mut page = Page::new("Predicted against measured");
    page.lead(tally(validation)).paragraph(METHOD);
    page.figures(
        Metric::ALL
            .into_iter()
            .filter_map(|metric| scatter(validation, metric)),
    );
    page.figures(
        Metric::ALL[..2]
            .iter()
            .filter_map(|&metric| bars(&validation.errors.known_setup, metric)),
    );
    for (heading, table) in tables(validation) {
        page.section(heading).table(table);
    }
    page
}

fn scatter(validation: &Validation, metric: Metric) -> Option<Figure> {
    let pairs = |known: bool| -> Vec<(f64, f64)> {
        let points = validation
            .points
            .iter()
            .filter(|prediction| prediction.point.known_setup == known);
        points
            .filter_map(|p| {
                p.point
                    .measured
                    .get(metric)
                    .zip(p.figures.as_ref().ok()?.get(metric))
            })
            .collect()
    };
    let (known, partial) = (pairs(true), pairs(false));
    let measured = || known.iter().chain(&partial).map(|pair| pair.0);
    let ends = [measured().reduce(f64::min)?, measured().reduce(f64::max)?];
    let unit = if metric == Metric::Throughput {
        "tokens/s"
    } else {
        "ms"
    };
    let axis = |name: &str| Axis::log(format!("{name} ({unit})"));
    let sets = [
        ("Partly known set-up", partial, 1),
        ("Known set-up", known, 0),
    ];
    let sets = sets.into_iter().filter(|(_, pairs, _)| !pairs.is_empty());
    let chart = Chart::new(metric.name(), axis("Measured"), axis("Predicted"))
        .all_series(sets.map(|(label, pairs, colour)| Series::scatter(label, pairs).colour(colour)))
        .series(
            Series::line("No error", ends.map(|end| (end, end)))
                .colour(2)
                .dashed(),
        );
    Some(chart.figure(metric.key()))
}

fn bars(score: &Score, metric: Metric) -> Option<Figure> {
    score.mape.get(metric)?;
    let mut errors: Vec<_> = score
        .groups
        .iter()
        .filter_map(|group| Some((group, group.mape.get(metric)?)))
        .collect();
    errors.sort_by(|a, b| b.1.total_cmp(&a.1));
    let blank = Bars::new(
        format!("{} error by group, known set-ups", metric.name()),
        Axis::percent("Mean absolute error"),
    );
    let bars = errors
        .into_iter()
        .take(MOST_NAMED)
        .fold(blank, |bars, (group, pct)| {
            bars.bar(
                format!("{}, {}, {}", group.gpu, group.model, group.engine),
                pct / 100.0,
                0,
            )
        });
    Some(bars.figure(&format!("{}_by_group", metric.key())))
}

fn server_tables(fit: &ServerFit) -> [Table; 2] {
    let mut errors = error_table(&["Result"]);
    for result in &fit.results {
        errors.heading(&result.name);
        errors.row(error_row(
            ["before".to_owned()],
            &result.before.errors_pct(&result.measured),
        ));
        if let Some(after) = result.held_out {
            errors.row(error_row(
                ["after, left out".to_owned()],
                &after.errors_pct(&result.measured),
            ));
        }
    }
    errors.heading("Mean");
    errors.row(error_row(["before".to_owned()], &fit.mape_before));
    errors.row(error_row(
        ["after, left out".to_owned()],
        &fit.mape_held_out,
    ));
    let mut parameters = Table::new(["Parameter", "Before", "After"]);
    for ((name, before), (_, after)) in fit.before.values().zip(fit.after.values()) {
        parameters.row([name.to_owned(), before.to_string(), after.to_string()]);
    }
    [errors, parameters]
}

fn server_method(fit: &ServerFit) -> &'static str {
    match fit.results.len() {
        1 => {
            "One result cannot be left out, so the error after the fit is unknown; give three or more, at different loads."
        }
        _ => {
            "Each error after the fit is that of a fit to the other results. The profile is fitted to all."
        }
    }
}

/// The errors of a server's fit and its parameters, for a terminal.
pub fn server_text(fit: &ServerFit) -> String {
    let tables = server_tables(fit).map(|table| table.text()).join("\n");
    format!("{tables}\n{}\n", server_method(fit))
}

/// Adds the same to `page`.
pub fn server_page(fit: &ServerFit, page: &mut Page) {
    page.section("Fit to the server")
        .paragraph(server_method(fit));
    server_tables(fit)
        .into_iter()
        .for_each(|table| _ = page.table(table));
}
