//! What all the writers share.

use std::io::{self, Write};

use dryserve_reports::Summary;
use dryserve_sim::{Observer, RunResult, Workload};

/// An observer that writes a file. Its writer should be buffered.
pub trait Export: Observer {
    /// Writes what is left once the run has ended, and returns the first error of all its writing.
    fn finish(self: Box<Self>, run: Finished<'_>) -> io::Result<()>;
}

/// A run that has ended.
#[derive(Debug, Clone, Copy)]
pub struct Finished<'a> {
    /// The requests that were sent.
    pub workload: &'a Workload,
    /// Its raw results.
    pub result: &'a RunResult,
    /// Its figures.
    pub summary: &'a Summary,
}

/// A writer for an observer, which has no way to fail: it keeps the first error for later.
#[derive(Debug)]
pub(super) struct FallibleSink<W>(io::Result<W>);

impl<W: Write> FallibleSink<W> {
    pub fn new(out: W) -> Self {
        Self(Ok(out))
    }

    /// Runs `write`, unless an earlier one failed.
    pub fn write(&mut self, write: impl FnOnce(&mut W) -> io::Result<()>) {
        if let Ok(out) = &mut self.0
            && let Err(error) = write(out)
        {
            self.0 = Err(error);
        }
    }

    /// Whether a write has failed, so that the run may as well stop.
    pub fn has_failed(&self) -> bool {
        self.0.is_err()
    }

    /// The first error, if there was one.
    pub fn finish(self) -> io::Result<()> {
        self.0.map(drop)
    }
}

/// The entry of `table` at `index`, which is made if it is missing.
pub(super) fn entry<T: Default>(table: &mut Vec<T>, index: usize) -> &mut T {
    if table.len() <= index {
        table.resize_with(index + 1, T::default);
    }
    &mut table[index]
}
