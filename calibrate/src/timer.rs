//! Measures device time without making the host wait, in the manner of SGLang's `DeviceTimer`.

use std::collections::VecDeque;
use std::time::Duration;

use crate::Result;

/// A queue of device work in which moments can be marked. cudarc's `CudaStream` is one.
pub trait DeviceClock {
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
pub struct DeviceTimer<'a, C: DeviceClock, M, R> {
    clock: &'a C,
    intervals: VecDeque<QueuedInterval<C::Event, M>>,
    reporter: R,
}

/// A piece of work whose time has not been reported yet.
struct QueuedInterval<E, M> {
    start: E,
    end: E,
    metadata: M,
}

impl<'a, C: DeviceClock, M, R: FnMut(Duration, M)> DeviceTimer<'a, C, M, R> {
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
        let end = self.clock.record()?;
        self.intervals.push_back(QueuedInterval {
            start,
            end,
            metadata,
        });
        self.drain()?;
        Ok(outcome)
    }

    /// Reports the intervals before the first that is unfinished. It never waits.
    pub fn drain(&mut self) -> Result<()> {
        while let Some(oldest) = self.intervals.front()
            && self.clock.has_passed(&oldest.end)
        {
            self.report_oldest()?;
        }
        Ok(())
    }

    /// Waits for every interval, and reports it.
    pub fn flush(&mut self) -> Result<()> {
        while !self.intervals.is_empty() {
            self.report_oldest()?;
        }
        Ok(())
    }

    /// The intervals that are not yet reported.
    pub fn pending(&self) -> usize {
        self.intervals.len()
    }

    fn report_oldest(&mut self) -> Result<()> {
        if let Some(oldest) = self.intervals.pop_front() {
            let time = self.clock.between(&oldest.start, &oldest.end)?;
            (self.reporter)(time, oldest.metadata);
        }
        Ok(())
    }
}
