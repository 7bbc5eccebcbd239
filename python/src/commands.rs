//! The commands, with keyword arguments for flags. Their work is in the library.

use std::ffi::OsString;
use std::path::PathBuf;

use dryserve::commands::{
    CalibrateCommand, CheckCommand, CommandRuntime, CompareCommand, Destination, InspectCommand,
    OutputOptions, PlanCommand, PoliciesCommand, ReplayCommand, Report, RunCommand, Study,
    SweepCommand, ValidateCommand,
};
use dryserve::jobs::Executor;
use dryserve::settings::{SettingSpec, Settings, key_for, settings_of};
use dryserve::sim::UnknownName;
use dryserve::{Error, Registry};
use pyo3::prelude::*;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::classes::PolicyClasses;
use crate::cluster::ClusterExecutor;
use crate::exceptions::{InputError, PendingException, to_exception};
use crate::hosted::ClassDefinition;
use crate::report::NativeReport;
use crate::signatures;
use crate::supervisor::Supervisor;

/// A command's keywords: its own options, and those that all have.
#[derive(Deserialize, JsonSchema)]
struct Keywords<S> {
    #[serde(flatten)]
    study: S,
    #[serde(flatten)]
    output: OutputOptions,
}

/// One call, as `dryserve._call.Call` describes it.
#[derive(FromPyObject)]
pub struct PythonCall {
    command: String,
    scenario_file: Option<PathBuf>,
    /// The other positional arguments: files, or for `policies` their names.
    arguments: Vec<OsString>,
    /// The keyword arguments, as JSON.
    keywords: String,
    definitions: Vec<ClassDefinition>,
    loader: Py<PyAny>,
    cluster: Option<Py<PyAny>>,
}

/// What differs between commands in Python.
trait PythonCommand: Study + Settings + Send {
    /// Takes the positional arguments that are no scenario file.
    fn set_arguments(&mut self, _arguments: Vec<OsString>) -> Result<(), Error> {
        Ok(())
    }

    /// Fails if an exception in a policy is what the report is about.
    fn review(_report: &Report, _pending: &PendingException) -> Result<(), Error> {
        Ok(())
    }
}

impl PythonCommand for RunCommand {}
impl PythonCommand for CompareCommand {}
impl PythonCommand for SweepCommand {}
impl PythonCommand for PlanCommand {}
impl PythonCommand for CalibrateCommand {}

impl PythonCommand for CheckCommand {
    fn review(report: &Report, pending: &PendingException) -> Result<(), Error> {
        let document: Value = serde_json::from_str(&report.json()).unwrap_or_default();
        match document["violation"]["explanation"].as_str() {
            // This becomes a note on the exception.
            Some(explanation) if pending.explains(explanation) => Err(Error::Input(report.text())),
            _ => Ok(()),
        }
    }
}

impl PythonCommand for InspectCommand {
    fn set_arguments(&mut self, arguments: Vec<OsString>) -> Result<(), Error> {
        self.sources = arguments.into_iter().map(PathBuf::from).collect();
        Ok(())
    }
}

impl PythonCommand for ReplayCommand {
    fn set_arguments(&mut self, mut arguments: Vec<OsString>) -> Result<(), Error> {
        self.case = arguments.pop().unwrap_or_default().into();
        Ok(())
    }
}

impl PythonCommand for ValidateCommand {
    fn set_arguments(&mut self, mut arguments: Vec<OsString>) -> Result<(), Error> {
        self.points = arguments.pop().unwrap_or_default().into();
        Ok(())
    }
}

impl PythonCommand for PoliciesCommand {
    fn set_arguments(&mut self, arguments: Vec<OsString>) -> Result<(), Error> {
        for name in arguments {
            let policy = name.to_string_lossy().parse().map_err(Error::Input)?;
            self.policies.push(policy);
        }
        Ok(())
    }
}

