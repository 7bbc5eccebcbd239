//! A Python class that schedules, and how it is called.

use std::collections::BTreeMap;
use std::sync::Arc;

use dryserve::commands::Plugin;
use pyo3::prelude::*;

use super::option::{self, ClassOption};
use crate::exceptions::PendingException;

/// A class, as `dryserve._classes.Definition` describes it.
#[derive(FromPyObject)]
pub struct ClassDefinition {
    pub name: String,
    import_path: String,
    absolute_import_path: String,
    fingerprint: String,
    /// Whether it is a scheduler of vLLM's, which keeps its own KV cache.
    pub(super) is_vllm: bool,
    /// Makes the object of one rank.
    pub(super) factory: Py<PyAny>,
    #[pyo3(from_py_with = option::defaults)]
    pub(super) options: Vec<ClassOption>,
    pub(super) trials: BTreeMap<String, Vec<String>>,
    pub(super) promises: Vec<String>,
    /// In seconds.
    pub(super) max_idle: f64,
    pub(super) admission_control: bool,
    pub(super) discards_preempted_output: bool,
    /// The optional methods that it overrides.
    hooks: Vec<String>,
    /// Whether it works only with async scheduling.
    pub(super) needs_overlap: bool,
}

impl ClassDefinition {
    pub(super) fn overrides(&self, method: &str) -> bool {
        self.hooks.iter().any(|hook| hook == method)
    }
}

/// What a scheduler needs to call into Python.
#[derive(Clone)]
pub struct HostedClass {
    pub(super) definition: Arc<ClassDefinition>,
    pending: Arc<PendingException>,
}

impl HostedClass {
    pub fn new(definition: ClassDefinition, pending: &Arc<PendingException>) -> Self {
        Self {
            definition: Arc::new(definition),
            pending: pending.clone(),
        }
    }

    pub fn plugin(&self) -> Plugin {
        let definition = &self.definition;
        Plugin {
            name: definition.name.clone(),
            import_path: definition.import_path.clone(),
            absolute_import_path: definition.absolute_import_path.clone(),
            fingerprint: definition.fingerprint.clone(),
            is_real_scheduler: definition.is_vllm,
        }
    }

    /// Does `call` with the GIL. An exception is kept for the user, and its explanation returned.
    pub(super) fn call<T>(
        &self,
        call: impl FnOnce(Python<'_>) -> PyResult<T>,
    ) -> Result<T, String> {
        Python::attach(|py| call(py).map_err(|error| self.pending.keep(py, error)))
    }
}
