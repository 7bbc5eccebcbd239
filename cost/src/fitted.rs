//! What was fitted to published serving runs, and how well it predicts runs that it did not see.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use dryserve_sim::{EngineFacts, Runtime, Version};
use serde::{Deserialize, Serialize};

use crate::Tuning;

/// The contents of `data/engines.toml`.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Fitted {
    /// Each engine's parameters.
    pub engines: BTreeMap<Runtime, Tuning>,
    /// The groups of runs that they were checked against.
    pub validated: Vec<Validated>,
}

/// The error on one model's runs, when its GPU and model were left out of the fit.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Validated {
    /// The engine.
    pub engine: Runtime,
    /// Its release.
    pub version: String,
    /// The GPU's built-in name.
    pub gpu: String,
    /// Whether the model is a mixture of experts.
    pub experts: bool,
    /// The mean absolute percentage error of mean TPOT.
    pub tpot_pct: f64,
    /// The same for mean TTFT.
    pub ttft_pct: f64,
}

impl Fitted {
    /// The fit that ships.
    pub fn built_in() -> &'static Self {
        static FITTED: LazyLock<Fitted> = LazyLock::new(|| {
            toml::from_str(include_str!("../data/engines.toml")).expect("a test reads this file")
        });
        &FITTED
    }

    /// The text of its file.
    pub fn to_toml(&self) -> String {
        let body = toml::to_string(self).expect("it has only tables, numbers and strings");
        format!(
            "# Written by `dryserve validate --refit`. docs/accuracy.md credits the runs.\n\n{body}"
        )
    }

    /// The measured errors in mean TTFT and in mean TPOT, in percent, for this kind of deployment or
    /// else for its engine.
    pub fn errors_pct(&self, runtime: Runtime, gpu: &str, experts: bool) -> Option<[f64; 2]> {
        let (groups, _) = self.groups(runtime, gpu, experts);
        (!groups.is_empty()).then(|| mean_errors(&groups))
    }

    /// The groups of runs like this deployment and `true`, or else all of its engine's.
    fn groups(&self, runtime: Runtime, gpu: &str, experts: bool) -> (Vec<&Validated>, bool) {
        let on_engine = || self.validated.iter().filter(move |group| group.engine == runtime);
        let alike: Vec<_> =
            on_engine().filter(|group| group.gpu == gpu && group.experts == experts).collect();
        if alike.is_empty() { (on_engine().collect(), false) } else { (alike, true) }
    }

    /// The measured error for this kind of deployment, and what about it was never validated.
    pub(crate) fn accuracy(&self, facts: &EngineFacts, gpu: &str, experts: bool) -> String {
        let engine = match facts.runtime {
            Runtime::Vllm => "vLLM",
            Runtime::TrtLlm => "TensorRT-LLM",
            Runtime::SgLang => "SGLang",
        };
        let kind = if experts { "mixture-of-experts models" } else { "dense models" };
        let (groups, are_alike) = self.groups(facts.runtime, gpu, experts);
        let opening = match are_alike {
            true => format!("The measured error for {engine} with {kind} on {gpu} is"),
            false => format!(
                "{engine} has not been validated with {kind} on {gpu}. Elsewhere its error is"
            ),
        };
        if groups.is_empty() {
            return format!("{engine} has not been validated.");
        }
        let [ttft_pct, tpot_pct] = mean_errors(&groups);
        let mut versions: Vec<Version> =
            groups.iter().filter_map(|group| group.version.parse().ok()).collect();
        versions.sort();
        versions.dedup();
        let checked = versions.iter().map(Version::to_string).collect::<Vec<_>>().join(", ");
        let unchecked = match versions.contains(&facts.version) {
            true => String::new(),
            false => format!("; {} has not been validated", facts.version),
        };
        format!(
            "{opening} {tpot_pct:.0}% in mean TPOT and {ttft_pct:.0}% in mean TTFT (on {checked}{unchecked})."
        )
    }
}

fn mean_errors(groups: &[&Validated]) -> [f64; 2] {
    let mean = |pct: fn(&Validated) -> f64| {
        groups.iter().map(|group| pct(group)).sum::<f64>() / groups.len() as f64
    };
    [mean(|group| group.ttft_pct), mean(|group| group.tpot_pct)]
}
