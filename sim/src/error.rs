//! Why a run can fail.

use crate::{Invariant, Nanos, RequestId};

/// A policy broke an invariant that no run can go on without.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("the policy broke `{}` on replica {replica} at {:.6} s: {}", fault.invariant, at.as_secs(), fault.explanation)]
pub struct RunError {
    /// Its number in the fleet.
    pub replica: u32,
    /// Counted from the start of the run.
    pub at: Nanos,
    /// What went wrong.
    pub fault: Fault,
}

/// A broken invariant, with the facts of the case.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Fault {
    /// Its name appears in the error's message.
    pub invariant: Invariant,
    /// What happened, in words.
    pub explanation: String,
}

impl Fault {
    /// The requests that its explanation names, in that order.
    pub fn requests(&self) -> Vec<RequestId> {
        let mut requests = Vec::new();
        let mut follows_noun = false;
        let words = self.explanation.split([' ', ',']);
        for word in words.filter(|word| !word.is_empty()) {
            match word.parse() {
                Ok(id) if follows_noun => requests.push(id),
                _ => follows_noun = matches!(word, "request" | "requests:"),
            }
        }
        requests
    }

    /// A lack of progress, naming the first few of the requests that are `stuck`.
    pub(crate) fn stuck(invariant: Invariant, reason: &str, mut stuck: Vec<RequestId>) -> Self {
        const NAMED: usize = 8;
        stuck.sort_unstable();
        let first_few: Vec<_> = stuck.iter().take(NAMED).map(u32::to_string).collect();
        let mut names = first_few.join(", ");
        if stuck.len() > NAMED {
            names += &format!(" and {} more", stuck.len() - NAMED);
        }
        Self {
            invariant,
            explanation: format!("{reason}; ids of the stuck requests: {names}"),
        }
    }
}
