//! Decisions that span the ranks of a replica.

use std::collections::VecDeque;

use crate::fast_forward::FastForwardCoordinator;
use crate::kv::KvCache;
use crate::{Nanos, Sequence, Slot, Status};

/// Gives requests to ranks, and may hold back every rank's prefills.
#[allow(unused_variables)]
pub trait Coordinator {
    /// Assigns queued requests to ranks at the start of a pass. Those left stay queued.
    fn route(&mut self, routing: &mut Routing<'_>);

    /// Whether the queue is in order of priority, and only then of arrival.
    fn queues_by_priority(&self) -> bool {
        false
    }

    /// Whether prefills may run in this pass, given each rank's proposal.
    fn gate(&mut self, proposals: &[Proposal]) -> bool {
        true
    }

    /// The time until which the loop blocks before a pass, given how many requests are queued.
    fn hold_until(&mut self, now: Nanos, queued: usize) -> Nanos {
        now
    }

    /// Its side of [fast-forwarding](crate::fast_forward). Without one, no step is skipped.
    fn fast_forward(&mut self) -> Option<&mut dyn FastForwardCoordinator> {
        None
    }
}

/// The size of the batch that a rank would run.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Proposal {
    /// Requests in prefill, which TensorRT-LLM calls the context phase.
    pub context_requests: u32,
    /// The tokens that those would compute in this step.
    pub context_tokens: u32,
    /// Requests that decode.
    pub generation_requests: u32,
}

/// The unfinished requests of one rank.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct RankLoad {
    /// Waiting and running together.
    pub requests: u32,
    /// Those that hold pages.
    pub running: u32,
    /// The prompt tokens of all of them.
    pub prompt_tokens: u64,
}

impl RankLoad {
    /// Ends one of the rank's requests, and releases its pages.
    pub(super) fn end(&mut self, sequence: &mut Sequence, cache: &mut impl KvCache) {
        if sequence.status.is_running() {
            cache.retire(sequence);
            self.running -= 1;
        }
        self.requests -= 1;
        self.prompt_tokens -= u64::from(sequence.prompt_len);
        sequence.reset(Status::Finished);
    }
}

/// The coordinator's choice of a rank for one request.
#[derive(Debug, Clone, Copy)]
pub(super) struct Assignment {
    pub slot: Slot,
    pub rank: usize,
}

/// The requests that have no rank yet.
#[derive(Debug)]
pub struct Routing<'a> {
    pub(super) queue: &'a mut VecDeque<Slot>,
    pub(super) sequences: &'a [Sequence],
    pub(super) loads: &'a mut [RankLoad],
    pub(super) assignments: &'a mut Vec<Assignment>,
}

impl<'a> Routing<'a> {
    /// Takes the request at the front of the queue. It must then be assigned.
    pub fn pop(&mut self) -> Option<&'a Sequence> {
        let slot = self.queue.pop_front()?;
        Some(&self.sequences[slot.index()])
    }

    /// How many requests are still queued.
    pub fn queued(&self) -> usize {
        self.queue.len()
    }

    /// Each rank's load, with the assignments so far.
    pub fn loads(&self) -> &[RankLoad] {
        self.loads
    }

    /// Gives a request to a rank, for good.
    pub fn assign(&mut self, sequence: &Sequence, rank: usize) {
        self.loads[rank].requests += 1;
        self.loads[rank].prompt_tokens += u64::from(sequence.prompt_len);
        self.assignments.push(Assignment {
            slot: sequence.slot,
            rank,
        });
    }
}

/// Gives each request at once to the rank that has the fewest.
#[derive(Debug, Clone, Copy, Default)]
pub struct FewestRequests;

impl Coordinator for FewestRequests {
    fn route(&mut self, routing: &mut Routing<'_>) {
        while let Some(sequence) = routing.pop() {
            let loads = routing.loads();
            let rank = (0..loads.len()).min_by_key(|&rank| loads[rank].requests);
            routing.assign(sequence, rank.unwrap_or(0));
        }
    }

    #[inline]
    fn fast_forward(&mut self) -> Option<&mut dyn FastForwardCoordinator> {
        Some(self)
    }
}

impl FastForwardCoordinator for FewestRequests {}
