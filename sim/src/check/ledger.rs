//! One replica's requests as its outputs describe them: the budget and life-cycle invariants.

use std::collections::{BTreeMap, VecDeque};

use rustc_hash::FxHashSet;

use super::entry::{check_budget, check_phase, check_tokens};
use super::pages::{Pool, Tables};
use super::progress::Progress;
use super::{Coverage, Terms};
use crate::{
    Fault, Invariant, Launch, Nanos, Phase, Request, RequestId, SchedulerOutput, Text, Update,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    New,
    Running,
    Preempted,
}

/// A request that has not been reported finished.
#[derive(Debug, Clone)]
pub(super) struct Account {
    pub id: RequestId,
    pub state: State,
    pub rank: usize,
    /// Its place in the order of arrival.
    pub order: u32,
    /// Its prompt and a boundless answer.
    pub text: Text,
    pub prompt_len: u32,
    pub max_tokens: u32,
    /// The tokens that it should get.
    pub output_len: u32,
    pub generated: u32,
    pub computed: u32,
    pub in_flight: u32,
    pub promised: u32,
    /// Drafts whose fate the stream does not show, by which `computed` may be too high.
    pub unverified: u32,
    admissions: u32,
    /// Whether it has had all its tokens, or was aborted.
    pub ended: bool,
    /// The last pass that scheduled it.
    pub pass: u64,
    pub tables: Tables,
}

/// An entry of a batch in flight.
#[derive(Debug, Clone, Copy)]
struct Flight {
    id: RequestId,
    tokens: u32,
    /// The most output tokens that it can yield: 0 for a chunk that is not the last.
    yields: u32,
    admissions: u32,
}

#[derive(Debug, Default)]
pub(super) struct Ledger {
    accounts: BTreeMap<RequestId, Account>,
    reported: FxHashSet<RequestId>,
    /// Requests that have ended since the last output.
    unreported: Vec<RequestId>,
    /// Those whose accounts were closed ahead of their reports.
    reported_early: Vec<RequestId>,
    flights: VecDeque<Vec<Flight>>,
    pools: Vec<Pool>,
    /// By rank: the requests that are admitted, and neither preempted nor reported finished.
    running: Vec<u32>,
    progress: Progress,
    arrivals: u32,
    passes: u64,
    pub last_pass: Nanos,
}

impl Ledger {
    pub fn arrive(
        &mut self,
        id: RequestId,
        request: &Request,
        terms: &Terms<'_>,
    ) -> Result<(), Fault> {
        // One whose replica was lost comes to the prefill pool again, perhaps before its end there is reported.
        if self.accounts.get(&id).is_some_and(|account| account.ended) {
            self.report_finished(id, terms)?;
            self.unreported.retain(|&other| other != id);
            self.flights
                .iter_mut()
                .for_each(|batch| batch.retain(|flight| flight.id != id));
            self.reported_early.push(id);
        }
        self.reported.remove(&id);
        ensure!(
            !self.accounts.contains_key(&id),
            NewOnce,
            "request {id} arrives twice"
        );
        let room = terms
            .contract
            .max_model_len
            .map_or(u32::MAX, |limit| limit.saturating_sub(request.prompt_len));
        let account = self.open(id);
        (account.text, account.prompt_len) =
            (Text::new(request.answer, u32::MAX), request.prompt_len);
        (account.max_tokens, account.output_len) = (
            request.max_tokens,
            request.output_len.min(request.max_tokens).min(room),
        );
        let (order, context) = (account.order, request.prompt_len + account.output_len);
        self.progress.arrive(order, context);
        Ok(())
    }

    /// Returns whether the request was still open.
    pub fn abort(&mut self, id: RequestId) -> bool {
        let open = self
            .accounts
            .get_mut(&id)
            .is_some_and(|account| !std::mem::replace(&mut account.ended, true));
        self.unreported.extend(open.then_some(id));
        open
    }

