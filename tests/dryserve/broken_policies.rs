//! Deliberately broken policies, which `check` must catch with its default settings.

use dryserve::Registry;
use dryserve::case::{Case, Replay};
use dryserve::check::{Audit, CheckReport, Promise, PropertyTest};
use dryserve::policies::{Blueprint, Paged, PolicyDef, Setup, SetupError};
use dryserve::sim::kv::{BlockCache, KvCache, Reservation};
use dryserve::sim::{Invariant, Policy, Rejection, Sequence, Slot, Status, Step, remove_slot};

use crate::repository;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Bug {
    None,
    IgnoresTheBudget,
    IgnoresTheSequenceLimit,
    SchedulesTwice,
    SchedulesNothingOfACachedPrompt,
    CountsTokensBeforeTheHit,
    TrustsAnOldHit,
    KeepsFinishedRequests,
    PreemptsTwice,
    WithdrawsWhatOthersHit,
    QueuesWhatCannotFit,
    AdmitsOnTheFirstChunk,
    SkipsPasses,
    Preempts,
    ServesTheNewestFirst,
    PrefillsFirst,
    ServesTheLongestHitFirst,
}

/// Each bug, and the invariant that it breaks.
const BUGS: [(&str, Bug, Invariant); 16] = [
    ("budget", Bug::IgnoresTheBudget, Invariant::TokenBudget),
    (
        "sequences",
        Bug::IgnoresTheSequenceLimit,
        Invariant::SequenceLimit,
    ),
    ("twice", Bug::SchedulesTwice, Invariant::OneEntry),
    (
        "cached",
        Bug::SchedulesNothingOfACachedPrompt,
        Invariant::NoZeroTokens,
    ),
    (
        "early-count",
        Bug::CountsTokensBeforeTheHit,
        Invariant::KnownTokens,
    ),
    ("old-hit", Bug::TrustsAnOldHit, Invariant::TokenBudget),
    (
        "finished",
        Bug::KeepsFinishedRequests,
        Invariant::LiveRequest,
    ),
    (
        "preempts-twice",
        Bug::PreemptsTwice,
        Invariant::PreemptRunning,
    ),
    (
        "withdraws",
        Bug::WithdrawsWhatOthersHit,
        Invariant::HitComputed,
    ),
    ("too-large", Bug::QueuesWhatCannotFit, Invariant::NoDeadlock),
    (
        "first-chunk",
        Bug::AdmitsOnTheFirstChunk,
        Invariant::NoEndlessPreemption,
    ),
    ("skips", Bug::SkipsPasses, Invariant::NoIdling),
    ("preempts", Bug::Preempts, Invariant::NeverPreempts),
    (
        "newest",
        Bug::ServesTheNewestFirst,
        Invariant::FirstComeFirstServed,
    ),
    ("prefills", Bug::PrefillsFirst, Invariant::DecodesNeverStall),
    (
        "longest-hit",
        Bug::ServesTheLongestHitFirst,
        Invariant::BoundedWait,
    ),
];

/// The invariants that these policies cover.
pub fn covered() -> impl Iterator<Item = Invariant> {
    BUGS.into_iter().map(|(.., invariant)| invariant)
}

/// First come, first served, but for its bug.
struct Buggy {
    bug: Bug,
    budget: u32,
    max_num_seqs: usize,
    running: Vec<Slot>,
    waiting: Vec<Slot>,
    /// By slot: the tokens that a waiting request needed when it was first looked up.
    estimates: Vec<Option<u32>>,
    passes: u32,
}

impl Policy for Buggy {
    fn add(&mut self, sequence: &Sequence) {
        let place = if self.bug == Bug::ServesTheNewestFirst {
            0
        } else {
            self.waiting.len()
        };
        self.waiting.insert(place, sequence.slot);
        self.estimates
            .resize(self.estimates.len().max(sequence.slot.index() + 1), None);
        self.estimates[sequence.slot.index()] = None;
    }

    fn remove(&mut self, sequence: &Sequence, _: &mut BlockCache) {
        if self.bug != Bug::KeepsFinishedRequests {
            remove_slot(&mut self.waiting, sequence.slot);
        }
        remove_slot(&mut self.running, sequence.slot);
    }

