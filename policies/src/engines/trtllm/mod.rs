//! TensorRT-LLM's PyTorch backend, as of the 1.3 line and back to 1.0.

mod capacity;
mod executor;
mod micro_batch;
mod rank;

use capacity::CapacityPolicy;
use dryserve_sim::check::Promise;
use dryserve_sim::kv::{BlockCache, BlockCacheConfig, Reservation};
use dryserve_sim::{EngineFacts, Graphs, KvRule, Nanos, PolicyScheduler, Runtime, Version};
use executor::{Balance, Executor, ExecutorRules};
use micro_batch::Chunking;
use rank::{Rank, Rules};

use super::vllm;
use crate::setup::{COUNT, PAGE_SIZE, SHARE};
use crate::{Blueprint, PolicyDef, Setup, SetupError, Switch};

pub const DEF: PolicyDef = PolicyDef {
    name: "trtllm",
    summary: "TensorRT-LLM's PyTorch backend: a capacity scheduler that reserves KV, then a micro-batch scheduler",
    configure,
    trials: &[
        ("version", &["1.0.0", "1.2.0"]),
        (
            "capacity_scheduler_policy",
            &["MAX_UTILIZATION", "STATIC_BATCH"],
        ),
        ("context_chunking_policy", &["EQUAL_PROGRESS"]),
        ("batch_wait_timeout_ms", &["15"]),
        ("batch_wait_timeout_iters", &["3"]),
        ("batch_wait_max_tokens_ratio", &["0.7"]),
        ("waiting_queue_policy", &["priority"]),
        ("enable_balance", &["true"]),
        ("timeout_iters", &["4"]),
        ("batching_wait_iters", &["0", "2"]),
    ],
};

/// The first release of 2026, which counts reuse when it schedules and foresees an end by length.
const NEWEST: Version = Version(1, 3, 0);

fn configure(setup: &mut Setup<'_>) -> Result<Blueprint, SetupError> {
    let version = setup.version(Version(1, 0, 0)..=NEWEST, NEWEST)?;
    let policies = [
        ("GUARANTEED_NO_EVICT", CapacityPolicy::NoEvict),
        ("MAX_UTILIZATION", CapacityPolicy::MaxUtilization),
        ("STATIC_BATCH", CapacityPolicy::StaticBatch),
    ];
    let capacity = setup.get(
        "capacity_scheduler_policy",
        policies,
        CapacityPolicy::NoEvict,
        "How KV is reserved",
    )?;
    let max_model_len = setup.max_model_len("max_seq_len", setup.platform.max_model_len)?;
    let max_batch_size = setup.flags.max_num_seqs.take().unwrap_or(2048);
    let max_batch_size = setup.get(
        "max_batch_size",
        COUNT,
        max_batch_size,
        "The most active requests on a rank",
    )?;
    // A pause turns output into prompt.
    let longest = if capacity == CapacityPolicy::MaxUtilization {
        setup.traffic.longest_context
    } else {
        setup.traffic.longest_prompt
    };
    let (max_num_tokens, chunking) = budget(setup, longest.min(max_model_len))?;
    let block_size = setup.flags.block_size.take();
    let page_size = setup.get(
        "tokens_per_block",
        PAGE_SIZE,
        block_size.unwrap_or(32),
        "Tokens in a block, and the unit of chunks",
    )?;
    let chunk_unit = if setup.platform.kv_groups.iter().any(Option::is_some) {
        page_size.max(256)
    } else {
        page_size
    };
    let problem = format!(
        "chunks are multiples of {chunk_unit} tokens, so max_num_tokens must be at least that"
    );
    setup.require(chunking.is_none() || max_num_tokens >= chunk_unit, &problem)?;
    let overlap_off = setup.flags.async_scheduling.take() == Some(false);
    let overlap_off = setup.get(
        "disable_overlap_scheduler",
        Switch,
        overlap_off,
        "Wait for each batch before scheduling the next",
    )?;
    let reuse = setup.flags.enable_prefix_caching.take().unwrap_or(true);
    let prefix_caching = setup.get(
        "enable_block_reuse",
        Switch,
        reuse,
        "Reuse the KV of equal prefixes",
    )?;
    let facts = EngineFacts {
        runtime: Runtime::TrtLlm,
        version,
        features: dryserve_sim::RuntimeFeatures {
            fused_all_reduce_on_hopper: true,
            ..dryserve_sim::RuntimeFeatures::NONE
        },
        overlap: setup.overlap(!overlap_off),
        pipeline_stages: setup.platform.pipeline_parallel_size,
        page_size,
        max_num_seqs: max_batch_size,
        max_num_batched_tokens: max_num_tokens,
        max_model_len,
        kv_rule: pool(setup, block_size, page_size)?,
        kv_groups: vec![None],
        graphs: graphs(setup, version, max_batch_size)?,
        speculation: None,
    };
    let rules = Rules {
        capacity,
        chunking,
        chunk_unit,
        max_num_tokens,
        max_model_len,
        is_2026: version >= NEWEST,
        breaks_deadlocks: setup.breaks_deadlocks()?,
    };
    let executor = executor(setup, &facts)?;
    let mut blueprint = Blueprint::new(facts, move |facts, resources| {
        let config = BlockCacheConfig {
            prefix_caching,
            publish_when_scheduled: false,
            reservation: Reservation::Take,
            dummy_holds_page: true,
            // The request that graphs are padded with holds a block for good.
            ..BlockCacheConfig::new(
                facts,
                resources.pages.saturating_sub(facts.graphs.padding.into()),
            )
        };
        let ranks =
            (0..resources.ranks).map(|_| (Rank::new(rules), BlockCache::new(config.clone())));
        PolicyScheduler::new(facts, ranks, Executor::new(executor))
    });
    blueprint.known_fault = (!rules.breaks_deadlocks)
        .then_some("a part-done prompt can hold the blocks that an earlier request waits for");
    blueprint.prefix_caching = prefix_caching;
    let never_pauses = capacity != CapacityPolicy::MaxUtilization;
    let pipelined = setup.platform.pipeline_parallel_size > 1;
    blueprint
        .contract
        .promise_if(never_pauses, Promise::NeverPreempts);
    blueprint.contract.promise_if(
        never_pauses && !pipelined && max_num_tokens >= max_batch_size,
        Promise::DecodesNeverStall,
    );
    Ok(blueprint.of_real_engine())
}