/// A command, without its type.
struct CommandEntry {
    name: &'static str,
    settings: fn() -> &'static [SettingSpec],
    execute: fn(Python<'_>, PythonCall) -> PyResult<NativeReport>,
}

const COMMANDS: [CommandEntry; 10] = [
    CommandEntry::of::<RunCommand>(),
    CommandEntry::of::<CompareCommand>(),
    CommandEntry::of::<SweepCommand>(),
    CommandEntry::of::<PlanCommand>(),
    CommandEntry::of::<CheckCommand>(),
    CommandEntry::of::<ReplayCommand>(),
    CommandEntry::of::<InspectCommand>(),
    CommandEntry::of::<ValidateCommand>(),
    CommandEntry::of::<CalibrateCommand>(),
    CommandEntry::of::<PoliciesCommand>(),
];

impl CommandEntry {
    const fn of<S: PythonCommand>() -> Self {
        Self {
            name: S::NAME,
            settings: settings_of::<Keywords<S>>,
            execute: execute::<S>,
        }
    }

    fn named(name: &str) -> PyResult<&'static Self> {
        let found = COMMANDS.iter().find(|command| command.name == name);
        found.ok_or_else(|| InputError::new_err(format!("there is no command `{name}`")))
    }
}

fn execute<S: PythonCommand>(py: Python<'_>, call: PythonCall) -> PyResult<NativeReport> {
    let keywords: Map<String, Value> = serde_json::from_str(&call.keywords)
        .map_err(|error| InputError::new_err(format!("a value is not Unicode text: {error}")))?;
    let Keywords::<S> { mut study, output } =
        dryserve::from_keys(call.scenario_file.as_deref(), &keywords).map_err(to_exception)?;
    study.set_arguments(call.arguments).map_err(to_exception)?;
    let classes = PolicyClasses::new(call.definitions, Some(call.loader));
    let imported = study.import_policies(&*classes);
    classes.pending.conclude(py, imported)?;

    let cluster = call.cluster.map(|cluster| ClusterExecutor {
        cluster,
        pending: classes.pending.clone(),
    });
    let destination = output.out.map_or(Destination::Nowhere, Destination::Folder);
    let scenario_file = call.scenario_file;
    let threads = match output.jobs {
        None if S::NAME == RunCommand::NAME => Some(1),
        jobs => jobs,
    };
    let supervisor = Supervisor::new(&classes);
    let report = supervisor.supervise(py, threads, move |supervisor| {
        let runtime = CommandRuntime {
            cluster: cluster.as_ref().map(|cluster| cluster as &dyn Executor),
            destination,
            scenario_file,
            ..supervisor.runtime()
        };
        let report = study.execute(&runtime)?;
        S::review(&report, &supervisor.classes.pending)?;
        Ok(report)
    })?;
    Ok(NativeReport::new(report, classes, supervisor.messages()))
}

/// Runs one command.
#[pyfunction]
pub fn call(py: Python<'_>, call: PythonCall) -> PyResult<NativeReport> {
    (CommandEntry::named(&call.command)?.execute)(py, call)
}

/// The key of `command` that `keyword` is a spelling of.
#[pyfunction]
pub fn canonical_key(command: &str, keyword: &str) -> PyResult<&'static str> {
    let settings = (CommandEntry::named(command)?.settings)();
    let wanted = key_for(keyword);
    for setting in settings {
        if setting.key == wanted || setting.aliases.contains(&wanted) {
            return Ok(&setting.key);
        }
    }
    let known = settings.iter().map(|setting| &setting.key);
    Err(to_exception(UnknownName::new("key", keyword, known).into()))
}

/// The keywords of `command`, as JSON.
#[pyfunction]
pub fn settings_json(command: &str) -> PyResult<String> {
    let settings = (CommandEntry::named(command)?.settings)();
    let described: Value = settings.iter().map(signatures::describe).collect();
    Ok(described.to_string())
}

/// Runs the command line, and returns its exit status.
#[pyfunction]
pub fn main(py: Python<'_>, args: Vec<OsString>, loader: Py<PyAny>) -> PyResult<u8> {
    let classes = PolicyClasses::new(Vec::new(), Some(loader));
    let status = py.detach(|| dryserve::cli::run(args, &*classes));
    classes.pending.conclude(py, Ok(status))
}

/// The names of the built-in policies.
#[pyfunction]
pub fn built_in() -> Vec<&'static str> {
    let registry = Registry::default();
    let policies = registry.policies().iter();
    policies.map(|policy| policy.name).collect()
}
