//! Tries a policy on random cases until one breaks an invariant, and shrinks that case.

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
use super::report::CheckReport;
use super::shrink::shrink;
use super::starvation::{Starvation, StarvationWatch};
use super::violation::Violation;
use crate::Error;
use crate::case::{Case, Replay, StepRecorder};
use crate::compare::in_parallel;

/// Cases are split into tasks and rounds of fixed sizes, so that the number of threads changes
/// no result. The test stops after the first round with a failure.
const CASES_PER_TASK: u64 = 125;
const CASES_PER_ROUND: u64 = 16 * CASES_PER_TASK;
/// One case in this many is large.
const CASES_PER_LARGE: u64 = 50;
/// How often a case is drawn again because the policy refuses its settings.
const MAX_DRAWS: u32 = 500;
/// The same for a large case, after which a small one takes its place.
const MAX_LARGE_DRAWS: u32 = 20;
/// Failures of small cases that are shrunk, of which the smallest is reported.
const MAX_SHRUNK: usize = 8;

/// A property test of one policy.
#[derive(Debug, Clone)]
pub struct PropertyTest {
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
struct CaseResult {
    outcome: Result<(), RunError>,
    coverage: Coverage,
    starvation: Option<Starvation>,
}

/// A drawn case that broke an invariant.
#[derive(Clone, Copy)]
struct FailedCase {
    number: u64,
    is_large: bool,
    invariant: Invariant,
}

/// What the cases of one task showed.
#[derive(Default)]
struct TaskResult {
    cases: Vec<CaseResult>,
    avoided: BTreeSet<&'static str>,
    possible: BTreeSet<&'static str>,
    failures: Vec<FailedCase>,
}

/// The strategies for one policy's cases.
struct CaseStrategies {
    small: BoxedStrategy<Case>,
    large: BoxedStrategy<Case>,
}

impl CaseStrategies {
    fn new(trials: &Trials) -> Self {
        Self {
            small: strategies::cases(trials.clone()).boxed(),
            large: strategies::large_cases(trials.clone()).boxed(),
        }
    }
}

/// A case whose settings the policy takes.
struct DrawnCase {
    tree: Box<dyn ValueTree<Value = Case>>,
    case: Case,
    replay: Replay,
    is_large: bool,
}

/// Whether a random case can be used.
enum Screening {
    Usable(Box<Replay>),
    /// Its random options alone bring out this known bug of the engine.
    KnownBug(&'static str),
}

impl PropertyTest {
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

    /// Tries the cases, in parallel.
    pub fn run(&self, registry: &Registry) -> Result<CheckReport, Error> {
        let trials = self.options_to_draw(registry)?;
        let mut report = CheckReport::new(self.policy.to_string());
        while report.cases < self.cases {
            let start = report.cases;
            let end = self.cases.min(start + CASES_PER_ROUND);
            let mut ranges = Vec::new();
            for first in (start..end).step_by(CASES_PER_TASK as usize) {
                ranges.push(first..end.min(first + CASES_PER_TASK));
            }
            let tasks = in_parallel(ranges, |numbers| self.try_cases(numbers, &trials, registry))?;

            let mut results = Vec::new();
            let mut failures = Vec::new();
            for task in tasks {
                results.extend(task.cases);
                failures.extend(task.failures);
                report.avoided.extend(task.avoided);
                report.possible.extend(task.possible);
            }
            let failures = failures_to_shrink(failures);
            report.cases = failures.first().map_or(end, |failure| failure.number + 1);
            results.truncate((report.cases - start) as usize);
            for result in &results {
                report.count_events(&result.coverage);
                report.count_starvation(result.starvation.as_ref());
            }
            if !failures.is_empty() {
                report.violation = Some(self.explain(&failures, &trials, registry)?);
                break;
            }
        }
        Ok(report)
    }

    /// The policy's options that get random values, with the values to choose from.
    fn options_to_draw(&self, registry: &Registry) -> Result<Trials, Error> {
        let all = registry.find(&self.policy.name)?.trials;
        // A promise that is asked for is about the options as they are given.
        let is_drawn = |key| self.promises.is_empty() && self.policy.option(key).is_none();
        Ok(all
            .iter()
            .copied()
            .filter(|(key, _)| is_drawn(key))
            .collect())
    }

