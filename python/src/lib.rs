//! The native half of the `dryserve` Python package. `dryserve/_native.pyi` documents it.

#![cfg(feature = "extension")]

mod classes;
mod cluster;
mod commands;
mod exceptions;
mod hosted;
mod report;
mod signatures;
mod supervisor;
mod tables;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        cluster::Worker,
        commands::{built_in, call, canonical_key, main, settings_json},
        hosted::{PyBatcher, PyEngine, PySequence, PyStep},
        report::NativeReport,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
