//! The loop over all replicas: routing requests, and events that change the fleet.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use super::autoscaler::Wishes;
use super::handoff::{Offer, Role};
use super::replica::Replica;
use super::{Autoscaler, Engine, MAX_REPLICAS, Run};
use crate::{Nanos, ReplicaLoad, RequestId, Routed, Router, RunError, RunResult};

/// Requests that a replica gathers before it runs, when nothing depends on its state. It then has
/// the processor's caches to itself for a while.
const RUN_AHEAD: usize = 2048;

/// Something that concerns more than one replica. At the same time, they go in this order.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Event {
    /// The newest serving replica is lost.
    Loss,
    /// A new replica has started up.
    Ready(u32),
    /// The autoscaler reads the load.
    Scale,
    /// An offer's KV has left its prefill replica.
    Sent(Offer),
    /// A prompt is computed, and needs a decode replica.
    Offer(Offer),
    /// A lost replica's request starts again.
    Retry(RequestId),
}

/// The replicas that take requests of one kind, in order of their numbers.
pub struct Pool<'a> {
    loads: Vec<ReplicaLoad>,
    router: Box<dyn Router + 'a>,
}

pub struct Fleet<'a> {
    replicas: Vec<Replica<'a>>,
    /// By replica; `None` for those of the prefill pool. One that is still serving ends at `NEVER`.
    rentals: Vec<Option<Range<Nanos>>>,
    serving: Pool<'a>,
    prefill: Option<Pool<'a>>,
    /// Replicas that are starting up.
    ordered: Vec<u32>,
    least_replicas: u32,
    autoscaler: Option<(Autoscaler<'a>, Wishes)>,
    /// Whether replicas must be kept up to date with each other. If so, `due` has the next event of
    /// each, and perhaps some that no longer hold.
    in_step: bool,
    due: BinaryHeap<Reverse<(Nanos, usize)>>,
    run: Run<'a>,
}

impl<'a> Fleet<'a> {
    pub fn new(
        mut run: Run<'a>,
        engines: Vec<Engine<'a>>,
        router: Box<dyn Router + 'a>,
        prefill: Option<(Vec<Engine<'a>>, Box<dyn Router + 'a>)>,
        autoscaler: Option<Autoscaler<'a>>,
    ) -> Self {
        if autoscaler.is_some() {
            run.post(Autoscaler::INTERVAL, Event::Scale);
        }
        run.has_feedback |= prefill.is_some() || !run.events.is_empty();
        let (prefill_engines, prefill_router) = prefill.unzip();
        let mut fleet = Self {
            replicas: Vec::new(),
            rentals: Vec::new(),
            in_step: run.has_feedback
                || (router.reads_load() && router.candidates(engines.len()).is_none()),
            serving: Pool {
                loads: Vec::new(),
                router,
            },
            prefill: prefill_router.map(|router| Pool {
                loads: Vec::new(),
                router,
            }),
            ordered: Vec::new(),
            least_replicas: engines.len() as u32,
            autoscaler: autoscaler.map(|autoscaler| (autoscaler, Wishes::default())),
            due: BinaryHeap::new(),
            run,
        };
        fleet.serving.loads = engines
            .into_iter()
            .map(|engine| fleet.add(engine, Some(Nanos::ZERO)))
            .collect();
        let prefill_loads = prefill_engines
            .into_iter()
            .flatten()
            .map(|engine| fleet.add(engine, None))
            .collect();
        if let Some(pool) = &mut fleet.prefill {
            pool.loads = prefill_loads;
        }
        fleet
    }

