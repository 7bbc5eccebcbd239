//! The commands, with keyword arguments for flags.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use dryserve::reports::{OutDir, OutFile, PAGE_FILE};
use dryserve::settings::Settings;
use dryserve::sweep::Noise;
use dryserve::{Comparison, Error, Scenario, check, inspect, plan, sweep};
use pyo3::prelude::*;
use rayon::prelude::*;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::answer::{Answer, JSON_FILE};
use crate::cluster::Anywhere;
use crate::hosted::Definition;
use crate::served::{Served, first_run};
use crate::session::{InputError, Session, exception};

/// A command's own options, and those that all have.
#[derive(Deserialize, JsonSchema)]
struct Keys<A> {
    #[serde(flatten)]
    own: A,
    out: Option<PathBuf>,
    #[schemars(range(min = 1, max = 1024))]
    jobs: Option<u16>,
}

#[derive(Deserialize, JsonSchema)]
struct Both<A, B> {
    #[serde(flatten)]
    scenario: A,
    #[serde(flatten)]
    options: B,
}

#[derive(Deserialize, JsonSchema)]
struct CompareOptions {
    check: Option<bool>,
    #[schemars(range(min = 1, max = 1000))]
    repeats: Option<u32>,
}

/// One call, as `dryserve._commands` makes it.
#[derive(FromPyObject)]
pub struct Call {
    command: String,
    /// The scenario file, or for `inspect` what to read.
    files: Vec<PathBuf>,
    /// The keyword arguments, as JSON.
    keys: String,
    definitions: Vec<Definition>,
    remote: Option<Py<PyAny>>,
}

#[pyfunction]
pub fn call(py: Python<'_>, mut call: Call) -> PyResult<Answer> {
    let remote = call.remote.take();
    match &*call.command {
        "run" => call.answer(py, |session, keys| serve(session, keys, true)),
        "compare" => call.answer(py, |session, keys| serve(session, keys, false)),
        "check" => call.answer(py, find_violation),
        "sweep" => call.answer(py, move |session, keys| {
            run_sweep(
                keys,
                &Anywhere {
                    session,
                    remote: remote.as_ref(),
                },
            )
        }),
        "plan" => call.answer(py, move |session, keys| {
            make_plan(
                keys,
                &Anywhere {
                    session,
                    remote: remote.as_ref(),
                },
            )
        }),
        _ => {
            let sources = std::mem::take(&mut call.files);
            call.answer(py, move |_, options| describe(&sources, &options))
        }
    }
}

/// Runs the command line, and returns its exit status.
#[pyfunction]
pub fn main(py: Python<'_>, args: Vec<OsString>, definitions: Vec<Definition>) -> PyResult<u8> {
    let command = move |session: &Session| Ok(dryserve::cli::run(args, &session.registry));
    Session::new(definitions)?.supervise(py, None, command)
}

/// The names of the built-in policies.
#[pyfunction]
pub fn built_in() -> Vec<&'static str> {
    dryserve::Registry::default()
        .policies()
        .iter()
        .map(|policy| policy.name)
        .collect()
}

impl Call {
    fn answer<A: Settings + Send>(
        self,
        py: Python<'_>,
        command: impl FnOnce(&Session, A) -> Result<Answer, Error> + Send + 'static,
    ) -> PyResult<Answer> {
        let keys: Map<String, Value> = serde_json::from_str(&self.keys)
            .map_err(|error| InputError::new_err(format!("a value is no text: {error}")))?;
        let file = self.files.first().map(PathBuf::as_path);
        let Keys { own, out, jobs } = dryserve::from_keys(file, &keys).map_err(exception)?;
        if let Some(folder) = &out {
            // A folder that cannot be used should not cost a long run.
            let usable = OutDir::new(folder, &self.files).check([PAGE_FILE, JSON_FILE]);
            usable.map_err(|error| exception(error.into()))?;
        }
        let threads = jobs.or((self.command == "run").then_some(1));
        let session = Session::new(self.definitions)?;
        let mut answer = session.supervise(py, threads, |session| command(session, own))?;
        answer.inputs.extend(self.files);
        out.map_or(Ok(()), |folder| answer.save(py, folder))?;
        Ok(answer)
    }
}

