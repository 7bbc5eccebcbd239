//! Finding the cheapest fleet that passes.
//!
//! Each GPU type has an *incumbent*, its best fleet so far. Of every other kind, only the largest
//! fleet that would beat the incumbent is tried, since smaller ones will most likely miss if that
//! does. They need not, so they are tried afterwards, the largest first, for as long as a fixed
//! amount of work lasts. A small space is thus searched in full.
//!
//! The margins are part of what it means to pass, so the search finds the cheapest fleet that has
//! them, which may be of another kind than the cheapest without.

use std::collections::BTreeMap;

use serde::Serialize;

use super::kind::{Kind, Size};
use super::margins::{Passed, Shortfall, Standard, Trial, passes};
use super::{Candidate, Lab};
use crate::Error;
use crate::jobs::{Figures, Outcome};
use crate::verdict::tightest;

/// The sizes of a batch. It starts small, so that incumbents come early, and grows while they stand.
const BATCH: std::ops::RangeInclusive<usize> = 2..=256;
/// The work, in simulated requests, that goes into fleets which will most likely miss.
const DOUBT: u64 = 600_000;
/// The same for the bare minimum, which is only shown.
const BARE_DOUBT: u64 = 150_000;
/// What starting a run and each of its replicas counts for, in the same unit.
const RUN_WORK: u64 = 200;
const REPLICA_WORK: u64 = 20;
/// The most kinds of one GPU type that climb or bisect at once.
const LEADERS: usize = 2;
/// Where no fleet of one pool passes, two pools of more replicas than this are left to the doubts.
const VAST: u32 = 32;

/// A kind's index, and a number of replicas.
pub(super) type Choice = (usize, u32);

/// What became of the fleets that a plan could choose from. The parts add up to `fleets`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Tally {
    /// All of them.
    pub fleets: u64,
    /// Those that were simulated.
    pub simulated: u64,
    /// Those that were not.
    pub pruned: u64,
    /// Simulated ones that were stopped once they could not pass.
    pub stopped_early: u64,
    /// Pruned ones in which the model does not fit.
    pub pruned_by_memory: u64,
    /// Pruned ones that a physical bound rules out.
    pub pruned_by_bounds: u64,
    /// Pruned ones that cost no less than one of their GPU type which passes.
    pub pruned_by_cost: u64,
    /// Pruned ones that are taken to miss, because a larger one of their kind did.
    pub presumed_to_miss: u64,
}

impl Tally {
    /// For a search of the rate, in which each kind is one fleet.
    pub(super) fn of_rates(kinds: &[Kind]) -> Self {
        let fleets = kinds.len() as u64;
        let simulated = kinds.iter().filter(|kind| kind.is_possible()).count() as u64;
        let pruned_by_memory = kinds.iter().filter(|kind| kind.misfit.is_some()).count() as u64;
        Self {
            fleets,
            simulated,
            pruned: fleets - simulated,
            pruned_by_memory,
            pruned_by_bounds: fleets - simulated - pruned_by_memory,
            ..Self::default()
        }
    }
}

/// Which fleets a batch is tried for.
#[derive(Clone, Copy, PartialEq)]
enum Goal {
    /// The best of each GPU type. A fleet that can no longer be that is dropped half way.
    Best,
    /// The smallest of each kind.
    Each,
}

/// What came of trying a fleet.
struct Tried {
    passed: Passed,
    /// How many requests of its first run ended. It is `None` if that run could not start.
    lasted: Option<u64>,
    stopped_early: bool,
}

pub(super) struct Search<'a> {
    lab: &'a Lab<'a>,
    pub kinds: Vec<Kind>,
    standard: Standard,
    /// A cost that a bare search must beat from the start.
    cost_limit: Option<u64>,
    tried: BTreeMap<Choice, Tried>,
}

impl<'a> Search<'a> {
    /// A search for fleets that pass with every margin.
    pub fn new(lab: &'a Lab<'a>, kinds: Vec<Kind>) -> Self {
        let standard = Standard::WithMargins;
        Self {
            lab,
            kinds,
            standard,
            cost_limit: None,
            tried: BTreeMap::new(),
        }
    }

