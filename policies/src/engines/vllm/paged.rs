//! vLLM's engine: its limits, pool and graphs, with each release's defaults.

use dryserve_sim::kv::{BlockCache, BlockCacheConfig, Reservation};
use dryserve_sim::{
    EngineFacts, FewestRequests, Graphs, KvRule, Policy, PolicyScheduler, Runtime, Speculation,
    Version,
};

use crate::setup::{COUNT, PAGE_SIZE, SHARE};
use crate::{Blueprint, Resources, Setup, SetupError, Switch};

pub const NEWEST: Version = super::releases::RELEASES.default;
const GIB: u64 = 1 << 30;
/// The values of `cudagraph_mode`, as whether there are whole graphs and piecewise ones.
const GRAPH_MODES: [(&str, (bool, bool)); 3] = [
    ("FULL_AND_PIECEWISE", (true, true)),
    ("FULL_DECODE_ONLY", (true, false)),
    ("PIECEWISE", (false, true)),
];

/// vLLM's engine and allocator, for any policy to run on.
///
/// [`Paged::configure`] reads the shared limits with vLLM's defaults, and [`Paged::blueprint`] puts
/// a policy on top.
#[derive(Debug, Clone)]
pub struct Paged {
    /// The engine's limits.
    pub facts: EngineFacts,
    /// The allocator's settings. The pool's size is filled in once it is known.
    pub cache: BlockCacheConfig,
    /// The share of the pool that an admission must leave free.
    pub watermark: f64,
}

impl Paged {
    /// Declares the options of vLLM's engine, with the newest release's defaults.
    pub fn configure(setup: &mut Setup<'_>) -> Result<Self, SetupError> {
        Self::for_release(setup, NEWEST, None, true)
    }

    /// A blueprint that runs the policy from `new` on each rank.
    pub fn blueprint<P: Policy + 'static>(
        self,
        new: impl Fn(&EngineFacts, &Resources) -> P + Send + Sync + 'static,
    ) -> Blueprint {
        self.blueprint_with_buckets(Vec::new(), new)
    }

    pub(crate) fn blueprint_with_buckets<P: Policy + 'static>(
        self,
        row_buckets: Vec<u32>,
        new: impl Fn(&EngineFacts, &Resources) -> P + Send + Sync + 'static,
    ) -> Blueprint {
        let buckets = row_buckets.clone();
        let prefix_caching = self.cache.prefix_caching;
        let mut blueprint = Blueprint::new(self.facts, move |facts, resources| {
            let watermark_pages = (self.watermark * f64::from(resources.pages)) as u32;
            let config = BlockCacheConfig {
                pages: resources.pages.saturating_sub(1),
                watermark_pages,
                ..self.cache.clone()
            };
            let ranks = (0..resources.ranks)
                .map(|_| (new(facts, resources), BlockCache::new(config.clone())));
            PolicyScheduler::new(facts, ranks, FewestRequests).with_row_buckets(buckets.clone())
        });
        blueprint.prefix_caching = prefix_caching;
        blueprint.contract.row_buckets = row_buckets;
        blueprint
    }

    pub(super) fn for_release(
        setup: &mut Setup<'_>,
        version: Version,
        speculation: Option<Speculation>,
        chunked: bool,
    ) -> Result<Self, SetupError> {
        let (max_num_seqs, max_num_batched_tokens, max_model_len) =
            limits(setup, version, chunked)?;
        let block_size = setup.flags.block_size.take().unwrap_or(16);
        let page_size = setup.get("block_size", PAGE_SIZE, block_size, "Tokens in a page")?;
        let default_share = if version >= Version(0, 20, 0) {
            0.92
        } else {
            0.9
        };
        let kv_rule = pool(
            setup,
            "gpu_memory_utilization",
            default_share,
            "num_gpu_blocks_override",
        )?;
        // Releases in between turn async off for every drafter but EAGLE.
        let async_drafter = speculation
            .is_none_or(|speculation| speculation.method == dryserve_sim::DraftMethod::Eagle);
        let default_async =
            version >= Version(0, 20, 0) || (version >= Version(0, 14, 0) && async_drafter);
        let overlap = async_scheduling(setup, default_async)?;
        let eager = setup.get("enforce_eager", Switch, false, "Use no CUDA graphs")?;
        let tokens_per_request = 1 + speculation.map_or(0, |speculation| speculation.tokens);
        let default_top = max_num_seqs
            .saturating_mul(2 * tokens_per_request)
            .min(512)
            .min(max_num_batched_tokens);
        let top = setup.get(
            "max_cudagraph_capture_size",
            1..=1 << 16,
            default_top,
            "The most tokens in a CUDA graph",
        )?;
        setup.require_for("max_cudagraph_capture_size", !eager, "graphs")?;
        let mode = setup.get(
            "cudagraph_mode",
            GRAPH_MODES,
            (version >= Version(0, 11, 0), true),
            "Whole graphs for decodes, piecewise ones, or both",
        )?;
        setup.require_for("cudagraph_mode", !eager, "graphs")?;
        let facts = EngineFacts {
            runtime: Runtime::Vllm,
            version,
            features: super::releases::RELEASES.behavior(version).runtime,
            overlap,
            pipeline_stages: setup.platform.pipeline_parallel_size,
            page_size,
            max_num_seqs,
            max_num_batched_tokens,
            max_model_len,
            kv_rule,
            kv_groups: setup.platform.kv_groups.clone(),
            graphs: if eager {
                Graphs::default()
            } else {
                graphs(version, top, tokens_per_request, mode)
            },
            speculation,
        };
        let reserve = version >= Version(0, 19, 0);
        let reserve = setup.get(
            "scheduler_reserve_full_isl",
            Switch,
            reserve,
            "Admit a request only if all of its context fits",
        )?;
        let cache = BlockCacheConfig {
            prefix_caching: prefix_caching(setup)?,
            reservation: if reserve {
                Reservation::Check
            } else {
                Reservation::None
            },
            reuse_uncached_first: version >= Version(0, 24, 0),
            ..BlockCacheConfig::new(&facts, 0)
        };
        let watermark = setup.get(
            "watermark",
            0.0..=0.99,
            0.0,
            "The share of the pool that an admission leaves free",
        )?;
        Ok(Self {
            facts,
            cache,
            watermark,
        })
    }
}

