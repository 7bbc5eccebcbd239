//! The order in which waiting requests are offered to the prefill adder.

use std::cmp::Reverse;
use std::collections::VecDeque;

use dryserve_sim::kv::RadixCache;
use dryserve_sim::{Slot, Step, random};
use rand::seq::SliceRandom;
use rustc_hash::{FxHashMap, FxHashSet};

use super::rules::Rules;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Fcfs,
    /// Longest prefix match first.
    Lpm,
    /// Depth first through the cache, the branch with most requests first.
    DfsWeight,
    /// Longest declared output first.
    Lof,
    Random,
}

pub const NAMES: [(&str, Order); 5] = [
    ("fcfs", Order::Fcfs),
    ("lpm", Order::Lpm),
    ("dfs-weight", Order::DfsWeight),
    ("lof", Order::Lof),
    ("random", Order::Random),
];

/// The longest queue that `lpm` sorts, and the requests that a refresh reaches.
const LONG_QUEUE: usize = 128;
/// The orderings from one refresh to the next.
const REFRESH_INTERVAL: u64 = 32;
/// Under `lpm`, requests with no longer a match wait for an earlier one that shares this many tokens.
const SHORT_MATCH: u32 = 32;

impl Order {
    pub fn reads_cache(self) -> bool {
        matches!(self, Self::Lpm | Self::DfsWeight)
    }
}

#[derive(Debug, Default)]
pub struct Sorter {
    orderings: u64,
    /// Orderings that did not match the queue against the cache themselves.
    blind_orderings: u64,
}

impl Sorter {
    /// Sorts a queue that is not empty. `queued_at` numbers the times at which requests joined it.
    pub fn sort(
        &mut self,
        rules: &Rules,
        waiting: &mut VecDeque<Slot>,
        queued_at: &[u64],
        step: &mut Step<'_, RadixCache>,
    ) {
        self.orderings += 1;
        let order = if rules.order == Order::Lpm && waiting.len() > LONG_QUEUE {
            Order::Fcfs
        } else {
            rules.order
        };
        match order {
            Order::Fcfs if rules.priorities.is_none() => {}
            Order::Fcfs => waiting
                .make_contiguous()
                .sort_by_key(|slot| queued_at[slot.index()]),
            Order::Lpm => longest_prefix(waiting.make_contiguous(), step),
            Order::DfsWeight => depth_first(waiting.make_contiguous(), step),
            Order::Lof => waiting
                .make_contiguous()
                .sort_by_key(|&slot| Reverse(step[slot].max_tokens)),
            Order::Random => waiting
                .make_contiguous()
                .shuffle(&mut random::stream(self.orderings, "queue order")),
        }
        if let Some(priorities) = rules.priorities {
            waiting
                .make_contiguous()
                .sort_by_key(|&slot| priorities.rank(&step[slot]));
        }
        if order.reads_cache() || !rules.refreshes(step.cache()) {
            return;
        }
        // Touching the prefixes that are about to be needed keeps them from being evicted.
        if self.blind_orderings.is_multiple_of(REFRESH_INTERVAL) {
            waiting
                .iter()
                .take(LONG_QUEUE)
                .rev()
                .for_each(|&slot| _ = match_all(slot, step));
        }
        self.blind_orderings += 1;
    }
}

fn match_all(slot: Slot, step: &mut Step<'_, RadixCache>) -> u32 {
    let (sequence, cache) = step.with_cache(slot);
    cache.match_prefix(slot, sequence.tokens())
}

fn longest_prefix(waiting: &mut [Slot], step: &mut Step<'_, RadixCache>) {
    let mut openings = FxHashSet::default();
    let mut matches: Vec<_> = waiting.iter().map(|&slot| (Some(0), slot)).collect();
    for (length, slot) in &mut matches {
        let (matched, tokens) = (match_all(*slot, step), step[*slot].tokens());
        let follows = matched <= SHORT_MATCH
            && tokens >= SHORT_MATCH
            && !openings.insert(step.cache().prefix_key(*slot, SHORT_MATCH));
        *length = (!follows).then_some(matched.min(tokens - 1));
    }
    matches.sort_by_key(|&(length, _)| Reverse(length));
    waiting
        .iter_mut()
        .zip(matches)
        .for_each(|(place, (_, slot))| *place = slot);
}

fn depth_first(waiting: &mut [Slot], step: &mut Step<'_, RadixCache>) {
    waiting.iter().for_each(|&slot| _ = match_all(slot, step));
    let (cache, mut weights) = (step.cache(), FxHashMap::<_, u32>::default());
    for branch in waiting.iter().flat_map(|&slot| cache.branches(slot)) {
        *weights.entry(branch.node).or_default() += 1;
    }
    waiting.sort_by_cached_key(|&slot| {
        // A weight of 0 at the end puts a node's own requests after those of its children.
        let turns = cache
            .branches(slot)
            .map(|branch| (Reverse(weights[&branch.node]), branch.born));
        let mut turns: Vec<_> = std::iter::once((Reverse(0), 0)).chain(turns).collect();
        turns.reverse();
        turns
    });
}
