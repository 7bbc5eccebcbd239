//! A request as a Python policy holds it: one object for life, whose progress is always current.

use std::sync::OnceLock;

use dryserve::sim::{self, Nanos, Status};
use pyo3::prelude::*;

use super::engine::Owner;
use super::step::with_step;

#[pyclass(frozen, module = "dryserve")]
pub struct Sequence {
    pub(super) owner: Owner,
    pub(super) at_arrival: sim::Sequence,
    /// Its last state, once its slot is no longer its own.
    pub(super) at_end: OnceLock<sim::Sequence>,
}

impl Sequence {
    fn read<T>(&self, field: impl FnOnce(&sim::Sequence) -> T) -> PyResult<T> {
        match self.at_end.get() {
            Some(last) => Ok(field(last)),
            None => with_step(self.owner, |step, _| field(&step[self.at_arrival.slot])),
        }
    }
}

fn seconds(time: Nanos) -> Option<f64> {
    (time != Nanos::NEVER).then(|| time.as_secs())
}

/// Declares the attributes that are fixed at arrival, and those that are read from the step.
macro_rules! attributes {
    (
        |$s:ident|
        fixed { $($fixed:ident: $fixed_type:ty = $fixed_value:expr,)* }
        live { $($live:ident: $live_type:ty = $live_value:expr,)* }
    ) => {
        #[pymethods]
        impl Sequence {
            $(#[getter]
            fn $fixed(&self) -> $fixed_type {
                let $s = &self.at_arrival;
                $fixed_value
            })*

            $(#[getter]
            fn $live(&self) -> PyResult<$live_type> {
                self.read(|$s| $live_value)
            })*

            fn __repr__(&self) -> String {
                let sim::Sequence { id, prompt_len, max_tokens, .. } = self.at_arrival;
                format!("Sequence(id={id}, prompt_len={prompt_len}, max_tokens={max_tokens})")
            }
        }
    };
}

attributes! {
    |sequence|
    fixed {
        id: u32 = sequence.id,
        prompt_len: u32 = sequence.prompt_len,
        max_tokens: u32 = sequence.max_tokens,
        tenant: u16 = sequence.tenant,
        priority: i32 = sequence.priority,
        order: u32 = sequence.order,
        sent: f64 = sequence.sent.as_secs(),
        ttft_target: Option<f64> = seconds(sequence.ttft_target),
        tpot_target: Option<f64> = seconds(sequence.tpot_target),
    }
    live {
        generated: u32 = sequence.generated,
        computed: u32 = sequence.computed,
        in_flight: u32 = sequence.in_flight,
        tokens: u32 = sequence.tokens(),
        pending: u32 = sequence.pending(),
        remaining: u32 = sequence.remaining(),
        first_token: Option<f64> = seconds(sequence.first_token),
        is_running: bool = sequence.status.is_running(),
        status: &'static str = match sequence.status {
            Status::New => "new",
            Status::Preempted => "preempted",
            Status::Prefilling => "prefilling",
            Status::Decoding => "decoding",
            Status::Finished => "finished",
        },
    }
}
