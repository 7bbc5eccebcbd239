//! A scenario's servers, ready to take any load.

mod advice;
mod effects;
mod fast_forwarding;
mod options;
mod simulate;

use std::sync::Arc;

use dryserve_cost::{Deployment, Profile, StepModel};
use dryserve_policies::routers::RouterKind;
use dryserve_policies::{Configured, Context, PolicySpec, Registry, Traffic};
use dryserve_sim::check::{Checker, Contract, Evidence};
use dryserve_sim::{Corpus, EngineFacts, KvRule, Nanos, Offloading};
pub use options::FleetOptions;
pub use simulate::Slowdown;

use crate::verdict::Targets;
use crate::{Error, Scenario};

const MAX_RANKS: u64 = 1 << 17;

/// Equal replicas under one policy, with memory sized and steps priced, and any prefill pool.
#[derive(Clone)]
pub struct Fleet {
    /// The policy.
    pub policy: PolicySpec,
    /// One replica's model and hardware.
    pub deployment: Deployment,
    /// How many replicas there are.
    pub replicas: u32,
    /// How requests are spread over them.
    pub router: RouterKind,
    /// What one GPU costs an hour, if the scenario says.
    pub usd_per_gpu_hour: Option<f64>,
    /// The pool that computes its prompts, if it has a separate one.
    pub prefill: Option<Box<Fleet>>,
    options: FleetOptions,
    is_expert_parallel: bool,
    configured: Arc<Configured>,
    pages: u32,
    cost: Arc<StepModel>,
    slowdown: Slowdown,
    itl_window: Option<Nanos>,
}

impl Fleet {
    /// The fleet that `scenario` describes, under `policy`, with limits that suit `traffic`.
    ///
    /// If the model does not fit, the error names changes that were checked to work.
    pub fn new(
        scenario: &Scenario,
        policy: &PolicySpec,
        registry: &Registry,
        traffic: Traffic,
    ) -> Result<Self, Error> {
        let build = || {
            Self::on(
                scenario.deployment.resolve()?,
                scenario,
                policy,
                registry,
                traffic,
            )
        };
        let attempt = advice::Attempt {
            scenario,
            policy,
            registry,
            traffic,
        };
        build().map_err(|error| attempt.with_advice(error))
    }

    /// Like [`new`](Self::new), with `deployment` in place of the scenario's own.
    pub fn on(
        deployment: Deployment,
        scenario: &Scenario,
        policy: &PolicySpec,
        registry: &Registry,
        traffic: Traffic,
    ) -> Result<Self, Error> {
        let is_benchmark = scenario.workload.ignore_eos && scenario.workload.inputs().is_empty();
        let deployment = if is_benchmark {
            deployment.under_benchmark()
        } else {
            deployment
        };
        let is_disaggregated = scenario.prefill_pool().is_some();
        let deployment = if is_disaggregated {
            deployment.disaggregated()
        } else {
            deployment
        };
        let context = Context {
            platform: &deployment.platform(),
            flags: &scenario.engine,
            traffic,
            case: &[],
        };
        let configured = registry.configure(policy, context)?;
        let facts = &configured.blueprint.facts;
        let replicas = scenario
            .replicas
            .unwrap_or(1)
            .clamp(1, dryserve_sim::MAX_REPLICAS);
        let options = scenario.fleet.resolve(replicas)?;
        if u64::from(options.max_replicas.unwrap_or(replicas))
            * u64::from(context.platform.data_parallel_size)
            > MAX_RANKS
        {
            return Err(Error::Input(format!(
                "a pool has at most {MAX_RANKS} ranks in all; lower --replicas or --data-parallel-size"
            )));
        }
        let prefill_policy = options.prefill_policy.as_ref().unwrap_or(policy);
        let prefill = scenario.prefill_pool().map(|pool| {
            let deployment = pool.deployment.resolve()?.disaggregated();
            Self::on(deployment, &pool, prefill_policy, registry, traffic).map(Box::new)
        });
        let fleet = Self {
            policy: policy.clone(),
            replicas,
            prefill: prefill.transpose()?,
            options,
            is_expert_parallel: scenario.deployment.enable_expert_parallel,
            router: scenario.router.unwrap_or_default(),
            usd_per_gpu_hour: price(scenario, deployment.profile())?,
            pages: deployment.kv_pages(facts)?,
            cost: Arc::new(deployment.step_model(facts)?),
            configured: Arc::new(configured),
            slowdown: Slowdown::default(),
            itl_window: Targets::itl_window(scenario),
            deployment,
        };
        let keeps_kv = |pool: &Self| pool.facts().kv_rule != KvRule::NoCache;
        let takes_tier = |tokens| {
            fleet
                .configured
                .blueprint
                .build(&fleet.resources())
                .add_host_tier(tokens)
        };
        if !fleet.host_tokens().is_none_or(takes_tier)
            || fleet
                .prefill
                .as_deref()
                .is_some_and(|pool| !keeps_kv(pool) || !keeps_kv(&fleet))
        {
            return Err(Error::Input(
                "--kv-offloading-size and --prefill-replicas need policies that keep a KV cache"
                    .to_owned(),
            ));
        }
        fleet.check_offloading()?;
        Ok(fleet)
    }

