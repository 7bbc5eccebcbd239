//! Reference-counted blocks, found by content and evicted in the order they were freed.
//!
//! A block's key is its text from the start, so the segment of its last token and its index in the
//! table name it. Consecutive blocks of a segment that have had the same history form one *extent*,
//! which is split only when that stops being so. Work is thus per extent, and no block is hashed.

use std::collections::VecDeque;
use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::kv::pool::{PagePool, ids_at, split_ids};
use crate::{PageId, SegmentId};

/// A segment within one KV group.
pub type Key = (SegmentId, u32);

/// The extent that closes the ring of the eviction queue, and the run of blocks with no key.
const NONE: u32 = 0;

/// Blocks `start..end` of a table. They begin in `extent`, and go on in those split off it since.
#[derive(Debug, Clone, Copy)]
pub struct Span {
    pub start: u32,
    pub end: u32,
    extent: u32,
}

/// One request's blocks in one KV group. Those outside `cached` are its alone.
#[derive(Debug, Clone, Default)]
pub struct Table {
    pub len: u32,
    /// The leading entries that have left a window, and are the null page.
    pub expired: u32,
    pub ids: Vec<PageId>,
    /// In ascending order.
    cached: Vec<Span>,
}

#[derive(Debug, Clone, Default)]
struct Extent {
    start: u32,
    end: u32,
    holders: u32,
    run: u32,
    /// The extent that was split off its end.
    upper: u32,
    /// Its neighbours in the eviction queue, while it has no holder.
    older: u32,
    newer: u32,
    ids: Vec<PageId>,
}

/// The extents of one segment, earliest published first. They may overlap: equal blocks are not merged.
#[derive(Debug, Clone)]
struct Run {
    key: Key,
    extents: VecDeque<u32>,
}

#[derive(Debug, Clone)]
pub struct Store {
    pub pool: PagePool,
    /// Whether freed blocks with no cache entry skip the queue.
    uncached_first: bool,
    evictable: u32,
    extents: Vec<Extent>,
    spare_extents: Vec<u32>,
    runs: Vec<Run>,
    spare_runs: Vec<u32>,
    index: FxHashMap<Key, u32>,
}

impl Store {
    pub fn new(total: u32, uncached_first: bool) -> Self {
        Self {
            pool: PagePool::new(total),
            uncached_first,
            evictable: 0,
            extents: vec![Extent::default()],
            spare_extents: Vec::new(),
            runs: vec![Run {
                key: (SegmentId::ROOT, 0),
                extents: VecDeque::new(),
            }],
            spare_runs: Vec::new(),
            index: FxHashMap::default(),
        }
    }

    #[inline]
    pub fn free(&self) -> u32 {
        self.pool.free() + self.evictable
    }

    /// Takes `count` pages, evicting once the empty ones run out. That many must be free.
    #[inline]
    pub fn take(&mut self, count: u32, ids: &mut Vec<PageId>) {
        let empty = count.min(self.pool.free());
        self.pool.take(empty, ids);
        let mut left = count - empty;
        self.evictable -= left;
        while left > 0 {
            // An extent goes from its end, so that a prefix outlives what follows it.
            let id = self.extents[NONE as usize].newer;
            let oldest = &mut self.extents[id as usize];
            let evicted = left.min(oldest.end - oldest.start);
            (oldest.end, left) = (oldest.end - evicted, left - evicted);
            if self.pool.is_tracked() {
                ids.extend(
                    oldest
                        .ids
                        .drain((oldest.end - oldest.start) as usize..)
                        .rev(),
                );
            }
            if oldest.start == oldest.end {
                self.unlink(id);
                self.discard(id);
            }
        }
    }

    /// Appends the cached parts of `blocks` in ascending order, each from the earliest extent that has it.
    pub fn find(&self, key: Key, blocks: Range<u32>, found: &mut Vec<Span>) {
        let Some(&run) = self.index.get(&key) else {
            return;
        };
        let (first, mut missing) = (found.len(), blocks.len() as u32);
        for &id in &self.runs[run as usize].extents {
            let extent = &self.extents[id as usize];
            let (mut start, end) = (extent.start.max(blocks.start), extent.end.min(blocks.end));
            let mut at = first + found[first..].partition_point(|span| span.end <= start);
            while start < end {
                let gap_end = found.get(at).map_or(end, |span| span.start.min(end));
                if start < gap_end {
                    found.insert(
                        at,
                        Span {
                            start,
                            end: gap_end,
                            extent: id,
                        },
                    );
                    missing -= gap_end - start;
                }
                (start, at) = (found[at].end, at + 1);
            }
            if missing == 0 {
                return;
            }
        }
    }

