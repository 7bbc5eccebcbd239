//! The defaults that SGLang derives from the GPU's memory: chunk size, CUDA graphs and KV cache.

use dryserve_sim::{Graphs, KvRule, MAX_TOKENS, Platform};

use super::options::{
    CUDA_GRAPH_MAX_BS, DISABLE_CUDA_GRAPH, MAX_TOTAL_TOKENS, MEM_FRACTION_STATIC,
};
use super::releases::{MemoryTier, SglangBehavior};
use crate::engines::common::take_flagged_kv_rule;
use crate::setup::option_table::{LARGEST_CUDA_GRAPH, MEMORY_SHARE};
use crate::{Setup, SetupError};

/// CUDA graph sizes that are `step` apart, up to and including `until`.
struct GraphSpacing {
    step: u32,
    until: u32,
}

const fn every(step: u32, until: u32) -> GraphSpacing {
    GraphSpacing { step, until }
}

const DECODE_GRAPH_SPACING: [GraphSpacing; 6] = [
    every(1, 2),
    every(2, 4),
    every(4, 16),
    every(8, 256),
    every(16, 512),
    every(32, u32::MAX),
];

const PREFILL_GRAPH_SPACING: [GraphSpacing; 6] = [
    every(4, 32),
    every(16, 256),
    every(32, 512),
    every(64, 1024),
    every(256, 4096),
    every(512, u32::MAX),
];

pub(super) fn memory_tier(platform: &Platform, release: &SglangBehavior) -> MemoryTier {
    let memory_gib = platform.gpu_memory_bytes >> 30;
    let mut tiers = release.memory_tiers.iter();
    *tiers
        .rfind(|tier| tier.from_gib <= memory_gib)
        .expect("the first tier starts at 0 GiB")
}

/// `max_running` and `chunk_size` are those of one rank.
pub(super) fn read_cuda_graphs(
    setup: &mut Setup<'_>,
    release: &SglangBehavior,
    max_running: Option<u32>,
    chunk_size: Option<u32>,
) -> Result<Graphs, SetupError> {
    let default = default_largest_decode_graph(setup.platform, release, max_running);
    let largest = setup.read(&CUDA_GRAPH_MAX_BS, default)?;
    let is_off = setup.read(&DISABLE_CUDA_GRAPH, false)?;
    setup.require_for(CUDA_GRAPH_MAX_BS.key, !is_off, "CUDA graphs")?;
    if is_off {
        return Ok(Graphs::default());
    }

    let mut decode = graph_sizes(&DECODE_GRAPH_SPACING, largest - 1);
    if !release.has_decode_graph_of_12 {
        decode.retain(|&size| size != 12);
    }
    decode.push(largest);
    let prefill = match chunk_size {
        Some(tokens) if release.prefill_cuda_graphs => {
            graph_sizes(&PREFILL_GRAPH_SPACING, tokens.min(LARGEST_CUDA_GRAPH))
        }
        _ => Vec::new(),
    };
    Ok(Graphs {
        decode,
        context: prefill,
        padding: true,
    })
}

fn default_largest_decode_graph(
    platform: &Platform,
    release: &SglangBehavior,
    max_running: Option<u32>,
) -> u32 {
    let tier = memory_tier(platform, release);
    let gpus = platform.tensor_parallel_size * platform.data_parallel_size;
    let by_memory = if gpus < 4 {
        tier.decode_graph_on_few_gpus
    } else {
        tier.decode_graph_on_many_gpus
    };
    match max_running {
        None => by_memory,
        Some(requests) if release.decode_graphs_cover_all_requests => {
            requests.min(LARGEST_CUDA_GRAPH)
        }
        Some(requests) => requests.min(by_memory),
    }
}

fn graph_sizes(spacings: &[GraphSpacing], largest: u32) -> Vec<u32> {
    let mut sizes = Vec::new();
    let mut size = 0;
    for spacing in spacings {
        while size + spacing.step <= spacing.until.min(largest) {
            size += spacing.step;
            sizes.push(size);
        }
    }
    sizes
}

/// `prefill_tokens` is the largest prefill batch of all ranks together.
pub(super) fn read_kv_rule(
    setup: &mut Setup<'_>,
    release: &SglangBehavior,
    page_size: u32,
    prefill_tokens: u32,
    graphs: &Graphs,
) -> Result<KvRule, SetupError> {
    let flagged = take_flagged_kv_rule(setup, page_size)?;
    let reserved_mib = if release.reserves_memory_by_formula {
        reserved_mib_by_formula(setup.platform, prefill_tokens, graphs)
    } else {
        reserved_mib_by_gpu(setup.platform)
    };
    let total_mib = (setup.platform.gpu_memory_bytes >> 20) as f64;
    let unreserved = 1.0 - reserved_mib / total_mib;
    let default_share = ((unreserved * 1000.0).round() / 1000.0).max(*MEMORY_SHARE.start());
    let share = setup.read(&MEM_FRACTION_STATIC, default_share)?;
    let tokens = setup.read_within(&MAX_TOTAL_TOKENS, &Some(page_size..=MAX_TOKENS), None)?;
    setup.require_for(
        MEM_FRACTION_STATIC.key,
        tokens.is_none(),
        "leaving max_total_tokens unset",
    )?;
    if let Some(tokens) = tokens {
        return Ok(KvRule::Pages(tokens / page_size));
    }
    match flagged {
        Some(rule) if !setup.is_given(MEM_FRACTION_STATIC.key) => Ok(rule),
        _ => Ok(KvRule::StaticShare(share)),
    }
}

/// What the default `mem_fraction_static` leaves for activations and CUDA graphs.
fn reserved_mib_by_formula(platform: &Platform, prefill_tokens: u32, graphs: &Graphs) -> f64 {
    let largest_decode = f64::from(graphs.decode.last().copied().unwrap_or(0));
    let attention_dp_mib = if platform.data_parallel_size > 1 {
        let mib_per_request = if largest_decode > 300.0 { 4.5 } else { 3.0 };
        largest_decode * f64::from(platform.data_parallel_size) * mib_per_request
    } else {
        0.0
    };
    let graph_mib = 2.0 * largest_decode + attention_dp_mib + 8.0 * graphs.context.len() as f64;
    let activation_mib = 1.5 * f64::from(prefill_tokens.max(2048));
    let reserved_mib = 512.0 + activation_mib + graph_mib + 128.0 * gpu_count(platform);
    if platform.gpu_memory_bytes >> 30 >= 60 {
        reserved_mib.max(10240.0)
    } else {
        reserved_mib
    }
}

/// The same in releases that had no formula.
fn reserved_mib_by_gpu(platform: &Platform) -> f64 {
    let gpus = gpu_count(platform);
    let mut reserved_gib = match platform.gpu_memory_bytes >> 30 {
        ..35 => 2.8 + gpus / 10.0,
        35..90 => 9.5 + gpus / 2.0,
        90..160 => 12.0 + gpus / 2.0,
        160.. => 32.0,
    };
    if platform.data_parallel_size > 1 {
        reserved_gib += 4.0;
    }
    1024.0 * reserved_gib
}

fn gpu_count(platform: &Platform) -> f64 {
    let gpus_per_rank = platform.tensor_parallel_size * platform.pipeline_parallel_size;
    f64::from(gpus_per_rank) * f64::from(platform.data_parallel_size)
}
