//! Measures device time without making the host wait, in the manner of SGLang's `DeviceTimer`.

use std::collections::VecDeque;
use std::time::Duration;

use crate::Result;

/// A queue of device work in which moments can be marked. cudarc's `CudaStream` is one.
pub trait Clock {
    /// A mark in the queue.
    type Event;

    /// Marks the end of what is queued so far.
    fn record(&self) -> Result<Self::Event>;

    /// Whether the device has passed `event`. It never waits.
    fn has_passed(&self, event: &Self::Event) -> bool;

    /// The time between two events. It waits until the device has passed both.
    fn between(&self, start: &Self::Event, end: &Self::Event) -> Result<Duration>;
}

/// Times pieces of work by pairs of events, and reports each with its metadata, in order.
///
/// An interval includes any gaps in which the device waits for the host. Intervals that are still
/// queued when the timer is dropped are not reported, so end with [`flush`](Self::flush).
///
/// ```no_run
/// # #[cfg(feature = "cuda")] {
/// use dryserve_calibrate::{DeviceTimer, cudarc::driver::CudaContext};
///
/// let stream = CudaContext::new(0)?.new_stream()?;
/// let mut timer = DeviceTimer::new(&*stream, |time, phase| println!("{phase}: {time:?}"));
/// timer.wrap("decode", || { /* launch kernels on the stream */ })?;
/// timer.flush()?;
/// # }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct DeviceTimer<'a, C: Clock, M, R> {
    clock: &'a C,
    intervals: VecDeque<(C::Event, C::Event, M)>,
    reporter: R,
}

impl<'a, C: Clock, M, R: FnMut(Duration, M)> DeviceTimer<'a, C, M, R> {
    /// A timer of the work that is queued on `clock`.
    pub fn new(clock: &'a C, reporter: R) -> Self {
        Self {
            clock,
            intervals: VecDeque::new(),
            reporter,
        }
    }

    /// Times what `work` queues, even if it then fails, and [drains](Self::drain).
    pub fn wrap<T>(&mut self, metadata: M, work: impl FnOnce() -> T) -> Result<T> {
        let start = self.clock.record()?;
        let outcome = work();
        self.intervals
            .push_back((start, self.clock.record()?, metadata));
        self.drain().map(|()| outcome)
    }

    /// Reports the intervals before the first that is unfinished. It never waits.
    pub fn drain(&mut self) -> Result<()> {
        while self
            .intervals
            .front()
            .is_some_and(|(_, end, _)| self.clock.has_passed(end))
        {
            self.report_oldest()?;
        }
        Ok(())
    }

    /// Waits for every interval, and reports it.
    pub fn flush(&mut self) -> Result<()> {
        (0..self.pending()).try_for_each(|_| self.report_oldest())
    }

    /// The intervals that are not yet reported.
    pub fn pending(&self) -> usize {
        self.intervals.len()
    }

    fn report_oldest(&mut self) -> Result<()> {
        if let Some((start, end, metadata)) = self.intervals.pop_front() {
            (self.reporter)(self.clock.between(&start, &end)?, metadata);
        }
        Ok(())
    }
}