    /// A search for the cheapest fleet that passes with no margin and costs less than any `cost`.
    pub fn bare(lab: &'a Lab<'a>, kinds: Vec<Kind>, cost: Option<u64>) -> Self {
        Self {
            standard: Standard::Bare,
            cost_limit: cost.map(|cost| cost - 1),
            ..Self::new(lab, kinds)
        }
    }

    /// Finds the best fleet of each GPU type.
    pub fn find_best(&mut self, exhaustive: bool) -> Result<(), Error> {
        let mut width = *BATCH.start();
        let mut doubt = match self.standard {
            _ if exhaustive => u64::MAX,
            Standard::WithMargins => DOUBT,
            Standard::Bare => BARE_DOUBT,
        };
        loop {
            let incumbents = self.incumbents();
            let mut batch = self.challengers(&incumbents, width);
            if batch.is_empty() && doubt > 0 {
                batch = self.doubtful(&incumbents, width.min(16));
                doubt = doubt.saturating_sub(self.run(&batch, Goal::Best)?);
            } else {
                self.run(&batch, Goal::Best)?;
            }
            if batch.is_empty() {
                return self.shrink_best();
            }
            let stands = self.incumbents() == incumbents;
            width = if stands {
                2 * width.min(batch.len())
            } else {
                width / 2
            };
            width = width.clamp(*BATCH.start(), *BATCH.end());
        }
    }

    /// Goes on until the best fleet with one replica fewer has been seen to miss.
    pub fn shrink_best(&mut self) -> Result<(), Error> {
        while let Some(&(kind, replicas)) = self.passing().first()
            && self.kinds[kind].replicas.contains(&(replicas - 1))
            && !self.is_tried((kind, replicas - 1))
        {
            self.run(&[(kind, replicas - 1)], Goal::Each)?;
        }
        Ok(())
    }

    /// Takes back the pass of a fleet that a later run has shown to miss.
    pub fn disqualify(&mut self, choice: Choice, shortfall: Shortfall) {
        if let Some(tried) = self.tried.get_mut(&choice) {
            tried.passed = Err(shortfall);
        }
    }

    /// Finds the fewest replicas of each of these kinds, if they cost no more than `cost`.
    pub fn find_each(&mut self, kinds: &[usize], cost: u64) -> Result<(), Error> {
        loop {
            let next = |&kind: &usize| {
                Some((
                    kind,
                    self.next(kind, self.kinds[kind].most_within(cost), false)?,
                ))
            };
            let batch: Vec<_> = kinds.iter().filter_map(next).collect();
            if batch.is_empty() {
                return Ok(());
            }
            self.run(&batch, Goal::Each)?;
        }
    }

    /// Tries these fleets, and returns the work that their screens took.
    fn run(&mut self, batch: &[Choice], goal: Goal) -> Result<u64, Error> {
        let screens = self.lab.run(
            batch
                .iter()
                .map(|&choice| self.trial(choice).screen())
                .collect(),
        )?;
        let mut screened: Vec<(Choice, Outcome)> = batch.iter().copied().zip(screens).collect();
        // The best are confirmed first, since each that holds may make the rest needless.
        screened.sort_by_key(|(choice, outcome)| self.rank(*choice, outcome.finished()));

        let mut work = 0;
        for (choice, outcome) in screened {
            let lasted = match &outcome {
                Outcome::Finished(run) => Some(run.summary.requests()),
                Outcome::GaveUp(ended) => Some(*ended),
                Outcome::Refused(_) => None,
            };
            work += RUN_WORK + REPLICA_WORK * u64::from(choice.1) + lasted.unwrap_or(0);
            if goal == Goal::Best
                && passes(&outcome)
                && choice.1 > self.ceiling(choice.0, &self.incumbents())
            {
                continue;
            }
            let stopped_early = matches!(outcome, Outcome::GaveUp(_));
            let passed = self.trial(choice).confirm(outcome)?;
            self.tried.insert(
                choice,
                Tried {
                    passed,
                    lasted,
                    stopped_early,
                },
            );
        }
        Ok(work)
    }

