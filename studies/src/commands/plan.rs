//! `plan`.

use dryserve_reports::OutFile;
use schemars::JsonSchema;
use serde::Deserialize;

use super::folder::{ResultFolder, SCENARIO_FILE};
use super::plugins::{self, PolicySource};
use super::report::{Render, Report, Study, pretty_json};
use super::runtime::CommandRuntime;
use crate::Error;
use crate::plan::{self, Candidate, Choices, Plan};

/// Finds the cheapest fleet that meets the targets, or the highest rate that a fleet sustains.
#[derive(Debug, Deserialize, JsonSchema)]
pub struct PlanCommand {
    /// What is asked, and how far the search goes.
    #[serde(flatten)]
    pub options: plan::Options,
    /// The load, the targets, and the choices that are pinned.
    #[serde(flatten)]
    pub choices: Choices,
}

impl Study for PlanCommand {
    const NAME: &'static str = "plan";

    fn import_policies(&mut self, source: &dyn PolicySource) -> Result<(), Error> {
        plugins::import_all(source, &mut self.choices.scenario, &mut self.options.vary)
    }

    fn execute(mut self, runtime: &CommandRuntime<'_>) -> Result<Report, Error> {
        self.import_policies(runtime.policies)?;
        let scenario = self.choices.scenario;
        let mut options = self.options;
        options.gpus = self.choices.gpus;
        let mut inputs = runtime.inputs(scenario.inputs());
        inputs.extend(options.gpus.iter().map(Into::into));
        let folder = ResultFolder::open(runtime, Self::NAME, &inputs, &Plan::file_names())?;

        let registry = runtime.policies.registry();
        let mut plan = plan::plan(&scenario, &options, &registry, &runtime.executor())?;
        if !runtime.policies.plugins().is_empty() {
            name_plugins_in_run_args(&mut plan, runtime.policies)?;
        }
        Report::new(Self::NAME, inputs, plan).saved_in(folder, Vec::new(), runtime)
    }
}

/// Makes the arguments that reproduce each fleet import its policy.
fn name_plugins_in_run_args(plan: &mut Plan, source: &dyn PolicySource) -> Result<(), Error> {
    let mut fleets: Vec<&mut Candidate> = Vec::new();
    fleets.extend(&mut plan.best);
    fleets.extend(&mut plan.bare_minimum);
    fleets.extend(&mut plan.candidates);
    fleets.extend(&mut plan.near_misses);
    if let Some(out_of_reach) = &mut plan.out_of_reach
        && let Some(nearest) = &mut out_of_reach.nearest
    {
        fleets.push(&mut nearest.fleet);
    }
    for fleet in fleets {
        let mut scenario = fleet.scenario.clone();
        plugins::name_by_import_path(source, &mut scenario, &mut [], |plugin| plugin.import_path)?;
        fleet.run_args = scenario.to_args();
    }
    Ok(())
}

impl Render for Plan {
    fn text(&self) -> String {
        Plan::text(self)
    }

    fn json(&self) -> String {
        pretty_json(self)
    }

    fn files(&self, runtime: &CommandRuntime<'_>) -> Result<Vec<OutFile>, Error> {
        let mut files = Plan::files(self);
        if let Some(fleet) = self.subject() {
            let toml = plugins::scenario_toml(runtime.policies, &fleet.scenario)?;
            files.push(OutFile::new(SCENARIO_FILE, toml));
        }
        Ok(files)
    }

    fn passed(&self) -> bool {
        self.best.is_some()
    }
}
