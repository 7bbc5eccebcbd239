//! A fleet, and how it did.

use dryserve_policies::routers::RouterKind;
use dryserve_reports::text::{count, fixed};
use serde::Serialize;
use serde_json::{Map, Value};

use super::kind::Kind;
use super::targets::{Check, Targets, tightest};
use crate::Scenario;
use crate::jobs::Figures;

/// A fleet that was simulated to the end.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Candidate {
    /// The name of its GPU type.
    pub gpu: String,
    /// The GPUs that share each layer.
    pub tensor_parallel_size: u32,
    /// Its replicas, or with two pools those that decode.
    pub replicas: u32,
    /// The replicas of its prefill pool, if it has one.
    pub prefill_replicas: Option<u32>,
    /// All its GPUs.
    pub gpus: u32,
    /// Its policy.
    pub policy: String,
    /// Its replicas and settings, in words.
    pub layout: String,
    /// What it costs, if there are prices.
    pub usd_per_hour: Option<f64>,
    /// What a million output tokens cost at this load.
    pub usd_per_million_output_tokens: Option<f64>,
    /// With `--max-rate`, the highest rate that it sustains, at which its other figures are taken.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_request_rate: Option<f64>,
    /// Whether it passes.
    pub meets_targets: bool,
    /// How it did against each target.
    pub checks: Vec<Check>,
    /// What `dryserve run --json` prints for it.
    pub summary: Map<String, Value>,
    /// The arguments of that run.
    pub run_args: Vec<String>,
    /// The same as a scenario.
    #[serde(skip)]
    pub scenario: Scenario,
}

impl Candidate {
    /// The fleet of `kind` that `scenario` describes, which gave `run`.
    pub(super) fn new(kind: &Kind, scenario: Scenario, run: &Figures, targets: &Targets) -> Self {
        let (replicas, checks) = (scenario.replicas.unwrap_or(1), targets.checks(run));
        let usd_per_hour =
            (!scenario.price.is_empty()).then(|| kind.size(replicas).cost as f64 / 1e6);
        let tokens_per_hour =
            run.summary.output_throughput.map(|rate| rate * 3600.0).filter(|&rate| rate > 0.0);
        Self {
            gpu: kind.gpu.clone(),
            tensor_parallel_size: scenario.deployment.tensor_parallel_size.unwrap_or(1),
            replicas,
            prefill_replicas: scenario.fleet.prefill_replicas,
            gpus: kind.size(replicas).gpus,
            policy: scenario.policy[0].to_string(),
            layout: layout(&scenario),
            usd_per_hour,
            usd_per_million_output_tokens: usd_per_hour
                .zip(tokens_per_hour)
                .map(|(usd, tokens)| usd / tokens * 1e6),
            max_request_rate: None,
            meets_targets: checks.iter().all(|check| check.met),
            checks,
            summary: run.json.clone(),
            run_args: scenario.to_args(),
            scenario,
        }
    }

    /// Its GPUs, such as `6 × h100`.
    pub fn hardware(&self) -> String {
        match &self.scenario.fleet.prefill_gpu {
            Some(other) if *other != self.gpu => {
                format!("{} GPUs ({} and {other})", count(self.gpus.into()), self.gpu)
            }
            _ => format!("{} × {}", count(self.gpus.into()), self.gpu),
        }
    }

    /// Its GPUs, its layout and any price.
    pub fn describe(&self) -> String {
        let price = self.usd_per_hour.map(|usd| format!(" at {} an hour", dollars(usd)));
        format!("{} ({}){}", self.hardware(), self.layout, price.unwrap_or_default())
    }

    /// Its tightest target, and how it did.
    pub(super) fn tightest(&self) -> String {
        tightest(&self.checks).map(Check::clause).unwrap_or_default()
    }

    /// The targets that it misses, and how it did.
    pub(super) fn faults(&self) -> String {
        self.checks
            .iter()
            .filter(|check| !check.met)
            .map(Check::clause)
            .collect::<Vec<_>>()
            .join(", ")
    }

    /// The most that it uses of any target's allowance.
    pub(super) fn strain(&self) -> f64 {
        self.checks.iter().map(|check| check.strain).fold(0.0, f64::max)
    }

    pub(super) fn is_overloaded(&self) -> bool {
        self.checks.iter().any(|check| check.is_queue() && !check.met)
    }

    /// The number in its summary that is called `key`.
    pub fn number(&self, key: &str) -> Option<f64> {
        self.summary.get(key)?.as_f64()
    }
}

pub(super) fn dollars(usd: f64) -> String {
    format!("${}", fixed(usd, if usd < 0.1 { 4 } else { 2 }))
}

pub(super) fn plural(number: u32, noun: &str) -> String {
    format!("{} {noun}{}", count(number.into()), if number == 1 { "" } else { "s" })
}

/// How one replica spreads its model, in words.
pub(super) fn parallelism(scenario: &Scenario) -> String {
    let deployment = &scenario.deployment;
    let others =
        [("pipeline", deployment.pipeline_parallel_size), ("data", deployment.data_parallel_size)];
    let others = others.into_iter().filter_map(|(name, size)| {
        Some(format!("{name} parallel {}", size.filter(|&size| size > 1)?))
    });
    let experts = deployment.enable_expert_parallel.then(|| "expert parallel".to_owned());
    let tensor = format!("tensor parallel {}", deployment.tensor_parallel_size.unwrap_or(1));
    [tensor].into_iter().chain(others).chain(experts).collect::<Vec<_>>().join(", ")
}

/// The name of a router, as its flag takes it.
pub(super) fn router_name(router: RouterKind) -> String {
    serde_json::to_value(router)
        .ok()
        .and_then(|name| name.as_str().map(String::from))
        .unwrap_or_default()
}

fn layout(scenario: &Scenario) -> String {
    let (deployment, engine, replicas) =
        (&scenario.deployment, &scenario.engine, scenario.replicas.unwrap_or(1));
    let pool = |scenario: &Scenario, noun| {
        format!("{} at {}", plural(scenario.replicas.unwrap_or(1), noun), parallelism(scenario))
    };
    let pools = match scenario.prefill_pool() {
        Some(prefill) => format!(
            "{} and {}",
            pool(&prefill, "prefill replica"),
            pool(scenario, "decode replica")
        ),
        None => pool(scenario, "replica"),
    };
    let parts = [
        Some(pools),
        Some(scenario.policy[0].to_string()),
        deployment.quantization.as_ref().map(|format| format!("{format} weights")),
        deployment.kv_cache_dtype.as_ref().map(|format| format!("{format} KV cache")),
        engine
            .max_num_batched_tokens
            .map(|tokens| format!("token budget {}", count(tokens.into()))),
        engine.max_num_seqs.map(|seqs| format!("sequence limit {}", count(seqs.into()))),
        scenario.fleet.kv_offloading_size.map(|gib| format!("{gib} GiB of host KV")),
        scenario
            .router
            .filter(|_| replicas.max(scenario.fleet.prefill_replicas.unwrap_or(1)) > 1)
            .map(|router| format!("{} router", router_name(router))),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}