    fn trial(&self, (kind, replicas): Choice) -> Trial<'_> {
        Trial::new(self.lab, &self.kinds[kind], replicas, self.standard)
    }

    /// The order of fleets: the cheapest first, then the plainest, then the one with most to spare.
    fn rank(&self, choice: Choice, run: Option<&Figures>) -> (Size, u8, Option<u64>) {
        let tightest = run.and_then(|run| tightest(&run.judgement.checks));
        let strain = tightest.map(|check| check.strain.to_bits());
        (self.size(choice), self.kinds[choice.0].knobs, strain)
    }

    /// The run of a fleet that passes.
    fn figures(&self, choice: Choice) -> Option<&Figures> {
        self.tried.get(&choice)?.passed.as_deref().ok()
    }

    /// Why a fleet that was tried does not pass.
    pub fn shortfall(&self, choice: Choice) -> Option<&Shortfall> {
        self.tried.get(&choice)?.passed.as_ref().err()
    }

    pub fn size(&self, (kind, replicas): Choice) -> Size {
        self.kinds[kind].size(replicas)
    }

    /// A fleet that passes.
    pub fn candidate(&self, choice: Choice) -> Option<Candidate> {
        let run = self.figures(choice)?;
        Some(Candidate::new(
            self.lab.question,
            &self.kinds[choice.0],
            choice.1,
            run,
        ))
    }

    pub fn is_tried(&self, choice: Choice) -> bool {
        self.tried.contains_key(&choice)
    }

    /// The fewest replicas of `kind` that are known to pass.
    pub fn smallest(&self, kind: usize) -> Option<u32> {
        self.of_kind(kind)
            .find(|(_, passes)| *passes)
            .map(|(replicas, _)| replicas)
    }

    /// The smallest fleet of each kind that passes, the best first.
    pub fn passing(&self) -> Vec<Choice> {
        let smallest = (0..self.kinds.len()).filter_map(|kind| Some((kind, self.smallest(kind)?)));
        let mut passing: Vec<_> = smallest.collect();
        passing.sort_by_key(|&choice| self.rank(choice, self.figures(choice)));
        passing
    }

    /// The fleets that missed, those that held out longest first.
    pub fn missing(&self) -> Vec<Choice> {
        let mut missed = Vec::new();
        for (&choice, tried) in self.tried.iter().filter(|(_, tried)| tried.passed.is_err()) {
            if let Some(lasted) = tried.lasted {
                missed.push((
                    if tried.stopped_early {
                        lasted
                    } else {
                        u64::MAX
                    },
                    choice,
                ));
            }
        }
        missed.sort_by_key(|&(lasted, _)| std::cmp::Reverse(lasted));
        missed.into_iter().map(|(_, choice)| choice).collect()
    }

    pub fn tally(&self) -> Tally {
        let (mut tally, incumbents) = (Tally::default(), self.incumbents());
        for (index, kind) in self.kinds.iter().enumerate() {
            let ceiling = self.ceiling(index, &incumbents);
            for replicas in kind.replicas.clone() {
                let tried = self.tried.get(&(index, replicas));
                tally.fleets += 1;
                tally.stopped_early += u64::from(tried.is_some_and(|tried| tried.stopped_early));
                *match tried {
                    Some(_) => &mut tally.simulated,
                    None if kind.misfit.is_some() => &mut tally.pruned_by_memory,
                    None if !kind.is_possible() || replicas < kind.fewest => {
                        &mut tally.pruned_by_bounds
                    }
                    None if replicas > ceiling => &mut tally.pruned_by_cost,
                    None => &mut tally.presumed_to_miss,
                } += 1;
            }
        }
        Tally {
            pruned: tally.fleets - tally.simulated,
            ..tally
        }
    }

    /// Each number of replicas of `kind` that was tried, rising, and whether it passes.
    fn of_kind(&self, kind: usize) -> impl Iterator<Item = (u32, bool)> + '_ {
        let tried = self.tried.range((kind, 0)..=(kind, u32::MAX));
        tried.map(|(&(_, replicas), tried)| (replicas, tried.passed.is_ok()))
    }

    /// The cost that a fleet of each GPU type must beat: that of the type's best fleet so far or,
    /// in a bare search, that of the best of all.
    fn incumbents(&self) -> BTreeMap<String, u64> {
        let passing = self.passing();
        let best = passing.first().map(|&best| self.size(best).cost);
        if let (Standard::Bare, Some(cost)) = (self.standard, best.or(self.cost_limit)) {
            return self
                .kinds
                .iter()
                .map(|kind| (kind.gpu.clone(), cost))
                .collect();
        }
        let mut incumbents = BTreeMap::new();
        for choice in passing {
            incumbents
                .entry(self.kinds[choice.0].gpu.clone())
                .or_insert(self.size(choice).cost);
        }
        incumbents
    }

    /// The most replicas of `kind` that are worth trying. The plainest kinds may win a tie.
    fn ceiling(&self, kind: usize, incumbents: &BTreeMap<String, u64>) -> u32 {
        let kind = &self.kinds[kind];
        kind.most_within(incumbents.get(&kind.gpu).map_or(u64::MAX, |cost| {
            cost.saturating_sub(u64::from(kind.knobs > 0))
        }))
    }

    /// The next fleets that might beat an incumbent.
    fn challengers(&self, incumbents: &BTreeMap<String, u64>, width: usize) -> Vec<Choice> {
        // A run that passes takes longest. So while an incumbent is being found or made smaller, the
        // other kinds of its GPU type wait, and then face a bar that most of them soon miss.
        let (mut leading, mut others) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (index, kind) in self.kinds.iter().enumerate() {
            let has_incumbent = incumbents.contains_key(&kind.gpu);
            let climbs = !has_incumbent && kind.knobs == 0;
            let Some(replicas) = self.next(index, self.ceiling(index, incumbents), !climbs) else {
                continue;
            };
            if climbs || self.smallest(index).is_some() {
                leading
                    .entry(&kind.gpu)
                    .or_default()
                    .push((index, replicas));
            } else if has_incumbent || kind.prefill_replicas() == 0 || *kind.replicas.end() <= VAST
            {
                others.push((index, replicas));
            }
        }
        others.retain(|&(index, _)| !leading.contains_key(&self.kinds[index].gpu));
        others.truncate(width);
        leading
            .into_values()
            .flat_map(|fleets| fleets.into_iter().take(LEADERS))
            .chain(others)
            .collect()
    }

    /// The next number of replicas to try, up to `ceiling`: a bisection once one passes, and
    /// before that either the ceiling itself or a climb by growing steps.
    fn next(&self, index: usize, ceiling: u32, from_top: bool) -> Option<u32> {
        let (kind, passes) = (&self.kinds[index], self.smallest(index));
        let misses = self
            .of_kind(index)
            .take_while(|(_, passes)| !passes)
            .last()
            .map(|(replicas, _)| replicas);
        let low = misses
            .map_or(0, |misses| misses + 1)
            .max(kind.fewest)
            .max(*kind.replicas.start());
        let high = passes.map_or(ceiling, |passes| ceiling.min(passes - 1));
        let replicas = match passes {
            Some(_) => (low + high).div_ceil(2),
            None if from_top => high,
            None => misses.map_or(kind.guess, |misses| 2 * misses + 1 - kind.guess.min(misses)),
        };
        (kind.is_possible() && low <= high).then(|| replicas.clamp(low, high))
    }

    /// The untried fleets that would beat an incumbent, those closest to it in cost first.
    fn doubtful(&self, incumbents: &BTreeMap<String, u64>, width: usize) -> Vec<Choice> {
        let largest = |(index, kind): (usize, &Kind)| {
            let (fewest, ceiling) = (
                kind.fewest.max(*kind.replicas.start()),
                self.ceiling(index, incumbents),
            );
            let replicas =
                (fewest..=ceiling).rfind(|&replicas| !self.is_tried((index, replicas)))?;
            Some((ceiling - replicas, (index, replicas)))
        };
        let possible = self
            .kinds
            .iter()
            .enumerate()
            .filter(|(_, kind)| kind.is_possible());
        let mut doubtful: Vec<_> = possible.filter_map(largest).collect();
        doubtful.sort_unstable();
        doubtful
            .into_iter()
            .take(width)
            .map(|(_, choice)| choice)
            .collect()
    }
}
