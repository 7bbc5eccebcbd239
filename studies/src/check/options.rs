//! The settings of `dryserve check`.

use std::path::PathBuf;

use dryserve_policies::{EngineOptions, PolicySpec, Registry};
use dryserve_settings::any_path;
use dryserve_sim::check::Promise;
use schemars::JsonSchema;
use serde::Deserialize;

use super::audit::Audit;
use super::property_test::PropertyTest;
use super::report::CheckReport;
use crate::Error;
use crate::case::{Case, Replay};

/// A [`PropertyTest`], one case, or an [`Audit`].
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct CheckOptions {
    /// The policy to test. Options that it names, and scheduler flags, are fixed; the rest are
    /// random [default: vllm]
    #[schemars(extend("value_name" = "NAME[:KEY=VALUE,...]"))]
    pub policy: Option<PolicySpec>,
    /// How many random cases to try [default: 10000]
    #[schemars(range(min = 1, max = 1u64 << 40), extend("value_name" = "N"))]
    pub cases: Option<u64>,
    /// The seed of the random cases [default: 0]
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
    /// For --steps with no case: each KV cache group's sliding window, or 0 for full attention
    #[schemars(extend("value_name" = "WINDOWS", "comma_separated" = true))]
    pub kv_groups: Vec<u32>,
    /// The limits that are fixed.
    #[serde(flatten)]
    pub engine: EngineOptions,
}

impl CheckOptions {
    /// Runs the check that they ask for.
    pub fn run(&self, registry: &Registry) -> Result<CheckReport, Error> {
        let case = self.case.as_deref().map(Case::read).transpose()?;
        self.refuse_unused_options()?;
        if let Some(steps) = &self.steps {
            let window = |&tokens: &u32| (tokens > 0).then_some(tokens);
            let audit = Audit {
                steps: steps.clone(),
                case,
                policy: self.policy.clone(),
                flags: self.engine.clone(),
                kv_groups: self.kv_groups.iter().map(window).collect(),
                promises: self.promise.clone(),
            };
            return audit.run(registry);
        }
        let policy = match (&self.policy, &case) {
            (Some(policy), _) => policy.clone(),
            (None, Some(case)) => Replay::policy_of(case)?,
            (None, None) => PolicySpec::new("vllm"),
        };
        let mut test = PropertyTest::new(policy);
        test.flags = self.engine.clone();
        test.promises = self.promise.clone();
        test.cases = self.cases.unwrap_or(test.cases);
        test.seed = self.seed.unwrap_or(test.seed);
        match &case {
            Some(case) => test.try_case(case, registry),
            None => test.run(registry),
        }
    }

    fn refuse_unused_options(&self) -> Result<(), Error> {
        let uses_random_cases = self.steps.is_none() && self.case.is_none();
        if !uses_random_cases && (self.cases.is_some() || self.seed.is_some()) {
            let problem =
                "--cases and --seed are for random cases; leave them out with --steps or --case";
            return Err(Error::Input(problem.to_owned()));
        }
        let has_only_steps = self.steps.is_some() && self.case.is_none();
        if !self.kv_groups.is_empty() && !has_only_steps {
            let problem = "--kv-groups is for --steps with no --case";
            return Err(Error::Input(problem.to_owned()));
        }
        Ok(())
    }
}
