//! The same requests under one policy or several.

use dryserve_cost::{Model, Profile};
use dryserve_policies::{PolicySpec, Registry};
use dryserve_reports::plot::{Axis, Chart, Figure, Series};
use dryserve_reports::{Page, RunView, report_page};
use rayon::prelude::*;

use crate::{Error, Fleet, Load, Run, Scenario};

/// A load and the fleets that will serve it. Every option is checked before anything runs.
pub struct Comparison {
    /// The scenario, with its policies filled in.
    pub scenario: Scenario,
    /// Its requests.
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
        match single
            .fleets
            .iter()
            .find_map(|fleet| Some((fleet.unused_flags().first()?, &fleet.policy)))
        {
            Some((flag, policy)) => Err(Error::Input(format!(
                "{flag} does not apply to `{policy}` with these settings; leave it out"
            ))),
            None => Ok(single),
        }
    }

    /// Runs every fleet, in parallel if there are several.
    pub fn run(&self) -> Result<Vec<Run>, Error> {
        in_parallel(self.fleets.iter().collect(), |fleet| {
            Run::new(fleet, &self.load, &mut [])
        })
    }

    /// The model, the GPUs and the number of requests.
    pub fn title(&self) -> String {
        let (fleet, requests) = (&self.fleets[0], self.load.workload.requests.len());
        let (model, gpu) = (
            &fleet.deployment.model().name,
            &fleet.deployment.profile().gpu.name,
        );
        let title = format!(
            "{model} on {} × {gpu}, {} requests",
            fleet.gpus(),
            dryserve_reports::text::count(requests as u64)
        );
        dryserve_reports::text::printable(&title)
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
        scenario
            .policy
            .iter()
            .try_for_each(|policy| registry.find(&policy.name).map(drop))?;
        Model::find(&scenario.resolved().deployment.model.unwrap_or_default())?;
        Profile::find(&scenario.resolved().deployment.gpu.unwrap_or_default())?;
        let load = Load::new(&scenario)?;
        let fleets = scenario
            .policy
            .iter()
            .map(|policy| Fleet::new(&scenario, policy, registry, load.traffic));
        Ok(Self {
            fleets: fleets.collect::<Result<_, _>>()?,
            scenario,
            load,
        })
    }
}

/// The replicas over time, if their number could change.
fn fleet_size_figure(runs: &[RunView<'_>]) -> Figure {
    let series = runs.iter().map(|run| {
        let sizes = run.result.fleet_sizes();
        // The last change is the end of the run, not a loss of every replica.
        let held = sizes.iter().scan(0, |held, &(time, size)| {
            *held = if size > 0 { size } else { *held };
            Some((time.as_secs(), f64::from(*held)))
        });
        Series::step(run.label, held.collect::<Vec<_>>())
    });
    let chart = Chart::new(
        "Replicas over time",
        Axis::linear("Time (s)").tight(),
        Axis::linear("Replicas paid for"),
    );
    chart.all_series(series).figure("replicas-over-time")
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
    items
        .into_par_iter()
        .with_max_len(1)
        .map(work)
        .collect::<Vec<_>>()
        .into_iter()
        .collect()
}
