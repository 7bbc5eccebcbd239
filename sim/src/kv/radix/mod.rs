//! SGLang's radix cache: a tree that owns the pages of finished text, locked by those who use it.

pub(super) mod tree;

use tree::Tree;
pub use tree::{Eviction, NodeId};

use super::pool::{PagePool, ids_at, split_ids};
use super::{Due, KvCache, NoRoom, entry};
use crate::fast_forward::FastForwardCache;
use crate::{PageId, Path, Remap, SchedulerOutput, Sequence, Slot};

/// The settings of a [`RadixCache`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RadixCacheConfig {
    /// Pages in the pool.
    pub pages: u32,
    /// Tokens in a page.
    pub page_size: u32,
    /// Whether anything is inserted at all.
    pub enabled: bool,
    /// Which leaves go first.
    pub eviction: Eviction,
}

/// What a policy may read of a node.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Branch {
    /// The node.
    pub node: NodeId,
    /// The tokens from the root to its end.
    pub tokens: u32,
    /// Its place among its siblings, in the order they were added.
    pub born: u64,
}

/// What the cache keeps for one request.
#[derive(Debug, Clone, Default)]
struct Holding {
    path: Path,
    /// The end of its latest match, or of what it has locked.
    node: NodeId,
    locked: bool,
    /// The tokens that its table has slots for, the tree's part included.
    slots: u32,
    /// Empty unless page ids are tracked.
    table: Vec<PageId>,
    reported: usize,
}

/// A pool of pages under a radix tree. The policy decides when requests are inserted.
#[derive(Debug, Clone)]
pub struct RadixCache {
    config: RadixCacheConfig,
    tree: Tree,
    pool: PagePool,
    /// Pages that are held for no request.
    aside: (u32, Vec<PageId>),
    holdings: Vec<Holding>,
    remapped: Vec<Remap>,
}

impl RadixCache {
    /// An empty cache.
    pub fn new(config: RadixCacheConfig) -> Self {
        let pages = config.pages.min(u32::MAX / 2 / config.page_size);
        Self {
            config: RadixCacheConfig { pages, ..config },
            tree: Tree::new(config.page_size, config.eviction),
            pool: PagePool::new(pages),
            aside: (0, Vec::new()),
            holdings: Vec::new(),
            remapped: Vec::new(),
        }
    }

    /// Its settings.
    pub fn config(&self) -> RadixCacheConfig {
        self.config
    }

    /// Slots that are unallocated.
    pub fn free_tokens(&self) -> u32 {
        self.pool.free() * self.config.page_size
    }

    /// Slots that are unallocated, or cached and locked by nobody.
    pub fn available_tokens(&self) -> u32 {
        self.free_tokens() + self.tree.evictable_tokens
    }

    /// The tokens that a running request's pages have slots for.
    #[inline]
    pub fn slots(&self, slot: Slot) -> u32 {
        self.holdings[slot.index()].slots
    }

    /// Matches the first `tokens` of a request that holds nothing, and returns the match's length.
    /// That counts as a use of the nodes, and may split one.
    pub fn match_prefix(&mut self, slot: Slot, tokens: u32) -> u32 {
        let holding = &mut self.holdings[slot.index()];
        holding.node = self.tree.descend(
            &holding.path,
            tokens - tokens % self.config.page_size,
            false,
        );
        self.tree[holding.node].end
    }