/// Declares `async_scheduling`, and returns whether scheduling overlaps the running batch.
pub(crate) fn async_scheduling(setup: &mut Setup<'_>, default: bool) -> Result<bool, SetupError> {
    let default = setup.flags.async_scheduling.take().unwrap_or(default);
    let help = "Schedule the next batch while this one runs";
    let wanted = setup.get("async_scheduling", Switch, default, help)?;
    Ok(setup.overlap(wanted))
}

/// Declares `enable_prefix_caching`, which is on by default.
pub(crate) fn prefix_caching(setup: &mut Setup<'_>) -> Result<bool, SetupError> {
    let default = setup.flags.enable_prefix_caching.take().unwrap_or(true);
    setup.get(
        "enable_prefix_caching",
        Switch,
        default,
        "Reuse the KV of equal prefixes",
    )
}

/// Declares the two ways to size a pool in vLLM's meaning: a share of memory, or a count of pages.
pub(crate) fn pool(
    setup: &mut Setup<'_>,
    share_key: &'static str,
    default_share: f64,
    pages_key: &'static str,
) -> Result<KvRule, SetupError> {
    let default_pages = setup.flags.num_gpu_blocks_override.take();
    let pages = setup.get(
        pages_key,
        Some(2..=*COUNT.end()),
        default_pages,
        "Pages in the pool, the null page included",
    )?;
    let default_share = setup
        .flags
        .gpu_memory_utilization
        .take()
        .unwrap_or(default_share);
    let share = setup.get(
        share_key,
        SHARE,
        default_share,
        "The share of GPU memory that the engine uses",
    )?;
    setup.require_for(
        share_key,
        pages.is_none(),
        "leaving the number of pages unset",
    )?;
    Ok(pages.map_or(KvRule::ShareOfTotal(share), KvRule::Pages))
}

/// The sequence limit, the token budget and the context limit.
fn limits(
    setup: &mut Setup<'_>,
    version: Version,
    chunked: bool,
) -> Result<(u32, u32, u32), SetupError> {
    let platform = setup.platform;
    let (mut budget, seqs) = match platform.gpu_memory_bytes / GIB {
        _ if platform.gpu_name.contains("a100") => (2048, 256),
        ..70 => (2048, 256),
        160.. if version >= Version(0, 28, 0) => (16384, 1024),
        _ => (8192, 1024),
    };
    let context_given = setup.is_given("max_model_len") || setup.flags.max_model_len.is_some();
    let mut max_model_len = setup.max_model_len("max_model_len", platform.max_model_len)?;
    if !chunked {
        budget = budget.max(max_model_len);
    }
    let budget = setup.flags.max_num_batched_tokens.take().unwrap_or(budget);
    let budget = setup.get(
        "max_num_batched_tokens",
        COUNT,
        budget,
        "The most tokens in a batch",
    )?;
    if !chunked && budget < max_model_len {
        setup.require(
            !context_given && budget > 1,
            "with chunked prefill off, max_num_batched_tokens must be at least max_model_len",
        )?;
        setup.change(
            "max_model_len",
            budget,
            "the token budget, since chunked prefill is off",
        );
        max_model_len = budget;
    }
    let seqs = setup.flags.max_num_seqs.take().unwrap_or(seqs.min(budget));
    Ok((
        setup.get("max_num_seqs", COUNT, seqs, "The most running requests")?,
        budget,
        max_model_len,
    ))
}

fn graphs(
    version: Version,
    top: u32,
    tokens_per_request: u32,
    (full, piecewise): (bool, bool),
) -> Graphs {
    let large_step = if version >= Version(0, 11, 1) { 16 } else { 8 };
    let sizes = [1, 2, 4]
        .into_iter()
        .chain((8..256).step_by(8))
        .chain((256..=top).step_by(large_step));
    let mut context: Vec<u32> = sizes.filter(|&size| size <= top).collect();
    let mut decode: Vec<u32> = context
        .iter()
        .map(|size| size.next_multiple_of(tokens_per_request))
        .filter(|&size| full && size <= top)
        .collect();
    decode.dedup();
    context.retain(|_| piecewise);
    Graphs {
        decode,
        context,
        padding: true,
    }
}
