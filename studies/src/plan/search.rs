//! Finding the cheapest fleet that passes.
//!
//! Each GPU type has an *incumbent*, its best fleet so far. Of every other layout, only the largest
//! fleet that would beat the incumbent is tried, since smaller ones will most likely miss if that
//! does. They need not, so they are *rechecked* afterwards, the largest first, for as long as a
//! fixed amount of work lasts. A small space is thus searched in full.
//!
//! The margins are part of what it means to pass, so the search finds the cheapest fleet that has
//! them. That may have another layout than the cheapest without.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::candidate::Candidate;
use super::counts::SearchCounts;
use super::layout::{FleetLayout, FleetSize, SizedFleet};
use super::margins::{FleetTrial, Passed, Shortfall, Standard, backlog_throughput, passes};
use super::planner::Planner;
use crate::Error;
use crate::jobs::{Figures, Outcome};
use crate::verdict::tightest;

/// A batch starts small, so that incumbents come early, and grows while they stand.
const MIN_BATCH: usize = 2;
const MAX_BATCH: usize = 256;
const MAX_RECHECK_BATCH: usize = 16;
/// The work, in simulated requests, that goes into fleets which will most likely miss.
const RECHECK_BUDGET_REQUESTS: u64 = 600_000;
/// The same for the bare minimum, which is only shown.
const BARE_RECHECK_BUDGET_REQUESTS: u64 = 150_000;
/// What starting a run, and each of its replicas, counts for in the same unit.
const RUN_START_REQUESTS: u64 = 200;
const REPLICA_START_REQUESTS: u64 = 20;
/// The most layouts of one GPU type that climb or bisect at once.
const MAX_LEADERS: usize = 2;
/// While nothing passes, a disaggregated fleet of more replicas than this waits for the recheck.
const MAX_BLIND_REPLICAS: u32 = 32;

/// One fleet of a search.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FleetChoice {
    /// Its place in [`FleetSearch::layouts`].
    pub layout: usize,
    pub replicas: u32,
}

/// The cost that a fleet must beat, by the name of its GPU type.
type Incumbents = BTreeMap<String, u64>;

/// Which fleets a batch is tried for.
#[derive(Clone, Copy, PartialEq)]
enum Goal {
    /// The best of each GPU type. A fleet that can no longer be that is dropped half way.
    BestOfEachGpu,
    SmallestOfEachLayout,
}

/// Where a layout's first fleet is sought.
#[derive(Clone, Copy)]
enum Start {
    /// At its first guess, climbing by growing steps.
    FromGuess,
    /// At the most replicas that are worth trying.
    FromCeiling,
}

/// What came of trying a fleet.
struct TriedFleet {
    passed: Passed,
    /// How many requests of its first run ended. It is `None` if that run could not start.
    ended_requests: Option<u64>,
    stopped_early: bool,
}

pub(super) struct FleetSearch<'a> {
    planner: &'a Planner<'a>,
    pub layouts: Vec<FleetLayout>,
    standard: Standard,
    /// A cost that a bare search must beat from the start.
    cost_limit: Option<u64>,
    tried: BTreeMap<FleetChoice, TriedFleet>,
}

impl FleetChoice {
    pub fn with_one_fewer(self) -> Self {
        Self {
            replicas: self.replicas - 1,
            ..self
        }
    }
}

impl<'a> FleetSearch<'a> {
    /// A search for fleets that pass with every margin.
    pub fn new(planner: &'a Planner<'a>, layouts: Vec<FleetLayout>) -> Self {
        Self {
            planner,
            layouts,
            standard: Standard::WithMargins,
            cost_limit: None,
            tried: BTreeMap::new(),
        }
    }

    /// A search for the cheapest fleet that passes with no margin and costs less than any `cost`.
    pub fn bare(planner: &'a Planner<'a>, layouts: Vec<FleetLayout>, cost: Option<u64>) -> Self {
        Self {
            standard: Standard::Bare,
            cost_limit: cost.map(|cost| cost - 1),
            ..Self::new(planner, layouts)
        }
    }

    /// Finds the best fleet of each GPU type.
    pub fn find_best(&mut self, exhaustive: bool) -> Result<(), Error> {
        let mut width = MIN_BATCH;
        let mut recheck_budget = match self.standard {
            _ if exhaustive => u64::MAX,
            Standard::WithMargins => RECHECK_BUDGET_REQUESTS,
            Standard::Bare => BARE_RECHECK_BUDGET_REQUESTS,
        };
        loop {
            let incumbents = self.incumbents();
            let mut batch = self.challengers(&incumbents, width);
            let is_recheck = batch.is_empty() && recheck_budget > 0;
            if is_recheck {
                batch = self.rechecks(&incumbents, width.min(MAX_RECHECK_BATCH));
            }
            if batch.is_empty() {
                return self.shrink_best();
            }
            let work = self.run(&batch, Goal::BestOfEachGpu)?;
            if is_recheck {
                recheck_budget = recheck_budget.saturating_sub(work);
            }
            let incumbents_stand = self.incumbents() == incumbents;
            width = if incumbents_stand {
                2 * width.min(batch.len())
            } else {
                width / 2
            };
            width = width.clamp(MIN_BATCH, MAX_BATCH);
        }
    }

