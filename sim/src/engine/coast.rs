//! The shortcut through stretches of unchanged decode steps.
//!
//! While a scheduler vouches that it would repeat its last batch, each step is only priced and
//! timed. The scheduler and the clients catch up once, when the stretch ends. The results are the
//! same as those of the plain loop, to the byte.

use super::device::Timing;
use super::replica::Replica;
use super::{Clock, Run};
use crate::{BatchShape, Detail, Nanos, StepTime};

#[derive(Debug, Clone, Default)]
pub struct Coast {
    /// Whether a result was just applied.
    pub may_start: bool,
    /// The steps that the stretch may still take.
    left: u32,
    /// Those that it has taken, and that the scheduler has not heard of.
    taken: u32,
    /// For each rank: its decodes, and those whose KV is still within the sliding window.
    growth: Vec<(u32, u32)>,
}

impl BatchShape {
    /// Makes it the shape of the next repeat.
    #[inline]
    fn grow(&mut self, (decodes, within_window): (u32, u32)) {
        self.kv_tokens += u64::from(decodes);
        self.windowed_kv_tokens += u64::from(within_window);
        self.longest_kv += u32::from(decodes > 0);
    }
}

impl Replica<'_> {
    /// Takes the steps of a stretch that start before `until`. Returns `false` if the next event
    /// must be a plain pass.
    #[inline]
    pub(super) fn coast(&mut self, until: Nanos, run: &mut Run<'_>) -> bool {
        let input = self.next_input();
        if std::mem::take(&mut self.coast.may_start) && self.now < input {
            self.coast.left = self.stretch().unwrap_or(0);
        }
        if self.coast.left > 0 && self.now < input {
            self.take_stretch(until.min(input), run);
            return true;
        }
        if self.coast.taken > 0 {
            self.settle();
        }
        self.coast.left = 0;
        false
    }

    /// How many steps can repeat the latest batch, which then loses the requests that have ended.
    fn stretch(&mut self) -> Option<u32> {
        let steady =
            self.in_flight.len() + 1 == self.depth && self.engine.facts.pipeline_stages == 1;
        let batch = self.in_flight.back_mut().or(self.applied.last_mut())?;
        let has_offers = self.handoffs.offered().next().is_some();
        let is_eventful = batch.counts.has_context || batch.drops || batch.preempts();
        if !steady || has_offers || batch.is_empty() || is_eventful {
            return None;
        }
        let (Clock::Priced(_), true) = (self.engine.clock, self.last_tokens == self.now) else {
            return None;
        };
        let mut steps = Some(
            self.engine
                .scheduler
                .fast_forward()?
                .repeats(&batch.outputs),
        )
        .filter(|&steps| steps > 0)?;
        if batch.retain(|entry| self.clients[entry.slot.index()].open) {
            batch.measure(self.sliding_window, &mut self.padding);
        }
        let window = self.sliding_window.unwrap_or(u32::MAX);
        self.coast.growth.clear();
        for output in &batch.outputs {
            let mut within_window = output.grouped.requests;
            for entry in &output.scheduled {
                let client = &self.clients[entry.slot.index()];
                if client.last_token != self.last_tokens {
                    return None;
                }
                steps = steps.min(client.left - 1);
                if entry.num_computed_tokens < window {
                    within_window += 1;
                    steps = steps.min(window - entry.num_computed_tokens);
                }
            }
            self.coast
                .growth
                .push((output.requests() as u32, within_window));
        }
        Some(steps)
    }

    #[inline(never)]
    fn take_stretch(&mut self, until: Nanos, run: &mut Run<'_>) {
        if run.detail == Detail::Requests {
            self.take_steps(self.coast.left, until, run);
            return;
        }
        // Observers of loads must see the pages that each step takes.
        while self.coast.left > 0 && self.now < until && !run.must_yield {
            let (at, time) = (self.now, self.take_steps(1, until, run));
            self.settle();
            if let Some(batch) = self.in_flight.back().or(self.applied.last()) {
                run.show(&batch.launch(self.load.replica, at, time));
            }
        }
    }

    /// Takes at most `most` steps, and returns the price of the last.
    #[inline(always)]
    fn take_steps(&mut self, most: u32, until: Nanos, run: &mut Run<'_>) -> StepTime {
        let until = until.min(run.result.next_itl_window(self.now));
        let overlap = !self.in_flight.is_empty();
        let (Some(batch), Clock::Priced(cost)) = (
            self.in_flight.back_mut().or(self.applied.last_mut()),
            self.engine.clock,
        ) else {
            return StepTime::default();
        };
        let (shapes, growth) = (&mut batch.shapes[..], &self.coast.growth[..]);
        let clients = growth.iter().map(|&(decodes, _)| u64::from(decodes)).sum();
        let (mut left, mut now, mut timing) = (most, self.now, batch.timing);
        let mut time = StepTime::default();
        let gaps = std::iter::from_fn(|| {
            if left == 0 || now >= until {
                return None;
            }
            match (&mut *shapes, growth) {
                ([shape], &[growth]) => shape.grow(growth),
                (shapes, _) => shapes
                    .iter_mut()
                    .zip(growth)
                    .for_each(|(shape, &by)| shape.grow(by)),
            }
            let free = timing.end;
            time = cost.price(shapes);
            timing = Timing::after(free, now, time);
            let tokens_out = if overlap {
                timing.launched.max(free)
            } else {
                timing.end
            };
            left -= 1;
            Some(Nanos(
                tokens_out.0 - std::mem::replace(&mut now, tokens_out).0,
            ))
        });
        run.result.gaps_from(self.now).add_each(gaps, clients);
        // Each step is scheduled by the end of the one before, so their times add up to the span.
        let steps = most - left;
        self.totals.add_steps(
            &batch.counts,
            steps,
            timing.end - batch.timing.end.max(self.now),
        );
        (batch.timing, self.device.last_end) = (timing, timing.end);
        (self.now, self.last_tokens) = (now, now);
        (self.coast.left, self.coast.taken) = (self.coast.left - steps, self.coast.taken + steps);
        time
    }

    /// Tells the scheduler and the clients of the steps that were taken.
    fn settle(&mut self) {
        let steps = std::mem::take(&mut self.coast.taken);
        let Some(batch) = self.in_flight.back_mut().or(self.applied.last_mut()) else {
            return;
        };
        if let Some(scheduler) = self.engine.scheduler.fast_forward() {
            scheduler.skip(&mut batch.outputs, steps);
        }
        for entry in batch
            .outputs
            .iter_mut()
            .flat_map(|output| &mut output.scheduled)
        {
            entry.num_computed_tokens += steps;
            let client = &mut self.clients[entry.slot.index()];
            (client.left, client.last_token) = (client.left - steps, self.last_tokens);
        }
        self.passes += u64::from(steps);
    }
}
