//! What a calibration on a GPU found, as text and as a page.

use dryserve_calibrate::{Calibration, Measurement, TimingComparison, TimingMethod, Work};
use dryserve_cost::fit::quantile;
use dryserve_reports::plot::{Axis, Chart, Series};
use dryserve_reports::text::{count, fixed, number, optional, remarks};
use dryserve_reports::{OutFile, Page, Table};

use crate::Error;
use crate::validate::KernelFit;

const CHECKS_FILE: &str = "checks.csv";

pub struct Report<'a> {
    pub calibration: &'a Calibration,
    pub fit: &'a KernelFit,
    pub comparisons: &'a [TimingComparison],
    pub notes: &'a [String],
}

impl Report<'_> {
    pub fn text(&self) -> String {
        let checks = (!self.comparisons.is_empty()).then(|| self.checks().text());
        let parts = [
            Some(self.fit.table().text()),
            checks,
            Some(self.steadiness() + "\n"),
        ];
        let parts: Vec<_> = parts.into_iter().flatten().collect();
        parts.join("\n") + &remarks("Note", self.notes.to_vec())
    }

    pub fn files(&self) -> Result<Vec<OutFile>, Error> {
        let journal = &self.calibration.journal;
        let mut page = Page::new(format!("A profile of {}", journal.card().name));
        page.lead(format!(
            "Measured on {}. {}",
            journal.date(),
            self.steadiness()
        ));
        self.notes.iter().for_each(|note| _ = page.warning(note));
        self.fit.add_to(&mut page)?;
        let mut pairs = Table::new(["check", "work", "reference_us", "time_us", "difference_pct"]);
        let mut figures = Vec::new();
        for (index, comparison) in self.comparisons.iter().enumerate() {
            let points = comparison
                .pairs
                .iter()
                .map(|pair| (pair.reference_us, pair.difference_pct()));
            let chart = Chart::new(
                comparison.name,
                Axis::log("Reference (µs)"),
                Axis::linear("Difference (%)"),
            );
            figures.push(
                chart
                    .series(Series::scatter("", points))
                    .figure(&format!("check-{}", index + 1)),
            );
            for pair in &comparison.pairs {
                let figures = [pair.reference_us, pair.time_us, pair.difference_pct()]
                    .map(|x| format!("{x:.2}"));
                pairs.row(
                    [comparison.name.to_owned(), describe(&pair.work)]
                        .into_iter()
                        .chain(figures),
                );
            }
        }
        if !self.comparisons.is_empty() {
            page.section("Checks").table(self.checks()).figures(figures);
        }
        page.section("Small kernels, launches and copies")
            .table(self.others());
        let pairs = (!pairs.is_empty()).then(|| OutFile::new(CHECKS_FILE, pairs.csv()));
        Ok(page.files().into_iter().chain(pairs).collect())
    }

    fn steadiness(&self) -> String {
        let spreads: Vec<_> = self
            .calibration
            .by(TimingMethod::Burst)
            .map(|one| one.spread_pct)
            .collect();
        let [median, p90] = [0.5, 0.9].map(|share| pct(quantile(&spreads, share)));
        let ratio = optional(self.calibration.sustained_ratio(), |ratio| fixed(ratio, 2));
        format!(
            "The spread of a timing is {median} at the median and {p90} at p90. \
             Under sustained load a large GEMM takes {ratio} times as long."
        )
    }

    fn checks(&self) -> Table {
        let mut table = Table::new([
            "Check", "Shapes", "Median", "Limit", "Worst", "Limit", "Result",
        ]);
        for check in self.comparisons {
            let figures = [
                check.median_pct,
                Some(check.median_limit_pct),
                check.worst_pct,
                check.worst_limit_pct,
            ];
            let result = if check.passed { "met" } else { "missed" };
            let opening = [check.name.to_owned(), count(check.pairs.len() as u64)];
            table.row(
                opening
                    .into_iter()
                    .chain(figures.map(pct))
                    .chain([result.to_owned()]),
            );
        }
        table
    }

    /// The measurements that have no place in a timings table.
    fn others(&self) -> Table {
        let mut table = Table::new(["Work", "Time (µs)", "Spread", "GB/s"]);
        for &Measurement {
            job,
            time_us,
            spread_pct,
            ..
        } in self.calibration.by(TimingMethod::Burst)
        {
            let rate = match job.work {
                Work::Read { bytes } | Work::Upload { bytes } | Work::Download { bytes } => {
                    Some(f64::from(bytes) / time_us / 1e3)
                }
                work if work.row(time_us).is_none() => None,
                _ => continue,
            };
            table.row([
                describe(&job.work),
                number(time_us),
                pct(Some(spread_pct)),
                optional(rate, number),
            ]);
        }
        table
    }
}

fn pct(value: Option<f64>) -> String {
    optional(value, |pct| format!("{pct:.1}%"))
}

/// Its entry in the journal, without JSON's punctuation.
fn describe(work: &Work) -> String {
    let json = serde_json::to_string(work)
        .unwrap_or_default()
        .replace(['"', '{', '}'], "");
    let unnested = ["kernel:", "model:", "batch:", "heads:"]
        .iter()
        .fold(json, |text, key| text.replace(key, ""));
    unnested.replace(',', " ").replace(':', "=")
}