    /// Goes on until the best fleet with one replica fewer has been seen to miss.
    pub fn shrink_best(&mut self) -> Result<(), Error> {
        while let Some(best) = self.best() {
            let fewer = best.with_one_fewer();
            if !self.layouts[best.layout].replicas.contains(&fewer.replicas) || self.is_tried(fewer)
            {
                break;
            }
            self.run(&[fewer], Goal::SmallestOfEachLayout)?;
        }
        Ok(())
    }

    /// Finds the fewest replicas of each of these layouts, if they cost no more than `cost`.
    pub fn find_each(&mut self, layouts: &[usize], cost: u64) -> Result<(), Error> {
        loop {
            let mut batch = Vec::new();
            for &layout in layouts {
                let ceiling = self.layouts[layout].most_within(cost);
                batch.extend(self.next(layout, ceiling, Start::FromGuess));
            }
            if batch.is_empty() {
                return Ok(());
            }
            self.run(&batch, Goal::SmallestOfEachLayout)?;
        }
    }

    /// Takes back the pass of a fleet that a later run has shown to miss.
    pub fn disqualify(&mut self, choice: FleetChoice, shortfall: Shortfall) {
        if let Some(tried) = self.tried.get_mut(&choice) {
            tried.passed = Err(shortfall);
        }
    }

