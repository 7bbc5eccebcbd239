//! What a run must do to pass.

use dryserve_reports::text::{millis, percent};
use dryserve_reports::{Latency, Slo};
use dryserve_sim::{Class, Nanos};

use crate::error::require;
use crate::{Error, Scenario};

pub(crate) const DEFAULT_ATTAINMENT: f64 = 0.99;
const DEFAULT_WINDOW_S: f64 = 3600.0;
const MIN_WINDOW: Nanos = Nanos(1_000_000_000);

/// The targets of a scenario.
#[derive(Debug, Clone)]
pub struct Targets {
    /// Those on the latencies of all requests.
    pub slos: Vec<Slo>,
    /// Those of the classes that have their own.
    pub goodputs: Vec<Goodput>,
    /// They must hold over the whole run, and in every window of this length.
    pub window: Nanos,
}

/// The share of a class's requests that must meet the class's own limits.
#[derive(Debug, Clone)]
pub struct Goodput {
    /// The class's place in the workload's list.
    pub index: u16,
    /// Its name and limits.
    pub class: Class,
    /// The share, above 0 and at most 1.
    pub share: f64,
}

impl Targets {
    /// The targets that `scenario` sets for a workload with these `classes`.
    pub(crate) fn new(scenario: &Scenario, classes: &[Class]) -> Result<Self, Error> {
        for wanted in &scenario.attainment {
            wanted.check(classes)?;
        }
        // A class's limits alone only define its goodput. They are judged once anything is.
        let is_judged = !scenario.slo.is_empty() || !scenario.attainment.is_empty();
        let default_share = if is_judged { DEFAULT_ATTAINMENT } else { 0.0 };
        let mut goodputs = Vec::new();
        for (index, class) in (0..).zip(classes) {
            let given_for = |name: Option<&String>| {
                scenario
                    .attainment
                    .iter()
                    .rfind(|wanted| wanted.class.as_ref() == name)
            };
            let given = given_for(Some(&class.name)).or(given_for(None));
            let share = given.map_or(default_share, |wanted| wanted.share);
            if class.has_targets() && share > 0.0 {
                goodputs.push(Goodput {
                    index,
                    class: class.clone(),
                    share,
                });
            }
        }
        let window = window(scenario);
        require(
            window >= MIN_WINDOW,
            "--slo-window must be at least 1 second",
        )?;
        Ok(Self {
            slos: scenario.slo.clone(),
            goodputs,
            window,
        })
    }

    /// The windows by which a run of `scenario` must keep the gaps between outputs apart. No
    /// record has those gaps, so this is needed only for a target on them.
    pub(crate) fn itl_window(scenario: &Scenario) -> Option<Nanos> {
        let limits_itl = scenario
            .slo
            .iter()
            .any(|slo| slo.key.latency == Latency::Itl);
        limits_itl.then(|| window(scenario).max(MIN_WINDOW))
    }

    /// Whether there is no target at all.
    pub fn is_empty(&self) -> bool {
        self.slos.is_empty() && self.goodputs.is_empty()
    }

    /// Whether any target is on the time between tokens.
    pub(crate) fn limit_decoding(&self) -> bool {
        self.slos
            .iter()
            .any(|slo| matches!(slo.key.latency, Latency::Tpot | Latency::Itl))
            || self
                .goodputs
                .iter()
                .any(|goodput| goodput.class.tpot_target.is_some())
    }

    /// Each target in words.
    pub fn words(&self) -> Vec<String> {
        let mut words = Vec::new();
        for slo in &self.slos {
            words.push(format!(
                "{} at most {}",
                slo.key.title(),
                millis(slo.limit_ms)
            ));
        }
        for goodput in &self.goodputs {
            words.push(goodput.words());
        }
        words
    }
}

fn window(scenario: &Scenario) -> Nanos {
    Nanos::from_secs(scenario.slo_window.unwrap_or(DEFAULT_WINDOW_S))
}

impl Goodput {
    /// Such as `99% of chat within TTFT 500 ms`.
    pub(crate) fn words(&self) -> String {
        format!("{} of {}", percent(self.share), self.name())
    }

    /// Such as `chat within TTFT 500 ms and TPOT 50 ms`.
    pub(crate) fn name(&self) -> String {
        let mut limits = Vec::new();
        for (name, limit) in [
            ("TTFT", self.class.ttft_target),
            ("TPOT", self.class.tpot_target),
        ] {
            if let Some(limit) = limit {
                limits.push(format!("{name} {}", millis(limit.as_millis())));
            }
        }
        format!("{} within {}", self.class.name, limits.join(" and "))
    }
}
