//! A layout: everything about a fleet but its number of replicas.

use std::ops::RangeInclusive;

use dryserve_sim::MAX_REPLICAS;

use super::bounds::BestCase;
use super::question::Question;
use crate::{Scenario, Slowdown};

/// A GPU type, a parallelism, a policy with its limits, a router and any prefill pool.
#[derive(Debug, Clone)]
pub(super) struct FleetLayout {
    pub scenario: Scenario,
    /// The name of its GPU type.
    pub gpu: String,
    /// How many of its choices depart from the defaults. Of fleets that cost the same, the one with
    /// fewer wins.
    pub departures: u8,
    pub replica_size: FleetSize,
    /// That of one replica of its prefill pool. It is zero without disaggregation.
    pub prefill_replica_size: FleetSize,
    /// The numbers of replicas that the flags allow.
    pub replicas: RangeInclusive<u32>,
    /// The fewest replicas, and prefill replicas, that could compute the prompts in time.
    pub min_replicas: u32,
    pub min_prefill_replicas: u32,
    /// The number of replicas from which a search climbs.
    pub first_guess: u32,
    pub best_case: BestCase,
    /// Why the model does not fit in its GPUs, if it does not.
    pub memory_error: Option<String>,
    /// The longest request that it can be launched for, if that is less than its model's.
    pub context_limit: Option<u32>,
    /// Its margin for the cost model's error.
    pub slowdown: Slowdown,
    /// Its scenario's rate, as a multiple of the plan's own.
    pub rate_factor: f64,
}

/// A layout with a number of replicas.
#[derive(Debug, Clone, Copy)]
pub(super) struct SizedFleet<'a> {
    pub layout: &'a FleetLayout,
    pub replicas: u32,
}

/// What some GPUs cost, and how many they are. The cheaper size comes first in order.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct FleetSize {
    /// In millionths of a dollar an hour, or in GPUs if there are no prices.
    pub cost: u64,
    pub gpus: u32,
}

impl FleetSize {
    pub fn new(gpus: u32, usd_per_gpu_hour: Option<f64>) -> Self {
        let cost = match usd_per_gpu_hour {
            Some(usd) => ((usd * 1e6).round() as u64).max(1),
            None => 1,
        };
        Self { cost, gpus: 1 }.times(gpus)
    }

    pub fn times(self, count: u32) -> Self {
        Self {
            cost: self.cost.saturating_mul(count.into()),
            gpus: self.gpus.saturating_mul(count),
        }
    }
}

impl FleetLayout {
    pub fn sized(&self, replicas: u32) -> SizedFleet<'_> {
        SizedFleet {
            layout: self,
            replicas,
        }
    }

    /// The size of a fleet of so many replicas, with the prefill pool.
    pub fn size(&self, replicas: u32) -> FleetSize {
        let own = self.replica_size.times(replicas);
        let prefill = self.prefill_replica_size.times(self.prefill_replicas());
        FleetSize {
            cost: own.cost.saturating_add(prefill.cost),
            gpus: own.gpus + prefill.gpus,
        }
    }

    /// Whether so many replicas can run at all, whatever the plan's flags pin.
    pub fn allows(&self, replicas: u32) -> bool {
        let losses = self.scenario.fleet.lose_replica_at.len() as u32;
        replicas > losses && replicas <= MAX_REPLICAS - self.prefill_replicas()
    }

    /// It is 0 without disaggregation.
    pub fn prefill_replicas(&self) -> u32 {
        self.scenario.fleet.prefill_replicas.unwrap_or(0)
    }

    /// The same layout under `factor` times the plan's traffic.
    pub fn at_rate(&self, question: &Question, factor: f64) -> Self {
        Self {
            scenario: question.at_rate(&self.scenario, factor),
            rate_factor: factor,
            ..self.clone()
        }
    }

    /// The fewest replicas that both the flags and the physical bounds allow.
    pub fn fewest_possible(&self) -> u32 {
        self.min_replicas.max(*self.replicas.start())
    }

    /// The most replicas that cost no more than `cost`.
    pub fn most_within(&self, cost: u64) -> u32 {
        let prefill_cost = self.size(0).cost;
        let affordable = cost.saturating_sub(prefill_cost) / self.replica_size.cost;
        affordable.min((*self.replicas.end()).into()) as u32
    }

    /// Whether any of its fleets needs to be simulated.
    pub fn is_possible(&self) -> bool {
        self.memory_error.is_none()
            && !self.best_case.is_out_of_reach()
            && self.prefill_replicas() >= self.min_prefill_replicas
    }

    /// The same layout with `min_replicas` or more, for a question beyond the plan's own. More than
    /// about four times the guess are taken not to help.
    pub fn resized(&self, min_replicas: u32, first_guess: u32) -> Self {
        let most = (first_guess.saturating_mul(4) + 8).min(MAX_REPLICAS - self.prefill_replicas());
        Self {
            replicas: min_replicas.min(most)..=most,
            min_replicas,
            first_guess,
            ..self.clone()
        }
    }
}

impl SizedFleet<'_> {
    pub fn scenario(self) -> Scenario {
        Scenario {
            replicas: Some(self.replicas),
            ..self.layout.scenario.clone()
        }
    }

    pub fn size(self) -> FleetSize {
        self.layout.size(self.replicas)
    }
}
