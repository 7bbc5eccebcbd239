//! Where a batch's tokens lie in the KV cache, and how its attention is cut into tiles.

use std::cmp::Reverse;

use crate::TimedBatch;

/// Tokens in a page.
pub(super) const PAGE: u32 = 16;
/// A decode tile's keys: enough to repay its start, and few enough to leave no long tail.
const MIN_TILE_KEYS: u64 = 128;
const MAX_TILE_KEYS: u64 = 1024;
/// 2^32 over the golden ratio, whose multiples put neighbours far apart.
const SCATTER: i32 = 0x9e37_79b9_u32 as i32;

/// One request.
#[derive(Debug, Clone, Copy)]
pub(super) struct BatchSequence {
    /// Its first new token in the batch.
    pub token: u32,
    /// The tokens that it computes in this step.
    pub tokens: u32,
    /// The tokens that it has in the KV cache before this step.
    pub cached: u32,
    /// Its start in the page table.
    pub page: u32,
}

/// `Tile` of attention.cu: the four fields of a sequence, the first row, the first key, the end of
/// the keys, and the index of its partial result, or -1 if it writes the output itself.
pub(super) type Tile = [i32; 8];
/// `Split` of attention.cu: the token, its first partial result, and how many it has.
pub(super) type Split = [i32; 3];

impl BatchSequence {
    pub fn keys(self) -> u32 {
        self.cached + self.tokens
    }

    fn tile(self, row: u32, begin: u32, end: u32, part: i32) -> Tile {
        let part = part as u32;
        [
            self.token,
            self.tokens,
            self.cached,
            self.page,
            row,
            begin,
            end,
            part,
        ]
        .map(|n| n as i32)
    }
}

pub(super) struct BatchLayout {
    pub batch: TimedBatch,
    /// The prompts, and then the decoding requests.
    pub sequences: Vec<BatchSequence>,
    /// The page table. Prompts' pages are in order, as cuDNN needs, and the others are scattered.
    pub pages: Vec<i32>,
}

impl BatchLayout {
    pub fn new(batch: TimedBatch) -> Self {
        let mut sequences = Vec::new();
        let mut token = 0;
        let mut page = 0;
        let mut add_sequence = |tokens, cached| {
            let sequence = BatchSequence {
                token,
                tokens,
                cached,
                page,
            };
            token += tokens;
            page += sequence.keys().div_ceil(PAGE);
            sequences.push(sequence);
        };
        for _ in 0..batch.prompts {
            add_sequence(batch.chunk, batch.prefix);
        }
        for context in batch.contexts() {
            add_sequence(1, context - 1);
        }
        let ordered = batch.prompts * (batch.prefix + batch.chunk).div_ceil(PAGE);
        let mut pages: Vec<_> = (0..page as i32).collect();
        pages[ordered as usize..].sort_unstable_by_key(|page| page.wrapping_mul(SCATTER));
        Self {
            batch,
            sequences,
            pages,
        }
    }

    /// The tokens that the cache has room for.
    pub fn slots(&self) -> u32 {
        self.pages.len() as u32 * PAGE
    }

    /// Where the cache has a sequence's token.
    pub fn slot(&self, sequence: BatchSequence, position: u32) -> u32 {
        self.pages[(sequence.page + position / PAGE) as usize] as u32 * PAGE + position % PAGE
    }

    /// The position and the slot of each new token.
    pub fn places(&self) -> Vec<[i32; 2]> {
        let mut places = Vec::new();
        for &sequence in &self.sequences {
            for position in sequence.cached..sequence.keys() {
                places.push([position as i32, self.slot(sequence, position) as i32]);
            }
        }
        places
    }

    /// The prompts' tiles of `rows`, the longest first. `group` rows make a token.
    pub fn prefill_tiles(&self, group: u32, rows: u32) -> Vec<Tile> {
        let mut tiles = Vec::new();
        for sequence in &self.sequences[..self.batch.prompts as usize] {
            for row in (0..sequence.tokens * group).step_by(rows as usize) {
                let end = (sequence.cached + (row + rows).div_ceil(group)).min(sequence.keys());
                tiles.push(sequence.tile(row, 0, end, -1));
            }
        }
        longest_first(tiles)
    }

