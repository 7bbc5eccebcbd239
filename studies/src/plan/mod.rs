//! The cheapest fleet that meets the targets with margins to act on, and why.
//!
//! ```
//! use dryserve_studies::plan::{Options, plan};
//! use dryserve_studies::{Registry, Scenario, jobs::Local};
//!
//! let flags = "--num-prompts=300 --request-rate=60 --policy=vllm --slo=p99_ttft_ms=500";
//! let (scenario, registry) = (Scenario::from_args(flags.split(' '))?, Registry::default());
//! let plan = plan(&scenario, &Options::default(), &registry, &Local::new(&registry))?;
//! let best = plan.best.unwrap();
//! assert!(dryserve_studies::run(&Scenario::from_args(best.run_args)?, &registry)?.meets_targets());
//! # Ok::<(), dryserve_studies::Error>(())
//! ```

mod binding;
mod bounds;
mod candidate;
mod choices;
mod evidence;
mod kind;
mod lab;
mod launch;
mod layout;
mod margins;
mod options;
mod plots;
mod question;
mod rate;
mod reach;
mod report;
mod search;
mod shell;
mod space;
mod words;

pub use binding::Binding;
pub use candidate::Candidate;
pub use choices::Choices;
use dryserve_policies::Registry;
pub use evidence::{Curve, CurvePoint, Evidence, ModelError, Sample, WhatIf};
pub use launch::launch_command;
pub use options::Options;
pub use rate::MaxRate;
pub use reach::{Nearest, OutOfReach, RuledOut};
pub use search::Tally;
use serde::Serialize;

use self::bounds::Demand;
use self::evidence::{Winner, fresh_seeds};
use self::kind::Kind;
use self::lab::Lab;
use self::margins::Standard;
use self::question::Question;
use self::rate::{RateSearch, rounded};
use self::search::{Choice, Search};
use crate::jobs::{self, Executor};
use crate::sweep::vary::with_flags;
use crate::{Error, Scenario};

/// A highest rate at which a fresh seed misses is lowered by this factor, at most so many times.
const RATE_RETREAT: f64 = 1.02;
const MAX_RATE_RETREATS: usize = 50;
/// Runners-up are sized for as long as they cost at most this many times the best.
const RUNNER_UP_RANGE: u64 = 2;
/// How many cheaper fleets that miss are run to the end, to show by how much.
const NEAR_MISSES: usize = 4;

/// The answer to a plan, and all that its report shows. It serialises to what `plan --json` prints.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Plan {
    /// The answer, in a sentence or two.
    pub answer: String,
    /// The fleet to buy: the cheapest that passes with every margin or, without prices, the one
    /// with the fewest GPUs.
    pub best: Option<Candidate>,
    /// The cheapest fleet that meets the targets in one run at the predicted speed. With
    /// [`Options::max_rate`] it is the best fleet, at the highest rate that does so.
    pub bare_minimum: Option<Candidate>,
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
    /// The windows in which the targets hold, in words.
    pub windows: String,
    /// What makes the figures of the best fleet, or else of the closest, easy to misread.
    pub warnings: Vec<String>,
    /// What else a reader should know.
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
        scenario
            .resolved()
            .deployment
            .model
            .as_deref()
            .unwrap_or_default(),
    )?;
    let question = Question::new(scenario, options)?;
    let demand = Demand::new(&question.load.workload, &question.load.targets);
    let lab = Lab {
        question: &question,
        demand: &demand,
        check: options.check,
        registry,
        executor,
    };
    let kinds = space::kinds(&lab, options).map_err(|error| with_flags(error, &options.vary))?;
    let mut plan = Plan {
        title: format!("Capacity plan for {}", model.name),
        targets: question.load.targets.words(),
        windows: question.windows(),
        request_rate: question.rate,
        ruled_out: reach::ruled_out(&kinds),
        notes: question.notes.clone(),
        ..Plan::default()
    };
    if options.max_rate {
        plan.find_rate(&lab, options, kinds)?;
    } else {
        plan.find_fleet(&lab, options, kinds)?;
    }
    plan.best = plan.candidates.first().cloned();
    let sample = question.load.workload.requests.len() as u64;
    plan.load = question.describe(plan.best.as_ref().map_or(sample, |best| best.requests));
    if let Some(fleet) = plan.best.as_ref().or(plan.near_misses.first()) {
        plan.warnings = fleet.warnings.clone();
    }
    if options.check {
        plan.notes
            .push("Every batch was checked, and none breaks an invariant.".to_owned());
    }
    plan.answer = plan.sentence();
    Ok(plan)
}

