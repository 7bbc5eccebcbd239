//! What became of the fleets that a plan could choose from.

use dryserve_reports::text::count;
use serde::Serialize;

use super::layout::FleetLayout;

/// How many fleets were simulated, and why the others were not.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct SearchCounts {
    /// Every layout with every number of replicas that the flags allow.
    pub fleets: u64,
    /// The fleets that were run at least once.
    pub simulated: u64,
    /// The other fleets. The four reasons below add up to this.
    pub pruned: u64,
    /// Simulated fleets whose run was stopped once it could not pass.
    pub stopped_early: u64,
    /// Pruned fleets in which the model does not fit.
    pub pruned_by_memory: u64,
    /// Pruned fleets that a physical bound rules out.
    pub pruned_by_bounds: u64,
    /// Pruned fleets that cost no less than one of their GPU type which passes.
    pub pruned_by_cost: u64,
    /// Pruned fleets that are taken to miss, because a larger one of their layout did.
    pub presumed_to_miss: u64,
}

impl SearchCounts {
    /// For a search of the rate, in which each layout is one fleet.
    pub(super) fn of_rates(layouts: &[FleetLayout]) -> Self {
        let mut counts = Self {
            fleets: layouts.len() as u64,
            ..Self::default()
        };
        for layout in layouts {
            if layout.is_possible() {
                counts.simulated += 1;
            } else if layout.memory_error.is_some() {
                counts.pruned_by_memory += 1;
            } else {
                counts.pruned_by_bounds += 1;
            }
        }
        counts.pruned = counts.fleets - counts.simulated;
        counts
    }

    pub(super) fn sentence(&self) -> String {
        let mut reasons = Vec::new();
        for (fleets, why) in [
            (self.pruned_by_memory, "do not fit in memory"),
            (self.pruned_by_bounds, "break a physical bound"),
            (self.pruned_by_cost, "are no better than one that passes"),
            (
                self.presumed_to_miss,
                "are smaller than one of their layout that misses",
            ),
        ] {
            if fleets > 0 {
                reasons.push(format!("{} {why}", count(fleets)));
            }
        }
        let mut sentence = format!(
            "Candidate fleets: {}. Simulated: {}, of which {} were stopped early. Pruned: {}",
            count(self.fleets),
            count(self.simulated),
            count(self.stopped_early),
            count(self.pruned)
        );
        if !reasons.is_empty() {
            sentence += &format!(" ({})", reasons.join("; "));
        }
        sentence + "."
    }
}
