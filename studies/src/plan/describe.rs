//! A fleet's replicas and settings in words. Whatever the search chose is named.

use dryserve_policies::routers::RouterKind;
use dryserve_reports::text::count;
use serde_json::{Map, Value, json};

use crate::Scenario;

/// The settings that a layout names in words of their own. Any other is named by its key.
const NAMED: [&str; 15] = [
    "gpu",
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "data_parallel_size",
    "enable_expert_parallel",
    "prefill_replicas",
    "prefill_gpu",
    "prefill_tensor_parallel_size",
    "prefill_data_parallel_size",
    "quantization",
    "kv_cache_dtype",
    "max_num_batched_tokens",
    "max_num_seqs",
    "max_model_len",
    "kv_offloading_size",
];

/// The layout of `fleet`, which a search made of the scenario `given`. `context_limit` is its
/// longest request, if that is less than the model's.
pub(super) fn describe_fleet(
    given: &Scenario,
    fleet: &Scenario,
    context_limit: Option<u32>,
) -> String {
    let pool = |scenario: &Scenario, noun| {
        format!(
            "{} at {}",
            plural(scenario.replicas.unwrap_or(1), noun),
            parallelism(scenario)
        )
    };
    let pools = match fleet.prefill_pool() {
        Some(prefill) => {
            format!(
                "{} and {}",
                pool(&prefill, "prefill replica"),
                pool(fleet, "decode replica")
            )
        }
        None => pool(fleet, "replica"),
    };
    let deployment = &fleet.deployment;
    let engine = &fleet.engine;
    let most_replicas = fleet
        .replicas
        .unwrap_or(1)
        .max(fleet.fleet.prefill_replicas.unwrap_or(1));
    let router = fleet.router.filter(|_| most_replicas > 1);
    let named = [
        Some(pools),
        Some(fleet.policy[0].to_string()),
        deployment
            .quantization
            .as_ref()
            .map(|format| format!("{format} weights")),
        deployment
            .kv_cache_dtype
            .as_ref()
            .map(|format| format!("{format} KV cache")),
        engine
            .max_num_batched_tokens
            .map(|tokens| format!("token budget {}", count(tokens.into()))),
        engine
            .max_num_seqs
            .map(|seqs| format!("sequence limit {}", count(seqs.into()))),
        context_limit.map(|tokens| format!("context limit {}", count(tokens.into()))),
        fleet
            .fleet
            .kv_offloading_size
            .map(|gib| format!("{gib} GiB of KV offloading")),
        router.map(|router| format!("{} router", router_name(router))),
    ];
    let mut parts: Vec<String> = named.into_iter().flatten().collect();
    let before = settings(given);
    for (key, value) in settings(fleet) {
        if !NAMED.contains(&key.as_str()) && before.get(&key) != Some(&value) {
            let value = value
                .as_str()
                .map_or_else(|| value.to_string(), str::to_owned);
            parts.push(format!("{key}={value}"));
        }
    }
    parts.join(", ")
}

/// The settings of a scenario's servers.
fn settings(scenario: &Scenario) -> Map<String, Value> {
    let mut settings = Map::new();
    for group in [
        json!(scenario.deployment),
        json!(scenario.engine),
        json!(scenario.fleet),
    ] {
        if let Value::Object(group) = group {
            settings.extend(group);
        }
    }
    settings
}

pub(super) fn plural(number: u32, noun: &str) -> String {
    format!(
        "{} {noun}{}",
        count(number.into()),
        if number == 1 { "" } else { "s" }
    )
}

/// How one replica spreads its model, in words.
pub(super) fn parallelism(scenario: &Scenario) -> String {
    let deployment = &scenario.deployment;
    let mut parts = vec![format!(
        "tensor parallel {}",
        deployment.tensor_parallel_size.unwrap_or(1)
    )];
    let others = [
        ("pipeline", deployment.pipeline_parallel_size),
        ("data", deployment.data_parallel_size),
    ];
    for (name, size) in others {
        if let Some(size @ 2..) = size {
            parts.push(format!("{name} parallel {size}"));
        }
    }
    if deployment.enable_expert_parallel {
        parts.push("expert parallel".to_owned());
    }
    parts.join(", ")
}

/// The name of a router, as its flag takes it.
pub(super) fn router_name(router: RouterKind) -> String {
    json!(router).as_str().unwrap_or_default().to_owned()
}
