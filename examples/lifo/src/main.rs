//! Last come, first served: a policy of its own, with dryserve's whole command line.

use dryserve::policies::{Batcher, Blueprint, Paged, PolicyDef, Setup, SetupError};
use dryserve::sim::kv::BlockCache;
use dryserve::sim::{Policy, Sequence, Slot, Step, remove_slot};

struct Lifo {
    batcher: Batcher,
    waiting: Vec<Slot>,
    max_chunk: u32,
}

impl Policy for Lifo {
    fn add(&mut self, sequence: &Sequence) {
        self.waiting.push(sequence.slot);
    }

    fn remove(&mut self, sequence: &Sequence, _: &mut BlockCache) {
        let was_running = self.batcher.remove(sequence.slot);
        if !was_running {
            remove_slot(&mut self.waiting, sequence.slot);
        }
    }

    fn schedule(&mut self, step: &mut Step<'_>) {
        // Running requests go first. Any that lose their pages must wait again.
        self.batcher.continue_all(step);
        while let Some(slot) = self.batcher.take_preempted() {
            self.waiting.push(slot);
        }
        // Admit the newest request, until one does not fit.
        while let Some(&newest) = self.waiting.last() {
            let tokens = self.batcher.run(step, newest, self.max_chunk);
            if tokens == 0 {
                break;
            }
            self.waiting.pop();
        }
    }
}

fn configure(setup: &mut Setup<'_>) -> Result<Blueprint, SetupError> {
    let max_chunk = setup.get(
        "max_chunk",
        1..=1_000_000,
        2048,
        "The most tokens on admission",
    )?;
    let engine = Paged::configure(setup)?;
    Ok(engine.blueprint(move |facts, _| Lifo {
        batcher: Batcher::new(facts),
        waiting: Vec::new(),
        max_chunk,
    }))
}

const LIFO: PolicyDef = PolicyDef {
    name: "lifo",
    summary: "The newest request first",
    configure,
    trials: &[("max_chunk", &["1", "3"])],
};

fn main() -> std::process::ExitCode {
    dryserve::cli::main(dryserve::Registry::default().with(LIFO))
}

#[test]
fn keeps_the_invariants() {
    dryserve::check::assert_policy(LIFO);
}