    pub fn run_to_end(mut self) -> Result<RunResult, RunError> {
        while self.run.resume() {
            let next_send = self.run.senders.next_time();
            let next_event = self
                .run
                .events
                .peek()
                .map_or(Nanos::NEVER, |event| event.0.0);
            let next = next_send.min(next_event);
            match self.due.peek() {
                Some(&Reverse((time, index))) if time < next => {
                    self.advance_earliest(time, index, next)?
                }
                _ if next == Nanos::NEVER => break,
                _ if next_event == next => self.handle_event()?,
                _ => self.send(next)?,
            }
        }
        for replica in &mut self.replicas {
            while self.run.resume() && replica.next_event() < Nanos::NEVER {
                replica.advance(Nanos::NEVER, &mut self.run)?;
            }
        }
        if self.run.resume() {
            self.replicas.iter().try_for_each(Replica::finish)?;
        }
        let (mut result, end) = (
            self.run.result,
            self.replicas
                .iter()
                .map(|replica| replica.last_end)
                .max()
                .unwrap_or_default(),
        );
        for (replica, rental) in self.replicas.iter().zip(self.rentals) {
            result.totals.add(&replica.totals);
            result
                .rentals
                .extend(rental.map(|rental| {
                    rental.start.min(end)..rental.end.max(replica.last_end).min(end)
                }));
        }
        for window in result.itl_by_window.values() {
            result.itl.merge(window);
        }
        Ok(result)
    }

    /// Makes a replica: of the main pool if it is `rented_from` some time, and else of the prefill pool.
    fn add(&mut self, engine: Engine<'a>, rented_from: Option<Nanos>) -> ReplicaLoad {
        let role = match (rented_from, &self.prefill) {
            (None, _) => Role::Prefill,
            (_, Some(_)) => Role::Decode,
            (_, None) => Role::Whole,
        };
        let replica = Replica::new(self.replicas.len() as u32, role, engine, self.run.detail);
        let load = replica.load;
        self.replicas.push(replica);
        self.rentals
            .push(rented_from.map(|start| start..Nanos::NEVER));
        load
    }

    fn advance_earliest(
        &mut self,
        time: Nanos,
        index: usize,
        until: Nanos,
    ) -> Result<(), RunError> {
        self.due.pop();
        if self.replicas[index].next_event() == time {
            // With feedback, another replica's next event may bring this one a request.
            let other = self.due.peek().filter(|_| self.run.has_feedback);
            let horizon = other.map_or(Nanos::NEVER, |&Reverse((time, other))| {
                time + Nanos(u64::from(index <= other))
            });
            self.replicas[index].advance(horizon.min(until), &mut self.run)?;
            self.note_change(index, Nanos::NEVER);
        }
        Ok(())
    }

    /// Brings the routers' view of a replica up to date, and its place in `due` if it was at `before`.
    fn note_change(&mut self, index: usize, before: Nanos) {
        let replica = &self.replicas[index];
        let pool = self
            .prefill
            .as_mut()
            .filter(|_| replica.role == Role::Prefill)
            .unwrap_or(&mut self.serving);
        let (load, loads) = (replica.load, &mut pool.loads);
        // It is at its own number until replicas come and go.
        let at = match loads.get(index) {
            Some(known) if known.replica == load.replica => Ok(index),
            _ => loads.binary_search_by_key(&load.replica, |load| load.replica),
        };
        if let Ok(at) = at {
            loads[at] = load;
        }
        if replica.next_event() < before {
            self.due.push(Reverse((replica.next_event(), index)));
        }
    }