    pub fn schedule(
        &mut self,
        launch: &Launch<'_>,
        terms: &Terms<'_>,
        coverage: &mut Coverage,
    ) -> Result<(), Fault> {
        (self.passes, self.last_pass) = (self.passes + 1, launch.at);
        self.pools
            .resize_with(self.pools.len().max(launch.outputs.len()), Pool::default);
        self.running.resize(self.pools.len(), 0);
        let is_cut_short = |id| {
            self.accounts.get(id).is_some_and(|account| {
                account.state == State::Running && account.generated < account.output_len
            })
        };
        let drops = self.unreported.iter().any(is_cut_short);
        for output in launch.outputs {
            output.remapped.iter().try_for_each(|remap| {
                match self.accounts.get_mut(&remap.id) {
                    Some(account) => self.pools[account.rank].remap(account, remap, terms),
                    None => Ok(()),
                }
            })?;
            output
                .preempted_req_ids
                .iter()
                .try_for_each(|&id| self.preempt(id, terms, coverage))?;
            output
                .finished_req_ids
                .iter()
                .try_for_each(|&id| self.report_finished(id, terms))?;
        }
        for id in self.unreported.drain(..) {
            ensure!(
                !self.accounts.contains_key(&id),
                OneOutcome,
                "request {id} has ended, but is not reported finished"
            );
        }
        let in_transit = launch.is_empty()
            && launch
                .outputs
                .iter()
                .any(|output| output.load.pages_aside > 0);
        let busy = drops || in_transit || self.flights.iter().any(|batch| !batch.is_empty());
        self.flights.push_back(Vec::new());
        for (rank, output) in launch.outputs.iter().enumerate() {
            let admitted = output
                .scheduled
                .iter()
                .filter(|entry| entry.phase.is_admission());
            // A stream with no case may not list its preemptions, so its count would be too high.
            let running = match terms.evidence.requests {
                true => self.running[rank] + admitted.count() as u32,
                false => 0,
            };
            check_budget(output, running, terms)?;
            for index in 0..output.scheduled.len() {
                self.run(rank, output, index, terms, coverage)?;
            }
            self.pools[rank].check_output(output, &self.accounts, terms)?;
            self.check_bucket(rank, output, terms)?;
            coverage.dummies += u64::from(output.dummy);
        }
        coverage.steps += u64::from(!launch.is_empty());
        self.progress
            .check(launch, self.passes, busy, &self.accounts, terms)
    }

    pub fn update(
        &mut self,
        update: &Update<'_>,
        terms: &Terms<'_>,
        coverage: &mut Coverage,
    ) -> Result<(), Fault> {
        let mut emitted = update.emitted.iter().peekable();
        for flight in self.flights.pop_front().unwrap_or_default() {
            let tokens = emitted
                .next_if(|emitted| emitted.id == flight.id)
                .map_or(0, |emitted| emitted.tokens);
            let (id, yields) = (flight.id, flight.yields);
            let Some(account) = self.accounts.get_mut(&id).filter(|account| !account.ended) else {
                ensure!(
                    tokens == 0,
                    OutputConserved,
                    "request {id} gets a token after it has ended"
                );
                continue;
            };
            let left = account.output_len - account.generated;
            ensure!(
                tokens <= yields.min(left),
                OutputConserved,
                "request {id} gets {tokens} tokens from a step that can give it {}",
                yields.min(left)
            );
            let readmitted = account.admissions != flight.admissions;
            let current = !readmitted && account.state == State::Running;
            let may_lose = readmitted || (!current && terms.contract.discards_preempted_output);
            ensure!(
                tokens > 0 || yields == 0 || may_lose,
                OutputConserved,
                "request {id} reached its last token, but gets no new one"
            );
            ensure!(
                tokens == 0 || !readmitted,
                OutputConserved,
                "request {id} gets a token that it is already computing again"
            );
            account.generated += tokens;
            account.ended = account.generated == account.output_len;
            self.unreported.extend(account.ended.then_some(id));
            if current {
                account.in_flight -= flight.tokens;
                account.promised -= yields;
                self.pools[account.rank].confirm(account, yields - tokens, terms, coverage);
            }
        }
        if let Some(stray) = emitted.next() {
            ensure!(
                false,
                OutputConserved,
                "request {} gets a token from a batch that does not hold it there",
                stray.id
            );
        }
        self.pools
            .iter_mut()
            .zip(update.free_pages)
            .for_each(|(pool, &free)| pool.load.free_pages = free);
        self.progress.update(!update.emitted.is_empty());
        Ok(())
    }

    pub fn finish(&self, terms: &Terms<'_>) -> Result<(), Fault> {
        let stuck: Vec<_> = self
            .accounts
            .values()
            .filter(|account| !account.ended)
            .map(|account| account.id)
            .collect();
        if terms.checks(Invariant::NoDeadlock) && !stuck.is_empty() {
            return Err(Fault::stuck(
                Invariant::NoDeadlock,
                "the steps end, and nothing more is scheduled",
                stuck,
            ));
        }
        if let Some(id) = self.unreported.first() {
            ensure!(
                false,
                OneOutcome,
                "request {id} has ended, but is never reported finished"
            );
        }
        self.pools
            .iter()
            .filter(|_| terms.checks(Invariant::Drained) && stuck.is_empty())
            .try_for_each(Pool::check_drained)
    }

    fn open(&mut self, id: RequestId) -> &mut Account {
        self.arrivals += 1;
        self.accounts.entry(id).or_insert(Account {
            id,
            state: State::New,
            rank: 0,
            order: self.arrivals,
            text: Text::EMPTY,
            prompt_len: 0,
            max_tokens: u32::MAX,
            output_len: u32::MAX,
            generated: 0,
            computed: 0,
            in_flight: 0,
            promised: 0,
            unverified: 0,
            admissions: 0,
            ended: false,
            pass: 0,
            tables: Tables::default(),
        })
    }

