//! A `dryserve.Policy` behind the library's trait.
//!
//! Python reads a request's progress through the `Step`, which exists only during `schedule`. So
//! arrivals and ends are kept until the next pass, which follows at once, and the policy hears of
//! them in order just before it schedules.

use std::cell::OnceCell;

use dryserve::policies::Traffic;
use dryserve::sim::kv::{BlockCache, KvCache};
use dryserve::sim::{Invariant, Policy, Rejection, Sequence, Step};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::class::HostedClass;
use super::engine::PyEngine;
use super::lent_step::{PySequence, RankId, lend, request_object};
use super::option::ClassOption;
use super::step::PyStep;

/// The methods that tell a policy of one request.
#[derive(Clone, Copy)]
enum RequestHook {
    Add,
    Prefilled,
    Remove,
}

/// A call that waits for the next step.
struct DeferredCall {
    hook: RequestHook,
    request: Py<PySequence>,
}

struct PolicyInstance {
    policy: Py<PyAny>,
    /// The argument of every `schedule`.
    step: Py<PyStep>,
}

pub struct PythonPolicy {
    class: HostedClass,
    rank: RankId,
    traffic: Traffic,
    /// `None` if the constructor raised.
    instance: Option<PolicyInstance>,
    /// The explanation of its first exception, after which it is not called again.
    failure: OnceCell<String>,
    /// By slot.
    requests: Vec<Option<Py<PySequence>>>,
    deferred: Vec<DeferredCall>,
}

impl PythonPolicy {
    pub(super) fn new(class: HostedClass, engine: PyEngine, options: &[ClassOption]) -> Self {
        let rank = engine.rank;
        let traffic = engine.traffic;
        let constructed = class.call(|py| {
            let keywords = PyDict::new(py);
            for option in options {
                keywords.set_item(option.key, option.value.clone())?;
            }
            let factory = &class.definition.factory;
            Ok(PolicyInstance {
                policy: factory.call(py, (engine,), Some(&keywords))?,
                step: Py::new(py, PyStep { rank })?,
            })
        });
        let mut policy = Self {
            class,
            rank,
            traffic,
            instance: None,
            failure: OnceCell::new(),
            requests: Vec::new(),
            deferred: Vec::new(),
        };
        match constructed {
            Ok(instance) => policy.instance = Some(instance),
            Err(explanation) => policy.failure = explanation.into(),
        }
        policy
    }

    /// Does `action` on the instance and its step. It is `None` if that raises, or an earlier one did.
    fn with_instance<T>(
        &self,
        action: impl FnOnce(&Bound<'_, PyAny>, &Py<PyStep>) -> PyResult<T>,
    ) -> Option<T> {
        if self.failure.get().is_some() {
            return None;
        }
        let PolicyInstance { policy, step } = self.instance.as_ref()?;
        match self.class.call(|py| action(policy.bind(py), step)) {
            Ok(value) => Some(value),
            Err(explanation) => {
                self.failure.get_or_init(|| explanation);
                None
            }
        }
    }

    fn overrides(&self, method: &str) -> bool {
        self.class.definition.overrides(method)
    }

    fn defer(&mut self, hook: RequestHook, sequence: &Sequence) {
        let request = Python::attach(|py| request_object(py, &self.requests, sequence.slot));
        if let Some(request) = request {
            self.deferred.push(DeferredCall { hook, request });
        }
    }
}

/// Tells `policy` what has happened since its last step, and has it build this one.
fn call_hooks_and_schedule(
    policy: &Bound<'_, PyAny>,
    deferred: Vec<DeferredCall>,
    step: &Py<PyStep>,
) -> PyResult<()> {
    let py = policy.py();
    for DeferredCall { hook, request } in deferred {
        let method = match hook {
            RequestHook::Add => intern!(py, "add"),
            RequestHook::Prefilled => intern!(py, "prefilled"),
            RequestHook::Remove => intern!(py, "remove"),
        };
        policy.call_method1(method, (request,))?;
    }
    policy.call_method1(intern!(py, "schedule"), (step,))?;
    Ok(())
}

impl Policy for PythonPolicy {
    fn add(&mut self, sequence: &Sequence) {
        let index = sequence.slot.index();
        if index >= self.requests.len() {
            self.requests.resize_with(index + 1, || None);
        }
        let request = PySequence::new(self.rank, sequence, &self.traffic);
        self.requests[index] = self.with_instance(|policy, _| Py::new(policy.py(), request));
        self.defer(RequestHook::Add, sequence);
    }

    fn remove(&mut self, sequence: &Sequence, _: &mut BlockCache) {
        if let Some(request) = &self.requests[sequence.slot.index()] {
            // Python may keep the request, and read it after its slot has gone to another.
            request.get().at_end.get_or_init(|| *sequence);
        }
        self.defer(RequestHook::Remove, sequence);
    }

    fn prefilled(&mut self, sequence: &Sequence, _: &mut BlockCache) {
        if self.overrides("prefilled") {
            self.defer(RequestHook::Prefilled, sequence);
        }
    }

    fn schedule(&mut self, step: &mut Step<'_>) {
        let deferred = std::mem::take(&mut self.deferred);
        lend(self.rank, step, &self.requests, || {
            self.with_instance(|policy, step| call_hooks_and_schedule(policy, deferred, step))
        });
        if let Some(explanation) = self.failure.get() {
            // A policy that has raised never schedules again, so this counts as a deadlock.
            step.fault(Invariant::NoDeadlock, explanation.clone());
        }
    }

    fn idle(&mut self) {
        if self.overrides("idle") {
            self.with_instance(|policy, _| policy.call_method0("idle").map(drop));
        }
    }

    fn output_room(&self, prompt_len: u32, cache: &BlockCache) -> Result<u32, Rejection> {
        let room = cache.output_room(prompt_len).ok_or(Rejection::KvPool)?;
        if !self.overrides("output_room") {
            return Ok(room);
        }
        let own_room = self.with_instance(|policy, _| {
            let answer = policy.call_method1("output_room", (prompt_len, room))?;
            answer.extract()
        });
        Ok(room.min(own_room.unwrap_or(room)))
    }

    fn repeats(&self, _: &BlockCache) -> u32 {
        if !self.deferred.is_empty() || !self.overrides("repeats") {
            return 0;
        }
        // A float, so that it may be infinite.
        let passes =
            self.with_instance(|policy, _| policy.call_method0("repeats")?.extract::<f64>());
        passes.unwrap_or(0.0) as u32
    }

    fn skip(&mut self, passes: u32, _: &mut dyn Iterator<Item = &Sequence>, _: &mut BlockCache) {
        if self.overrides("skip") {
            self.with_instance(|policy, _| policy.call_method1("skip", (passes,)).map(drop));
        }
    }

    fn discards_preempted_output(&self) -> bool {
        self.class.definition.discards_preempted_output
    }
}
