//! SGLang's waiting queue, and the `SchedulePolicy` that orders it before each prefill batch.

use std::cmp::Reverse;
use std::collections::VecDeque;

use dryserve_sim::kv::{Eviction, RadixCache};
use dryserve_sim::{Outcome, Rejection, Slot, Step, random};
use rand::seq::SliceRandom;
use rustc_hash::{FxHashMap, FxHashSet};

use super::rules::{QueueOrder, SglangRules};

/// The longest queue that `lpm` sorts, and the most requests whose prefixes are refreshed.
const LONG_QUEUE: usize = 128;
/// The sorts from one refresh to the next.
const REFRESH_INTERVAL: u64 = 32;
/// Under `lpm`, a request with no longer a match waits for an earlier one that shares this many
/// tokens, so that it can hit them.
const SHORT_MATCH_TOKENS: u32 = 32;

#[derive(Debug, Default)]
pub(super) struct WaitingQueue {
    slots: VecDeque<Slot>,
    /// How many requests at the back have arrived since the last step.
    new_arrivals: usize,
    /// By slot: the value of `joins` when a request last joined the queue.
    joined_at: Vec<u64>,
    joins: u64,
    sorts: u64,
    /// Sorts that did not match the queue against the radix cache themselves.
    sorts_without_matching: u64,
}

impl WaitingQueue {
    pub fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    pub fn front(&self) -> Option<Slot> {
        self.slots.front().copied()
    }

    pub fn pop_front(&mut self) {
        self.slots.pop_front();
    }

    pub fn push_arrival(&mut self, slot: Slot) {
        if self.joined_at.len() <= slot.index() {
            self.joined_at.resize(slot.index() + 1, 0);
        }
        self.push_back(slot);
        self.new_arrivals += 1;
    }

    /// Queues a request that has been here before.
    pub fn push_back(&mut self, slot: Slot) {
        self.joins += 1;
        self.joined_at[slot.index()] = self.joins;
        self.slots.push_back(slot);
    }

    pub fn remove(&mut self, slot: Slot) {
        if let Some(index) = self.slots.iter().position(|&other| other == slot) {
            self.slots.remove(index);
        }
    }

    /// A number that is higher for a request that joined later. It is kept while the request runs.
    pub fn joined_at(&self, slot: Slot) -> u64 {
        self.joined_at[slot.index()]
    }

    /// Rejects the new arrivals that found `max_queued` requests here already.
    pub fn reject_overflow(&mut self, max_queued: Option<u32>, step: &mut Step<'_, RadixCache>) {
        let new_arrivals = std::mem::take(&mut self.new_arrivals);
        let Some(max_queued) = max_queued else {
            return;
        };
        let excess = self.slots.len().saturating_sub(max_queued as usize);
        let kept = self.slots.len() - excess.min(new_arrivals);
        for slot in self.slots.drain(kept..) {
            step.drop_request(slot, Outcome::Rejected(Rejection::QueueFull));
        }
    }

    /// Puts the queue in the order of `schedule_policy`, and then of priority.
    pub fn sort(&mut self, rules: &SglangRules, step: &mut Step<'_, RadixCache>) {
        if self.slots.is_empty() {
            return;
        }
        self.sorts += 1;
        let order = match rules.order {
            QueueOrder::Lpm if self.slots.len() > LONG_QUEUE => QueueOrder::Fcfs,
            order => order,
        };
        if order != QueueOrder::Fcfs || rules.priorities.is_some() {
            let slots = self.slots.make_contiguous();
            match order {
                QueueOrder::Fcfs => slots.sort_by_key(|slot| self.joined_at[slot.index()]),
                QueueOrder::Lpm => sort_by_longest_prefix(slots, step),
                QueueOrder::DfsWeight => sort_depth_first(slots, step),
                QueueOrder::Lof => slots.sort_by_key(|&slot| Reverse(step[slot].max_tokens)),
                QueueOrder::Random => slots.shuffle(&mut random::stream(self.sorts, "queue order")),
            }
            if let Some(priorities) = rules.priorities {
                slots.sort_by_key(|&slot| priorities.sort_key(&step[slot]));
            }
        }
        if rules.features.refreshes_waiting_prefixes && !order.reads_cache() {
            self.refresh_prefixes(step);
        }
    }

    /// Now and then touches the prefixes that are about to be needed, to keep them from LRU eviction.
    fn refresh_prefixes(&mut self, step: &mut Step<'_, RadixCache>) {
        let config = step.cache().config();
        if !config.enabled || config.eviction != Eviction::Lru {
            return;
        }
        if self.sorts_without_matching.is_multiple_of(REFRESH_INTERVAL) {
            for &slot in self.slots.iter().take(LONG_QUEUE).rev() {
                match_prefix(slot, step);
            }
        }
        self.sorts_without_matching += 1;
    }
}

/// The tokens of a request that the radix cache holds. Matching them counts as a use.
fn match_prefix(slot: Slot, step: &mut Step<'_, RadixCache>) -> u32 {
    let (sequence, cache) = step.with_cache(slot);
    cache.match_prefix(slot, sequence.tokens())
}

fn sort_by_longest_prefix(slots: &mut [Slot], step: &mut Step<'_, RadixCache>) {
    struct PrefixMatch {
        slot: Slot,
        /// `None`, which sorts last, for a request that waits for an earlier one with its prefix.
        tokens: Option<u32>,
    }

    let mut uncached_openings = FxHashSet::default();
    let mut matches = Vec::with_capacity(slots.len());
    for &slot in slots.iter() {
        let matched = match_prefix(slot, step);
        let length = step[slot].tokens();
        let mut tokens = Some(matched.min(length - 1));
        if matched <= SHORT_MATCH_TOKENS && length >= SHORT_MATCH_TOKENS {
            let opening = step.cache().prefix_key(slot, SHORT_MATCH_TOKENS);
            let is_first = uncached_openings.insert(opening);
            if !is_first {
                tokens = None;
            }
        }
        matches.push(PrefixMatch { slot, tokens });
    }
    matches.sort_by_key(|found| Reverse(found.tokens));
    for (place, found) in slots.iter_mut().zip(matches) {
        *place = found.slot;
    }
}

fn sort_depth_first(slots: &mut [Slot], step: &mut Step<'_, RadixCache>) {
    /// One choice on the way down from the root: the child with most requests, and then the oldest.
    #[derive(PartialEq, Eq, PartialOrd, Ord)]
    struct Descent {
        requests: Reverse<u32>,
        born: u64,
    }

    for &slot in slots.iter() {
        match_prefix(slot, step);
    }
    let cache = step.cache();
    let mut requests_below = FxHashMap::<_, u32>::default();
    for &slot in slots.iter() {
        for branch in cache.branches(slot) {
            *requests_below.entry(branch.node).or_default() += 1;
        }
    }
    slots.sort_by_cached_key(|&slot| {
        // Ending on a descent with no requests puts a node's own after those of its children.
        let mut path = vec![Descent {
            requests: Reverse(0),
            born: 0,
        }];
        for branch in cache.branches(slot) {
            path.push(Descent {
                requests: Reverse(requests_below[&branch.node]),
                born: branch.born,
            });
        }
        // Branches come from the leaf up.
        path.reverse();
        path
    });
}
