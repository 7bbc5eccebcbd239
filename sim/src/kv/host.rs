//! A second tier of KV cache, in host memory.

use super::Eviction;
use super::radix::tree::Tree;
use crate::Path;

/// Copies of what a rank has computed, least recently used out first. They are written in the
/// background at no cost, and copied back when a request is admitted.
#[derive(Debug, Clone)]
pub struct HostTier {
    tree: Tree,
    page_size: u32,
    capacity_tokens: u32,
}

impl HostTier {
    pub fn new(capacity_tokens: u32, page_size: u32) -> Self {
        Self {
            tree: Tree::new(page_size, Eviction::Lru),
            page_size,
            capacity_tokens: capacity_tokens.min(u32::MAX / 2),
        }
    }

    /// How many of the first `tokens` of `path` it has.
    pub fn lookup(&mut self, path: &Path, tokens: u32) -> u32 {
        let node = self.tree.descend(path, tokens - tokens % self.page_size, false);
        self.tree[node].end
    }

    /// Keeps the whole pages of the first `tokens` of `path`.
    pub fn store(&mut self, path: &Path, tokens: u32) {
        let end = tokens.min(self.capacity_tokens) / self.page_size * self.page_size;
        let node = self.tree.descend(path, end, true);
        if self.tree[node].end < end {
            self.tree.add_leaf(node, path, end, Vec::new());
        }
        while self.tree.evictable_tokens > self.capacity_tokens && self.tree.evict().is_some() {}
    }
}
