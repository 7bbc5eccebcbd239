//! One finished run, and its tables.

use std::sync::{Arc, OnceLock};

use dryserve::reports::{Gauges, RunView, Timeline, report_files, request_rows, text_table};
use dryserve::sim::{BatchShape, Detail, Launch, Observer, SchedulerOutput};
use dryserve::sweep::Noise;
use dryserve::{Comparison, Error, Run};
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use serde_json::{Value, json};

use crate::answer::Answer;
use crate::session::Session;

/// What only watching every step can tell.
#[derive(Default)]
pub struct Watched {
    timeline: Timeline,
    steps: Steps,
}

/// Declares the table of steps: each column's name, type and value.
macro_rules! steps {
    (|$launch:ident, $gauges:ident| $($name:ident: $kind:ty = $value:expr,)*) => {
        #[derive(Default, IntoPyObjectRef)]
        struct Steps {
            $($name: Vec<$kind>,)*
        }

        impl Observer for Steps {
            fn detail(&self) -> Detail {
                Detail::Loads
            }

            fn on_schedule(&mut self, $launch: &Launch<'_>) {
                if !$launch.is_empty() {
                    let $gauges = Gauges::of($launch);
                    $(self.$name.push($value);)*
                }
            }
        }
    };
}

steps! {
    |launch, gauges|
    replica: u32 = launch.replica,
    start_s: f64 = (launch.end - launch.duration).as_secs(),
    duration_ms: f64 = launch.duration.as_millis(),
    host_ms: f64 = launch.time.host.as_millis(),
    device_ms: f64 = launch.time.device.as_millis(),
    requests: u32 = count(launch, |output| output.requests() as u32),
    tokens: u32 = count(launch, |output| output.total_num_scheduled_tokens),
    context_tokens: u32 = launch.shapes.iter().map(BatchShape::context_tokens).sum(),
    preempted: u32 = count(launch, |output| output.preempted_req_ids.len() as u32),
    running: u32 = gauges.running,
    waiting: u32 = gauges.waiting,
    kv_use: f64 = gauges.kv_use,
}

fn count(launch: &Launch<'_>, of: impl Fn(&SchedulerOutput) -> u32) -> u32 {
    launch.outputs.iter().map(of).sum()
}

#[pyclass(frozen, module = "dryserve._native")]
#[derive(Clone)]
pub struct Served {
    comparison: Arc<Comparison>,
    runs: Arc<Vec<Run>>,
    index: usize,
    watched: Arc<OnceLock<Watched>>,
}

/// Runs one of a comparison's fleets.
///
/// Watching slows a built-in policy, so that is left to a second run, should anyone ask. A Python
/// policy may not do the same twice, and is watched now.
pub fn first_run(
    session: &Session,
    comparison: &Comparison,
    index: usize,
    check: Option<bool>,
) -> Result<(Run, Option<Watched>), Error> {
    let name = &comparison.fleets[index].policy.name;
    let class = session
        .definitions
        .iter()
        .find(|own| own.name.eq_ignore_ascii_case(name));
    let check = check.unwrap_or(class.is_some_and(|class| class.is_vllm));
    let mut watched = class.map(|_| Watched::default());
    Ok((
        serve(session, comparison, index, check, watched.as_mut())?,
        watched,
    ))
}

impl Served {
    /// Each of a comparison's runs, with what was watched of it.
    pub fn all(
        comparison: &Arc<Comparison>,
        runs: &Arc<Vec<Run>>,
        watched: Vec<Option<Watched>>,
    ) -> Vec<Self> {
        let served = |(index, watched): (usize, Option<Watched>)| {
            let watched = Arc::new(watched.map_or_else(OnceLock::new, OnceLock::from));
            Self {
                comparison: comparison.clone(),
                runs: runs.clone(),
                index,
                watched,
            }
        };
        watched.into_iter().enumerate().map(served).collect()
    }

    /// The answer of `run` for a `single` run, or else that of `compare`.
    pub fn report(served: Vec<Self>, single: bool, noise: Option<Noise>) -> Answer {
        let (comparison, runs) = (served[0].comparison.clone(), served.iter().map(Self::run));
        let documents: Vec<_> = runs.clone().map(Run::to_json).collect();
        let mut document = if single {
            json!(documents[0])
        } else {
            json!({"runs": documents})
        };
        let table = text_table(&runs.clone().map(Run::view).collect::<Vec<_>>());
        let mut text = format!("{}\n\n{table}", comparison.title());
        if let Some(noise) = &noise {
            document["noise"] = json!(noise);
            text += &noise.text();
        }
        let (drawn, inputs) = (served.clone(), comparison.scenario.inputs());
        let mut answer = Answer::new(&document, text, move |py| {
            let mut views = Vec::new();
            for one in &drawn {
                views.push(RunView {
                    timeline: &one.watched(py)?.timeline,
                    ..one.run().view()
                });
            }
            let mut page = comparison.page(&views);
            noise.iter().for_each(|noise| noise.add_to(&mut page));
            Ok(report_files(&page, &views))
        });
        answer.ok = runs.clone().any(Run::meets_targets);
        (answer.runs, answer.inputs) = (served, inputs);
        answer
    }

    fn run(&self) -> &Run {
        &self.runs[self.index]
    }

    fn watched(&self, py: Python<'_>) -> PyResult<&Watched> {
        if let Some(watched) = self.watched.get() {
            return Ok(watched);
        }
        let (comparison, index) = (self.comparison.clone(), self.index);
        let watched = Session::new(Vec::new())?.supervise(py, Some(1), move |session| {
            let mut watched = Watched::default();
            serve(session, &comparison, index, false, Some(&mut watched)).map(|_| watched)
        })?;
        Ok(self.watched.get_or_init(|| watched))
    }
}

fn serve(
    session: &Session,
    comparison: &Comparison,
    index: usize,
    check: bool,
    watched: Option<&mut Watched>,
) -> Result<Run, Error> {
    let mut cancel = session.local.canceller();
    let mut observers: Vec<&mut dyn Observer> = vec![&mut cancel];
    if let Some(Watched { timeline, steps }) = watched {
        observers.extend([timeline as &mut dyn Observer, steps]);
    }
    let serve = if check { Run::checked } else { Run::new };
    let run = serve(&comparison.fleets[index], &comparison.load, &mut observers)?;
    if run.result.stopped_early {
        Err(Error::Cancelled)
    } else {
        Ok(run)
    }
}

#[pymethods]
impl Served {
    fn answer(&self) -> Answer {
        Self::report(vec![self.clone()], true, None)
    }

    fn requests<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (table, mut columns) = (PyDict::new(py), Vec::new());
        for row in request_rows(&self.comparison.load.workload, &self.run().result) {
            let Value::Object(row) = json!(row) else {
                continue;
            };
            for (index, (name, value)) in row.into_iter().enumerate() {
                if index == columns.len() {
                    columns.push(PyList::empty(py));
                    table.set_item(name, &columns[index])?;
                }
                columns[index].append(cell(py, value)?)?;
            }
            py.check_signals()?;
        }
        Ok(table)
    }

    fn steps<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        (&self.watched(py)?.steps).into_pyobject(py)
    }
}

fn cell(py: Python<'_>, value: Value) -> PyResult<Py<PyAny>> {
    match value {
        Value::String(text) => text.into_py_any(py),
        number if number.is_u64() => number.as_u64().into_py_any(py),
        other => other.as_f64().into_py_any(py),
    }
}