    fn report_finished(&mut self, id: RequestId, terms: &Terms<'_>) -> Result<(), Fault> {
        if let Some(index) = self.reported_early.iter().position(|&other| other == id) {
            self.reported_early.swap_remove(index);
            return Ok(());
        }
        ensure!(
            self.reported.insert(id),
            OneOutcome,
            "request {id} is reported finished twice"
        );
        let Some(mut account) = self.accounts.remove(&id) else {
            ensure!(
                !terms.evidence.requests,
                OneOutcome,
                "request {id} is reported finished before it arrives"
            );
            return Ok(());
        };
        let (generated, output_len) = (account.generated, account.output_len);
        let early = terms.checks(Invariant::OutputConserved) && !account.ended;
        ensure!(
            !early,
            OneOutcome,
            "request {id} is reported finished after {generated} of its {output_len} tokens"
        );
        self.running[account.rank] -= u32::from(account.state == State::Running);
        self.pools[account.rank].release(&mut account);
        self.progress.leave(account.order);
        Ok(())
    }

    fn preempt(
        &mut self,
        id: RequestId,
        terms: &Terms<'_>,
        coverage: &mut Coverage,
    ) -> Result<(), Fault> {
        ensure!(
            !terms.checks(Invariant::NeverPreempts),
            NeverPreempts,
            "request {id} is preempted"
        );
        let account = self
            .accounts
            .get_mut(&id)
            .filter(|account| account.state == State::Running);
        ensure!(
            account.is_some(),
            PreemptRunning,
            "request {id} is preempted, but is not running"
        );
        if let Some(account) = account {
            coverage.preemptions += 1;
            coverage.preemptions_in_flight += u64::from(account.in_flight > 0);
            self.running[account.rank] -= 1;
            self.pools[account.rank].release(account);
            (
                account.state,
                account.in_flight,
                account.promised,
                account.unverified,
            ) = (State::Preempted, 0, 0, 0);
        }
        Ok(())
    }

    /// Books one entry of a batch.
    fn run(
        &mut self,
        rank: usize,
        output: &SchedulerOutput,
        index: usize,
        terms: &Terms<'_>,
        coverage: &mut Coverage,
    ) -> Result<(), Fault> {
        let entry = &output.scheduled[index];
        let id = entry.id;
        ensure!(
            !self.reported.contains(&id),
            LiveRequest,
            "request {id} is scheduled after it was reported finished"
        );
        if !terms.evidence.requests && !self.accounts.contains_key(&id) {
            self.open(id);
        }
        let Some(account) = self.accounts.get_mut(&id) else {
            ensure!(
                false,
                LiveRequest,
                "request {id} is scheduled before it arrives"
            );
            return Ok(());
        };
        ensure!(
            account.pass != self.passes,
            OneEntry,
            "request {id} is scheduled twice in one batch"
        );
        check_phase(account, entry, rank, terms)?;
        let yields = check_tokens(account, entry, terms)?;
        if account.state == State::New {
            self.progress.start(account, rank, self.passes, terms)?;
        }
        self.running[rank] += u32::from(account.state != State::Running);
        account.admissions += u32::from(entry.phase.is_admission());
        (account.state, account.rank, account.pass) = (State::Running, rank, self.passes);
        account.computed = entry.num_computed_tokens.saturating_add(entry.tokens);
        if terms.checks(Invariant::OutputConserved) {
            account.in_flight += entry.tokens;
            account.promised += yields;
            let flight = Flight {
                id,
                tokens: entry.tokens,
                yields,
                admissions: account.admissions,
            };
            self.flights
                .back_mut()
                .into_iter()
                .for_each(|batch| batch.push(flight));
        } else {
            account.unverified += u32::from(entry.drafts);
        }
        coverage.chunks += u64::from(entry.phase == Phase::Chunk && entry.num_computed_tokens > 0);
        coverage.hits += u64::from(entry.phase.is_admission() && entry.num_computed_tokens > 0);
        coverage.drafts += u64::from(entry.drafts > 0);
        let copied = output
            .copies
            .iter()
            .find(|copy| copy.id == id)
            .map_or(0, |copy| copy.tokens.min(entry.num_computed_tokens));
        self.pools[rank].run(
            account,
            entry,
            copied,
            output.page_ids.get(index).map_or(&[], Vec::as_slice),
            terms,
            coverage,
        )
    }

    fn check_bucket(
        &self,
        rank: usize,
        output: &SchedulerOutput,
        terms: &Terms<'_>,
    ) -> Result<(), Fault> {
        if terms.checks(Invariant::Bucket) && output.suggested_bucket.is_some() {
            let running = self
                .accounts
                .values()
                .filter(|account| account.state == State::Running && account.rank == rank)
                .count();
            let expected = terms
                .contract
                .row_buckets
                .iter()
                .copied()
                .filter(|&rows| rows as usize >= running)
                .min();
            let given = output.suggested_bucket;
            ensure!(
                given == expected,
                Bucket,
                "the bucket for {running} running requests is {given:?}, not {expected:?}"
            );
        }
        Ok(())
    }
}
