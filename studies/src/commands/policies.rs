//! `policies`.

use dryserve_cost::DeploymentOptions;
use dryserve_policies::{Context, EngineOptions, PolicySpec, Registry, Traffic};
use dryserve_reports::Table;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::folder::ResultFolder;
use super::plugins::{PolicySource, import_policy};
use super::report::{Render, Report, Study, pretty_json};
use super::runtime::CommandRuntime;
use crate::Error;

/// Lists policies, with their options and defaults.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PoliciesCommand {
    /// The policies to list. If there are none, all are.
    #[serde(skip)]
    pub policies: Vec<PolicySpec>,
    /// Defaults depend on the model and the GPU.
    #[serde(flatten)]
    pub deployment: DeploymentOptions,
}

impl Study for PoliciesCommand {
    const NAME: &'static str = "policies";

    fn import_policies(&mut self, source: &dyn PolicySource) -> Result<(), Error> {
        for policy in &mut self.policies {
            import_policy(source, policy)?;
        }
        Ok(())
    }

    fn execute(mut self, runtime: &CommandRuntime<'_>) -> Result<Report, Error> {
        self.import_policies(runtime.policies)?;
        let registry = runtime.policies.registry();
        if self.policies.is_empty() {
            let known = registry.policies().iter();
            self.policies = known.map(|policy| PolicySpec::new(policy.name)).collect();
        }
        let deployment = self.deployment.resolve()?;
        let context = Context {
            platform: &deployment.platform(),
            flags: &EngineOptions::default(),
            traffic: Traffic::default(),
            case: &[],
        };
        let mut list = PolicyList {
            heading: format!(
                "Defaults are for {} on {}.",
                deployment.model().name,
                deployment.profile().gpu.name
            ),
            policies: Vec::new(),
        };
        for policy in &self.policies {
            list.policies.push(describe(policy, &registry, context)?);
        }
        let folder = ResultFolder::open(runtime, Self::NAME, &[], &[])?;
        Report::new(Self::NAME, Vec::new(), list).saved_in(folder, Vec::new(), runtime)
    }
}

#[derive(Serialize)]
struct PolicyList {
    #[serde(skip)]
    heading: String,
    policies: Vec<ListedPolicy>,
}

#[derive(Serialize)]
struct ListedPolicy {
    name: &'static str,
    /// Its engine's release, or that of the vLLM that it runs on.
    version: String,
    summary: &'static str,
    options: Vec<ListedOption>,
}

#[derive(Serialize)]
struct ListedOption {
    key: &'static str,
    default: String,
    help: &'static str,
}

fn describe(
    spec: &PolicySpec,
    registry: &Registry,
    context: Context<'_>,
) -> Result<ListedPolicy, Error> {
    let policy = registry.find(&spec.name)?;
    let configured = registry.configure(spec, context)?;
    let mut listed = ListedPolicy {
        name: policy.name,
        version: format!("on vLLM {}", configured.blueprint.facts.version),
        summary: policy.summary,
        options: Vec::new(),
    };
    for setting in configured.settings {
        if setting.key == "version" {
            listed.version.clone_from(&setting.value);
        }
        listed.options.push(ListedOption {
            key: setting.key,
            default: setting.value,
            help: setting.help,
        });
    }
    Ok(listed)
}

impl Render for PolicyList {
    fn text(&self) -> String {
        let mut text = format!("{}\n", self.heading);
        for policy in &self.policies {
            let mut table = Table::new(["Option", "Default", "Meaning"]).left_aligned();
            for option in &policy.options {
                table.row([option.key, &option.default, option.help]);
            }
            text += &format!("\n{} ({})\n", policy.name, policy.version);
            text += &format!("{}\n\n{}", policy.summary, table.text());
        }
        text
    }

    fn json(&self) -> String {
        pretty_json(self)
    }
}
