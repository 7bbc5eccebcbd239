//! The earlier event that led to a violation, which may lie far before the step that shows it.

use dryserve_sim::{Fault, Invariant, RequestId};

use crate::case::{Case, RecordedStep};

/// An event, in description, and the step of the line that shows it.
pub(super) struct Cause {
    pub step: u64,
    pub description: String,
}

/// What last happened to the requests that `fault` names, in the `lines` up to its `step`.
pub(super) fn find_cause(
    fault: &Fault,
    case: &Case,
    lines: &[RecordedStep],
    step: u64,
) -> Option<Cause> {
    let requests = fault.requests();
    for &id in &requests {
        if let Some(cause) = preemption_or_end(id, lines, step) {
            return Some(cause);
        }
    }
    if !matches!(fault.invariant, Invariant::NoDeadlock | Invariant::NoIdling) {
        return None;
    }
    let id = *requests.first()?;
    let last_batch = lines
        .iter()
        .rfind(|line| line.step < step && line.schedules(id));
    if let Some(line) = last_batch {
        let description = format!(
            "request {id} last ran at step {}, and holds KV cache blocks",
            line.step
        );
        return Some(Cause {
            step: line.step,
            description,
        });
    }
    let arrival = u64::from(case.requests.get(id as usize)?.arrival_step);
    let description = format!("request {id} arrived at step {arrival}, and was not admitted");
    Some(Cause {
        step: arrival,
        description,
    })
}

/// The latest preemption of a request, or its end if it was scheduled after that.
fn preemption_or_end(id: RequestId, lines: &[RecordedStep], step: u64) -> Option<Cause> {
    let ended = lines.iter().find(|line| line.finished.contains(&id));
    if let Some(ended) = ended
        && ended.step < step
    {
        let description = format!("request {id} was reported finished at step {}", ended.step);
        return Some(Cause {
            step: ended.step,
            description,
        });
    }
    let preempted = lines
        .iter()
        .rfind(|line| line.preempted.contains(&id))?
        .step;
    let resumed = lines
        .iter()
        .find(|line| line.step >= preempted && line.schedules(id));
    let sequel = match resumed {
        Some(line) => format!("resumed at step {}", line.step),
        None => "has not run since".to_owned(),
    };
    let description = format!("request {id} was preempted at step {preempted}, and {sequel}");
    Some(Cause {
        step: preempted,
        description,
    })
}
