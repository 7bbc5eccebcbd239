//! What every part of the CUDA code uses.

use std::fmt::Debug;

use cudarc::driver::DriverError;

use crate::Error;

/// An address in device memory.
pub(super) type Address = u64;

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        failed("the CUDA driver", error.0)
    }
}

pub(super) fn failed(library: &str, status: impl Debug) -> Error {
    Error::Cuda(format!("{library} failed with {status:?}"))
}

/// Spells out a version that is packed as MMmmpp.
pub(super) fn dotted(version: usize) -> String {
    let major = version / 10_000;
    let minor = version / 100 % 100;
    let patch = version % 100;
    format!("{major}.{minor}.{patch}")
}
