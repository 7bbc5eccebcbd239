//! A sweep's CSV files. They may have millions of rows, so each row is written as it is made.

use dryserve_reports::text::spreadsheet_text;
use serde_json::Value;

use super::interval::Interval;
use super::results::Sweep;

impl Sweep {
    /// One row for each run.
    pub(super) fn runs_csv(&self) -> Vec<u8> {
        let mut columns = Vec::new();
        for run in self.runs() {
            for (name, value) in run {
                if !value.is_object() && !value.is_array() && !columns.contains(&name) {
                    columns.push(name);
                }
            }
        }
        let mut file = CsvText::new(&columns);
        for run in self.runs() {
            let cells: Vec<_> = columns.iter().map(|name| cell(run.get(name))).collect();
            file.add_row(&cells);
        }
        file.finish()
    }

    /// One row for each point and figure.
    pub(super) fn points_csv(&self) -> Vec<u8> {
        let mut columns: Vec<_> = self.settings(&self.points[0]).keys().cloned().collect();
        columns.extend(["figure", "repeats", "mean", "ci95_low", "ci95_high"].map(String::from));
        let mut file = CsvText::new(&columns);
        let figures = self.figure_names();
        for point in &self.points {
            let settings = self.settings(point);
            for &figure in &figures {
                let Some(Interval { mean, ci95 }) = point.interval(figure) else {
                    continue;
                };
                let low = ci95.map(|half| (mean - half).to_string());
                let high = ci95.map(|half| (mean + half).to_string());
                let mut cells: Vec<_> = settings.values().map(|value| cell(Some(value))).collect();
                cells.extend([
                    figure.to_owned(),
                    point.runs.len().to_string(),
                    mean.to_string(),
                    low.unwrap_or_default(),
                    high.unwrap_or_default(),
                ]);
                file.add_row(&cells);
            }
        }
        file.finish()
    }
}

/// A CSV file in memory.
struct CsvText(csv::Writer<Vec<u8>>);

impl CsvText {
    fn new(header: &[String]) -> Self {
        let mut file = Self(csv::Writer::from_writer(Vec::new()));
        file.add_row(header);
        file
    }

    fn add_row(&mut self, cells: &[String]) {
        let safe_cells = cells.iter().map(|cell| spreadsheet_text(cell).into_owned());
        self.0
            .write_record(safe_cells)
            .expect("rows of one length can always be written to memory");
    }

    fn finish(self) -> Vec<u8> {
        let mut bytes = self.0.into_inner().expect("memory can always be flushed");
        bytes.shrink_to_fit();
        bytes
    }
}

fn cell(value: Option<&Value>) -> String {
    match value {
        None | Some(Value::Null) => String::new(),
        Some(Value::String(text)) => text.clone(),
        Some(other) => other.to_string(),
    }
}
