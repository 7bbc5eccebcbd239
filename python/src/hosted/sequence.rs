//! A request as a Python policy holds it: one object for life, whose progress is always current.

use std::sync::OnceLock;

use dryserve::policies::Traffic;
use dryserve::sim::{Nanos, Sequence, Status};
use pyo3::prelude::*;

use super::lent_step::{PySequence, RankId, with_step};

impl PySequence {
    pub(super) fn new(rank: RankId, sequence: &Sequence, traffic: &Traffic) -> Self {
        Self {
            rank,
            at_arrival: *sequence,
            at_end: OnceLock::new(),
            ttft_target: unless_never(sequence.ttft_target).or(traffic.ttft_target),
            tpot_target: unless_never(sequence.tpot_target).or(traffic.tpot_target),
        }
    }

    /// Reads its state in the lent step, or its last state if it has ended.
    fn progress<T>(&self, read: impl Fn(&Sequence) -> T) -> PyResult<T> {
        match self.at_end.get() {
            Some(last) => Ok(read(last)),
            None => with_step(self.rank, |step, _| read(&step[self.at_arrival.slot])),
        }
    }
}

fn unless_never(time: Nanos) -> Option<Nanos> {
    (time != Nanos::NEVER).then_some(time)
}

#[pymethods]
impl PySequence {
    /// Its row in `Run.requests`, counted from 0.
    #[getter]
    fn id(&self) -> u32 {
        self.at_arrival.id
    }

    /// The tokens of its prompt.
    #[getter]
    fn prompt_len(&self) -> u32 {
        self.at_arrival.prompt_len
    }

    /// The output limit that it declared, or the load's longest if the load declares none.
    #[getter]
    fn max_tokens(&self) -> u32 {
        self.at_arrival.max_tokens
    }

    /// The number of the tenant that sent it, for fairness between tenants.
    #[getter]
    fn tenant(&self) -> u16 {
        self.at_arrival.tenant
    }

    /// Lower is more urgent.
    #[getter]
    fn priority(&self) -> i32 {
        self.at_arrival.priority
    }

    /// Its place in the order of arrival at this replica.
    #[getter]
    fn order(&self) -> u32 {
        self.at_arrival.order
    }

    /// When its client sent it.
    #[getter]
    fn sent(&self) -> f64 {
        self.at_arrival.sent.as_secs()
    }

    /// The TTFT target of its class, or else the loosest that `slo` sets.
    #[getter]
    fn ttft_target(&self) -> Option<f64> {
        self.ttft_target.map(Nanos::as_secs)
    }

    /// The TPOT target of its class, or else the loosest that `slo` sets.
    #[getter]
    fn tpot_target(&self) -> Option<f64> {
        self.tpot_target.map(Nanos::as_secs)
    }

    /// Output tokens delivered so far.
    #[getter]
    fn generated(&self) -> PyResult<u32> {
        self.progress(|now| now.generated)
    }

    /// Tokens that are in the KV cache or scheduled to be.
    #[getter]
    fn computed(&self) -> PyResult<u32> {
        self.progress(|now| now.computed)
    }

    /// The part of `computed` that is in batches whose results are not yet applied.
    #[getter]
    fn in_flight(&self) -> PyResult<u32> {
        self.progress(|now| now.in_flight)
    }

    /// Its prompt and its output so far.
    #[getter]
    fn tokens(&self) -> PyResult<u32> {
        self.progress(|now| now.tokens())
    }

    /// Tokens that are known or promised, and not yet scheduled.
    #[getter]
    fn pending(&self) -> PyResult<u32> {
        self.progress(|now| now.pending())
    }

    /// Output tokens that its limit still allows.
    #[getter]
    fn remaining(&self) -> PyResult<u32> {
        self.progress(|now| now.remaining())
    }

    /// When its first output token came, if it has.
    #[getter]
    fn first_token(&self) -> PyResult<Option<f64>> {
        self.progress(|now| unless_never(now.first_token).map(Nanos::as_secs))
    }

    /// Whether it holds pages.
    #[getter]
    fn is_running(&self) -> PyResult<bool> {
        self.progress(|now| now.status.is_running())
    }

    /// Where it stands. A request that is "new" or "preempted" is waiting.
    #[getter]
    fn status(&self) -> PyResult<&'static str> {
        self.progress(|now| match now.status {
            Status::New => "new",
            Status::Preempted => "preempted",
            Status::Prefilling => "prefilling",
            Status::Decoding => "decoding",
            Status::Finished => "finished",
        })
    }

    fn __repr__(&self) -> String {
        let request = &self.at_arrival;
        format!(
            "Sequence(id={}, prompt_len={}, max_tokens={})",
            request.id, request.prompt_len, request.max_tokens
        )
    }
}
