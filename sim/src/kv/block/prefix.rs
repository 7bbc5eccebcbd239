//! Finding and publishing the blocks of a prefix, over several KV groups.

use std::ops::Range;

use super::store::{Span, Store, Table};
use super::{BlockCache, BlockCacheConfig};
use crate::{Path, SegmentId, Sequence, Slot};

impl BlockCacheConfig {
    /// The tokens of a block's key.
    #[inline]
    fn key_tokens(&self, block: u32) -> u32 {
        (block + 1) * self.page_size + self.key_lookahead
    }

    /// How many blocks have their whole key within the first `tokens`.
    #[inline]
    pub(super) fn keyed_blocks(&self, tokens: u32) -> u32 {
        tokens.saturating_sub(self.key_lookahead) / self.page_size
    }

    /// The blocks that a hit must end with, in a group with this window.
    fn span(&self, window: Option<u32>) -> u32 {
        window.map_or(u32::MAX, |window| (window - 1).div_ceil(self.page_size))
    }

    /// Takes from `blocks` the leading ones whose keys end in the same segment.
    #[inline]
    fn next_part(&self, path: &Path, blocks: &mut Range<u32>) -> Option<(SegmentId, Range<u32>)> {
        if blocks.start >= blocks.end {
            return None;
        }
        let part = path.part_at(self.key_tokens(blocks.start) - 1);
        let is_last = self.key_tokens(blocks.end - 1) <= part.tokens();
        let end = if is_last {
            blocks.end
        } else {
            self.keyed_blocks(part.tokens())
        };
        Some((
            part.segment(),
            std::mem::replace(&mut blocks.start, end)..end,
        ))
    }

    /// Enters some of a table's blocks under their keys.
    fn name(
        &self,
        path: &Path,
        group: usize,
        mut blocks: Range<u32>,
        table: &mut Table,
        store: &mut Store,
    ) {
        while let Some((segment, part)) = self.next_part(path, &mut blocks) {
            store.publish((segment, group as u32), part, table);
        }
    }
}

impl BlockCache {
    /// Gives cache entries to a running request's blocks that end within its first `tokens`.
    pub fn publish(&mut self, sequence: &Sequence, tokens: u32) {
        let (config, holding) = (&self.config, &mut self.holdings[sequence.slot.index()]);
        let end =
            tokens.min(sequence.tokens().saturating_sub(config.key_lookahead)) / config.page_size;
        if !config.prefix_caching || end <= holding.published {
            return;
        }
        let start = std::mem::replace(&mut holding.published, end);
        for (group, (table, &window)) in holding.tables.iter_mut().zip(&config.groups).enumerate() {
            let mut publish = |wanted: Range<u32>| {
                let blocks = wanted.start.max(start).max(table.expired)..wanted.end.min(end);
                if !blocks.is_empty() {
                    config.name(&holding.path, group, blocks, table, &mut self.store);
                }
            };
            if window.is_none() || !config.sparse_windows {
                publish(start..window.map_or(holding.unnamed, |_| end));
                continue;
            }
            let prompt_end = (sequence.prompt_len - 1) / config.page_size;
            let junction = holding.junction.unwrap_or(prompt_end);
            let (early, late) = (junction.min(prompt_end), junction.max(prompt_end));
            if start < late {
                let span = config.span(window);
                publish(early.saturating_sub(span)..early);
                publish(late.saturating_sub(span).max(early)..late);
            }
        }
    }

    /// Gives keys to all the blocks that a running request has published, or will.
    pub(super) fn name_blocks(&mut self, slot: Slot) {
        let (config, holding) = (&self.config, &mut self.holdings[slot.index()]);
        let blocks = holding.unnamed..holding.published;
        (holding.shared, holding.unnamed) = (u32::MAX, u32::MAX);
        for (group, table) in holding.tables.iter_mut().enumerate() {
            if config.groups[group].is_none() {
                config.name(&holding.path, group, blocks.clone(), table, &mut self.store);
            }
        }
    }

