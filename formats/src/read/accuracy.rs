//! Measurements beside a simulation, with the error of each figure.

use serde::Serialize;
use serde_json::{Map, Value, json};

use super::Round;
use super::report::row_of;
use dryserve_reports::text::{fixed, optional, printable, remarks};
use dryserve_reports::{Page, RunView, Table};

/// The figures that say what the load was, and how far they may be off if it was the same.
const LOAD: [&str; 3] = ["completed", "total_input_tokens", "total_output_tokens"];
const LOAD_TOLERANCE: f64 = 0.05;

/// How simulated runs differ from each of some measured rounds.
#[derive(Debug, Clone, Serialize)]
pub struct Accuracy(pub Vec<Measured>);

/// One measured round, and how each run differs from it.
#[derive(Debug, Clone, Serialize)]
pub struct Measured {
    /// The round.
    pub measured: Round,
    /// The runs.
    pub runs: Vec<Difference>,
}

/// How one simulated run differs from a measured round.
#[derive(Debug, Clone, Serialize)]
pub struct Difference {
    /// The run.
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
                .map(|round| Measured::new(round, runs))
                .collect(),
        )
    }

    /// Whether nothing was measured.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The tables and their notes, for a terminal.
    pub fn text(&self) -> String {
        let part = |one: &Measured| {
            let notes = remarks("Note", one.measured.notes.clone());
            format!(
                "\n{}\n{}{notes}",
                printable(&one.title()),
                one.table().text()
            )
        };
        self.0.iter().map(part).collect()
    }

    /// Adds the tables and their notes to a report.
    pub fn add_to<'a>(&self, page: &'a mut Page) -> &'a mut Page {
        for one in &self.0 {
            page.section(one.title()).table(one.table());
            one.measured
                .notes
                .iter()
                .for_each(|note| _ = page.paragraph(note));
        }
        page
    }
}

impl Measured {
    fn new(mut measured: Round, runs: &[RunView<'_>]) -> Self {
        let runs: Vec<_> = runs
            .iter()
            .map(|run| Difference::new(&measured, run))
            .collect();
        let is_off = |error: &Value| error.as_f64().is_none_or(|e| e.abs() > LOAD_TOLERANCE);
        if runs.iter().any(|run| {
            LOAD.iter()
                .filter_map(|key| run.errors.get(*key))
                .any(is_off)
        }) {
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
        let columns = self.runs.iter().flat_map(|run| [&*run.label, "error"]);
        let mut table = Table::new(["", "measured"].into_iter().chain(columns));
        let signed = |error: f64| {
            format!(
                "{}{}%",
                if error > 0.0 { "+" } else { "" },
                fixed(error * 100.0, 1)
            )
        };
        for key in self.measured.figures.keys() {
            let is_compared = self.runs.iter().any(|run| run.errors.contains_key(key));
            let Some((name, show)) = row_of(key).filter(|_| is_compared) else {
                continue;
            };
            let cells = self.runs.iter().flat_map(|run| {
                let error = run.errors.get(key).and_then(Value::as_f64);
                [
                    optional(run.simulated[key].as_f64(), show),
                    optional(error, signed),
                ]
            });
            table.row(
                [name, optional(self.measured.get(key), show)]
                    .into_iter()
                    .chain(cells),
            );
        }
        table
    }
}

impl Difference {
    fn new(measured: &Round, run: &RunView<'_>) -> Self {
        let simulated = json!(run.summary);
        let error = |key: &String| {
            let (ours, theirs) = (simulated.get(key)?.as_f64()?, measured.get(key)?);
            Some((
                key.clone(),
                json!(if ours == theirs {
                    0.0
                } else {
                    ours / theirs - 1.0
                }),
            ))
        };
        let errors = measured.figures.keys().filter_map(error).collect();
        Self {
            label: run.label.to_owned(),
            errors,
            simulated,
        }
    }
}