    /// The decodes' tiles, with their keys split so that there are about `wanted`.
    /// Each request is split by its own length, so that a long one holds up no others.
    pub fn decode_tiles(&self, group: u32, rows: u32, wanted: u32) -> (Vec<Tile>, Vec<Split>) {
        let even_keys =
            self.batch.contexts().map(u64::from).sum::<u64>() / u64::from(wanted.max(1));
        let max_keys = even_keys.clamp(MIN_TILE_KEYS, MAX_TILE_KEYS) as u32;
        let mut tiles = Vec::new();
        let mut splits = Vec::new();
        let mut parts_so_far = 0;
        for sequence in &self.sequences[self.batch.prompts as usize..] {
            let keys = sequence.keys();
            let part_keys = keys
                .div_ceil(keys.div_ceil(max_keys))
                .next_multiple_of(2 * PAGE);
            let parts = keys.div_ceil(part_keys) as i32;
            for (part, begin) in (parts_so_far..).zip((0..keys).step_by(part_keys as usize)) {
                let end = keys.min(begin + part_keys);
                let part = if parts > 1 { part } else { -1 };
                let strips = (0..group).step_by(rows as usize);
                tiles.extend(strips.map(|row| sequence.tile(row, begin, end, part)));
            }
            if parts > 1 {
                splits.push([sequence.token as i32, parts_so_far, parts]);
                parts_so_far += parts;
            }
        }
        (longest_first(tiles), splits)
    }
}

fn longest_first(mut tiles: Vec<Tile>) -> Vec<Tile> {
    tiles.sort_by_key(|&[.., begin, end, _]| Reverse(end - begin));
    tiles
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIXED: TimedBatch = TimedBatch {
        prompts: 2,
        chunk: 75,
        prefix: 40,
        decodes: 9,
        context: 301,
        skewed: true,
    };

    #[test]
    fn every_key_has_a_slot_of_its_own() {
        let layout = BatchLayout::new(MIXED);
        let of = |&s: &BatchSequence| {
            (0..s.keys())
                .map(|at| layout.slot(s, at))
                .collect::<Vec<_>>()
        };
        let mut slots: Vec<_> = layout.sequences.iter().flat_map(of).collect();
        assert!(slots[..230].is_sorted() && !slots.is_sorted());
        slots.sort_unstable();
        assert!(slots.is_sorted_by(|a, b| a < b) && slots.iter().all(|&at| at < layout.slots()));
        assert_eq!(layout.places().len() as u32, MIXED.tokens());
    }

    #[test]
    fn tiles_cover_each_visible_key_of_each_row_once() {
        let layout = BatchLayout::new(MIXED);
        for (group, wanted) in [(1, 1), (5, 12), (20, 1000)] {
            let mut seen = vec![0; (MIXED.tokens() * group) as usize];
            let (decode, splits) = layout.decode_tiles(group, 16, wanted);
            for (tiles, rows) in [(layout.prefill_tiles(group, 128), 128), (decode, 16)] {
                for [token, tokens, cached, _, first, begin, end, part] in tiles {
                    let group = group as i32;
                    for row in first..(first + rows).min(tokens * group) {
                        seen[(token * group + row) as usize] +=
                            end.min(cached + row / group + 1) - begin;
                    }
                    let split = splits.iter().find(|split| split[0] == token);
                    assert!(
                        split.map_or(part < 0, |&[_, from, n]| (from..from + n).contains(&part))
                    );
                    assert_eq!(begin % PAGE as i32, 0);
                }
            }
            let visible = layout
                .places()
                .into_iter()
                .flat_map(|[at, _]| vec![at + 1; group as usize]);
            assert_eq!(seen, visible.collect::<Vec<_>>());
        }
    }
}
