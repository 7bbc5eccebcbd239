//! The two ends of running jobs elsewhere. Jobs and outcomes travel as JSON.

use std::path::PathBuf;
use std::sync::Arc;

use dryserve::Error;
use dryserve::jobs::{Executor, Job, Outcome};
use pyo3::prelude::*;
use serde_json::json;

use crate::hosted::Definition;
use crate::session::{Session, exception};

/// Gives each batch of jobs to a Python function if there is one, and otherwise runs it here.
pub struct Anywhere<'a> {
    pub session: &'a Session,
    pub remote: Option<&'a Py<PyAny>>,
}

impl Executor for Anywhere<'_> {
    fn run(
        &self,
        jobs: &[Job],
        done: &(dyn Fn(usize, &Outcome) + Sync),
    ) -> Result<Vec<Outcome>, Error> {
        let Some(remote) = self.remote else {
            return self.session.local.run(jobs, done);
        };
        let mut inputs = Vec::<PathBuf>::new();
        for job in jobs {
            inputs.extend(job.scenario.inputs());
        }
        let jobs: Vec<_> = jobs.iter().map(|job| json!(job).to_string()).collect();
        let replies: Vec<String> = Python::attach(|py| {
            let replies = remote
                .call1(py, (jobs, inputs))
                .and_then(|replies| replies.extract(py));
            replies.map_err(|error| self.session.trouble.keep(py, error))
        })
        .map_err(|_| Error::Cancelled)?;
        let read = |(index, reply): (usize, &String)| {
            serde_json::from_str(reply)
                .inspect(|outcome| done(index, outcome))
                .map_err(garbled)
        };
        replies.iter().enumerate().map(read).collect()
    }
}

/// Runs the jobs of one study, which share their workloads.
#[pyclass(frozen, module = "dryserve._native")]
pub struct Worker(Arc<Session>);

#[pymethods]
impl Worker {
    #[new]
    fn new(definitions: Vec<Definition>) -> PyResult<Self> {
        Session::new(definitions).map(Self)
    }

    fn run(&self, py: Python<'_>, job: &str) -> PyResult<String> {
        let job: Job = serde_json::from_str(job)
            .map_err(garbled)
            .map_err(exception)?;
        let outcome = self
            .0
            .supervise(py, Some(1), move |session| session.local.run_one(&job))?;
        Ok(json!(outcome).to_string())
    }
}

fn garbled(error: serde_json::Error) -> Error {
    Error::Input(format!("a job or its outcome cannot be read ({error})"))
}
