//! One rank's iteration: propose a batch, and allocate it once the executor has had its say.

use dryserve_sim::fast_forward::OptIn;
use dryserve_sim::kv::BlockCache;
use dryserve_sim::{
    Outcome, Policy, Proposal, Rejection, Sequence, Slot, Status, Step, remove_slot,
};

use super::capacity::{Capacity, CapacityPolicy, blocks_to_completion};
use super::micro_batch::{Chunking, MicroBatch};

#[derive(Debug, Clone, Copy)]
pub struct Rules {
    pub capacity: CapacityPolicy,
    pub chunking: Option<Chunking>,
    pub chunk_unit: u32,
    pub max_num_tokens: u32,
    pub max_model_len: u32,
    /// Whether the schedulers count prefix hits, and foresee an end by length.
    pub is_2026: bool,
    pub breaks_deadlocks: bool,
}

impl Rules {
    /// 1 if a generating request runs in this iteration, and 0 if it waits for a batch in flight.
    #[inline]
    pub fn decode_tokens(&self, sequence: &Sequence) -> u32 {
        if self.is_2026 && sequence.is_ending() {
            0
        } else {
            sequence.pending()
        }
    }
}

#[derive(Debug)]
pub struct Rank {
    rules: Rules,
    /// In order of activation, whether or not they hold blocks.
    active: Vec<Slot>,
    capacity: Capacity,
    batch: MicroBatch,
    /// Whether the next iteration will decide as the last did.
    settled: bool,
}

impl Rank {
    pub fn new(rules: Rules) -> Self {
        Self {
            rules,
            active: Vec::new(),
            capacity: Capacity::default(),
            batch: MicroBatch::default(),
            settled: false,
        }
    }
}

impl Policy for Rank {
    fn add(&mut self, sequence: &Sequence) {
        self.active.push(sequence.slot);
    }

    fn remove(&mut self, sequence: &Sequence, cache: &mut BlockCache) {
        remove_slot(&mut self.active, sequence.slot);
        store_for_reuse(sequence, cache);
    }

    fn propose(&mut self, step: &mut Step<'_>) -> Proposal {
        loop {
            self.capacity.run(&self.rules, &self.active, step);
            self.batch.run(&self.rules, &self.capacity.accepted, step);
            let Some(slot) = self.batch.too_long.take() else {
                break;
            };
            remove_slot(&mut self.active, slot);
            step.drop_request(slot, Outcome::Rejected(Rejection::TokenBudget));
        }
        let (contexts, generations) = (&self.batch.contexts, &self.batch.generations);
        // A context request that lacks blocks goes on lacking them, unless its hit changes.
        self.settled =
            self.capacity.accepted.len() == generations.len() && !self.capacity.has_evictable_hit;
        let tokens = contexts.iter().map(|context| {
            if self.rules.is_2026 {
                context.tokens
            } else {
                step[context.slot].tokens()
            }
        });
        Proposal {
            context_requests: contexts.len() as u32,
            context_tokens: tokens.fold(0, u32::saturating_add),
            generation_requests: generations.len() as u32,
        }
    }

    fn schedule(&mut self, step: &mut Step<'_>) {
        if !step.context_allowed() {
            self.batch.contexts.clear();
        }
        self.batch
            .contexts
            .sort_by_key(|context| context.tokens == context.cost);
        for context in &self.batch.contexts {
            // An admission just before may have evicted part of this one's hit. It then waits.
            let left = step.runnable_tokens(context.slot);
            if left <= context.cost {
                _ = step.schedule(context.slot, context.tokens.min(left));
            }
        }
        let plain = step.schedule_decodes(&self.batch.generations);
        for &slot in &self.batch.generations[plain..] {
            self.settled &= step.schedule(slot, 1).is_ok();
        }
        for context in &self.batch.contexts {
            let (sequence, cache) = step.with_cache(context.slot);
            if sequence.status == Status::Decoding {
                cache.publish(sequence, sequence.computed);
            }
        }
    }

    fn output_room(&self, prompt_len: u32, cache: &BlockCache) -> Result<u32, Rejection> {
        if self.rules.chunking.is_none() && prompt_len > self.rules.max_num_tokens {
            return Err(Rejection::TokenBudget);
        }
        let pool_tokens = cache
            .config()
            .pages
            .saturating_mul(cache.config().page_size);
        pool_tokens
            .min(self.rules.max_model_len)
            .checked_sub(prompt_len)
            .ok_or(Rejection::KvPool)
    }

    fn promised_pages(
        &self,
        running: &mut dyn Iterator<Item = &Sequence>,
        cache: &BlockCache,
    ) -> u32 {
        if self.rules.capacity == CapacityPolicy::MaxUtilization {
            return 0;
        }
        running
            .map(|sequence| blocks_to_completion(sequence, cache))
            .sum()
    }

    fn repeats(&self, _: &BlockCache) -> u32 {
        if self.settled { u32::MAX } else { 0 }
    }

    fn fast_forward(&self) -> Option<OptIn> {
        Some(OptIn {
            repeats_past_ends: true,
            // That policy looks at the table of each request in each iteration.
            groups_decodes: self.rules.capacity != CapacityPolicy::MaxUtilization,
        })
    }
}

/// Publishes what a request has computed, just before it lets go of its blocks.
pub fn store_for_reuse(sequence: &Sequence, cache: &mut BlockCache) {
    if sequence.status.is_running() {
        cache.publish(sequence, sequence.computed - sequence.in_flight);
    }
}
