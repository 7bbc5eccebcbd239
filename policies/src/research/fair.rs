//! A fair share of tokens between tenants, by virtual token counters (Sheng et al., OSDI 2024).
//!
//! Each tenant is charged for the tokens that it is served, and the next request admitted is the
//! oldest of the tenant that has been charged least.

use dryserve_sim::kv::BlockCache;
use dryserve_sim::{Phase, Policy, Sequence, Step};

use crate::{
    Batcher, Blueprint, FastForwarding, Paged, PolicyDef, Queue, Setup, SetupError, Switch,
};

pub const DEF: PolicyDef = PolicyDef {
    name: "fair",
    summary: "A fair share of tokens between tenants, on vLLM's engine",
    configure,
    trials: &[("output_token_weight", &["1"]), ("by_priority", &["true"])],
};

#[derive(Default)]
struct Tenant {
    charged: u64,
    /// By priority, and then by arrival.
    waiting: Queue<(i32, u32)>,
}

struct Fair {
    batcher: Batcher,
    tenants: Vec<Tenant>,
    /// The charge of the tenant that was last served from the queue.
    level: u64,
    output_token_weight: u64,
    by_priority: bool,
}

impl Policy for Fair {
    fn add(&mut self, sequence: &Sequence) {
        let index = usize::from(sequence.tenant);
        self.tenants
            .resize_with(self.tenants.len().max(index + 1), Tenant::default);
        let tenant = &mut self.tenants[index];
        if tenant.waiting.is_empty() {
            // Time spent away earns no credit.
            tenant.charged = tenant.charged.max(self.level);
        }
        let priority = if self.by_priority {
            sequence.priority
        } else {
            0
        };
        tenant
            .waiting
            .insert(sequence.slot, (priority, sequence.order));
    }

    fn remove(&mut self, sequence: &Sequence, _: &mut BlockCache) {
        self.tenants[usize::from(sequence.tenant)]
            .waiting
            .remove(sequence.slot);
        self.batcher.remove(sequence.slot);
    }

    fn schedule(&mut self, step: &mut Step<'_>) {
        self.batcher.continue_all(step);
        while let Some(slot) = self.batcher.take_preempted() {
            self.add(&step[slot]);
        }
        for entry in &step.batch().scheduled {
            let weight = if entry.phase == Phase::Decode {
                self.output_token_weight
            } else {
                1
            };
            self.tenants[usize::from(step[entry.slot].tenant)].charged +=
                weight * u64::from(entry.tokens);
        }
        loop {
            let heads = self
                .tenants
                .iter_mut()
                .filter_map(|tenant| Some((tenant.waiting.first()?, tenant)));
            let Some((slot, tenant)) = heads.min_by_key(|(slot, tenant)| {
                let priority = if self.by_priority {
                    step[*slot].priority
                } else {
                    0
                };
                (priority, tenant.charged, step[*slot].order)
            }) else {
                break;
            };
            let tokens @ 1.. = self.batcher.run(step, slot, u32::MAX) else {
                break;
            };
            self.level = tenant.charged;
            tenant.charged += u64::from(tokens);
            tenant.waiting.remove(slot);
        }
    }
}

fn configure(setup: &mut Setup<'_>) -> Result<Blueprint, SetupError> {
    let output_token_weight = setup.get(
        "output_token_weight",
        0..=1000,
        2,
        "The charge for an output token, in prompt tokens",
    )?;
    let help = "Admit the most urgent class first, and share fairly within each priority";
    let by_priority = setup.by_priority("by_priority", Switch, help)?;
    let new = move |batcher| Fair {
        batcher,
        tenants: Vec::new(),
        level: 0,
        output_token_weight,
        by_priority,
    };
    let blueprint = Paged::configure(setup)?.blueprint(move |facts, _| new(Batcher::new(facts)));
    Ok(blueprint.with_fast_forwarding(FastForwarding::Never))
}
