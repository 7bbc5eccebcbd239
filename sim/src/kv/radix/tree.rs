//! A compressed trie over whole pages of text, with locks and an eviction order.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashMap;

use crate::{PageId, Path, SegmentId};

/// A node of a [`RadixCache`](super::RadixCache).
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(u32);

pub const ROOT: NodeId = NodeId(0);

/// Which unlocked leaf goes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Eviction {
    /// The least recently used.
    Lru,
    /// The least often inserted, then the least recently used.
    Lfu,
    /// Those inserted only once, then the least recently used.
    Slru,
}

#[derive(Debug, Clone, Default)]
pub struct Node {
    pub parent: NodeId,
    pub start: u32,
    pub end: u32,
    pub text: Path,
    /// Empty unless page ids are tracked.
    pub pages: Vec<PageId>,
    pub locks: u32,
    pub children: u32,
    pub inserts: u64,
    pub used: u64,
    /// When its branch was added. A split leaves it to both halves.
    pub born: u64,
}

/// The least is evicted first.
type LeafKey = (u64, u64, NodeId);

#[derive(Debug, Clone)]
pub struct Tree {
    page_size: u32,
    eviction: Eviction,
    nodes: Vec<Node>,
    spare: Vec<NodeId>,
    /// Siblings differ within their first page, and so in the segment of its last token.
    children: FxHashMap<(NodeId, SegmentId), NodeId>,
    /// The key of every unlocked leaf, among keys that no longer hold.
    leaves: BinaryHeap<Reverse<LeafKey>>,
    clock: u64,
    pub evictable_tokens: u32,
}

impl std::ops::Index<NodeId> for Tree {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.0 as usize]
    }
}

impl Tree {
    pub fn new(page_size: u32, eviction: Eviction) -> Self {
        Self {
            page_size,
            eviction,
            nodes: vec![Node::default()],
            spare: Vec::new(),
            children: FxHashMap::default(),
            leaves: BinaryHeap::new(),
            clock: 0,
            evictable_tokens: 0,
        }
    }

    /// `id` and the nodes above it, but for the root.
    pub fn ancestors(&self, id: NodeId) -> impl Iterator<Item = NodeId> + '_ {
        std::iter::successors(Some(id), |&id| Some(self[id].parent)).take_while(|&id| id != ROOT)
    }

    /// Follows the first `tokens` of `path`, a whole number of pages, as far as the tree has them.
    /// It stamps the nodes that it passes, splits the last if it ends inside, and returns that one.
    pub fn descend(&mut self, path: &Path, tokens: u32, inserting: bool) -> NodeId {
        let (mut id, mut position) = (ROOT, 0);
        while position < tokens {
            let Some(&child) = self
                .children
                .get(&(id, path.segment_at(position + self.page_size - 1)))
            else {
                break;
            };
            let agreed = self[child].text.agreement(path, position).min(tokens);
            position = agreed - agreed % self.page_size;
            let now = self.tick();
            self.change(child, |node| node.used = now);
            id = if position < self[child].end {
                self.split(child, position)
            } else {
                child
            };
            if inserting {
                self.change(id, |node| node.inserts += 1);
            }
        }
        id
    }

    /// Adds a leaf under `parent` for the text of `path` up to `end`.
    pub fn add_leaf(
        &mut self,
        parent: NodeId,
        path: &Path,
        end: u32,
        pages: Vec<PageId>,
    ) -> NodeId {
        let (start, now) = (self[parent].end, self.tick());
        let text = path.slice(start..end);
        let leaf = Node {
            parent,
            start,
            end,
            text,
            pages,
            locks: 0,
            children: 0,
            inserts: 1,
            used: now,
            born: now,
        };
        let id = self.place(leaf);
        self.change(parent, |node| node.children += 1);
        self.change(id, |_| {});

        self.evictable_tokens += end - start;
        id
    }

    /// Locks or unlocks the path from `id` to the root, once.
    pub fn set_lock(&mut self, mut id: NodeId, locked: bool) {
        while id != ROOT {
            let Node {
                parent,
                start,
                end,
                locks,
                ..
            } = self[id];
            match (locked, locks) {
                (true, 0) => self.evictable_tokens -= end - start,
                (false, 1) => self.evictable_tokens += end - start,
                _ => {}
            }
            self.change(id, |node| {
                node.locks = if locked { locks + 1 } else { locks - 1 }
            });
            id = parent;
        }
    }

    /// Removes the unlocked leaf that is first in the eviction order.
    pub fn evict(&mut self) -> Option<Node> {
        let id = loop {
            let Reverse(key @ (.., id)) = self.leaves.pop()?;
            if self.leaf_key(id) == Some(key) {
                break id;
            }
        };
        self.children.remove(&self.edge(&self[id]));
        let node = std::mem::take(&mut self.nodes[id.0 as usize]);
        self.change(node.parent, |parent| parent.children -= 1);
        self.evictable_tokens -= node.end - node.start;
        self.spare.push(id);
        Some(node)
    }

    /// Cuts a node at `position`. It keeps its id and its end, and the new upper half is returned.
    fn split(&mut self, id: NodeId, position: u32) -> NodeId {
        let (page_size, used) = (self.page_size, self.tick());
        let lower = &mut self.nodes[id.0 as usize];
        let cut = lower
            .pages
            .len()
            .min(((position - lower.start) / page_size) as usize);
        let (text, pages) = (
            lower.text.slice(lower.start..position),
            lower.pages.drain(..cut).collect(),
        );
        let upper = Node {
            end: position,
            text,
            pages,
            children: 1,
            used,
            ..*lower
        };
        let upper = self.place(upper);
        let lower = &mut self.nodes[id.0 as usize];
        (lower.parent, lower.start) = (upper, position);
        self.children.insert(self.edge(&self[id]), id);
        upper
    }

    fn place(&mut self, node: Node) -> NodeId {
        let id = self.spare.pop().unwrap_or_else(|| {
            self.nodes.push(Node::default());
            NodeId(self.nodes.len() as u32 - 1)
        });
        self.children.insert(self.edge(&node), id);
        self.nodes[id.0 as usize] = node;
        id
    }

    fn edge(&self, node: &Node) -> (NodeId, SegmentId) {
        (
            node.parent,
            node.text.segment_at(node.start + self.page_size - 1),
        )
    }

    /// Edits a node, and keeps the eviction order up to date.
    #[inline]
    fn change(&mut self, id: NodeId, edit: impl FnOnce(&mut Node)) {
        edit(&mut self.nodes[id.0 as usize]);
        let Some(key) = self.leaf_key(id) else { return };
        self.leaves.push(Reverse(key));
        if self.leaves.len() > 4 * self.nodes.len() {
            let ids = (0..self.nodes.len() as u32).map(NodeId);
            self.leaves = ids
                .filter_map(|id| self.leaf_key(id))
                .map(Reverse)
                .collect();
        }
    }

    fn leaf_key(&self, id: NodeId) -> Option<LeafKey> {
        let node = &self[id];
        // Neither the root nor a spare node has any tokens.
        (node.end > 0 && node.locks == 0 && node.children == 0).then_some(match self.eviction {
            Eviction::Lru => (0, node.used, id),
            Eviction::Lfu => (node.inserts, node.used, id),
            Eviction::Slru => (u64::from(node.inserts >= 2), node.used, id),
        })
    }

    fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }
}
