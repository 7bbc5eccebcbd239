//! Which of a replica's requests belong to one rank.

use crate::{Sequence, Slot, Status};

/// The requests that a rank was given. Ended ones are swept out now and then, so that ending a
/// request needs no search.
#[derive(Debug, Default)]
pub(super) struct Roster {
    entries: Vec<RosterEntry>,
}

#[derive(Debug, Clone, Copy)]
struct RosterEntry {
    slot: Slot,
    /// Tells the request from a later one that reuses its slot.
    order: u32,
}

impl RosterEntry {
    /// The request, unless it has ended.
    fn find(self, sequences: &[Sequence]) -> Option<&Sequence> {
        let sequence = &sequences[self.slot.index()];
        let is_open = sequence.order == self.order && sequence.status != Status::Finished;
        is_open.then_some(sequence)
    }
}

impl Roster {
    /// Adds a request to a rank that then has so many `open_requests`.
    pub(super) fn add(&mut self, slot: Slot, open_requests: u32, sequences: &[Sequence]) {
        let order = sequences[slot.index()].order;
        self.entries.push(RosterEntry { slot, order });
        if self.entries.len() > 2 * open_requests as usize + 64 {
            self.entries.retain(|entry| entry.find(sequences).is_some());
        }
    }

    /// The requests that hold pages.
    pub(super) fn running<'a>(
        &self,
        sequences: &'a [Sequence],
    ) -> impl Iterator<Item = &'a Sequence> {
        self.entries
            .iter()
            .filter_map(|entry| entry.find(sequences))
            .filter(|sequence| sequence.status.is_running())
    }
}
