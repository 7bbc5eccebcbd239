//! The cheapest fleet that meets the targets, and why.
//!
//! ```
//! use dryserve::plan::{Options, plan};
//! use dryserve::{Registry, Scenario, jobs::Local};
//!
//! let flags = "--num-prompts=300 --request-rate=60 --policy=vllm --slo=p99_ttft_ms=500";
//! let (scenario, registry) = (Scenario::from_args(flags.split(' '))?, Registry::default());
//! let plan = plan(&scenario, &Options::default(), &registry, &Local::new(&registry))?;
//! let best = plan.best.unwrap();
//! assert!(dryserve::run(&Scenario::from_args(best.run_args)?, &registry)?.meets_targets());
//! # Ok::<(), dryserve::Error>(())
//! ```

mod binding;
mod bounds;
mod candidate;
mod choices;
mod evidence;
mod kind;
mod lab;
mod launch;
mod options;
mod plots;
mod rate;
mod reach;
mod report;
mod search;
mod shell;
mod space;
mod targets;
mod words;

pub use binding::Binding;
pub use candidate::Candidate;
pub use choices::Choices;
use dryserve_policies::Registry;
use dryserve_reports::text::count;
use dryserve_sim::{Request, Workload};
pub use evidence::{Curve, CurvePoint, Evidence, ModelError, Sample, WhatIf};
pub use launch::launch_command;
pub use options::{Attainment, Options};
pub use rate::MaxRate;
pub use reach::{Nearest, OutOfReach, RuledOut};
pub use search::Tally;
use serde::Serialize;
pub use targets::Check;

use self::bounds::Demand;
use self::kind::Kind;
use self::lab::Lab;
use self::search::{Choice, Search};
use self::targets::Targets;
use crate::jobs::{self, Executor};
use crate::sweep::vary::with_flags;
use crate::{Error, Load, Scenario, Slowdown};

/// The targets of a plan that is given none.
const DEFAULT_TARGETS: [&str; 2] = ["p99_ttft_ms=1000", "p99_tpot_ms=50"];
/// Runners-up are sized for as long as they cost at most this many times the best.
const RUNNER_UP_RANGE: u64 = 2;
/// How many cheaper fleets that miss are run to the end, to show by how much.
const NEAR_MISSES: usize = 4;

/// The answer to a plan, and all that its report shows. It serialises to what `plan --json` prints.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Plan {
    /// The answer, in a sentence or two.
    pub answer: String,
    /// The cheapest fleet that passes or, without prices, the one with the fewest GPUs.
    pub best: Option<Candidate>,
    /// The fleets that were found to pass, each the smallest of its kind. The best comes first,
    /// and the first of each GPU type is the best of that type.
    pub candidates: Vec<Candidate>,
    /// Fleets that cost less and came close.
    pub near_misses: Vec<Candidate>,
    /// The layouts that need no simulation to fail.
    pub ruled_out: Vec<RuledOut>,
    /// Why nothing passes, if so.
    pub out_of_reach: Option<OutOfReach>,
    /// What more is known of the best fleet.
    #[serde(flatten)]
    pub evidence: Option<Evidence>,
    /// Its title, which names the model.
    pub title: String,
    /// The load, in words.
    pub load: String,
    /// The targets, in words.
    pub targets: Vec<String>,
    /// The load's requests a second, if they arrive at their own pace.
    pub request_rate: Option<f64>,
    /// What became of the fleets that could have been chosen.
    pub search: Tally,
    /// What a reader should know.
    pub notes: Vec<String>,
}

/// Finds the best fleet or, with [`Options::max_rate`], the highest rate.
pub fn plan(
    scenario: &Scenario,
    options: &Options,
    registry: &Registry,
    executor: &dyn Executor,
) -> Result<Plan, Error> {
    jobs::require_files(scenario)?;
    let model = dryserve_cost::Model::find(
        scenario.resolved().deployment.model.as_deref().unwrap_or_default(),
    )?;
    let (scenario, load, notes) = question(scenario, options)?;
    let targets = Targets::new(&load, &options.attainment)?;
    let (demand, rate) = (Demand::new(&load.workload, &targets), request_rate(&load.workload));
    let lab = Lab {
        scenario: &scenario,
        load: &load,
        demand: &demand,
        targets,
        rate,
        registry,
        executor,
    };
    let kinds = space::kinds(&lab, options).map_err(|error| with_flags(error, &options.vary))?;
    let mut plan = Plan {
        title: format!("Capacity plan for {}", model.name),
        load: describe(&scenario, &load),
        targets: lab.targets.words(),
        request_rate: rate,
        ruled_out: reach::ruled_out(&kinds),
        notes,
        ..Plan::default()
    };
    if options.max_rate {
        plan.find_rate(&lab, options, kinds)?;
    } else {
        plan.find_fleet(&lab, options, kinds)?;
    }
    plan.best = plan.candidates.first().cloned();
    plan.answer = plan.sentence();
    Ok(plan)
}

