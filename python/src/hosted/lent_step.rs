//! The step that is being built, lent to Python for the length of one call.
//!
//! Python objects can outlive any borrow. So they hold only the id of their rank, and reach the
//! step through a thread-local that is set while their policy runs.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use dryserve::sim::{Invariant, Nanos, Sequence, Slot, Step};
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

/// Tells the ranks of all runs apart, so that one's objects cannot act on another's batch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct RankId(u64);

impl RankId {
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// All that a policy may know of a request. Its true output length is not here.
///
/// A request is one object for life. Times are in seconds. The attributes from `generated` on are
/// its progress, which can be read in `add`, `remove`, `prefilled` and `schedule`. Once it has
/// ended, they stay as they were just before.
#[pyclass(frozen, name = "Sequence", module = "dryserve")]
pub struct PySequence {
    pub(super) rank: RankId,
    pub(super) at_arrival: Sequence,
    /// Its last state, once its slot is no longer its own.
    pub(super) at_end: OnceLock<Sequence>,
    /// That of its class, or else that of `--slo`.
    pub(super) ttft_target: Option<Nanos>,
    pub(super) tpot_target: Option<Nanos>,
}

/// The Python objects of a rank's requests, by slot.
pub type RequestObjects = [Option<Py<PySequence>>];

pub fn request_object(
    py: Python<'_>,
    objects: &RequestObjects,
    slot: Slot,
) -> Option<Py<PySequence>> {
    let object = objects.get(slot.index())?.as_ref()?;
    Some(object.clone_ref(py))
}

struct LentStep<'a, 'step> {
    rank: RankId,
    step: &'a mut Step<'step>,
    objects: &'a RequestObjects,
}

/// Hides the lifetimes of a [`LentStep`], which a thread-local cannot name.
trait Loan {
    /// Calls `borrower`, unless the step is another rank's.
    fn open(&mut self, rank: RankId, borrower: &mut dyn FnMut(&mut Step<'_>, &RequestObjects));
}

impl Loan for LentStep<'_, '_> {
    fn open(&mut self, rank: RankId, borrower: &mut dyn FnMut(&mut Step<'_>, &RequestObjects)) {
        if rank == self.rank {
            borrower(self.step, self.objects);
        }
    }
}

scoped_tls_hkt::scoped_thread_local!(static mut LOAN: for<'a> &'a mut (dyn Loan + 'a));

/// Lets [`with_step`] reach `step` while `body` runs.
pub fn lend<T>(
    rank: RankId,
    step: &mut Step<'_>,
    objects: &RequestObjects,
    body: impl FnOnce() -> T,
) -> T {
    let mut lent = LentStep {
        rank,
        step,
        objects,
    };
    LOAN.set(&mut lent, body)
}

/// Does `operation` on the step of `rank`, which must be the one that is lent.
pub fn with_step<T>(
    rank: RankId,
    mut operation: impl FnMut(&mut Step<'_>, &RequestObjects) -> T,
) -> PyResult<T> {
    let mut result = None;
    if LOAN.is_set() {
        LOAN.with(|loan| {
            loan.open(rank, &mut |step, objects| {
                result = Some(operation(step, objects));
            });
        });
    }
    result.ok_or_else(out_of_reach)
}

/// Like [`with_step`], for one request. Naming one that has ended is a violation.
pub fn with_request<T: Default>(
    rank: RankId,
    request: &PySequence,
    mut operation: impl FnMut(&mut Step<'_>, Slot) -> T,
) -> PyResult<T> {
    if request.rank != rank {
        return Err(out_of_reach());
    }
    with_step(rank, |step, _| {
        if let Some(ended) = request.at_end.get() {
            let explanation = format!("request {} is used after it has ended", ended.id);
            step.fault(Invariant::LiveRequest, explanation);
            return T::default();
        }
        operation(step, request.at_arrival.slot)
    })
}

fn out_of_reach() -> PyErr {
    PyRuntimeError::new_err(
        "a step, a batcher and a request's progress can only be used by their own policy object, \
         within its add, remove, prefilled and schedule; keep state on `self`, not on the class",
    )
}
