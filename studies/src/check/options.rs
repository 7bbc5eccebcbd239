//! What to check, as the command's flags say it.

use std::path::PathBuf;

use dryserve_policies::{EngineOptions, PolicySpec, Registry};
use dryserve_settings::any_path;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Audit, Promise, Report, Search};
use crate::Error;
use crate::case::{Case, Replay};

/// A [`Search`], one case, or an [`Audit`].
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Options {
    /// The policy to test. Options that it names, and scheduler flags, are fixed; the rest are
    /// drawn [default: vllm]
    #[schemars(extend("value_name" = "NAME[:KEY=VALUE,...]"))]
    pub policy: Option<PolicySpec>,
    /// How many cases to draw [default: 10000]
    #[schemars(range(min = 1, max = 1u64 << 40), extend("value_name" = "N"))]
    pub cases: Option<u64>,
    /// The seed that they are drawn from [default: 0]
    #[schemars(extend("value_name" = "N"))]
    pub seed: Option<u64>,
    /// Also hold it to never-preempts, first-come-first-served, decodes-never-stall or
    /// bounded-wait=N; may repeat
    #[schemars(extend("value_name" = "PROMISE"))]
    #[schemars(with = "Vec<String>")]
    #[serde(deserialize_with = "dryserve_settings::parse_each")]
    pub promise: Vec<Promise>,
    /// Audit these recorded steps instead: JSON lines as `replay` prints them, or in eSurge's shape
    #[schemars(extend("value_name" = "FILE", "path" = true))]
    #[schemars(with = "Option<PathBuf>")]
    #[serde(with = "any_path")]
    pub steps: Option<PathBuf>,
    /// The case that --steps were recorded from; without --steps, the one case to check
    #[schemars(extend("value_name" = "FILE", "path" = true))]
    #[schemars(with = "Option<PathBuf>")]
    #[serde(with = "any_path")]
    pub case: Option<PathBuf>,
    /// For --steps with no case: each KV group's sliding window, or 0 for full attention
    #[schemars(extend("value_name" = "WINDOWS", "comma_separated" = true))]
    pub kv_groups: Vec<u32>,
    /// The limits that are fixed.
    #[serde(flatten)]
    pub engine: EngineOptions,
}

impl Options {
    /// Runs the check that they ask for.
    pub fn run(&self, registry: &Registry) -> Result<Report, Error> {
        let case = self.case.as_deref().map(Case::read).transpose()?;
        let (flags, promises) = (self.engine.clone(), self.promise.clone());
        if (self.steps.is_some() || case.is_some()) && (self.cases.is_some() || self.seed.is_some())
        {
            return Err(Error::Input(
                "--cases and --seed are for drawn cases; leave them out with --steps or --case"
                    .to_owned(),
            ));
        }
        if !self.kv_groups.is_empty() && (self.steps.is_none() || case.is_some()) {
            return Err(Error::Input(
                "--kv-groups is for --steps with no --case".to_owned(),
            ));
        }
        if let Some(steps) = self.steps.clone() {
            let kv_groups = self
                .kv_groups
                .iter()
                .map(|&window| (window > 0).then_some(window))
                .collect();
            return Audit {
                steps,
                case,
                policy: self.policy.clone(),
                flags,
                kv_groups,
                promises,
            }
            .run(registry);
        }
        let of_case = || {
            case.as_ref()
                .map_or(Ok(PolicySpec::new("vllm")), Replay::policy_of)
        };
        let usual = Search::new(self.policy.clone().map_or_else(of_case, Ok)?);
        let search = Search {
            flags,
            promises,
            cases: self.cases.unwrap_or(usual.cases),
            seed: self.seed.unwrap_or(0),
            ..usual
        };
        case.as_ref().map_or_else(
            || search.run(registry),
            |case| search.try_case(case, registry),
        )
    }
}
