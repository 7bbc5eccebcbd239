//! The batcher of the `hibachi` crate, 0.1.9: slots, left padding, and no KV cache.
//!
//! Every step is a full prefill of all rows at the width of the longest. It is the baseline that
//! shows what paging and a KV cache buy.

use dryserve_sim::check::Promise;
use dryserve_sim::kv::NoCache;
use dryserve_sim::{
    EngineFacts, FewestRequests, Graphs, KvRule, Policy, PolicyScheduler, Runtime, Sequence, Slot,
    Step, Version, remove_slot,
};

use super::vllm;
use crate::{Blueprint, PolicyDef, Queue, Setup, SetupError};

pub const DEF: PolicyDef = PolicyDef {
    name: "padded",
    summary: "hibachi's batcher: fixed slots, left padding, and no KV cache, so every step is a full prefill",
    configure,
    trials: &[],
};

struct Padded {
    slots: usize,
    rows: Vec<Slot>,
    waiting: Queue<u32>,
}

impl Policy<NoCache> for Padded {
    fn add(&mut self, sequence: &Sequence) {
        self.waiting.insert(sequence.slot, sequence.order);
    }

    fn remove(&mut self, sequence: &Sequence, _: &mut NoCache) {
        self.waiting.remove(sequence.slot);
        remove_slot(&mut self.rows, sequence.slot);
    }

    fn schedule(&mut self, step: &mut Step<'_, NoCache>) {
        while let Some(slot) = self
            .waiting
            .first()
            .filter(|_| self.rows.len() < self.slots)
        {
            self.waiting.remove(slot);
            self.rows.push(slot);
        }
        // Widening and trimming keep the tensor as wide as its longest row.
        step.pad_rows(
            self.rows
                .iter()
                .map(|&slot| step[slot].tokens())
                .max()
                .unwrap_or(0),
        );
        for &slot in &self.rows {
            step.recompute(slot);
            step.schedule(slot, step[slot].tokens())
                .expect("there are no pages to run out of");
        }
    }
}

fn configure(setup: &mut Setup<'_>) -> Result<Blueprint, SetupError> {
    setup.version(Version(0, 1, 9)..=Version(0, 1, 9), Version(0, 1, 9))?;
    let slots = setup.flags.max_num_seqs.take().unwrap_or(16);
    let slots = setup.get("slots", 1..=4096, slots, "Rows of the batch tensor")?;
    let max_model_len = setup.max_model_len("max_model_len", setup.platform.max_model_len)?;
    setup.require(
        setup.platform.pipeline_parallel_size == 1,
        "it has one batch in flight; use --pipeline-parallel-size 1",
    )?;
    setup.ignore_priorities("under `padded`, which admits requests in order of arrival");
    // It has none of these, so turning one off is no contradiction.
    for flag in [
        &mut setup.flags.enable_prefix_caching,
        &mut setup.flags.async_scheduling,
        &mut setup.flags.enable_chunked_prefill,
    ] {
        flag.take_if(|on| !*on);
    }
    let facts = EngineFacts {
        runtime: Runtime::Vllm,
        version: vllm::NEWEST,
        features: vllm::releases::RELEASES.behavior(vllm::NEWEST).runtime,
        overlap: false,
        pipeline_stages: setup.platform.pipeline_parallel_size,
        page_size: 1,
        max_num_seqs: slots,
        max_num_batched_tokens: slots.saturating_mul(max_model_len),
        max_model_len,
        kv_rule: KvRule::NoCache,
        kv_groups: vec![None],
        graphs: Graphs::default(),
        speculation: None,
    };
    let mut blueprint = Blueprint::new(facts, move |facts, resources| {
        let rank = |_| {
            (
                Padded {
                    slots: slots as usize,
                    rows: Vec::new(),
                    waiting: Queue::default(),
                },
                NoCache,
            )
        };
        PolicyScheduler::new(facts, (0..resources.ranks).map(rank), FewestRequests)
    });
    blueprint.contract.promises = vec![
        Promise::NeverPreempts,
        Promise::FirstComeFirstServed,
        Promise::DecodesNeverStall,
    ];
    Ok(blueprint.of_real_engine())
}
