//! A class as an entry of the policy registry.

use dryserve::Registry;
use dryserve::policies::{Blueprint, FastForwarding, Paged, PolicyDef, Setup, SetupError};
use dryserve::sim::Nanos;

use super::class::HostedClass;
use super::engine::PyEngine;
use super::option::{self, leak};
use super::policy::PythonPolicy;
use super::vllm;

impl HostedClass {
    /// The entry of the `vllm` policy, under the class's name and with its trials.
    pub fn registry_entry(&self) -> PolicyDef {
        let definition = &self.definition;
        let built_in = Registry::default();
        let vllm = *built_in.find("vllm").expect("vllm is a built-in policy");

        let mut trials: Vec<(&str, &[&str])> = Vec::new();
        for (key, values) in &definition.trials {
            let values: Vec<_> = values.iter().map(|value| leak(value)).collect();
            trials.push((leak(key), values.leak()));
        }
        if definition.is_vllm {
            trials.extend(vllm.trials.iter().filter(|(key, _)| *key != "version"));
        }
        PolicyDef {
            name: leak(&definition.name),
            summary: "A Python class",
            trials: trials.leak(),
            ..vllm
        }
    }

    /// Reads the class's options. `entry` is its [`registry_entry`](Self::registry_entry).
    pub fn configure(
        &self,
        entry: &PolicyDef,
        setup: &mut Setup<'_>,
    ) -> Result<Blueprint, SetupError> {
        let definition = &self.definition;
        let mut blueprint = if definition.is_vllm {
            let model = (entry.configure)(setup)?;
            vllm::blueprint(self.clone(), model, setup)?
        } else {
            self.policy_blueprint(setup)?
        };

        let contract = &mut blueprint.contract;
        for promise in &definition.promises {
            let promise = promise
                .parse()
                .map_err(|error: String| setup.error(error))?;
            contract.promises.push(promise);
        }
        contract.max_idle = Nanos::from_secs(definition.max_idle);
        contract.admission_control = definition.admission_control;
        // vLLM's own scheduler needs the limit to foresee an end, and so to match the `vllm` policy.
        contract.sees_assumed_max_tokens = definition.is_vllm;
        contract.discards_preempted_output = definition.discards_preempted_output;
        if !definition.overrides("repeats") {
            blueprint.fast_forwarding = FastForwarding::Never;
        }
        Ok(blueprint)
    }

    /// For a subclass of `dryserve.Policy`.
    fn policy_blueprint(&self, setup: &mut Setup<'_>) -> Result<Blueprint, SetupError> {
        let class = self.clone();
        let options = option::declare(&self.definition.options, setup)?;
        let traffic = setup.traffic;
        Ok(Paged::configure(setup)?.blueprint(move |facts, resources| {
            let engine = PyEngine::new(facts, resources, traffic);
            PythonPolicy::new(class.clone(), engine, &options)
        }))
    }
}
