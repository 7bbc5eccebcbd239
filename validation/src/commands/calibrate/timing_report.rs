//! What a calibration on a GPU found.

use dryserve_calibrate::{Calibration, TimingComparison, TimingMethod, Work};
use dryserve_cost::fit::write_table;
use dryserve_reports::plot::{Axis, Chart, Figure, Series};
use dryserve_reports::text::{count, fixed, number, optional, remarks};
use dryserve_reports::{OutError, OutFile, Page, Table};
use dryserve_sim::quantile::quantile;
use dryserve_studies::Error;
use dryserve_studies::commands::{CommandRuntime, Render, pretty_json};
use serde_json::json;

use super::options::PROFILE_FILE;
use crate::KernelFit;

/// The timings that were fitted, in the table that `--timings` reads.
pub(super) const TIMINGS_FILE: &str = "timings.csv";
/// Each pair of times that a check compared.
const CHECKS_FILE: &str = "checks.csv";

pub(super) struct TimedProfile {
    pub calibration: Calibration,
    pub fit: KernelFit,
    pub checks: Vec<TimingComparison>,
    pub notes: Vec<String>,
}

impl Render for TimedProfile {
    fn text(&self) -> String {
        let mut text = self.fit.table().text() + "\n";
        if !self.checks.is_empty() {
            text += &(self.checks_table().text() + "\n");
        }
        let notes = remarks("Note", self.notes.clone());
        format!("{text}{}\n{notes}\n", self.steadiness())
    }

    fn json(&self) -> String {
        let profile = &self.fit.profile;
        pretty_json(&json!({"profile": profile, "checks": self.checks, "notes": self.notes}))
    }

    fn files(&self, _: &CommandRuntime<'_>) -> Result<Vec<OutFile>, Error> {
        let mut files = self.page()?.files();
        let pairs = self.pairs_table();
        if !pairs.is_empty() {
            files.push(OutFile::new(CHECKS_FILE, pairs.csv()));
        }
        let mut timings = Vec::new();
        write_table(&self.calibration.rows(), &mut timings)
            .map_err(|error| OutError::Io(TIMINGS_FILE.into(), error))?;
        files.push(OutFile::new(PROFILE_FILE, self.fit.profile.to_toml()));
        files.push(OutFile::new(TIMINGS_FILE, timings));
        Ok(files)
    }

    fn passed(&self) -> bool {
        self.checks.iter().all(|check| check.passed)
    }
}

impl TimedProfile {
    fn page(&self) -> Result<Page, Error> {
        let journal = &self.calibration.journal;
        let mut page = Page::new(format!("A profile of {}", journal.card().name));
        let date = journal.date();
        page.lead(format!("Measured on {date}. {}", self.steadiness()));
        for note in &self.notes {
            page.warning(note);
        }
        self.fit.add_to(&mut page)?;
        if !self.checks.is_empty() {
            let numbered = self.checks.iter().zip(1..);
            page.section("Checks")
                .table(self.checks_table())
                .figures(numbered.map(|(check, number)| check_figure(check, number)));
        }
        page.section("Small kernels, launches and copies")
            .table(self.unfitted_table());
        Ok(page)
    }

    /// How much timings vary, and how much the GPU slows down when it is kept busy.
    fn steadiness(&self) -> String {
        let bursts = self.calibration.by(TimingMethod::Burst);
        let spreads: Vec<_> = bursts.map(|burst| burst.spread_pct).collect();
        let median = percentage(quantile(&spreads, 0.5));
        let p90 = percentage(quantile(&spreads, 0.9));
        let ratio = optional(self.calibration.sustained_ratio(), |ratio| fixed(ratio, 2));
        format!(
            "The spread of a timing is {median} at the median and {p90} at p90. \
             Under sustained load a large GEMM takes {ratio} times as long."
        )
    }

    fn checks_table(&self) -> Table {
        let mut table = Table::new([
            "Check", "Shapes", "Median", "Limit", "Worst", "Limit", "Result",
        ]);
        for check in &self.checks {
            let result = if check.passed { "met" } else { "missed" };
            table.row([
                check.name.to_owned(),
                count(check.pairs.len() as u64),
                percentage(check.median_pct),
                percentage(Some(check.median_limit_pct)),
                percentage(check.worst_pct),
                percentage(check.worst_limit_pct),
                result.to_owned(),
            ]);
        }
        table
    }

    fn pairs_table(&self) -> Table {
        let mut table = Table::new(["check", "work", "reference_us", "time_us", "difference_pct"]);
        for check in &self.checks {
            for pair in &check.pairs {
                table.row([
                    check.name.to_owned(),
                    describe(&pair.work),
                    format!("{:.2}", pair.reference_us),
                    format!("{:.2}", pair.time_us),
                    format!("{:.2}", pair.difference_pct()),
                ]);
            }
        }
        table
    }

    /// The measurements that have no place in a timings table.
    fn unfitted_table(&self) -> Table {
        let mut table = Table::new(["Work", "Time (µs)", "Spread", "GB/s"]);
        for measurement in self.calibration.by(TimingMethod::Burst) {
            let time_us = measurement.time_us;
            let gb_per_s = match measurement.job.work {
                Work::Read { bytes } | Work::Upload { bytes } | Work::Download { bytes } => {
                    Some(f64::from(bytes) / time_us / 1e3)
                }
                work if work.row(time_us).is_none() => None,
                _ => continue,
            };
            table.row([
                describe(&measurement.job.work),
                number(time_us),
                percentage(Some(measurement.spread_pct)),
                optional(gb_per_s, number),
            ]);
        }
        table
    }
}

fn check_figure(check: &TimingComparison, number: usize) -> Figure {
    let pairs = check.pairs.iter();
    let points = pairs.map(|pair| (pair.reference_us, pair.difference_pct()));
    let x_axis = Axis::log("Reference (µs)");
    let y_axis = Axis::linear("Difference (%)");
    Chart::new(check.name, x_axis, y_axis)
        .series(Series::scatter("", points))
        .figure(&format!("check-{number}"))
}

fn percentage(value: Option<f64>) -> String {
    optional(value, |percent| format!("{percent:.1}%"))
}

/// Its entry in the journal, without JSON's punctuation.
fn describe(work: &Work) -> String {
    let mut text = serde_json::to_string(work).unwrap_or_default();
    text = text.replace(['"', '{', '}'], "");
    for nested_key in ["kernel:", "model:", "batch:", "heads:"] {
        text = text.replace(nested_key, "");
    }
    text.replace(',', " ").replace(':', "=")
}
