//! Measurements beside a simulation, with the error of each figure.

use dryserve_reports::text::{fixed, optional, printable, remarks};
use dryserve_reports::{Page, RunView, Table};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::report::row_of;
use super::round::Round;

/// The figures that say what the load was, and how far they may be off if it was the same.
const LOAD: [&str; 3] = ["completed", "total_input_tokens", "total_output_tokens"];
const LOAD_TOLERANCE: f64 = 0.05;

/// How simulated runs differ from each of some measured rounds.
#[derive(Debug, Clone, Serialize)]
pub struct Accuracy(pub Vec<MeasuredRound>);

/// One measured round, and how each run differs from it.
#[derive(Debug, Clone, Serialize)]
pub struct MeasuredRound {
    /// What the real server did.
    pub measured: Round,
    /// One for each simulated run, in their order.
    pub runs: Vec<RunErrors>,
}

/// How one simulated run differs from a measured round.
#[derive(Debug, Clone, Serialize)]
pub struct RunErrors {
    /// The run's name in tables.
    pub label: String,
    /// For each figure that both have, `simulated / measured - 1`, or null if that is infinite.
    pub errors: Map<String, Value>,
    #[serde(skip)]
    simulated: Value,
}

impl Accuracy {
    /// Compares each of `rounds` with each of `runs`.
    pub fn new(rounds: Vec<Round>, runs: &[RunView<'_>]) -> Self {
        Self(
            rounds
                .into_iter()
                .map(|round| MeasuredRound::new(round, runs))
                .collect(),
        )
    }

    /// Whether nothing was measured.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The tables and their notes, for a terminal.
    pub fn text(&self) -> String {
        let mut text = String::new();
        for one in &self.0 {
            text += &format!("\n{}\n", printable(&one.title()));
            text += &one.table().text();
            text += &remarks("Note", one.measured.notes.clone());
        }
        text
    }

    /// Adds the tables and their notes to a report.
    pub fn add_to<'a>(&self, page: &'a mut Page) -> &'a mut Page {
        for one in &self.0 {
            page.section(one.title()).table(one.table());
            for note in &one.measured.notes {
                page.paragraph(note);
            }
        }
        page
    }
}

impl MeasuredRound {
    fn new(mut measured: Round, runs: &[RunView<'_>]) -> Self {
        let runs: Vec<_> = runs
            .iter()
            .map(|run| RunErrors::new(&measured, run))
            .collect();
        if runs.iter().any(RunErrors::has_another_load) {
            measured.note(
                "Its requests or tokens differ from the simulation's, so the errors are partly \
                 those of another load. A detailed result or AIPerf's records also work as --trace.",
            );
        }
        Self { measured, runs }
    }

    fn title(&self) -> String {
        format!("Against {}", self.measured.label)
    }

    fn table(&self) -> Table {
        let mut header = vec!["", "measured"];
        for run in &self.runs {
            header.extend([run.label.as_str(), "error"]);
        }
        let mut table = Table::new(header);
        for key in self.measured.figures.keys() {
            let is_compared = self.runs.iter().any(|run| run.errors.contains_key(key));
            let Some((name, show)) = row_of(key).filter(|_| is_compared) else {
                continue;
            };
            let mut cells = vec![name, optional(self.measured.get(key), show)];
            for run in &self.runs {
                let error = run.errors.get(key).and_then(Value::as_f64);
                cells.push(optional(run.simulated[key].as_f64(), show));
                cells.push(optional(error, signed_percent));
            }
            table.row(cells);
        }
        table
    }
}

fn signed_percent(share: f64) -> String {
    let sign = if share > 0.0 { "+" } else { "" };
    format!("{sign}{}%", fixed(share * 100.0, 1))
}

impl RunErrors {
    fn has_another_load(&self) -> bool {
        let mut errors = LOAD.iter().filter_map(|&key| self.errors.get(key));
        errors.any(|error| {
            error
                .as_f64()
                .is_none_or(|share| share.abs() > LOAD_TOLERANCE)
        })
    }

    fn new(measured: &Round, run: &RunView<'_>) -> Self {
        let simulated = json!(run.summary);
        let mut errors = Map::new();
        for key in measured.figures.keys() {
            if let Some(predicted) = simulated[key].as_f64()
                && let Some(real) = measured.get(key)
            {
                // Zero for zero is no error.
                let error = if predicted == real {
                    0.0
                } else {
                    predicted / real - 1.0
                };
                errors.insert(key.clone(), json!(error));
            }
        }
        Self {
            label: run.label.to_owned(),
            errors,
            simulated,
        }
    }
}