/// The scenario with what a plan needs filled in, its load, and notes on what was filled in.
fn question(
    scenario: &Scenario,
    options: &Options,
) -> Result<(Scenario, Load, Vec<String>), Error> {
    let (mut scenario, mut notes) = (scenario.clone(), Vec::new());
    let mut load = Load::new(&scenario)?;
    if options.max_rate {
        let searches = [("--pools", options.pools.is_some()), ("--exhaustive", options.exhaustive)];
        if let Some((flag, _)) = searches.iter().find(|(_, given)| *given) {
            return Err(Error::Input(format!(
                "--max-rate takes the fleet as it is given; leave out {flag}"
            )));
        }
        if load.workload.max_concurrency.is_some() || load.workload.requests.len() < 2 {
            let cure = "--max-rate needs requests that arrive at their own pace; send several, without --max-concurrency";
            return Err(Error::Input(cure.to_owned()));
        }
        if !load.workload.is_open_loop() {
            scenario.workload.request_rate = Some(1.0);
            load = Load::new(&scenario)?;
        }
    } else if Targets::new(&load, &options.attainment)?.words().is_empty() {
        scenario.slo = DEFAULT_TARGETS.iter().filter_map(|slo| slo.parse().ok()).collect();
        load.slos = scenario.slo.clone();
        notes.push(format!(
            "No --slo is given, so the targets are {}.",
            DEFAULT_TARGETS.join(" and ")
        ));
    }
    Ok((scenario, load, notes))
}

fn describe(scenario: &Scenario, load: &Load) -> String {
    let requests = &load.workload.requests;
    let mean = |tokens: fn(&Request) -> u32| {
        count(
            requests.iter().map(|request| u64::from(tokens(request))).sum::<u64>()
                / requests.len().max(1) as u64,
        )
    };
    let traces = scenario.workload.inputs().into_iter().filter_map(|path| path.file_name());
    let traces: Vec<_> = traces.map(|name| name.to_string_lossy()).collect();
    let source = if traces.is_empty() {
        "synthetic requests".to_owned()
    } else {
        format!("requests from {}", traces.join(" and "))
    };
    let (input, output) = (mean(|request| request.prompt_len), mean(|request| request.output_len));
    format!(
        "{} {source}, with a mean of {input} tokens in and {output} out",
        count(requests.len() as u64)
    )
}

fn request_rate(workload: &Workload) -> Option<f64> {
    let starts = workload.requests.iter().filter(|request| !request.follow_up);
    let span = starts.map(|request| request.arrival).max().filter(|_| workload.is_open_loop())?;
    Some(workload.requests.len() as f64 / span.as_secs())
}

impl Plan {
    fn find_fleet(
        &mut self,
        lab: &Lab<'_>,
        options: &Options,
        kinds: Vec<Kind>,
    ) -> Result<(), Error> {
        let mut search = Search::new(lab, kinds);
        search.find_best(options.exhaustive)?;
        if let Some(&best) = search.passing().first() {
            search.find_each(
                &rivals(&search.kinds, best.0),
                search.size(best).cost.saturating_mul(RUNNER_UP_RANGE),
            )?;
        }
        // The best fleet with one replica fewer is always seen to miss.
        while let Some(&(kind, replicas)) = search.passing().first()
            && search.kinds[kind].replicas.contains(&(replicas - 1))
            && !search.is_tried((kind, replicas - 1))
        {
            search.run(&[(kind, replicas - 1)])?;
        }
        self.search = search.tally();
        let passing = search.passing();
        self.candidates = passing.iter().filter_map(|&choice| search.candidate(choice)).collect();
        let Some(&best) = passing.first() else {
            self.out_of_reach = Some(OutOfReach::new(lab, &search, &mut self.near_misses)?);
            return Ok(());
        };
        let fleet = |&(kind, replicas): &Choice| (&search.kinds[kind], replicas);
        self.near_misses =
            lab.candidates(&near_misses(&search, best).iter().map(fleet).collect::<Vec<_>>())?;
        let passing: Vec<_> = passing.iter().map(fleet).collect();
        let duration_s = self.candidates[0].number("duration").unwrap_or(0.0);
        self.evidence =
            Some(Evidence::of_fleet(lab, options, &passing, duration_s, &mut self.notes)?);
        Ok(())
    }

