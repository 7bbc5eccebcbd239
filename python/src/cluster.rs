//! The two ends of running jobs on a cluster. Jobs and outcomes travel as JSON.

use std::sync::Arc;

use dryserve::Error;
use dryserve::commands::PolicySource;
use dryserve::jobs::{Executor, Job, Local, Outcome};
use pyo3::prelude::*;
use serde_json::json;

use crate::classes::PolicyClasses;
use crate::exceptions::{PendingException, to_exception};
use crate::hosted::ClassDefinition;
use crate::supervisor::Supervisor;

/// Gives each batch of jobs to a `dryserve._ray.Cluster`.
pub struct ClusterExecutor {
    pub cluster: Py<PyAny>,
    pub pending: Arc<PendingException>,
}

impl Executor for ClusterExecutor {
    fn run(
        &self,
        jobs: &[Job],
        done: &(dyn Fn(usize, &Outcome) + Sync),
    ) -> Result<Vec<Outcome>, Error> {
        let mut texts = Vec::new();
        let mut inputs = Vec::new();
        for job in jobs {
            texts.push(json!(job).to_string());
            inputs.extend(job.scenario.inputs());
        }
        Python::attach(|py| {
            // The caller gets the exception itself.
            let raised = |error| {
                self.pending.keep(py, error);
                Error::Cancelled
            };
            let replies = self.cluster.bind(py).call1((texts, inputs));
            let mut outcomes = Vec::new();
            for reply in replies.and_then(|all| all.try_iter()).map_err(raised)? {
                let reply: String = reply.and_then(|one| one.extract()).map_err(raised)?;
                let outcome = serde_json::from_str(&reply).map_err(unreadable)?;
                done(outcomes.len(), &outcome);
                outcomes.push(outcome);
            }
            Ok(outcomes)
        })
    }
}

/// Runs the jobs of one study, which share their workloads.
#[pyclass(frozen, module = "dryserve._native")]
pub struct Worker {
    supervisor: Arc<Supervisor>,
    local: Arc<Local>,
}

#[pymethods]
impl Worker {
    #[new]
    fn new(definitions: Vec<ClassDefinition>) -> Self {
        let classes = PolicyClasses::new(definitions, None);
        let supervisor = Supervisor::new(&classes);
        let local = Local::new(&classes.registry()).cancelled_by(&supervisor.cancel);
        Self {
            supervisor,
            local: Arc::new(local),
        }
    }

    fn run(&self, py: Python<'_>, job: &str) -> PyResult<String> {
        let job: Job =
            serde_json::from_str(job).map_err(|error| to_exception(unreadable(error)))?;
        let local = self.local.clone();
        let run_job = move |_: &Supervisor| local.run_one(&job);
        let outcome = self.supervisor.supervise(py, Some(1), run_job)?;
        Ok(json!(outcome).to_string())
    }
}

fn unreadable(error: serde_json::Error) -> Error {
    Error::Input(format!("a job or its outcome cannot be read ({error})"))
}