    /// The nodes of a request's latest match or lock, deepest first.
    pub fn branches(&self, slot: Slot) -> impl Iterator<Item = Branch> + '_ {
        let nodes = self.tree.ancestors(self.holdings[slot.index()].node);
        nodes.map(|node| Branch {
            node,
            tokens: self.tree[node].end,
            born: self.tree[node].born,
        })
    }

    /// A name for the first `tokens` of a request, equal for requests that share that many.
    pub fn prefix_key(&self, slot: Slot, tokens: u32) -> crate::SegmentId {
        self.holdings[slot.index()].path.segment_at(tokens - 1)
    }

    /// Locks or unlocks a waiting request's latest match. While it is locked it is the request's hit.
    pub fn set_lock(&mut self, slot: Slot, locked: bool) {
        let holding = &mut self.holdings[slot.index()];
        if std::mem::replace(&mut holding.locked, locked) != locked {
            self.tree.set_lock(holding.node, locked);
        }
    }

    /// Evicts whole leaves until `tokens` slots are unallocated, or none is left.
    #[inline(never)]
    pub fn make_room(&mut self, tokens: u32) {
        while self.free_tokens() < tokens {
            let Some(node) = self.tree.evict() else {
                return;
            };
            self.give(node.end - node.start, &node.pages);
        }
    }

    /// Puts the whole pages of a running request's first `tokens` in the tree, and moves its lock
    /// to their end. Where the tree has them already, the request's own copy is freed.
    pub fn insert(&mut self, sequence: &Sequence, tokens: u32) {
        if !self.config.enabled {
            return;
        }
        let page_size = self.config.page_size;
        let (end, index) = (tokens - tokens % page_size, sequence.slot.index());
        let (old, path) = (self.holdings[index].node, &self.holdings[index].path);
        let mut node = self.tree.descend(path, end, true);
        let (locked, found) = (self.tree[old].end, self.tree[node].end);
        if end <= locked {
            return;
        }
        if found > locked {
            self.adopt(sequence, node, locked);
        }
        let holding = &mut self.holdings[index];
        if found < end {
            let pages = ids_at(&holding.table, found / page_size..end / page_size);
            node = self.tree.add_leaf(node, &holding.path, end, pages.to_vec());
        }
        self.tree.set_lock(node, true);
        self.tree.set_lock(old, false);
        holding.node = node;
    }

    /// Swaps a request's own pages from `start` to the end of `node` for the tree's.
    fn adopt(&mut self, sequence: &Sequence, node: NodeId, start: u32) {
        let mut own = Vec::new();
        if self.pool.is_tracked() {
            let first = start / self.config.page_size;
            let pages = self.pages_to(node).split_off(first as usize);
            let table = &mut self.holdings[sequence.slot.index()].table;
            own.extend(table.splice(
                first as usize..first as usize + pages.len(),
                pages.iter().copied(),
            ));
            self.remapped.push(Remap {
                id: sequence.id,
                first,
                pages,
            });
        }
        self.give(self.tree[node].end - start, &own);
    }

    /// The pages from the root to the end of `node`.
    fn pages_to(&self, node: NodeId) -> Vec<PageId> {
        let nodes: Vec<_> = self.tree.ancestors(node).collect();
        nodes
            .iter()
            .rev()
            .flat_map(|&node| &self.tree[node].pages)
            .copied()
            .collect()
    }

    fn give(&mut self, tokens: u32, ids: &[PageId]) {
        self.pool.give(tokens / self.config.page_size, ids);
    }

    /// Gives a request slots up to `end`.
    #[inline(always)]
    fn extend(&mut self, slot: Slot, end: u32) -> Result<Due, NoRoom> {
        let (missing, page_size) = (end.saturating_sub(self.slots(slot)), self.config.page_size);
        let pages = if missing <= 1 {
            missing
        } else {
            missing.div_ceil(page_size)
        };
        if pages > self.pool.free() {
            if pages > self.free_pages() {
                return Err(NoRoom);
            }
            self.make_room(pages * page_size);
        }
        let holding = &mut self.holdings[slot.index()];
        self.pool.take(pages, &mut holding.table);
        holding.slots += pages * page_size;
        Ok(Due {
            grow: holding.slots + 1,
            ..Due::NEVER
        })
    }
}

impl KvCache for RadixCache {
    fn free_pages(&self) -> u32 {
        self.available_tokens() / self.config.page_size
    }

    fn total_pages(&self) -> u32 {
        self.config.pages
    }

    fn pages_for(&self, tokens: u32) -> u32 {
        tokens.div_ceil(self.config.page_size)
    }

    fn output_room(&self, prompt_len: u32) -> Option<u32> {
        (self.config.pages * self.config.page_size)
            .checked_sub(prompt_len)
            .map(|room| room + 1)
    }

