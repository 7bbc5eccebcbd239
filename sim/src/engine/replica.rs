//! One replica's loop: take arrivals, schedule a batch, launch it, apply the oldest result.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use super::batch::{Batch, Padding};
use super::coast::Coast;
use super::device::{Device, Timing};
use super::fleet::Event;
use super::handoff::{Handoffs, Role};
use super::intake::Incoming;
use super::sampler::{Client, Sampler};
use super::{Clock, Engine, Run};
use crate::acceptance::Acceptance;
use crate::{
    Detail, Emitted, Fault, Invariant, Nanos, Outcome, Pass, Path, Phase, Rejection, ReplicaLoad,
    RequestId, RunError, Slot, StepTime, Totals, Update,
};

/// Empty passes in a row after which only an arrival can help. Policies may count passes to wait.
const EMPTY_PASSES: u32 = 256;
/// Passes that preempt or sleep with no token coming out, after which a run counts as stuck.
const FRUITLESS_PASSES: u32 = 100_000;

pub struct Replica<'a> {
    pub(super) engine: Engine<'a>,
    pub(super) load: ReplicaLoad,
    pub(super) totals: Totals,
    /// When the host is next free.
    pub(super) now: Nanos,
    /// The loop sleeps until this, or until an input.
    wake: Nanos,
    /// Whether the next event is the oldest batch's result, rather than a pass.
    awaits_result: bool,
    pub(super) device: Device,
    /// The most batches in flight.
    pub(super) depth: usize,
    pub(super) in_flight: VecDeque<Box<Batch>>,
    /// Batches that have been applied, the latest last.
    #[expect(
        clippy::vec_box,
        reason = "a batch moves between the two queues in every pass"
    )]
    pub(super) applied: Vec<Box<Batch>>,
    pub(super) passes: u64,
    pub(super) coast: Coast,
    pub(super) sliding_window: Option<u32>,
    pub(super) padding: Padding<'a>,
    /// When tokens last went out.
    pub(super) last_tokens: Nanos,
    empty_passes: u32,
    fruitless_passes: u32,

    pub(super) front_end_free: Nanos,
    pub(super) inbox: VecDeque<Incoming>,
    pub(super) role: Role,
    pub(super) handoffs: Handoffs,
    /// The earliest time of an input other than arrivals and aborts that it has not yet seen.
    pub(super) news: Nanos,
    pub(super) is_lost: bool,
    /// When it last ended a request.
    pub(super) last_end: Nanos,
    pub(super) deadlines: BinaryHeap<Reverse<(Nanos, RequestId, Slot)>>,
    pub(super) clients: Vec<Client>,
    /// Slots of ended requests, each with the passes that had run when it ended.
    pub(super) closed_slots: VecDeque<(u64, Slot)>,

    pub(super) path: Path,
    acceptance: Acceptance,
    pass: Pass,
    ended: Vec<(Slot, Outcome)>,
    emitted: Vec<Emitted>,
    free_pages: Vec<u32>,
}

impl<'a> Replica<'a> {
    pub fn new(number: u32, role: Role, mut engine: Engine<'a>, detail: Detail) -> Self {
        let sliding_window = match engine.clock {
            Clock::Priced(cost) => cost.sliding_window(),
            Clock::Steps => None,
        };
        match detail {
            Detail::Requests | Detail::Loads
                if engine.facts.pipeline_stages == 1 && sliding_window.is_none() =>
            {
                if let Some(scheduler) = engine.scheduler.fast_forward() {
                    scheduler.allow_grouping();
                }
            }
            Detail::Pages => engine.scheduler.report_pages(),
            _ => {}
        }
        Self {
            load: ReplicaLoad {
                replica: number,
                requests: 0,
            },
            totals: Totals::default(),
            now: Nanos::ZERO,
            wake: Nanos::NEVER,
            awaits_result: false,
            device: Device::new(engine.facts.pipeline_stages),
            depth: engine.facts.batches_in_flight() as usize,
            in_flight: VecDeque::new(),
            applied: Vec::new(),
            passes: 0,
            coast: Coast::default(),
            padding: Padding::new(&engine.facts.graphs),
            sliding_window,
            last_tokens: Nanos::ZERO,
            empty_passes: 0,
            fruitless_passes: 0,
            front_end_free: Nanos::ZERO,
            inbox: VecDeque::new(),
            role,
            handoffs: Handoffs::default(),
            news: Nanos::NEVER,
            is_lost: false,
            last_end: Nanos::ZERO,
            deadlines: BinaryHeap::new(),
            clients: Vec::new(),
            closed_slots: VecDeque::new(),
            path: Path::default(),
            acceptance: Acceptance::new(engine.facts.speculation),
            pass: Pass::default(),
            ended: Vec::new(),
            emitted: Vec::new(),
            free_pages: Vec::new(),
            engine,
        }
    }

