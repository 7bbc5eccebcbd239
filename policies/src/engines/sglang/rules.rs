//! SGLang's settings, and what differs between its releases.

use dryserve_sim::kv::{Eviction, RadixCache};
use dryserve_sim::{Sequence, Step, Version};

use super::order::Order;

#[derive(Debug, Clone, Copy)]
pub struct Priorities {
    pub low_first: bool,
    pub threshold: i64,
}

impl Priorities {
    /// Lower is more urgent.
    pub fn rank(self, sequence: &Sequence) -> i64 {
        if self.low_first {
            sequence.priority.into()
        } else {
            -i64::from(sequence.priority)
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Rules {
    pub version: Version,
    pub order: Order,
    pub priorities: Option<Priorities>,
    pub page_size: u32,
    pub chunk_size: Option<u32>,
    pub max_prefill_tokens: u32,
    pub max_model_len: u32,
    pub max_running: u32,
    pub max_queued: Option<u32>,
    pub initial_ratio: f64,
    pub mixed_chunk: bool,
    pub ignore_eos: bool,
    pub overlap: bool,
    pub breaks_deadlocks: bool,
}

impl Rules {
    /// Most differences between releases came with 1.0.
    pub fn is_1_0(&self) -> bool {
        self.version >= Version(1, 0, 0)
    }

    pub fn round_up(&self, tokens: u32) -> u32 {
        if self.page_size == 1 {
            tokens
        } else {
            tokens.next_multiple_of(self.page_size)
        }
    }

    /// The extra page that admission asks for each request.
    pub fn spare_tokens(&self) -> u32 {
        if self.is_1_0() { self.page_size } else { 0 }
    }

    pub fn refreshes(&self, cache: &RadixCache) -> bool {
        self.is_1_0() && cache.config().enabled && cache.config().eviction == Eviction::Lru
    }

    /// Earlier releases evict all of `tokens`, not just the shortfall.
    pub fn make_room(&self, step: &mut Step<'_, RadixCache>, tokens: u32) {
        let free_tokens = step.cache().free_tokens();
        if free_tokens < tokens {
            step.make_room(if self.is_1_0() {
                tokens
            } else {
                tokens.saturating_add(free_tokens)
            });
        }
    }

    /// Caches a request's tokens, splitting at the prompt's end so that the output can go first.
    pub fn insert(&self, sequence: &Sequence, tokens: u32, cache: &mut RadixCache) {
        cache.insert(sequence, tokens);
        if self.is_1_0() && tokens / self.page_size > sequence.prompt_len / self.page_size {
            cache.insert(sequence, sequence.prompt_len);
        }
    }
}
