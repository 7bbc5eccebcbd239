//! Drawing cases until one breaks an invariant, and shrinking it.

use std::collections::BTreeSet;
use std::ops::Range;

use dryserve_policies::{EngineOptions, FastForwarding, PolicySpec, Registry};
use dryserve_sim::check::{Checker, Coverage, Evidence, Promise};
use dryserve_sim::random::mix;
use dryserve_sim::{Invariant, Observer, RunError};
use dryserve_workloads::strategies::{self, Trials};
use proptest::strategy::{BoxedStrategy, Strategy, ValueTree};
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use super::drops::check_drops;
use super::fast_forwarding::check_fast_forwarding;
use super::report::{Report, Violation};
use super::shrink::shrink;
use super::starvation::{Starvation, StarvationWatch};
use crate::Error;
use crate::case::{Case, Recorder, Replay};
use crate::compare::in_parallel;

/// Cases are tried in rounds of chunks, whatever the threads, so the result does not depend on them.
const CHUNK: u64 = 125;
const ROUND: u64 = 16 * CHUNK;
/// One case in this many is large.
const CASES_PER_LARGE: u64 = 50;
/// Draws of settings that a policy may refuse in a row.
const ATTEMPTS: u32 = 500;
/// The same for a large case, after which a small one takes its place.
const LARGE_ATTEMPTS: u32 = 20;
/// Failures of small cases that are shrunk, of which the smallest is reported.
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

/// What one case showed.
struct Tried {
    outcome: Result<(), RunError>,
    coverage: Coverage,
    starvation: Option<Starvation>,
}

/// A drawn case that broke an invariant.
#[derive(Clone, Copy)]
struct Failure {
    number: u64,
    is_large: bool,
    invariant: Invariant,
}

/// What a chunk of cases showed.
#[derive(Default)]
struct Findings {
    cases: Vec<Tried>,
    avoided: BTreeSet<&'static str>,
    possible: BTreeSet<&'static str>,
    failures: Vec<Failure>,
}

/// The strategies for one policy's cases.
struct Strategies {
    small: BoxedStrategy<Case>,
    large: BoxedStrategy<Case>,
}

impl Strategies {
    fn new(trials: &Trials) -> Self {
        Self {
            small: strategies::cases(trials.clone()).boxed(),
            large: strategies::large_cases(trials.clone()).boxed(),
        }
    }
}