    pub fn fleet(&self, choice: FleetChoice) -> SizedFleet<'_> {
        self.layouts[choice.layout].sized(choice.replicas)
    }

    pub fn cost(&self, choice: FleetChoice) -> u64 {
        self.fleet(choice).size().cost
    }

    pub fn is_tried(&self, choice: FleetChoice) -> bool {
        self.tried.contains_key(&choice)
    }

    /// A fleet with its figures, if it passes.
    pub fn candidate(&self, choice: FleetChoice) -> Option<Candidate> {
        let run = self.figures(choice)?;
        Some(Candidate::new(
            self.planner.question,
            self.fleet(choice),
            run,
        ))
    }

    /// Why a fleet that was tried does not pass.
    pub fn shortfall(&self, choice: FleetChoice) -> Option<&Shortfall> {
        self.tried.get(&choice)?.passed.as_ref().err()
    }

    /// The smallest fleet of `layout` that is known to pass.
    pub fn smallest(&self, layout: usize) -> Option<FleetChoice> {
        let mut tried = self.tried_of(layout);
        tried
            .find(|(_, tried)| tried.passed.is_ok())
            .map(|(&choice, _)| choice)
    }

    /// The smallest fleet of each layout that passes, the best first.
    pub fn passing(&self) -> Vec<FleetChoice> {
        let mut passing: Vec<_> = (0..self.layouts.len())
            .filter_map(|layout| self.smallest(layout))
            .collect();
        passing.sort_by_key(|&choice| self.rank(choice, self.figures(choice)));
        passing
    }

    pub fn best(&self) -> Option<FleetChoice> {
        self.passing().first().copied()
    }

    /// The fleets that missed, those that held out longest first.
    pub fn missing(&self) -> Vec<FleetChoice> {
        let mut missed: Vec<_> = self.tried.iter().collect();
        missed.retain(|(_, tried)| tried.passed.is_err() && tried.ended_requests.is_some());
        missed.sort_by_key(|(_, tried)| {
            Reverse(if tried.stopped_early {
                tried.ended_requests
            } else {
                Some(u64::MAX)
            })
        });
        missed.into_iter().map(|(&choice, _)| choice).collect()
    }

    pub fn counts(&self) -> SearchCounts {
        let incumbents = self.incumbents();
        let mut counts = SearchCounts::default();
        for (index, layout) in self.layouts.iter().enumerate() {
            let ceiling = self.ceiling(index, &incumbents);
            for replicas in layout.replicas.clone() {
                counts.fleets += 1;
                if let Some(tried) = self.tried.get(&FleetChoice {
                    layout: index,
                    replicas,
                }) {
                    counts.simulated += 1;
                    counts.stopped_early += u64::from(tried.stopped_early);
                } else if layout.memory_error.is_some() {
                    counts.pruned_by_memory += 1;
                } else if !layout.is_possible() || replicas < layout.min_replicas {
                    counts.pruned_by_bounds += 1;
                } else if replicas > ceiling {
                    counts.pruned_by_cost += 1;
                } else {
                    counts.presumed_to_miss += 1;
                }
            }
        }
        counts.pruned = counts.fleets - counts.simulated;
        counts
    }

    /// Tries these fleets, and returns the work that their screens took, in requests.
    fn run(&mut self, batch: &[FleetChoice], goal: Goal) -> Result<u64, Error> {
        let mut batch = batch.to_vec();
        let mut work = self.drop_those_that_never_recover(&mut batch)?;
        let screens = batch
            .iter()
            .map(|&choice| self.trial(choice).screen())
            .collect();
        let outcomes = self.planner.run(screens)?;
        let mut screened: Vec<_> = batch.iter().copied().zip(outcomes).collect();
        // The best are confirmed first, since each that holds may make the rest needless.
        screened.sort_by_key(|(choice, outcome)| self.rank(*choice, outcome.finished()));

        for (choice, outcome) in screened {
            let ended_requests = match &outcome {
                Outcome::Finished(run) => Some(run.summary.requests()),
                Outcome::GaveUp(ended) => Some(*ended),
                Outcome::Refused(_) => None,
            };
            work += RUN_START_REQUESTS + REPLICA_START_REQUESTS * u64::from(choice.replicas);
            work += ended_requests.unwrap_or(0);
            let is_needless = goal == Goal::BestOfEachGpu
                && passes(&outcome)
                && choice.replicas > self.ceiling(choice.layout, &self.incumbents());
            if is_needless {
                continue;
            }
            let stopped_early = matches!(outcome, Outcome::GaveUp(_));
            let passed = self.trial(choice).confirm(outcome)?;
            self.tried.insert(
                choice,
                TriedFleet {
                    passed,
                    ended_requests,
                    stopped_early,
                },
            );
        }
        Ok(work)
    }

    /// For sessions it is mostly the backlog that rules a fleet out, so that is tried first. Returns
    /// the work that it took.
    fn drop_those_that_never_recover(
        &mut self,
        batch: &mut Vec<FleetChoice>,
    ) -> Result<u64, Error> {
        let requests = &self.planner.question.load.workload.requests;
        if self.standard == Standard::Bare || requests.iter().all(|request| !request.follow_up) {
            return Ok(0);
        }
        let mut choices = Vec::new();
        let mut jobs = Vec::new();
        for &choice in batch.iter() {
            if let Some(job) = self.trial(choice).backlog_job() {
                choices.push(choice);
                jobs.push(job);
            }
        }
        let mut work = 0;
        for (choice, outcome) in choices.into_iter().zip(self.planner.run(jobs)?) {
            work += outcome.finished().map_or(0, |run| run.summary.requests());
            if let Some(shortfall) = self
                .trial(choice)
                .backlog_shortfall(backlog_throughput(&outcome))
            {
                let tried = TriedFleet {
                    passed: Err(shortfall),
                    ended_requests: Some(0),
                    stopped_early: false,
                };
                self.tried.insert(choice, tried);
                batch.retain(|&other| other != choice);
            }
        }
        Ok(work)
    }

    fn trial(&self, choice: FleetChoice) -> FleetTrial<'_> {
        FleetTrial::new(self.planner, self.fleet(choice), self.standard)
    }

    /// The order of fleets: the cheapest first, then the plainest, then the one with most to spare.
    fn rank(&self, choice: FleetChoice, run: Option<&Figures>) -> (FleetSize, u8, Option<u64>) {
        let fleet = self.fleet(choice);
        let tightest = run.and_then(|run| tightest(&run.judgement.checks));
        // Floats that are not negative are in the order of their bits.
        let share_of_limit = tightest.map(|check| check.share_of_limit.to_bits());
        (fleet.size(), fleet.layout.departures, share_of_limit)
    }

    /// The run of a fleet that passes.
    fn figures(&self, choice: FleetChoice) -> Option<&Figures> {
        self.tried.get(&choice)?.passed.as_deref().ok()
    }

    /// The fleets of `layout` that were tried, the smallest first.
    fn tried_of(&self, layout: usize) -> impl Iterator<Item = (&FleetChoice, &TriedFleet)> {
        let first = FleetChoice {
            layout,
            replicas: 0,
        };
        let last = FleetChoice {
            layout,
            replicas: u32::MAX,
        };
        self.tried.range(first..=last)
    }

    /// The cost of each GPU type's best fleet so far or, in a bare search, that of the best of all.
    fn incumbents(&self) -> Incumbents {
        let passing = self.passing();
        let best_cost = passing
            .first()
            .map(|&best| self.cost(best))
            .or(self.cost_limit);
        if let (Standard::Bare, Some(cost)) = (self.standard, best_cost) {
            return self
                .layouts
                .iter()
                .map(|layout| (layout.gpu.clone(), cost))
                .collect();
        }
        let mut incumbents = Incumbents::new();
        for choice in passing {
            let gpu = self.layouts[choice.layout].gpu.clone();
            incumbents.entry(gpu).or_insert(self.cost(choice));
        }
        incumbents
    }

    /// The most replicas of a layout that are worth trying. One with no departures may win a tie.
    fn ceiling(&self, layout: usize, incumbents: &Incumbents) -> u32 {
        let layout = &self.layouts[layout];
        let cost = match incumbents.get(&layout.gpu) {
            None => u64::MAX,
            Some(&cost) if layout.departures == 0 => cost,
            Some(&cost) => cost.saturating_sub(1),
        };
        layout.most_within(cost)
    }

    /// The next fleets that might beat an incumbent.
    ///
    /// A run that passes takes longest. So while an incumbent is being found or made smaller, the
    /// other layouts of its GPU type wait, and then face a bar that most of them soon miss.
    fn challengers(&self, incumbents: &Incumbents, width: usize) -> Vec<FleetChoice> {
        let mut leaders: BTreeMap<&str, Vec<FleetChoice>> = BTreeMap::new();
        let mut others = Vec::new();
        for (index, layout) in self.layouts.iter().enumerate() {
            let has_incumbent = incumbents.contains_key(&layout.gpu);
            let climbs = !has_incumbent && layout.departures == 0;
            let start = if climbs {
                Start::FromGuess
            } else {
                Start::FromCeiling
            };
            let Some(choice) = self.next(index, self.ceiling(index, incumbents), start) else {
                continue;
            };
            let is_vast =
                layout.prefill_replicas() > 0 && *layout.replicas.end() > MAX_BLIND_REPLICAS;
            if climbs || self.smallest(index).is_some() {
                leaders.entry(&layout.gpu).or_default().push(choice);
            } else if has_incumbent || !is_vast {
                others.push(choice);
            }
        }
        others.retain(|choice| !leaders.contains_key(self.layouts[choice.layout].gpu.as_str()));
        others.truncate(width);

        let mut batch = Vec::new();
        for of_gpu in leaders.into_values() {
            batch.extend(of_gpu.into_iter().take(MAX_LEADERS));
        }
        batch.extend(others);
        batch
    }

    /// The next fleet of a layout to try, up to `ceiling` replicas. Once one passes, it bisects.
    fn next(&self, index: usize, ceiling: u32, start: Start) -> Option<FleetChoice> {
        let layout = &self.layouts[index];
        let passing = self.smallest(index).map(|choice| choice.replicas);
        let misses = self
            .tried_of(index)
            .take_while(|(_, tried)| tried.passed.is_err());
        let missing = misses.last().map(|(choice, _)| choice.replicas);
        let low = missing
            .map_or(0, |missing| missing + 1)
            .max(layout.fewest_possible());
        let high = passing.map_or(ceiling, |passing| ceiling.min(passing - 1));
        if !layout.is_possible() || low > high {
            return None;
        }
        let replicas = match (passing, start, missing) {
            (Some(_), _, _) => (low + high).div_ceil(2),
            (None, Start::FromCeiling, _) => high,
            (None, Start::FromGuess, None) => layout.first_guess,
            // Each step is as long as all the steps before it, and one more.
            (None, Start::FromGuess, Some(missing)) => {
                missing + missing.saturating_sub(layout.first_guess) + 1
            }
        };
        Some(FleetChoice {
            layout: index,
            replicas: replicas.clamp(low, high),
        })
    }

    /// The untried fleets that would beat an incumbent, those closest to it in cost first.
    fn rechecks(&self, incumbents: &Incumbents, width: usize) -> Vec<FleetChoice> {
        let mut by_distance = Vec::new();
        for (index, layout) in self.layouts.iter().enumerate() {
            if !layout.is_possible() {
                continue;
            }
            let ceiling = self.ceiling(index, incumbents);
            let mut cheaper = (layout.fewest_possible()..=ceiling).map(|replicas| FleetChoice {
                layout: index,
                replicas,
            });
            if let Some(largest) = cheaper.rfind(|&choice| !self.is_tried(choice)) {
                by_distance.push((ceiling - largest.replicas, largest));
            }
        }
        by_distance.sort_unstable();
        by_distance
            .into_iter()
            .take(width)
            .map(|(_, choice)| choice)
            .collect()
    }
}
