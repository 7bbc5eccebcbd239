//! Drawing cases until one breaks an invariant, and shrinking it.

use std::collections::BTreeSet;

use dryserve_policies::{EngineOptions, PolicySpec, Registry};
use dryserve_sim::check::{Checker, Coverage, Evidence, Promise};
use dryserve_sim::random::mix;
use dryserve_sim::{Invariant, Observer, RunError};
use dryserve_workloads::strategies;
use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use super::report::{Report, Violation};
use crate::Error;
use crate::case::{Case, Recorder, Replay};
use crate::compare::in_parallel;

/// Cases are tried in rounds of chunks, whatever the threads, so the result does not depend on them.
const CHUNK: u64 = 125;
const ROUND: u64 = 16 * CHUNK;
/// Draws of settings that a policy may refuse in a row.
const ATTEMPTS: u32 = 500;
/// Failures of one kind that are shrunk, of which the smallest is reported.
const SHRUNK: usize = 8;

/// A property test of one policy.
#[derive(Debug, Clone)]
pub struct Search {
    /// The policy. The options that it names are fixed, and the rest are drawn.
    pub policy: PolicySpec,
    /// Limits that are fixed.
    pub flags: EngineOptions,
    /// Promises to hold it to, beside its own.
    pub promises: Vec<Promise>,
    /// How many cases to try.
    pub cases: u64,
    /// The seed that they are drawn from.
    pub seed: u64,
}

/// What a chunk of cases showed.
#[derive(Default)]
struct Findings {
    coverage: Vec<Coverage>,
    avoided: BTreeSet<&'static str>,
    possible: BTreeSet<&'static str>,
    /// The numbers of the cases that failed, with what they broke.
    failures: Vec<(u64, Invariant)>,
}

impl Search {
    /// A test of 10,000 cases.
    pub fn new(policy: PolicySpec) -> Self {
        Self {
            policy,
            flags: EngineOptions::default(),
            promises: Vec::new(),
            cases: 10_000,
            seed: 0,
        }
    }

    /// Runs it, in parallel.
    pub fn run(&self, registry: &Registry) -> Result<Report, Error> {
        let trials = registry.find(&self.policy.name)?.trials.iter().copied();
        // A promise that is asked for is about the options as they are given.
        let options: Vec<_> = trials
            .filter(|(key, _)| self.promises.is_empty() && self.policy.option(key).is_none())
            .collect();
        let mut report = Report::new(self.policy.to_string());
        for start in (0..self.cases).step_by(ROUND as usize) {
            let end = self.cases.min(start + ROUND);
            let chunks =
                (start..end).step_by(CHUNK as usize).map(|first| first..end.min(first + CHUNK));
            let found = in_parallel(chunks.collect(), |numbers| {
                self.try_cases(numbers, &options, registry)
            })?;
            let failures: Vec<_> = found.iter().flat_map(|findings| &findings.failures).collect();
            report.cases = failures.first().map_or(end, |(number, _)| number + 1);
            found
                .iter()
                .flat_map(|findings| &findings.coverage)
                .take((report.cases - start) as usize)
                .for_each(|coverage| report.count(coverage));
            report.avoided.extend(found.iter().flat_map(|findings| &findings.avoided));
            report.possible.extend(found.iter().flat_map(|findings| &findings.possible));
            if let Some(&&(_, invariant)) = failures.first() {
                let alike = failures.iter().filter(|(_, other)| *other == invariant).take(SHRUNK);
                let shrunk = in_parallel(alike.collect(), |&&(number, _)| {
                    self.shrink(number, invariant, &options, registry)
                })?;
                let smallest =
                    shrunk.into_iter().min_by_key(|case| (case.requests.len(), tokens(case)));
                report.violation = smallest
                    .map(|case| self.try_case(&case, registry))
                    .transpose()?
                    .and_then(|report| report.violation);
                break;
            }
        }
        Ok(report)
    }

    /// Checks one given case.
    pub fn try_case(&self, case: &Case, registry: &Registry) -> Result<Report, Error> {
        let replay = Replay::new(case, &self.policy, &self.flags, registry)?;
        let mut lines = Vec::new();
        let (outcome, coverage) = self.check(
            &replay,
            Some(&mut Recorder::new(&replay.configured.blueprint.facts, |line| lines.push(line))),
        );
        let case = Case { policy: Some(self.policy.to_string()), ..case.clone() };
        let mut report = Report { cases: 1, ..Report::new(self.policy.to_string()) };
        report.count(&coverage);
        report.violation = outcome.err().map(|error| Violation::new(error, Some(case), lines));
        Ok(report)
    }

