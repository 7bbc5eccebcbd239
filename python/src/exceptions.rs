//! Errors on their way between Python and the library.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use dryserve::Error;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;

pyo3::import_exception!(dryserve._errors, InputError);
pyo3::import_exception!(dryserve._errors, ViolationError);

/// How the explanation of a fault starts if an exception is its cause.
const CAUSED_BY_EXCEPTION: &str = "it cannot go on after";

/// The exception that Python gets for an error of the library.
pub fn to_exception(error: Error) -> PyErr {
    match error {
        Error::Violation { .. } => ViolationError::new_err(error.to_string()),
        _ => InputError::new_err(error.to_string()),
    }
}

/// Holds an exception from Python code that the library called, since its traits cannot return one.
#[derive(Default)]
pub struct PendingException {
    raised: Mutex<Option<PyErr>>,
    is_interrupted: AtomicBool,
}

impl PendingException {
    /// Keeps `error` for the caller, and returns the explanation of the fault that ends its run.
    ///
    /// The latest is kept, since a check tries its smallest case last.
    pub fn keep(&self, py: Python<'_>, error: PyErr) -> String {
        if !error.is_instance_of::<PyException>(py) {
            self.interrupt();
        }
        let explanation = format!("{CAUSED_BY_EXCEPTION} {error}");
        self.replace(Some(error));
        explanation
    }

    /// Records a Ctrl-C, or another request to exit.
    pub fn interrupt(&self) {
        self.is_interrupted.store(true, Ordering::Relaxed);
    }

    pub fn is_interrupted(&self) -> bool {
        self.is_interrupted.load(Ordering::Relaxed)
    }

    /// Whether the fault with this explanation is the kept exception. If not, that came from
    /// another of a check's cases, and is forgotten.
    pub fn explains(&self, explanation: &str) -> bool {
        let is_exception = explanation.starts_with(CAUSED_BY_EXCEPTION);
        if !is_exception {
            self.replace(None);
        }
        is_exception
    }

    /// `outcome` for Python. A kept exception goes first, with what the library said as a note.
    pub fn conclude<T>(&self, py: Python<'_>, outcome: Result<T, Error>) -> PyResult<T> {
        let Some(raised) = self.replace(None) else {
            return outcome.map_err(to_exception);
        };
        if let Err(context @ (Error::Violation { .. } | Error::Input(_))) = outcome {
            raised.add_note(py, context.to_string())?;
        }
        Err(raised)
    }

    /// The old one is returned so that it is dropped outside the lock: that can run Python code.
    fn replace(&self, error: Option<PyErr>) -> Option<PyErr> {
        let mut raised = self.raised.lock().unwrap_or_else(PoisonError::into_inner);
        std::mem::replace(&mut raised, error)
    }
}
