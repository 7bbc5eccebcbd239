//! The event loop over a fleet of replicas.
//!
//! Events at the same nanosecond run in this order:
//!
//! 1. The fleet changes, and KV and retried requests move between replicas.
//! 2. Clients send requests, by id.
//! 3. Replicas act, by number. Each applies a result that is due, then takes in arrivals, then
//!    aborts, and then schedules.

mod autoscaler;
mod batch;
mod coast;
mod device;
mod fleet;
mod handoff;
mod intake;
mod replica;
mod sampler;
mod senders;

use std::cmp::Reverse;
use std::collections::BinaryHeap;

pub use autoscaler::Autoscaler;
use fleet::{Event, Fleet};
use handoff::Link;
pub use sampler::{Sample, Sampler};
use senders::Senders;

use crate::check::Contract;
use crate::text::Sharing;
use crate::{
    CostModel, Detail, EngineFacts, Launch, Nanos, Observer, Record, RoundRobin, Router, RunError,
    RunResult, Scheduler, Workload,
};

/// The most replicas in a fleet.
pub const MAX_REPLICAS: u32 = u16::MAX as u32;

/// What moves a replica's time.
#[derive(Clone, Copy)]
pub enum Clock<'a> {
    /// Each step takes what a cost model says.
    Priced(&'a dyn CostModel),
    /// Each pass of the loop takes one [`Clock::STEP`], as in a recorded case.
    Steps,
}

impl Clock<'_> {
    /// The length of a pass under [`Clock::Steps`].
    pub const STEP: Nanos = Nanos(10_000_000);
}

/// One replica.
pub struct Engine<'a> {
    /// Its scheduler.
    pub scheduler: Box<dyn Scheduler + 'a>,
    /// The facts that its scheduler was built with.
    pub facts: &'a EngineFacts,
    /// What its scheduler is held to. Every step must keep the token budget and the sequence limit.
    pub contract: &'a Contract,
    /// What moves its time.
    pub clock: Clock<'a>,
}

/// Replicas that compute only prompts, and send the KV on to the others.
pub struct PrefillPool<'a> {
    /// The replicas. They are numbered after the others.
    pub engines: Vec<Engine<'a>>,
    /// How requests are spread over them.
    pub router: Box<dyn Router + 'a>,
    /// The time that one token's KV takes on the link, which all transfers share.
    pub link_nanos_per_token: f64,
}

/// A workload, and the fleet that serves it.
pub struct Simulation<'a> {
    workload: &'a Workload,
    engines: Vec<Engine<'a>>,
    router: Box<dyn Router + 'a>,
    prefill: Option<PrefillPool<'a>>,
    autoscaler: Option<Autoscaler<'a>>,
    losses: Vec<Nanos>,
    observers: Vec<&'a mut dyn Observer>,
    seed: u64,
    itl_window: Option<Nanos>,
}

/// What all replicas share.
struct Run<'a> {
    workload: &'a Workload,
    senders: Senders<'a>,
    sharing: Sharing,
    /// What a policy is told in place of an assumed `max_tokens`.
    longest_assumed_max_tokens: u32,
    /// Whether what one replica does can decide what another is given.
    has_feedback: bool,
    events: BinaryHeap<Reverse<(Nanos, Event)>>,
    link: Link,
    observers: Vec<&'a mut dyn Observer>,
    detail: Detail,
    seed: u64,
    result: RunResult,
    /// Set when the running replica has done something that the fleet must see first.
    must_yield: bool,
}

impl Run<'_> {
    fn observe(&mut self, mut event: impl FnMut(&mut dyn Observer)) {
        self.observers
            .iter_mut()
            .for_each(|observer| event(*observer));
    }

    #[inline]
    fn show(&mut self, launch: &Launch<'_>) {
        for observer in &mut self.observers {
            observer.on_schedule(launch);
            self.must_yield |= observer.wants_to_stop();
        }
    }

    fn post(&mut self, time: Nanos, event: Event) {
        self.events.push(Reverse((time, event)));
        self.must_yield = true;
    }

    /// Clears `must_yield`, and says whether the run goes on.
    fn resume(&mut self) -> bool {
        if std::mem::take(&mut self.must_yield) {
            self.result.stopped_early |= self
                .observers
                .iter()
                .any(|observer| observer.wants_to_stop());
        }
        !self.result.stopped_early
    }
}

