//! The trait that a scheduling policy implements.

use crate::fast_forward::OptIn;
use crate::kv::{BlockCache, KvCache};
use crate::{Proposal, Rejection, Sequence, Slot, Step};

/// Chooses the batches of one rank. Only the first three methods are needed.
#[allow(unused_variables)]
pub trait Policy<C: KvCache = BlockCache> {
    /// Queues a new request.
    fn add(&mut self, sequence: &Sequence);

    /// Forgets a request that has finished or was aborted. It may be running or waiting. Its pages
    /// are released next.
    fn remove(&mut self, sequence: &Sequence, cache: &mut C);

    /// Builds the next batch.
    fn schedule(&mut self, step: &mut Step<'_, C>);

    /// Says what it would run, before any rank builds its batch. The
    /// [`Coordinator`](crate::Coordinator) sees all the proposals, and its answer is
    /// [`Step::context_allowed`].
    fn propose(&mut self, step: &mut Step<'_, C>) -> Proposal {
        Proposal::default()
    }

    /// Called when a request's prefill is computed, and its first token since admission has come.
    fn prefilled(&mut self, sequence: &Sequence, cache: &mut C) {}

    /// Called when the engine has nothing to do.
    fn idle(&mut self) {}

    /// The most output tokens that a prompt of this length can be given, or why it cannot run.
    fn output_room(&self, prompt_len: u32, cache: &C) -> Result<u32, Rejection> {
        cache.output_room(prompt_len).ok_or(Rejection::KvPool)
    }

    /// The free pages that it has promised to its `running` requests. Under prefill/decode
    /// disaggregation, incoming KV may not take them.
    fn promised_pages(&self, running: &mut dyn Iterator<Item = &Sequence>, cache: &C) -> u32 {
        0
    }

    /// Whether a request that is preempted while in a batch in flight loses that batch's token.
    fn discards_preempted_output(&self) -> bool {
        false
    }

    /// For how many more passes it would repeat its last batch, which holds only decodes, provided
    /// that pages last and no request arrives or ends. Those passes are fast-forwarded: `schedule`
    /// is not called for them.
    fn repeats(&self, cache: &C) -> u32 {
        0
    }

    /// Moves its own counters as `passes` repeats would have. The requests of the `batch` and the
    /// cache are still as they were before the first of those passes.
    fn skip(&mut self, passes: u32, batch: &mut dyn Iterator<Item = &Sequence>, cache: &mut C) {}

    /// Asks for more [fast-forwarding](crate::fast_forward) than `repeats` gives. Few policies need
    /// it. With `None`, every [`Sequence`] and page table that the policy reads is up to date.
    fn fast_forward(&self) -> Option<OptIn> {
        None
    }
}

/// Removes `slot` from a policy's list, keeping the order of the rest. Returns whether it was there.
pub fn remove_slot(slots: &mut Vec<Slot>, slot: Slot) -> bool {
    let Some(index) = slots.iter().position(|&other| other == slot) else {
        return false;
    };
    slots.remove(index);
    true
}
