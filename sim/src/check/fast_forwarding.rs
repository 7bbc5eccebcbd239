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
    let differs = |&id: &usize| {
        let pair = [plain.records[id], fast.records[id]];
        let both_ended = pair
            .iter()
            .all(|record| record.outcome != Outcome::Unfinished);
        both_ended && pair[0] != pair[1]
    };
    let differing = (0..plain.records.len()).filter(differs);
    if let Some(id) = differing.min_by_key(|&id| plain.records[id].end) {
        let record = &plain.records[id];
        let replica = record.replica.into();
        let difference = format!("request {id} {}", describe(record, &fast.records[id]));
        return Err(fast_forwarding_error(replica, record.end, &difference));
    }
    let both_finished = !plain.stopped_early && !fast.stopped_early;
    if both_finished && (plain.totals != fast.totals || plain.itl != fast.itl) {
        let ends = plain.records.iter().map(|record| record.end);
        let end = ends.max().unwrap_or(Nanos::ZERO);
        let difference = "its batches differ with and without fast-forwarding";
        return Err(fast_forwarding_error(0, end, difference));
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
    let both = |what: &str, without: String, with: String| {
        format!("{what} {without} without fast-forwarding, and {with} with it")
    };
    let quoted = |outcome: Outcome| format!("`{}`", outcome.name());
    let millis = |time: Nanos| format!("{:.3} ms", time.as_millis());
    if plain.outcome != fast.outcome {
        both(
            "has the outcome",
            quoted(plain.outcome),
            quoted(fast.outcome),
        )
    } else if plain.preemptions != fast.preemptions {
        let without = plain.preemptions.to_string();
        both(
            "has a preemption count of",
            without,
            fast.preemptions.to_string(),
        )
    } else if plain.end != fast.end {
        both("ends at", millis(plain.end), millis(fast.end))
    } else if plain.first_token != fast.first_token {
        let without = millis(plain.first_token);
        both("has its first token at", without, millis(fast.first_token))
    } else {
        "is served differently with fast-forwarding".to_owned()
    }
}
