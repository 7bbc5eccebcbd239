//! `replay`.

use std::path::PathBuf;

use dryserve_policies::{EngineOptions, PolicySpec};
use dryserve_sim::Observer;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::folder::ResultFolder;
use super::plugins::import_policy;
use super::report::{Render, Report, Study, pretty_json};
use super::runtime::CommandRuntime;
use crate::Error;
use crate::case::{Case, RecordedStep, Replay, StepRecorder};

/// Runs a recorded case, and gives each of its steps.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ReplayCommand {
    /// A case file, plain or gzipped, such as one that `check` saved.
    #[serde(skip)]
    pub case: PathBuf,
    /// The policy, whose options override the case's [default: the case's own]
    #[schemars(extend("value_name" = "NAME[:KEY=VALUE,...]"))]
    pub policy: Option<PolicySpec>,
    /// Limits that override the case's.
    #[serde(flatten)]
    pub engine: EngineOptions,
}

impl ReplayCommand {
    /// Gives each step to `sink` as it is made, and fails with any violation that ends the case.
    pub fn record(
        &self,
        runtime: &CommandRuntime<'_>,
        sink: impl FnMut(RecordedStep),
    ) -> Result<(), Error> {
        let case = Case::read(&self.case)?;
        let mut policy = match &self.policy {
            Some(policy) => policy.clone(),
            None => Replay::policy_of(&case)?,
        };
        import_policy(runtime.policies, &mut policy)?;
        let replay = match Replay::new(&case, &policy, &self.engine, &runtime.policies.registry()) {
            Ok(replay) => replay,
            Err(error) if error.unknown_name().is_some() => return Err(error),
            Err(error) => return Err(Error::file(&self.case, error)),
        };
        if !replay.unused_keys.is_empty() {
            runtime.frontend.say(&format!(
                "note: `{}` has no use for the case's {:?}",
                policy.name, replay.unused_keys
            ));
        }

        let mut recorder = StepRecorder::new(&replay.configured.blueprint.facts, sink);
        let mut cancel = runtime.cancel.clone();
        match replay.run(&mut [&mut recorder, &mut cancel]) {
            Ok(_) if cancel.wants_to_stop() => Err(Error::Cancelled),
            Ok(_) => Ok(()),
            Err(violation) => Err(Error::Violation {
                policy: policy.to_string(),
                violation,
            }),
        }
    }
}

impl Study for ReplayCommand {
    const NAME: &'static str = "replay";

    fn execute(self, runtime: &CommandRuntime<'_>) -> Result<Report, Error> {
        let inputs = runtime.inputs([self.case.clone()]);
        let folder = ResultFolder::open(runtime, Self::NAME, &inputs, &[])?;
        let mut steps = Vec::new();
        let violation = match self.record(runtime, |line| steps.push(line)) {
            Ok(()) => None,
            Err(error @ Error::Violation { .. }) => Some(error.to_string()),
            Err(error) => return Err(error),
        };
        let findings = ReplayFindings { steps, violation };
        Report::new(Self::NAME, inputs, findings).saved_in(folder, Vec::new(), runtime)
    }
}

#[derive(Serialize)]
struct ReplayFindings {
    steps: Vec<RecordedStep>,
    /// What ended the case early.
    violation: Option<String>,
}

impl Render for ReplayFindings {
    fn text(&self) -> String {
        let mut text = String::new();
        for step in &self.steps {
            text += &format!("{}\n", serde_json::json!(step));
        }
        text + self.violation.as_deref().unwrap_or_default()
    }

    fn json(&self) -> String {
        pretty_json(self)
    }

    fn passed(&self) -> bool {
        self.violation.is_none()
    }
}