    fn add(&mut self, slot: Slot, path: &Path) {
        entry(&mut self.holdings, slot).path.copy_from(path);
    }

    fn lookup(&mut self, sequence: &Sequence) -> u32 {
        let holding = &self.holdings[sequence.slot.index()];
        if holding.locked {
            self.tree[holding.node].end
        } else {
            self.match_prefix(sequence.slot, sequence.tokens() - 1)
        }
    }

    fn admit(&mut self, sequence: &Sequence, start: u32, tokens: u32) -> Result<Due, NoRoom> {
        let slot = sequence.slot;
        let Holding { node, locked, .. } = self.holdings[slot.index()];
        self.set_lock(slot, true);
        let hit = self.tree[node].end;
        if self.pages_for(start + tokens - hit) > self.free_pages() {
            self.set_lock(slot, locked);
            return Err(NoRoom);
        }
        self.holdings[slot.index()].slots = hit;
        if self.pool.is_tracked() {
            self.holdings[slot.index()].table = self.pages_to(node);
        }
        self.extend(slot, start + tokens)
    }

    #[inline(always)]
    fn grow(&mut self, sequence: &Sequence, tokens: u32) -> Result<Due, NoRoom> {
        self.extend(sequence.slot, sequence.computed + tokens)
    }

    fn withdraw(&mut self, sequence: &Sequence) {
        let (holding, page_size) = (
            &mut self.holdings[sequence.slot.index()],
            self.config.page_size,
        );
        let kept = sequence.computed.next_multiple_of(page_size);
        let unused = std::mem::replace(&mut holding.slots, kept) - kept;
        let pages = split_ids(&mut holding.table, kept / page_size);
        self.give(unused, &pages);
    }

    fn release(&mut self, sequence: &Sequence) {
        let holding = &mut self.holdings[sequence.slot.index()];
        let (shared, table) = (
            self.tree[holding.node].end,
            std::mem::take(&mut holding.table),
        );
        let own = std::mem::take(&mut holding.slots) - shared;
        holding.reported = 0;
        self.give(
            own,
            table
                .get((shared / self.config.page_size) as usize..)
                .unwrap_or_default(),
        );
        self.set_lock(sequence.slot, false);
        self.remapped.retain(|remap| remap.id != sequence.id);
    }

    fn set_aside(&mut self, pages: u32) {
        self.make_room(pages * self.config.page_size);
        self.pool.take(pages, &mut self.aside.1);
        self.aside.0 += pages;
    }

    fn give_back(&mut self, pages: u32) {
        self.aside.0 -= pages;
        self.pool
            .give(pages, &split_ids(&mut self.aside.1, self.aside.0));
    }

    fn pages_aside(&self) -> u32 {
        self.aside.0
    }

    #[inline]
    fn fast_forward(&mut self) -> Option<&mut dyn FastForwardCache> {
        Some(self)
    }

    fn track_pages(&mut self) {
        self.pool.track();
    }

    fn describe(&mut self, output: &mut SchedulerOutput) {
        output.remapped.append(&mut self.remapped);
        for entry in &output.scheduled {
            let holding = &mut self.holdings[entry.slot.index()];
            let reported = std::mem::replace(&mut holding.reported, holding.table.len());
            output
                .page_ids
                .push(vec![holding.table[reported..].to_vec()]);
        }
        let common = match output.leading_entry() {
            None => 0,
            Some(only) if output.scheduled.len() == 1 => self.slots(only.slot),
            Some(first) => {
                let mut branches = self.branches(first.slot);
                let shared = branches
                    .find(|branch| self.tree[branch.node].locks as usize >= output.scheduled.len());
                shared.map_or(0, |branch| branch.tokens)
            }
        };
        output
            .num_common_prefix_pages
            .push(common / self.config.page_size);
    }
}

impl FastForwardCache for RadixCache {
    fn decodes_that_fit(&self, requests: u32) -> u32 {
        self.free_pages()
            .checked_div(requests)
            .map_or(u32::MAX, |rounds| rounds * self.config.page_size)
    }

    fn can_defer_growth(&self) -> bool {
        true
    }
}
