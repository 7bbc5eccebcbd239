//! When batches run on a replica's GPUs.

use crate::{Nanos, StepTime};

/// The times of one batch.
#[derive(Debug, Clone, Copy, Default)]
pub struct Timing {
    /// When the host has launched it, and is free again.
    pub launched: Nanos,
    /// When the last stage finishes it.
    pub end: Nanos,
    /// The time that is booked to it.
    pub duration: Nanos,
}

/// A pipeline of equal stages, each of which runs one batch at a time.
#[derive(Debug, Clone)]
pub struct Device {
    /// When each stage but the last is next free.
    earlier_stages: Vec<Nanos>,
    last_end: Nanos,
}

impl Device {
    pub fn new(stages: u32) -> Self {
        Self {
            earlier_stages: vec![Nanos::ZERO; stages.saturating_sub(1) as usize],
            last_end: Nanos::ZERO,
        }
    }

    /// Runs a batch that was scheduled at `now`.
    #[inline]
    pub fn run(&mut self, now: Nanos, time: StepTime) -> Timing {
        let launched = now + time.host;
        let (mut ready, mut left) = (launched, time.device);
        let stages = self.earlier_stages.len() as u64 + 1;
        for free in &mut self.earlier_stages {
            let share = Nanos(time.device.0 / stages);
            ready = ready.max(*free) + share;
            (*free, left) = (ready, left - share);
        }
        let end = ready.max(self.last_end) + left;
        let duration = end - now.max(self.last_end);
        self.last_end = end;
        Timing { launched, end, duration }
    }
}
