//! Orders and sizes prefill chunks by the slack against each request's targets.
//!
//! Prompts run earliest deadline first. When they cannot all be on time, the longest gives way and
//! runs in spare time, which misses the fewest deadlines (Moore and Hodgson's rule). A step takes
//! as many prompt tokens as the most pressed decoding request can wait for.

use std::collections::BinaryHeap;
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

/// A request's place in the queue. The least goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct DeadlineOrder {
    due: Nanos,
    arrival: u32,
}

/// What is left of one prefill. The greatest takes longest.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct PrefillWork {
    time: Nanos,
    arrival: u32,
    slot: Slot,
}

struct Deadline {
    /// The targets of requests that have none of their own.
    default_ttft: Nanos,
    default_tpot: Nanos,
    min_chunk_tokens: u32,
    cost: Arc<dyn CostModel>,
    batcher: Batcher,
    /// Requests with prefill left to compute, running or not, that may still meet their deadlines.
    on_time: Queue<DeadlineOrder>,
    /// Those that were given up as late, by arrival.
    late: Queue<u32>,
    /// The batch as it was last measured.
    shape: BatchShape,
    /// When the batches in flight should be done.
    busy_until: Nanos,
}

impl Policy for Deadline {
    fn add(&mut self, sequence: &Sequence) {
        let place = DeadlineOrder {
            due: self.next_token_due(sequence),
            arrival: sequence.order,
        };
        self.late.remove(sequence.slot);
        self.on_time.insert(sequence.slot, place);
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
        if !self.on_time.is_empty() || !self.late.is_empty() {
            self.measure(step);
            let tokens = self.affordable_tokens(step, start);
            self.give_up_late(step, start, tokens);
            self.prefill(step, tokens);
        }
        if !step.batch().scheduled.is_empty() {
            self.measure(step);
            self.busy_until = start + self.step_time();
        }
    }
}

impl Deadline {
    /// Time per output token is a mean, so early tokens earn slack for later ones.
    fn next_token_due(&self, sequence: &Sequence) -> Nanos {
        let earlier_tokens = sequence.generated + sequence.promised.saturating_sub(1);
        if earlier_tokens == 0 {
            return sequence.sent + target_or(sequence.ttft_target, self.default_ttft);
        }
        let first_token = if sequence.generated > 0 {
            sequence.first_token
        } else {
            // It is in a batch in flight.
            self.busy_until
        };
        let tpot = target_or(sequence.tpot_target, self.default_tpot);
        first_token + tpot * u64::from(earlier_tokens)
    }

    fn measure(&mut self, step: &Step<'_>) {
        self.shape.measure(step.batch(), self.cost.sliding_window());
    }

    /// The GPU time of the measured batch.
    fn step_time(&self) -> Nanos {
        self.cost.price(std::slice::from_ref(&self.shape)).device
    }

    /// The same with one more prefill chunk in it.
    fn step_time_with(&mut self, chunk: Chunk) -> Nanos {
        self.shape.chunks.push(chunk);
        self.shape.tokens += chunk.tokens;
        let time = self.step_time();
        self.shape.tokens -= chunk.tokens;
        self.shape.chunks.pop();
        time
    }

    /// The most prompt tokens that keep every decode on time, but never so few as to stall prefill.
    fn affordable_tokens(&mut self, step: &Step<'_>, start: Nanos) -> u32 {
        let mut earliest_due = Nanos::NEVER;
        for entry in &step.batch().scheduled {
            let due = self.next_token_due(&step[entry.slot]);
            // One that is late already cannot hold the others back.
            if due > start {
                earliest_due = earliest_due.min(due);
            }
        }
        let slack = earliest_due - start;
        let next_prompt = self.on_time.first().or(self.late.first());
        let prefix = next_prompt.map_or(0, |slot| step[slot].computed);

        // A binary search for the longest chunk that fits in the slack.
        let mut least = self.min_chunk_tokens;
        let mut most = self.batcher.room(step);
        while least < most {
            let tokens = (least + most).div_ceil(2);
            if self.step_time_with(Chunk { tokens, prefix }) <= slack {
                least = tokens;
            } else {
                most = tokens - 1;
            }
        }
        least
    }

