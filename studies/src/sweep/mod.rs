//! Any settings varied over a grid, with repeats and confidence intervals.
//!
//! ```
//! use dryserve_studies::sweep::{Options, sweep};
//! use dryserve_studies::{Registry, Scenario, jobs::Local};
//!
//! let scenario = Scenario::from_args(["--num-prompts=50"])?;
//! let vary = vec!["request_rate=5,10".parse().unwrap()];
//! let options = Options { vary, repeats: Some(3), ..Options::default() };
//! let sweep = sweep(&scenario, &options, &Local::new(&Registry::default()))?;
//! assert!(sweep.points[1].interval("p99_ttft_ms").unwrap().ci95.is_some());
//! # Ok::<(), dryserve_studies::Error>(())
//! ```

mod interval;
mod journal;
mod noise;
mod repeats;
mod report;
pub(crate) mod vary;

use std::collections::BTreeMap;

use dryserve_settings::{heading, to_map};
pub use interval::Interval;
pub use journal::Journal;
pub use noise::{Difference, Noise};
pub use repeats::RepeatsOver;
use repeats::Variation;
pub(crate) use repeats::{is_random, reseeded};
pub(crate) use report::{pareto, with_target};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
pub use vary::Vary;

use crate::jobs::{self, Executor, Figures, Job, Outcome};
use crate::{Error, Load, Scenario};

/// What a sweep varies.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(transform = heading("Sweep"))]
pub struct Options {
    /// A flag or a policy's option, and its values; may repeat. A value may be a range, as in
    /// `replicas=1:4`, `request_rate=5:20:5` or `max_num_seqs=8:256:x2` [default: the load]
    #[schemars(extend("value_name" = "KEY=V1,V2,..."))]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub vary: Vec<Vary>,
    /// Run each point this many times, for confidence intervals: on windows of a trace, or with
    /// seeds from --seed up [default: 1]
    #[schemars(range(min = 1, max = 1000), extend("value_name" = "N"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repeats: Option<u32>,
    /// Hold every batch of every run to the invariants, and fail at the first that breaks one
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub check: bool,
}

/// The results of a sweep.
#[derive(Debug, Clone)]
pub struct Sweep {
    /// What all points share.
    pub scenario: Scenario,
    /// The settings that vary, beside the policy.
    pub axes: Vec<Vary>,
    /// The points of the grid. The last axis moves fastest.
    pub points: Vec<Point>,
}

/// One combination of settings, and its runs.
#[derive(Debug, Clone)]
pub struct Point {
    /// The policy, without the options that vary.
    pub policy: String,
    /// Its value on each axis, unless that axis is another policy's option.
    pub values: Vec<Option<String>>,
    /// The seed and the figures of each repeat.
    pub runs: Vec<(u64, Figures)>,
    /// What differs between its repeats, if it has several.
    pub repeats_over: Option<RepeatsOver>,
    /// Why it has no runs, if its settings do not go together.
    pub refusal: Option<String>,
}

impl Point {
    /// The mean over its repeats of the figure called `key`. Identical runs give no interval.
    pub fn interval(&self, key: &str) -> Option<Interval> {
        let interval = Interval::of(self.runs.iter().map(|(_, run)| run.number(key)))?;
        Some(if self.runs_differ() {
            interval
        } else {
            Interval {
                ci95: None,
                ..interval
            }
        })
    }

    /// Whether any two of its repeats came out differently.
    pub fn runs_differ(&self) -> bool {
        self.runs
            .windows(2)
            .any(|pair| pair[0].1.summary != pair[1].1.summary)
    }

    /// Whether every repeat meets every target.
    pub fn meets_targets(&self) -> bool {
        self.refusal.is_none()
            && self
                .runs
                .iter()
                .all(|(_, run)| run.judgement.meets_targets())
    }
}

