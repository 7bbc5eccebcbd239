//! A `dryserve.Policy` behind the library's trait.
//!
//! Only a step can tell a request's progress. So arrivals and ends are kept until the next pass,
//! which follows at once, and the policy hears of them in order just before it schedules.

use std::cell::OnceCell;
use std::sync::OnceLock;

use dryserve::sim::kv::{BlockCache, KvCache};
use dryserve::sim::{self, Invariant, Policy, Rejection};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use super::engine::Owner;
use super::option::Options;
use super::step::{handle, lend};
use super::{Engine, Host, Sequence, Step};

#[derive(Clone, Copy)]
enum News {
    Add,
    Prefilled,
    Remove,
}

pub struct PythonPolicy {
    host: Host,
    owner: Owner,
    /// The instance and its step, unless the constructor raised.
    objects: Option<(Py<PyAny>, Py<Step>)>,
    /// The words of its first exception, after which it is not called again.
    failure: OnceCell<String>,
    handles: Vec<Option<Py<Sequence>>>,
    news: Vec<(News, Py<Sequence>)>,
}

impl PythonPolicy {
    pub(super) fn new(host: Host, engine: Engine, options: &Options) -> Self {
        let (owner, failure) = (engine.owner, OnceCell::new());
        let objects = host.call(|py| {
            let options = options.clone().into_py_dict(py)?;
            let instance = host
                .definition()
                .factory
                .call(py, (engine,), Some(&options))?;
            Ok((instance, Py::new(py, Step { owner })?))
        });
        let objects = objects.map_err(|words| failure.set(words)).ok();
        Self {
            host,
            owner,
            objects,
            failure,
            handles: Vec::new(),
            news: Vec::new(),
        }
    }

    fn call<T>(&self, call: impl FnOnce(&Bound<'_, PyAny>, &Py<Step>) -> PyResult<T>) -> Option<T> {
        let (instance, step) = self
            .objects
            .as_ref()
            .filter(|_| self.failure.get().is_none())?;
        let outcome = self.host.call(|py| call(instance.bind(py), step));
        outcome.map_err(|words| self.failure.set(words)).ok()
    }

    fn overrides(&self, method: &str) -> bool {
        self.host
            .definition()
            .hooks
            .iter()
            .any(|hook| hook == method)
    }

    fn tell(&mut self, news: News, sequence: &sim::Sequence) {
        let request = Python::attach(|py| handle(py, &self.handles, sequence.slot));
        self.news.extend(request.map(|request| (news, request)));
    }
}

impl Policy for PythonPolicy {
    fn add(&mut self, sequence: &sim::Sequence) {
        let request = Sequence {
            owner: self.owner,
            at_arrival: *sequence,
            at_end: OnceLock::new(),
        };
        let index = sequence.slot.index();
        self.handles
            .resize_with(self.handles.len().max(index + 1), || None);
        self.handles[index] = self.call(|instance, _| Py::new(instance.py(), request));
        self.tell(News::Add, sequence);
    }

    fn remove(&mut self, sequence: &sim::Sequence, _: &mut BlockCache) {
        if let Some(request) = &self.handles[sequence.slot.index()] {
            _ = request.get().at_end.set(*sequence);
        }
        self.tell(News::Remove, sequence);
    }

    fn prefilled(&mut self, sequence: &sim::Sequence, _: &mut BlockCache) {
        if self.overrides("prefilled") {
            self.tell(News::Prefilled, sequence);
        }
    }

    fn schedule(&mut self, step: &mut sim::Step<'_>) {
        let news = std::mem::take(&mut self.news);
        lend(self.owner, step, &self.handles, || {
            self.call(|instance, step| {
                let py = instance.py();
                for (news, request) in news {
                    let method = match news {
                        News::Add => intern!(py, "add"),
                        News::Prefilled => intern!(py, "prefilled"),
                        News::Remove => intern!(py, "remove"),
                    };
                    instance.call_method1(method, (request,))?;
                }
                instance
                    .call_method1(intern!(py, "schedule"), (step,))
                    .map(drop)
            })
        });
        if let Some(words) = self.failure.get() {
            step.fault(Invariant::NoDeadlock, words.clone());
        }
    }

    fn idle(&mut self) {
        if self.overrides("idle") {
            self.call(|instance, _| instance.call_method0("idle").map(drop));
        }
    }

    fn output_room(&self, prompt_len: u32, cache: &BlockCache) -> Result<u32, Rejection> {
        let room = cache.output_room(prompt_len).ok_or(Rejection::KvPool)?;
        if !self.overrides("output_room") {
            return Ok(room);
        }
        let own = self.call(|instance, _| {
            instance
                .call_method1("output_room", (prompt_len, room))?
                .extract()
        });
        Ok(room.min(own.unwrap_or(room)))
    }

    fn repeats(&self, _: &BlockCache) -> u32 {
        if !self.news.is_empty() || !self.overrides("repeats") {
            return 0;
        }
        let passes = self.call(|instance, _| instance.call_method0("repeats")?.extract::<f64>());
        passes.unwrap_or(0.0) as u32
    }

    fn skip(
        &mut self,
        passes: u32,
        _: &mut dyn Iterator<Item = &sim::Sequence>,
        _: &mut BlockCache,
    ) {
        if self.overrides("skip") {
            self.call(|instance, _| instance.call_method1("skip", (passes,)).map(drop));
        }
    }

    fn discards_preempted_output(&self) -> bool {
        self.host.definition().discards_preempted_output
    }
}
