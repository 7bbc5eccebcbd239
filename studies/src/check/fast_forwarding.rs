//! Running a case with and without fast-forwarding, and finding the step where the two first
//! differ.

use std::fmt;

use dryserve_sim::check::{compare_fast_forwarded, fast_forwarding_error};
use dryserve_sim::{Detail, Launch, Nanos, Observer, RequestId, RunError};

use crate::case::Replay;

/// Fails if fast-forwarding changes the result of a case.
pub(super) fn check_fast_forwarding(replay: &Replay) -> Result<(), RunError> {
    let mut plain = WorkLog::new(Detail::Steps);
    let plain_result = replay.run_timed(&mut [&mut plain])?;
    let fast_result = replay.run_timed(&mut []);
    let Err(error) = compare_fast_forwarded(&plain_result, &fast_result) else {
        return Ok(());
    };

    // An observer of loads sees the steps that are fast-forwarded too.
    let mut fast = WorkLog::new(Detail::Loads);
    if fast_result.is_err() || replay.run_timed(&mut [&mut fast]).is_err() {
        return Err(error);
    }
    let mut pairs = plain.steps.iter().zip(&fast.steps);
    let Some(index) = pairs.position(|(plain, fast)| plain.work != fast.work) else {
        return Err(error);
    };
    let difference = format!(
        "it {} without fast-forwarding, but {} with it",
        plain.steps[index].work, fast.steps[index].work
    );

    // Reports number steps by the case's step counter, on which an empty step takes time too.
    let mut counted = WorkLog::new(Detail::Steps);
    replay.run(&mut [&mut counted])?;
    let at = counted.steps.get(index).map_or(error.at, |step| step.at);
    Err(fast_forwarding_error(0, at, &difference))
}

/// Notes what each step does.
struct WorkLog {
    detail: Detail,
    steps: Vec<LoggedStep>,
}

impl WorkLog {
    fn new(detail: Detail) -> Self {
        Self {
            detail,
            steps: Vec::new(),
        }
    }
}

struct LoggedStep {
    at: Nanos,
    work: StepWork,
}

/// What all ranks do in one step.
#[derive(Default, PartialEq)]
struct StepWork {
    tokens: u64,
    requests: usize,
    preempted: Vec<RequestId>,
}

impl Observer for WorkLog {
    fn detail(&self) -> Detail {
        self.detail
    }

    fn on_schedule(&mut self, launch: &Launch<'_>) {
        let mut work = StepWork::default();
        for output in launch.outputs {
            work.tokens += u64::from(output.total_num_scheduled_tokens);
            work.requests += output.requests();
            work.preempted.extend(&output.preempted_req_ids);
        }
        self.steps.push(LoggedStep {
            at: launch.at,
            work,
        });
    }
}

impl fmt::Display for StepWork {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(id) = self.preempted.first() {
            write!(f, "preempts request {id} and ")?;
        }
        match (self.tokens, self.requests) {
            (0, _) => write!(f, "schedules nothing"),
            (1, _) => write!(f, "schedules 1 token"),
            (tokens, 1) => write!(f, "schedules {tokens} tokens of 1 request"),
            (tokens, requests) => write!(f, "schedules {tokens} tokens of {requests} requests"),
        }
    }
}
