//! Running a [`Case`]: the usual loop and policies, with a step counter for a clock.

mod config;
mod recording;

use std::sync::Arc;

pub(crate) use config::is_shared;
use dryserve_policies::{
    Configured, Context, EngineOptions, PolicySpec, Registry, Resources, Traffic,
};
use dryserve_sim::{
    Clock, Engine, KvRule, Nanos, Observer, RunError, RunResult, Simulation, StepTime, Workload,
};
pub use dryserve_workloads::{Case, CaseRequest};
pub use recording::{Line, Recorder};

use crate::Error;

/// A case with a policy set up for it.
pub struct Replay {
    /// The case's requests.
    pub workload: Workload,
    /// The policy, with the case's settings.
    pub configured: Configured,
    /// The case's settings that mean nothing to the policy.
    pub unused_keys: Vec<String>,
    resources: Resources,
}

impl Replay {
    /// Sets `policy` up by the case's settings. Its own options and `flags` go before those.
    pub fn new(
        case: &Case,
        policy: &PolicySpec,
        flags: &EngineOptions,
        registry: &Registry,
    ) -> Result<Self, Error> {
        let (workload, config) = (case.workload(), config::Config::read(&case.config, flags)?);
        let context = Context {
            platform: &config.platform,
            flags: &config.flags,
            // A case says itself whether its engine orders requests by priority.
            traffic: Traffic {
                has_priorities: false,
                ..Traffic::of(&workload)
            },
            case: &config.options,
        };
        let configured = registry.configure(policy, context)?;
        let pages = match configured.blueprint.facts.kv_rule {
            KvRule::Pages(pages) => pages,
            KvRule::NoCache => 0,
            _ => {
                return Err(Error::Input(
                    "a case has no GPU to size the pool by; give `num_blocks` in its config"
                        .to_owned(),
                ));
            }
        };
        let cost = Arc::new(StepTime {
            host: Nanos::ZERO,
            device: Clock::STEP,
        });
        let is_unused = |key: &String| {
            !is_shared(key) && !configured.settings.iter().any(|setting| setting.key == key)
        };
        Ok(Self {
            unused_keys: config
                .options
                .into_iter()
                .map(|(key, _)| key)
                .filter(is_unused)
                .collect(),
            resources: Resources {
                pages,
                ranks: config.platform.data_parallel_size,
                cost,
            },
            workload,
            configured,
        })
    }

    /// The policy that a case was found with, or else the engine whose spelling its settings have.
    pub fn policy_of(case: &Case) -> Result<PolicySpec, Error> {
        let spelled = [
            ("tokens_per_block", "trtllm"),
            ("max_total_tokens", "sglang"),
        ]
        .into_iter()
        .find(|(key, _)| case.config.contains_key(*key));
        case.policy
            .as_deref()
            .unwrap_or(spelled.map_or("vllm", |(_, name)| name))
            .parse()
            .map_err(Error::Input)
    }

    /// The pages of each rank that requests can hold.
    pub fn usable_pages(&self) -> u32 {
        self.configured
            .blueprint
            .build(&self.resources)
            .free_pages(0)
    }

    /// Runs it.
    pub fn run(&self, observers: &mut [&mut dyn Observer]) -> Result<RunResult, RunError> {
        self.run_by(Clock::Steps, observers)
    }

    /// Runs it on a clock whose steps take 10 ms. Unlike the step counter, that allows fast-forwarding.
    pub(crate) fn run_timed(
        &self,
        observers: &mut [&mut dyn Observer],
    ) -> Result<RunResult, RunError> {
        self.run_by(Clock::Priced(&*self.resources.cost), observers)
    }

    fn run_by(
        &self,
        clock: Clock<'_>,
        observers: &mut [&mut dyn Observer],
    ) -> Result<RunResult, RunError> {
        let blueprint = &self.configured.blueprint;
        let engine = Engine {
            scheduler: blueprint.build(&self.resources),
            facts: &blueprint.facts,
            contract: &blueprint.contract,
            clock,
        };
        let mut simulation = Simulation::new(&self.workload, vec![engine]);
        for observer in observers {
            simulation = simulation.observer(*observer);
        }
        simulation.run()
    }

    /// Runs it, and gives each line of its recording to `sink`.
    pub fn record(&self, sink: impl FnMut(Line)) -> Result<(), RunError> {
        self.run(&mut [&mut Recorder::new(&self.configured.blueprint.facts, sink)])
            .map(drop)
    }
}

/// The step of a case that a time falls in.
pub fn step_at(time: Nanos) -> u64 {
    time.0 / Clock::STEP.0
}
