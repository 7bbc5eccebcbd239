//! What was fitted to published serving runs, and how well it predicts runs that it did not see.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use dryserve_sim::Runtime;
use serde::{Deserialize, Serialize};

use crate::precision::Precision;
use crate::tuning::Tuning;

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
    /// The engine that served the runs.
    pub engine: Runtime,
    /// Its release, such as `0.19.0`.
    pub version: String,
    /// The GPU's built-in name.
    pub gpu: String,
    /// Whether the model is a mixture of experts.
    pub experts: bool,
    /// The precisions that its weights were served in.
    pub precisions: Vec<Precision>,
    /// The mean absolute percentage error of mean TPOT.
    pub tpot_pct: f64,
    /// The mean absolute percentage error of mean TTFT.
    pub ttft_pct: f64,
}

impl Tuning {
    /// The values fitted to the published runs of `runtime`.
    pub fn built_in(runtime: Runtime) -> Self {
        let fitted = Fitted::built_in().engines.get(&runtime);
        fitted.copied().unwrap_or_default()
    }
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
}
