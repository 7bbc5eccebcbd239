//! `--rate-scale` and `--rate-pattern`, which both move arrivals in time.

use dryserve_sim::Nanos;

use crate::edit::{last_start, retime};
use crate::error::require;
use crate::{BuiltWorkload, Error, WorkloadOptions};

const DAY_S: f64 = 86_400.0;
/// A mean rate within this share of the one that was asked for needs no note.
const RATE_TOLERANCE: f64 = 0.01;

/// Makes a pattern with no `--rate-period` span a run of `span_s`. In a longer run it is a day's.
pub(crate) fn fit_period(options: &mut WorkloadOptions, span_s: f64) {
    if !options.rate_pattern.is_empty() && span_s > 0.0 {
        options.rate_period.get_or_insert(span_s.min(DAY_S));
    }
}

/// Moves the arrivals as both flags say. The period that it used goes into `options`.
pub(crate) fn apply(built: &mut BuiltWorkload, options: &mut WorkloadOptions) -> Result<(), Error> {
    if options.rate_scale.is_none() && options.rate_pattern.is_empty() {
        return Ok(());
    }
    let own_span_s = last_start(&built.workload).as_secs();
    require!(
        own_span_s > 0.0,
        "--rate-scale and --rate-pattern need requests that arrive over time, and these start \
         all at once: give a --request-rate"
    );
    let flat_span_s = own_span_s / options.rate_scale.unwrap_or(1.0);
    fit_period(options, flat_span_s);
    let warp = TimeWarp::new(options);
    retime(&mut built.workload, |time| {
        Nanos::from_secs(warp.run_time_s(time.as_secs()))
    });

    let run_s = options
        .duration
        .unwrap_or(last_start(&built.workload).as_secs());
    let is_one_period = options.duration.is_none() && flat_span_s == warp.period_s;
    let share_of_rate = warp.load_time_s(run_s) / warp.scale / run_s;
    if !is_one_period && (share_of_rate - 1.0).abs() > RATE_TOLERANCE {
        let mean_rate = built.workload.requests.len() as f64 / run_s;
        built.notes.push(format!(
            "the run ends after {run_s:.0} s, partway through a --rate-period of {:.0} s, so its \
             mean rate is {mean_rate:.2} requests/s, not {:.2}",
            warp.period_s,
            mean_rate / share_of_rate
        ));
    }
    Ok(())
}

/// The map between a load's own clock and the run's, under `--rate-scale` and `--rate-pattern`.
pub(crate) struct TimeWarp {
    scale: f64,
    period_s: f64,
    /// The share of a period's load that is sent before each of its parts, and a final 1.
    sent_before: Vec<f64>,
}

impl TimeWarp {
    pub(crate) fn new(options: &WorkloadOptions) -> Self {
        let weights = if options.rate_pattern.is_empty() {
            &[1.0]
        } else {
            &options.rate_pattern[..]
        };
        let mut sums = vec![0.0];
        let mut total = 0.0;
        for weight in weights {
            total += weight;
            sums.push(total);
        }
        Self {
            scale: options.rate_scale.unwrap_or(1.0),
            period_s: options.rate_period.unwrap_or(DAY_S),
            sent_before: sums.iter().map(|sum| sum / total).collect(),
        }
    }

    fn parts(&self) -> f64 {
        (self.sent_before.len() - 1) as f64
    }

    /// When in the run the load reaches its own time `own_s`.
    fn run_time_s(&self, own_s: f64) -> f64 {
        let periods = own_s / self.scale / self.period_s;
        // The end of a period's load belongs to that period, even if a lull follows it.
        let whole = (periods.ceil() - 1.0).max(0.0);
        let share = (periods - whole).clamp(f64::MIN_POSITIVE, 1.0);
        let part = self.sent_before.partition_point(|&sent| sent < share) - 1;
        let within = (share - self.sent_before[part])
            / (self.sent_before[part + 1] - self.sent_before[part]);
        (whole + (part as f64 + within) / self.parts()) * self.period_s
    }

    /// How much of its own time the load has played by `run_s` in the run.
    pub(crate) fn load_time_s(&self, run_s: f64) -> f64 {
        let periods = run_s / self.period_s;
        let parts = periods.fract() * self.parts();
        let part = (parts as usize).min(self.sent_before.len() - 2);
        let within = (parts - part as f64) * (self.sent_before[part + 1] - self.sent_before[part]);
        (periods.floor() + self.sent_before[part] + within) * self.period_s * self.scale
    }
}