fn serve(
    session: &Session,
    Both { scenario, options }: Both<Scenario, CompareOptions>,
    single: bool,
) -> Result<Answer, Error> {
    let prepare = if single {
        Comparison::single
    } else {
        Comparison::new
    };
    let comparison = Arc::new(prepare(&scenario, &session.registry)?);
    let one = |index| first_run(session, &comparison, index, options.check);
    let indices = 0..comparison.fleets.len();
    // The first error is in the policies' order, and no class runs once another has raised.
    let served: Vec<_> = match session.definitions.is_empty() {
        true => indices
            .into_par_iter()
            .map(one)
            .collect::<Vec<_>>()
            .into_iter()
            .collect(),
        false => indices.map(one).collect::<Result<_, _>>(),
    }?;
    let (runs, watched): (Vec<_>, Vec<_>) = served.into_iter().unzip();
    let is_slow = session.definitions.iter().any(|class| class.is_vllm);
    let noise = match options.repeats {
        None if is_slow => None,
        repeats => Noise::measure(&comparison, &runs, repeats, &session.local)?,
    };
    Ok(Served::report(
        Served::all(&comparison, &Arc::new(runs), watched),
        single,
        noise,
    ))
}

fn find_violation(session: &Session, options: check::CheckOptions) -> Result<Answer, Error> {
    let report = options.run(&session.registry)?;
    if report
        .violation
        .as_ref()
        .is_some_and(|found| session.trouble.settle(&found.explanation))
    {
        // This becomes a note on the exception.
        return Err(Error::Input(report.to_string()));
    }
    let case = report.violation.as_ref().and_then(|violation| {
        let contents = format!("{}\n", json!(violation.case.as_ref()?));
        Some(OutFile::new(
            format!("{}.case.json", violation.invariant),
            contents,
        ))
    });
    let files = move |_: Python<'_>| Ok(case.iter().cloned().collect());
    let mut answer = Answer::new(&report.to_json(), report.to_string(), files);
    answer.ok = report.violation.is_none();
    answer
        .inputs
        .extend(options.case.into_iter().chain(options.steps));
    Ok(answer)
}

fn run_sweep(
    Both { scenario, options }: Both<Scenario, sweep::Options>,
    executor: &Anywhere<'_>,
) -> Result<Answer, Error> {
    let sweep = sweep::sweep(&scenario, &options, executor)?;
    let ok = sweep.points.iter().any(sweep::Point::meets_targets);
    let mut answer = Answer::new(&sweep.to_json(), sweep.text(), move |_| Ok(sweep.files()));
    (answer.ok, answer.inputs) = (ok, scenario.inputs());
    Ok(answer)
}

fn make_plan(
    Both {
        scenario: choices,
        options,
    }: Both<plan::Choices, plan::Options>,
    executor: &Anywhere<'_>,
) -> Result<Answer, Error> {
    let (scenario, options) = (
        choices.scenario,
        plan::Options {
            gpus: choices.gpus,
            ..options
        },
    );
    let plan = plan::plan(&scenario, &options, &executor.session.registry, executor)?;
    let ok = plan.best.is_some();
    let mut answer = Answer::new(&json!(plan), plan.text(), move |_| Ok(plan.files()));
    (answer.ok, answer.inputs) = (ok, scenario.inputs());
    Ok(answer)
}

fn describe(sources: &[PathBuf], options: &inspect::InspectOptions) -> Result<Answer, Error> {
    let (found, inputs) = inspect::inspect_any(sources, options)?;
    let title = inspect::title(&inputs);
    let (document, text) = (json!(found), format!("{title}\n\n{}", found.text()));
    let mut answer = Answer::new(&document, text, move |_| Ok(found.page(&title).files()));
    answer.inputs = inputs;
    Ok(answer)
}
