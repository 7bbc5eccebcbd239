//! A scenario's servers, ready to take any load.

use std::sync::Arc;

use dryserve_cost::{Deployment, Profile, StepModel};
use dryserve_policies::routers::RouterKind;
use dryserve_policies::{Configured, Context, PolicySpec, Registry, Resources, Traffic};
use dryserve_sim::check::Contract;
use dryserve_sim::{
    Clock, Engine, EngineFacts, KvRule, Observer, RunError, RunResult, Simulation, Workload,
};

use crate::{Error, Scenario};

/// Equal replicas under one policy, with memory sized and steps priced.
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
    configured: Arc<Configured>,
    pages: u32,
    cost: Arc<StepModel>,
}

impl Fleet {
    /// The fleet that `scenario` describes, under `policy`, with limits that suit `traffic`.
    pub fn new(
        scenario: &Scenario,
        policy: &PolicySpec,
        registry: &Registry,
        traffic: Traffic,
    ) -> Result<Self, Error> {
        Self::on(scenario.deployment.resolve()?, scenario, policy, registry, traffic)
    }

    /// Like [`new`](Self::new), with `deployment` in place of the scenario's own.
    pub fn on(
        deployment: Deployment,
        scenario: &Scenario,
        policy: &PolicySpec,
        registry: &Registry,
        traffic: Traffic,
    ) -> Result<Self, Error> {
        let context = Context {
            platform: &deployment.platform(),
            flags: &scenario.engine,
            traffic,
            case: &[],
        };
        let configured = registry.configure(policy, context)?;
        let facts = &configured.blueprint.facts;
        Ok(Self {
            policy: policy.clone(),
            replicas: scenario.replicas.unwrap_or(1).clamp(1, dryserve_sim::MAX_REPLICAS),
            router: scenario.router.unwrap_or_default(),
            usd_per_gpu_hour: price(scenario, deployment.profile())?,
            pages: deployment.kv_pages(facts)?,
            cost: Arc::new(deployment.step_model(facts)?),
            configured: Arc::new(configured),
            deployment,
        })
    }

    /// The facts of its engine.
    pub fn facts(&self) -> &EngineFacts {
        &self.configured.blueprint.facts
    }

    /// What the checker holds its policy to.
    pub fn contract(&self) -> &Contract {
        &self.configured.blueprint.contract
    }

    /// The prices of its steps.
    pub fn step_model(&self) -> &StepModel {
        &self.cost
    }

    /// The flags that were given and mean nothing to its policy.
    pub fn unused_flags(&self) -> &[&'static str] {
        &self.configured.unused_flags
    }

    /// All its GPUs.
    pub fn gpus(&self) -> u32 {
        self.replicas * self.deployment.gpus()
    }

    /// The tokens of context that one rank's pool holds in every layer.
    pub fn kv_tokens(&self) -> u64 {
        u64::from(self.pages) * u64::from(self.facts().page_size)
            / self.facts().kv_groups.len() as u64
    }

    /// The name and the resolved value of each of its settings.
    pub fn settings(&self) -> Vec<(String, String)> {
        let (facts, has_cache) = (self.facts(), self.facts().kv_rule != KvRule::NoCache);
        let if_cache = |value: String| if has_cache { value } else { "no cache".to_owned() };
        let shared = [
            ("policy", self.policy.name.to_lowercase()),
            ("replicas", self.replicas.to_string()),
            ("router", serde_json::to_string(&self.router).unwrap_or_default().replace('"', "")),
            ("token budget", facts.max_num_batched_tokens.to_string()),
            ("sequence limit", facts.max_num_seqs.to_string()),
            ("page size", if_cache(facts.page_size.to_string())),
            ("KV tokens on each rank", if_cache(self.kv_tokens().to_string())),
            ("overlap", facts.overlap.to_string()),
        ];
        let options =
            self.configured.settings.iter().map(|setting| (setting.key, setting.value.clone()));
        let own = shared.into_iter().chain(options).map(|(key, value)| (key.to_owned(), value));
        self.deployment.settings().into_iter().chain(own).collect()
    }

    /// What a reader of its results should know.
    pub fn notes(&self) -> Vec<String> {
        let unused = self
            .unused_flags()
            .iter()
            .map(|flag| format!("{flag} does not apply to this policy, and has no effect here."));
        let changed = self.configured.notes.iter().map(|note| format!("{note}."));
        changed.chain(unused).chain(self.deployment.notes(self.facts())).collect()
    }

    /// Serves `workload`.
    pub fn simulate(
        &self,
        workload: &Workload,
        seed: u64,
        observers: &mut [&mut dyn Observer],
    ) -> Result<RunResult, RunError> {
        let platform = self.deployment.platform();
        let resources = Resources {
            pages: self.pages,
            ranks: platform.data_parallel_size,
            cost: self.cost.clone(),
        };
        let engine = |_| Engine {
            scheduler: self.configured.blueprint.build(&resources),
            facts: self.facts(),
            clock: Clock::Priced(&*self.cost),
        };
        let mut simulation =
            Simulation::new(workload, (0..self.replicas).map(engine).collect()).seed(seed);
        if self.replicas > 1 {
            simulation = simulation
                .router(self.router.build(seed, self.kv_tokens() * u64::from(resources.ranks)));
        }
        let simulation = observers
            .iter_mut()
            .fold(simulation, |simulation, observer| simulation.observer(*observer));
        simulation.run()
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
