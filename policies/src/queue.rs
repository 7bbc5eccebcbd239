//! A waiting queue.

use std::collections::BTreeSet;

use dryserve_sim::Slot;

/// Requests in the order of a key, smallest first. Any of them can leave in logarithmic time.
#[derive(Debug, Clone)]
pub struct Queue<K> {
    /// The front is kept out of the tree, since most queues never hold more than one request.
    first: Option<(K, Slot)>,
    rest: BTreeSet<(K, Slot)>,
    /// By slot: the key of each request that is in the queue.
    keys: Vec<Option<K>>,
}

impl<K> Default for Queue<K> {
    fn default() -> Self {
        Self {
            first: None,
            rest: BTreeSet::new(),
            keys: Vec::new(),
        }
    }
}

impl<K: Ord + Copy> Queue<K> {
    /// Adds a request, or moves one that is there. Keys should differ: end them with `Sequence::order`.
    pub fn insert(&mut self, slot: Slot, key: K) {
        self.remove(slot);
        if slot.index() >= self.keys.len() {
            self.keys.resize(slot.index() + 1, None);
        }
        self.keys[slot.index()] = Some(key);
        let entry = (key, slot);
        if let Some(first) = self.first {
            self.first = Some(first.min(entry));
            self.rest.insert(first.max(entry));
        } else {
            self.first = Some(entry);
        }
    }

    /// Removes a request, and returns whether it was there.
    pub fn remove(&mut self, slot: Slot) -> bool {
        let Some(key) = self.keys.get_mut(slot.index()).and_then(Option::take) else {
            return false;
        };
        if self.first() == Some(slot) {
            self.first = self.rest.pop_first();
        } else {
            self.rest.remove(&(key, slot));
        }
        true
    }

    /// The request at the front.
    pub fn first(&self) -> Option<Slot> {
        self.first.map(|(_, slot)| slot)
    }

    /// The requests in order.
    pub fn iter(&self) -> impl Iterator<Item = Slot> + '_ {
        self.first.iter().chain(&self.rest).map(|&(_, slot)| slot)
    }

    /// Whether no request waits.
    pub fn is_empty(&self) -> bool {
        self.first.is_none()
    }
}