    /// When it next does anything, or `NEVER`.
    #[inline]
    pub fn next_event(&self) -> Nanos {
        if self.awaits_result || self.wake <= self.now {
            return self.now;
        }
        let time = self.wake.min(self.next_input()).max(self.now);
        match self.engine.clock {
            Clock::Steps => Nanos(time.0.div_ceil(Clock::STEP.0).saturating_mul(Clock::STEP.0)),
            Clock::Priced(_) => time,
        }
    }

    /// Runs its events before `until`, or until the run must look at other replicas.
    pub fn advance(&mut self, until: Nanos, run: &mut Run<'_>) -> Result<(), RunError> {
        while self.next_event() < until && !run.must_yield {
            if self.awaits_result {
                self.apply_oldest(run);
            } else if !self.coast(until, run) {
                self.pass(run).map_err(|fault| self.error(fault))?;
            }
        }
        Ok(())
    }

    /// Checks that a replica with no events left has no requests left either.
    pub fn finish(&self) -> Result<(), RunError> {
        match self.open_requests() {
            stuck if stuck.is_empty() => Ok(()),
            stuck => Err(self.error(Fault::stuck(
                Invariant::NoDeadlock,
                "it schedules nothing",
                stuck,
            ))),
        }
    }

    fn error(&self, fault: Fault) -> RunError {
        RunError {
            replica: self.load.replica,
            at: self.now,
            fault,
        }
    }

    fn pass(&mut self, run: &mut Run<'_>) -> Result<(), Fault> {
        (self.now, self.wake) = (self.next_event(), Nanos::ZERO);
        if self.is_lost {
            self.vanish(run);
            return Ok(());
        }
        if self.role != Role::Whole {
            self.exchange(run);
        }
        if self.next_input() <= self.now {
            self.take_inputs(run);
        }
        if self.engine.scheduler.has_work() {
            self.wake = self.engine.scheduler.hold_until(self.now);
            if self.wake > self.now {
                return Ok(());
            }
            let has_tokens = self.launch(run)?;
            if self.in_flight.len() < self.depth && (has_tokens || self.engine.scheduler.has_work())
            {
                self.end_pass();
                return Ok(());
            }
        } else {
            self.engine.scheduler.idle();
        }
        match self.in_flight.front() {
            Some(oldest) => {
                (self.now, self.awaits_result) = (self.now.max(oldest.timing.end), true)
            }
            None => self.wake = Nanos::NEVER,
        }
        Ok(())
    }

    /// Drops everything, and has its requests sent again.
    fn vanish(&mut self, run: &mut Run<'_>) {
        for id in self.open_requests() {
            self.totals.retries += 1;
            run.post(self.now, Event::Retry(id));
        }
        self.refuse_offers(run);
        (0..self.clients.len()).for_each(|index| self.take_credit(Slot(index as u32)));
        self.clients.clear();
        self.inbox.clear();
        self.deadlines.clear();
        (self.wake, self.news, self.load.requests) = (Nanos::NEVER, Nanos::NEVER, 0);
        run.observe(|observer| observer.on_loss(self.load.replica, self.now));
    }

    fn end_pass(&mut self) {
        if matches!(self.engine.clock, Clock::Steps) {
            self.now += Clock::STEP;
        }
    }

    /// Schedules a batch and puts it in flight, even if it is empty. Returns whether it has tokens.
    fn launch(&mut self, run: &mut Run<'_>) -> Result<bool, Fault> {
        let mut batch = self
            .applied
            .pop()
            .unwrap_or_else(|| Box::new(Batch::new(self.engine.scheduler.ranks())));
        batch.outputs.iter_mut().for_each(|output| output.clear());
        (self.pass.now, self.pass.wake_at) = (self.now, None);
        self.engine
            .scheduler
            .schedule(&mut self.pass, &mut batch.outputs);
        if let Some(fault) = self.pass.fault.take() {
            return Err(fault);
        }
        while let Some(credit) = self.pass.credits.pop() {
            self.credit(credit);
        }
        batch.drops = !self.pass.dropped.is_empty();
        while let Some((slot, outcome)) = self.pass.dropped.pop() {
            // Whatever a scheduler calls it, the client did not abort and has no whole output. The
            // other reasons for a rejection were ruled out when the request arrived.
            let outcome = match outcome {
                Outcome::Rejected(
                    Rejection::TokenBudget | Rejection::QueueFull | Rejection::Policy,
                ) => outcome,
                _ => Outcome::Dropped,
            };
            self.close(slot, outcome, run);
        }
        batch.measure(self.sliding_window, &mut self.padding);
        let mut time = StepTime::default();
        batch.timing = Timing {
            launched: self.now,
            end: self.now,
            duration: Nanos::ZERO,
        };
        if !batch.is_empty() {
            if let Clock::Priced(cost) = self.engine.clock {
                time = cost.price(&batch.shapes);
                batch.timing = self.device.run(self.now, time);
            }
            self.totals
                .add_steps(&batch.counts, 1, batch.timing.duration);
        }
        if batch.counts.has_context || batch.preempts() {
            self.count_admissions(&batch, run);
        }
        if run.detail > Detail::Requests {
            run.show(&batch.launch(self.load.replica, self.now, time));
        }
        // Observers have seen the batch by now, so a report can show it.
        for output in &batch.outputs {
            let tokens = output.total_num_scheduled_tokens;
            self.engine
                .contract
                .check_limits(tokens, output.requests(), output.load.running)?;
        }
        let (has_tokens, preempts) = (!batch.is_empty(), batch.preempts());
        (self.now, self.passes) = (batch.timing.launched, self.passes + 1);
        self.in_flight.push_back(batch);
        self.watch_progress(has_tokens, preempts)?;
        Ok(has_tokens)
    }