    /// The same fleet, with steps that take longer than predicted.
    pub fn slowed(self, slowdown: Slowdown) -> Self {
        Self {
            slowdown,
            prefill: self.prefill.map(|pool| Box::new(pool.slowed(slowdown))),
            ..self
        }
    }

    /// The facts of its engine.
    pub fn facts(&self) -> &EngineFacts {
        &self.configured.blueprint.facts
    }

    /// What the checker holds its policy to.
    pub fn contract(&self) -> &Contract {
        &self.configured.blueprint.contract
    }

    /// A checker that holds each pool to its policy's contract.
    pub fn checker<'a>(&self, corpus: &'a Corpus) -> Checker<'a> {
        let checker = Checker::new(self.contract().clone(), corpus, Evidence::ALL);
        self.prefill.iter().fold(checker, |checker, pool| {
            checker.except(
                self.replicas..self.replicas + pool.replicas,
                pool.contract().clone(),
            )
        })
    }

    /// The prices of its steps.
    pub fn step_model(&self) -> &StepModel {
        &self.cost
    }

    /// The flags that were given and mean nothing to its policy.
    pub fn unused_flags(&self) -> &[&'static str] {
        &self.configured.unused_flags
    }

    /// The GPUs of both pools, at the start.
    pub fn gpus(&self) -> u32 {
        self.replicas * self.deployment.gpus() + self.prefill.as_ref().map_or(0, |pool| pool.gpus())
    }

    /// What those cost an hour, if the scenario has prices.
    pub fn usd_per_hour(&self) -> Option<f64> {
        self.usd_per_hour_with(self.replicas.into())
    }

    /// The same with another mean number of replicas beside the prefill pool.
    pub(crate) fn usd_per_hour_with(&self, replicas: f64) -> Option<f64> {
        let prefill = self
            .prefill
            .as_ref()
            .map_or(Some(0.0), |pool| pool.usd_per_hour())?;
        Some(self.usd_per_gpu_hour? * replicas * f64::from(self.deployment.gpus()) + prefill)
    }

    /// The times in seconds at which it loses a replica.
    pub(crate) fn losses(&self) -> &[f64] {
        &self.options.lose_replica_at
    }

    /// Whether its size can change during a run.
    pub fn changes_size(&self) -> bool {
        self.options.max_replicas.is_some() || !self.options.lose_replica_at.is_empty()
    }

    /// The tokens of context that one rank's pool holds in every layer.
    pub fn kv_tokens(&self) -> u64 {
        u64::from(self.pages) * u64::from(self.facts().page_size)
            / self.facts().kv_groups.len() as u64
    }

    /// Whether a KV cache of a size that the user chose is more than the GPU's memory could hold.
    fn exceeds_memory(&self) -> bool {
        let whole_memory = EngineFacts {
            kv_rule: KvRule::StaticShare(1.0),
            ..self.facts().clone()
        };
        let is_fixed = matches!(self.facts().kv_rule, KvRule::Pages(_));
        is_fixed
            && self
                .deployment
                .kv_pages(&whole_memory)
                .is_ok_and(|most| most < self.pages)
    }

    /// The name and the resolved value of each of its settings.
    pub fn settings(&self) -> Vec<(String, String)> {
        let (facts, has_cache) = (self.facts(), self.facts().kv_rule != KvRule::NoCache);
        let if_cache = |value: String| {
            if has_cache {
                value
            } else {
                "no cache".to_owned()
            }
        };
        let shared = [
            ("policy", self.policy.name.to_lowercase()),
            ("replicas", self.replicas.to_string()),
            (
                "router",
                serde_json::to_string(&self.router)
                    .unwrap_or_default()
                    .replace('"', ""),
            ),
            ("token budget", facts.max_num_batched_tokens.to_string()),
            ("sequence limit", facts.max_num_seqs.to_string()),
            ("page size", if_cache(facts.page_size.to_string())),
            (
                "KV tokens on each rank",
                if_cache(self.kv_tokens().to_string()),
            ),
            ("overlap", facts.overlap.to_string()),
        ];
        let options = self.configured.settings.iter().map(|setting| {
            (
                if setting.key == "policy" {
                    "queue policy"
                } else {
                    setting.key
                },
                setting.value.clone(),
            )
        });
        let own = shared
            .into_iter()
            .chain(options)
            .map(|(key, value)| (key.to_owned(), value));
        let mut settings: Vec<_> = self.deployment.settings().into_iter().chain(own).collect();
        let flags = serde_json::to_value(&self.options).unwrap_or_default();
        let flags = flags
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(key, _)| !key.starts_with("prefill"));
        settings.extend(flags.map(|(key, value)| (key.clone(), value.to_string())));
        let of_prefill = self
            .prefill
            .iter()
            .flat_map(|pool| pool.settings())
            .filter(|setting| !settings.contains(setting) || setting.0 == "replicas");
        let of_prefill: Vec<_> = of_prefill
            .map(|(key, value)| (format!("prefill {key}"), value))
            .collect();
        [settings, of_prefill].concat()
    }

    /// What a reader of its results should know.
    pub fn notes(&self) -> Vec<String> {
        let unused = self
            .unused_flags()
            .iter()
            .map(|flag| format!("{flag} does not apply to this policy, and has no effect here."));
        let unused = unused.chain(self.exceeds_memory().then(|| {
            "The KV pool that was asked for is larger than the GPU's memory could hold.".to_owned()
        }));
        let can_fill = self.facts().offloading() == Offloading::Pinned
            && self
                .host_tokens()
                .is_some_and(|tokens| u64::from(tokens) < self.kv_tokens());
        let unused = unused.chain(can_fill.then(|| {
            "vLLM before 0.21 pins running requests' pages in host memory, which here holds fewer than the GPU. \
             Whenever they fill it, steps wait for the host; a larger --kv-offloading-size avoids that."
                .to_owned()
        }));
        let changed = self.configured.notes.iter().map(|note| format!("{note}."));
        let notes: Vec<_> = changed
            .chain(unused)
            .chain(self.idle_flag_notes())
            .chain(self.deployment.notes(self.facts()))
            .collect();
        let of_prefill = self
            .prefill
            .iter()
            .flat_map(|pool| pool.notes())
            .filter(|note| !notes.contains(note));
        let of_prefill: Vec<_> = of_prefill
            .map(|note| format!("Prefill pool: {note}"))
            .collect();
        [notes, of_prefill].concat()
    }
}

/// The scenario's price for the GPU that `profile` describes. If it has any prices, it must have that one.
fn price(scenario: &Scenario, profile: &Profile) -> Result<Option<f64>, Error> {
    let name = &profile.gpu.name;
    for price in scenario.price.iter().rev() {
        if price.gpu.eq_ignore_ascii_case(name) || Profile::find(&price.gpu)?.gpu.name == *name {
            return Ok(Some(price.usd_per_hour));
        }
    }
    match &scenario.price[..] {
        [] => Ok(None),
        _ => Err(Error::Input(format!(
            "no price is given for {name}; add --price {name}=USD_PER_HOUR"
        ))),
    }
}
