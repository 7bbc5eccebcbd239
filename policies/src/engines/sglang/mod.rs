//! SGLang's scheduler, as of 1.0.1 and back to 0.5.

mod adder;
mod memory;
mod order;
mod rules;
mod scheduler;

use dryserve_sim::check::Promise;
use dryserve_sim::fast_forward::FastForwardCoordinator;
use dryserve_sim::kv::{Eviction, RadixCache, RadixCacheConfig};
use dryserve_sim::{Coordinator, EngineFacts, PolicyScheduler, Routing, Runtime, Version};
use order::Order;
use rules::{Priorities, Rules};
use scheduler::Scheduler;

use crate::setup::{COUNT, PAGE_SIZE};
use crate::{Blueprint, PolicyDef, Setup, SetupError, Switch};

pub const DEF: PolicyDef = PolicyDef {
    name: "sglang",
    summary: "SGLang: prefill batches go first and stall decoding, over a radix cache, with retraction",
    configure,
    trials: &[
        ("version", &["0.5.6", "0.5.9"]),
        ("schedule_policy", &["lpm", "dfs-weight", "lof", "random"]),
        ("schedule_conservativeness", &["0", "0.1"]),
        ("max_prefill_tokens", &["8"]),
        ("enable_mixed_chunk", &["true"]),
        ("enable_priority_scheduling", &["true"]),
        ("priority_scheduling_preemption_threshold", &["0"]),
        ("radix_eviction_policy", &["lfu", "slru"]),
        ("max_queued_requests", &["2"]),
        ("ignore_eos", &["true"]),
    ],
};

const NEWEST: Version = Version(1, 0, 1);

fn configure(setup: &mut Setup<'_>) -> Result<Blueprint, SetupError> {
    let version = setup.version(Version(0, 5, 0)..=NEWEST, NEWEST)?;
    let ranks = setup.platform.data_parallel_size;
    let block_size = setup.flags.block_size.take();
    let page_size = setup.get(
        "page_size",
        PAGE_SIZE,
        block_size.unwrap_or(1),
        "Tokens in a page",
    )?;
    let max_model_len = setup.max_model_len("context_length", setup.platform.max_model_len)?;
    // SGLang's own limits are for all ranks together, and the shared flags are for each.
    let max_running = setup
        .flags
        .max_num_seqs
        .take()
        .map(|seqs| seqs.saturating_mul(ranks));
    let max_running = setup.get(
        "max_running_requests",
        Some(ranks..=*COUNT.end()),
        max_running,
        "The most live requests of all ranks; none: from the pool's size",
    )?;
    let max_running = max_running.map(|requests| requests / ranks);
    let (chunk_size, max_prefill_tokens) = prefill_budgets(setup, version, page_size)?;
    let overlap_off = setup.flags.async_scheduling.take() == Some(false);
    let overlap_off = setup.get(
        "disable_overlap_schedule",
        Switch,
        overlap_off,
        "Wait for each batch before scheduling the next",
    )?;
    let cache_off = setup.flags.enable_prefix_caching.take() == Some(false);
    let cache_off = setup.get("disable_radix_cache", Switch, cache_off, "Reuse no KV")?;
    let evictions = [
        ("lru", Eviction::Lru),
        ("lfu", Eviction::Lfu),
        ("slru", Eviction::Slru),
    ];
    let eviction = setup.get(
        "radix_eviction_policy",
        evictions,
        Eviction::Lru,
        "Which leaves of the cache go first",
    )?;
    setup.require_for("radix_eviction_policy", !cache_off, "the radix cache")?;
    let graphs = memory::graphs(setup, version, max_running, chunk_size)?;
    let prefill_tokens = chunk_size.map_or(max_prefill_tokens, |chunk| chunk * ranks);
    let facts = EngineFacts {
        runtime: Runtime::SgLang,
        version,
        features: dryserve_sim::RuntimeFeatures::NONE,
        overlap: setup.overlap(!overlap_off),
        pipeline_stages: setup.platform.pipeline_parallel_size,
        page_size,
        max_num_seqs: max_running.unwrap_or(4096),
        max_num_batched_tokens: chunk_size.unwrap_or(max_prefill_tokens),
        max_model_len,
        kv_rule: memory::pool(
            setup,
            version,
            block_size,
            page_size,
            prefill_tokens,
            &graphs,
        )?,
        kv_groups: vec![None],
        graphs,
        speculation: None,
    };
    let order = setup.get(
        "schedule_policy",
        order::NAMES,
        Order::Fcfs,
        "The order of the queue",
    )?;
    if cache_off && order.reads_cache() {
        setup.note("schedule_policy acts as fcfs, since the radix cache is off");
    }
    let conservativeness = setup.get(
        "schedule_conservativeness",
        0.0..=100.0,
        1.0,
        "Scales the output that running requests are expected to have left",
    )?;
    let mixed_chunk = setup.get(
        "enable_mixed_chunk",
        Switch,
        false,
        "Let running requests decode in prefill batches",
    )?;
    setup.require_for(
        "enable_mixed_chunk",
        chunk_size.is_some() || !mixed_chunk,
        "chunked prefill",
    )?;
    let rules = Rules {
        version,
        order: if cache_off && order.reads_cache() {
            Order::Fcfs
        } else {
            order
        },
        priorities: priorities(setup)?,
        page_size,
        chunk_size,
        max_prefill_tokens,
        max_model_len,
        max_running: 0,
        max_queued: setup.get(
            "max_queued_requests",
            Some(COUNT),
            None,
            "The longest queue; later arrivals are rejected",
        )?,
        initial_ratio: (0.7 * (conservativeness * if ranks > 1 { 0.3 } else { 1.0f64 })).min(1.0),
        mixed_chunk: mixed_chunk && chunk_size.is_some(),
        ignore_eos: setup.get(
            "ignore_eos",
            Switch,
            setup.traffic.exact_lengths,
            "Whether requests say that they run to their limit; on for exact lengths",
        )?,
        overlap: facts.overlap,
        breaks_deadlocks: setup.breaks_deadlocks()?,
    };
    let mut blueprint = Blueprint::new(facts, move |facts, resources| {
        let cache = RadixCache::new(RadixCacheConfig {
            pages: resources.pages,
            page_size,
            enabled: !cache_off,
            eviction,
        });
        let pool = u64::from(cache.available_tokens());
        let by_pool = (pool / 2)
            .min((512 * pool / u64::from(max_model_len)).clamp(2048, 4096))
            .max(1);
        let rules = Rules {
            max_running: max_running.unwrap_or(by_pool as u32),
            ..rules
        };
        let ranks = (0..resources.ranks).map(|_| (Scheduler::new(rules), cache.clone()));
        PolicyScheduler::new(facts, ranks, RoundRobinRanks(0))
    });
    // Decode batches are not held to the chunk size, and without chunks one prompt may pass any budget.
    blueprint.contract.token_budget =
        chunk_size.map(|chunk| chunk.max(blueprint.facts.max_num_seqs));
    blueprint.known_fault = (!rules.breaks_deadlocks)
        .then_some("a request that nearly fills the pool is accepted, but never admitted");
    blueprint.prefix_caching = !cache_off;
    blueprint.contract.discards_preempted_output = true;
    // It refuses arrivals at a full queue, and gives up on a request that outgrows the KV cache.
    blueprint.contract.admission_control = true;
    blueprint.contract.promise_if(
        rules.order == Order::Fcfs && rules.priorities.is_none(),
        Promise::FirstComeFirstServed,
    );
    Ok(blueprint.of_real_engine())
}

