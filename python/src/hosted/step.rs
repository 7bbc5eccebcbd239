//! The operations of a step, for Python.

use dryserve::sim::kv::KvCache;
use dryserve::sim::{Nanos, Outcome};
use pyo3::prelude::*;

use super::lent_step::{PySequence, RankId, request_object, with_request, with_step};

/// One rank's batch, while it is being built. An operation succeeds whole or changes nothing.
#[pyclass(frozen, name = "Step", module = "dryserve")]
pub struct PyStep {
    pub(super) rank: RankId,
}

#[pymethods]
impl PyStep {
    /// The time, in seconds.
    #[getter]
    fn now(&self) -> PyResult<f64> {
        with_step(self.rank, |step, _| step.now().as_secs())
    }

    /// Pages that nobody holds, cached ones included.
    #[getter]
    fn free_pages(&self) -> PyResult<u32> {
        with_step(self.rank, |step, _| step.cache().free_pages())
    }

    /// The tokens in the batch so far.
    #[getter]
    fn scheduled_tokens(&self) -> PyResult<u32> {
        with_step(self.rank, |step, _| step.batch().total_num_scheduled_tokens)
    }

    /// How many requests this step has preempted.
    #[getter]
    fn preemptions(&self) -> PyResult<usize> {
        with_step(self.rank, |step, _| step.batch().preempted_req_ids.len())
    }

    /// The requests so far, with their tokens.
    #[getter]
    fn batch(&self, py: Python<'_>) -> PyResult<Vec<(Py<PySequence>, u32)>> {
        with_step(self.rank, |step, objects| {
            let mut batch = Vec::new();
            for entry in &step.batch().scheduled {
                if let Some(request) = request_object(py, objects, entry.slot) {
                    batch.push((request, entry.tokens));
                }
            }
            batch
        })
    }

    /// The pages that a context of so many tokens takes.
    fn pages_for(&self, tokens: u32) -> PyResult<u32> {
        with_step(self.rank, |step, _| step.cache().pages_for(tokens))
    }

    /// The leading tokens that it need not compute: for a waiting request, its prefix hit.
    fn lookup(&self, request: &PySequence) -> PyResult<u32> {
        with_request(self.rank, request, |step, slot| {
            if step[slot].status.is_running() {
                return step[slot].computed;
            }
            let hit = step.lookup(slot);
            hit.cached + hit.copied
        })
    }

    /// The most tokens that it could run now. It is 0 if a batch in flight must return first.
    fn runnable_tokens(&self, request: &PySequence) -> PyResult<u32> {
        with_request(self.rank, request, |step, slot| step.runnable_tokens(slot))
    }

    /// Puts its next tokens in the batch, admitting it if it waits. False if pages lack.
    fn schedule(&self, request: &PySequence, tokens: u32) -> PyResult<bool> {
        // An illegal call is no lack of room: the policy must not preempt for it.
        let lacks_room = with_request(self.rank, request, |step, slot| {
            step.schedule(slot, tokens).is_err()
        })?;
        Ok(!lacks_room)
    }

    /// Gives a token to each request up to the first that is no plain decode. Counts them.
    fn schedule_decodes(&self, requests: Vec<Bound<'_, PySequence>>) -> PyResult<usize> {
        let mut slots = Vec::with_capacity(requests.len());
        for request in &requests {
            let request = request.get();
            if request.rank != self.rank || request.at_end.get().is_some() {
                break;
            }
            slots.push(request.at_arrival.slot);
        }
        with_step(self.rank, |step, _| step.schedule_decodes(&slots))
    }

    /// Takes it back out of the batch, and returns its tokens.
    fn unschedule(&self, request: &PySequence) -> PyResult<u32> {
        with_request(self.rank, request, |step, slot| step.unschedule(slot))
    }

    /// Takes away a running request's pages. It keeps its output, and computes all again.
    fn preempt(&self, request: &PySequence) -> PyResult<()> {
        with_request(self.rank, request, |step, slot| step.preempt(slot))
    }

    /// Gives up on it. The policy must forget it, since `remove` is not called.
    fn drop(&self, request: &PySequence) -> PyResult<()> {
        with_request(self.rank, request, |step, slot| {
            step.drop_request(slot, Outcome::Dropped);
            request.at_end.get_or_init(|| step[slot]);
        })
    }

    /// Pads every prefill chunk of the batch to so many tokens.
    fn pad_rows(&self, width: u32) -> PyResult<()> {
        with_step(self.rank, |step, _| step.pad_rows(width))
    }

    /// Asks for another pass then, should this batch be empty and nothing arrive before.
    fn wake_at(&self, time: f64) -> PyResult<()> {
        // Rounding must not wake it just before the time that it will compare with.
        with_step(self.rank, |step, _| {
            step.wake_at(Nanos((time * 1e9 + 1.0).ceil() as u64))
        })
    }
}
