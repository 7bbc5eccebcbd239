//! Takes the place of the `cuda` module when that feature is off, so that callers need no `cfg`.

use std::time::Duration;

use crate::{Captured, Card, DeviceClock, Error, Result, TimedDevice, Work};

/// A GPU, which a build without the `cuda` feature can never open.
pub enum Gpu {}

impl Gpu {
    /// Always fails, and says how to get a build that can time kernels.
    pub fn open(_gpus: u32) -> Result<Self> {
        let problem = "cannot time kernels, because dryserve was built without its `cuda` feature. \
                       Build it with `--features cuda`, or fit a profile to --timings \
                       or to --results";
        Err(Error::Missing(problem.into()))
    }

    /// The number of GPUs that collectives can use.
    pub fn gpus(&self) -> u32 {
        match *self {}
    }

    /// Where a library could not be used and why, a sentence each.
    pub fn notes(&self) -> Vec<String> {
        match *self {}
    }
}

impl TimedDevice for Gpu {
    type Clock = Self;

    fn clock(&self) -> &Self {
        self
    }

    fn card(&self) -> &Card {
        match *self {}
    }

    fn capture(&self, _work: &Work, _calls: u32) -> Result<Captured<'_>> {
        match *self {}
    }
}

impl DeviceClock for Gpu {
    type Event = ();

    fn record(&self) -> Result<()> {
        match *self {}
    }

    fn has_passed(&self, _event: &()) -> bool {
        match *self {}
    }

    fn between(&self, _start: &(), _end: &()) -> Result<Duration> {
        match *self {}
    }
}

#[test]
fn opening_a_gpu_names_the_missing_feature() {
    let Err(error) = Gpu::open(1);
    assert!(error.to_string().contains("--features cuda"), "{error}");
}
