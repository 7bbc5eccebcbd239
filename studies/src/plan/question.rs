//! A plan's scenario, with what the user left open filled in.

use dryserve_reports::text::{count, number};
use dryserve_sim::{Class, Request};
use dryserve_workloads::{Course, Pace};

use super::options::Options;
use crate::error::require;
use crate::scenario::Attainment;
use crate::verdict::{DEFAULT_ATTAINMENT, TAIL_REQUESTS};
use crate::{Error, Load, Scenario};

/// The targets of a plan that is given none.
const DEFAULT_TARGETS: [&str; 2] = ["p99_ttft_ms=1000", "p99_tpot_ms=50"];
/// A sample of the user's own length is also run for long enough to reach a steady state, with at
/// least this many requests.
const STEADY_REQUESTS: u32 = 2000;
/// A `--duration` has fewer requests as its rate falls. A rate is not tried if it leaves fewer.
const MIN_REQUESTS: f64 = 20.0;
const HOUR_S: f64 = 3600.0;
const DAY_S: f64 = 86_400.0;

/// The load and the targets that every fleet is tried against.
pub(super) struct Question {
    pub scenario: Scenario,
    pub load: Load,
    /// The load's requests a second, if they arrive at their own pace.
    pub rate: Option<f64>,
    /// If the load stands for traffic that goes on, the rate that a fleet must keep up with.
    pub sustained_rate: Option<f64>,
    /// The fewest requests in a run of that traffic.
    pub sustained_requests: u32,
    /// Sentences on what was filled in.
    pub notes: Vec<String>,
    /// If the plan chose the load's length, the pace that it chose it for.
    chosen_for: Option<Pace>,
    /// The `--slo-window` that was given, or its default.
    longest_window_s: f64,
}

impl Question {
    pub fn new(scenario: &Scenario, options: &Options) -> Result<Self, Error> {
        let load = Load::new(scenario)?;
        let mut question = Self {
            scenario: scenario.clone(),
            longest_window_s: load.targets.window.as_secs(),
            load,
            rate: None,
            sustained_rate: None,
            sustained_requests: STEADY_REQUESTS,
            notes: Vec::new(),
            chosen_for: None,
        };
        question.judge_classes()?;
        if options.max_rate {
            question.give_a_rate(options)?;
        } else if question.load.targets.is_empty() {
            question.give_default_targets()?;
        }
        if let Some(pace) = question.scenario.workload.pace(&question.load.workload) {
            question.take_pace(pace, options.max_rate)?;
        }
        Ok(question)
    }

    /// A plan always judges the classes' own limits, which a run with no targets only measures.
    fn judge_classes(&mut self) -> Result<(), Error> {
        let has_limits = self.load.workload.classes.iter().any(Class::has_targets);
        if has_limits && self.scenario.slo.is_empty() && self.scenario.attainment.is_empty() {
            self.scenario.attainment.push(Attainment {
                class: None,
                share: DEFAULT_ATTAINMENT,
            });
            self.load = Load::new(&self.scenario)?;
        }
        Ok(())
    }

    /// `--max-rate` needs a rate to start from.
    fn give_a_rate(&mut self, options: &Options) -> Result<(), Error> {
        let searches = [
            ("--pools", options.pools.is_some()),
            ("--exhaustive", options.exhaustive),
        ];
        for (flag, is_given) in searches {
            require(
                !is_given,
                &format!("--max-rate takes the fleet as it is given; leave out {flag}"),
            )?;
        }
        let workload = &self.load.workload;
        require(
            workload.max_concurrency.is_none() && workload.requests.len() > 1,
            "--max-rate needs requests that arrive at their own pace; send several, without --max-concurrency",
        )?;
        self.scenario.workload.require_one_rate(workload)?;
        if !workload.is_open_loop() {
            self.scenario.workload.request_rate = Some(1.0);
            self.load = Load::new(&self.scenario)?;
        }
        Ok(())
    }

    fn give_default_targets(&mut self) -> Result<(), Error> {
        self.scenario.slo = DEFAULT_TARGETS
            .iter()
            .filter_map(|slo| slo.parse().ok())
            .collect();
        self.load = Load::new(&self.scenario)?;
        let targets = DEFAULT_TARGETS.join(" and ");
        self.notes
            .push(format!("No --slo is given, so the targets are {targets}."));
        Ok(())
    }

