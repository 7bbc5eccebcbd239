//! The invariants of a batch's size, and of each entry against what its request did before.

use super::account::{Account, AccountState};
use super::terms::Terms;
use crate::{Fault, Invariant, Phase, RequestId, Scheduled, SchedulerOutput};

/// Checks a batch's size, and how many requests are `running` once it is admitted.
pub(super) fn check_budget(
    output: &SchedulerOutput,
    running: u32,
    terms: &Terms<'_>,
) -> Result<(), Fault> {
    let sum: u64 = output
        .scheduled
        .iter()
        .map(|entry| u64::from(entry.tokens))
        .sum();
    let total = output.total_num_scheduled_tokens;
    ensure!(
        sum == u64::from(total),
        TotalTokens,
        "the total is {total}, but the requests' tokens add up to {sum}"
    );
    terms
        .contract
        .check_limits(total, output.scheduled.len(), running)
}

/// Checks that an entry follows from what the request did before.
pub(super) fn check_phase(
    account: &mut Account,
    entry: &Scheduled,
    rank: usize,
    terms: &Terms<'_>,
) -> Result<(), Fault> {
    let id = entry.id;
    let start = entry.num_computed_tokens;
    let is_new = entry.phase == Phase::New;
    let is_resumed = entry.phase == Phase::Resumed;
    ensure!(
        account.state != AccountState::New || is_new,
        NewOnce,
        "request {id} runs without being announced as new"
    );
    ensure!(
        account.state == AccountState::New || !is_new,
        NewOnce,
        "request {id} is announced as new again"
    );
    ensure!(
        account.state != AccountState::Preempted || is_resumed,
        ResumedFlag,
        "request {id} was preempted, but is not marked as resumed"
    );
    ensure!(
        account.state == AccountState::Preempted || !is_resumed,
        ResumedFlag,
        "request {id} is marked as resumed, but was not preempted"
    );
    if account.state == AccountState::Running {
        let expected = if terms.contract.recomputes {
            0
        } else {
            account.computed
        };
        let follows = start <= expected && expected - start <= account.unverified_drafts;
        ensure!(
            follows,
            ComputedTokens,
            "request {id} goes on from token {start}, but has computed {expected}"
        );
        ensure!(
            rank == account.rank,
            ComputedTokens,
            "request {id} runs on rank {rank}, but its KV is on rank {}",
            account.rank
        );
        account.unverified_drafts -= expected - start;
    }
    Ok(())
}

/// Checks an entry's token counts, and returns the most output tokens that it can yield.
pub(super) fn check_tokens(
    account: &Account,
    entry: &Scheduled,
    terms: &Terms<'_>,
) -> Result<u32, Fault> {
    let id = entry.id;
    let drafts = u32::from(entry.drafts);
    let contract = &terms.contract;
    ensure!(
        entry.tokens > 0,
        NoZeroTokens,
        "request {id} is scheduled with no tokens"
    );
    let end = entry.num_computed_tokens.saturating_add(entry.tokens);
    let limit = contract.max_model_len.unwrap_or(u32::MAX);
    ensure!(
        end <= limit,
        ContextLimit,
        "request {id} runs to token {end}, and the context limit is {limit}"
    );
    if !terms.checks(Invariant::KnownTokens) {
        return Ok(0);
    }
    let most = contract
        .max_drafts
        .unwrap_or(u32::MAX)
        .min(entry.tokens - 1);
    ensure!(
        drafts <= most,
        Drafts,
        "request {id} has {drafts} drafts, and can have at most {most}"
    );
    let known = account.known_tokens(contract);
    ensure!(
        end - drafts <= known,
        KnownTokens,
        "request {id} runs to token {}, but only {known} are known",
        end - drafts
    );
    ensure!(
        drafts == 0 || end - drafts == known,
        Drafts,
        "request {id} has drafts before its last known token"
    );
    Ok(if end >= known { 1 + drafts } else { 0 })
}

/// An entry of a batch in flight.
#[derive(Debug, Clone, Copy)]
pub(super) struct EntryInFlight {
    pub id: RequestId,
    pub tokens: u32,
    /// The most output tokens that it can yield: 0 for a prefill chunk that is not the last.
    pub most_output: u32,
    /// The request's admissions so far, when the entry was scheduled.
    pub admissions: u32,
}

impl EntryInFlight {
    /// Whether its request has not been preempted since.
    pub(super) fn is_current(&self, account: &Account) -> bool {
        account.admissions == self.admissions && account.state == AccountState::Running
    }
}

/// Checks that an entry of an open request yields as many `tokens` as it must, and no more.
pub(super) fn check_result(
    account: &Account,
    entry: &EntryInFlight,
    tokens: u32,
    terms: &Terms<'_>,
) -> Result<(), Fault> {
    let id = entry.id;
    let most = entry
        .most_output
        .min(account.output_len - account.generated);
    ensure!(
        tokens <= most,
        OutputConserved,
        "request {id} gets {tokens} tokens from a step that can give it {most}"
    );
    let is_readmitted = account.admissions != entry.admissions;
    let is_discarded = !entry.is_current(account) && terms.contract.discards_preempted_output;
    ensure!(
        tokens > 0 || entry.most_output == 0 || is_readmitted || is_discarded,
        OutputConserved,
        "request {id} reached its last token, but gets no new one"
    );
    ensure!(
        tokens == 0 || !is_readmitted,
        OutputConserved,
        "request {id} gets a token that it is already computing again"
    );
    Ok(())
}