impl Plan {
    fn find_fleet(
        &mut self,
        lab: &Lab<'_>,
        options: &Options,
        kinds: Vec<Kind>,
    ) -> Result<(), Error> {
        let mut search = Search::new(lab, kinds);
        let seeds = find_winner(lab, options, &mut search)?;
        self.search = search.tally();
        let passing = search.passing();
        self.candidates = passing
            .iter()
            .filter_map(|&choice| search.candidate(choice))
            .collect();
        self.bare_minimum = bare_minimum(lab, options, &search)?;
        let Some(&best) = passing.first() else {
            self.out_of_reach = Some(OutOfReach::new(lab, &search, &mut self.near_misses)?);
            return Ok(());
        };
        let fleet = |&(kind, replicas): &Choice| (&search.kinds[kind], replicas);
        let misses = near_misses(&search, best);
        self.near_misses = lab.candidates(&misses.iter().map(fleet).collect::<Vec<_>>())?;
        for (miss, &choice) in self.near_misses.iter_mut().zip(&misses) {
            let shortfall = search.shortfall(choice).filter(|_| miss.meets_targets);
            miss.shortfall = shortfall.map(|shortfall| shortfall.reason.clone());
        }
        let passing: Vec<_> = passing.iter().map(fleet).collect();
        let duration_s = self.candidates[0].number("duration").unwrap_or(0.0);
        self.evidence = Some(Evidence::of_fleet(
            lab,
            options,
            &passing,
            seeds,
            duration_s,
            &mut self.notes,
        )?);
        Ok(())
    }

    fn find_rate(
        &mut self,
        lab: &Lab<'_>,
        options: &Options,
        kinds: Vec<Kind>,
    ) -> Result<(), Error> {
        let search = Search::new(lab, kinds);
        self.search = Tally::of_rates(&search.kinds);
        let mut found = Vec::new();
        for kind in search.kinds.iter().filter(|kind| kind.is_possible()) {
            found.extend(FleetRate::find(lab, kind)?);
        }
        found.sort_by(|a, b| b.for_the_money().total_cmp(&a.for_the_money()));
        let Some(best) = found.first() else {
            self.out_of_reach = Some(OutOfReach::new(lab, &search, &mut self.near_misses)?);
            return Ok(());
        };
        let fleets: Vec<_> = found
            .iter()
            .map(|fleet| (&fleet.at_highest, fleet.replicas))
            .collect();
        self.candidates = lab.candidates(&fleets)?;
        for (candidate, fleet) in self.candidates.iter_mut().zip(&found) {
            candidate.max_request_rate = Some(fleet.highest.request_rate);
        }

        let bare_rates = RateSearch {
            lab,
            kind: best.kind,
            replicas: best.replicas,
            standard: Standard::Bare,
            is_known_to_pass: false,
        };
        let bare = bare_rates
            .highest()?
            .filter(|bare| bare.factor > best.highest.factor);
        let bare = bare.unwrap_or(best.highest);
        let at_bare = best.kind.at_rate(lab.question, bare.factor);
        let mut candidate = lab.candidates(&[(&at_bare, best.replicas)])?.remove(0);
        candidate.max_request_rate = Some(bare.request_rate);
        candidate.shortfall =
            reach::shortfall(lab, &at_bare, best.replicas)?.map(|shortfall| shortfall.reason);
        self.bare_minimum = Some(candidate);

        let winner = Winner {
            fleet: fleets[0],
            max_rate: Some(best.highest),
            bare_max_rate: Some(bare),
            seeds: best.seeds.clone(),
        };
        self.evidence = Some(Evidence::of_rate(
            lab,
            options,
            winner,
            &fleets,
            &mut self.notes,
        )?);
        Ok(())
    }
}

