//! The defaults that SGLang derives from the GPU's memory: chunk size, graphs and the static share.

use dryserve_sim::{Graphs, KvRule, Platform, Version};

use super::NEWEST;
use crate::setup::{COUNT, SHARE};
use crate::{Setup, SetupError, Switch};

/// The first release read that sets these by one table, and reserves memory by a formula.
const TIERED: Version = Version(0, 5, 6);

pub struct Tier {
    pub chunk_size: u32,
    pub largest_decode_graph: u32,
}

pub fn tier(platform: &Platform, version: Version) -> Tier {
    let (chunk_size, narrow, wide) = match platform.gpu_memory_bytes >> 30 {
        160.. => (16384, 512, 512),
        ..35 if version < TIERED => (2048, 8, 80),
        ..90 if version < TIERED => (8192, 160, 160),
        _ if version < TIERED => (8192, 256, 256),
        ..20 => (2048, 8, 8),
        ..35 if version < NEWEST => (2048, 24, 80),
        ..60 if version < NEWEST => (4096, 32, 160),
        20..60 => (4096, 128, 160),
        _ => (8192, 256, 512),
    };
    let gpus = platform.tensor_parallel_size * platform.data_parallel_size;
    Tier {
        chunk_size,
        largest_decode_graph: if gpus < 4 { narrow } else { wide },
    }
}

pub fn graphs(
    setup: &mut Setup<'_>,
    version: Version,
    max_running: Option<u32>,
    chunk_size: Option<u32>,
) -> Result<Graphs, SetupError> {
    let by_memory = tier(setup.platform, version).largest_decode_graph;
    let top = max_running.map_or(by_memory, |requests| {
        requests.min(if version < NEWEST { by_memory } else { 1 << 16 })
    });
    let top = setup.get(
        "cuda_graph_max_bs",
        1..=1 << 16,
        top,
        "The largest decode batch that runs as a graph",
    )?;
    let off = setup.get("disable_cuda_graph", Switch, false, "Use no CUDA graphs")?;
    setup.require_for("cuda_graph_max_bs", !off, "graphs")?;
    let ladder = |rungs: &[(u32, u32)], top: u32| -> Vec<u32> {
        let (mut sizes, mut size) = (Vec::new(), 0);
        for &(step, until) in rungs {
            while size + step <= until.min(top) {
                size += step;
                sizes.push(size);
            }
        }
        sizes
    };
    let mut decode = ladder(
        &[(1, 2), (2, 4), (4, 16), (8, 256), (16, 512), (32, u32::MAX)],
        top - 1,
    );
    decode.retain(|&size| size < top && (size != 12 || version >= TIERED));
    decode.push(top);
    let prefill_top = chunk_size
        .filter(|_| version >= NEWEST)
        .unwrap_or(0)
        .min(1 << 16);
    let context = ladder(
        &[
            (4, 32),
            (16, 256),
            (32, 512),
            (64, 1024),
            (256, 4096),
            (512, u32::MAX),
        ],
        prefill_top,
    );
    Ok(if off {
        Graphs::default()
    } else {
        Graphs {
            decode,
            context,
            padding: true,
        }
    })
}

pub fn pool(
    setup: &mut Setup<'_>,
    version: Version,
    block_size: Option<u32>,
    page_size: u32,
    prefill_tokens: u32,
    graphs: &Graphs,
) -> Result<KvRule, SetupError> {
    let flagged = setup
        .flagged_pool(block_size, page_size)?
        .filter(|_| !setup.is_given("mem_fraction_static"));
    let total_mib = (setup.platform.gpu_memory_bytes >> 20) as f64;
    let share = 1.0 - reserved_mib(setup.platform, version, prefill_tokens, graphs) / total_mib;
    let share = ((share * 1000.0).round() / 1000.0).max(*SHARE.start());
    let share = setup.get(
        "mem_fraction_static",
        SHARE,
        share,
        "The share of GPU memory for weights and KV",
    )?;
    let tokens = setup.get(
        "max_total_tokens",
        Some(page_size..=*COUNT.end()),
        None,
        "Tokens in each rank's pool, instead of a share",
    )?;
    setup.require_for(
        "mem_fraction_static",
        tokens.is_none(),
        "leaving max_total_tokens unset",
    )?;
    Ok(tokens
        .map(|tokens| KvRule::Pages(tokens / page_size))
        .or(flagged)
        .unwrap_or(KvRule::StaticShare(share)))
}

/// What the default `mem_fraction_static` leaves for activations and graphs.
fn reserved_mib(
    platform: &Platform,
    version: Version,
    prefill_tokens: u32,
    graphs: &Graphs,
) -> f64 {
    let (gib, ranks) = (
        platform.gpu_memory_bytes >> 30,
        f64::from(platform.data_parallel_size),
    );
    let gpus = f64::from(platform.tensor_parallel_size * platform.pipeline_parallel_size) * ranks;
    if version < TIERED {
        let reserved_gib = match gib {
            ..35 => 2.8 + gpus / 10.0,
            35..90 => 9.5 + gpus / 2.0,
            90..160 => 12.0 + gpus / 2.0,
            160.. => 32.0,
        };
        return 1024.0 * (reserved_gib + if ranks > 1.0 { 4.0 } else { 0.0 });
    }
    let batch = f64::from(graphs.decode.last().copied().unwrap_or(0));
    let attention_dp = if ranks > 1.0 {
        batch * ranks * if batch > 300.0 { 4.5 } else { 3.0 }
    } else {
        0.0
    };
    let graph_mib = 2.0 * batch + attention_dp + 8.0 * graphs.context.len() as f64;
    let reserved = 512.0 + 1.5 * f64::from(prefill_tokens.max(2048)) + graph_mib + 128.0 * gpus;
    if gib >= 60 {
        reserved.max(10240.0)
    } else {
        reserved
    }
}
