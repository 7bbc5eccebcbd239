//! Python classes as policies.

mod batcher;
mod engine;
mod external;
mod option;
mod policy;
mod sequence;
mod step;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use batcher::Batcher;
use dryserve::Registry;
use dryserve::policies::{Blueprint, FastForwarding, Paged, PolicyDef, Setup, SetupError};
use dryserve::sim::Nanos;
pub use engine::Engine;
use external::External;
use option::OptionValue;
use policy::PythonPolicy;
use pyo3::prelude::*;
pub use sequence::Sequence;
pub use step::Step;

use crate::session::{InputError, Trouble};

/// A class, as `dryserve._classes.Definition` describes it.
#[derive(FromPyObject)]
pub struct Definition {
    pub name: String,
    /// Whether it is a scheduler of vLLM's, which keeps its own pages.
    pub is_vllm: bool,
    factory: Py<PyAny>,
    #[pyo3(from_py_with = option::defaults)]
    options: Vec<(&'static str, OptionValue)>,
    trials: BTreeMap<String, Vec<String>>,
    promises: Vec<String>,
    max_idle: f64,
    admission_control: bool,
    discards_preempted_output: bool,
    /// The optional methods that it overrides.
    hooks: Vec<String>,
    /// Whether it only works with the next batch scheduled ahead.
    needs_overlap: bool,
}

/// What a scheduler needs to call into Python.
#[derive(Clone)]
struct Host {
    definitions: Arc<[Definition]>,
    index: usize,
    trouble: Arc<Trouble>,
}

/// The built-in policies and `definitions`. None can be configured after an interrupt, which is
/// what ends a check.
pub fn registry(definitions: &Arc<[Definition]>, trouble: &Arc<Trouble>) -> PyResult<Registry> {
    let built_in = Registry::default();
    let vllm = *built_in
        .find("vllm")
        .map_err(|error| InputError::new_err(error.to_string()))?;
    let registry = definitions
        .iter()
        .fold(built_in, |known, own| known.with(own.entry(vllm)));
    let (definitions, trouble) = (definitions.clone(), trouble.clone());
    Ok(registry.configured_by(move |policy, setup| {
        setup.require(!trouble.is_interrupted(), "it was interrupted")?;
        let Some(index) = definitions.iter().position(|own| own.name == policy.name) else {
            return (policy.configure)(setup);
        };
        Host {
            definitions: definitions.clone(),
            index,
            trouble: trouble.clone(),
        }
        .configure(policy, setup)
    }))
}

/// The registry's text lives for ever. A call leaks a few names.
fn leak(text: &str) -> &'static str {
    text.to_owned().leak()
}

impl Definition {
    fn entry(&self, vllm: PolicyDef) -> PolicyDef {
        let own = self.trials.iter().map(|(key, values)| {
            (
                leak(key),
                &*values
                    .iter()
                    .map(|value| leak(value))
                    .collect::<Vec<_>>()
                    .leak(),
            )
        });
        let inherited = vllm
            .trials
            .iter()
            .filter(|(key, _)| self.is_vllm && *key != "version");
        let trials = own.chain(inherited.copied()).collect::<Vec<_>>().leak();
        PolicyDef {
            name: leak(&self.name),
            summary: "A Python class",
            trials,
            ..vllm
        }
    }
}

impl Host {
    fn definition(&self) -> &Definition {
        &self.definitions[self.index]
    }

    fn configure(self, vllm: &PolicyDef, setup: &mut Setup<'_>) -> Result<Blueprint, SetupError> {
        let (definition, host) = (self.definition(), self.clone());
        let mut blueprint = if definition.is_vllm {
            External::blueprint(host, (vllm.configure)(setup)?, setup)?
        } else {
            let options = option::declare(&definition.options, setup)?;
            Paged::configure(setup)?.blueprint(move |facts, resources| {
                PythonPolicy::new(host.clone(), Engine::new(facts, resources), &options)
            })
        };
        let contract = &mut blueprint.contract;
        for promise in &definition.promises {
            contract.promises.push(
                promise
                    .parse()
                    .map_err(|error: String| setup.error(error))?,
            );
        }
        contract.max_idle = Nanos::from_secs(definition.max_idle);
        contract.admission_control = definition.admission_control;
        // vLLM's own scheduler needs the limit to foresee an end, and so to match the `vllm` policy.
        contract.sees_assumed_max_tokens = definition.is_vllm;
        contract.discards_preempted_output = definition.discards_preempted_output;
        if !definition.hooks.iter().any(|hook| hook == "repeats") {
            blueprint.fast_forwarding = FastForwarding::Never;
        }
        Ok(blueprint)
    }

    /// Does `call` with the GIL. An exception is kept for the user, and its words returned.
    fn call<T>(&self, call: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T, String> {
        Python::attach(|py| call(py).map_err(|error| self.trouble.keep(py, error)))
    }
}
