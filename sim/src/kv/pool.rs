//! The pages that hold nothing.

use std::ops::Range;

use crate::PageId;

/// The page that is never allocated. It stands in a table for pages that have left a window.
pub(super) const NULL_PAGE: PageId = 0;

/// Empty pages, numbered from 1. The last one given back is the first taken, and those never used
/// come after, so a large pool costs nothing until it is used.
///
/// No decision depends on which page is which. So until [`track`](Self::track) is called they are
/// only counted, and every list of ids stays empty.
#[derive(Debug, Clone)]
pub(super) struct PagePool {
    free: u32,
    tracked: bool,
    /// Pages 1 to this have been taken at some time.
    used: u32,
    returned: Vec<PageId>,
}

impl PagePool {
    pub(super) fn new(total: u32) -> Self {
        Self {
            free: total,
            tracked: false,
            used: 0,
            returned: Vec::new(),
        }
    }

    pub(super) fn track(&mut self) {
        self.tracked = true;
    }

    #[inline]
    pub(super) fn is_tracked(&self) -> bool {
        self.tracked
    }

    #[inline]
    pub(super) fn free(&self) -> u32 {
        self.free
    }

    /// Takes `count` pages, which must be free, and appends their ids.
    #[inline]
    pub(super) fn take(&mut self, count: u32, ids: &mut Vec<PageId>) {
        self.free -= count;
        if self.tracked {
            self.take_ids(count, ids);
        }
    }

    /// Takes `count` pages back. The last of `ids` is the next to be taken.
    #[inline]
    pub(super) fn give(&mut self, count: u32, ids: &[PageId]) {
        self.free += count;
        if self.tracked {
            self.returned.extend_from_slice(ids);
        }
    }

    #[inline(never)]
    fn take_ids(&mut self, count: u32, ids: &mut Vec<PageId>) {
        let reused = self.returned.len().min(count as usize);
        let first_reused = self.returned.len() - reused;
        ids.extend(self.returned.drain(first_reused..).rev());
        let fresh = count - reused as u32;
        ids.extend(self.used + 1..self.used + 1 + fresh);
        self.used += fresh;
    }
}

/// Pages that are held for no request, such as those of KV in transit.
#[derive(Debug, Clone, Default)]
pub(super) struct UnownedPages {
    pub count: u32,
    /// Empty unless page ids are tracked.
    pub ids: Vec<PageId>,
}

impl UnownedPages {
    /// Returns the latest `pages` of them to the pool.
    #[inline]
    pub(super) fn give_back(&mut self, pages: u32, pool: &mut PagePool) {
        self.count -= pages;
        pool.give(pages, &split_ids(&mut self.ids, self.count));
    }
}

/// The ids of some of a table's pages, or none if they are not tracked.
pub(super) fn ids_at(ids: &[PageId], pages: Range<u32>) -> &[PageId] {
    ids.get(pages.start as usize..pages.end as usize)
        .unwrap_or_default()
}

/// Takes the ids from index `at` on out of a list, which is empty if they are not tracked.
pub(super) fn split_ids(ids: &mut Vec<PageId>, at: u32) -> Vec<PageId> {
    if ids.is_empty() {
        Vec::new()
    } else {
        ids.split_off(at as usize)
    }
}
