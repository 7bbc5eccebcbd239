//! What makes the repeats of a run differ: windows for a trace, and seeds for random load.

use std::fmt;
use std::ops::Range;

use dryserve_policies::PolicySpec;
use dryserve_policies::routers::RouterKind;
use dryserve_workloads::{MIN_WINDOW_REQUESTS, TracePart};
use serde::Serialize;

use crate::{Error, Load, Scenario};

/// What changes from one repeat to the next.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RepeatsOver {
    /// The seed.
    Seeds,
    /// The window of the trace, and the seed too if anything is random.
    Windows,
}

impl fmt::Display for RepeatsOver {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Seeds => "seeds",
            Self::Windows => "windows of the trace",
        })
    }
}

/// The ways in which the runs of a load can differ.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Variation {
    is_random: bool,
    trace_windows: Option<u32>,
}

/// Scenarios that give different runs of the same kind of load.
pub(crate) struct Repeats {
    pub(crate) over: RepeatsOver,
    pub(crate) scenarios: Vec<Scenario>,
}

impl Variation {
    pub(crate) fn of(load: &Load) -> Self {
        Self {
            is_random: load.is_random,
            trace_windows: load.trace_windows,
        }
    }

    /// `count` repeats of a scenario with this load, or why they could not differ.
    pub(crate) fn repeats(self, scenario: &Scenario, count: u32) -> Result<Repeats, Error> {
        let is_random = self.is_random || fleet_draws(scenario);
        // Seeds would leave a trace's arrivals as they are, and so hide most of the variation.
        if self.trace_windows.is_some_and(|most| count <= most) {
            let whole = scenario.workload.trace_part.unwrap_or(TracePart::WHOLE);
            let mut scenarios = Vec::new();
            for (part, seeded) in TracePart::all(count).zip(reseeded(scenario, 0..count)) {
                let mut window = if is_random { seeded } else { scenario.clone() };
                window.workload.trace_part = Some(whole.narrowed(part));
                scenarios.push(window);
            }
            return Ok(Repeats {
                over: RepeatsOver::Windows,
                scenarios,
            });
        }
        if is_random {
            let scenarios = reseeded(scenario, 0..count).collect();
            return Ok(Repeats {
                over: RepeatsOver::Seeds,
                scenarios,
            });
        }
        Err(Error::Input(match self.trace_windows {
            Some(most @ 2..) => format!(
                "the trace is too short for {count} windows of {MIN_WINDOW_REQUESTS} requests; \
                 give --repeats {most}"
            ),
            Some(_) => "nothing here is random, and the trace is too short to cut into windows; \
                        leave out --repeats, or draw arrivals with --request-rate and --burstiness 1"
                .to_owned(),
            None => "nothing here is random, so --repeats would repeat one result; leave it out, \
                     or draw arrivals with --request-rate and --burstiness 1"
                .to_owned(),
        }))
    }
}

/// Whether another seed may give another result.
pub(crate) fn is_random(scenario: &Scenario, load: &Load) -> bool {
    load.is_random || fleet_draws(scenario)
}

/// Whether the router or a policy makes random choices.
fn fleet_draws(scenario: &Scenario) -> bool {
    let draws = |policy: &PolicySpec| {
        policy.option("spec_method").is_some() || policy.option("schedule_policy") == Some("random")
    };
    scenario.router == Some(RouterKind::PowerOfTwo) || scenario.policy.iter().any(draws)
}

/// `scenario` with each of these steps added to its seed.
pub(crate) fn reseeded(scenario: &Scenario, steps: Range<u32>) -> impl Iterator<Item = Scenario> {
    let seed = |step: u32| Some(scenario.seed.unwrap_or(0).wrapping_add(step.into()));
    steps.map(move |step| Scenario {
        seed: seed(step),
        ..scenario.clone()
    })
}
