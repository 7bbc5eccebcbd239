//! Sizing a fleet to its load.

use std::collections::VecDeque;

use super::Engine;
use crate::Nanos;

/// Keeps the open requests of each replica near a target, as Kubernetes' horizontal autoscaler does.
///
/// The fleet starts at its least size. A new replica is paid for at once and serves, with a cold
/// cache, after the start-up delay. One that is let go takes no more requests and is paid for
/// until it has finished those that it has.
pub struct Autoscaler<'a> {
    /// The most replicas.
    pub max_replicas: u32,
    /// The open requests that one replica should have.
    pub target_requests: f64,
    /// From ordering a replica to its first request.
    pub startup_delay: Nanos,
    /// The fleet shrinks only to the largest size that was wanted within this time.
    pub scale_down_delay: Nanos,
    /// Makes a replica.
    pub new_engine: Box<dyn FnMut() -> Engine<'a> + 'a>,
}

impl Autoscaler<'_> {
    /// How often the load is read.
    pub const INTERVAL: Nanos = Nanos(15_000_000_000);
}

/// The sizes that the load has lately called for.
#[derive(Debug, Default)]
pub struct Wishes(VecDeque<(Nanos, u32)>);

impl Wishes {
    /// The size that the fleet should have, with `open` requests and at least `least` replicas.
    pub fn size(&mut self, autoscaler: &Autoscaler<'_>, now: Nanos, open: u32, least: u32) -> u32 {
        let wanted = (f64::from(open) / autoscaler.target_requests).ceil() as u32;
        self.0
            .retain(|&(time, size)| time + autoscaler.scale_down_delay > now && size > wanted);
        self.0.push_back((now, wanted));
        self.0[0].1.min(autoscaler.max_replicas).max(least)
    }
}
