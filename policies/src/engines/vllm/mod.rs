//! vLLM's V1 scheduler, as of 0.33.0 and back to 0.10.2.

mod paged;
pub(crate) mod releases;
pub(crate) mod scheduler;

use dryserve_sim::check::Promise;
use dryserve_sim::{DraftMethod, Speculation, Version};
pub use paged::Paged;
pub(crate) use paged::{NEWEST, async_scheduling, pool, prefix_caching};
use scheduler::{Oversized, Rules, Scheduler};

use crate::setup::COUNT;
use crate::{Blueprint, PolicyDef, Setup, SetupError, Switch};

pub const DEF: PolicyDef = PolicyDef {
    name: "vllm",
    summary: "vLLM's V1 scheduler: one token budget for decodes and prefill chunks, preemption by recomputing",
    configure,
    trials: &[
        ("version", &["0.10.2", "0.15.1", "0.19.0"]),
        ("policy", &["priority"]),
        ("long_prefill_token_threshold", &["1", "5"]),
        ("scheduler_reserve_full_isl", &["false"]),
        ("watermark", &["0.2"]),
        ("prefix_cache_retention_interval", &["none"]),
        ("spec_method", &["ngram", "eagle", "draft_model"]),
        ("num_speculative_tokens", &["1", "2"]),
    ],
};

/// The values of the `policy` option, as whether requests are ordered by priority.
pub(crate) const ORDERS: [(&str, bool); 2] = [("fcfs", false), ("priority", true)];

fn configure(setup: &mut Setup<'_>) -> Result<Blueprint, SetupError> {
    let version = setup.version(releases::RELEASES.versions(), NEWEST)?;
    let speculation = speculation(setup)?;
    let chunked = setup.flags.enable_chunked_prefill.take().unwrap_or(true);
    let chunked = setup.get(
        "enable_chunked_prefill",
        Switch,
        chunked,
        "Cut a prompt to fit the budget",
    )?;
    let mut engine = Paged::for_release(setup, version, speculation, chunked)?;
    let retention = (version >= Version(0, 29, 0)).then_some(0);
    let help = "0: a sliding-window group caches only where a known prefix ends; none: everywhere";
    engine.cache.sparse_windows = setup
        .get(
            "prefix_cache_retention_interval",
            Some(0..=0),
            retention,
            help,
        )?
        .is_some();
    engine.cache.keep_withdrawn_blocks = true;
    let threshold = setup.get(
        "long_prefill_token_threshold",
        0..=*COUNT.end(),
        0,
        "The most tokens of one request in a step; 0 is no limit",
    )?;
    let drafts = speculation.map_or(0, |speculation| speculation.tokens);
    let rules = Rules {
        by_priority: setup.by_priority(
            "policy",
            ORDERS,
            "The order of the queue, and the choice of victims",
        )?,
        threshold: Some(threshold).filter(|&threshold| threshold > 0),
        lifts_threshold_when_alone: version >= Version(0, 31, 0),
        oversized: match chunked {
            true => Oversized::Cut,
            false if version >= Version(0, 12, 0) => Oversized::Stop,
            false => Oversized::Skip,
        },
        foresees_length: version >= Version(0, 12, 0),
        padding_drafts: if version >= Version(0, 25, 0) {
            drafts
        } else {
            0
        },
        drafter_tokens: speculation.map_or(0, |speculation| {
            u32::from(speculation.method == DraftMethod::DraftModel)
        }),
        ..Rules::new(&engine.facts)
    };
    let decode_cost = 1 + drafts + rules.drafter_tokens;
    setup.require(
        rules.token_budget >= decode_cost,
        "max_num_batched_tokens must hold one request with its drafts",
    )?;
    let hits_withdrawn_blocks = rules.by_priority && engine.cache.prefix_caching;
    let mut blueprint = engine.blueprint(move |_, _| Scheduler::new(rules));
    let in_order = !rules.by_priority && rules.oversized != Oversized::Skip;
    blueprint
        .contract
        .promise_if(in_order, Promise::FirstComeFirstServed);
    blueprint.known_fault = hits_withdrawn_blocks.then_some(
        "under policy=priority with prefix caching, a request can hit blocks that a preempted one never computed",
    );
    Ok(blueprint.of_real_engine())
}

fn speculation(setup: &mut Setup<'_>) -> Result<Option<Speculation>, SetupError> {
    let methods = [
        ("ngram", DraftMethod::Ngram),
        ("eagle", DraftMethod::Eagle),
        ("draft_model", DraftMethod::DraftModel),
    ];
    let method = setup.get(
        "spec_method",
        Some(methods),
        None,
        "The source of draft tokens",
    )?;
    let on = method.is_some();
    let tokens = setup.get(
        "num_speculative_tokens",
        u32::from(on)..=64,
        if on { 3 } else { 0 },
        "Drafts in each step; 3 if a method is set",
    )?;
    let acceptance_rate = setup.get(
        "acceptance_rate",
        0.0..=1.0,
        0.7,
        "The chance that a draft is accepted if those before it were",
    )?;
    let draft_model_share = setup.get(
        "draft_model_share",
        0.001..=1.0,
        0.1,
        "The draft model's weights as a share of the target's",
    )?;
    setup.require_for("num_speculative_tokens", on || tokens == 0, "spec_method")?;
    setup.require_for("acceptance_rate", on, "spec_method")?;
    setup.require_for(
        "draft_model_share",
        method == Some(DraftMethod::DraftModel),
        "spec_method=draft_model",
    )?;
    Ok(method.map(|method| Speculation {
        method,
        tokens,
        acceptance_rate,
        draft_model_share,
    }))
}
