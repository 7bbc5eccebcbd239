//! The same requests under one policy or several.

use dryserve_cost::{Model, Profile};
use dryserve_policies::{PolicySpec, Registry};
use dryserve_reports::plot::{Axis, Chart, Figure, Series};
use dryserve_reports::text::{count, printable};
use dryserve_reports::{Page, RunView, report_page};
use rayon::prelude::*;

use crate::{Error, Fleet, Load, Run, Scenario};

/// A load and the fleets that will serve it. Every option is checked before anything runs.
pub struct Comparison {
    /// The scenario, with its policies filled in.
    pub scenario: Scenario,
    /// The requests, which every fleet meets alike.
    pub load: Load,
    /// One fleet for each policy.
    pub fleets: Vec<Fleet>,
}

impl Comparison {
    /// Prepares the scenario's policies, or the three engines if it names none.
    pub fn new(scenario: &Scenario, registry: &Registry) -> Result<Self, Error> {
        Self::with_default(scenario, registry, &["vllm", "trtllm", "sglang"])
    }

    /// Prepares the scenario's one policy, or `vllm`. Every flag must apply to it.
    pub fn single(scenario: &Scenario, registry: &Registry) -> Result<Self, Error> {
        if scenario.policy.len() > 1 {
            return Err(Error::Input(
                "`run` takes one --policy; use `compare` for several".to_owned(),
            ));
        }
        let single = Self::with_default(scenario, registry, &["vllm"])?;
        let fleet = &single.fleets[0];
        if let Some(flag) = fleet.unused_flags().first() {
            return Err(Error::Input(format!(
                "{flag} does not apply to `{}` with these settings; leave it out",
                fleet.policy
            )));
        }
        Ok(single)
    }

    /// Runs every fleet, in parallel if there are several.
    pub fn run(&self) -> Result<Vec<Run>, Error> {
        in_parallel(self.fleets.iter().collect(), |fleet| {
            Run::new(fleet, &self.load, &mut [])
        })
    }

    /// The model, the GPUs and the number of requests.
    pub fn title(&self) -> String {
        let fleet = &self.fleets[0];
        let model = &fleet.deployment.model().name;
        let gpu = &fleet.deployment.profile().gpu.name;
        let gpus = fleet.gpus();
        let requests = count(self.load.workload.requests.len() as u64);
        printable(&format!("{model} on {gpus} × {gpu}, {requests} requests"))
    }

    /// The report of its runs.
    pub fn page(&self, runs: &[RunView<'_>]) -> Page {
        let mut page = report_page(&self.title(), runs);
        if self.fleets.iter().any(Fleet::changes_size) {
            page.section("Fleet").figures([fleet_size_figure(runs)]);
        }
        page
    }

    fn with_default(
        scenario: &Scenario,
        registry: &Registry,
        policies: &[&str],
    ) -> Result<Self, Error> {
        let mut scenario = scenario.clone();
        if scenario.policy.is_empty() {
            scenario.policy = policies.iter().map(|name| PolicySpec::new(name)).collect();
        }
        // A wrong name should not have to wait for a long trace.
        for policy in &scenario.policy {
            registry.find(&policy.name)?;
        }
        let deployment = scenario.resolved().deployment;
        Model::find(&deployment.model.unwrap_or_default())?;
        Profile::find(&deployment.gpu.unwrap_or_default())?;

        let load = Load::new(&scenario)?;
        let mut fleets = Vec::new();
        for policy in &scenario.policy {
            fleets.push(Fleet::new(&scenario, policy, registry, load.traffic)?);
        }
        Ok(Self {
            scenario,
            load,
            fleets,
        })
    }
}

/// The replicas over time, if their number could change.
fn fleet_size_figure(runs: &[RunView<'_>]) -> Figure {
    let mut chart = Chart::new(
        "Replicas over time",
        Axis::linear("Time (s)").tight(),
        Axis::linear("Replicas paid for"),
    );
    for run in runs {
        let mut points = Vec::new();
        let mut replicas = 0;
        for (time, size) in run.result.fleet_sizes() {
            // A size of zero is the end of the run, not a loss of every replica.
            if size > 0 {
                replicas = size;
            }
            points.push((time.as_secs(), f64::from(replicas)));
        }
        chart = chart.series(Series::step(run.label, points));
    }
    chart.figure("replicas-over-time")
}

/// Runs a scenario with one policy.
pub fn run(scenario: &Scenario, registry: &Registry) -> Result<Run, Error> {
    Ok(Comparison::single(scenario, registry)?.run()?.remove(0))
}

/// Runs each of a scenario's policies on the same requests.
pub fn compare(scenario: &Scenario, registry: &Registry) -> Result<Vec<Run>, Error> {
    Comparison::new(scenario, registry)?.run()
}

/// Does `work` on each item, on all threads. The results, and the first error, are in the items' order.
pub fn in_parallel<T: Send, R: Send>(
    items: Vec<T>,
    work: impl Fn(T) -> Result<R, Error> + Send + Sync,
) -> Result<Vec<R>, Error> {
    if items.len() < 2 {
        return items.into_iter().map(work).collect();
    }
    // Rayon's own collecting would give whichever error came first in time.
    let results: Vec<_> = items.into_par_iter().with_max_len(1).map(work).collect();
    results.into_iter().collect()
}
