//! Orders and sizes prefill chunks by the slack against each request's targets.
//!
//! Prompts run earliest deadline first. When they cannot all be on time, the longest gives way and
//! runs in spare time, which misses the fewest deadlines (Moore and Hodgson's rule). A step takes
//! as many prompt tokens as the most pressed decoding request can wait for.

use std::sync::Arc;

use dryserve_sim::kv::BlockCache;
use dryserve_sim::{BatchShape, Chunk, CostModel, Nanos, Policy, Sequence, Slot, Status, Step};

use crate::{Batcher, Blueprint, FastForwarding, Paged, PolicyDef, Queue, Setup, SetupError};

pub const DEF: PolicyDef = PolicyDef {
    name: "deadline",
    summary: "Earliest deadline first, with chunks sized to the decodes' slack, on vLLM's engine",
    configure,
    trials: &[
        ("ttft_ms", &["15", "60"]),
        ("tpot_ms", &["5", "12"]),
        ("min_chunk_tokens", &["1", "4"]),
    ],
};

#[derive(Clone, Copy)]
struct Settings {
    ttft: Nanos,
    tpot: Nanos,
    min_chunk: u32,
}

struct Deadline {
    settings: Settings,
    cost: Arc<dyn CostModel>,
    batcher: Batcher,
    /// Requests with context left to compute, running or not, by deadline.
    on_time: Queue<(Nanos, u32)>,
    /// Those that were given up as late, by arrival.
    late: Queue<u32>,
    shape: [BatchShape; 1],
    /// When the batches in flight should be done.
    busy_until: Nanos,
}

impl Policy for Deadline {
    fn add(&mut self, sequence: &Sequence) {
        self.late.remove(sequence.slot);
        self.on_time
            .insert(sequence.slot, (self.due(sequence), sequence.order));
    }

    fn remove(&mut self, sequence: &Sequence, _: &mut BlockCache) {
        self.on_time.remove(sequence.slot);
        self.late.remove(sequence.slot);
        self.batcher.remove(sequence.slot);
    }

    fn schedule(&mut self, step: &mut Step<'_>) {
        let start = step.now().max(self.busy_until);
        self.batcher.continue_decodes(step);
        self.requeue_preempted(step);
        if !(self.on_time.is_empty() && self.late.is_empty()) {
            self.shape[0].measure(step.batch(), self.cost.sliding_window());
            let tokens = self.affordable_tokens(step, start);
            self.give_up_late(step, start, tokens);
            self.prefill(step, tokens);
        }
        if !step.batch().scheduled.is_empty() {
            self.shape[0].measure(step.batch(), self.cost.sliding_window());
            self.busy_until = start + self.cost.price(&self.shape).device;
        }
    }
}

impl Deadline {
    /// When a request's next token is due. Time per token is a mean, so early tokens earn slack.
    fn due(&self, sequence: &Sequence) -> Nanos {
        let or_default = |target: Nanos, default| {
            if target == Nanos::NEVER {
                default
            } else {
                target
            }
        };
        let first_token = if sequence.generated > 0 {
            sequence.first_token
        } else {
            self.busy_until
        };
        match sequence.generated + sequence.promised.saturating_sub(1) {
            0 => sequence.sent + or_default(sequence.ttft_target, self.settings.ttft),
            gaps => {
                first_token + or_default(sequence.tpot_target, self.settings.tpot) * gaps.into()
            }
        }
    }

    /// The time of this step's decodes with a chunk beside them.
    fn time_with(&mut self, chunk: Chunk) -> Nanos {
        self.shape[0].chunks.push(chunk);
        self.shape[0].tokens += chunk.tokens;
        let time = self.cost.price(&self.shape).device;
        self.shape[0].tokens -= chunk.tokens;
        self.shape[0].chunks.pop();
        time
    }

