//! A run's requests and steps as dicts of columns.

use dryserve::commands::{FinishedRun, StepRow};
use dryserve::reports::request_rows;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};
use serde_json::{Value, json};

/// The columns of `requests.csv`.
pub fn requests<'py>(py: Python<'py>, run: &FinishedRun) -> PyResult<Bound<'py, PyDict>> {
    let table = PyDict::new(py);
    let mut columns = Vec::new();
    for row in request_rows(run.workload(), &run.run().result) {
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

fn cell(py: Python<'_>, value: Value) -> PyResult<Py<PyAny>> {
    match value {
        Value::String(text) => text.into_py_any(py),
        number if number.is_u64() => number.as_u64().into_py_any(py),
        other => other.as_f64().into_py_any(py),
    }
}

/// A column for each field of [`StepRow`].
pub fn steps<'py>(py: Python<'py>, rows: &[StepRow]) -> PyResult<Bound<'py, PyDict>> {
    let table = PyDict::new(py);
    let add_counts = |name: &str, field: fn(&StepRow) -> u32| {
        table.set_item(name, PyList::new(py, rows.iter().map(field))?)
    };
    let add_numbers = |name: &str, field: fn(&StepRow) -> f64| {
        table.set_item(name, PyList::new(py, rows.iter().map(field))?)
    };
    add_counts("replica", |row| row.replica)?;
    add_numbers("start_s", |row| row.start_s)?;
    add_numbers("duration_ms", |row| row.duration_ms)?;
    add_numbers("host_ms", |row| row.host_ms)?;
    add_numbers("device_ms", |row| row.device_ms)?;
    add_counts("requests", |row| row.requests)?;
    add_counts("tokens", |row| row.tokens)?;
    add_counts("context_tokens", |row| row.context_tokens)?;
    add_counts("preempted", |row| row.preempted)?;
    add_counts("running", |row| row.running)?;
    add_counts("waiting", |row| row.waiting)?;
    add_numbers("kv_use", |row| row.kv_use)?;
    Ok(table)
}
