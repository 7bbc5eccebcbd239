//! The library's batcher, which keeps the loop over running requests out of Python.

use dryserve::policies::Batcher;
use pyo3::prelude::*;

use super::engine::PyEngine;
use super::lent_step::{PySequence, RankId, request_object, with_request, with_step};
use super::step::PyStep;

/// The running requests and a batch's limits. A policy built on it decides who comes next.
#[pyclass(name = "Batcher", module = "dryserve")]
pub struct PyBatcher {
    rank: RankId,
    batcher: Batcher,
}

#[pymethods]
impl PyBatcher {
    #[new]
    fn new(engine: &PyEngine) -> Self {
        Self {
            rank: engine.rank,
            batcher: Batcher::new(&engine.facts),
        }
    }

    /// The running requests, in order of admission.
    #[getter]
    fn running(&self, py: Python<'_>) -> PyResult<Vec<Py<PySequence>>> {
        with_step(self.rank, |_, objects| {
            let slots = self.batcher.running().iter();
            slots
                .filter_map(|&slot| request_object(py, objects, slot))
                .collect()
        })
    }

    /// Forgets a request, and returns whether it was running.
    fn remove(&mut self, request: &PySequence) -> bool {
        request.rank == self.rank && self.batcher.remove(request.at_arrival.slot)
    }

    /// The tokens that the batch still has room for.
    fn room(&self, step: &PyStep) -> PyResult<u32> {
        require_lent(step)?;
        with_step(self.rank, |step, _| self.batcher.room(step))
    }

    /// Schedules the running requests, oldest first, each with as many tokens as fit.
    fn continue_all(&mut self, step: &PyStep) -> PyResult<()> {
        require_lent(step)?;
        with_step(self.rank, |step, _| self.batcher.continue_all(step))
    }

    /// Schedules only the running requests that are decoding.
    fn continue_decodes(&mut self, step: &PyStep) -> PyResult<()> {
        require_lent(step)?;
        with_step(self.rank, |step, _| self.batcher.continue_decodes(step))
    }

    /// Schedules up to `most` tokens of one request, and returns how many it got.
    ///
    /// A waiting request is admitted if a place and pages are free and this step has preempted
    /// nobody. A running one that lacks pages preempts the newest, which may be itself.
    #[pyo3(signature = (step, request, most=None))]
    fn run(&mut self, step: &PyStep, request: &PySequence, most: Option<u32>) -> PyResult<u32> {
        require_lent(step)?;
        with_request(self.rank, request, |step, slot| {
            self.batcher.run(step, slot, most.unwrap_or(u32::MAX))
        })
    }

    /// The requests that it has preempted, oldest first, which the policy must queue again.
    fn take_preempted(&mut self, py: Python<'_>) -> PyResult<Vec<Py<PySequence>>> {
        with_step(self.rank, |_, objects| {
            let mut preempted = Vec::new();
            while let Some(slot) = self.batcher.take_preempted() {
                preempted.extend(request_object(py, objects, slot));
            }
            preempted
        })
    }
}

/// Fails unless `step` is the one that is being built.
fn require_lent(step: &PyStep) -> PyResult<()> {
    with_step(step.rank, |_, _| ())
}