/// A case whose settings the policy takes.
struct Drawn {
    tree: Box<dyn ValueTree<Value = Case>>,
    case: Case,
    replay: Replay,
    is_large: bool,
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
        let trials: Trials = trials
            .filter(|(key, _)| self.promises.is_empty() && self.policy.option(key).is_none())
            .collect();
        let mut report = Report::new(self.policy.to_string());
        for start in (0..self.cases).step_by(ROUND as usize) {
            let end = self.cases.min(start + ROUND);
            let chunks = (start..end)
                .step_by(CHUNK as usize)
                .map(|first| first..end.min(first + CHUNK));
            let found = in_parallel(chunks.collect(), |numbers| {
                self.try_cases(numbers, &trials, registry)
            })?;
            let failures = found.iter().flat_map(|findings| &findings.failures);
            let failures = most_telling(failures.copied().collect());
            report.cases = failures.first().map_or(end, |failure| failure.number + 1);
            let cases = found.iter().flat_map(|findings| &findings.cases);
            for tried in cases.take((report.cases - start) as usize) {
                report.count(&tried.coverage);
                report.note_starvation(tried.starvation.as_ref());
            }
            report
                .avoided
                .extend(found.iter().flat_map(|findings| &findings.avoided));
            report
                .possible
                .extend(found.iter().flat_map(|findings| &findings.possible));
            if !failures.is_empty() {
                report.violation = Some(self.explain(&failures, &trials, registry)?);
                break;
            }
        }
        Ok(report)
    }

    /// Checks one given case.
    pub fn try_case(&self, case: &Case, registry: &Registry) -> Result<Report, Error> {
        let replay = Replay::new(case, &self.policy, &self.flags, registry)?;
        let case = Case {
            policy: Some(self.policy.to_string()),
            ..case.clone()
        };
        let mut lines = Vec::new();
        let facts = &replay.configured.blueprint.facts;
        let mut recorder = Recorder::new(facts, |line| lines.push(line));
        let tried = self.check(&case, &replay, Some(&mut recorder));
        drop(recorder);
        let mut report = Report {
            cases: 1,
            ..Report::new(self.policy.to_string())
        };
        report.count(&tried.coverage);
        report.note_starvation(tried.starvation.as_ref());
        report.violation = tried
            .outcome
            .err()
            .map(|error| Violation::new(error, Some(case), lines));
        Ok(report)
    }

    fn try_cases(
        &self,
        numbers: Range<u64>,
        trials: &Trials,
        registry: &Registry,
    ) -> Result<Findings, Error> {
        let strategies = Strategies::new(trials);
        let mut findings = Findings::default();
        for number in numbers {
            let drawn = self.draw(number, &strategies, registry, &mut findings.avoided)?;
            let tried = self.check(&drawn.case, &drawn.replay, None);
            findings
                .possible
                .extend(drawn.replay.configured.blueprint.known_fault);
            if let Err(error) = &tried.outcome {
                let invariant = error.fault.invariant;
                findings.failures.push(Failure {
                    number,
                    is_large: drawn.is_large,
                    invariant,
                });
            }
            findings.cases.push(tried);
        }
        Ok(findings)
    }

    /// Draws case `number`: the first of its attempts whose settings the policy takes.
    fn draw(
        &self,
        number: u64,
        strategies: &Strategies,
        registry: &Registry,
        avoided: &mut BTreeSet<&'static str>,
    ) -> Result<Drawn, Error> {
        let seed = [0, 1]
            .map(|half| mix(mix(self.seed, number), half).to_le_bytes())
            .concat();
        let config = Config {
            failure_persistence: None,
            ..Config::default()
        };
        let mut runner =
            TestRunner::new_with_rng(config, TestRng::from_seed(RngAlgorithm::XorShift, &seed));
        let mut refusal = None;
        for attempt in 0..ATTEMPTS {
            let is_large = (number + 1).is_multiple_of(CASES_PER_LARGE) && attempt < LARGE_ATTEMPTS;
            let strategy = if is_large {
                &strategies.large
            } else {
                &strategies.small
            };
            let tree = strategy
                .new_tree(&mut runner)
                .map_err(|reason| Error::Input(reason.to_string()))?;
            let case = tree.current();
            match self.set_up(&case, registry) {
                Ok(Ok(replay)) => {
                    return Ok(Drawn {
                        tree,
                        case,
                        replay,
                        is_large,
                    });
                }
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
        if self
            .promises
            .iter()
            .any(|promise| matches!(promise, Promise::BoundedWait(_)))
            && case.config["num_ranks"] != 1
        {
            return Err(Error::Input(
                "bounded-wait is tested on one rank, since ranks overtake each other".to_owned(),
            ));
        }
        let Some(fault) = replay.configured.blueprint.known_fault else {
            return Ok(Ok(replay));
        };
        let mut plain = case.clone();
        for (key, _) in registry.find(&self.policy.name)?.trials {
            plain.config.remove(*key);
        }
        let asked_for = Replay::new(&plain, &self.policy, &self.flags, registry)
            .is_ok_and(|plain| plain.configured.blueprint.known_fault.is_some());
        Ok(if asked_for { Ok(replay) } else { Err(fault) })
    }

    fn check(&self, case: &Case, replay: &Replay, also: Option<&mut dyn Observer>) -> Tried {
        let blueprint = &replay.configured.blueprint;
        let mut contract = blueprint.contract.clone();
        contract.promises.extend(&self.promises);
        let mut checker = Checker::new(contract, &replay.workload.corpus, Evidence::ALL);
        let mut watch = StarvationWatch::new(case);
        let result = match also {
            Some(also) => replay.run(&mut [&mut checker, &mut watch, also]),
            None => replay.run(&mut [&mut checker, &mut watch]),
        };
        let mut outcome = checker.conclude(result.as_ref().map(drop).map_err(RunError::clone));
        if let (Ok(()), Ok(result)) = (&outcome, &result) {
            outcome = check_drops(&replay.workload, result, &blueprint.contract);
        }
        if outcome.is_ok() && blueprint.fast_forwarding != FastForwarding::Never {
            outcome = check_fast_forwarding(replay);
        }
        let mut starvation = watch.worst;
        if let Some(starvation) = &mut starvation {
            starvation.case.policy = Some(self.policy.to_string());
        }
        Tried {
            outcome,
            coverage: checker.coverage(),
            starvation,
        }
    }

    /// The smallest violation that can be made of `failures`, of which there is at least one.
    fn explain(
        &self,
        failures: &[Failure],
        trials: &Trials,
        registry: &Registry,
    ) -> Result<Violation, Error> {
        let mut shrunk = in_parallel(failures.to_vec(), |failure| {
            self.shrink(failure, trials, registry)
        })?;
        shrunk.sort_by_key(|case| (case.requests.len(), tokens(case)));
        self.try_case(&shrunk[0], registry)?.violation.ok_or_else(|| {
            Error::Input(format!(
                "`{}` broke `{}` in a case, but not when that case was run again; seed its random \
                 choices, and keep no state outside its instances",
                self.policy, failures[0].invariant
            ))
        })
    }

    /// The smallest case found that breaks the same invariant.
    fn shrink(
        &self,
        failure: Failure,
        trials: &Trials,
        registry: &Registry,
    ) -> Result<Case, Error> {
        let fails = |case: &Case| {
            let Ok(Ok(replay)) = self.set_up(case, registry) else {
                return false;
            };
            let outcome = self.check(case, &replay, None).outcome;
            outcome.is_err_and(|error| error.fault.invariant == failure.invariant)
        };
        let strategies = Strategies::new(trials);
        let Drawn {
            mut tree,
            case: mut best,
            ..
        } = self.draw(failure.number, &strategies, registry, &mut BTreeSet::new())?;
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
        Ok(shrink(best, fails))
    }
}

/// The failures to shrink: the first of those that break the most often broken invariant, since
/// one fault may break others now and then. Small cases go before large ones.
fn most_telling(mut failures: Vec<Failure>) -> Vec<Failure> {
    let has_small = failures.iter().any(|failure| !failure.is_large);
    failures.retain(|failure| failure.is_large != has_small);
    let times_broken = |invariant: &Invariant| {
        failures
            .iter()
            .filter(|failure| failure.invariant == *invariant)
            .count()
    };
    let commonest = Invariant::ALL.iter().copied().max_by_key(times_broken);
    failures.retain(|failure| Some(failure.invariant) == commonest);
    failures.truncate(if has_small { SHRUNK } else { 1 });
    failures
}

fn tokens(case: &Case) -> u32 {
    case.requests
        .iter()
        .map(|request| request.prompt_len + request.output_len)
        .sum()
}