/// A rank's chunk size, if chunking is on, and its `max_prefill_tokens`.
fn prefill_budgets(
    setup: &mut Setup<'_>,
    version: Version,
    page_size: u32,
) -> Result<(Option<u32>, u32), SetupError> {
    let (ranks, most) = (
        i64::from(setup.platform.data_parallel_size),
        i64::from(*COUNT.end()),
    );
    let budget = setup.flags.max_num_batched_tokens.take();
    let chunked = setup.flags.enable_chunked_prefill.take().unwrap_or(true);
    let chunk = budget.map_or(
        memory::tier(setup.platform, version).chunk_size.into(),
        |budget| i64::from(budget.max(1)) * ranks,
    );
    let chunk = setup.get(
        "chunked_prefill_size",
        -1..=most,
        if chunked { chunk } else { -1 },
        "The most prefill tokens of all ranks in a step; -1 is off",
    )?;
    let chunk = (chunk > 0).then_some((chunk / ranks) as u32);
    setup.require(
        chunk.is_none_or(|chunk| chunk >= page_size),
        "chunked_prefill_size must hold a page for each rank",
    )?;
    let input = setup.get(
        "max_prefill_tokens",
        COUNT,
        budget.filter(|_| !chunked).unwrap_or(16384),
        "A prefill batch takes no more requests past this; at least the chunk size",
    )?;
    Ok((chunk, input.max(chunk.unwrap_or(0))))
}

fn priorities(setup: &mut Setup<'_>) -> Result<Option<Priorities>, SetupError> {
    let enabled = setup.by_priority(
        "enable_priority_scheduling",
        Switch,
        "Sort by priority first, and let a request preempt less urgent ones",
    )?;
    let low_first = setup.get(
        "schedule_low_priority_values_first",
        Switch,
        true,
        "On, since dryserve's priorities are in vLLM's sense",
    )?;
    let threshold = setup.get(
        "priority_scheduling_preemption_threshold",
        0..=i64::from(i32::MAX),
        10,
        "A victim's priority must be worse by more than this",
    )?;
    setup.require_for(
        "schedule_low_priority_values_first",
        enabled,
        "enable_priority_scheduling=true",
    )?;
    setup.require_for(
        "priority_scheduling_preemption_threshold",
        enabled,
        "enable_priority_scheduling=true",
    )?;
    Ok(enabled.then_some(Priorities {
        low_first,
        threshold,
    }))
}

/// The data-parallel controller, which gives each rank a request in turn.
struct RoundRobinRanks(usize);

impl Coordinator for RoundRobinRanks {
    fn route(&mut self, routing: &mut Routing<'_>) {
        while let Some(sequence) = routing.pop() {
            routing.assign(sequence, self.0);
            self.0 = (self.0 + 1) % routing.loads().len();
        }
    }

    fn fast_forward(&mut self) -> Option<&mut dyn FastForwardCoordinator> {
        Some(self)
    }
}

impl FastForwardCoordinator for RoundRobinRanks {}