/// Runs every point of the grid. It fails if none can run.
pub fn sweep(
    scenario: &Scenario,
    options: &Options,
    executor: &dyn Executor,
) -> Result<Sweep, Error> {
    jobs::require_files(scenario)?;
    let mut axes = options.vary.clone();
    let policy = vary::policies(scenario, &mut axes, &["vllm"])?;
    let scenario = Scenario {
        policy,
        ..scenario.clone()
    };
    if options.vary.is_empty() {
        axes.push(load_axis(&scenario)?);
    }
    let (grid, repeats) = (
        vary::grid(&scenario, &axes)?,
        options.repeats.unwrap_or(1).max(1),
    );
    if grid.len().saturating_mul(repeats as usize) > vary::MAX_POINTS {
        return Err(Error::Input(format!(
            "a sweep has at most {} runs; lower --repeats",
            vary::MAX_POINTS
        )));
    }
    let planned = point_runs(&grid, repeats).map_err(|error| vary::with_flags(error, &axes))?;
    let mut runs = Vec::new();
    let mut points = Vec::new();
    for (index, (point, planned)) in grid.into_iter().zip(planned).enumerate() {
        for (repeat, scenario) in planned.scenarios.into_iter().enumerate() {
            runs.push((index, repeat, scenario));
        }
        points.push(Point {
            policy: point.policy,
            values: point.values,
            runs: Vec::new(),
            repeats_over: planned.over,
            refusal: None,
        });
    }
    // Neighbours then share a load.
    runs.sort_by_cached_key(|(_, repeat, scenario)| {
        (*repeat, scenario.seed, json!(scenario.workload).to_string())
    });
    let job = |scenario: &Scenario| Job {
        check: options.check,
        ..Job::new(scenario)
    };
    let jobs: Vec<_> = runs.iter().map(|(.., scenario)| job(scenario)).collect();
    let outcomes = executor
        .run(&jobs, &|_, _| {})
        .map_err(|error| vary::with_flags(error, &axes))?;
    for ((index, _, scenario), outcome) in runs.iter().zip(outcomes) {
        match outcome {
            Outcome::Finished(run) => points[*index].runs.push((scenario.seed.unwrap_or(0), *run)),
            Outcome::Refused(reason) => points[*index].refusal = Some(reason),
            Outcome::GaveUp(_) => {}
        }
    }
    let mut finished = points
        .iter()
        .flat_map(|point| &point.runs)
        .map(|(_, run)| run);
    let Some(first) = finished.next() else {
        return Err(Error::Input(points[0].refusal.clone().unwrap_or_default()));
    };
    let is_idle = |flag: &&String| finished.clone().all(|run| run.unused_flags.contains(flag));
    if let Some(flag) = first.unused_flags.iter().find(is_idle) {
        return Err(Error::Input(format!(
            "{flag} does not apply to any of these runs; leave it out"
        )));
    }
    Ok(Sweep {
        scenario,
        axes,
        points,
    })
}

/// The runs of a point, and what makes them differ if there are several.
struct PointRuns {
    over: Option<RepeatsOver>,
    scenarios: Vec<Scenario>,
}

/// The runs of each point. One whose repeats could not differ runs once, unless all are so.
fn point_runs(grid: &[vary::Point], repeats: u32) -> Result<Vec<PointRuns>, Error> {
    let once = |point: &vary::Point| PointRuns {
        over: None,
        scenarios: vec![point.scenario.clone()],
    };
    if repeats == 1 {
        return Ok(grid.iter().map(once).collect());
    }
    let mut variations = BTreeMap::new();
    let mut all = Vec::new();
    let mut obstacle = None;
    for point in grid {
        let workload = json!(point.scenario.workload).to_string();
        let variation = match variations.get(&workload) {
            Some(&known) => known,
            None => Variation::of(&Load::new(&point.scenario)?),
        };
        variations.insert(workload, variation);
        match variation.repeats(&point.scenario, repeats) {
            Ok(found) => all.push(PointRuns {
                over: Some(found.over),
                scenarios: found.scenarios,
            }),
            Err(error) => {
                obstacle = Some(error);
                all.push(once(point));
            }
        }
    }
    match obstacle {
        Some(error) if all.iter().all(|runs| runs.over.is_none()) => Err(error),
        _ => Ok(all),
    }
}