    /// Gives a replica an input.
    fn tell(&mut self, index: usize, input: impl FnOnce(&mut Replica<'a>)) {
        let before = self.replicas[index].next_event();
        input(&mut self.replicas[index]);
        if self.in_step {
            self.note_change(index, before);
        }
    }

    fn send(&mut self, now: Nanos) -> Result<(), RunError> {
        let Some(id) = self.run.senders.send() else {
            return Ok(());
        };
        self.run.result.records[id as usize].sent = now;
        self.dispatch(id, now)
    }

    /// Routes a request to the pool that computes its prompt.
    fn dispatch(&mut self, id: RequestId, now: Nanos) -> Result<(), RunError> {
        if !self.in_step {
            for index in self
                .serving
                .router
                .candidates(self.replicas.len())
                .into_iter()
                .flatten()
            {
                self.replicas[index].advance(now, &mut self.run)?;
                self.serving.loads[index] = self.replicas[index].load;
            }
        }
        let index =
            self.prefill
                .as_mut()
                .unwrap_or(&mut self.serving)
                .route(id, now, &mut self.run);
        let request = &self.run.workload.requests[id as usize];
        self.tell(index, |replica| replica.receive(id, request, now));
        let replica = &mut self.replicas[index];
        if !self.in_step && replica.inbox.len() >= RUN_AHEAD {
            replica.advance(now, &mut self.run)?;
        }
        Ok(())
    }

    fn handle_event(&mut self) -> Result<(), RunError> {
        let Some(Reverse((now, event))) = self.run.events.pop() else {
            return Ok(());
        };
        match event {
            Event::Retry(id) => return self.dispatch(id, now),
            Event::Offer(offer) => {
                let index = self.serving.route(offer.id, now, &mut self.run);
                self.tell(index, |replica| replica.offer(offer, now));
            }
            Event::Sent(offer) => self.tell(offer.source as usize, |replica| {
                replica.sent(offer.pages, now)
            }),
            Event::Loss => {
                if let Some(index) = self.retire(now) {
                    self.tell(index, |replica| {
                        (replica.is_lost, replica.news) = (true, replica.news.min(now))
                    });
                }
            }
            Event::Ready(number) => {
                if let Some(at) = self.ordered.iter().position(|&other| other == number) {
                    self.serving
                        .loads
                        .push(self.replicas[self.ordered.remove(at) as usize].load);
                }
            }
            Event::Scale => self.scale(now),
        }
        Ok(())
    }

    /// Stops routing to the newest replica, unless it is the only one.
    fn retire(&mut self, now: Nanos) -> Option<usize> {
        let has_others = self.serving.loads.len() > 1;
        let index = self.serving.loads.pop_if(|_| has_others)?.replica as usize;
        self.rentals[index].as_mut()?.end = now;
        Some(index)
    }

    fn scale(&mut self, now: Nanos) {
        let Some((mut autoscaler, mut wishes)) = self.autoscaler.take() else {
            return;
        };
        let open = self.serving.loads.iter().map(|load| load.requests).sum();
        let size = wishes.size(&autoscaler, now, open, self.least_replicas) as usize;
        while self.serving.loads.len() + self.ordered.len() < size
            && self.replicas.len() < MAX_REPLICAS as usize
        {
            let number = self.add((autoscaler.new_engine)(), Some(now)).replica;
            self.ordered.push(number);
            self.run
                .post(now + autoscaler.startup_delay, Event::Ready(number));
        }
        for _ in size..self.serving.loads.len() + self.ordered.len() {
            match self
                .ordered
                .pop()
                .and_then(|number| self.rentals[number as usize].as_mut())
            {
                Some(rental) => rental.end = now,
                None => _ = self.retire(now),
            }
        }
        if !self.due.is_empty() || self.run.senders.next_time() < Nanos::NEVER {
            self.run.post(now + Autoscaler::INTERVAL, Event::Scale);
        }
        self.autoscaler = Some((autoscaler, wishes));
    }
}

impl Pool<'_> {
    /// Chooses a replica for a request, and returns its number.
    fn route(&mut self, id: RequestId, now: Nanos, run: &mut Run<'_>) -> usize {
        let (workload, request) = (run.workload, &run.workload.requests[id as usize]);
        let routed = Routed {
            id,
            now,
            prompt: workload.prompt(request),
            corpus: &workload.corpus,
            session: request.session,
        };
        let number = self.loads[self
            .router
            .route(&routed, &self.loads)
            .min(self.loads.len() - 1)]
        .replica;
        run.result.records[id as usize].replica = number as u16;
        number as usize
    }
}