/// The token budget and the chunking policy, changed if need be so that the `longest` prompt can run.
fn budget(setup: &mut Setup<'_>, longest: u32) -> Result<(u32, Option<Chunking>), SetupError> {
    const DEFAULT: u32 = 8192;
    let (flagged_budget, flagged_chunking) = (
        setup.flags.max_num_batched_tokens.take(),
        setup.flags.enable_chunked_prefill.take(),
    );
    let chunking_given = flagged_chunking.is_some() || setup.is_given("enable_chunked_prefill");
    let mut budget = setup.get(
        "max_num_tokens",
        COUNT,
        flagged_budget.unwrap_or(DEFAULT),
        "The most tokens in a rank's batch",
    )?;
    let needs_chunks = longest > budget && !chunking_given;
    if needs_chunks {
        setup.note(format!("enable_chunked_prefill is turned on, since a prompt of {longest} tokens is over max_num_tokens ({budget})"));
    }
    let chunked = setup.get(
        "enable_chunked_prefill",
        Switch,
        flagged_chunking.unwrap_or(needs_chunks),
        "Cut prompts to fit the budget",
    )?;
    if !chunked && longest > budget && flagged_budget.is_none() && !setup.is_given("max_num_tokens")
    {
        budget = longest.next_multiple_of(1024).min(*COUNT.end());
        setup.change(
            "max_num_tokens",
            budget,
            "to hold the longest prompt with chunking off",
        );
    }
    let policies = [
        ("FIRST_COME_FIRST_SERVED", Chunking::FirstCome),
        ("EQUAL_PROGRESS", Chunking::EqualProgress),
    ];
    let policy = setup.get(
        "context_chunking_policy",
        policies,
        Chunking::FirstCome,
        "How the budget is shared between prompts",
    )?;
    setup.require_for(
        "context_chunking_policy",
        chunked,
        "enable_chunked_prefill=true",
    )?;
    Ok((budget, chunked.then_some(policy)))
}

fn pool(
    setup: &mut Setup<'_>,
    block_size: Option<u32>,
    page_size: u32,
) -> Result<KvRule, SetupError> {
    let flagged = setup
        .flagged_pool(block_size, page_size)?
        .filter(|_| !setup.is_given("free_gpu_memory_fraction"));
    let share = setup.get(
        "free_gpu_memory_fraction",
        SHARE,
        0.9,
        "The share of free memory that goes to KV",
    )?;
    let blocks = setup.get(
        "num_blocks",
        Some(COUNT),
        None,
        "Blocks in each rank's pool, instead of a share",
    )?;
    setup.require_for(
        "free_gpu_memory_fraction",
        blocks.is_none(),
        "leaving num_blocks unset",
    )?;
    Ok(blocks
        .map(KvRule::Pages)
        .or(flagged)
        .unwrap_or(KvRule::ShareOfFree(share)))
}

