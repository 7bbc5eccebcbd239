//! The highest rate that a fleet sustains.
//!
//! A short run can look well at a rate that its fleet could not keep up. So the rate is also held
//! under the fleet's throughput when it is sent all its requests at once.

use dryserve_workloads::WorkloadOptions;
use serde::Serialize;

use super::Lab;
use crate::jobs::Job;
use crate::{Error, Scenario, Slowdown};

/// The search ends once it has the rate to within this factor.
const PRECISION: f64 = 1.01;
/// It looks no further than this factor from where it starts.
const RANGE: f64 = 1024.0;
/// The requests for each replica, and in all, that make a full batch last.
const SATURATING: (u32, u32) = (2000, 50_000);
/// A load with this many requests shows a steady state even when it is sped up.
const LASTING: f64 = 20_000.0;

/// The most that a fleet sustains.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct MaxRate {
    /// Requests a second.
    pub request_rate: f64,
    /// The same as a multiple of the workload's own rate.
    pub factor: f64,
    /// Whether it is the fleet's full throughput that sets it, rather than a target.
    pub saturated: bool,
    /// That throughput in requests a second, if the load can be sent all at once.
    pub full_throughput: Option<f64>,
}

/// The highest factor that is known to pass, and the lowest that is known not to.
struct Bracket {
    passes: Option<f64>,
    misses: Option<f64>,
    full: Option<f64>,
}

impl Bracket {
    fn next(&self, least: f64) -> Option<f64> {
        let factor = match (self.passes, self.misses) {
            (Some(passes), Some(misses)) if misses <= passes * PRECISION => return None,
            (Some(passes), Some(misses)) => (passes * misses).sqrt(),
            (Some(passes), None) => Some(passes * 2.0).filter(|&factor| factor <= RANGE)?,
            (None, Some(misses)) => Some(misses / 2.0)
                .filter(|&factor| factor >= least.max(self.full.unwrap_or(1.0) / RANGE))?,
            (None, None) => 1.0,
        };
        Some(rounded(factor, 4))
    }
}

/// The highest rate of each fleet, or `None` if none is low enough. `passes` says whether the fleets
/// are known to pass at the workload's own rate.
pub(super) fn highest(
    lab: &Lab<'_>,
    fleets: &[Scenario],
    slowdown: Slowdown,
    passes: bool,
) -> Result<Vec<Option<MaxRate>>, Error> {
    let Some(rate) = lab.rate else { return Ok(vec![None; fleets.len()]) };
    let bursts: Vec<_> = fleets
        .iter()
        .filter_map(|fleet| all_at_once(lab, fleet))
        .map(|burst| Job { slowdown, ..Job::new(&burst) })
        .collect();
    let bursts = lab.run(&bursts)?;
    let bracket = |index: usize| {
        let full = bursts
            .get(index)
            .and_then(|burst| Some(burst.finished()?.summary.request_throughput? / rate));
        let full = full.filter(|&full| full > 0.0);
        Bracket { passes: passes.then_some(1.0), misses: full, full }
    };
    let mut brackets: Vec<_> = (0..fleets.len()).map(bracket).collect();
    loop {
        let least = lab.least_factor();
        let open = brackets
            .iter()
            .enumerate()
            .filter_map(|(index, bracket)| Some((index, bracket.next(least)?)));
        let open: Vec<_> = open.collect();
        if open.is_empty() {
            break;
        }
        let jobs: Vec<_> = open
            .iter()
            .map(|&(index, factor)| Job { slowdown, ..lab.trial(&scaled(&fleets[index], factor)) })
            .collect();
        for ((index, factor), outcome) in open.into_iter().zip(lab.run(&jobs)?) {
            match outcome.finished().is_some_and(|run| lab.targets.are_met(run)) {
                true => brackets[index].passes = Some(factor),
                false => brackets[index].misses = Some(factor),
            }
        }
    }
    let result = |Bracket { passes, misses, full }| {
        passes.map(|factor| MaxRate {
            request_rate: rate * factor,
            factor,
            saturated: full.is_some() && misses == full,
            full_throughput: full.map(|full| full * rate),
        })
    };
    Ok(brackets.into_iter().map(result).collect())
}

/// `scenario` with its requests arriving `factor` times as fast.
pub(super) fn scaled(scenario: &Scenario, factor: f64) -> Scenario {
    let mut scenario = scenario.clone();
    let workload = &mut scenario.workload;
    match workload.request_rate {
        _ if factor == 1.0 => {}
        Some(rate) if workload.class.is_empty() => {
            workload.request_rate = Some(rounded(rate * factor, 10))
        }
        _ => workload.rate_scale = Some(rounded(workload.rate_scale.unwrap_or(1.0) * factor, 10)),
    }
    scenario
}

/// `value` to so many significant digits.
pub(super) fn rounded(value: f64, digits: usize) -> f64 {
    format!("{value:.*e}", digits - 1).parse().unwrap_or(value)
}

/// `fleet` with `factor` times its traffic. A short load also gets more requests, since it would
/// otherwise shrink to a burst that a fleet can ride out.
pub(super) fn grown(lab: &Lab<'_>, fleet: &Scenario, factor: f64) -> Scenario {
    let count = lab.load.workload.requests.len() as f64;
    let wanted = (count * factor).min(LASTING).ceil();
    let longer = lengthened(lab, fleet, wanted as u32)
        .filter(|_| wanted > count && fleet.workload.duration.is_none());
    scaled(longer.as_ref().unwrap_or(fleet), factor)
}

/// `fleet` with so many requests like its own, unless its load is a mix. Those that follow a trace's
/// cut are not like them, so that keeps its length.
fn lengthened(lab: &Lab<'_>, fleet: &Scenario, count: u32) -> Option<Scenario> {
    let (own, settings) = (&fleet.workload, &lab.load.settings);
    if settings.iter().any(|(key, _)| key.contains('.')) {
        return None;
    }
    // The demo's settings hold only while no other flag is set.
    let mut drawn = settings.iter().filter(|(key, _)| {
        own.trace.is_none() && (key.starts_with("random_") || key == "request_rate")
    });
    let mut fleet =
        drawn.try_fold(fleet.clone(), |fleet, (key, value)| fleet.with(key, value)).ok()?;
    let is_cut = own.trace.is_some() && (own.num_prompts.is_some() || own.duration.is_some());
    let count = if is_cut { 0 } else { count }.max(lab.load.workload.requests.len() as u32);
    (fleet.workload.num_prompts, fleet.workload.duration, fleet.workload.repeat) =
        (Some(count), None, None);
    Some(fleet)
}

/// `fleet` with requests like its own, all sent at once. A load with think times has no such form.
fn all_at_once(lab: &Lab<'_>, fleet: &Scenario) -> Option<Scenario> {
    let waits = lab.load.workload.requests.iter().any(|request| request.follow_up);
    let enough = (SATURATING.0 * fleet.replicas.unwrap_or(1)).min(SATURATING.1);
    let fleet = lengthened(lab, fleet, enough).filter(|_| !waits)?;
    let workload = WorkloadOptions {
        request_rate: Some(f64::INFINITY),
        burstiness: None,
        rate_scale: None,
        rate_pattern: Vec::new(),
        rate_period: None,
        ramp_up_strategy: None,
        ramp_up_start_rps: None,
        ramp_up_end_rps: None,
        client_timeout: None,
        class: Vec::new(),
        ..fleet.workload
    };
    Some(Scenario { workload, ..fleet })
}
