//! EasyDeL's eSurge, 0.3.0 and 0.2.0.2: vLLM's scheduler with other defaults and padded shapes.

use dryserve_sim::kv::{BlockCacheConfig, Reservation};
use dryserve_sim::{EngineFacts, Graphs, Runtime, Version};

use super::vllm;
use super::vllm::scheduler::{Oversized, Rules, Scheduler};
use crate::setup::{COUNT, PAGE_SIZE, blocks_in_pages};
use crate::{Blueprint, Paged, PolicyDef, Setup, SetupError, Switch};

pub const DEF: PolicyDef = PolicyDef {
    name: "esurge",
    summary: "EasyDeL's eSurge: vLLM's design with large pages, no chunking, and shapes padded to powers of two",
    configure,
    trials: &[
        ("version", &["0.2.0.2"]),
        ("policy", &["priority"]),
        ("long_prefill_token_threshold", &["0", "3"]),
    ],
};

const NEWEST: Version = Version(0, 3, 0);

fn configure(setup: &mut Setup<'_>) -> Result<Blueprint, SetupError> {
    let is_new = setup.version(Version(0, 2, 0)..=NEWEST, NEWEST)? == NEWEST;
    let facts = facts(setup, is_new)?;
    let chunked = setup.flags.enable_chunked_prefill.take().unwrap_or(false);
    let chunked = setup.get(
        "chunked_prefill_enabled",
        Switch,
        chunked,
        "Cut a prompt to fit what is left of the budget",
    )?;
    let threshold = if is_new {
        facts.max_num_batched_tokens
    } else {
        256
    };
    let threshold = setup.get(
        "long_prefill_token_threshold",
        0..=*COUNT.end(),
        threshold,
        "The most tokens of one request in a step; 0 is no limit",
    )?;
    let rules = Rules {
        by_priority: setup.by_priority(
            "policy",
            vllm::ORDERS,
            "The order of the queue, and the choice of victims",
        )?,
        threshold: Some(threshold).filter(|&threshold| threshold > 0),
        oversized: match (chunked, is_new) {
            (true, _) => Oversized::Cut,
            (false, true) => Oversized::SkipUnlessWhole,
            (false, false) => Oversized::SkipUnlessAlone,
        },
        safety_margin: setup.get(
            "token_safety_margin",
            Some(COUNT),
            None,
            "Free slots kept out of the budget for each running request",
        )?,
        ..Rules::new(&facts)
    };
    let cache = BlockCacheConfig {
        prefix_caching: vllm::prefix_caching(setup)?,
        reservation: Reservation::None,
        reuse_uncached_first: false,
        sparse_windows: false,
        ..BlockCacheConfig::new(&facts, 0)
    };
    let row_buckets = buckets(facts.max_num_seqs);
    let mut blueprint = Paged {
        facts,
        cache,
        watermark: 0.0,
    }
    .blueprint_with_buckets(row_buckets, move |_, _| Scheduler::new(rules));
    blueprint.known_fault = rules.safety_margin.map(|_| "with token_safety_margin, a full pool leaves no budget, so nothing runs and nothing is preempted");
    Ok(blueprint.of_real_engine())
}

fn facts(setup: &mut Setup<'_>, is_new: bool) -> Result<EngineFacts, SetupError> {
    const CONTEXT: u32 = 8192;
    let most = setup.platform.max_model_len;
    let context = setup
        .traffic
        .longest_context
        .next_power_of_two()
        .max(CONTEXT)
        .min(most);
    if context > CONTEXT && !setup.is_given("max_model_len") && setup.flags.max_model_len.is_none()
    {
        setup.note(format!(
            "max_model_len is raised from {CONTEXT} to {context}, to hold the longest request"
        ));
    }
    let max_model_len = setup.max_model_len("max_model_len", context)?;
    let seqs = setup.flags.max_num_seqs.take().unwrap_or(256);
    let max_num_seqs = setup.get("max_num_seqs", COUNT, seqs, "The most running requests")?;
    let budget = setup
        .flags
        .max_num_batched_tokens
        .take()
        .unwrap_or(max_num_seqs.max(2048).min(max_model_len));
    let max_num_batched_tokens = setup.get(
        "max_num_batched_tokens",
        COUNT,
        budget,
        "The most tokens in a batch",
    )?;
    let block_size = setup.flags.block_size.take();
    let page_size = setup.get(
        "page_size",
        PAGE_SIZE,
        block_size.unwrap_or(128),
        "Tokens in a page",
    )?;
    let in_pages = |blocks| blocks_in_pages(blocks, block_size, page_size);
    setup.flags.num_gpu_blocks_override = setup.flags.num_gpu_blocks_override.map(in_pages);
    let problem =
        format!("--num-gpu-blocks-override must come to at least two pages of {page_size} tokens");
    setup.require(
        setup
            .flags
            .num_gpu_blocks_override
            .is_none_or(|pages| pages >= 2),
        &problem,
    )?;
    let kv_rule = vllm::pool(setup, "hbm_utilization", 0.85, "num_pages")?;
    let overlap = vllm::async_scheduling(setup, is_new)?;
    let token_buckets = buckets(max_model_len.max(max_num_batched_tokens));
    Ok(EngineFacts {
        // No timings of eSurge's own kernels or host code exist, so it is priced as vLLM is.
        runtime: Runtime::Vllm,
        version: vllm::NEWEST,
        features: vllm::releases::RELEASES.behavior(vllm::NEWEST).runtime,
        overlap,
        pipeline_stages: setup.platform.pipeline_parallel_size,
        page_size,
        max_num_seqs,
        max_num_batched_tokens,
        max_model_len,
        kv_rule,
        kv_groups: setup.platform.kv_groups.clone(),
        graphs: Graphs {
            decode: token_buckets.clone(),
            context: token_buckets,
            padding: true,
        },
        speculation: None,
    })
}

/// The sizes that eSurge compiles: powers of two from 16, ending with `last`.
pub fn buckets(last: u32) -> Vec<u32> {
    (4..u32::BITS)
        .map(|bits| 1 << bits)
        .take_while(|&size| size < last)
        .chain([last])
        .collect()
}