    /// A name for the first block that a request would add to the cache, if its context fills one.
    /// Requests share the name if they share that block. A waiting one must just have been looked up.
    pub fn first_new_block(&self, sequence: &Sequence) -> Option<(SegmentId, u32)> {
        let holding = &self.holdings[sequence.slot.index()];
        let block = if sequence.status.is_running() {
            holding.published
        } else {
            self.hit_blocks
        };
        let key_tokens = self.config.key_tokens(block);
        (self.config.prefix_caching && key_tokens < sequence.tokens())
            .then(|| (holding.path.segment_at(key_tokens - 1), block))
    }

    /// Whether decoding could lengthen the hit of a request that was just looked up: its next block
    /// ends in an answer that one of the `running` requests is still writing.
    pub fn hit_may_grow(&self, sequence: &Sequence, running: &[Slot]) -> bool {
        let answer = |slot: &Slot| self.holdings[slot.index()].path.answer();
        self.first_new_block(sequence)
            .is_some_and(|(missing, _)| running.iter().any(|slot| answer(slot) == missing))
    }

    /// Leaves a waiting request's longest hit in `hit_blocks` and `hit`.
    pub(super) fn find_hit(&mut self, sequence: &Sequence) {
        let (config, holding) = (&self.config, &self.holdings[sequence.slot.index()]);
        let (path, most) = (&holding.path, (sequence.tokens() - 1) / config.page_size);
        if !config.prefix_caching || holding.shared == 0 {
            return self.miss(sequence.slot);
        }
        for (group, (spans, window)) in (0..).zip(self.hit.iter_mut().zip(&config.groups)) {
            spans.clear();
            let mut blocks = 0..most;
            while let Some((segment, part)) = config.next_part(path, &mut blocks) {
                self.store.find((segment, group), part, spans);
                if window.is_none() && spans.last().is_none_or(|span| span.end < blocks.start) {
                    break;
                }
            }
            if window.is_none() && spans.is_empty() {
                return self.miss(sequence.slot);
            }
        }
        // Each group in turn lowers the hit to its own longest, until all agree. The first kind of
        // group, which is full attention if there is any, may have had more to offer.
        let first_kind = config
            .groups
            .iter()
            .copied()
            .find(Option::is_none)
            .unwrap_or(config.groups[0]);
        let offered = self.agree_on_hit(most, |window| window == first_kind);
        self.hit_blocks = if self.has_windows {
            self.agree_on_hit(offered, |_| true)
        } else {
            offered
        };
        self.holdings[sequence.slot.index()].junction =
            (offered > self.hit_blocks).then_some(offered);
        for (spans, &window) in self.hit.iter_mut().zip(&self.config.groups) {
            let needed = self.hit_blocks.saturating_sub(self.config.span(window))..self.hit_blocks;
            spans.retain_mut(|span| {
                (span.start, span.end) = (span.start.max(needed.start), span.end.min(needed.end));
                span.start < span.end
            });
        }
    }

    /// Leaves a hit of no blocks.
    fn miss(&mut self, slot: Slot) {
        self.hit.iter_mut().for_each(Vec::clear);
        (self.hit_blocks, self.holdings[slot.index()].junction) = (0, None);
    }

    /// The longest hit of at most `most` blocks that all the chosen groups have.
    fn agree_on_hit(&self, mut most: u32, chosen: impl Fn(Option<u32>) -> bool) -> u32 {
        loop {
            let groups = self
                .hit
                .iter()
                .zip(&self.config.groups)
                .filter(|(_, window)| chosen(**window));
            let hit = groups.fold(most, |hit, (spans, &window)| {
                longest_hit(spans, hit, self.config.span(window))
            });
            if hit == most || hit == 0 {
                return hit;
            }
            most = hit;
        }
    }
}

/// The longest hit of at most `most` blocks whose last `needed`, or else all, are among `spans`.
fn longest_hit(spans: &[Span], most: u32, needed: u32) -> u32 {
    // Blocks `start..hit` are cached.
    let (mut start, mut hit) = (most, most);
    for span in spans.iter().rev().filter(|span| span.start < most) {
        if hit - start >= needed {
            break;
        }
        hit = if span.end < start { span.end } else { hit };
        start = span.start;
    }
    if start == 0 || hit - start >= needed {
        hit
    } else {
        0
    }
}
