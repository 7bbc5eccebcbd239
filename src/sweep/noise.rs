//! Whether the differences between policies outlast a change of seed.
//!
//! Under each seed all policies meet the same requests. So the interval is that of the paired
//! differences, which is much narrower than those of the figures themselves.

use dryserve_reports::text::{fixed, optional, printable};
use dryserve_reports::{Page, Table};
use serde::Serialize;

use super::{Interval, NOTHING_RANDOM, is_random, reseeded};
use crate::jobs::{self, Executor, Job};
use crate::{Comparison, Error, Run, Scenario};

/// The figures that are compared, and their titles.
const FIGURES: [(&str, &str); 7] = [
    ("output_throughput", "Output tokens/s"),
    ("median_ttft_ms", "TTFT median"),
    ("p99_ttft_ms", "TTFT p99"),
    ("median_tpot_ms", "TPOT median"),
    ("p99_tpot_ms", "TPOT p99"),
    ("p99_itl_ms", "ITL p99"),
    ("ctx_phase_ratio", "Ctx-phase ratio"),
];
/// A longer load gets fewer seeds by default: it is slower to run, and less noisy.
const LONG_LOAD: usize = 20_000;
/// With more policies than this, each is set only against the first.
const ALL_PAIRS: usize = 3;

/// How policies differ over several seeds.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Noise {
    /// How many seeds were run.
    pub repeats: u32,
    /// One entry for each pair of policies and each figure that both have.
    pub differences: Vec<Difference>,
}

/// One figure under one policy, less the same under another.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Difference {
    /// The policy.
    pub policy: String,
    /// The other.
    pub baseline: String,
    /// The figure's key in a summary.
    pub figure: &'static str,
    /// The baseline's mean.
    pub baseline_mean: f64,
    /// The difference.
    #[serde(flatten)]
    pub interval: Interval,
    /// Whether the interval holds zero.
    pub within_noise: bool,
}

impl Noise {
    /// Runs further seeds of a comparison whose first seed gave `runs`. It is `None` for one policy,
    /// for one seed, or if nothing is random.
    pub fn measure(
        comparison: &Comparison,
        runs: &[Run],
        repeats: Option<u32>,
        executor: &dyn Executor,
    ) -> Result<Option<Self>, Error> {
        let scenario = &comparison.scenario;
        let obstacle = match jobs::require_files(scenario) {
            _ if runs.len() < 2 => Err(Error::Input(
                "--repeats needs two policies to compare; for one, use `sweep`".to_owned(),
            )),
            _ if !is_random(scenario, &comparison.load) => {
                Err(Error::Input(NOTHING_RANDOM.to_owned()))
            }
            readable => readable,
        };
        let repeats = match (repeats, obstacle) {
            (Some(..=1), _) | (None, Err(_)) => return Ok(None),
            (Some(repeats), obstacle) => obstacle.map(|()| repeats)?,
            (None, Ok(())) if runs[0].result.records.len() > LONG_LOAD => 3,
            (None, Ok(())) => 5,
        };
        let mut jobs = Vec::new();
        for seeded in reseeded(scenario, 1..repeats) {
            let alone =
                |policy: &_| Scenario { policy: vec![Clone::clone(policy)], ..seeded.clone() };
            jobs.extend(scenario.policy.iter().map(|policy| Job::new(&alone(policy))));
        }
        let later = executor.run(&jobs, &|_, _| {})?.into_iter();
        let later =
            later.map(|outcome| outcome.finished().map(|run| run.json.clone()).unwrap_or_default());
        let all: Vec<_> = runs.iter().map(Run::to_json).chain(later).collect();
        let values = |index: usize, key: &'static str| {
            all[index..].iter().step_by(runs.len()).map(move |run| run.get(key)?.as_f64())
        };
        let mut differences = Vec::new();
        for baseline in 0..if runs.len() > ALL_PAIRS { 1 } else { runs.len() } {
            // Runs that completed different requests are not ranked.
            let served_alike = |&other: &usize| {
                ["completed", "total_output_tokens"]
                    .iter()
                    .all(|key| values(other, key).eq(values(baseline, key)))
            };
            for other in (baseline + 1..runs.len()).filter(served_alike) {
                differences.extend(FIGURES.iter().filter_map(|&(figure, _)| {
                    let pairs = values(other, figure).zip(values(baseline, figure));
                    let interval = Interval::of(pairs.map(|(ours, theirs)| Some(ours? - theirs?)))?;
                    Some(Difference {
                        policy: runs[other].label.clone(),
                        baseline: runs[baseline].label.clone(),
                        figure,
                        baseline_mean: Interval::of(values(baseline, figure))?.mean,
                        within_noise: interval.mean.abs() <= interval.ci95?,
                        interval,
                    })
                }));
            }
        }
        Ok(Some(Self { repeats, differences }).filter(|noise| !noise.differences.is_empty()))
    }

    fn heading(&self) -> String {
        format!("Differences over {} paired seeds, with 95% confidence intervals", self.repeats)
    }

    fn table(&self) -> Table {
        let pairs: Vec<_> = self
            .differences
            .chunk_by(|a, b| (&a.policy, &a.baseline) == (&b.policy, &b.baseline))
            .collect();
        let names = pairs
            .iter()
            .map(|pair| printable(&format!("{} vs {}", pair[0].policy, pair[0].baseline)));
        let mut table = Table::new([String::new()].into_iter().chain(names));
        for (figure, title) in FIGURES {
            let cells = pairs.iter().map(|pair| {
                optional(
                    pair.iter().find(|difference| difference.figure == figure),
                    Difference::text,
                )
            });
            table.row([title.to_owned()].into_iter().chain(cells));
        }
        table
    }

    /// For a terminal.
    pub fn text(&self) -> String {
        format!("\n{}\n{}", self.heading(), self.table().text())
    }

    /// Adds its section to a report.
    pub fn add_to(&self, page: &mut Page) {
        page.section("Is it noise?").paragraph(self.heading() + ".").table(self.table());
    }
}

impl Difference {
    fn text(&self) -> String {
        let percent = |value: f64| {
            let percent = (100.0 * value / self.baseline_mean).abs();
            if percent < 0.05 {
                "<0.1".to_owned()
            } else {
                fixed(percent, usize::from(percent < 10.0))
            }
        };
        let Interval { mean, ci95 } = self.interval;
        match if mean < 0.0 { '-' } else { '+' } {
            _ if self.within_noise => "within noise".to_owned(),
            _ if (mean / self.baseline_mean).abs() < 5e-4 => "under 0.1%".to_owned(),
            sign => format!("{sign}{}% ± {}", percent(mean), optional(ci95, percent)),
        }
    }
}