    /// Whether anybody holds a span that `find` has just given.
    pub fn is_held(&self, span: &Span) -> bool {
        self.extents[span.extent as usize].holders > 0
    }

    /// Appends a span that `find` has given to a table that ends where it starts.
    pub fn hold(&mut self, span: Span, table: &mut Table) {
        let extent = self.split(span.extent, span.start);
        if self.extents[extent as usize].end > span.end {
            self.split(extent, span.end);
        }
        if self.extents[extent as usize].holders == 0 {
            self.unlink(extent);
            self.evictable -= span.end - span.start;
        }
        self.extents[extent as usize].holders += 1;
        table
            .ids
            .extend_from_slice(&self.extents[extent as usize].ids);
        table.cached.push(Span { extent, ..span });
        table.len = span.end;
    }

    /// Lets go of some of a table's blocks. Those left with no holder join the queue, last first.
    pub fn release(&mut self, table: &mut Table, blocks: Range<u32>) {
        if table.cached.is_empty() {
            self.release_uncached(blocks, &table.ids, NONE);
            return;
        }
        let spans = self.cut(table, blocks.start)..self.cut(table, blocks.end);
        // Each later extent goes ahead of the one before it.
        let (mut position, mut behind) = (blocks.start, NONE);
        for span in table.cached.drain(spans) {
            behind = self.release_uncached(position..span.start, &table.ids, behind);
            let mut id = span.extent;
            position = span.start;
            while position < span.end {
                let extent = &mut self.extents[id as usize];
                extent.holders -= 1;
                let (freed, upper) = (extent.holders == 0, extent.upper);
                position = extent.end;
                if freed {
                    behind = self.enqueue(id, behind);
                }
                id = upper;
            }
        }
        self.release_uncached(position..blocks.end, &table.ids, behind);
    }

    /// Gives cache entries to blocks of a table that lie past all its cached ones.
    #[inline]
    pub fn publish(&mut self, key: Key, blocks: Range<u32>, table: &mut Table) {
        if let Some(span) = table.cached.last_mut() {
            let extent = &mut self.extents[span.extent as usize];
            let run = &self.runs[extent.run as usize];
            let adjoins =
                span.end == blocks.start && extent.end == blocks.start && extent.holders == 1;
            if adjoins && run.key == key && run.extents.back() == Some(&span.extent) {
                (extent.end, span.end) = (blocks.end, blocks.end);
                if self.pool.is_tracked() {
                    extent.ids.extend_from_slice(ids_at(&table.ids, blocks));
                }
                return;
            }
        }
        self.publish_anew(key, blocks, table);
    }

    /// Makes such blocks wait their turn for eviction like cached ones, though nobody can find them.
    pub fn publish_unnamed(&mut self, Range { start, end }: Range<u32>, table: &mut Table) {
        let extent = self.place(Extent {
            start,
            end,
            holders: 1,
            ..Extent::default()
        });
        table.cached.push(Span { start, end, extent });
    }

    /// Takes away the cache entries of a table's blocks from `start` on, unless another request has hit any.
    pub fn unpublish(&mut self, table: &mut Table, start: u32) -> bool {
        let first = self.cut(table, start);
        let extents: Vec<_> = table.cached[first..]
            .iter()
            .flat_map(|&span| self.chain(span))
            .collect();
        let alone = extents
            .iter()
            .all(|&id| self.extents[id as usize].holders == 1);
        if alone {
            extents.into_iter().for_each(|id| self.discard(id));
            table.cached.truncate(first);
        }
        alone
    }

    /// The leading blocks of a table that have at least `holders`.
    pub fn blocks_held_by(&self, table: &Table, holders: u32) -> u32 {
        let extents = table
            .cached
            .iter()
            .flat_map(|&span| self.chain(span))
            .map(|id| &self.extents[id as usize]);
        let shared = extents
            .take_while(|extent| extent.holders >= holders)
            .last();
        if holders <= 1 {
            table.len
        } else {
            shared.map_or(0, |extent| extent.end)
        }
    }

