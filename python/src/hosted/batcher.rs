//! The library's batcher, which keeps the loop over running requests out of Python.

use dryserve::policies;
use pyo3::prelude::*;

use super::engine::Owner;
use super::step::{handle, with_request, with_step};
use super::{Engine, Sequence, Step};

#[pyclass(module = "dryserve")]
pub struct Batcher {
    owner: Owner,
    inner: policies::Batcher,
}

#[pymethods]
impl Batcher {
    #[new]
    fn new(engine: &Engine) -> Self {
        Self {
            owner: engine.owner,
            inner: policies::Batcher::new(&engine.facts),
        }
    }

    #[getter]
    fn running(&self, py: Python<'_>) -> PyResult<Vec<Py<Sequence>>> {
        with_step(self.owner, |_, handles| {
            self.inner
                .running()
                .iter()
                .filter_map(|&slot| handle(py, handles, slot))
                .collect()
        })
    }

    fn remove(&mut self, request: &Sequence) -> bool {
        request.owner == self.owner && self.inner.remove(request.at_arrival.slot)
    }

    fn room(&self, step: &Step) -> PyResult<u32> {
        with_step(self.own(step)?, |step, _| self.inner.room(step))
    }

    fn continue_all(&mut self, step: &Step) -> PyResult<()> {
        with_step(self.own(step)?, |step, _| self.inner.continue_all(step))
    }

    fn continue_decodes(&mut self, step: &Step) -> PyResult<()> {
        with_step(self.own(step)?, |step, _| self.inner.continue_decodes(step))
    }

    #[pyo3(signature = (step, request, most=None))]
    fn run(&mut self, step: &Step, request: &Sequence, most: Option<u32>) -> PyResult<u32> {
        with_request(self.own(step)?, request, |step, slot| {
            self.inner.run(step, slot, most.unwrap_or(u32::MAX))
        })
    }

    fn take_preempted(&mut self, py: Python<'_>) -> PyResult<Vec<Py<Sequence>>> {
        with_step(self.owner, |_, handles| {
            std::iter::from_fn(|| handle(py, handles, self.inner.take_preempted()?)).collect()
        })
    }
}

impl Batcher {
    /// Its owner, if `step` is the one that is being built.
    fn own(&self, step: &Step) -> PyResult<Owner> {
        with_step(step.owner, |_, _| self.owner)
    }
}
