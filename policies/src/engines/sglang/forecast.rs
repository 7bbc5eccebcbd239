//! Admission under `ignore_eos`, where output lengths are exact and peak KV use can be forecast.

use dryserve_sim::fast_forward::FastForwardStep;
use dryserve_sim::kv::RadixCache;
use dryserve_sim::{Slot, Step};
use rustc_hash::{FxBuildHasher, FxHashSet};

/// What happens to the KV cache up to the end of one request.
struct RequestEnd {
    slot: Slot,
    /// The tokens that it has yet to add, which is also the steps until it ends.
    growth: i64,
    /// The tokens that it holds now and that no later request shares.
    freed: i64,
}

/// Whether these requests, all decoding together, will always need fewer than `room` tokens more
/// than they hold now. Those that end first give theirs back.
pub(super) fn peak_is_under(
    room: i64,
    slots: impl Iterator<Item = Slot> + Clone,
    step: &Step<'_, RadixCache>,
) -> bool {
    let growth = |slot| i64::from(step.progress(slot).remaining() + 1);
    // Mostly there is room even if none gives anything back.
    if slots.clone().map(growth).sum::<i64>() < room {
        return true;
    }
    let mut ends: Vec<_> = slots
        .map(|slot| RequestEnd {
            slot,
            growth: growth(slot),
            freed: 0,
        })
        .collect();
    ends.sort_by_key(|end| end.growth);

    // From the last to end, so that a node is freed by the last request that uses it.
    let mut used_later = FxHashSet::with_capacity_and_hasher(ends.len(), FxBuildHasher);
    for end in ends.iter_mut().rev() {
        end.freed = i64::from(step.progress(end.slot).tokens());
        for branch in step.cache().branches(end.slot) {
            let is_last_user = used_later.insert(branch.node);
            if !is_last_user {
                end.freed -= i64::from(branch.tokens);
                break;
            }
        }
    }

    // Use peaks just before each request ends.
    let mut freed = 0;
    for (ended, end) in ends.iter().enumerate() {
        let still_running = (ends.len() - ended) as i64;
        if end.growth * still_running - freed >= room {
            return false;
        }
        freed += end.freed;
    }
    true
}