/// What a sweep varies if it is told nothing: the rate, or the clients of a load that has none.
fn load_axis(scenario: &Scenario) -> Result<Vary, Error> {
    let (key, values) = if Load::new(scenario)?.workload.is_open_loop() {
        let scale = scenario.workload.rate_scale.unwrap_or(1.0);
        (
            "rate_scale",
            [0.25, 0.5, 0.75, 1.0, 1.5, 2.0]
                .map(|step| (step * scale).to_string())
                .into(),
        )
    } else {
        let most = scenario.workload.max_concurrency.unwrap_or(256);
        let halvings = std::iter::successors(Some(most), |&n| (n > 1).then_some(n / 2));
        let mut clients: Vec<_> = halvings.map(|clients| clients.to_string()).collect();
        clients.reverse();
        ("max_concurrency", clients)
    };
    Ok(Vary {
        key: key.to_owned(),
        values,
    })
}

impl Sweep {
    /// A point's policy and varied settings. A setting named like a figure gets `_setting` added.
    fn settings(&self, point: &Point) -> Map<String, Value> {
        let name = |key: &str| {
            if key == "duration" {
                format!("{key}_setting")
            } else {
                key.to_owned()
            }
        };
        let values = self.axes.iter().zip(&point.values);
        let varied =
            values.map(|(axis, value)| (name(&axis.key), json!(value.as_deref().map(vary::typed))));
        [("policy".to_owned(), json!(point.policy))]
            .into_iter()
            .chain(varied)
            .collect()
    }

    /// One object for each run: its settings and its seed, and then what `run --json` prints.
    fn runs(&self) -> impl Iterator<Item = Map<String, Value>> + '_ {
        self.points.iter().flat_map(move |point| {
            point.runs.iter().map(move |(seed, run)| {
                let mut object = self.settings(point);
                object.insert("seed".to_owned(), json!(seed));
                if point.repeats_over == Some(RepeatsOver::Windows) {
                    let mut settings = run.json["settings"].as_object().into_iter().flatten();
                    // In a mix, the setting is under a class's name.
                    let part = settings.find(|(key, _)| key.ends_with("trace_part"));
                    object.insert("trace_part".to_owned(), json!(part.map(|(_, part)| part)));
                }
                object.extend(run.json.clone());
                object
            })
        })
    }

    /// The names of the numbers that any run has.
    fn figure_names(&self) -> Vec<&str> {
        let mut names = Vec::new();
        for (_, run) in self.points.iter().filter_map(|point| point.runs.first()) {
            for (name, _) in run.json.iter().filter(|(_, value)| value.is_number()) {
                if !names.contains(&&**name) {
                    names.push(&**name);
                }
            }
        }
        names
    }

    /// A scenario file with which `sweep` gives these results again.
    pub fn scenario_toml(&self, options: &Options) -> String {
        let options = Options {
            vary: self.axes.clone(),
            ..options.clone()
        };
        let mut settings = to_map(&self.scenario);
        settings.extend(to_map(&options));
        crate::scenario::file::to_toml(settings)
    }

    /// What `sweep --json` prints.
    pub fn to_json(&self) -> Value {
        let (names, mut points, mut skipped) = (self.figure_names(), Vec::new(), Vec::new());
        for point in &self.points {
            let mut object = self.settings(point);
            if let Some(reason) = &point.refusal {
                object.insert("reason".to_owned(), json!(reason));
                skipped.push(object);
            } else if point.runs.len() > 1 {
                object.insert("repeats_over".to_owned(), json!(point.repeats_over));
                object.extend(
                    names
                        .iter()
                        .map(|&name| (name.to_owned(), json!(point.interval(name)))),
                );
                points.push(object);
            }
        }
        json!({"runs": self.runs().collect::<Vec<_>>(), "points": points, "skipped": skipped, "warnings": self.warnings()})
    }
}
