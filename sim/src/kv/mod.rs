//! The paged KV cache: one pool of pages, and the structures that engines keep over it.

mod block;
mod host;
mod pool;
mod radix;

pub use block::{BlockCache, BlockCacheConfig, Reservation};
pub(crate) use host::HostTier;
pub use radix::{Branch, Eviction, NodeId, RadixCache, RadixCacheConfig};

use crate::fast_forward::FastForwardCache;
use crate::{Path, SchedulerOutput, Sequence, Slot};

/// The pages that an operation needs are not free.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
#[error("not enough free KV pages")]
pub struct NoRoom;

/// When a cache must next hear of a request. This keeps it out of most decode steps.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Due {
    /// Once it is scheduled up to this token.
    pub grow: u32,
    /// Once this many of its tokens are both known and scheduled.
    pub publish: u32,
}

impl Due {
    const NEVER: Self = Self {
        grow: u32::MAX,
        publish: u32::MAX,
    };
}

/// One rank's pages and prefix cache.
///
/// Policies read it, and leave the operations that change it to [`Step`](crate::Step).
#[allow(unused_variables)]
pub trait KvCache {
    /// Pages that nobody holds, cached ones included.
    fn free_pages(&self) -> u32;

    /// Pages that requests can hold.
    fn total_pages(&self) -> u32;

    /// The pages that a context of `tokens` takes.
    fn pages_for(&self, tokens: u32) -> u32;

    /// The most output tokens that a prompt can be given if it has the pool to itself.
    fn output_room(&self, prompt_len: u32) -> Option<u32>;

    /// Learns the text of a new request.
    fn add(&mut self, slot: Slot, path: &Path);

    /// How many leading tokens of a waiting request are cached. At least one token is left out.
    fn lookup(&mut self, sequence: &Sequence) -> u32;

    /// Takes the hit that `lookup` has just found, and pages for `tokens` from `start` on. The KV
    /// between the hit and `start` is copied in from elsewhere.
    fn admit(&mut self, sequence: &Sequence, start: u32, tokens: u32) -> Result<Due, NoRoom>;

    /// Takes pages for a running request's next `tokens`.
    fn grow(&mut self, sequence: &Sequence, tokens: u32) -> Result<Due, NoRoom>;

    /// A result has confirmed as many of a request's tokens as [`Due::publish`] asked for.
    fn confirm(&mut self, sequence: &Sequence) -> Due {
        Due::default()
    }

    /// Tokens past the request's `computed` will not be computed after all.
    fn withdraw(&mut self, sequence: &Sequence) {}

    /// Lets go of all of a request's pages.
    fn release(&mut self, sequence: &Sequence);

    /// The same for a request that will never run again.
    fn retire(&mut self, sequence: &Sequence) {
        self.release(sequence);
    }

    /// Holds free pages for no request, such as those of KV that is in transit.
    fn set_aside(&mut self, pages: u32) {}

    /// Frees pages that were set aside.
    fn give_back(&mut self, pages: u32) {}

    /// The pages that are set aside, a dummy's included.
    fn pages_aside(&self) -> u32 {
        0
    }

    /// The rank runs a dummy request.
    fn hold_dummy(&mut self) {}

    /// That dummy's step is over.
    fn release_dummy(&mut self) {}

    /// Its side of [fast-forwarding](crate::fast_forward). Without one, no step is skipped.
    fn fast_forward(&mut self) -> Option<&mut dyn FastForwardCache> {
        None
    }

    /// Asks for page ids. A cache in which they decide nothing need not keep them before this.
    fn track_pages(&mut self) {}

    /// Fills in a batch's `page_ids`, `remapped` and `num_common_prefix_pages`.
    fn describe(&mut self, output: &mut SchedulerOutput) {}
}

/// For an engine that keeps nothing between steps.
#[derive(Debug, Clone, Copy, Default)]
pub struct NoCache;

impl KvCache for NoCache {
    fn free_pages(&self) -> u32 {
        0
    }

    fn total_pages(&self) -> u32 {
        0
    }

    fn output_room(&self, _: u32) -> Option<u32> {
        Some(u32::MAX)
    }

    fn add(&mut self, _: Slot, _: &Path) {}

    fn lookup(&mut self, _: &Sequence) -> u32 {
        0
    }

    fn pages_for(&self, _: u32) -> u32 {
        0
    }

    fn admit(&mut self, _: &Sequence, _: u32, _: u32) -> Result<Due, NoRoom> {
        Ok(Due::NEVER)
    }

    fn grow(&mut self, _: &Sequence, _: u32) -> Result<Due, NoRoom> {
        Ok(Due::NEVER)
    }

    fn release(&mut self, _: &Sequence) {}
}

/// The entry of a table kept by slot, which grows to hold it.
fn entry<T: Default>(table: &mut Vec<T>, slot: Slot) -> &mut T {
    if slot.index() >= table.len() {
        table.resize_with(slot.index() + 1, T::default);
    }
    &mut table[slot.index()]
}
