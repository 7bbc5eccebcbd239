//! Requests that a policy rejected or dropped although it could have served them.

use dryserve_sim::check::Contract;
use dryserve_sim::{
    Fault, Invariant, Outcome, Record, Rejection, Request, RunError, RunResult, Workload,
};

/// Fails on the first such request, unless the policy declares admission control.
pub(super) fn check_drops(
    workload: &Workload,
    result: &RunResult,
    contract: &Contract,
) -> Result<(), RunError> {
    if contract.admission_control {
        return Ok(());
    }
    let needless = (0..result.records.len())
        .filter(|&id| could_be_served(&workload.requests[id], &result.records[id], contract));
    let Some(id) = needless.min_by_key(|&id| result.records[id].end) else {
        return Ok(());
    };
    let request = &workload.requests[id];
    let record = &result.records[id];
    let what = match record.outcome {
        Outcome::Rejected(Rejection::Policy) => format!(
            "is rejected, because `output_room` does not allow its {} output tokens",
            request.output_len
        ),
        Outcome::Rejected(reason) => format!("is rejected ({reason})"),
        _ => format!(
            "is dropped after {} of its {} output tokens",
            record.output_tokens, request.output_len
        ),
    };
    let explanation = format!(
        "request {id} {what}, although it fits the KV cache. If the policy sheds load on purpose, \
         declare `admission_control`"
    );
    let fault = Fault {
        invariant: Invariant::NoNeedlessDrops,
        explanation,
    };
    Err(RunError {
        replica: record.replica.into(),
        at: record.end,
        fault,
    })
}

fn could_be_served(request: &Request, record: &Record, contract: &Contract) -> bool {
    match record.outcome {
        Outcome::Dropped | Outcome::Rejected(Rejection::Policy | Rejection::QueueFull) => true,
        // Without chunking, a request that was preempted must compute its output again too.
        Outcome::Rejected(Rejection::TokenBudget) => {
            let tokens = request.prompt_len + record.output_tokens;
            contract.token_budget.is_none_or(|budget| tokens <= budget)
        }
        _ => false,
    }
}