impl<'a> Simulation<'a> {
    /// A fleet behind a round-robin router.
    ///
    /// # Panics
    ///
    /// If there are no engines, or more than [`MAX_REPLICAS`].
    pub fn new(workload: &'a Workload, engines: Vec<Engine<'a>>) -> Self {
        assert!(
            (1..=MAX_REPLICAS as usize).contains(&engines.len()),
            "a fleet has 1 to {MAX_REPLICAS} replicas"
        );
        Self {
            workload,
            engines,
            router: Box::new(RoundRobin::default()),
            prefill: None,
            autoscaler: None,
            losses: Vec::new(),
            observers: Vec::new(),
            seed: 0,
            itl_window: None,
        }
    }

    /// Replaces the router.
    pub fn router(self, router: Box<dyn Router + 'a>) -> Self {
        Self { router, ..self }
    }

    /// Has prompts computed by another pool.
    ///
    /// # Panics
    ///
    /// If it has no engines, or the two pools have more than [`MAX_REPLICAS`].
    pub fn prefill_pool(self, pool: PrefillPool<'a>) -> Self {
        assert!(
            (1..=MAX_REPLICAS as usize - self.engines.len()).contains(&pool.engines.len()),
            "a pool has a replica, and a fleet at most {MAX_REPLICAS}"
        );
        Self {
            prefill: Some(pool),
            ..self
        }
    }

    /// Lets the fleet grow from its first size, and shrink back.
    pub fn autoscaler(self, autoscaler: Autoscaler<'a>) -> Self {
        Self {
            autoscaler: Some(autoscaler),
            ..self
        }
    }

    /// Loses the newest replica at `time`, unless it is the only one. It finishes the step in hand,
    /// and its clients send their requests again.
    pub fn lose_replica_at(mut self, time: Nanos) -> Self {
        self.losses.push(time);
        self
    }

    /// Adds an observer.
    pub fn observer(mut self, observer: &'a mut dyn Observer) -> Self {
        self.observers.push(observer);
        self
    }

    /// Seeds the acceptance of draft tokens.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Also keeps the gaps between outputs apart by windows of this length, which is above zero.
    pub fn itl_window(self, length: Nanos) -> Self {
        Self {
            itl_window: Some(length),
            ..self
        }
    }

    /// Runs until every request has an outcome, or an observer asks to stop.
    pub fn run(self) -> Result<RunResult, RunError> {
        let Self {
            workload,
            engines,
            router,
            prefill,
            autoscaler,
            losses,
            observers,
            seed,
            itl_window,
        } = self;
        let detail = observers
            .iter()
            .map(|observer| observer.detail())
            .max()
            .unwrap_or(Detail::Requests);
        let result = RunResult {
            records: vec![Record::default(); workload.requests.len()],
            itl_window,
            ..RunResult::default()
        };
        let senders = Senders::new(workload);
        let run = Run {
            workload,
            has_feedback: senders.has_feedback(),
            sharing: Sharing::new(
                &workload.corpus,
                workload.requests.iter().map(|request| request.answer),
            ),
            senders,
            longest_assumed_max_tokens: workload.longest_assumed_max_tokens(),
            events: losses
                .into_iter()
                .map(|time| Reverse((time, Event::Loss)))
                .collect(),
            link: Link {
                nanos_per_token: prefill
                    .as_ref()
                    .map_or(0.0, |pool| pool.link_nanos_per_token),
                free: Nanos::ZERO,
            },
            observers,
            detail,
            seed,
            result,
            must_yield: false,
        };
        Fleet::new(
            run,
            engines,
            router,
            prefill.map(|pool| (pool.engines, pool.router)),
            autoscaler,
        )
        .run_to_end()
    }
}
