//! Finding the cheapest fleet that passes.
//!
//! Each GPU type has an *incumbent*, its best fleet so far. Of every other kind, only the largest
//! fleet that would beat the incumbent is tried, since smaller ones will most likely miss if that
//! does. They need not, so they are tried afterwards, the largest first, for as long as a fixed
//! amount of work lasts. A small space is thus searched in full.

use std::collections::BTreeMap;

use serde::Serialize;

use super::kind::{Kind, Size};
use super::targets::tightest;
use super::{Candidate, Lab};
use crate::Error;
use crate::jobs::{Job, Outcome};

/// The sizes of a batch. It starts small, so that incumbents come early, and grows while they stand.
const BATCH: std::ops::RangeInclusive<usize> = 2..=256;
/// The work, in simulated requests, that goes into fleets which will most likely miss.
const DOUBT: u64 = 600_000;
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

pub(super) struct Search<'a> {
    lab: &'a Lab<'a>,
    pub kinds: Vec<Kind>,
    /// Each outcome, with the strain of its tightest target if it passes.
    tried: BTreeMap<Choice, (Outcome, Option<f64>)>,
}

impl<'a> Search<'a> {
    pub fn new(lab: &'a Lab<'a>, kinds: Vec<Kind>) -> Self {
        Self { lab, kinds, tried: BTreeMap::new() }
    }

    /// Finds the best fleet of each GPU type.
    pub fn find_best(&mut self, exhaustive: bool) -> Result<(), Error> {
        let (mut width, mut doubt) = (*BATCH.start(), if exhaustive { u64::MAX } else { DOUBT });
        loop {
            let incumbents = self.incumbents();
            let mut batch = self.challengers(&incumbents, width);
            if batch.is_empty() && doubt > 0 {
                batch = self.doubtful(&incumbents, width.min(16));
                doubt = doubt.saturating_sub(self.run(&batch)?);
            } else {
                self.run(&batch)?;
            }
            if batch.is_empty() {
                return Ok(());
            }
            let stands = self.incumbents() == incumbents;
            width = if stands { 2 * width.min(batch.len()) } else { width / 2 };
            width = width.clamp(*BATCH.start(), *BATCH.end());
        }
    }

    /// Finds the fewest replicas of each of these kinds, if they cost no more than `cost`.
    pub fn find_each(&mut self, kinds: &[usize], cost: u64) -> Result<(), Error> {
        loop {
            let next = |&kind: &usize| {
                Some((kind, self.next(kind, self.kinds[kind].most_within(cost), false)?))
            };
            let batch: Vec<_> = kinds.iter().filter_map(next).collect();
            if batch.is_empty() {
                return Ok(());
            }
            self.run(&batch)?;
        }
    }

    /// Simulates these fleets, and returns the work that it took.
    pub fn run(&mut self, batch: &[Choice]) -> Result<u64, Error> {
        let job = |&(kind, replicas): &Choice| {
            let kind = &self.kinds[kind];
            Job { slowdown: kind.slowdown, ..self.lab.trial(&kind.with_replicas(replicas)) }
        };
        let (outcomes, mut work) = (self.lab.run(&batch.iter().map(job).collect::<Vec<_>>())?, 0);
        for (&choice, outcome) in batch.iter().zip(outcomes) {
            let requests = self.lab.load.workload.requests.len() as u64;
            let ended = if let Outcome::GaveUp(ended) = outcome { ended } else { requests };
            work += RUN_WORK + REPLICA_WORK * u64::from(choice.1) + ended;
            let checks = outcome.finished().map(|run| self.lab.targets.checks(run));
            let passed = checks.filter(|checks| checks.iter().all(|check| check.met));
            let strain = passed.map(|checks| tightest(&checks).map_or(0.0, |check| check.strain));
            self.tried.insert(choice, (outcome, strain));
        }
        Ok(work)
    }

    pub fn size(&self, (kind, replicas): Choice) -> Size {
        self.kinds[kind].size(replicas)
    }

    /// A fleet that was run to the end.
    pub fn candidate(&self, choice: Choice) -> Option<Candidate> {
        let (kind, run) = (&self.kinds[choice.0], self.tried.get(&choice)?.0.finished()?);
        Some(Candidate::new(kind, kind.with_replicas(choice.1), run, &self.lab.targets))
    }

