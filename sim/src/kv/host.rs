//! A second tier of KV cache, in host memory.

use std::ops::Range;

use rustc_hash::FxHashSet;

use super::Eviction;
use super::radix::tree::Tree;
use crate::{Offloading, Path, Phase, Scheduled, Slot, Text};

/// Copies of what a rank has computed, least recently used out first. They are written in the
/// background at no cost, and copied back when a request is admitted.
#[derive(Debug, Clone)]
pub struct HostTier {
    tree: Tree,
    page_size: u32,
    capacity_tokens: u32,
    pub offloading: Offloading,
    /// The pinned pages, each as the text that it ends.
    pinned: FxHashSet<Text>,
    /// By slot, if pages are pinned.
    writers: Vec<Writer>,
}

#[derive(Debug, Clone, Default)]
struct Writer {
    /// The leading tokens that it has written, or found there.
    written: u32,
    pinned: Vec<Text>,
}

impl HostTier {
    pub fn new(capacity_tokens: u32, page_size: u32, offloading: Offloading) -> Self {
        Self {
            tree: Tree::new(page_size, Eviction::Lru),
            page_size,
            capacity_tokens: capacity_tokens.min(u32::MAX / 2),
            offloading,
            pinned: FxHashSet::default(),
            writers: Vec::new(),
        }
    }

    pub fn pins(&self) -> bool {
        self.offloading == Offloading::Pinned
    }

    /// How many of the first `tokens` of `path` can be read.
    pub fn lookup(&mut self, path: &Path, tokens: u32) -> u32 {
        let stored = self.stored(path, tokens);
        if self.pinned.is_empty() {
            return stored;
        }
        // A request that leaves stores its whole text, of which another may still pin the start.
        let mut pages = pages(path, 0..stored, self.page_size);
        let first_pinned = pages.find(|page| self.pinned.contains(page));
        first_pinned.map_or(stored, |page| page.tokens() - self.page_size)
    }

    fn stored(&mut self, path: &Path, tokens: u32) -> u32 {
        let node = self
            .tree
            .descend(path, tokens - tokens % self.page_size, false);
        self.tree[node].end
    }

    /// Keeps the whole pages of the first `tokens` of `path`.
    pub fn store(&mut self, path: &Path, tokens: u32) {
        let end = tokens.min(self.unpinned_tokens()) / self.page_size * self.page_size;
        let node = self.tree.descend(path, end, true);
        if self.tree[node].end < end {
            self.tree.add_leaf(node, path, end, Vec::new());
        }
        self.evict();
    }

    /// Writes and pins the pages that `entry` fills and any that it was refused before, all or
    /// none. Returns the pages that were searched in vain for room: none, or the whole tier.
    #[inline]
    pub fn pin(&mut self, entry: &Scheduled, path: &Path) -> u32 {
        let (index, page) = (entry.slot.index(), self.page_size);
        if entry.phase == Phase::New {
            super::entry(&mut self.writers, entry.slot).written = 0;
        }
        let end = entry.num_computed_tokens + entry.tokens - u32::from(entry.drafts);
        let written = self.writers[index].written;
        if end < written + page {
            return 0;
        }
        let start = written.max(self.stored(path, end));
        let room = (self.unpinned_tokens() / page) as usize;
        let (pinned, writer) = (&mut self.pinned, &mut self.writers[index]);
        // Its last pages are the likeliest to be new, so that a refusal comes quickly.
        let pages = pages(path, start..end, page).rev();
        let held = writer.pinned.len();
        writer
            .pinned
            .extend(pages.filter(|page| !pinned.contains(page)).take(room + 1));
        if writer.pinned.len() - held > room {
            writer.pinned.truncate(held);
            return self.capacity_tokens / page;
        }
        pinned.extend(&writer.pinned[held..]);
        writer.written = end - end % page;
        self.evict();
        0
    }

    /// Lets the pages that a request has pinned be read and evicted.
    pub fn unpin(&mut self, slot: Slot, path: &Path) {
        let writer = self
            .writers
            .get_mut(slot.index())
            .filter(|writer| !writer.pinned.is_empty());
        if let Some(Writer { written, pinned }) = writer {
            pinned
                .drain(..)
                .for_each(|page| _ = self.pinned.remove(&page));
            let written = *written;
            self.store(path, written);
        }
    }

    fn unpinned_tokens(&self) -> u32 {
        self.capacity_tokens - self.pinned.len() as u32 * self.page_size
    }

    fn evict(&mut self) {
        while self.tree.evictable_tokens > self.unpinned_tokens() && self.tree.evict().is_some() {}
    }
}

/// The pages of `path` that end within `tokens`, each as the text that it ends.
fn pages(path: &Path, tokens: Range<u32>, size: u32) -> impl DoubleEndedIterator<Item = Text> {
    let ends = (tokens.start / size..tokens.end / size).map(move |page| (page + 1) * size);
    ends.map(|end| Text::new(path.segment_at(end - 1), end))
}
