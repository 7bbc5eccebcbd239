//! What a command gives back.

use std::path::PathBuf;

use dryserve::reports::{OutDir, OutFile};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use serde_json::Value;

use crate::served::Served;
use crate::session::exception;

pub const JSON_FILE: &str = "results.json";

type Files = dyn Fn(Python<'_>) -> PyResult<Vec<OutFile>> + Send + Sync;

#[pyclass(frozen, module = "dryserve._native")]
pub struct Answer {
    /// What `--json` prints.
    #[pyo3(get)]
    pub json: String,
    #[pyo3(get)]
    pub text: String,
    /// Whether the command would exit with status 0.
    #[pyo3(get)]
    pub ok: bool,
    #[pyo3(get)]
    pub runs: Vec<Served>,
    /// The files that saving must not replace.
    pub inputs: Vec<PathBuf>,
    files: Box<Files>,
}

impl Answer {
    /// An answer whose report and plots are drawn by `files`, when they are asked for.
    pub fn new(
        document: &Value,
        text: String,
        files: impl Fn(Python<'_>) -> PyResult<Vec<OutFile>> + Send + Sync + 'static,
    ) -> Self {
        let (json, files) = (format!("{document:#}\n"), Box::new(files));
        Self {
            json,
            text,
            ok: true,
            runs: Vec::new(),
            inputs: Vec::new(),
            files,
        }
    }
}

#[pymethods]
impl Answer {
    fn files<'py>(&self, py: Python<'py>) -> PyResult<Vec<(String, Bound<'py, PyBytes>)>> {
        let files = (self.files)(py)?.into_iter();
        Ok(files
            .map(|file| (file.name, PyBytes::new(py, &file.contents)))
            .collect())
    }

    pub fn save(&self, py: Python<'_>, folder: PathBuf) -> PyResult<()> {
        let mut files = (self.files)(py)?;
        files.push(OutFile::new(JSON_FILE, self.json.clone()));
        py.detach(|| OutDir::new(folder, &self.inputs).commit(&files, Vec::new()))
            .map_err(|error| exception(error.into()))
    }
}
