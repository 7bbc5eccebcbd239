//! Shortest prompt first, with ageing so that a long prompt cannot starve.

use dryserve_sim::kv::BlockCache;
use dryserve_sim::{Policy, Sequence, Step};

use crate::{
    Batcher, Blueprint, FastForwarding, Paged, PolicyDef, Queue, Setup, SetupError, Switch,
};

pub const DEF: PolicyDef = PolicyDef {
    name: "sjf",
    summary: "Shortest prompt first, with ageing, on vLLM's engine",
    configure,
    trials: &[
        ("ageing_tokens_per_s", &["0", "100"]),
        ("by_priority", &["true"]),
    ],
};

/// A request's place in the queue. The fields are compared in this order, and the least goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct SizeOrder {
    priority: i32,
    /// Its prompt's tokens, and a handicap for arriving late.
    aged_tokens: u64,
    arrival: u32,
}

struct ShortestFirst {
    batcher: Batcher,
    waiting: Queue<SizeOrder>,
    by_priority: bool,
    ageing_tokens_per_s: f64,
}

impl Policy for ShortestFirst {
    fn add(&mut self, sequence: &Sequence) {
        // All requests age alike, so a later arrival can pay its handicap once, up front.
        let handicap_tokens = sequence.sent.as_secs() * self.ageing_tokens_per_s;
        let place = SizeOrder {
            priority: if self.by_priority {
                sequence.priority
            } else {
                0
            },
            aged_tokens: u64::from(sequence.prompt_len) + handicap_tokens as u64,
            arrival: sequence.order,
        };
        self.waiting.insert(sequence.slot, place);
    }

    fn remove(&mut self, sequence: &Sequence, _: &mut BlockCache) {
        self.waiting.remove(sequence.slot);
        self.batcher.remove(sequence.slot);
    }

    fn schedule(&mut self, step: &mut Step<'_>) {
        self.batcher.continue_all(step);
        while let Some(slot) = self.batcher.take_preempted() {
            self.add(&step[slot]);
        }
        while let Some(slot) = self.waiting.first() {
            let tokens = self.batcher.run(step, slot, u32::MAX);
            if tokens == 0 {
                break;
            }
            self.waiting.remove(slot);
        }
    }

    fn repeats(&self, _: &BlockCache) -> u32 {
        // With no request waiting, the running ones just go on decoding.
        if self.waiting.is_empty() { u32::MAX } else { 0 }
    }
}

fn configure(setup: &mut Setup<'_>) -> Result<Blueprint, SetupError> {
    let help = "How many prompt tokens a second of waiting makes up for";
    let ageing_tokens_per_s = setup.get("ageing_tokens_per_s", 0.0..=1e9, 1000.0, help)?;
    let by_priority =
        setup.by_priority("by_priority", Switch, "Admit the most urgent class first")?;
    let blueprint = Paged::configure(setup)?.blueprint(move |facts, _| ShortestFirst {
        batcher: Batcher::new(facts),
        waiting: Queue::default(),
        by_priority,
        ageing_tokens_per_s,
    });
    Ok(blueprint.with_fast_forwarding(FastForwarding::Tested))
}
