//! Whether fast-forwarding changed the result of a run.

use crate::{Fault, Invariant, Nanos, Outcome, Record, RunError, RunResult};

/// Compares a run that took every step with the same run fast-forwarded.
///
/// Runs that were stopped early are compared on the requests that both have ended.
pub fn compare_fast_forwarded(
    plain: &RunResult,
    fast: &Result<RunResult, RunError>,
) -> Result<(), RunError> {
    let fast = match fast {
        Ok(fast) => fast,
        Err(error) => {
            let mut error = error.clone();
            error.fault.explanation += ", but only with fast-forwarding";
            error.fault.invariant = Invariant::FastForwarding;
            return Err(error);
        }
    };
    let differing = (0..plain.records.len()).filter(|&id| {
        let records = [plain.records[id], fast.records[id]];
        records[0] != records[1] && records.iter().all(|r| r.outcome != Outcome::Unfinished)
    });
    if let Some(id) = differing.min_by_key(|&id| plain.records[id].end) {
        let record = &plain.records[id];
        let difference = format!("request {id} {}", describe(record, &fast.records[id]));
        return Err(fast_forwarding_error(
            record.replica.into(),
            record.end,
            &difference,
        ));
    }
    let are_whole = !plain.stopped_early && !fast.stopped_early;
    if are_whole && (plain.totals != fast.totals || plain.itl != fast.itl) {
        let end = plain
            .records
            .iter()
            .map(|record| record.end)
            .max()
            .unwrap_or(Nanos::ZERO);
        return Err(fast_forwarding_error(
            0,
            end,
            "its batches differ with and without fast-forwarding",
        ));
    }
    Ok(())
}

/// The violation for a `difference` between the two runs, with its cure.
pub fn fast_forwarding_error(replica: u32, at: Nanos, difference: &str) -> RunError {
    let explanation = format!(
        "{difference}. `repeats` must count only passes that would build the same batch, and \
         `skip` must change the policy's state as those passes would"
    );
    RunError {
        replica,
        at,
        fault: Fault {
            invariant: Invariant::FastForwarding,
            explanation,
        },
    }
}

/// The most telling way in which two records of one request differ.
fn describe(plain: &Record, fast: &Record) -> String {
    let both = |what: &str, of: fn(&Record) -> String| {
        format!(
            "{what} {} without fast-forwarding, and {} with it",
            of(plain),
            of(fast)
        )
    };
    if plain.outcome != fast.outcome {
        both("has the outcome", |record| {
            format!("`{}`", record.outcome.name())
        })
    } else if plain.preemptions != fast.preemptions {
        both("has a preemption count of", |record| {
            record.preemptions.to_string()
        })
    } else if plain.end != fast.end {
        both("ends at", |record| {
            format!("{:.3} ms", record.end.as_millis())
        })
    } else if plain.first_token != fast.first_token {
        both("has its first token at", |record| {
            format!("{:.3} ms", record.first_token.as_millis())
        })
    } else {
        "is served differently with fast-forwarding".to_owned()
    }
}