    pub fn is_tried(&self, choice: Choice) -> bool {
        self.tried.contains_key(&choice)
    }

    /// The fewest replicas of `kind` that are known to pass.
    pub fn smallest(&self, kind: usize) -> Option<u32> {
        self.of_kind(kind).find(|(_, passes)| *passes).map(|(replicas, _)| replicas)
    }

    /// The smallest fleet of each kind that passes: the cheapest first, then the plainest, then
    /// the one with most to spare.
    pub fn passing(&self) -> Vec<Choice> {
        let smallest = (0..self.kinds.len()).filter_map(|kind| Some((kind, self.smallest(kind)?)));
        let mut passing: Vec<_> = smallest.collect();
        passing.sort_by_key(|&choice| {
            (self.size(choice), self.kinds[choice.0].knobs, self.tried[&choice].1.map(f64::to_bits))
        });
        passing
    }

    /// The fleets that missed, those that held out longest first.
    pub fn missing(&self) -> Vec<Choice> {
        let lasted = |outcome: &Outcome| match outcome {
            Outcome::Finished(_) => Some(u64::MAX),
            Outcome::GaveUp(ended) => Some(*ended),
            Outcome::Refused(_) => None,
        };
        let missed = self.tried.iter().filter(|(_, (_, strain))| strain.is_none());
        let mut missed: Vec<_> =
            missed.filter_map(|(&choice, (outcome, _))| Some((lasted(outcome)?, choice))).collect();
        missed.sort_by_key(|&(lasted, _)| std::cmp::Reverse(lasted));
        missed.into_iter().map(|(_, choice)| choice).collect()
    }

    pub fn tally(&self) -> Tally {
        let (mut tally, incumbents) = (Tally::default(), self.incumbents());
        for (index, kind) in self.kinds.iter().enumerate() {
            let ceiling = self.ceiling(index, &incumbents);
            for replicas in kind.replicas.clone() {
                let outcome = self.tried.get(&(index, replicas)).map(|(outcome, _)| outcome);
                tally.fleets += 1;
                tally.stopped_early += u64::from(matches!(outcome, Some(Outcome::GaveUp(_))));
                *match outcome {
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
        Tally { pruned: tally.fleets - tally.simulated, ..tally }
    }

    /// Each number of replicas of `kind` that was tried, rising, and whether it passes.
    fn of_kind(&self, kind: usize) -> impl Iterator<Item = (u32, bool)> + '_ {
        let tried = self.tried.range((kind, 0)..=(kind, u32::MAX));
        tried.map(|(&(_, replicas), (_, strain))| (replicas, strain.is_some()))
    }

    /// The cost of each GPU type's best fleet so far.
    fn incumbents(&self) -> BTreeMap<String, u64> {
        let dearest_first = self.passing().into_iter().rev();
        dearest_first
            .map(|choice| (self.kinds[choice.0].gpu.clone(), self.size(choice).cost))
            .collect()
    }

    /// The most replicas of `kind` that are worth trying. The plainest kinds may win a tie.
    fn ceiling(&self, kind: usize, incumbents: &BTreeMap<String, u64>) -> u32 {
        let kind = &self.kinds[kind];
        kind.most_within(
            incumbents.get(&kind.gpu).map_or(u64::MAX, |cost| cost - u64::from(kind.knobs > 0)),
        )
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
                leading.entry(&kind.gpu).or_default().push((index, replicas));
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
        let low =
            misses.map_or(0, |misses| misses + 1).max(kind.fewest).max(*kind.replicas.start());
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
            let (fewest, ceiling) =
                (kind.fewest.max(*kind.replicas.start()), self.ceiling(index, incumbents));
            let replicas =
                (fewest..=ceiling).rfind(|&replicas| !self.is_tried((index, replicas)))?;
            Some((ceiling - replicas, (index, replicas)))
        };
        let possible = self.kinds.iter().enumerate().filter(|(_, kind)| kind.is_possible());
        let mut doubtful: Vec<_> = possible.filter_map(largest).collect();
        doubtful.sort_unstable();
        doubtful.into_iter().take(width).map(|(_, choice)| choice).collect()
    }
}
