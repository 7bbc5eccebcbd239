//! A scenario's requests and targets.

use dryserve_policies::Traffic;
use dryserve_reports::Latency;
use dryserve_sim::{Nanos, Workload};
use dryserve_workloads::WorkloadOptions;
use serde::{Deserialize, Serialize};

use crate::error::require;
use crate::verdict::Targets;
use crate::{Error, Scenario};

/// The most windows in which the gaps between outputs are kept. Each takes about 50 KB.
const MAX_ITL_WINDOWS: f64 = 20_000.0;
/// The longest that a load is made to get enough requests for a backlog: about three years.
const MAX_BACKLOG_SPAN_S: f64 = 1e8;

/// How a scenario's requests are sent.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LoadForm {
    /// As `dryserve run` sends them. If they are a short sample of a rate, a longer run shows
    /// whether the fleet keeps up.
    #[default]
    Judged,
    /// As `dryserve run` sends them, with no longer run.
    Sample,
    /// At the same rate, for long enough to reach a steady state and to send this many requests.
    Sustained(u32),
    /// This many such requests, all at once and with no targets.
    Backlog(u32),
}

/// A scenario's requests, which every policy meets alike, and the targets that they should meet.
#[derive(Debug, Clone)]
pub struct Load {
    /// The requests, with their arrival times and classes.
    pub workload: Workload,
    /// What an operator would know of them.
    pub traffic: Traffic,
    /// From `--slo`, `--attainment` and the classes' own limits.
    pub targets: Targets,
    /// The seed that made them.
    pub seed: u64,
    /// Whether another seed gives other requests.
    pub is_random: bool,
    /// If it replays traces with arrivals that no seed changes, how many windows each can give.
    pub trace_windows: Option<u32>,
    /// The `max_tokens` that was assumed for a trace that gives none.
    pub assumed_max_tokens: Option<u32>,
    /// The `--request-rate` and `--burstiness` that it was built with, if any.
    pub(crate) request_rate: Option<f64>,
    pub(crate) burstiness: Option<f64>,
    /// The resolved settings that made them.
    pub settings: Vec<(String, String)>,
    /// What a reader should know about them.
    pub notes: Vec<String>,
    /// The flags that made them.
    pub(crate) options: WorkloadOptions,
    pub(crate) form: LoadForm,
    /// Whether there are more requests than the scenario says.
    pub(crate) is_lengthened: bool,
}

impl Load {
    /// Reads or generates the scenario's requests.
    pub fn new(scenario: &Scenario) -> Result<Self, Error> {
        Self::in_form(scenario, LoadForm::Judged)
    }

    /// The scenario's requests, sent in this `form`.
    pub fn in_form(scenario: &Scenario, form: LoadForm) -> Result<Self, Error> {
        let mut load = Self {
            form,
            ..Self::sample(scenario)?
        };
        let options = &scenario.workload;
        let pace = || options.pace(&load.workload);
        match form {
            LoadForm::Judged | LoadForm::Sample => {}
            LoadForm::Sustained(requests) => {
                if let Some(pace) = pace() {
                    load.lengthen(pace.steady_s(requests))?;
                }
            }
            LoadForm::Backlog(requests) => {
                if let Some(pace) = pace() {
                    let seconds = f64::from(requests) / pace.rate;
                    load.lengthen(seconds.min(MAX_BACKLOG_SPAN_S))?;
                }
                load.workload = options.backlog(&load.workload, requests as usize);
                load.targets.slos.clear();
                load.targets.goodputs.clear();
            }
        }
        check_itl_windows(scenario, &load.workload)?;
        Ok(load)
    }

    fn sample(scenario: &Scenario) -> Result<Self, Error> {
        let seed = scenario.seed.unwrap_or(0);
        let mut built = scenario.workload.build(seed)?;
        if scenario.workload.request_rate.is_some() {
            scenario.workload.require_one_rate(&built.workload)?;
        }
        built.settings.push(("seed".to_owned(), seed.to_string()));
        // A policy that aims at targets aims at the loosest, which every request should meet.
        let loosest_limit = |latency| {
            scenario
                .slo
                .iter()
                .filter(|slo| slo.key.latency == latency)
                .map(|slo| Nanos::from_millis(slo.limit_ms))
                .max()
        };
        let traffic = Traffic {
            ttft_target: loosest_limit(Latency::Ttft),
            tpot_target: loosest_limit(Latency::Tpot),
            ..Traffic::of(&built.workload)
        };
        Ok(Self {
            targets: Targets::new(scenario, &built.workload.classes)?,
            workload: built.workload,
            traffic,
            seed,
            is_random: built.is_random,
            trace_windows: built.trace_windows.filter(|_| built.replays_trace),
            assumed_max_tokens: built.assumed_max_tokens,
            request_rate: built.request_rate,
            burstiness: built.burstiness,
            settings: built.settings,
            notes: built.notes,
            options: scenario.workload.clone(),
            form: LoadForm::Sample,
            is_lengthened: false,
        })
    }

    fn lengthen(&mut self, seconds: f64) -> Result<(), Error> {
        if let Some(longer) = self
            .options
            .lengthened(&self.workload, self.seed, seconds)?
        {
            self.workload = longer;
            self.is_lengthened = true;
        }
        Ok(())
    }
}

/// Refuses an `--slo-window` so short that the gaps between outputs would not fit in memory.
fn check_itl_windows(scenario: &Scenario, workload: &Workload) -> Result<(), Error> {
    let (Some(_), Some(window_s)) = (Targets::itl_window(scenario), scenario.slo_window) else {
        return Ok(());
    };
    let span_s = scenario
        .workload
        .pace(workload)
        .map_or(0.0, |pace| pace.span_s);
    let least_s = (span_s / MAX_ITL_WINDOWS).ceil();
    require(
        window_s >= least_s,
        &format!("with a target on ITL, this load needs an --slo-window of at least {least_s}"),
    )
}
