//! Whether the differences between policies outlast a change of seed, or of a trace's window.
//!
//! In each repeat all policies meet the same requests. So the interval is that of the paired
//! differences, which is much narrower than those of the figures themselves.

use dryserve_reports::text::{fixed, optional, printable};
use dryserve_reports::{Page, Summary, Table};
use serde::Serialize;
use serde_json::{Map, Value};

use super::repeats::{Repeats, Variation};
use super::{Interval, RepeatsOver};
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
/// A longer load gets fewer repeats by default: it is slower to run, and less noisy.
const LONG_LOAD: usize = 20_000;
/// With more policies than this, each is set only against the first.
const ALL_PAIRS: usize = 3;

/// How policies differ over several repeats.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Noise {
    /// How many times each policy was run.
    pub repeats: u32,
    /// What differed between those runs.
    pub repeats_over: RepeatsOver,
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

/// One policy's run in one repeat.
struct Sample {
    summary: Summary,
    json: Map<String, Value>,
}

impl Noise {
    /// Repeats a comparison that gave `runs`. It is `None` for one policy, for one repeat, or if
    /// the repeats do not differ.
    pub fn measure(
        comparison: &Comparison,
        runs: &[Run],
        repeats: Option<u32>,
        executor: &dyn Executor,
    ) -> Result<Option<Self>, Error> {
        let is_long = comparison.load.workload.requests.len() > LONG_LOAD;
        let count = repeats.unwrap_or(if is_long { 3 } else { 5 });
        if count < 2 {
            return Ok(None);
        }
        let repeated = match repeats_of(comparison, count) {
            Ok(repeated) => repeated,
            Err(_) if repeats.is_none() => return Ok(None),
            Err(error) => return Err(error),
        };
        let samples = match run_repeats(&repeated, runs, executor) {
            Ok(samples) => samples,
            // A window may not take a flag that the whole trace does, such as a rate for one burst.
            Err(Error::Workload(_)) if repeats.is_none() => return Ok(None),
            Err(error) => return Err(error),
        };
        let mut differences = Vec::new();
        let baselines = if runs.len() > ALL_PAIRS {
            1
        } else {
            runs.len()
        };
        for baseline in 0..baselines {
            for other in baseline + 1..runs.len() {
                let ours = &samples[other];
                let theirs = &samples[baseline];
                if !are_comparable(ours, theirs, count) {
                    continue;
                }
                for (figure, _) in FIGURES {
                    let labels = [&runs[other].label, &runs[baseline].label];
                    differences.extend(Difference::of(figure, labels, ours, theirs));
                }
            }
        }
        if differences.is_empty() {
            return Ok(None);
        }
        Ok(Some(Self {
            repeats: count,
            repeats_over: repeated.over,
            differences,
        }))
    }

    fn heading(&self) -> String {
        format!(
            "Differences over {} paired {}, with 95% confidence intervals",
            self.repeats, self.repeats_over
        )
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
        page.section("Is it noise?")
            .paragraph(self.heading() + ".")
            .table(self.table());
    }
}

fn repeats_of(comparison: &Comparison, count: u32) -> Result<Repeats, Error> {
    if comparison.fleets.len() < 2 {
        let cure = "--repeats needs two policies to compare; for one, use `sweep`";
        return Err(Error::Input(cure.to_owned()));
    }
    let repeats = Variation::of(&comparison.load).repeats(&comparison.scenario, count)?;
    jobs::require_files(&comparison.scenario)?;
    Ok(repeats)
}

/// For each policy, its run in each repeat that it finished.
fn run_repeats(
    repeats: &Repeats,
    runs: &[Run],
    executor: &dyn Executor,
) -> Result<Vec<Vec<Sample>>, Error> {
    // The first seed is the comparison's own, whereas no window is the whole trace.
    let done = usize::from(repeats.over == RepeatsOver::Seeds);
    let mut samples = Vec::new();
    for run in runs {
        let own = (done > 0).then(|| Sample {
            summary: run.summary.clone(),
            json: run.to_json(),
        });
        samples.push(Vec::from_iter(own));
    }
    let mut jobs = Vec::new();
    for scenario in &repeats.scenarios[done..] {
        for policy in &scenario.policy {
            jobs.push(Job::new(&Scenario {
                policy: vec![policy.clone()],
                ..scenario.clone()
            }));
        }
    }
    for (index, outcome) in executor.run(&jobs, &|_, _| {})?.iter().enumerate() {
        if let Some(run) = outcome.finished() {
            let sample = Sample {
                summary: run.summary.clone(),
                json: run.json.clone(),
            };
            samples[index % runs.len()].push(sample);
        }
    }
    Ok(samples)
}

/// Whether two policies served the same requests in all `count` repeats, and the repeats differ.
fn are_comparable(ours: &[Sample], theirs: &[Sample], count: u32) -> bool {
    let served_alike = |(a, b): (&Sample, &Sample)| {
        a.summary.completed == b.summary.completed
            && a.summary.total_output_tokens == b.summary.total_output_tokens
    };
    let differ = |runs: &[Sample]| {
        runs.windows(2)
            .any(|pair| pair[0].summary != pair[1].summary)
    };
    ours.len() == count as usize
        && theirs.len() == count as usize
        && ours.iter().zip(theirs).all(served_alike)
        && (differ(ours) || differ(theirs))
}

impl Difference {
    /// The paired difference in a figure, if every run has it.
    fn of(
        figure: &'static str,
        [policy, baseline]: [&String; 2],
        ours: &[Sample],
        theirs: &[Sample],
    ) -> Option<Self> {
        let value = |sample: &Sample| sample.json.get(figure)?.as_f64();
        let pairs = ours.iter().zip(theirs);
        let interval =
            Interval::of(pairs.map(|(ours, theirs)| Some(value(ours)? - value(theirs)?)))?;
        Some(Self {
            policy: policy.clone(),
            baseline: baseline.clone(),
            figure,
            baseline_mean: Interval::of(theirs.iter().map(value))?.mean,
            within_noise: interval.mean.abs() <= interval.ci95?,
            interval,
        })
    }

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
