//! SGLang's guess at how much of their declared output the running requests will produce.

use dryserve_sim::kv::RadixCache;
use dryserve_sim::{Slot, Step};

/// The decode steps that a retraction makes room for.
pub(super) const RETRACT_DECODE_STEPS: u32 = 20;
/// The decode steps over which the ratio falls to its floor.
const DECAY_STEPS: f64 = 600.0;
/// The floor, as a share of the initial ratio.
const FLOOR_SHARE: f64 = 0.14;

/// A share from 0 to 1. It falls while decoding goes well, and jumps after a retraction.
#[derive(Debug)]
pub(super) struct NewTokenRatio {
    pub value: f64,
    initial: f64,
}

impl NewTokenRatio {
    pub fn new(initial: f64) -> Self {
        Self {
            value: initial,
            initial,
        }
    }

    pub fn reset(&mut self) {
        self.value = self.initial;
    }

    /// Moves it by one decode step.
    pub fn decay(&mut self) {
        let floor = self.initial * FLOOR_SHARE;
        self.value = (self.value - (self.initial - floor) / DECAY_STEPS).max(floor);
    }

    /// After a retraction, sets it to what the requests that are still `running` will have produced
    /// by the time that the room is used up.
    pub fn estimate(&mut self, running: &[Slot], step: &Step<'_, RadixCache>) {
        let mut produced_tokens = 0.0;
        let mut declared_tokens = 0.0;
        for &slot in running {
            produced_tokens += f64::from(step[slot].generated + RETRACT_DECODE_STEPS);
            declared_tokens += f64::from(step[slot].max_tokens);
        }
        self.value = (produced_tokens / (declared_tokens + 1.0)).min(1.0);
    }
}