    fn chain(&self, span: Span) -> impl Iterator<Item = u32> + '_ {
        let upper = move |&id: &u32| {
            Some(&self.extents[id as usize])
                .filter(|extent| extent.end < span.end)
                .map(|extent| extent.upper)
        };
        std::iter::successors(Some(span.extent), upper)
    }

    #[inline(never)]
    fn publish_anew(&mut self, key: Key, blocks: Range<u32>, table: &mut Table) {
        let run = *self.index.entry(key).or_insert_with(|| {
            self.spare_runs.pop().unwrap_or_else(|| {
                self.runs.push(Run {
                    key,
                    extents: VecDeque::new(),
                });
                self.runs.len() as u32 - 1
            })
        });
        let (start, end, ids) = (
            blocks.start,
            blocks.end,
            ids_at(&table.ids, blocks).to_vec(),
        );
        let extent = self.place(Extent {
            start,
            end,
            holders: 1,
            run,
            ids,
            ..Extent::default()
        });
        self.runs[run as usize].key = key;
        self.runs[run as usize].extents.push_back(extent);
        table.cached.push(Span { start, end, extent });
    }

    #[inline]
    fn release_uncached(&mut self, blocks: Range<u32>, table_ids: &[PageId], behind: u32) -> u32 {
        let (start, end, ids) = (blocks.start, blocks.end, ids_at(table_ids, blocks));
        if self.uncached_first || start == end {
            self.pool.give(end - start, ids);
            return behind;
        }
        let id = self.place(Extent {
            start,
            end,
            ids: ids.to_vec(),
            ..Extent::default()
        });
        self.enqueue(id, behind)
    }

    /// Makes sure that no span of a table straddles `block`, and returns how many lie before it.
    #[inline]
    fn cut(&mut self, table: &mut Table, block: u32) -> usize {
        let at = table.cached.partition_point(|span| span.end <= block);
        let Some(&span) = table.cached.get(at).filter(|span| span.start < block) else {
            return at;
        };
        table.cached[at].end = block;
        table.cached.insert(
            at + 1,
            Span {
                start: block,
                end: span.end,
                extent: self.split(span.extent, block),
            },
        );
        at + 1
    }

    /// The extent that starts at `block`, cut from `id` or from one that was split off it.
    fn split(&mut self, mut id: u32, block: u32) -> u32 {
        while self.extents[id as usize].end <= block {
            id = self.extents[id as usize].upper;
        }
        let lower = &mut self.extents[id as usize];
        if lower.start == block {
            return id;
        }
        let upper = Extent {
            start: block,
            ids: split_ids(&mut lower.ids, block - lower.start),
            ..*lower
        };
        let (run, is_queued) = (upper.run, upper.holders == 0);
        let upper = self.place(upper);
        (
            self.extents[id as usize].end,
            self.extents[id as usize].upper,
        ) = (block, upper);
        if is_queued {
            self.link(upper, id);
        }
        let extents = &mut self.runs[run as usize].extents;
        let at = extents
            .iter()
            .position(|&other| other == id)
            .map_or(extents.len(), |at| at + 1);
        extents.insert(at, upper);
        upper
    }

    fn place(&mut self, extent: Extent) -> u32 {
        if let Some(id) = self.spare_extents.pop() {
            self.extents[id as usize] = extent;
            return id;
        }
        self.extents.push(extent);
        self.extents.len() as u32 - 1
    }

    #[inline(never)]
    fn discard(&mut self, id: u32) {
        self.spare_extents.push(id);
        let index = self.extents[id as usize].run;
        let run = &mut self.runs[index as usize];
        let Some(at) = run.extents.iter().position(|&other| other == id) else {
            return;
        };
        run.extents.remove(at);
        if run.extents.is_empty() {
            self.index.remove(&run.key);
            self.spare_runs.push(index);
        }
    }

    /// Makes an extent evictable just before `behind`, and returns it.
    fn enqueue(&mut self, id: u32, behind: u32) -> u32 {
        self.evictable += self.extents[id as usize].end - self.extents[id as usize].start;
        self.link(id, behind);
        id
    }

    fn link(&mut self, id: u32, newer: u32) {
        let older = std::mem::replace(&mut self.extents[newer as usize].older, id);
        self.extents[older as usize].newer = id;
        (
            self.extents[id as usize].older,
            self.extents[id as usize].newer,
        ) = (older, newer);
    }

    fn unlink(&mut self, id: u32) {
        let Extent { older, newer, .. } = self.extents[id as usize];
        (
            self.extents[older as usize].newer,
            self.extents[newer as usize].older,
        ) = (newer, older);
    }
}
