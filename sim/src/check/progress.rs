//! The invariants of progress and fairness.

use std::collections::{BTreeMap, BTreeSet};

use super::ledger::{Account, State};
use super::{Promise, Terms};
use crate::{Clock, Fault, Invariant, Launch, Nanos, RequestId};

#[derive(Debug, Default)]
pub(super) struct Progress {
    /// The order numbers of requests that have never run.
    unstarted: BTreeSet<u32>,
    /// Those of requests that have run, from the oldest unstarted one on.
    overtakers: BTreeSet<u32>,
    /// For each rank, the latest arrival that has run, as (order, id, pass), and the latest before that pass.
    latest: Vec<[(u32, RequestId, u64); 2]>,
    longest_context: u32,
    preempting_passes: u32,
    /// When the GPU went idle with requests waiting, and the oldest of those.
    idle: Option<(Nanos, RequestId)>,
}

impl Progress {
    pub fn arrive(&mut self, order: u32, context: u32) {
        self.unstarted.insert(order);
        self.longest_context = self.longest_context.max(context);
    }

    pub fn leave(&mut self, order: u32) {
        self.unstarted.remove(&order);
    }

    pub fn update(&mut self, any_tokens: bool) {
        if any_tokens {
            self.preempting_passes = 0;
        }
    }

    /// A request runs for the first time.
    pub fn start(
        &mut self,
        account: &Account,
        rank: usize,
        pass: u64,
        terms: &Terms<'_>,
    ) -> Result<(), Fault> {
        self.unstarted.remove(&account.order);
        if terms.checks(Invariant::BoundedWait) {
            self.overtakers.insert(account.order);
        }
        if terms.checks(Invariant::FirstComeFirstServed) {
            self.latest
                .resize(self.latest.len().max(rank + 1), Default::default());
            let [latest, earlier] = &mut self.latest[rank];
            if latest.2 < pass {
                (*earlier, latest.2) = (*latest, pass);
            }
            *latest = (account.order, account.id, pass).max(*latest);
            ensure!(
                earlier.0 < account.order,
                FirstComeFirstServed,
                "request {} first runs after request {}, which arrived later",
                account.id,
                earlier.1
            );
        }
        Ok(())
    }

    /// Checks a pass whose entries are booked. `busy` excuses an empty one: an earlier batch is in
    /// flight, KV in transit holds pages, or a running request has just been given up.
    pub fn check(
        &mut self,
        launch: &Launch<'_>,
        pass: u64,
        busy: bool,
        accounts: &BTreeMap<RequestId, Account>,
        terms: &Terms<'_>,
    ) -> Result<(), Fault> {
        if !terms.checks(Invariant::NoIdling) {
            return Ok(());
        }
        let preempts = launch
            .outputs
            .iter()
            .any(|output| !output.preempted_req_ids.is_empty());
        // Pages that hold KV in transit come back by themselves.
        let in_transit = launch
            .outputs
            .iter()
            .any(|output| output.load.pages_aside > 0 && !output.dummy);
        self.preempting_passes += u32::from(preempts && !in_transit);
        // Even one token a step brings a request to its next output within this many passes.
        if self.preempting_passes > 2 * self.longest_context + 16 {
            let reason = format!(
                "it preempted in {} passes with no token coming out",
                self.preempting_passes
            );
            return Err(Fault::stuck(
                Invariant::NoEndlessPreemption,
                &reason,
                accounts.keys().copied().collect(),
            ));
        }
        if launch.is_empty() {
            let waiting = accounts.keys().next().filter(|_| !busy && !preempts);
            self.idle = waiting.map(|&id| self.idle.unwrap_or((launch.at, id)));
            return Ok(());
        }
        // Idling is reported once it ends. If it never does, it is a deadlock.
        if let Some((since, id)) = self.idle.take() {
            let (idle, allowed) = (launch.at - since, terms.contract.max_idle);
            let excused = allowed > Nanos::ZERO && idle < allowed + Clock::STEP;
            let (idle, allowed) = (idle.as_millis(), allowed.as_millis());
            ensure!(
                excused,
                NoIdling,
                "nothing ran for {idle} ms while request {id} waited, and the declared wait is {allowed} ms"
            );
        }
        self.check_overtaking(accounts, terms)?;
        if terms.checks(Invariant::DecodesNeverStall) {
            let stalled = accounts
                .values()
                .find(|account| account.pass != pass && can_decode(account, terms));
            ensure!(
                stalled.is_none(),
                DecodesNeverStall,
                "request {} is decoding, but is left out of the batch",
                stalled.map_or(0, |account| account.id)
            );
        }
        Ok(())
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
        for promise in &terms.contract.promises {
            let (&Promise::BoundedWait(bound), count) = (promise, self.overtakers.len()) else {
                continue;
            };
            let id = || {
                accounts
                    .values()
                    .find(|account| account.order == oldest)
                    .map_or(0, |account| account.id)
            };
            ensure!(
                count <= bound as usize,
                BoundedWait,
                "request {} still waits after {count} later arrivals have run, and the bound is {bound}",
                id()
            );
        }
        Ok(())
    }
}

/// Whether a request has exactly its next token left to feed, and may still need another.
fn can_decode(account: &Account, terms: &Terms<'_>) -> bool {
    let known = account.prompt_len
        + account.generated
        + if terms.contract.overlap {
            account.promised
        } else {
            0
        };
    let has_output = account.generated + account.promised > 0;
    // Whether the token in flight is its last is the scheduler's to know, so either choice is right.
    let ending =
        account.promised > 0 && account.generated + 1 >= account.output_len.min(account.max_tokens);
    let at_limit = terms
        .contract
        .max_model_len
        .is_some_and(|limit| account.computed + 1 >= limit);
    let recomputing = account.in_flight > 0 && account.promised == 0;
    account.state == State::Running
        && has_output
        && account.computed + 1 == known
        && !ending
        && !at_limit
        && !recomputing
}
