//! Reference-counted pages, found by content and evicted in the order they were freed.
//!
//! A block's key is its text from the start, so the segment of its last token and its index in the
//! table name it. Entries are kept in one array for each segment, and no page is ever hashed.

use std::collections::VecDeque;
use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::kv::pool::{NULL_PAGE, PagePool};
use crate::{PageId, SegmentId};

/// A segment within one KV group.
pub type Key = (SegmentId, u32);

const UNCACHED: u32 = u32::MAX;

#[derive(Debug, Clone, Copy)]
struct Page {
    holders: u32,
    /// The run that lists it, or `UNCACHED`.
    run: u32,
    /// Its place in that run.
    offset: u32,
    /// Its place in the eviction queue while it is cached and has no holder.
    ticket: u32,
}

/// The cached blocks of one segment.
#[derive(Debug, Clone)]
struct Run {
    key: Key,
    /// The earliest published page for each block, or the null page.
    pages: Vec<PageId>,
    /// Later pages with the same content, as (offset, page), oldest first.
    duplicates: VecDeque<(u32, PageId)>,
    entries: u32,
}

#[derive(Debug, Clone)]
pub struct Store {
    pool: PagePool,
    pages: Vec<Page>,
    /// Cached pages with no holder, oldest first. A page that is hit leaves the null page behind.
    queue: VecDeque<PageId>,
    /// The ticket of the queue's front.
    front: u32,
    evictable: u32,
    runs: Vec<Run>,
    spare_runs: Vec<u32>,
    index: FxHashMap<Key, u32>,
    uncached: Vec<PageId>,
    /// Whether freed pages with no cache entry skip the queue.
    uncached_first: bool,
}

impl Store {
    pub fn new(total: u32, uncached_first: bool) -> Self {
        Self {
            pool: PagePool::new(total),
            pages: Vec::new(),
            queue: VecDeque::new(),
            front: 0,
            evictable: 0,
            runs: Vec::new(),
            spare_runs: Vec::new(),
            index: FxHashMap::default(),
            uncached: Vec::new(),
            uncached_first,
        }
    }

    #[inline]
    pub fn free(&self) -> u32 {
        self.pool.free() + self.evictable
    }

    pub fn holders(&self, page: PageId) -> u32 {
        self.pages[page as usize].holders
    }

    /// The cached pages of a segment from its first block on, with the null page for gaps.
    pub fn cached(&self, key: Key) -> &[PageId] {
        self.index.get(&key).map_or(&[], |&run| &self.runs[run as usize].pages)
    }

    /// Appends `count` pages to `table`, evicting once the empty ones run out. That many must be free.
    pub fn take(&mut self, count: u32, table: &mut Vec<PageId>) {
        let (start, empty) = (table.len(), count.min(self.pool.free()));
        if empty > 0 {
            self.pool.take(empty, table);
            let unused = Page { holders: 0, run: UNCACHED, offset: 0, ticket: 0 };
            self.pages.resize(self.pool.used() as usize + 1, unused);
            table[start..].iter().for_each(|&page| self.pages[page as usize].holders = 1);
        }
        self.evictable -= count - empty;
        while table.len() < start + count as usize {
            let page = self.queue.pop_front().expect("the caller counted the free pages");
            self.front = self.front.wrapping_add(1);
            if page != NULL_PAGE {
                self.unpublish(page);
                self.pages[page as usize].holders = 1;
                table.push(page);
            }
        }
    }

    /// Adds a holder to each cached page of a hit.
    pub fn hold(&mut self, pages: &[PageId]) {
        for &id in pages.iter().filter(|&&id| id != NULL_PAGE) {
            let page = &mut self.pages[id as usize];
            if page.holders == 0 {
                self.queue[page.ticket.wrapping_sub(self.front) as usize] = NULL_PAGE;
                self.evictable -= 1;
            }
            page.holders += 1;
        }
        if self.queue.len() > 2 * self.evictable as usize + 64 {
            self.queue.retain(|&page| page != NULL_PAGE);
            self.front = 0;
            (0..)
                .zip(&self.queue)
                .for_each(|(ticket, &page)| self.pages[page as usize].ticket = ticket);
        }
    }

    /// Drops a holder from each page, last first, so that a prefix outlives what follows it.
    pub fn release(&mut self, pages: &[PageId]) {
        let queued = self.queue.len();
        for &id in pages.iter().rev().filter(|&&id| id != NULL_PAGE) {
            let page = &mut self.pages[id as usize];
            page.holders -= 1;
            if page.holders > 0 {
                continue;
            }
            if page.run == UNCACHED && self.uncached_first {
                self.uncached.push(id);
            } else {
                page.ticket = self.front.wrapping_add(self.queue.len() as u32);
                self.queue.push_back(id);
            }
        }
        self.evictable += (self.queue.len() - queued) as u32;
        self.uncached.reverse();
        self.pool.give(&self.uncached);
        self.uncached.clear();
    }

    /// Gives cache entries to `pages`, which are the blocks at `offsets` within a segment.
    pub fn publish(&mut self, key: Key, offsets: Range<u32>, pages: &[PageId]) {
        if pages.iter().all(|&page| page == NULL_PAGE) {
            return;
        }
        let id = *self.index.entry(key).or_insert_with(|| {
            self.spare_runs.pop().unwrap_or_else(|| {
                self.runs.push(Run {
                    key,
                    pages: Vec::new(),
                    duplicates: VecDeque::new(),
                    entries: 0,
                });
                self.runs.len() as u32 - 1
            })
        });
        let run = &mut self.runs[id as usize];
        run.key = key;
        if run.pages.len() < offsets.end as usize {
            run.pages.resize(offsets.end as usize, NULL_PAGE);
        }
        for (offset, &page) in offsets.zip(pages).filter(|(_, page)| **page != NULL_PAGE) {
            match &mut run.pages[offset as usize] {
                first @ &mut NULL_PAGE => *first = page,
                _ => run.duplicates.push_back((offset, page)),
            }
            run.entries += 1;
            let page = &mut self.pages[page as usize];
            (page.run, page.offset) = (id, offset);
        }
    }

    /// Takes away a page's cache entry, if it has one.
    #[inline]
    pub fn unpublish(&mut self, id: PageId) {
        let page = &mut self.pages[id as usize];
        let (index, offset) = (std::mem::replace(&mut page.run, UNCACHED), page.offset);
        let Some(run) = self.runs.get_mut(index as usize) else { return };
        if run.duplicates.is_empty() {
            run.pages[offset as usize] = NULL_PAGE;
        } else {
            run.remove_among_duplicates(offset, id);
        }
        run.entries -= 1;
        if run.entries == 0 {
            run.pages.clear();
            self.index.remove(&run.key);
            self.spare_runs.push(index);
        }
    }
}

impl Run {
    #[cold]
    fn remove_among_duplicates(&mut self, offset: u32, page: PageId) {
        let is_first = self.pages[offset as usize] == page;
        let next = self
            .duplicates
            .iter()
            .position(|&(at, other)| at == offset && (is_first || other == page));
        let removed = next.and_then(|index| self.duplicates.remove(index));
        if is_first {
            self.pages[offset as usize] = removed.map_or(NULL_PAGE, |(_, heir)| heir);
        }
    }
}