    fn try_cases(
        &self,
        numbers: std::ops::Range<u64>,
        options: &[(&'static str, &'static [&'static str])],
        registry: &Registry,
    ) -> Result<Findings, Error> {
        let (strategy, mut findings) = (strategies::cases(options.to_vec()), Findings::default());
        for number in numbers {
            let (_, replay) = self.draw(number, &strategy, registry, &mut findings.avoided)?;
            let (outcome, coverage) = self.check(&replay, None);
            findings.possible.extend(replay.configured.blueprint.known_fault);
            findings.coverage.push(coverage);
            findings.failures.extend(outcome.err().map(|error| (number, error.fault.invariant)));
        }
        Ok(findings)
    }

    /// Draws case `number`: the first of its attempts whose settings the policy takes.
    fn draw<S: Strategy<Value = Case>>(
        &self,
        number: u64,
        strategy: &S,
        registry: &Registry,
        avoided: &mut BTreeSet<&'static str>,
    ) -> Result<(S::Tree, Replay), Error> {
        let seed = [0, 1].map(|half| mix(mix(self.seed, number), half).to_le_bytes()).concat();
        let config = Config { failure_persistence: None, ..Config::default() };
        let mut runner =
            TestRunner::new_with_rng(config, TestRng::from_seed(RngAlgorithm::XorShift, &seed));
        let mut refusal = None;
        for _ in 0..ATTEMPTS {
            let tree = strategy
                .new_tree(&mut runner)
                .map_err(|reason| Error::Input(reason.to_string()))?;
            match self.set_up(&tree.current(), registry) {
                Ok(Ok(replay)) => return Ok((tree, replay)),
                Ok(Err(fault)) => _ = avoided.insert(fault),
                Err(error) => _ = refusal.get_or_insert(error),
            }
        }
        Err(refusal.unwrap_or_else(|| {
            Error::Input("every setting that was drawn has a known fault".to_owned())
        }))
    }

    /// Sets a drawn case up, unless the drawn options alone bring out a fault that the policy declares.
    fn set_up(
        &self,
        case: &Case,
        registry: &Registry,
    ) -> Result<Result<Replay, &'static str>, Error> {
        let replay = Replay::new(case, &self.policy, &self.flags, registry)?;
        if self.promises.iter().any(|promise| matches!(promise, Promise::BoundedWait(_)))
            && case.config["num_ranks"] != 1
        {
            return Err(Error::Input(
                "bounded-wait is tested on one rank, since ranks overtake each other".to_owned(),
            ));
        }
        let Some(fault) = replay.configured.blueprint.known_fault else { return Ok(Ok(replay)) };
        let mut plain = case.clone();
        for (key, _) in registry.find(&self.policy.name)?.trials {
            plain.config.remove(*key);
        }
        let asked_for = Replay::new(&plain, &self.policy, &self.flags, registry)
            .is_ok_and(|plain| plain.configured.blueprint.known_fault.is_some());
        Ok(if asked_for { Ok(replay) } else { Err(fault) })
    }

    fn check(
        &self,
        replay: &Replay,
        also: Option<&mut dyn Observer>,
    ) -> (Result<(), RunError>, Coverage) {
        let mut contract = replay.configured.blueprint.contract.clone();
        contract.promises.extend(&self.promises);
        let mut checker = Checker::new(contract, &replay.workload.corpus, Evidence::ALL);
        let outcome = match also {
            Some(also) => replay.run(&mut [&mut checker, also]),
            None => replay.run(&mut [&mut checker]),
        };
        (checker.conclude(outcome.map(drop)), checker.coverage())
    }

    /// The smallest case that proptest finds from failing case `number`, less any request that it can do without.
    fn shrink(
        &self,
        number: u64,
        invariant: Invariant,
        options: &[(&'static str, &'static [&'static str])],
        registry: &Registry,
    ) -> Result<Case, Error> {
        let fails = |case: &Case| matches!(self.set_up(case, registry), Ok(Ok(replay)) if self.check(&replay, None).0.is_err_and(|error| error.fault.invariant == invariant));
        let (mut tree, _) = self.draw(
            number,
            &strategies::cases(options.to_vec()),
            registry,
            &mut BTreeSet::new(),
        )?;
        let mut best = tree.current();
        let mut moved = tree.simplify();
        while moved {
            let case = tree.current();
            moved = if fails(&case) {
                best = case;
                tree.simplify()
            } else {
                tree.complicate()
            };
        }
        while let Some(smaller) =
            (0..best.requests.len()).map(|index| without(&best, index)).find(fails)
        {
            best = smaller;
        }
        Ok(best)
    }
}

fn tokens(case: &Case) -> u32 {
    case.requests.iter().map(|request| request.prompt_len + request.output_len).sum()
}

/// The case without one request. Later ones are renumbered, with the answers that prompts quote.
fn without(case: &Case, index: usize) -> Case {
    let mut case = case.clone();
    let gone = -1 - i64::from(case.requests.remove(index).id);
    for (id, request) in (0..).zip(&mut case.requests) {
        request.id = id;
        for (segment, _) in &mut request.prompt {
            *segment = if *segment == gone { 99 } else { *segment + i64::from(*segment < gone) };
        }
    }
    case
}
