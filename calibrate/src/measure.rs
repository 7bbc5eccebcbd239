//! How one piece of work is timed.

use std::time::Duration;

use dryserve_cost::DataSheet;
use dryserve_sim::quantile::quantile;
use serde::{Deserialize, Serialize};

use crate::{Captured, DeviceTimer, Library, Result, TimedDevice, Work};

/// A graph should last this long, so that the events around it add nothing that matters.
const GRAPH_US: f64 = 1000.0;
/// But it has at most this many calls, about as many as a model has layers.
const MAX_CALLS: f64 = 32.0;
const WARM_UPS: usize = 2;
const SAMPLES: usize = 7;
/// Power management settles well within half of these, which is the part that is discarded.
const SUSTAINED_KERNEL_US: f64 = 4e6;
const SUSTAINED_STEP_US: f64 = 1.2e6;
/// The replays with which NVIDIA's operator tables were timed.
const PUBLISHED_WARM_UPS: u32 = 3;
const PUBLISHED_REPLAYS: u32 = 6;

/// A way of timing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TimingMethod {
    /// A few replays with a cold L2 cache, and then a rest. Profiles are fitted to these.
    Burst,
    /// Replays without a break, until the card's power limit has had its effect.
    Sustained,
    /// As NVIDIA's operator tables were timed: 3 warm-ups and the mean of 6 replays, with a warm
    /// cache. A GEMM cycles through 6 copies of its weights.
    Published,
}

/// Some work, and how to time it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TimingJob {
    /// The same work takes different times by different methods.
    pub method: TimingMethod,
    /// The kernel and its shape.
    pub work: Work,
}

/// The time of one call of a job's work.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Measurement {
    /// What was timed, and how.
    pub job: TimingJob,
    /// Whose kernels ran.
    pub library: Library,
    /// The median of the samples.
    pub time_us: f64,
    /// Their interquartile range, as a percentage of that.
    pub spread_pct: f64,
    /// The number of timed replays, without the warm-ups.
    pub samples: usize,
}

impl TimingJob {
    /// Times it on `device`, which `gpu` describes.
    pub fn measure(self, device: &impl TimedDevice, gpu: &DataSheet) -> Result<Measurement> {
        let calls = self.calls(gpu);
        let captured = device.capture(&self.work, calls)?;
        let samples_us = match self.method {
            TimingMethod::Burst => time_burst(device, &captured)?,
            TimingMethod::Sustained => {
                let length_us = match self.work {
                    Work::Step { .. } => SUSTAINED_STEP_US,
                    _ => SUSTAINED_KERNEL_US,
                };
                time_sustained(device, &captured, length_us)?
            }
            TimingMethod::Published => vec![time_as_published(device, &captured)?],
        };
        let quantile_us = |share| quantile(&samples_us, share).unwrap_or(0.0).max(1e-3);
        let median_us = quantile_us(0.5);
        let interquartile_us = quantile_us(0.75) - quantile_us(0.25);
        Ok(Measurement {
            job: self,
            library: captured.library,
            time_us: (1e3 * median_us / f64::from(calls)).ceil() / 1e3,
            spread_pct: (1e4 * interquartile_us / median_us).round() / 100.0,
            samples: samples_us.len(),
        })
    }

    /// The calls in one replay.
    fn calls(self, gpu: &DataSheet) -> u32 {
        match (self.method, self.work) {
            (TimingMethod::Published, Work::Gemm { .. }) => 6,
            (TimingMethod::Published, _) | (_, Work::Step { .. }) => 1,
            // So many that the host's head start is used up, and its own pace is what is timed.
            (_, Work::Launch | Work::GraphReplay) => 4096,
            (_, Work::Read { .. } | Work::Upload { .. } | Work::Download { .. }) => 8,
            (_, work) => {
                let timing = work.row(1.0).and_then(|row| row.timing().ok());
                let least_us = timing.map_or(0.0, |timing| timing.call.roofline_us(gpu));
                (GRAPH_US / least_us).ceil().min(MAX_CALLS) as u32
            }
        }
    }
}

/// The times of a few replays, each from a cold L2 cache.
fn time_burst(device: &impl TimedDevice, captured: &Captured) -> Result<Vec<f64>> {
    let mut times_us = intervals_us(
        device,
        WARM_UPS + SAMPLES,
        &captured.reset,
        &captured.replay,
    )?;
    rest(device, &times_us);
    Ok(times_us.split_off(WARM_UPS))
}

/// Replays without a break for about `length_us`, and returns the times of the second half.
fn time_sustained(
    device: &impl TimedDevice,
    captured: &Captured,
    length_us: f64,
) -> Result<Vec<f64>> {
    let warm_ups_us = intervals_us(device, WARM_UPS, || Ok(()), &captured.replay)?;
    let replay_us = warm_ups_us[WARM_UPS - 1].max(GRAPH_US);
    let half = ((length_us / 2.0 / replay_us) as usize).max(3);
    let mut times_us = intervals_us(device, 2 * half, || Ok(()), &captured.replay)?;
    Ok(times_us.split_off(half))
}

/// The mean time of a replay, from one interval around all of them.
fn time_as_published(device: &impl TimedDevice, captured: &Captured) -> Result<f64> {
    let replay_times = |count: u32| {
        for _ in 0..count {
            (captured.replay)()?;
        }
        Ok(())
    };
    intervals_us(device, 1, || Ok(()), || replay_times(PUBLISHED_WARM_UPS))?;
    let total_us = intervals_us(device, 1, || Ok(()), || replay_times(PUBLISHED_REPLAYS))?;
    rest(device, &total_us);
    Ok(total_us[0] / f64::from(PUBLISHED_REPLAYS))
}

/// Times `count` runs of `work`, with `before` queued outside each interval.
fn intervals_us(
    device: &impl TimedDevice,
    count: usize,
    before: impl Fn() -> Result<()>,
    work: impl Fn() -> Result<()>,
) -> Result<Vec<f64>> {
    let mut times = Vec::new();
    let report = |time: Duration, ()| times.push(time.as_nanos() as f64 / 1e3);
    let mut timer = DeviceTimer::new(device.clock(), report);
    for _ in 0..count {
        before()?;
        timer.wrap((), &work)??;
    }
    timer.flush()?;
    Ok(times)
}

/// Idles for as long as the device was busy, so that the next burst starts at full clocks too.
fn rest(device: &impl TimedDevice, busy_us: &[f64]) {
    device.rest(Duration::from_micros(busy_us.iter().sum::<f64>() as u64));
}
