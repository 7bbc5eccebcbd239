//! When requests are sent. Follow-ups keep their think times throughout.

use dryserve_sim::random::stream;
use dryserve_sim::{Nanos, Workload};
use rand::Rng;
use rand_distr::Gamma;

use crate::edit::{last_start, retime, start_count, starts_mut};
use crate::error::require;
use crate::{Error, RampStrategy, WorkloadOptions};

/// Gives a workload, sorted by start, the rate or ramp that `options` ask for. Returns whether the
/// gaps were drawn at random.
pub(crate) fn pace(
    workload: &mut Workload,
    options: &WorkloadOptions,
    seed: u64,
) -> Result<bool, Error> {
    let mut is_random = false;
    let finite_rate = options.request_rate.filter(|rate| rate.is_finite());
    if finite_rate.is_some() || options.is_ramp() {
        if options.burstiness.is_some() || last_start(workload) == Nanos::ZERO {
            let shape = options.burstiness.unwrap_or(1.0);
            draw_gaps(workload, shape, seed);
            is_random = shape.is_finite();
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
        let span_s = last_start(workload).as_secs();
        let wanted_span_s = workload.requests.len() as f64 / rate;
        retime(workload, |time| {
            Nanos::from_secs(time.as_secs() / span_s * wanted_span_s)
        });
    }
    if let (Some(first), Some(last)) = (options.ramp_up_start_rps, options.ramp_up_end_rps) {
        let strategy = options.ramp_up_strategy.unwrap_or(RampStrategy::Linear);
        ramp(workload, strategy, first, last);
    }
    Ok(is_random)
}

/// Spaces the requests by gamma-distributed gaps with a mean of one second. An infinite `shape` spaces
/// them evenly.
fn draw_gaps(workload: &mut Workload, shape: f64, seed: u64) {
    let gamma = Gamma::new(shape, 1.0 / shape)
        .ok()
        .filter(|_| shape.is_finite());
    let mut rng = stream(seed, "arrivals");
    let mut now = Nanos(1);
    for request in starts_mut(workload) {
        let gap_s = gamma.map_or(1.0, |gamma| rng.sample(gamma));
        now += Nanos::from_secs(gap_s);
        request.arrival = now;
    }
}

/// Stretches each gap so that the rate moves from `first` to `last` over the requests.
fn ramp(workload: &mut Workload, strategy: RampStrategy, first: f64, last: f64) {
    let starts = start_count(workload);
    let own_rate = workload.requests.len() as f64 / last_start(workload).as_secs();
    let mut previous_arrival = Nanos::ZERO;
    let mut now_s = 0.0;
    for (index, request) in starts_mut(workload).enumerate() {
        let progress = index as f64 / (starts - 1).max(1) as f64;
        let rate = match strategy {
            RampStrategy::Linear => first + (last - first) * progress,
            RampStrategy::Exponential => first * libm::pow(last / first, progress),
        };
        now_s += (request.arrival - previous_arrival).as_secs() * own_rate / rate;
        previous_arrival = request.arrival;
        request.arrival = Nanos::from_secs(now_s);
    }
}
