//! When requests are sent. Follow-ups keep their think times throughout.

use dryserve_sim::random::stream;
use dryserve_sim::{Nanos, Workload};
use rand::Rng;
use rand_distr::Gamma;

use crate::edit::{last_start, retime};
use crate::error::require;
use crate::limits::MAX_SPAN;
use crate::{Error, RampStrategy, WorkloadOptions};

/// Gives a workload, sorted by start, the arrivals that `options` ask for.
pub(crate) fn pace(
    workload: &mut Workload,
    options: &WorkloadOptions,
    seed: u64,
) -> Result<(), Error> {
    let finite_rate = options.request_rate.filter(|rate| rate.is_finite());
    if finite_rate.is_some() || options.is_ramp() {
        if options.burstiness.is_some() || last_start(workload) == Nanos::ZERO {
            draw_gaps(workload, options.burstiness.unwrap_or(1.0), seed);
        }
    } else {
        // vLLM's default goes with any rate.
        require!(
            options.burstiness.is_none_or(|shape| shape == 1.0),
            "--burstiness needs a finite --request-rate"
        );
        if options.request_rate.is_some() {
            retime(workload, |_| Nanos::ZERO);
        }
    }
    if let Some(rate) = finite_rate {
        let (from, to) = (last_start(workload).as_secs(), workload.requests.len() as f64 / rate);
        retime(workload, |time| Nanos::from_secs(time.as_secs() / from * to));
    }
    if let (Some(first), Some(last)) = (options.ramp_up_start_rps, options.ramp_up_end_rps) {
        ramp(workload, options.ramp_up_strategy.unwrap_or(RampStrategy::Linear), first, last);
    }
    if options.rate_scale.is_some() || !options.rate_pattern.is_empty() {
        require!(
            last_start(workload) > Nanos::ZERO,
            "--rate-scale and --rate-pattern need requests that arrive over time, and these start \
             all at once: give a --request-rate"
        );
        let warp = Warp::new(options);
        retime(workload, |time| Nanos::from_secs(warp.to_run(time.as_secs())));
    }
    require!(
        last_start(workload) <= MAX_SPAN,
        "at this rate the requests take more than ten years: raise the rate or send fewer"
    );
    Ok(())
}

/// Spaces the requests by gamma-distributed gaps with a mean of one second.
fn draw_gaps(workload: &mut Workload, shape: f64, seed: u64) {
    let gamma = Gamma::new(shape, 1.0 / shape).ok().filter(|_| shape.is_finite());
    let mut rng = stream(seed, "arrivals");
    let mut now = Nanos(1);
    retime(workload, |_| {
        now += Nanos::from_secs(gamma.map_or(1.0, |gamma| rng.sample(gamma)));
        now
    });
}

/// Stretches each gap so that the rate moves from `first` to `last` over the requests.
fn ramp(workload: &mut Workload, strategy: RampStrategy, first: f64, last: f64) {
    let starts = workload.requests.iter().filter(|request| !request.follow_up).count();
    let own_rate = workload.requests.len() as f64 / last_start(workload).as_secs();
    let (mut index, mut previous, mut now) = (0.0, Nanos::ZERO, 0.0);
    retime(workload, |time| {
        let progress = index / (starts - 1).max(1) as f64;
        let rate = match strategy {
            RampStrategy::Linear => first + (last - first) * progress,
            RampStrategy::Exponential => first * libm::pow(last / first, progress),
        };
        now += (time - previous).as_secs() * own_rate / rate;
        (index, previous) = (index + 1.0, time);
        Nanos::from_secs(now)
    });
}

/// The map between a load's own clock and the run's, under `--rate-scale` and `--rate-pattern`.
pub(crate) struct Warp {
    scale: f64,
    period_s: f64,
    /// The share of a period's load that is sent before each of its parts, and a final 1.
    sent: Vec<f64>,
}

impl Warp {
    pub(crate) fn new(options: &WorkloadOptions) -> Self {
        let weights =
            if options.rate_pattern.is_empty() { &[1.0] } else { &options.rate_pattern[..] };
        let mut sums = vec![0.0];
        weights.iter().for_each(|weight| sums.push(sums[sums.len() - 1] + weight));
        Self {
            scale: options.rate_scale.unwrap_or(1.0),
            period_s: options.rate_period.unwrap_or(86_400.0),
            sent: sums.iter().map(|sum| sum / sums[weights.len()]).collect(),
        }
    }

    fn parts(&self) -> f64 {
        (self.sent.len() - 1) as f64
    }

    /// When in the run the load reaches its own time `own_s`.
    fn to_run(&self, own_s: f64) -> f64 {
        let periods = own_s / self.scale / self.period_s;
        // The end of a period's load belongs to that period, even if a lull follows it.
        let whole = (periods.ceil() - 1.0).max(0.0);
        let share = (periods - whole).clamp(f64::MIN_POSITIVE, 1.0);
        let part = self.sent.partition_point(|&sent| sent < share) - 1;
        let within = (share - self.sent[part]) / (self.sent[part + 1] - self.sent[part]);
        (whole + (part as f64 + within) / self.parts()) * self.period_s
    }

    /// How much of its own time the load has played by `run_s` in the run.
    pub(crate) fn to_own(&self, run_s: f64) -> f64 {
        let periods = run_s / self.period_s;
        let parts = periods.fract() * self.parts();
        let part = (parts as usize).min(self.sent.len() - 2);
        let within = (parts - part as f64) * (self.sent[part + 1] - self.sent[part]);
        (periods.floor() + self.sent[part] + within) * self.period_s * self.scale
    }
}
