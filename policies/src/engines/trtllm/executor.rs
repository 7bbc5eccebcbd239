//! What the executor's loop decides for all ranks: activation, routing, and withholding context.

use std::cmp::Reverse;

use dryserve_sim::fast_forward::FastForwardCoordinator;
use dryserve_sim::{Coordinator, Nanos, Proposal, RankLoad, Routing};

#[derive(Debug, Clone, Copy)]
pub struct Balance {
    pub timeout_iters: u32,
    pub batching_wait_iters: u32,
}

#[derive(Debug, Clone, Copy)]
pub struct ExecutorRules {
    pub max_batch_size: u32,
    /// Whether the most urgent request becomes active first. Active ones keep their order.
    pub by_priority: bool,
    /// How long each fetch waits for a full batch of arrivals.
    pub fetch_wait: Nanos,
    /// Batch waiting withholds a batch of fewer than `wait_tokens` for up to `wait_iters`.
    pub wait_iters: u32,
    pub wait_tokens: f64,
    pub balance: Option<Balance>,
    /// Whether routing counts the prompts of active requests, or starts from nothing each time.
    pub routes_by_active_load: bool,
}

#[derive(Debug)]
pub struct Executor {
    rules: ExecutorRules,
    fetch_deadline: Option<Nanos>,
    /// Requests that earlier fetches left queued.
    left_queued: usize,
    /// Iterations in which context has been withheld to fill a batch.
    batching_waits: u32,
    /// Iterations in which some rank has had no context. It runs on even when none has any.
    balance_waits: u32,
}

impl Executor {
    pub fn new(rules: ExecutorRules) -> Self {
        Self {
            rules,
            fetch_deadline: None,
            left_queued: 0,
            batching_waits: 0,
            balance_waits: 0,
        }
    }

    fn batch_waiting(&mut self, proposal: &Proposal) -> bool {
        if proposal.context_requests == 0 || proposal.generation_requests == 0 {
            return true;
        }
        let tokens = f64::from(proposal.context_tokens) + f64::from(proposal.generation_requests);
        self.wait_if(self.batching_waits < self.rules.wait_iters && tokens < self.rules.wait_tokens)
    }

    fn adp_balance(&mut self, balance: Balance, proposals: &[Proposal]) -> bool {
        let ready = proposals.iter().all(|rank| {
            rank.context_requests > 0 && rank.generation_requests < self.rules.max_batch_size
        });
        // A rank that proposes nothing runs a dummy, which counts as generation.
        let busy = proposals
            .iter()
            .all(|rank| rank.generation_requests > 0 || rank.context_requests == 0);
        if ready {
            self.balance_waits = 0;
            return !busy || self.wait_if(self.batching_waits < balance.batching_wait_iters);
        }
        let runs = self.balance_waits + 1 >= balance.timeout_iters || !busy;
        self.balance_waits = if runs { 0 } else { self.balance_waits + 1 };
        runs
    }

    /// Counts one more wait, or ends the waiting. Returns whether context runs.
    fn wait_if(&mut self, waits: bool) -> bool {
        self.batching_waits = if waits { self.batching_waits + 1 } else { 0 };
        !waits
    }
}

impl Coordinator for Executor {
    fn route(&mut self, routing: &mut Routing<'_>) {
        let (ranks, most) = (routing.loads().len(), self.rules.max_batch_size);
        let active: usize = routing
            .loads()
            .iter()
            .map(|load| load.requests as usize)
            .sum();
        let mut activated: Vec<_> = std::iter::from_fn(|| routing.pop())
            .take(ranks * most as usize - active)
            .collect();
        self.left_queued = routing.queued();
        if ranks > 1 {
            activated.sort_by_key(|sequence| Reverse(sequence.prompt_len));
        }
        let fullest = routing
            .loads()
            .iter()
            .map(|load| load.requests)
            .max()
            .unwrap_or(0);
        let target = ((active + activated.len()).div_ceil(ranks) as u32)
            .max(fullest)
            .min(most);
        let forgotten: Vec<_> = if self.rules.routes_by_active_load {
            Vec::new()
        } else {
            routing.loads().to_vec()
        };
        for sequence in activated {
            let open = routing
                .loads()
                .iter()
                .enumerate()
                .filter(|(_, load)| load.requests < target);
            let weight = |&(rank, load): &(usize, &RankLoad)| {
                (
                    load.prompt_tokens - forgotten.get(rank).map_or(0, |old| old.prompt_tokens),
                    load.requests,
                )
            };
            routing.assign(
                sequence,
                open.min_by_key(weight).map_or(0, |(rank, _)| rank),
            );
        }
    }

    fn queues_by_priority(&self) -> bool {
        self.rules.by_priority
    }

    fn gate(&mut self, proposals: &[Proposal]) -> bool {
        match (self.rules.balance, proposals) {
            (Some(balance), _) => self.adp_balance(balance, proposals),
            (None, [only]) => self.batch_waiting(only),
            (None, _) => true,
        }
    }

    fn hold_until(&mut self, now: Nanos, queued: usize) -> Nanos {
        let deadline = self
            .fetch_deadline
            .take()
            .unwrap_or(now + self.rules.fetch_wait);
        self.left_queued = self.left_queued.min(queued);
        let waits =
            now < deadline && queued - self.left_queued < self.rules.max_batch_size as usize;
        self.fetch_deadline = waits.then_some(deadline);
        self.fetch_deadline.unwrap_or(now)
    }

    fn fast_forward(&mut self) -> Option<&mut dyn FastForwardCoordinator> {
        Some(self)
    }
}

impl FastForwardCoordinator for Executor {
    fn repeats(&self) -> u32 {
        if self.rules.fetch_wait == Nanos::ZERO {
            u32::MAX
        } else {
            0
        }
    }

    fn skip(&mut self, passes: u32) {
        if let Some(balance) = self.rules.balance {
            self.balance_waits = (self.balance_waits + passes) % balance.timeout_iters.max(1);
        }
    }
}
