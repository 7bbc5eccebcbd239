//! The capacity scheduler: which active requests fit in the KV pool.

use dryserve_sim::fast_forward::FastForwardStep;
use dryserve_sim::kv::{BlockCache, KvCache};
use dryserve_sim::{SegmentId, Sequence, Slot, Status, Step};
use rustc_hash::FxHashSet;

use super::rank::Rules;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CapacityPolicy {
    /// Reserve every request's blocks up to its declared limit.
    NoEvict,
    /// Reserve one step's blocks, and pause requests when they run out.
    MaxUtilization,
    /// Like `NoEvict`, but start no context while anything is generating.
    StaticBatch,
}

#[derive(Debug, Default)]
pub struct Capacity {
    /// The requests that fit, in the order that the micro-batch scheduler takes them.
    pub accepted: Vec<Slot>,
    /// Whether a waiting request hits blocks that decoding may evict. It may then hit a running
    /// request's equal blocks instead, and so need fewer of its own.
    pub has_evictable_hit: bool,
    /// The context requests up to the last running request.
    contexts: Vec<Slot>,
    /// The first new block of each context request that is ahead in this pass.
    new_blocks: FxHashSet<(SegmentId, u32)>,
}

impl Capacity {
    pub fn run(&mut self, rules: &Rules, active: &[Slot], step: &mut Step<'_>) {
        self.accepted.clear();
        self.contexts.clear();
        self.has_evictable_hit = false;
        // A backlog waits behind the last running request, and is looked at only as far as it fits.
        let (mut running, mut backlog) = (step.load().running, active);
        while running > 0 {
            let is_generating = |slot: &&Slot| step[**slot].status == Status::Decoding;
            let (generating, rest) =
                backlog.split_at(backlog.iter().take_while(is_generating).count());
            self.accepted.extend_from_slice(generating);
            (running, backlog) = (running - generating.len() as u32, rest);
            if let Some((&slot, rest)) = rest.split_first().filter(|_| running > 0) {
                self.contexts.push(slot);
                (running, backlog) = (running - u32::from(step[slot].status.is_running()), rest);
            }
        }
        self.new_blocks.clear();
        let part_done = self
            .contexts
            .iter()
            .filter(|&&slot| step[slot].status == Status::Prefilling);
        self.new_blocks
            .extend(part_done.filter_map(|&slot| step.cache().first_new_block(&step[slot])));
        match rules.capacity {
            CapacityPolicy::MaxUtilization => self.max_utilization(rules, active, step),
            CapacityPolicy::StaticBatch if !self.accepted.is_empty() => {}
            _ if self.contexts.is_empty() && backlog.is_empty() => {}
            _ => self.no_evict(rules, backlog, step),
        }
    }

    fn no_evict(&mut self, rules: &Rules, backlog: &[Slot], step: &mut Step<'_>) {
        let to_completion = |step: &Step<'_>, slot: Slot| {
            i64::from(blocks_to_completion(&step[slot], step.cache()))
        };
        let reserved: i64 = self
            .accepted
            .iter()
            .map(|&slot| to_completion(step, slot))
            .sum();
        let mut available = i64::from(step.cache().free_pages() + step.grouped_pages()) - reserved;
        let contexts = std::mem::take(&mut self.contexts);
        for &slot in contexts.iter().chain(backlog) {
            let Some(shared) = self.shared_blocks(rules, slot, step) else {
                continue;
            };
            available -= to_completion(step, slot) - i64::from(shared);
            if available < 0 {
                break;
            }
            self.accepted.push(slot);
        }
        self.contexts = contexts;
        // The engine hangs here if a part-done request behind the stop holds the blocks that it lacks.
        if self.accepted.is_empty() && rules.breaks_deadlocks {
            let fits = |slot: &&Slot| {
                step[**slot].status.is_running()
                    && to_completion(step, **slot) <= step.cache().free_pages().into()
            };
            self.accepted.extend(self.contexts.iter().find(fits));
        }
    }

    fn max_utilization(&mut self, rules: &Rules, mut active: &[Slot], step: &mut Step<'_>) {
        self.accepted.clear();
        let (page_size, mut needed) = (step.cache().config().page_size, 0);
        while let Some((&slot, rest)) = active.split_first() {
            let Some(shared) = self.shared_blocks(rules, slot, step) else {
                active = rest;
                continue;
            };
            let sequence = &step[slot];
            let end = if sequence.status == Status::Decoding {
                sequence.computed + rules.decode_tokens(sequence)
            } else {
                sequence.tokens()
            };
            let one_step = end
                .div_ceil(page_size)
                .saturating_sub(step.cache().table_len(slot) + shared);
            while needed + one_step > step.cache().free_pages() {
                let Some(last) = active
                    .iter()
                    .rposition(|&other| step[other].status.is_running())
                else {
                    return;
                };
                let (paused, cache) = step.with_cache(active[last]);
                super::rank::store_for_reuse(paused, cache);
                step.preempt(active[last]);
                active = &active[..last];
                if active.is_empty() {
                    return;
                }
            }
            needed += one_step;
            self.accepted.push(slot);
            active = &active[1..];
        }
    }

    /// The blocks that an unstarted request would share with live ones, and so need not find room
    /// for. `None` passes it over, so that it can hit what a request ahead is about to compute.
    fn shared_blocks(&mut self, rules: &Rules, slot: Slot, step: &mut Step<'_>) -> Option<u32> {
        if step[slot].status.is_running() {
            return Some(0);
        }
        let (sequence, cache) = step.with_cache(slot);
        let hit_blocks = cache.lookup(sequence) / cache.config().page_size;
        self.has_evictable_hit |= cache.free_pages_in_hit() > 0;
        let skips_duplicates = rules.capacity != CapacityPolicy::StaticBatch;
        if skips_duplicates
            && cache
                .first_new_block(sequence)
                .is_some_and(|block| !self.new_blocks.insert(block))
        {
            return None;
        }
        Some(if rules.is_2026 {
            hit_blocks - cache.free_pages_in_hit()
        } else {
            0
        })
    }
}

/// The blocks that a request lacks for its declared length.
pub fn blocks_to_completion(sequence: &Sequence, cache: &BlockCache) -> u32 {
    let blocks = (sequence.prompt_len + sequence.max_tokens).div_ceil(cache.config().page_size);
    blocks.saturating_sub(cache.table_len(sequence.slot))
}
