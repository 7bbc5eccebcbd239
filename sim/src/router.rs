//! Choosing a replica for each request.

use crate::{Corpus, Nanos, RequestId, Text};

/// Spreads requests over the replicas of a fleet.
pub trait Router {
    /// The index in `replicas`, which is never empty, of the one that gets `request`.
    fn route(&mut self, request: &Routed<'_>, replicas: &[ReplicaLoad]) -> usize;

    /// Whether it reads the loads. If not, they are stale and replicas run ahead of each other.
    fn reads_load(&self) -> bool {
        true
    }

    /// The indexes of the only two loads that it will read for the next request, among so many
    /// replicas. If it can always tell, the others are left to run later.
    fn candidates(&self, _replicas: usize) -> Option<[usize; 2]> {
        None
    }
}

/// A request as a router sees it.
#[derive(Debug, Clone, Copy)]
pub struct Routed<'a> {
    /// Its position in the workload.
    pub id: RequestId,
    /// Counted from the start of the run.
    pub now: Nanos,
    /// Compare it with earlier prompts through `corpus`.
    pub prompt: Text,
    /// The text that the prompt is part of.
    pub corpus: &'a Corpus,
    /// Its conversation, or 0.
    pub session: u32,
}

/// What a router knows of one replica: the requests that it sent there and that are still open.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ReplicaLoad {
    /// Its number in the fleet. That differs from its index once replicas have come and gone.
    pub replica: u32,
    /// Waiting and running together.
    pub requests: u32,
}

/// Each replica in turn.
#[derive(Debug, Clone, Default)]
pub struct RoundRobin {
    routed: usize,
}

impl Router for RoundRobin {
    fn route(&mut self, _: &Routed<'_>, replicas: &[ReplicaLoad]) -> usize {
        let index = self.routed % replicas.len();
        self.routed += 1;
        index
    }

    fn reads_load(&self) -> bool {
        false
    }
}
