//! `check`.

use std::path::{Path, PathBuf};

use dryserve_policies::PolicySpec;
use dryserve_reports::{OutDir, OutFile};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::folder::{ResultFolder, commit_loose_files, default_folder};
use super::plugins::{PolicySource, import_policy};
use super::report::{Render, Report, Study, pretty_json};
use super::runtime::{CommandRuntime, Destination};
use crate::case::{Case, Replay};
use crate::{Error, check};

/// Property-tests a policy's batches, or audits a real engine's recorded steps.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct CheckCommand(pub check::CheckOptions);

impl Study for CheckCommand {
    const NAME: &'static str = "check";

    fn import_policies(&mut self, source: &dyn PolicySource) -> Result<(), Error> {
        let options = &mut self.0;
        if options.policy.is_none() && options.steps.is_none() {
            options.policy = policy_of_case(options.case.as_deref())?;
        }
        match &mut options.policy {
            Some(policy) => import_policy(source, policy),
            None => Ok(()),
        }
    }

    fn execute(mut self, runtime: &CommandRuntime<'_>) -> Result<Report, Error> {
        self.import_policies(runtime.policies)?;
        let options = self.0;
        let inputs = runtime.inputs(options.case.iter().chain(&options.steps).cloned());
        // A check is no reason to replace the report in the default folder.
        let uses_default_folder = runtime.destination == Destination::DefaultFolder;
        let folder = if uses_default_folder {
            None
        } else {
            ResultFolder::open(runtime, Self::NAME, &inputs, &[])?
        };

        let mut findings = CheckFindings {
            outcome: options.run(&runtime.policies.registry())?,
            is_case_given: options.case.is_some(),
            case_path: None,
        };
        findings.name_plugin_in_cases(runtime.policies);
        if let Some(file) = findings.case_file() {
            if uses_default_folder {
                let out = OutDir::new(default_folder(Self::NAME), &inputs);
                findings.case_path = Some(out.path(&file.name));
                commit_loose_files(&out, &[file], Vec::new(), runtime)?;
            } else if let Some(folder) = &folder {
                findings.case_path = Some(folder.path(&file.name));
            }
        }
        Report::new(Self::NAME, inputs, findings).saved_in(folder, Vec::new(), runtime)
    }
}

fn policy_of_case(path: Option<&Path>) -> Result<Option<PolicySpec>, Error> {
    // A pipe can be read only once, and the check itself must do that.
    match path.filter(|path| path.is_file()) {
        Some(path) => Replay::policy_of(&Case::read(path)?).map(Some),
        None => Ok(None),
    }
}

struct CheckFindings {
    outcome: check::CheckReport,
    /// Whether the one case came from a file, and so needs no saving.
    is_case_given: bool,
    /// Where the failing case is saved.
    case_path: Option<PathBuf>,
}

impl CheckFindings {
    /// Makes the cases that were found import their policy when they are replayed.
    fn name_plugin_in_cases(&mut self, source: &dyn PolicySource) {
        let mut cases: Vec<&mut Case> = Vec::new();
        if let Some(violation) = &mut self.outcome.violation {
            cases.extend(&mut violation.case);
        }
        if let Some(starvation) = &mut self.outcome.starvation {
            cases.push(&mut starvation.case);
        }
        for case in cases {
            if let Ok(mut policy) = Replay::policy_of(case)
                && let Some(plugin) = source.plugin(&policy.name)
            {
                policy.name = plugin.import_path;
                case.policy = Some(policy.to_string());
            }
        }
    }

    /// The smallest failing case that was found.
    fn case_file(&self) -> Option<OutFile> {
        if self.is_case_given {
            return None;
        }
        let violation = self.outcome.violation.as_ref()?;
        let name = format!("{}.case.json", violation.invariant);
        let case = json!(violation.case.as_ref()?);
        Some(OutFile::new(name, format!("{case}\n")))
    }
}

impl Render for CheckFindings {
    fn text(&self) -> String {
        let mut text = self.outcome.to_string();
        if let Some(path) = &self.case_path {
            text += &format!(
                "\nThe case is saved. To see all its steps: dryserve replay {}",
                path.display()
            );
        }
        text
    }

    fn json(&self) -> String {
        let mut document = self.outcome.to_json();
        if let Some(path) = &self.case_path {
            document["violation"]["file"] = json!(path.to_string_lossy());
        }
        pretty_json(&document)
    }

    fn files(&self, _: &CommandRuntime<'_>) -> Result<Vec<OutFile>, Error> {
        Ok(self.case_file().into_iter().collect())
    }

    fn passed(&self) -> bool {
        self.outcome.violation.is_none()
    }
}
