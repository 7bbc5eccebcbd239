//! The event loop over a fleet of replicas.
//!
//! Events at the same nanosecond run in this order:
//!
//! 1. Clients send requests, by id.
//! 2. Replicas act, by number. Each applies a result that is due, then takes in arrivals, then
//!    aborts, and then schedules.

mod batch;
mod coast;
mod device;
mod intake;
mod replica;
mod sampler;
mod senders;

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use replica::Replica;
pub use sampler::{Sample, Sampler};
use senders::Senders;

use crate::{
    CostModel, Detail, EngineFacts, Nanos, Observer, Record, ReplicaLoad, RoundRobin, Routed,
    Router, RunError, RunResult, Scheduler, Workload,
};

/// The most replicas in a fleet.
pub const MAX_REPLICAS: u32 = u16::MAX as u32;

/// Requests that a replica gathers before it runs, when nothing depends on its state. It then has
/// the processor's caches to itself for a while.
const RUN_AHEAD: usize = 2048;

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
    /// What moves its time.
    pub clock: Clock<'a>,
}

/// A workload, and the fleet that serves it.
pub struct Simulation<'a> {
    workload: &'a Workload,
    engines: Vec<Engine<'a>>,
    router: Box<dyn Router + 'a>,
    observers: Vec<&'a mut dyn Observer>,
    seed: u64,
}

/// What all replicas share.
struct Run<'a> {
    workload: &'a Workload,
    senders: Senders<'a>,
    has_feedback: bool,
    observers: Vec<&'a mut dyn Observer>,
    detail: Detail,
    seed: u64,
    result: RunResult,
    /// Set when the running replica has done something that the fleet must see first.
    must_yield: bool,
}

impl Run<'_> {
    fn observe(&mut self, mut event: impl FnMut(&mut dyn Observer)) {
        self.observers.iter_mut().for_each(|observer| event(*observer));
    }

    /// Clears `must_yield`, and says whether the run goes on.
    fn resume(&mut self) -> bool {
        if std::mem::take(&mut self.must_yield) {
            self.result.stopped_early |=
                self.observers.iter().any(|observer| observer.wants_to_stop());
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
            observers: Vec::new(),
            seed: 0,
        }
    }

    /// Replaces the router.
    pub fn router(self, router: Box<dyn Router + 'a>) -> Self {
        Self { router, ..self }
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

    /// Runs until every request has an outcome, or an observer asks to stop.
    pub fn run(self) -> Result<RunResult, RunError> {
        let Self { workload, engines, router, observers, seed } = self;
        let detail =
            observers.iter().map(|observer| observer.detail()).max().unwrap_or(Detail::Requests);
        let result = RunResult {
            records: vec![Record::default(); workload.requests.len()],
            ..RunResult::default()
        };
        let senders = Senders::new(workload);
        let has_feedback = senders.has_feedback();
        let replicas: Vec<_> = (0..)
            .zip(engines)
            .map(|(number, engine)| Replica::new(number, engine, detail))
            .collect();
        let mut fleet = Fleet {
            in_step: has_feedback || router.reads_load(),
            loads: replicas.iter().map(|replica| replica.load).collect(),
            events: BinaryHeap::new(),
            replicas,
            router,
            run: Run {
                workload,
                senders,
                has_feedback,
                observers,
                detail,
                seed,
                result,
                must_yield: false,
            },
        };
        fleet.run_to_end()?;
        let Fleet { replicas, run: Run { mut result, .. }, .. } = fleet;
        replicas.iter().for_each(|replica| result.totals.add(&replica.totals));
        Ok(result)
    }
}

struct Fleet<'a> {
    replicas: Vec<Replica<'a>>,
    loads: Vec<ReplicaLoad>,
    router: Box<dyn Router + 'a>,
    /// Whether replicas must be kept up to date with each other. If so, `events` has the next event
    /// of each, and perhaps some that no longer hold.
    in_step: bool,
    events: BinaryHeap<Reverse<(Nanos, usize)>>,
    run: Run<'a>,
}

impl Fleet<'_> {
    fn run_to_end(&mut self) -> Result<(), RunError> {
        while self.run.resume() {
            let next_send = self.run.senders.next_time();
            match self.events.peek() {
                Some(&Reverse((time, index))) if time < next_send => {
                    self.advance_earliest(time, index, next_send)?
                }
                _ if next_send < Nanos::NEVER => self.send(next_send)?,
                _ => break,
            }
        }
        for replica in &mut self.replicas {
            while self.run.resume() && replica.next_event() < Nanos::NEVER {
                replica.advance(Nanos::NEVER, &mut self.run)?;
            }
        }
        if self.run.resume() { self.replicas.iter().try_for_each(Replica::finish) } else { Ok(()) }
    }

    fn advance_earliest(
        &mut self,
        time: Nanos,
        index: usize,
        next_send: Nanos,
    ) -> Result<(), RunError> {
        self.events.pop();
        let replica = &mut self.replicas[index];
        if replica.next_event() != time {
            return Ok(());
        }
        // With feedback, another replica's next event may bring this one a request.
        let other = self.events.peek().filter(|_| self.run.has_feedback);
        let horizon = other.map_or(Nanos::NEVER, |&Reverse((time, other))| {
            time + Nanos(u64::from(index <= other))
        });
        replica.advance(horizon.min(next_send), &mut self.run)?;
        self.loads[index] = replica.load;
        if replica.next_event() < Nanos::NEVER {
            self.events.push(Reverse((replica.next_event(), index)));
        }
        Ok(())
    }

    fn send(&mut self, now: Nanos) -> Result<(), RunError> {
        let Some(id) = self.run.senders.send() else { return Ok(()) };
        let workload = self.run.workload;
        let request = &workload.requests[id as usize];
        let routed = Routed {
            id,
            now,
            prompt: workload.prompt(request),
            corpus: &workload.corpus,
            session: request.session,
        };
        let index = self.router.route(&routed, &self.loads).min(self.replicas.len() - 1);
        let record = &mut self.run.result.records[id as usize];
        (record.sent, record.replica) = (now, index as u16);
        let replica = &mut self.replicas[index];
        let before = replica.next_event();
        replica.receive(id, request, now);
        if self.in_step {
            self.loads[index] = replica.load;
            if replica.next_event() < before {
                self.events.push(Reverse((replica.next_event(), index)));
            }
        } else if replica.inbox.len() >= RUN_AHEAD {
            replica.advance(now, &mut self.run)?;
        }
        Ok(())
    }
}
