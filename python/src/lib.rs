//! The native half of the `dryserve` Python package. `dryserve/_native.pyi` documents it.

#![cfg(feature = "extension")]

mod answer;
mod cluster;
mod commands;
mod hosted;
mod served;
mod session;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        answer::Answer,
        cluster::Worker,
        commands::{built_in, call, main},
        hosted::{Batcher, Engine, Sequence, Step},
        served::Served,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
