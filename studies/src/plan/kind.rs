//! Fleets that differ only in their number of replicas.

use std::ops::RangeInclusive;

use super::bounds::Floor;
use super::question::Question;
use crate::{Scenario, Slowdown};

/// A choice of everything but the number of replicas.
#[derive(Debug, Clone)]
pub(super) struct Kind {
    pub scenario: Scenario,
    /// The name of its GPU type.
    pub gpu: String,
    /// How many choices are not the plainest. Of fleets that cost the same, the plainer wins.
    pub knobs: u8,
    /// One replica, and one of its prefill pool.
    pub each: Size,
    pub each_prefill: Size,
    /// The fewest prefill replicas that the physical bounds allow.
    pub fewest_prefill: u32,
    pub replicas: RangeInclusive<u32>,
    /// The fewest replicas that the physical bounds allow, and the first number to try.
    pub fewest: u32,
    pub guess: u32,
    pub floor: Floor,
    /// Why its model does not fit.
    pub misfit: Option<String>,
    /// The longest request that it can be launched for, if that is less than its model's.
    pub context_limit: Option<u32>,
    /// Its margin for the cost model's error.
    pub slowdown: Slowdown,
    /// Its scenario's rate, as a multiple of the plan's own.
    pub rate_factor: f64,
}

/// What some GPUs count and cost.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Size {
    /// In millionths of a dollar an hour, or in GPUs if there are no prices.
    pub cost: u64,
    pub gpus: u32,
}

impl Size {
    pub fn new(gpus: u32, usd_per_hour: Option<f64>) -> Self {
        Self {
            cost: usd_per_hour.map_or(gpus.into(), |usd| ((usd * 1e6).round() as u64).max(1)),
            gpus,
        }
    }

    pub fn times(self, count: u32) -> Self {
        Self {
            cost: self.cost.saturating_mul(count.into()),
            gpus: self.gpus.saturating_mul(count),
        }
    }
}

impl Kind {
    pub fn size(&self, replicas: u32) -> Size {
        let (own, prefill) = (
            self.each.times(replicas),
            self.each_prefill.times(self.prefill_replicas()),
        );
        Size {
            cost: own.cost.saturating_add(prefill.cost),
            gpus: own.gpus + prefill.gpus,
        }
    }

    /// Whether so many replicas can run at all, whatever the plan's flags pin.
    pub fn allows(&self, replicas: u32) -> bool {
        (self.scenario.fleet.lose_replica_at.len() as u32 + 1
            ..=dryserve_sim::MAX_REPLICAS - self.prefill_replicas())
            .contains(&replicas)
    }

    /// It is 0 with one pool.
    pub fn prefill_replicas(&self) -> u32 {
        self.scenario.fleet.prefill_replicas.unwrap_or(0)
    }

    pub fn with_replicas(&self, replicas: u32) -> Scenario {
        Scenario {
            replicas: Some(replicas),
            ..self.scenario.clone()
        }
    }

    /// The same kind under `factor` times the plan's traffic.
    pub fn at_rate(&self, question: &Question, factor: f64) -> Self {
        Self {
            scenario: question.at_rate(&self.scenario, factor),
            rate_factor: factor,
            ..self.clone()
        }
    }

    /// The most replicas that cost no more than `cost`.
    pub fn most_within(&self, cost: u64) -> u32 {
        let affordable = cost.saturating_sub(self.size(0).cost) / self.each.cost;
        affordable.min((*self.replicas.end()).into()) as u32
    }

    /// Whether any of its fleets needs to be simulated.
    pub fn is_possible(&self) -> bool {
        self.misfit.is_none()
            && !self.floor.is_out_of_reach()
            && self.prefill_replicas() >= self.fewest_prefill
    }

    /// The same kind with any number of replicas from `fewest` up, for questions beyond the plan's own.
    pub fn resized(&self, fewest: u32, guess: u32) -> Self {
        let most =
            (guess.saturating_mul(4) + 8).min(dryserve_sim::MAX_REPLICAS - self.prefill_replicas());
        Self {
            replicas: fewest.min(most)..=most,
            fewest,
            guess,
            ..self.clone()
        }
    }
}