    fn schedule(&mut self, step: &mut Step<'_>) {
        self.passes += 1;
        if self.bug == Bug::SkipsPasses && self.passes.is_multiple_of(3) {
            return;
        }
        if self.bug == Bug::PrefillsFirst && self.admit(step) > 0 {
            return;
        }
        self.continue_running(step);
        if step.batch().preempted_req_ids.is_empty()
            && self.admit(step) > 1
            && self.bug == Bug::WithdrawsWhatOthersHit
        {
            let slot = self.running.remove(self.running.len() - 2);
            step.unschedule(slot);
            self.waiting.push(slot);
        }
    }

    fn output_room(&self, prompt_len: u32, cache: &BlockCache) -> Result<u32, Rejection> {
        let fits = cache.output_room(prompt_len);
        let accepts_all = matches!(
            self.bug,
            Bug::QueuesWhatCannotFit | Bug::AdmitsOnTheFirstChunk
        );
        fits.or(accepts_all.then_some(u32::MAX))
            .ok_or(Rejection::KvPool)
    }
}

impl Buggy {
    fn room(&self, step: &Step<'_>) -> u32 {
        self.budget
            .saturating_sub(step.batch().total_num_scheduled_tokens)
            + u32::from(self.bug == Bug::IgnoresTheBudget)
    }

    fn continue_running(&mut self, step: &mut Step<'_>) {
        for slot in self.running.clone() {
            while step[slot].status.is_running() {
                let tokens = step.runnable_tokens(slot).min(self.room(step));
                if tokens == 0 || step.schedule(slot, tokens).is_ok() {
                    break;
                }
                let victim = self.running.pop().unwrap();
                step.preempt(victim);
                if self.bug == Bug::PreemptsTwice {
                    step.preempt(victim);
                }
                self.waiting.insert(0, victim);
            }
        }
    }

    fn admit(&mut self, step: &mut Step<'_>) -> u32 {
        for &slot in &self.waiting {
            let tokens = step.runnable_tokens(slot);
            self.estimates[slot.index()].get_or_insert(tokens);
        }
        if self.bug == Bug::ServesTheLongestHitFirst {
            self.waiting.sort_by_cached_key(|&slot| {
                std::cmp::Reverse(step[slot].tokens() - step.runnable_tokens(slot))
            });
        }
        let mut admitted = 0;
        while let Some(&slot) = self.waiting.first() {
            let left = step.runnable_tokens(slot);
            let room = self.room(step);
            let hit = step[slot].tokens() - left;
            let is_fresh = step[slot].status == Status::New;
            let tokens = match self.bug {
                Bug::CountsTokensBeforeTheHit => step[slot].tokens().min(room),
                Bug::SchedulesNothingOfACachedPrompt if hit > 0 && left == 1 => 0,
                Bug::TrustsAnOldHit if is_fresh && self.estimates[slot.index()] <= Some(room) => {
                    left
                }
                _ => left.min(room),
            };
            let is_full =
                self.running.len() >= self.max_num_seqs && self.bug != Bug::IgnoresTheSequenceLimit;
            if room == 0 || is_full || step.schedule(slot, tokens).is_err() {
                break;
            }
            if self.bug == Bug::SchedulesTwice {
                _ = step.schedule(slot, 1);
            }
            self.running.push(self.waiting.remove(0));
            admitted += 1;
        }
        admitted
    }
}

fn configure(setup: &mut Setup<'_>) -> Result<Blueprint, SetupError> {
    let bug = setup
        .get(
            "bug",
            Some(BUGS.map(|(name, bug, _)| (name, bug))),
            None,
            "What it does wrong",
        )?
        .unwrap_or(Bug::None);
    let mut engine = Paged::configure(setup)?;
    match bug {
        Bug::AdmitsOnTheFirstChunk => {
            engine.cache.reservation = Reservation::None;
            engine.cache.prefix_caching = false;
            setup.require(
                engine.facts.max_num_batched_tokens <= 8 && engine.facts.kv_groups == [None],
                "a first chunk must always fit",
            )?;
        }
        Bug::QueuesWhatCannotFit => setup.require(
            engine.facts.kv_groups == [None],
            "with windows the bug takes another form",
        )?,
        _ => {}
    }
    let mut blueprint = engine.blueprint(move |facts, _| Buggy {
        bug,
        budget: facts.max_num_batched_tokens,
        max_num_seqs: facts.max_num_seqs as usize,
        running: Vec::new(),
        waiting: Vec::new(),
        estimates: Vec::new(),
        passes: 0,
    });
    let one_rank = setup.platform.data_parallel_size == 1;
    blueprint
        .contract
        .promise_if(bug == Bug::Preempts, Promise::NeverPreempts);
    blueprint.contract.promise_if(
        matches!(bug, Bug::None | Bug::ServesTheNewestFirst),
        Promise::FirstComeFirstServed,
    );
    blueprint
        .contract
        .promise_if(bug == Bug::PrefillsFirst, Promise::DecodesNeverStall);
    blueprint.contract.promise_if(
        one_rank && matches!(bug, Bug::None | Bug::ServesTheLongestHitFirst),
        Promise::BoundedWait(1),
    );
    Ok(blueprint)
}

