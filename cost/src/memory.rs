//! How much of a GPU's memory is left for the KV cache.

use dryserve_sim::{DraftMethod, EngineFacts, KvRule, Runtime};

use crate::shard::{Parallelism, Shard};
use crate::{DataSheet, Error};

const GIB: f64 = (1u64 << 30) as f64;
/// Library workspaces and allocator slack.
const WORKSPACE_BYTES: f64 = 0.15 * GIB;
/// The buffers of NCCL and of the engine's own all-reduce. Where the links can multicast, there are
/// as many for each of up to four peers.
const PEER_BYTES: f64 = 0.5 * GIB;
/// The CUDA context, which only rules that start from free memory see.
const CONTEXT_BYTES: f64 = 0.6 * GIB;
/// The graphs and attention workspace, which TensorRT-LLM sets up before it measures free memory.
const GRAPH_BYTES: f64 = 1.0 * GIB;
/// vLLM's profiling pass sorts the fp32 logits of a full batch, which takes about eight copies.
const SORTING_BYTES_PER_LOGIT: f64 = 32.0;

/// The pages in each rank's pool.
pub(crate) fn kv_pages(shard: &Shard, gpu: &DataSheet, facts: &EngineFacts) -> Result<u32, Error> {
    pages(shard, gpu, facts).ok_or_else(|| {
        Error::DoesNotFit(format!(
            "{} in {} does not fit on {} at tensor parallel {}: its weights take {:.1} GiB of each \
             GPU's {:.1} GiB, which leaves the engine no room for a KV cache",
            shard.model.name,
            shard.model.precision,
            gpu.name,
            shard.parallelism.tensor,
            weight_bytes(shard, facts) / GIB,
            gpu.memory_gib,
        ))
    })
}

/// `None` if the model does not fit.
fn pages(shard: &Shard, gpu: &DataSheet, facts: &EngineFacts) -> Option<u32> {
    let Parallelism {
        tensor,
        pipeline,
        data,
        ..
    } = shard.parallelism;
    let (total, weights) = (gpu.memory_gib * GIB, weight_bytes(shard, facts));
    let most_peers = if matches!(gpu.compute_capability as u32, 9 | 10) {
        4
    } else {
        1
    };
    let buffers = PEER_BYTES * f64::from((tensor * pipeline * data - 1).min(most_peers));
    let in_use = weights + WORKSPACE_BYTES + buffers + activation_bytes(shard, gpu, facts);
    let pool = match facts.kv_rule {
        KvRule::ShareOfTotal(share) => total * share - in_use,
        KvRule::StaticShare(share) => (total - CONTEXT_BYTES - buffers) * share - weights,
        KvRule::ShareOfFree(share) => (total - CONTEXT_BYTES - GRAPH_BYTES - in_use) * share,
        KvRule::Pages(pages) => return (weights < total).then_some(pages),
        KvRule::NoCache => return (weights < total).then_some(0),
    };
    let model = &shard.model;
    let layers = if facts.kv_groups.len() > 1 {
        model.layers_per_kv_group()
    } else {
        model.layers
    };
    let layers = f64::from(layers) * shard.stage_share() * (1.0 + drafter_share(shard, facts));
    let pages = (pool / (layers * shard.kv_bytes_per_layer() * f64::from(facts.page_size))) as u32;
    // Less than a page for each group, beside vLLM's null page, serves no request at all.
    (pages as usize > facts.kv_groups.len()).then_some(pages)
}

/// The weights and KV cache of a drafter, as a share of the target model's.
pub(crate) fn drafter_share(shard: &Shard, facts: &EngineFacts) -> f64 {
    facts
        .speculation
        .map_or(0.0, |speculation| match speculation.method {
            DraftMethod::Ngram => 0.0,
            DraftMethod::Eagle => 1.0 / f64::from(shard.model.layers),
            DraftMethod::DraftModel => speculation.draft_model_share,
        })
}

fn weight_bytes(shard: &Shard, facts: &EngineFacts) -> f64 {
    shard.weight_bytes() * (1.0 + drafter_share(shard, facts))
}

/// The peak of a forward pass over a full token budget, or of sampling a full batch.
fn activation_bytes(shard: &Shard, gpu: &DataSheet, facts: &EngineFacts) -> f64 {
    let model = &shard.model;
    let hidden = f64::from(model.hidden);
    let routed = model
        .experts
        .zip(shard.experts())
        .map_or(0.0, |(experts, local)| {
            f64::from(experts.top_k * shard.parallelism.data) * (hidden + local.width)
        });
    let of_batch = |values: f64| 2.0 * values * f64::from(facts.max_num_batched_tokens);
    let forward = of_batch(4.0 * hidden + routed.max(3.0 * shard.split(model.intermediate)));
    let rows = f64::from(facts.max_num_seqs.min(facts.max_num_batched_tokens));
    let per_word = match facts.runtime {
        Runtime::Vllm if facts.features.sampler_sorts_logits => SORTING_BYTES_PER_LOGIT * rows,
        // The 16-bit logits, three copies in fp32, and a fourth of as many rows as the GPU has SMs.
        Runtime::Vllm => 14.0 * rows + 4.0 * rows.min(gpu.sm_count.into()),
        _ => 4.0 * rows,
    };
    let keeps = facts.features.keeps_moe_workspace;
    forward.max(per_word * f64::from(model.vocab) + if keeps { of_batch(routed) } else { 0.0 })
}
