//! From a policy's name to its schedulers.

use std::sync::Arc;

use dryserve_sim::UnknownName;

use crate::blueprint::Blueprint;
use crate::definition::PolicyDef;
use crate::engines::{esurge, padded, sglang, trtllm, vllm};
use crate::research::{deadline, fair, sjf};
use crate::setup::{Context, PolicySpec, Setting, Setup, SetupError};

/// A blueprint, and an account of how its options were settled.
pub struct Configured {
    /// Builds the schedulers.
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

    /// Every policy, the built-in ones first.
    pub fn policies(&self) -> &[PolicyDef] {
        &self.policies
    }

    /// The policy with this name, in any letter case.
    pub fn find(&self, name: &str) -> Result<&PolicyDef, UnknownName> {
        let found = self
            .policies
            .iter()
            .find(|policy| policy.name.eq_ignore_ascii_case(name));
        let names = self.policies.iter().map(|policy| policy.name);
        found.ok_or_else(|| UnknownName::new("policy", name, names))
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
        setup.refuse_unknown_options()?;
        Ok(Configured {
            blueprint,
            unused_flags: setup.flags.given(),
            settings: setup.settings,
            notes: setup.notes,
        })
    }
}
