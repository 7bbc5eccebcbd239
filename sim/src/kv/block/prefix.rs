//! Finding and publishing the blocks of a prefix, over several KV groups.

use std::ops::Range;

use super::{BlockCache, BlockCacheConfig};
use crate::kv::pool::NULL_PAGE;
use crate::{Path, SegmentId, Sequence, Slot};

impl BlockCacheConfig {
    /// How many blocks have their whole key within the first `tokens`.
    fn keyed_blocks(&self, tokens: u32) -> u32 {
        tokens.saturating_sub(self.key_lookahead) / self.page_size
    }

    /// The blocks that a hit must end with, in a group with this window.
    fn span(&self, window: u32) -> u32 {
        (window - 1).div_ceil(self.page_size)
    }

    /// Splits `blocks` by the segment that their keys end in, as (segment, its first block, blocks).
    fn by_segment<'a>(
        &'a self,
        path: &'a Path,
        blocks: Range<u32>,
    ) -> impl Iterator<Item = (SegmentId, u32, Range<u32>)> + 'a {
        let segments = path.segments_from(blocks.start * self.page_size);
        let parts = segments.map(move |(segment, tokens)| {
            let first = self.keyed_blocks(tokens.start);
            (segment, first, first.max(blocks.start)..self.keyed_blocks(tokens.end).min(blocks.end))
        });
        parts
            .take_while(move |(_, first, _)| *first < blocks.end)
            .filter(|(.., part)| !part.is_empty())
    }
}

impl BlockCache {
    /// Gives cache entries to a running request's blocks that end within its first `tokens`.
    pub fn publish(&mut self, sequence: &Sequence, tokens: u32) {
        let (config, holding) = (&self.config, &mut self.holdings[sequence.slot.index()]);
        if !config.prefix_caching || tokens < (holding.published + 1) * config.page_size {
            return;
        }
        let blocks = holding.published
            ..(tokens / config.page_size).min(config.keyed_blocks(sequence.tokens()));
        for (group, (table, window)) in (0..).zip(holding.tables.iter().zip(&config.groups)) {
            let mut publish = |wanted: Range<u32>| {
                let wanted = wanted.start.max(blocks.start)..wanted.end.min(blocks.end);
                for (segment, first, part) in config.by_segment(&holding.path, wanted) {
                    let pages = &table.pages[part.start as usize..part.end as usize];
                    self.store.publish(
                        (segment, group),
                        part.start - first..part.end - first,
                        pages,
                    );
                }
            };
            let Some(window) = window.filter(|_| config.sparse_windows) else {
                publish(0..u32::MAX);
                continue;
            };
            let (span, prompt_end) =
                (config.span(window), (sequence.prompt_len - 1) / config.page_size);
            let junction = holding.junction.unwrap_or(prompt_end);
            let (early, late) = (junction.min(prompt_end), junction.max(prompt_end));
            publish(early.saturating_sub(span)..early);
            publish(late.saturating_sub(span).max(early)..late);
        }
        holding.published = holding.published.max(blocks.end);
    }

    /// A name for the first block that a request would add to the cache, if its context fills one.
    /// Requests share the name if they share that block. A waiting one must just have been looked up.
    pub fn first_new_block(&self, sequence: &Sequence) -> Option<(SegmentId, u32)> {
        let holding = &self.holdings[sequence.slot.index()];
        let block =
            if sequence.status.is_running() { holding.published } else { self.hit[0].len() as u32 };
        let key_end = (block + 1) * self.config.page_size + self.config.key_lookahead;
        (self.config.prefix_caching && key_end < sequence.tokens())
            .then(|| (holding.path.segment_at(key_end - 1), block))
    }

    /// Whether decoding could lengthen the hit of a request that was just looked up: its next block
    /// ends in an answer that one of the `running` requests is still writing.
    pub fn hit_may_grow(&self, sequence: &Sequence, running: &[Slot]) -> bool {
        let answer = |slot: &Slot| self.holdings[slot.index()].path.segment_at(u32::MAX - 1);
        self.first_new_block(sequence)
            .is_some_and(|(missing, _)| running.iter().any(|slot| answer(slot) == missing))
    }

    /// Leaves a waiting request's longest hit in `self.hit`, and returns its length in blocks.
    pub(super) fn find_hit(&mut self, sequence: &Sequence) -> u32 {
        let config = &self.config;
        self.hit.iter_mut().for_each(Vec::clear);
        if !config.prefix_caching {
            return 0;
        }
        let holding = &mut self.holdings[sequence.slot.index()];
        let most = (sequence.tokens() - 1) / config.page_size;
        for (group, (pages, window)) in (0..).zip(self.hit.iter_mut().zip(&config.groups)) {
            for (segment, first, part) in config.by_segment(&holding.path, 0..most) {
                let cached = self.store.cached((segment, group));
                pages.resize(first as usize, NULL_PAGE);
                pages.extend_from_slice(&cached[..cached.len().min(part.len())]);
                if window.is_none() && pages.len() < part.end as usize {
                    break;
                }
            }
        }
        let (hit, first_answer) = self.agree_on_hit(most);
        self.holdings[sequence.slot.index()].junction =
            (first_answer > hit).then_some(first_answer);
        for (pages, window) in self.hit.iter_mut().zip(&self.config.groups) {
            pages.resize(hit as usize, NULL_PAGE);
            let unneeded = window.map_or(0, |window| hit.saturating_sub(self.config.span(window)));
            pages[..unneeded as usize].fill(NULL_PAGE);
        }
        hit
    }

    /// Each kind of group in turn lowers the hit to its own longest, full attention first, until
    /// all agree. Returns that hit, and the first kind's first answer.
    fn agree_on_hit(&self, most: u32) -> (u32, u32) {
        let groups = &self.config.groups;
        let kinds = groups
            .iter()
            .filter(|window| window.is_none())
            .chain(groups.iter().filter(|window| window.is_some()));
        let (mut hit, mut first_answer) = (most, None);
        loop {
            let before = hit;
            for &kind in kinds.clone() {
                hit = self.longest_hit(kind, hit);
                first_answer.get_or_insert(hit);
            }
            if hit == before || groups.len() == 1 {
                return (hit, first_answer.unwrap_or(hit));
            }
        }
    }

    /// The longest hit of at most `most` blocks that all the groups with this window have.
    fn longest_hit(&self, window: Option<u32>, most: u32) -> u32 {
        let tables = self.hit.iter().zip(&self.config.groups).filter(|(_, kind)| **kind == window);
        let Some(window) = window else {
            let found = tables.map(|(pages, _)| {
                pages.iter().take_while(|&&page| page != NULL_PAGE).count() as u32
            });
            return found.fold(most, u32::min);
        };
        let (span, mut hit) = (self.config.span(window), most);
        for block in (0..most).rev() {
            if hit - block > span {
                break;
            }
            if !tables
                .clone()
                .all(|(pages, _)| pages.get(block as usize).is_some_and(|&page| page != NULL_PAGE))
            {
                hit = block;
            }
        }
        hit
    }
}