    /// Checks one given case.
    pub fn try_case(&self, case: &Case, registry: &Registry) -> Result<CheckReport, Error> {
        let replay = Replay::new(case, &self.policy, &self.flags, registry)?;
        let case = Case {
            policy: Some(self.policy.to_string()),
            ..case.clone()
        };
        let mut lines = Vec::new();
        let facts = &replay.configured.blueprint.facts;
        let mut recorder = StepRecorder::new(facts, |line| lines.push(line));
        let result = self.check(&case, &replay, Some(&mut recorder));
        drop(recorder);
        let mut report = CheckReport::new(self.policy.to_string());
        report.cases = 1;
        report.count_events(&result.coverage);
        report.count_starvation(result.starvation.as_ref());
        if let Err(error) = result.outcome {
            report.violation = Some(Violation::new(error, Some(case), lines));
        }
        Ok(report)
    }

    fn try_cases(
        &self,
        numbers: Range<u64>,
        trials: &Trials,
        registry: &Registry,
    ) -> Result<TaskResult, Error> {
        let strategies = CaseStrategies::new(trials);
        let mut task = TaskResult::default();
        for number in numbers {
            let drawn = self.draw(number, &strategies, registry, &mut task.avoided)?;
            let result = self.check(&drawn.case, &drawn.replay, None);
            task.possible
                .extend(drawn.replay.configured.blueprint.known_fault);
            if let Err(error) = &result.outcome {
                let invariant = error.fault.invariant;
                task.failures.push(FailedCase {
                    number,
                    is_large: drawn.is_large,
                    invariant,
                });
            }
            task.cases.push(result);
        }
        Ok(task)
    }

    /// Draws case `number`: the first of its attempts whose settings the policy takes.
    fn draw(
        &self,
        number: u64,
        strategies: &CaseStrategies,
        registry: &Registry,
        avoided: &mut BTreeSet<&'static str>,
    ) -> Result<DrawnCase, Error> {
        let mut runner = self.runner_for(number);
        let mut refusal = None;
        for attempt in 0..MAX_DRAWS {
            let is_large =
                (number + 1).is_multiple_of(CASES_PER_LARGE) && attempt < MAX_LARGE_DRAWS;
            let strategy = if is_large {
                &strategies.large
            } else {
                &strategies.small
            };
            let tree = strategy
                .new_tree(&mut runner)
                .map_err(|reason| Error::Input(reason.to_string()))?;
            let case = tree.current();
            match self.screen(&case, registry) {
                Ok(Screening::Usable(replay)) => {
                    return Ok(DrawnCase {
                        tree,
                        case,
                        replay: *replay,
                        is_large,
                    });
                }
                Ok(Screening::KnownBug(bug)) => {
                    avoided.insert(bug);
                }
                Err(error) => refusal = refusal.or(Some(error)),
            }
        }
        let all_bugs = "the engine has a known bug with every random setting that was tried";
        Err(refusal.unwrap_or_else(|| Error::Input(all_bugs.to_owned())))
    }

    /// Each case has a random stream of its own, so that it can be drawn again for shrinking.
    fn runner_for(&self, number: u64) -> TestRunner {
        let case_seed = mix(self.seed, number);
        let halves = [mix(case_seed, 0), mix(case_seed, 1)];
        let seed = halves.map(u64::to_le_bytes).concat();
        let config = Config {
            failure_persistence: None,
            ..Config::default()
        };
        TestRunner::new_with_rng(config, TestRng::from_seed(RngAlgorithm::XorShift, &seed))
    }

    /// Sets the policy up for a random case. It fails if the policy refuses the settings.
    fn screen(&self, case: &Case, registry: &Registry) -> Result<Screening, Error> {
        let replay = Replay::new(case, &self.policy, &self.flags, registry)?;
        let is_bounded_wait = |promise: &Promise| matches!(promise, Promise::BoundedWait(_));
        if self.promises.iter().any(is_bounded_wait) && case.config["num_ranks"] != 1 {
            let problem = "bounded-wait is tested on one rank, since ranks overtake each other";
            return Err(Error::Input(problem.to_owned()));
        }
        if let Some(bug) = replay.configured.blueprint.known_fault
            && !self.given_options_have_bug(case, registry)?
        {
            return Ok(Screening::KnownBug(bug));
        }
        Ok(Screening::Usable(Box::new(replay)))
    }

