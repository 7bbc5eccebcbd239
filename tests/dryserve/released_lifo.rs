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
        if !self.batcher.remove(sequence.slot) {
            remove_slot(&mut self.waiting, sequence.slot);
        }
    }

    fn schedule(&mut self, step: &mut Step<'_>) {
        self.batcher.continue_all(step);
        self.waiting.extend(std::iter::from_fn(|| self.batcher.take_preempted()));
        while self
            .waiting
            .pop_if(|slot| self.batcher.run(step, *slot, self.max_chunk) > 0)
            .is_some()
        {}
    }
}

fn configure(setup: &mut Setup<'_>) -> Result<Blueprint, SetupError> {
    let max_chunk = setup.get("max_chunk", 1..=1_000_000, 2048, "The most tokens on admission")?;
    let new = move |batcher| Lifo { batcher, waiting: Vec::new(), max_chunk };
    Ok(Paged::configure(setup)?.blueprint(move |facts, _| new(Batcher::new(facts))))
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
