//! The invariants of a batch's size, and of each entry against what its request did before.

use super::Terms;
use super::ledger::{Account, State};
use crate::{Fault, Invariant, Phase, Scheduled, SchedulerOutput};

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
    let (total, requests) = (output.total_num_scheduled_tokens, output.scheduled.len());
    ensure!(
        sum == u64::from(total),
        TotalTokens,
        "the total is {total}, but the requests' tokens add up to {sum}"
    );
    terms.contract.check_limits(total, requests, running)
}

/// Checks that an entry follows from what the request did before.
pub(super) fn check_phase(
    account: &mut Account,
    entry: &Scheduled,
    rank: usize,
    terms: &Terms<'_>,
) -> Result<(), Fault> {
    let (id, start) = (entry.id, entry.num_computed_tokens);
    let (is_new, is_resumed) = (entry.phase == Phase::New, entry.phase == Phase::Resumed);
    ensure!(
        account.state != State::New || is_new,
        NewOnce,
        "request {id} runs without being announced as new"
    );
    ensure!(
        account.state == State::New || !is_new,
        NewOnce,
        "request {id} is announced as new again"
    );
    ensure!(
        account.state != State::Preempted || is_resumed,
        ResumedFlag,
        "request {id} was preempted, but is not marked as resumed"
    );
    ensure!(
        account.state == State::Preempted || !is_resumed,
        ResumedFlag,
        "request {id} is marked as resumed, but was not preempted"
    );
    if account.state == State::Running {
        let expected = if terms.contract.recomputes {
            0
        } else {
            account.computed
        };
        let follows = start <= expected && expected - start <= account.unverified;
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
        account.unverified -= expected - start;
    }
    Ok(())
}

/// Checks an entry's token counts, and returns the most output tokens that it can yield.
pub(super) fn check_tokens(
    account: &Account,
    entry: &Scheduled,
    terms: &Terms<'_>,
) -> Result<u32, Fault> {
    let (id, drafts, contract) = (entry.id, u32::from(entry.drafts), &terms.contract);
    ensure!(
        entry.tokens > 0,
        NoZeroTokens,
        "request {id} is scheduled with no tokens"
    );
    let (end, limit) = (
        entry.num_computed_tokens.saturating_add(entry.tokens),
        contract.max_model_len.unwrap_or(u32::MAX),
    );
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
    let known = account.prompt_len
        + account.generated
        + if contract.overlap {
            account.promised
        } else {
            0
        };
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