    fn find_rate(
        &mut self,
        lab: &Lab<'_>,
        options: &Options,
        kinds: Vec<Kind>,
    ) -> Result<(), Error> {
        let search = Search::new(lab, kinds);
        let possible: Vec<_> = search.kinds.iter().filter(|kind| kind.is_possible()).collect();
        let fleets: Vec<_> =
            possible.iter().map(|kind| kind.with_replicas(*kind.replicas.start())).collect();
        let mut found = Vec::new();
        for (kind, highest) in
            possible.iter().zip(rate::highest(lab, &fleets, Slowdown::default(), false)?)
        {
            found.extend(highest.map(|highest| {
                (
                    Kind {
                        scenario: rate::scaled(&kind.scenario, highest.factor),
                        ..(*kind).clone()
                    },
                    highest,
                )
            }));
        }
        let value = |(kind, highest): &(Kind, MaxRate)| {
            highest.factor / kind.size(*kind.replicas.start()).cost as f64
        };
        found.sort_by(|a, b| value(b).total_cmp(&value(a)));
        let fleets: Vec<_> = found.iter().map(|(kind, _)| (kind, *kind.replicas.start())).collect();
        self.candidates = lab.candidates(&fleets)?;
        for (candidate, (_, highest)) in self.candidates.iter_mut().zip(&found) {
            candidate.max_request_rate = Some(highest.request_rate);
        }
        let (all, simulated) = (search.kinds.len() as u64, possible.len() as u64);
        let pruned_by_memory =
            search.kinds.iter().filter(|kind| kind.misfit.is_some()).count() as u64;
        let (pruned, pruned_by_bounds) = (all - simulated, all - simulated - pruned_by_memory);
        self.search = Tally {
            fleets: all,
            simulated,
            pruned,
            pruned_by_memory,
            pruned_by_bounds,
            ..Tally::default()
        };
        let fleets: Vec<_> =
            fleets.into_iter().zip(found.iter().map(|(_, highest)| *highest)).collect();
        match &fleets[..] {
            [_, ..] => {
                self.evidence = Some(Evidence::of_rate(lab, options, &fleets, &mut self.notes)?)
            }
            [] => self.out_of_reach = Some(OutOfReach::new(lab, &search, &mut self.near_misses)?),
        }
        Ok(())
    }
}

/// The plain kinds that differ from the kind `best` in the policy alone, or in all but that.
fn rivals(kinds: &[Kind], best: usize) -> Vec<usize> {
    let Scenario { policy, deployment, .. } = &kinds[best].scenario;
    let is_rival = |kind: &Kind| {
        kind.knobs == 0
            && (kind.scenario.policy == *policy || kind.scenario.deployment == *deployment)
    };
    (0..kinds.len()).filter(|&index| is_rival(&kinds[index])).collect()
}

/// The best fleet with a replica fewer, and the cheaper fleet of each other layout that held out longest.
fn near_misses(search: &Search<'_>, best: Choice) -> Vec<Choice> {
    let fewer = (best.0, best.1 - 1);
    let mut misses: Vec<Choice> = Vec::from_iter(search.is_tried(fewer).then_some(fewer));
    let deployment = |choice: &Choice| &search.kinds[choice.0].scenario.deployment;
    for choice in search.missing() {
        let is_new = misses.iter().all(|miss| deployment(miss) != deployment(&choice));
        if is_new && search.size(choice).cost < search.size(best).cost && misses.len() < NEAR_MISSES
        {
            misses.push(choice);
        }
    }
    misses
}
