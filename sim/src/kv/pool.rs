//! The ids of pages that hold nothing.

use crate::PageId;

/// The page that is never allocated. It stands in a table for pages that have left a window.
pub const NULL_PAGE: PageId = 0;

/// Empty pages, numbered from 1. The last one given back is the first taken, and those never used
/// come after, so a large pool costs nothing until it is used.
#[derive(Debug, Clone)]
pub struct PagePool {
    total: u32,
    /// Pages 1 to this have been taken at some time.
    used: u32,
    returned: Vec<PageId>,
}

impl PagePool {
    pub fn new(total: u32) -> Self {
        Self { total, used: 0, returned: Vec::new() }
    }

    #[inline]
    pub fn free(&self) -> u32 {
        self.total - self.used + self.returned.len() as u32
    }

    /// The highest id taken so far.
    pub fn used(&self) -> u32 {
        self.used
    }

    /// Appends `count` pages to `table`. That many must be free.
    pub fn take(&mut self, count: u32, table: &mut Vec<PageId>) {
        let reused = self.returned.len().min(count as usize);
        table.extend(self.returned.drain(self.returned.len() - reused..).rev());
        let fresh = count - reused as u32;
        table.extend(self.used + 1..self.used + 1 + fresh);
        self.used += fresh;
    }

    /// Takes pages back. The last of them is the next to be taken.
    pub fn give(&mut self, pages: &[PageId]) {
        self.returned.extend_from_slice(pages);
    }
}
