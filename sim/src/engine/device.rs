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

impl Timing {
    /// The times of a batch that is scheduled at `now` on a single stage, which is `free` from then on.
    #[inline]
    pub fn after(free: Nanos, now: Nanos, time: StepTime) -> Self {
        let launched = now + time.host;
        let end = launched.max(free) + time.device;
        Self {
            launched,
            end,
            duration: Nanos(end.0 - now.max(free).0),
        }
    }
}

/// A pipeline of equal stages, each of which runs one batch at a time.
#[derive(Debug, Clone)]
pub struct Device {
    /// When each stage but the last is next free.
    earlier_stages: Vec<Nanos>,
    pub last_end: Nanos,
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
        let (mut ready, mut left) = (now + time.host, time.device);
        let stages = self.earlier_stages.len() as u64 + 1;
        for free in &mut self.earlier_stages {
            let share = Nanos(time.device.0 / stages);
            ready = ready.max(*free) + share;
            (*free, left) = (ready, left - share);
        }
        // To the last stage, the wait for the others is like the wait for the host.
        let last = Timing::after(
            self.last_end,
            now,
            StepTime {
                host: ready - now,
                device: left,
            },
        );
        self.last_end = last.end;
        Timing {
            launched: now + time.host,
            ..last
        }
    }
}