/// Searches until the best fleet also holds on fresh seeds, and returns how it does on them.
fn find_winner(
    lab: &Lab<'_>,
    options: &Options,
    search: &mut Search<'_>,
) -> Result<Vec<Sample>, Error> {
    loop {
        search.find_best(options.exhaustive)?;
        if let Some(&best) = search.passing().first() {
            let most_cost = search.size(best).cost.saturating_mul(RUNNER_UP_RANGE);
            search.find_each(&rivals(&search.kinds, best.0), most_cost)?;
            search.shrink_best()?;
        }
        let Some(&best) = search.passing().first() else {
            return Ok(Vec::new());
        };
        match fresh_seeds(lab, (&search.kinds[best.0], best.1))? {
            Ok(seeds) => return Ok(seeds),
            Err(shortfall) => search.disqualify(best, shortfall),
        }
    }
}

/// The cheapest fleet that passes with no margin, which is the best of `search` if none is cheaper.
fn bare_minimum(
    lab: &Lab<'_>,
    options: &Options,
    search: &Search<'_>,
) -> Result<Option<Candidate>, Error> {
    let best = search.passing().first().copied();
    let mut bare = Search::bare(
        lab,
        search.kinds.clone(),
        best.map(|best| search.size(best).cost),
    );
    bare.find_best(options.exhaustive)?;
    let Some(&cheapest) = bare.passing().first() else {
        return Ok(best.and_then(|best| search.candidate(best)));
    };
    let measured = reach::shortfall(lab, &bare.kinds[cheapest.0], cheapest.1)?;
    let shortfall = measured.as_ref().or(search.shortfall(cheapest));
    let shortfall = shortfall.map(|shortfall| shortfall.reason.clone());
    Ok(bare
        .candidate(cheapest)
        .map(|fleet| Candidate { shortfall, ..fleet }))
}

/// A fleet, and the highest rate that it sustains with every margin.
struct FleetRate<'a> {
    /// Its kind at the workload's own rate, and at the highest.
    kind: &'a Kind,
    at_highest: Kind,
    replicas: u32,
    highest: MaxRate,
    seeds: Vec<Sample>,
}

impl<'a> FleetRate<'a> {
    fn find(lab: &Lab<'_>, kind: &'a Kind) -> Result<Option<Self>, Error> {
        let replicas = *kind.replicas.start();
        let standard = Standard::WithMargins;
        let rates = RateSearch {
            lab,
            kind,
            replicas,
            standard,
            is_known_to_pass: false,
        };
        let Some(mut highest) = rates.highest()? else {
            return Ok(None);
        };
        let own_rate = highest.request_rate / highest.factor;
        for retreats in 0..MAX_RATE_RETREATS {
            let at_highest = kind.at_rate(lab.question, highest.factor);
            if (retreats == 0 || rates.passes(highest.factor)?)
                && let Ok(seeds) = fresh_seeds(lab, (&at_highest, replicas))?
            {
                return Ok(Some(Self {
                    kind,
                    at_highest,
                    replicas,
                    highest,
                    seeds,
                }));
            }
            highest.factor = rounded(highest.factor / RATE_RETREAT, 4);
            highest.request_rate = own_rate * highest.factor;
            highest.saturated = false;
        }
        Ok(None)
    }

    fn for_the_money(&self) -> f64 {
        self.highest.factor / self.kind.size(self.replicas).cost as f64
    }
}

/// The plain kinds that differ from the kind `best` in the policy alone, or in all but that.
fn rivals(kinds: &[Kind], best: usize) -> Vec<usize> {
    let Scenario {
        policy, deployment, ..
    } = &kinds[best].scenario;
    let is_rival = |kind: &Kind| {
        kind.knobs == 0
            && (kind.scenario.policy == *policy || kind.scenario.deployment == *deployment)
    };
    (0..kinds.len())
        .filter(|&index| is_rival(&kinds[index]))
        .collect()
}

/// The best fleet with a replica fewer, and the cheaper fleet of each other layout that held out longest.
fn near_misses(search: &Search<'_>, best: Choice) -> Vec<Choice> {
    let fewer = (best.0, best.1 - 1);
    let mut misses: Vec<Choice> = Vec::from_iter(search.is_tried(fewer).then_some(fewer));
    let deployment = |choice: &Choice| &search.kinds[choice.0].scenario.deployment;
    for choice in search.missing() {
        let is_new = misses
            .iter()
            .all(|miss| deployment(miss) != deployment(&choice));
        if is_new && search.size(choice).cost < search.size(best).cost && misses.len() < NEAR_MISSES
        {
            misses.push(choice);
        }
    }
    misses
}