    /// Moves prompts to `late` until the rest can be on time, at `tokens` a step.
    fn give_up_late(&mut self, step: &mut Step<'_>, start: Nanos, tokens: u32) {
        let by_deadline: Vec<Slot> = self.on_time.iter().collect();
        let mut kept = BinaryHeap::new();
        let mut end = start;
        for slot in by_deadline {
            let time = self.prefill_time(step, slot, tokens);
            let arrival = step[slot].order;
            kept.push(PrefillWork {
                time,
                arrival,
                slot,
            });
            end += time;
            if end > self.next_token_due(&step[slot])
                && let Some(longest) = kept.pop()
            {
                end = end - longest.time;
                self.on_time.remove(longest.slot);
                self.late.insert(longest.slot, longest.arrival);
            }
        }
    }

    /// How long the rest of a prefill takes at `tokens` a step, going by its middle chunk.
    fn prefill_time(&mut self, step: &mut Step<'_>, slot: Slot, tokens: u32) -> Nanos {
        let tokens_left = step.runnable_tokens(slot);
        let middle = step[slot].tokens() - tokens_left / 2;
        let prefix = middle.saturating_sub(tokens / 2);
        let step_time = self.step_time_with(Chunk { tokens, prefix });
        Nanos(step_time.0 * u64::from(tokens_left) / u64::from(tokens))
    }

    /// Spends a `budget` of tokens on prompts, the most urgent first.
    fn prefill(&mut self, step: &mut Step<'_>, mut budget: u32) {
        let mut served = Vec::new();
        for slot in self.on_time.iter().chain(self.late.iter()) {
            let tokens = self.batcher.run(step, slot, budget);
            if tokens == 0 {
                break;
            }
            served.push(slot);
            budget -= tokens;
        }

        // Once one prompt cannot be admitted, only those that already hold pages go on.
        let is_stalled =
            |slot: &Slot| step[*slot].status == Status::Prefilling && !served.contains(slot);
        let running = self.batcher.running().iter().copied();
        let stalled: Vec<Slot> = running.filter(is_stalled).collect();
        for slot in stalled {
            budget -= self.batcher.run(step, slot, budget);
            served.push(slot);
        }

        for slot in served {
            if step[slot].status == Status::Decoding {
                self.on_time.remove(slot);
                self.late.remove(slot);
            }
        }
        self.requeue_preempted(step);
    }

    fn requeue_preempted(&mut self, step: &Step<'_>) {
        while let Some(slot) = self.batcher.take_preempted() {
            self.add(&step[slot]);
        }
    }
}

/// A request's own target, or `default` if it has none.
fn target_or(target: Nanos, default: Nanos) -> Nanos {
    if target == Nanos::NEVER {
        default
    } else {
        target
    }
}

fn configure(setup: &mut Setup<'_>) -> Result<Blueprint, SetupError> {
    setup.ignore_priorities("under `deadline`, which goes by targets; give each class a ttft_ms");
    let ttft_ms = setup.get(
        "ttft_ms",
        0.0..=1e9,
        setup.traffic.ttft_target.map_or(1000.0, Nanos::as_millis),
        "The TTFT target of requests that have none; --slo sets it too",
    )?;
    let tpot_ms = setup.get(
        "tpot_ms",
        0.0..=1e9,
        setup.traffic.tpot_target.map_or(50.0, Nanos::as_millis),
        "The TPOT target of requests that have none; --slo sets it too",
    )?;
    let min_chunk_tokens = setup.get(
        "min_chunk_tokens",
        1..=1 << 20,
        256,
        "Prompt tokens that a step takes whatever the slack",
    )?;
    let blueprint = Paged::configure(setup)?.blueprint(move |facts, resources| Deadline {
        default_ttft: Nanos::from_millis(ttft_ms),
        default_tpot: Nanos::from_millis(tpot_ms),
        min_chunk_tokens,
        cost: resources.cost.clone(),
        batcher: Batcher::new(facts),
        on_time: Queue::default(),
        late: Queue::default(),
        shape: BatchShape::default(),
        busy_until: Nanos::ZERO,
    });
    Ok(blueprint.with_fast_forwarding(FastForwarding::Never))
}
