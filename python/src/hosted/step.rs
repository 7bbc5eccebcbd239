//! The batch that is being built, lent to Python for the length of one call.

use dryserve::sim::kv::KvCache;
use dryserve::sim::{self, Invariant, Nanos, Outcome, Slot};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use super::Sequence;
use super::engine::Owner;

/// A rank's requests, by slot.
pub type Handles = [Option<Py<Sequence>>];

/// Hides the lifetime inside a step, which a thread-local cannot name.
trait Loan {
    fn open(&mut self, user: &mut dyn FnMut(Owner, &mut sim::Step<'_>, &Handles));
}

impl Loan for (Owner, &mut sim::Step<'_>, &Handles) {
    fn open(&mut self, user: &mut dyn FnMut(Owner, &mut sim::Step<'_>, &Handles)) {
        user(self.0, self.1, self.2);
    }
}

scoped_tls_hkt::scoped_thread_local!(static mut LOAN: for<'a> &'a mut (dyn Loan + 'a));

/// Lets [`with_step`] reach `step` while `body` runs.
pub fn lend<T>(
    owner: Owner,
    step: &mut sim::Step<'_>,
    handles: &Handles,
    body: impl FnOnce() -> T,
) -> T {
    LOAN.set(&mut (owner, step, handles), body)
}

/// Does `operation` on the step of `owner`, which must be the one that is lent.
pub fn with_step<T>(
    owner: Owner,
    operation: impl FnOnce(&mut sim::Step<'_>, &Handles) -> T,
) -> PyResult<T> {
    let (mut operation, mut result) = (Some(operation), None);
    if LOAN.is_set() {
        LOAN.with(|loan| {
            loan.open(&mut |lender, step, handles| {
                result = operation
                    .take_if(|_| lender == owner)
                    .map(|run| run(step, handles));
            });
        });
    }
    result.ok_or_else(out_of_reach)
}

/// Like [`with_step`], for one request. Naming one that has ended is a violation.
pub fn with_request<T: Default>(
    owner: Owner,
    request: &Sequence,
    operation: impl FnOnce(&mut sim::Step<'_>, Slot) -> T,
) -> PyResult<T> {
    if request.owner != owner {
        return Err(out_of_reach());
    }
    with_step(owner, |step, _| match request.at_end.get() {
        None => operation(step, request.at_arrival.slot),
        Some(sim::Sequence { id, .. }) => {
            step.fault(
                Invariant::LiveRequest,
                format!("request {id} is used after it has ended"),
            );
            T::default()
        }
    })
}

pub fn handle(py: Python<'_>, handles: &Handles, slot: Slot) -> Option<Py<Sequence>> {
    Some(handles.get(slot.index())?.as_ref()?.clone_ref(py))
}

fn out_of_reach() -> PyErr {
    PyRuntimeError::new_err(
        "a step, a batcher and a request's progress can only be used by their own policy object, \
         within its add, remove, prefilled and schedule; keep state on `self`, not on the class",
    )
}

#[pyclass(frozen, module = "dryserve")]
pub struct Step {
    pub(super) owner: Owner,
}

#[pymethods]
impl Step {
    #[getter]
    fn now(&self) -> PyResult<f64> {
        with_step(self.owner, |step, _| step.now().as_secs())
    }

    #[getter]
    fn free_pages(&self) -> PyResult<u32> {
        with_step(self.owner, |step, _| step.cache().free_pages())
    }

    #[getter]
    fn scheduled_tokens(&self) -> PyResult<u32> {
        with_step(self.owner, |step, _| {
            step.batch().total_num_scheduled_tokens
        })
    }

    #[getter]
    fn preemptions(&self) -> PyResult<usize> {
        with_step(self.owner, |step, _| step.batch().preempted_req_ids.len())
    }

    #[getter]
    fn batch(&self, py: Python<'_>) -> PyResult<Vec<(Py<Sequence>, u32)>> {
        with_step(self.owner, |step, handles| {
            let entries = step.batch().scheduled.iter();
            entries
                .filter_map(|e| Some((handle(py, handles, e.slot)?, e.tokens)))
                .collect()
        })
    }

    fn pages_for(&self, tokens: u32) -> PyResult<u32> {
        with_step(self.owner, |step, _| step.cache().pages_for(tokens))
    }

    fn lookup(&self, request: &Sequence) -> PyResult<u32> {
        with_request(self.owner, request, |step, slot| {
            if step[slot].status.is_running() {
                return step[slot].computed;
            }
            let hit = step.lookup(slot);
            hit.cached + hit.copied
        })
    }

    fn runnable_tokens(&self, request: &Sequence) -> PyResult<u32> {
        with_request(self.owner, request, |step, slot| step.runnable_tokens(slot))
    }

    fn schedule(&self, request: &Sequence, tokens: u32) -> PyResult<bool> {
        // An illegal call is no lack of room: the policy must not preempt for it.
        with_request(self.owner, request, |step, slot| {
            step.schedule(slot, tokens).is_err()
        })
        .map(|no_room| !no_room)
    }

    fn schedule_decodes(&self, requests: Vec<Bound<'_, Sequence>>) -> PyResult<usize> {
        let usable = requests.iter().map(Bound::get).map_while(|request| {
            (request.owner == self.owner && request.at_end.get().is_none())
                .then_some(request.at_arrival.slot)
        });
        with_step(self.owner, |step, _| {
            step.schedule_decodes(&usable.collect::<Vec<_>>())
        })
    }

    fn unschedule(&self, request: &Sequence) -> PyResult<u32> {
        with_request(self.owner, request, |step, slot| step.unschedule(slot))
    }

    fn preempt(&self, request: &Sequence) -> PyResult<()> {
        with_request(self.owner, request, |step, slot| step.preempt(slot))
    }

    fn drop(&self, request: &Sequence) -> PyResult<()> {
        with_request(self.owner, request, |step, slot| {
            step.drop_request(slot, Outcome::Dropped);
            _ = request.at_end.set(step[slot]);
        })
    }

    fn pad_rows(&self, width: u32) -> PyResult<()> {
        with_step(self.owner, |step, _| step.pad_rows(width))
    }

    fn wake_at(&self, time: f64) -> PyResult<()> {
        // Rounding must not wake it just before the time that it will compare with.
        with_step(self.owner, |step, _| {
            step.wake_at(Nanos((time * 1e9 + 1.0).ceil() as u64))
        })
    }
}
