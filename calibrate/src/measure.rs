//! How one piece of work is timed.

use std::time::Duration;

use dryserve_cost::DataSheet;
use dryserve_cost::fit::quantile;
use serde::{Deserialize, Serialize};

use crate::{Captured, Device, DeviceTimer, Library, Result, Work};

/// A graph should last this long, so that the events around it add nothing that matters.
const GRAPH_US: f64 = 1000.0;
/// But it has at most this many calls, about as many as a model has layers.
const MOST_CALLS: f64 = 32.0;
const WARM_UPS: usize = 2;
const SAMPLES: usize = 7;
/// Power management settles well within half of these, which is the part that is discarded.
const SUSTAINED_KERNEL_US: f64 = 4e6;
const SUSTAINED_STEP_US: f64 = 1.2e6;

/// A way of timing.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Method {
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
pub struct Job {
    /// How.
    pub method: Method,
    /// What.
    pub work: Work,
}

/// The time of one call of a job's work.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Measurement {
    /// The job.
    pub job: Job,
    /// Whose kernels ran.
    pub library: Library,
    /// The median of the samples.
    pub time_us: f64,
    /// Their interquartile range, as a percentage of that.
    pub spread_pct: f64,
    /// How many there were.
    pub samples: usize,
}

impl Job {
    /// Times it on `device`, which `gpu` describes.
    pub fn measure(self, device: &impl Device, gpu: &DataSheet) -> Result<Measurement> {
        let calls = self.calls(gpu);
        let captured = device.capture(&self.work, calls)?;
        let Captured { replay, reset, .. } = &captured;
        let intervals = match self.method {
            Method::Burst => {
                let all = intervals_us(device, WARM_UPS + SAMPLES, reset, replay)?;
                rest(device, &all);
                all[WARM_UPS..].to_vec()
            }
            Method::Sustained => {
                let is_step = matches!(self.work, Work::Step { .. });
                let length = if is_step {
                    SUSTAINED_STEP_US
                } else {
                    SUSTAINED_KERNEL_US
                };
                let once = intervals_us(device, WARM_UPS, || Ok(()), replay)?[WARM_UPS - 1];
                let half = ((length / 2.0 / once.max(GRAPH_US)) as usize).max(3);
                intervals_us(device, 2 * half, || Ok(()), replay)?.split_off(half)
            }
            Method::Published => {
                let replays = |count| move || (0..count).try_for_each(|_| replay());
                intervals_us(device, 1, || Ok(()), replays(3))?;
                let six = intervals_us(device, 1, || Ok(()), replays(6))?;
                rest(device, &six);
                vec![six[0] / 6.0]
            }
        };
        let at = |share| quantile(&intervals, share).unwrap_or(0.0).max(1e-3);
        Ok(Measurement {
            job: self,
            library: captured.library,
            time_us: (1e3 * at(0.5) / f64::from(calls)).ceil() / 1e3,
            spread_pct: (1e4 * (at(0.75) - at(0.25)) / at(0.5)).round() / 100.0,
            samples: intervals.len(),
        })
    }

    /// The calls in one replay.
    fn calls(self, gpu: &DataSheet) -> u32 {
        match (self.method, self.work) {
            (Method::Published, Work::Gemm { .. }) => 6,
            (Method::Published, _) | (_, Work::Step { .. }) => 1,
            // So many that the host's head start is used up, and its own pace is what is timed.
            (_, Work::Launch | Work::GraphReplay) => 4096,
            (_, Work::Read { .. } | Work::Upload { .. } | Work::Download { .. }) => 8,
            (_, work) => {
                let timing = work.row(1.0).and_then(|row| row.timing().ok());
                let least_us = timing.map_or(0.0, |timing| timing.call.roofline_us(gpu));
                (GRAPH_US / least_us).ceil().min(MOST_CALLS) as u32
            }
        }
    }
}

/// Times `count` runs of `work`, with `before` queued outside each interval.
fn intervals_us(
    device: &impl Device,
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
fn rest(device: &impl Device, busy_us: &[f64]) {
    device.rest(Duration::from_micros(busy_us.iter().sum::<f64>() as u64));
}
