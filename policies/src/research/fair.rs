//! A fair share of tokens between tenants, by virtual token counters (Sheng et al., OSDI 2024).
//!
//! Each tenant is charged for the tokens that it is served, and the next request admitted is the
//! oldest of the tenant that has been charged least.

use dryserve_sim::kv::BlockCache;
use dryserve_sim::{Phase, Policy, Sequence, Slot, Step};

use crate::{
    Batcher, Blueprint, FastForwarding, Paged, PolicyDef, Queue, Setup, SetupError, Switch,
};

pub const DEF: PolicyDef = PolicyDef {
    name: "fair",
    summary: "A fair share of tokens between tenants, on vLLM's engine",
    configure,
    trials: &[("output_token_weight", &["1"]), ("by_priority", &["true"])],
};

/// A request's place in its tenant's queue. The least goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct TenantOrder {
    priority: i32,
    arrival: u32,
}

#[derive(Default)]
struct Tenant {
    /// Its virtual token counter, in prompt tokens.
    charged: u64,
    waiting: Queue<TenantOrder>,
}

struct Fair {
    batcher: Batcher,
    tenants: Vec<Tenant>,
    /// What the tenant of the latest admission had been charged before it.
    charge_at_last_admission: u64,
    output_token_weight: u64,
    by_priority: bool,
}

impl Policy for Fair {
    fn add(&mut self, sequence: &Sequence) {
        let place = TenantOrder {
            priority: self.priority_of(sequence),
            arrival: sequence.order,
        };
        let least_charge = self.charge_at_last_admission;
        let tenant = self.tenant_of(sequence);
        if tenant.waiting.is_empty() {
            // Time spent away earns no credit.
            tenant.charged = tenant.charged.max(least_charge);
        }
        tenant.waiting.insert(sequence.slot, place);
    }

    fn remove(&mut self, sequence: &Sequence, _: &mut BlockCache) {
        self.tenant_of(sequence).waiting.remove(sequence.slot);
        self.batcher.remove(sequence.slot);
    }

    fn schedule(&mut self, step: &mut Step<'_>) {
        self.batcher.continue_all(step);
        while let Some(slot) = self.batcher.take_preempted() {
            self.add(&step[slot]);
        }
        self.charge_batch(step);
        while let Some(slot) = self.next_to_admit(step) {
            let tokens = self.batcher.run(step, slot, u32::MAX);
            if tokens == 0 {
                break;
            }
            let tenant = &mut self.tenants[usize::from(step[slot].tenant)];
            self.charge_at_last_admission = tenant.charged;
            tenant.charged += u64::from(tokens);
            tenant.waiting.remove(slot);
        }
    }
}

impl Fair {
    fn priority_of(&self, sequence: &Sequence) -> i32 {
        if self.by_priority {
            sequence.priority
        } else {
            0
        }
    }

    fn tenant_of(&mut self, sequence: &Sequence) -> &mut Tenant {
        let index = usize::from(sequence.tenant);
        if index >= self.tenants.len() {
            self.tenants.resize_with(index + 1, Tenant::default);
        }
        &mut self.tenants[index]
    }

    /// Charges the tenants for the tokens of their running requests.
    fn charge_batch(&mut self, step: &Step<'_>) {
        for entry in &step.batch().scheduled {
            let weight = if entry.phase == Phase::Decode {
                self.output_token_weight
            } else {
                1
            };
            let tenant = &mut self.tenants[usize::from(step[entry.slot].tenant)];
            tenant.charged += weight * u64::from(entry.tokens);
        }
    }

    /// Of the tenants' first requests: the most urgent, then the least charged, then the oldest.
    fn next_to_admit(&self, step: &Step<'_>) -> Option<Slot> {
        let fronts = self
            .tenants
            .iter()
            .filter_map(|tenant| tenant.waiting.first());
        fronts.min_by_key(|&slot| {
            let sequence = &step[slot];
            let charged = self.tenants[usize::from(sequence.tenant)].charged;
            (self.priority_of(sequence), charged, sequence.order)
        })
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
    let blueprint = Paged::configure(setup)?.blueprint(move |facts, _| Fair {
        batcher: Batcher::new(facts),
        tenants: Vec::new(),
        charge_at_last_admission: 0,
        output_token_weight,
        by_priority,
    });
    Ok(blueprint.with_fast_forwarding(FastForwarding::Never))
}