    fn count_admissions(&mut self, batch: &Batch, run: &mut Run<'_>) {
        for output in &batch.outputs {
            self.totals.preemptions += output.preempted_req_ids.len() as u64;
            for &id in &output.preempted_req_ids {
                let record = &mut run.result.records[id as usize];
                record.preemptions = record.preemptions.saturating_add(1);
            }
            self.totals.host_tokens += output
                .copies
                .iter()
                .filter(|copy| copy.from_host)
                .map(|copy| u64::from(copy.tokens))
                .sum::<u64>();
            for entry in output
                .scheduled
                .iter()
                .filter(|entry| entry.phase == Phase::New)
            {
                if self.role == Role::Decode {
                    self.handoffs.admitted(entry.id);
                    continue;
                }
                let record = &mut run.result.records[entry.id as usize];
                record.queued_ms = (self.now - record.sent).as_millis() as f32;
                record.cached_tokens = entry.num_computed_tokens;
                self.totals.prefix_queries +=
                    u64::from(run.workload.requests[entry.id as usize].prompt_len);
                self.totals.prefix_hits += u64::from(entry.num_computed_tokens);
            }
        }
    }

    /// Sleeps when passes come out empty, and fails when they go on without any token.
    fn watch_progress(&mut self, has_tokens: bool, preempts: bool) -> Result<(), Fault> {
        let stalled = !has_tokens && self.in_flight.iter().all(|batch| batch.is_empty());
        let wake_at = self.pass.wake_at.filter(|&time| stalled && time > self.now);
        self.empty_passes = if stalled && !preempts && wake_at.is_none() {
            self.empty_passes + 1
        } else {
            0
        };
        if let Some(time) = wake_at {
            self.wake = time;
        } else if self.empty_passes >= EMPTY_PASSES {
            (self.wake, self.empty_passes) = (Nanos::NEVER, 0);
        }
        self.fruitless_passes += u32::from(preempts || wake_at.is_some());
        if self.fruitless_passes < FRUITLESS_PASSES {
            return Ok(());
        }
        let (invariant, verb) = if preempts {
            (Invariant::NoEndlessPreemption, "preempted")
        } else {
            (Invariant::NoDeadlock, "slept")
        };
        let reason = format!("it {verb} {FRUITLESS_PASSES} times with no token coming out");
        Err(Fault::stuck(invariant, &reason, self.open_requests()))
    }

    fn apply_oldest(&mut self, run: &mut Run<'_>) {
        self.awaits_result = false;
        let Some(batch) = self.in_flight.pop_front() else {
            return;
        };
        let observed = run.detail > Detail::Loads;
        self.emitted.clear();
        let mut sampler = Sampler {
            clients: &mut self.clients,
            workload: run.workload,
            result: &mut run.result,
            totals: &mut self.totals,
            ended: &mut self.ended,
            emitted: observed.then_some(&mut self.emitted),
            now: self.now,
            previous: self.last_tokens,
            in_step: 0,
            any: false,
            rank: 0,
            seed: run.seed,
            acceptance: &self.acceptance,
        };
        self.engine.scheduler.update(&batch.outputs, &mut sampler);
        let Sampler { in_step, any, .. } = sampler;
        if in_step > 0 {
            run.result
                .gaps_from(self.last_tokens)
                .add(self.now - self.last_tokens, in_step);
        }
        if any || in_step > 0 {
            (self.last_tokens, self.fruitless_passes) = (self.now, 0);
        }
        self.applied.push(batch);
        if observed {
            let scheduler = &self.engine.scheduler;
            self.free_pages.clear();
            self.free_pages
                .extend((0..scheduler.ranks()).map(|rank| scheduler.free_pages(rank)));
            let update = Update {
                replica: self.load.replica,
                at: self.now,
                emitted: &self.emitted,
                free_pages: &self.free_pages,
            };
            run.observe(|observer| observer.on_update(&update));
        }
        self.coast.may_start = !observed;
        for index in 0..self.ended.len() {
            let (slot, outcome) = self.ended[index];
            self.close(slot, outcome, run);
        }
        self.ended.clear();
        self.end_pass();
    }
}