fn graphs(
    setup: &mut Setup<'_>,
    version: Version,
    max_batch_size: u32,
) -> Result<Graphs, SetupError> {
    let top = setup.get(
        "cuda_graph_max_batch_size",
        0..=1 << 16,
        128,
        "The largest decode batch that runs as a graph; 0 is none",
    )?;
    let padding = setup.get(
        "enable_padding",
        Switch,
        false,
        "Pad decode batches to the next graph size",
    )?;
    setup.require_for("enable_padding", top > 0, "graphs")?;
    let top = top.min(max_batch_size);
    let mut decode: Vec<u32> = if padding {
        [1, 2, 4].into_iter().chain((8..=128).step_by(8)).collect()
    } else {
        (1..=32).chain([64, 128]).collect()
    };
    if padding && version >= NEWEST {
        decode.extend((192..top).step_by(64));
    } else {
        decode.extend((8..16).map(|bits| 1 << bits));
    }
    decode.retain(|&size| size < top);
    decode.extend((top > 0).then_some(top));
    Ok(Graphs {
        decode,
        context: Vec::new(),
        padding,
    })
}

fn executor(setup: &mut Setup<'_>, facts: &EngineFacts) -> Result<ExecutorRules, SetupError> {
    const ITERATIONS: std::ops::RangeInclusive<u32> = 0..=100_000;
    let several = setup.platform.data_parallel_size > 1;
    let attention_dp = setup.get(
        "enable_attention_dp",
        Switch,
        several,
        "Whether ranks have their own requests; --data-parallel-size sets it",
    )?;
    setup.require(
        attention_dp == several,
        "enable_attention_dp goes with --data-parallel-size above 1, which gives the ranks",
    )?;
    let fetch_wait = setup.get(
        "batch_wait_timeout_ms",
        0.0..=1e6,
        0.0,
        "How long every iteration waits for more arrivals",
    )?;
    let wait_iters = setup.get(
        "batch_wait_timeout_iters",
        ITERATIONS,
        0,
        "Iterations for which a small context batch is withheld",
    )?;
    let wait_ratio = setup.get(
        "batch_wait_max_tokens_ratio",
        0.0..=1.0,
        0.0,
        "The share of the budget that ends that wait",
    )?;
    setup.require_for(
        "batch_wait_timeout_iters",
        wait_iters == 0 || (wait_ratio > 0.0 && !several),
        "batch_wait_max_tokens_ratio above 0, and a single rank",
    )?;
    setup.require_for(
        "batch_wait_max_tokens_ratio",
        !several && (setup.is_given("batch_wait_timeout_iters") || wait_ratio == 0.0),
        "batch_wait_timeout_iters, and a single rank",
    )?;
    let balanced = setup.get(
        "enable_balance",
        Switch,
        false,
        "Withhold context until every rank has some",
    )?;
    let balance = Balance {
        timeout_iters: setup.get("timeout_iters", ITERATIONS, 50, "The longest such wait")?,
        batching_wait_iters: setup.get(
            "batching_wait_iters",
            ITERATIONS,
            10,
            "Iterations waited after that, for more context",
        )?,
    };
    setup.require_for(
        "enable_balance",
        several || !balanced,
        "--data-parallel-size above 1",
    )?;
    setup.require_for("timeout_iters", balanced, "enable_balance=true")?;
    setup.require_for("batching_wait_iters", balanced, "enable_balance=true")?;
    Ok(ExecutorRules {
        by_priority: by_priority(setup, facts)?,
        max_batch_size: facts.max_num_seqs,
        fetch_wait: Nanos::from_millis(fetch_wait),
        wait_iters,
        wait_tokens: wait_ratio * f64::from(facts.max_num_batched_tokens),
        balance: (balanced && several).then_some(balance),
        routes_by_active_load: facts.version >= Version(1, 1, 0),
    })
}

/// Whether the requests that wait to become active are ordered by priority.
fn by_priority(setup: &mut Setup<'_>, facts: &EngineFacts) -> Result<bool, SetupError> {
    const KEY: &str = "waiting_queue_policy";
    if facts.version < NEWEST {
        setup.require_for(KEY, false, "version=1.3")?;
        setup.ignore_priorities("before TensorRT-LLM 1.3");
        return Ok(false);
    }
    let help = "The order of the requests that wait beyond max_batch_size";
    let by_priority = setup.by_priority(KEY, vllm::ORDERS, help)?;
    if by_priority && setup.traffic.has_priorities {
        setup.note(format!(
            "TensorRT-LLM applies priority only to requests that wait beyond max_batch_size ({}); \
             for it to act sooner, lower --max-num-seqs",
            facts.max_num_seqs
        ));
    }
    Ok(by_priority)
}
