//! The invariants of progress and fairness.

use std::collections::{BTreeMap, BTreeSet};

use super::account::Account;
use super::contract::Promise;
use super::terms::Terms;
use crate::{Clock, Fault, Invariant, Launch, Nanos, RequestId};

/// A request, ordered by its arrival. The default is earlier than any.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct ArrivalOrder {
    order: u32,
    id: RequestId,
}

/// The latest arrivals that have run on one rank.
#[derive(Debug, Clone, Copy, Default)]
struct LatestStarts {
    latest: ArrivalOrder,
    /// The last pass in which a request first ran. Within a pass their order does not matter.
    pass: u64,
    latest_before_that_pass: ArrivalOrder,
}

/// A time in which the GPU is idle while requests wait.
#[derive(Debug, Clone, Copy)]
struct IdleSpell {
    since: Nanos,
    waiting: RequestId,
}

#[derive(Debug, Default)]
pub(super) struct ProgressWatch {
    /// The order numbers of requests that have never run.
    unstarted: BTreeSet<u32>,
    /// Those of requests that have run, from the oldest unstarted one on.
    overtakers: BTreeSet<u32>,
    /// By rank.
    starts: Vec<LatestStarts>,
    longest_context: u32,
    /// Since a token last came out.
    preempting_passes: u32,
    idle: Option<IdleSpell>,
}

impl ProgressWatch {
    pub(super) fn note_arrival(&mut self, account: &Account) {
        self.unstarted.insert(account.order);
        let context = account.prompt_len + account.output_len;
        self.longest_context = self.longest_context.max(context);
    }

    pub(super) fn note_end(&mut self, account: &Account) {
        self.unstarted.remove(&account.order);
    }

    pub(super) fn note_tokens(&mut self) {
        self.preempting_passes = 0;
    }

    /// Checks a request that runs for the first time.
    pub(super) fn check_start(
        &mut self,
        account: &Account,
        rank: usize,
        pass: u64,
        terms: &Terms<'_>,
    ) -> Result<(), Fault> {
        let Account { id, order, .. } = *account;
        self.unstarted.remove(&order);
        if terms.checks(Invariant::BoundedWait) {
            self.overtakers.insert(order);
        }
        if !terms.checks(Invariant::FirstComeFirstServed) {
            return Ok(());
        }
        if rank >= self.starts.len() {
            self.starts.resize(rank + 1, LatestStarts::default());
        }
        let starts = &mut self.starts[rank];
        if starts.pass < pass {
            starts.latest_before_that_pass = starts.latest;
            starts.pass = pass;
        }
        starts.latest = starts.latest.max(ArrivalOrder { order, id });
        let ran_before = starts.latest_before_that_pass;
        ensure!(
            ran_before.order < order,
            FirstComeFirstServed,
            "request {id} first runs after request {}, which arrived later",
            ran_before.id
        );
        Ok(())
    }

    /// Checks a pass whose entries are recorded. `may_be_empty` excuses one that runs nothing.
    pub(super) fn check_pass(
        &mut self,
        launch: &Launch<'_>,
        pass: u64,
        may_be_empty: bool,
        accounts: &BTreeMap<RequestId, Account>,
        terms: &Terms<'_>,
    ) -> Result<(), Fault> {
        if !terms.checks(Invariant::NoIdling) {
            return Ok(());
        }
        let mut preempts = false;
        let mut has_kv_in_transit = false;
        for output in launch.outputs {
            preempts |= !output.preempted_req_ids.is_empty();
            has_kv_in_transit |= output.load.pages_aside > 0 && !output.dummy;
        }
        // Pages that hold KV in transit come back by themselves.
        if preempts && !has_kv_in_transit {
            self.count_preempting_pass(accounts)?;
        }
        if launch.is_empty() {
            match accounts.keys().next() {
                Some(&waiting) if !may_be_empty && !preempts => {
                    let since = launch.at;
                    self.idle.get_or_insert(IdleSpell { since, waiting });
                }
                _ => self.idle = None,
            }
            return Ok(());
        }
        // Idling is reported once it ends. If it never does, it is a deadlock.
        if let Some(spell) = self.idle.take() {
            check_idling(spell, launch.at, terms.contract.max_idle)?;
        }
        self.check_overtaking(accounts, terms)?;
        if terms.checks(Invariant::DecodesNeverStall) {
            for (id, account) in accounts {
                ensure!(
                    account.last_pass == pass || !account.can_decode(&terms.contract),
                    DecodesNeverStall,
                    "request {id} is decoding, but is left out of the batch"
                );
            }
        }
        Ok(())
    }

    fn count_preempting_pass(
        &mut self,
        accounts: &BTreeMap<RequestId, Account>,
    ) -> Result<(), Fault> {
        self.preempting_passes += 1;
        let passes = self.preempting_passes;
        // Even one token a step brings a request to its next output within this many passes.
        if passes <= 2 * self.longest_context + 16 {
            return Ok(());
        }
        let reason = format!("it preempted in {passes} passes with no token coming out");
        let stuck = accounts.keys().copied().collect();
        Err(Fault::stuck(Invariant::NoEndlessPreemption, &reason, stuck))
    }

    fn check_overtaking(
        &mut self,
        accounts: &BTreeMap<RequestId, Account>,
        terms: &Terms<'_>,
    ) -> Result<(), Fault> {
        let oldest = self.unstarted.first().copied().unwrap_or(u32::MAX);
        while self.overtakers.first().is_some_and(|&order| order < oldest) {
            self.overtakers.pop_first();
        }
        let count = self.overtakers.len();
        for &promise in &terms.contract.promises {
            if let Promise::BoundedWait(bound) = promise
                && count > bound as usize
            {
                let overtaken = accounts.values().find(|account| account.order == oldest);
                let id = overtaken.map_or(0, |account| account.id);
                fail!(
                    BoundedWait,
                    "request {id} still waits after {count} later arrivals have run, and the bound \
                     is {bound}"
                );
            }
        }
        Ok(())
    }
}

/// Checks a spell that ends `now` against the wait that the policy declares.
fn check_idling(spell: IdleSpell, now: Nanos, allowed: Nanos) -> Result<(), Fault> {
    let idle = now - spell.since;
    // In a recorded case, a wait can end only with a whole step.
    let is_excused = allowed > Nanos::ZERO && idle < allowed + Clock::STEP;
    ensure!(
        is_excused,
        NoIdling,
        "nothing ran for {} ms while request {} waited, and the declared wait is {} ms",
        idle.as_millis(),
        spell.waiting,
        allowed.as_millis()
    );
    Ok(())
}
