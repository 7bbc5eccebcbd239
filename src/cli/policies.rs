//! `dryserve policies`.

use dryserve_cost::DeploymentOptions;
use dryserve_policies::{Configured, Context, EngineOptions, PolicySpec, Registry, Traffic};
use dryserve_reports::Table;
use serde_json::{Value, json};

use super::Answer;
use super::output::{print, print_json};
use crate::Error;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Show only these, such as `sglang` or `vllm:version=0.10.2`
    #[arg(value_name = "NAME[:KEY=VALUE,...]")]
    policies: Vec<PolicySpec>,
    /// Print one JSON document
    #[arg(long)]
    json: bool,
    // Defaults depend on the model and the GPU.
    #[command(flatten)]
    deployment: dryserve_settings::Flags<DeploymentOptions>,
}

pub fn list(args: &Args, registry: &Registry) -> Result<Answer, Error> {
    let deployment = args.deployment.resolve()?;
    let context = Context {
        platform: &deployment.platform(),
        flags: &EngineOptions::default(),
        traffic: Traffic::default(),
        case: &[],
    };
    let all = || {
        registry
            .policies()
            .iter()
            .map(|policy| PolicySpec::new(policy.name))
            .collect()
    };
    let (mut entries, mut text) = (
        Vec::new(),
        format!(
            "Defaults are for {} on {}.\n",
            deployment.model().name,
            deployment.profile().gpu.name
        ),
    );
    for spec in if args.policies.is_empty() {
        all()
    } else {
        args.policies.clone()
    } {
        let (
            policy,
            Configured {
                blueprint,
                settings,
                ..
            },
        ) = (
            registry.find(&spec.name)?,
            registry.configure(&spec, context)?,
        );
        let own = settings
            .iter()
            .find(|setting| setting.key == "version")
            .map(|setting| setting.value.clone());
        let version = own.unwrap_or_else(|| format!("on vLLM {}", blueprint.facts.version));
        let mut table = Table::new(["Option", "Default", "Meaning"]).left_aligned();
        settings
            .iter()
            .for_each(|setting| _ = table.row([setting.key, &setting.value, setting.help]));
        text += &format!(
            "\n{} ({version})\n{}\n\n{}",
            policy.name,
            policy.summary,
            table.text()
        );
        let options: Value = settings.iter().map(|setting| json!({"key": setting.key, "default": setting.value, "help": setting.help})).collect();
        entries.push(json!({"name": policy.name, "version": version, "summary": policy.summary, "options": options}));
    }
    if args.json {
        print_json(&json!({"policies": entries}))
    } else {
        print(&text)
    }
    .map(|()| Answer::Yes)
}
