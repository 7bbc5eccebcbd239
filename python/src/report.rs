//! The library's report, which `dryserve.Result` wraps.

use std::path::PathBuf;
use std::sync::Arc;

use dryserve::Error;
use dryserve::commands::{CommandRuntime, FinishedRun, Report};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};

use crate::classes::PolicyClasses;
use crate::supervisor::Supervisor;
use crate::tables;

#[pyclass(frozen, name = "Report", module = "dryserve._native")]
pub struct NativeReport {
    report: Arc<Report>,
    /// A saved scenario names them by their import paths.
    classes: Arc<PolicyClasses>,
    #[pyo3(get)]
    messages: Vec<String>,
}

impl NativeReport {
    pub fn new(report: Report, classes: Arc<PolicyClasses>, messages: Vec<String>) -> Self {
        Self {
            report: Arc::new(report),
            classes,
            messages,
        }
    }

    /// Does `work` so that Ctrl-C can stop it, since it may simulate a run again.
    fn supervised<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Report, &CommandRuntime<'_>) -> Result<T, Error> + Send + 'static,
    ) -> PyResult<T> {
        let report = self.report.clone();
        Supervisor::new(&self.classes).supervise(py, Some(1), move |supervisor| {
            work(&report, &supervisor.runtime())
        })
    }

    fn only_run(&self) -> PyResult<&FinishedRun> {
        match self.report.runs() {
            [run] => Ok(run),
            _ => Err(PyTypeError::new_err("this is not the report of one run")),
        }
    }
}

#[pymethods]
impl NativeReport {
    fn json(&self, py: Python<'_>) -> String {
        py.detach(|| self.report.json())
    }

    fn text(&self, py: Python<'_>) -> String {
        py.detach(|| self.report.text())
    }

    fn passed(&self) -> bool {
        self.report.passed()
    }

    fn runs(&self) -> Vec<Self> {
        let of_run = |run: &FinishedRun| Self::new(run.report(), self.classes.clone(), Vec::new());
        self.report.runs().iter().map(of_run).collect()
    }

    fn files<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let files = PyDict::new(py);
        for file in self.supervised(py, |report, runtime| report.files(runtime))? {
            files.set_item(file.name, PyBytes::new(py, &file.contents))?;
        }
        Ok(files)
    }

    fn save(&self, py: Python<'_>, folder: PathBuf) -> PyResult<()> {
        self.supervised(py, move |report, runtime| report.save(&folder, runtime))
    }

    fn requests<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        tables::requests(py, self.only_run()?)
    }

    fn steps<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let run = self.only_run()?.clone();
        let rows = self.supervised(py, move |_, runtime| Ok(run.steps(runtime)?.to_vec()))?;
        tables::steps(py, &rows)
    }
}