    fn take_pace(&mut self, pace: Pace, asks_for_rate: bool) -> Result<(), Error> {
        let options = &self.scenario.workload;
        let workload = &self.load.workload;
        match pace.course {
            Course::Ramp => {
                self.rate = Some(pace.rate);
                return Ok(());
            }
            Course::Burst if !asks_for_rate => {
                self.notes.push(
                    "The trace is one burst, so the fleet is sized for these requests alone. Give \
                     --request-rate to plan for traffic that goes on."
                        .to_owned(),
                );
                return Ok(());
            }
            Course::Burst | Course::Sustained => {}
        }
        self.rate = Some(pace.rate);
        self.sustained_rate = Some(pace.rate);
        if !options.has_default_length(workload) {
            return Ok(());
        }
        self.sustained_requests = TAIL_REQUESTS;
        if let Some(peak) = options.daily_peak() {
            self.sustained_rate = Some(pace.rate * peak);
        }
        if options.has_only_default_lengths(workload) {
            self.chosen_for = Some(pace);
            self.scenario = self.with_steady_length(self.scenario.clone(), pace);
            self.load = Load::new(&self.scenario)?;
            self.notes.push(
                "No --num-prompts or --duration is given, so the load lasts long enough for a steady state and a stable tail."
                    .to_owned(),
            );
        }
        Ok(())
    }

    /// `scenario`, whose load has this `pace`, made long enough for a steady state and a stable tail.
    fn with_steady_length(&self, mut scenario: Scenario, pace: Pace) -> Scenario {
        let workload = &mut scenario.workload;
        let steady_s = pace.steady_s(TAIL_REQUESTS).ceil();
        if workload.daily_peak().is_some() {
            // Each part of the day lasts hours, so each is made steady and is judged alone.
            let parts = workload.rate_pattern.len() as f64;
            let part_s = steady_s.min(DAY_S / parts);
            workload.duration = Some(part_s * parts);
            scenario.slo_window = Some(part_s.min(self.longest_window_s).max(1.0));
        } else if let Some(period_s) = workload.rate_period {
            workload.duration = Some((steady_s / period_s).ceil() * period_s);
        } else if workload.request_rate.is_some() && !workload.is_mix_of_loads() {
            let requests = pace.rate * pace.steady_s(TAIL_REQUESTS);
            workload.num_prompts = Some(requests.round().max(1.0) as u32);
        } else {
            // A count would end the demo, and would not reach a class's own load.
            workload.duration = Some(steady_s);
        }
        scenario
    }

    /// `fleet` under `factor` times the traffic of the question.
    pub fn at_rate(&self, fleet: &Scenario, factor: f64) -> Scenario {
        let mut scenario = Scenario {
            workload: self.scenario.workload.clone(),
            ..fleet.clone()
        };
        let workload = &mut scenario.workload;
        match workload.request_rate {
            _ if factor == 1.0 => {}
            Some(rate) if !workload.is_mix_of_loads() => {
                workload.request_rate = Some(rounded(rate * factor, 10));
            }
            _ => {
                let scale = workload.rate_scale.unwrap_or(1.0);
                workload.rate_scale = Some(rounded(scale * factor, 10));
            }
        }
        match self.chosen_for {
            Some(pace) => self.with_steady_length(
                scenario,
                Pace {
                    rate: pace.rate * factor,
                    ..pace
                },
            ),
            None => scenario,
        }
    }

    /// The least multiple of the rate at which the load still has requests.
    pub fn least_factor(&self) -> f64 {
        match self.chosen_for {
            Some(pace) => (MIN_REQUESTS / DAY_S / pace.rate).min(1.0),
            None if self.scenario.workload.duration.is_none() => 0.0,
            None => (MIN_REQUESTS / self.load.workload.requests.len() as f64).min(1.0),
        }
    }

    /// The windows in which the targets must hold, such as `every hour`.
    pub fn windows(&self) -> String {
        match self.load.targets.window.as_secs() {
            HOUR_S => "every hour".to_owned(),
            seconds => format!("every {} s", number(seconds)),
        }
    }

    /// The load in words, with so many `requests`.
    pub fn describe(&self, requests: u64) -> String {
        let sample = &self.load.workload.requests;
        let mean = |tokens: fn(&Request) -> u32| {
            let total: u64 = sample
                .iter()
                .map(|request| u64::from(tokens(request)))
                .sum();
            count(total / sample.len().max(1) as u64)
        };
        let traces = self
            .scenario
            .workload
            .inputs()
            .into_iter()
            .filter_map(|path| path.file_name());
        let traces: Vec<_> = traces.map(|name| name.to_string_lossy()).collect();
        let source = if traces.is_empty() {
            "synthetic requests".to_owned()
        } else {
            format!("requests from {}", traces.join(" and "))
        };
        format!(
            "{} {source}, with a mean of {} tokens in and {} out",
            count(requests),
            mean(|request| request.prompt_len),
            mean(|request| request.output_len)
        )
    }
}

/// `value` to so many significant digits.
pub(super) fn rounded(value: f64, digits: usize) -> f64 {
    format!("{value:.*e}", digits - 1).parse().unwrap_or(value)
}
