//! From a policy's name to its schedulers.

use std::sync::Arc;

use dryserve_sim::check::Contract;
use dryserve_sim::{CostModel, EngineFacts, Scheduler, UnknownName};

use crate::engines::{esurge, padded, sglang, trtllm, vllm};
use crate::research::{deadline, fair, sjf};
use crate::{Context, PolicySpec, Setting, Setup, SetupError};

/// A policy that can be named on the command line.
#[derive(Debug, Clone, Copy)]
pub struct PolicyDef {
    /// Its name.
    pub name: &'static str,
    /// What it is, in a line.
    pub summary: &'static str,
    /// Reads its options.
    pub configure: fn(&mut Setup<'_>) -> Result<Blueprint, SetupError>,
    /// Options that `dryserve check` should vary, each with the values to try beside its default.
    /// The limits that all policies share are varied anyway.
    pub trials: &'static [(&'static str, &'static [&'static str])],
}

/// What a replica's scheduler is given once memory is sized.
#[derive(Clone)]
pub struct Resources {
    /// Pages of KV cache on each rank, a null page included.
    pub pages: u32,
    /// Data-parallel ranks.
    pub ranks: u32,
    /// The prices of steps, for a policy that plans by them.
    pub cost: Arc<dyn CostModel>,
}

type Build = dyn Fn(&Resources) -> Box<dyn Scheduler> + Send + Sync;

/// What is known of a policy's fast-forwarding, which takes `Policy::repeats` at its word.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FastForwarding {
    /// Nothing, so each run first tries the start of its load with and without it.
    Untested,
    /// The policy's tests run `check`, which shows that it changes no result.
    Tested,
    /// The policy does not opt into it.
    Never,
}

/// A policy whose options are settled.
pub struct Blueprint {
    /// The facts of its engine.
    pub facts: EngineFacts,
    /// What the checker holds it to.
    pub contract: Contract,
    /// A fault of the real engine that these options bring out, and that the policy shares.
    pub known_fault: Option<&'static str>,
    /// Whether its fast-forwarding can be relied on.
    pub fast_forwarding: FastForwarding,
    /// Whether it reuses the KV of equal prefixes, if it has a KV cache.
    pub prefix_caching: bool,
    build: Box<Build>,
}

impl Blueprint {
    /// A blueprint that makes no promises beyond the limits in `facts`.
    pub fn new<S: Scheduler + 'static>(
        facts: EngineFacts,
        build: impl Fn(&EngineFacts, &Resources) -> S + Send + Sync + 'static,
    ) -> Self {
        let (contract, own) = (Contract::new(&facts), facts.clone());
        Self {
            facts,
            contract,
            known_fault: None,
            fast_forwarding: FastForwarding::Untested,
            prefix_caching: true,
            build: Box::new(move |resources| Box::new(build(&own, resources))),
        }
    }

    /// Marks it as a built-in model of a real engine, which replays a benchmark exactly.
    pub(crate) fn of_real_engine(mut self) -> Self {
        self.contract.sees_assumed_max_tokens = true;
        self.with_fast_forwarding(FastForwarding::Tested)
    }

    pub(crate) fn with_fast_forwarding(self, fast_forwarding: FastForwarding) -> Self {
        Self {
            fast_forwarding,
            ..self
        }
    }

    /// The scheduler of one replica.
    pub fn build(&self, resources: &Resources) -> Box<dyn Scheduler> {
        (self.build)(resources)
    }
}

/// A blueprint, and an account of how its options were settled.
pub struct Configured {
    /// The blueprint.
    pub blueprint: Blueprint,
    /// Every option with its value.
    pub settings: Vec<Setting>,
    /// What was changed on the user's behalf.
    pub notes: Vec<String>,
    /// Flags that were given and mean nothing to this policy.
    pub unused_flags: Vec<&'static str>,
}

/// The policies that names can refer to. The default has the built-in ones.
#[derive(Clone)]
pub struct Registry {
    policies: Vec<PolicyDef>,
    configure: Arc<Configure>,
}

type Configure = dyn Fn(&PolicyDef, &mut Setup<'_>) -> Result<Blueprint, SetupError> + Send + Sync;

impl Default for Registry {
    fn default() -> Self {
        let policies = vec![
            vllm::DEF,
            trtllm::DEF,
            sglang::DEF,
            esurge::DEF,
            padded::DEF,
            sjf::DEF,
            fair::DEF,
            deadline::DEF,
        ];
        Self {
            policies,
            configure: Arc::new(|policy, setup| (policy.configure)(setup)),
        }
    }
}

impl Registry {
    /// Adds a policy, in place of any that has its name.
    pub fn with(mut self, policy: PolicyDef) -> Self {
        self.policies.retain(|known| known.name != policy.name);
        self.policies.push(policy);
        self
    }

    /// Configures every policy through `configure`, which can hold state that a [`PolicyDef`]'s
    /// plain function cannot, such as classes in another language.
    pub fn configured_by(
        self,
        configure: impl Fn(&PolicyDef, &mut Setup<'_>) -> Result<Blueprint, SetupError>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        Self {
            configure: Arc::new(configure),
            ..self
        }
    }

    /// Every policy.
    pub fn policies(&self) -> &[PolicyDef] {
        &self.policies
    }

    /// The policy with this name, in any letter case.
    pub fn find(&self, name: &str) -> Result<&PolicyDef, UnknownName> {
        let found = self
            .policies
            .iter()
            .find(|policy| policy.name.eq_ignore_ascii_case(name));
        found.ok_or_else(|| {
            UnknownName::new(
                "policy",
                name,
                self.policies.iter().map(|policy| policy.name),
            )
        })
    }

    /// Settles the options of the policy that `spec` names.
    pub fn configure(
        &self,
        spec: &PolicySpec,
        context: Context<'_>,
    ) -> Result<Configured, SetupError> {
        let policy = self.find(&spec.name)?;
        let mut setup = Setup::new(spec, context);
        let blueprint = (self.configure)(policy, &mut setup)?;
        setup.finish(blueprint)
    }
}
