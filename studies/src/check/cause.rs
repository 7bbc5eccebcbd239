//! The earlier event that led to a violation, which may lie far before the step that shows it.

use dryserve_sim::{Fault, Invariant, RequestId};

use crate::case::{Case, Line};

/// An event, in words, and the step of the line that shows it.
pub(super) struct Cause {
    pub step: u64,
    pub words: String,
}

/// What last happened to the requests that `fault` names, in the `lines` up to its `step`.
pub(super) fn find_cause(fault: &Fault, case: &Case, lines: &[Line], step: u64) -> Option<Cause> {
    let requests = fault.requests();
    if let Some(cause) = requests
        .iter()
        .find_map(|&id| preemption_or_end(id, lines, step))
    {
        return Some(cause);
    }
    if !matches!(fault.invariant, Invariant::NoDeadlock | Invariant::NoIdling) {
        return None;
    }
    let id = *requests.first()?;
    if let Some(line) = lines
        .iter()
        .rfind(|line| line.step < step && runs(id, line))
    {
        let words = format!(
            "request {id} last ran at step {}, and holds pages",
            line.step
        );
        return Some(Cause {
            step: line.step,
            words,
        });
    }
    let arrival = u64::from(case.requests.get(id as usize)?.arrival_step);
    let words = format!("request {id} arrived at step {arrival}, and was not admitted");
    Some(Cause {
        step: arrival,
        words,
    })
}

/// The latest preemption of a request, or its end if it was scheduled after that.
fn preemption_or_end(id: RequestId, lines: &[Line], step: u64) -> Option<Cause> {
    let ended = lines.iter().find(|line| line.finished.contains(&id));
    if let Some(ended) = ended.filter(|ended| ended.step < step) {
        let words = format!("request {id} was reported finished at step {}", ended.step);
        return Some(Cause {
            step: ended.step,
            words,
        });
    }
    let preempted = lines
        .iter()
        .rfind(|line| line.preempted.contains(&id))?
        .step;
    let resumed = lines
        .iter()
        .find(|line| line.step >= preempted && runs(id, line));
    let sequel = match resumed {
        Some(line) => format!("resumed at step {}", line.step),
        None => "has not run since".to_owned(),
    };
    let words = format!("request {id} was preempted at step {preempted}, and {sequel}");
    Some(Cause {
        step: preempted,
        words,
    })
}

fn runs(id: RequestId, line: &Line) -> bool {
    line.scheduled.iter().any(|&(other, _)| other == id)
}