const BUGGY: PolicyDef = PolicyDef {
    name: "buggy",
    summary: "Wrong on purpose",
    configure,
    trials: &[],
};

fn check(policy: &str, promises: Vec<Promise>) -> CheckReport {
    PropertyTest {
        promises,
        ..PropertyTest::new(policy.parse().unwrap())
    }
    .run(&Registry::default().with(BUGGY))
    .unwrap()
}

fn assert_found(report: &CheckReport, invariant: Invariant) {
    let violation = report
        .violation
        .as_ref()
        .unwrap_or_else(|| panic!("{report}"));
    let case = violation.case.as_ref().unwrap();
    assert!(
        violation.invariant == invariant && case.requests.len() <= 4,
        "{report}"
    );
}

#[test]
fn without_a_bug_the_policy_passes() {
    dryserve::check::assert_policy(BUGGY);
}

#[test]
fn each_bug_is_found_and_shrunk_to_at_most_four_requests() {
    for (name, _, invariant) in BUGS {
        assert_found(&check(&format!("buggy:bug={name}"), Vec::new()), invariant);
    }
}

#[test]
#[should_panic(expected = "breaks `one-entry`")]
fn the_one_call_panics_with_the_report() {
    let configure = |setup: &mut Setup<'_>| {
        let buggy = |_: &_, _: &_| Buggy {
            bug: Bug::SchedulesTwice,
            budget: 2,
            max_num_seqs: 1,
            running: vec![],
            waiting: vec![],
            estimates: vec![],
            passes: 0,
        };
        Ok(Paged::configure(setup)?.blueprint(buggy))
    };
    dryserve::check::assert_policy(PolicyDef { configure, ..BUGGY });
}

#[test]
fn the_engines_own_faults_are_found() {
    assert_found(
        &check("esurge:token_safety_margin=4", Vec::new()),
        Invariant::NoDeadlock,
    );
    assert_found(
        &check("sglang:break_deadlocks=false", Vec::new()),
        Invariant::NoDeadlock,
    );
    let lpm = "sglang:schedule_policy=lpm";
    assert_found(
        &check(lpm, vec![Promise::BoundedWait(1)]),
        Invariant::BoundedWait,
    );
}

#[test]
fn each_documented_fault_has_a_case_that_shows_it() {
    let faults = [
        ("vllm-withdrawn-blocks", Invariant::HitComputed),
        ("trtllm-part-done-prompt", Invariant::NoDeadlock),
        ("sglang-nearly-full-pool", Invariant::NoDeadlock),
        ("sglang-lpm", Invariant::BoundedWait),
        ("esurge-safety-margin", Invariant::NoDeadlock),
    ];
    for (name, invariant) in faults {
        let case =
            Case::read(&repository().join(format!("examples/faults/{name}.case.json"))).unwrap();
        let search = PropertyTest {
            promises: vec![Promise::BoundedWait(1)],
            ..PropertyTest::new(Replay::policy_of(&case).unwrap())
        };
        assert_found(
            &search.try_case(&case, &Registry::default()).unwrap(),
            invariant,
        );
    }
}

#[test]
fn the_real_vllm_hits_blocks_that_were_never_computed() {
    let case =
        Case::read(&repository().join("examples/faults/vllm-withdrawn-blocks.case.json")).unwrap();
    let steps = repository().join("examples/faults/vllm-withdrawn-blocks.steps.jsonl");
    let report = Audit {
        steps,
        case: Some(case),
        ..Audit::default()
    }
    .run(&Registry::default())
    .unwrap();
    assert_eq!(report.violation.unwrap().invariant, Invariant::HitComputed);
}
