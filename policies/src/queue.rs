//! A waiting queue.

use std::collections::BTreeSet;

use dryserve_sim::Slot;

/// Requests in the order of a key, smallest first. Any of them can leave in logarithmic time.
#[derive(Debug, Clone)]
pub struct Queue<K> {
    order: BTreeSet<(K, Slot)>,
    keys: Vec<Option<K>>,
}

impl<K> Default for Queue<K> {
    fn default() -> Self {
        Self { order: BTreeSet::new(), keys: Vec::new() }
    }
}

impl<K: Ord + Copy> Queue<K> {
    /// Adds a request, or moves one that is there. Keys should differ: end them with `Sequence::order`.
    pub fn insert(&mut self, slot: Slot, key: K) {
        self.remove(slot);
        self.keys.resize(self.keys.len().max(slot.index() + 1), None);
        self.keys[slot.index()] = Some(key);
        self.order.insert((key, slot));
    }

    /// Removes a request, and returns whether it was there.
    pub fn remove(&mut self, slot: Slot) -> bool {
        let key = self.keys.get_mut(slot.index()).and_then(Option::take);
        key.is_some_and(|key| self.order.remove(&(key, slot)))
    }

    /// The request at the front.
    pub fn first(&self) -> Option<Slot> {
        self.order.first().map(|&(_, slot)| slot)
    }

    /// The requests in order.
    pub fn iter(&self) -> impl Iterator<Item = Slot> + '_ {
        self.order.iter().map(|&(_, slot)| slot)
    }

    /// Whether no request waits.
    pub fn is_empty(&self) -> bool {
        self.order.is_empty()
    }
}