    /// The most prompt tokens that keep every decode on time, but never so few as to stall prefill.
    fn affordable_tokens(&mut self, step: &Step<'_>, start: Nanos) -> u32 {
        let dues = step
            .batch()
            .scheduled
            .iter()
            .map(|entry| self.due(&step[entry.slot]));
        // One that is late already cannot hold the others back.
        let slack = dues
            .filter(|&due| due > start)
            .min()
            .unwrap_or(Nanos::NEVER)
            - start;
        let prefix = self
            .on_time
            .first()
            .or(self.late.first())
            .map_or(0, |slot| step[slot].computed);
        let (mut least, mut most) = (self.settings.min_chunk, self.batcher.room(step));
        while least < most {
            let tokens = (least + most).div_ceil(2);
            if self.time_with(Chunk { tokens, prefix }) <= slack {
                least = tokens
            } else {
                most = tokens - 1
            }
        }
        least
    }

    /// Moves prompts to `late` until the rest can be on time, at `tokens` a step.
    fn give_up_late(&mut self, step: &mut Step<'_>, start: Nanos, tokens: u32) {
        let (mut kept, mut end) = (std::collections::BinaryHeap::new(), start);
        for slot in self.on_time.iter().collect::<Vec<_>>() {
            let left = step.runnable_tokens(slot);
            let prefix = (step[slot].tokens() - left / 2).saturating_sub(tokens / 2);
            let work = Nanos(
                self.time_with(Chunk { tokens, prefix }).0 * u64::from(left) / u64::from(tokens),
            );
            kept.push((work, step[slot].order, slot));
            end += work;
            if end > self.due(&step[slot])
                && let Some((work, order, longest)) = kept.pop()
            {
                end = end - work;
                self.on_time.remove(longest);
                self.late.insert(longest, order);
            }
        }
    }

    /// Spends `tokens` on prompts. Once one cannot be admitted, only those that hold pages go on.
    fn prefill(&mut self, step: &mut Step<'_>, mut tokens: u32) {
        let mut served = Vec::new();
        for slot in self.on_time.iter().chain(self.late.iter()) {
            let given @ 1.. = self.batcher.run(step, slot, tokens) else {
                break;
            };
            served.push(slot);
            tokens -= given;
        }
        let stalled =
            |slot: &Slot| step[*slot].status == Status::Prefilling && !served.contains(slot);
        for slot in self
            .batcher
            .running()
            .iter()
            .copied()
            .filter(stalled)
            .collect::<Vec<_>>()
        {
            tokens -= self.batcher.run(step, slot, tokens);
            served.push(slot);
        }
        for slot in served
            .into_iter()
            .filter(|&slot| step[slot].status == Status::Decoding)
        {
            self.on_time.remove(slot);
            self.late.remove(slot);
        }
        self.requeue_preempted(step);
    }

    fn requeue_preempted(&mut self, step: &Step<'_>) {
        while let Some(slot) = self.batcher.take_preempted() {
            self.add(&step[slot]);
        }
    }
}

fn configure(setup: &mut Setup<'_>) -> Result<Blueprint, SetupError> {
    setup.ignore_priorities("under `deadline`, which goes by targets; give each class a ttft_ms");
    let millis = |target: Option<Nanos>, default| target.map_or(default, Nanos::as_millis);
    let (ttft, tpot) = (
        millis(setup.traffic.ttft_target, 1000.0),
        millis(setup.traffic.tpot_target, 50.0),
    );
    let settings = Settings {
        ttft: Nanos::from_millis(setup.get(
            "ttft_ms",
            0.0..=1e9,
            ttft,
            "The TTFT target of requests that have none; --slo sets it too",
        )?),
        tpot: Nanos::from_millis(setup.get(
            "tpot_ms",
            0.0..=1e9,
            tpot,
            "The TPOT target of requests that have none; --slo sets it too",
        )?),
        min_chunk: setup.get(
            "min_chunk_tokens",
            1..=1 << 20,
            256,
            "Prompt tokens that a step takes whatever the slack",
        )?,
    };
    let blueprint = Paged::configure(setup)?.blueprint(move |facts, resources| Deadline {
        settings,
        cost: resources.cost.clone(),
        batcher: Batcher::new(facts),
        on_time: Queue::default(),
        late: Queue::default(),
        shape: Default::default(),
        busy_until: Nanos::ZERO,
    });
    Ok(blueprint.with_fast_forwarding(FastForwarding::Never))
}