    /// Whether the case has a known bug even without its random options.
    fn given_options_have_bug(&self, case: &Case, registry: &Registry) -> Result<bool, Error> {
        let mut case = case.clone();
        for (key, _) in registry.find(&self.policy.name)?.trials {
            case.config.remove(*key);
        }
        let replay = Replay::new(&case, &self.policy, &self.flags, registry);
        Ok(replay.is_ok_and(|replay| replay.configured.blueprint.known_fault.is_some()))
    }

    /// Runs one case under every check.
    fn check(
        &self,
        case: &Case,
        replay: &Replay,
        recorder: Option<&mut dyn Observer>,
    ) -> CaseResult {
        let blueprint = &replay.configured.blueprint;
        let mut contract = blueprint.contract.clone();
        contract.promises.extend(&self.promises);
        let mut checker = Checker::new(contract, &replay.workload.corpus, Evidence::ALL);
        let mut watch = StarvationWatch::new(case);
        let result = match recorder {
            Some(recorder) => replay.run(&mut [&mut checker, &mut watch, recorder]),
            None => replay.run(&mut [&mut checker, &mut watch]),
        };
        let run_outcome = match &result {
            Ok(_) => Ok(()),
            Err(error) => Err(error.clone()),
        };
        let mut outcome = checker.conclude(run_outcome);
        if outcome.is_ok()
            && let Ok(result) = &result
        {
            outcome = check_drops(&replay.workload, result, &blueprint.contract);
        }
        if outcome.is_ok() && blueprint.fast_forwarding != FastForwarding::Never {
            outcome = check_fast_forwarding(replay);
        }
        let mut starvation = watch.worst;
        if let Some(starvation) = &mut starvation {
            starvation.case.policy = Some(self.policy.to_string());
        }
        CaseResult {
            outcome,
            coverage: checker.coverage(),
            starvation,
        }
    }

    /// The smallest violation that can be made of `failures`, of which there is at least one.
    fn explain(
        &self,
        failures: &[FailedCase],
        trials: &Trials,
        registry: &Registry,
    ) -> Result<Violation, Error> {
        let mut shrunk = in_parallel(failures.to_vec(), |failure| {
            self.shrink(failure, trials, registry)
        })?;
        shrunk.sort_by_key(|case| (case.requests.len(), total_tokens(case)));
        let report = self.try_case(&shrunk[0], registry)?;
        report.violation.ok_or_else(|| {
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
        failure: FailedCase,
        trials: &Trials,
        registry: &Registry,
    ) -> Result<Case, Error> {
        let fails = |case: &Case| {
            let Ok(Screening::Usable(replay)) = self.screen(case, registry) else {
                return false;
            };
            let outcome = self.check(case, &replay, None).outcome;
            outcome.is_err_and(|error| error.fault.invariant == failure.invariant)
        };
        let strategies = CaseStrategies::new(trials);
        let drawn = self.draw(failure.number, &strategies, registry, &mut BTreeSet::new())?;
        let mut tree = drawn.tree;
        let mut smallest = drawn.case;
        let mut has_another = tree.simplify();
        while has_another {
            let case = tree.current();
            if fails(&case) {
                smallest = case;
                has_another = tree.simplify();
            } else {
                has_another = tree.complicate();
            }
        }
        Ok(shrink(smallest, fails))
    }
}

/// The failures to shrink: the first of those that break the most often broken invariant, since
/// one bug may break others now and then. Small cases go before large ones.
fn failures_to_shrink(mut failures: Vec<FailedCase>) -> Vec<FailedCase> {
    let has_small = failures.iter().any(|failure| !failure.is_large);
    if has_small {
        failures.retain(|failure| !failure.is_large);
    }
    let times_broken = |invariant: &Invariant| {
        failures
            .iter()
            .filter(|failure| failure.invariant == *invariant)
            .count()
    };
    let commonest = Invariant::ALL.iter().copied().max_by_key(times_broken);
    failures.retain(|failure| Some(failure.invariant) == commonest);
    failures.truncate(if has_small { MAX_SHRUNK } else { 1 });
    failures
}

fn total_tokens(case: &Case) -> u32 {
    case.requests
        .iter()
        .map(|request| request.prompt_len + request.output_len)
        .sum()
}
