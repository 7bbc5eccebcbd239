//! The question of `--max-rate`: how much of this load does a given fleet hold?

use super::answer::Plan;
use super::counts::SearchCounts;
use super::evidence::{PlanEvidence, SpreadRun, Winner, fresh_seeds};
use super::layout::{FleetLayout, SizedFleet};
use super::margins::{Standard, shortfall};
use super::planner::Planner;
use super::question::rounded;
use super::rate::{MaxRate, RateSearch};
use super::reach::OutOfReach;
use super::search::FleetSearch;
use crate::Error;

/// A highest rate at which a fresh seed misses is lowered by this factor, at most so many times.
const RETREAT: f64 = 1.02;
const MAX_RETREATS: usize = 50;

/// A fleet, and the highest rate that it sustains with every margin.
struct FleetRate<'a> {
    /// The fleet at the workload's own rate.
    fleet: SizedFleet<'a>,
    /// Its layout at the highest.
    at_highest: FleetLayout,
    highest: MaxRate,
    seeds: Vec<SpreadRun>,
}

/// Ranks the one fleet of each of the `layouts`, and fills in the fleets and the evidence of `plan`.
pub(super) fn answer(
    planner: &Planner<'_>,
    layouts: Vec<FleetLayout>,
    plan: &mut Plan,
) -> Result<(), Error> {
    plan.search = SearchCounts::of_rates(&layouts);
    let mut found = Vec::new();
    for layout in layouts.iter().filter(|layout| layout.is_possible()) {
        found.extend(FleetRate::find(
            planner,
            layout.sized(*layout.replicas.start()),
        )?);
    }
    found.sort_by(|a, b| b.rate_for_the_money().total_cmp(&a.rate_for_the_money()));
    let Some(best) = found.first() else {
        let search = FleetSearch::new(planner, layouts.clone());
        plan.out_of_reach = Some(OutOfReach::new(planner, &search, &mut plan.near_misses)?);
        return Ok(());
    };
    let fleets: Vec<_> = found
        .iter()
        .map(|one| one.at_highest.sized(one.fleet.replicas))
        .collect();
    plan.candidates = planner.candidates(&fleets)?;
    for (candidate, one) in plan.candidates.iter_mut().zip(&found) {
        candidate.max_request_rate = Some(one.highest.request_rate);
    }

    let bare = best.bare_rate(planner)?;
    let at_bare = best.fleet.layout.at_rate(planner.question, bare.factor);
    let at_bare = at_bare.sized(best.fleet.replicas);
    let mut bare_minimum = planner.candidate(at_bare)?;
    bare_minimum.max_request_rate = Some(bare.request_rate);
    bare_minimum.shortfall = shortfall(planner, at_bare)?.map(|shortfall| shortfall.reason);
    plan.bare_minimum = Some(bare_minimum);

    let winner = Winner {
        fleet: fleets[0],
        max_rate: Some(best.highest),
        bare_max_rate: Some(bare),
        seeds: best.seeds.clone(),
    };
    plan.evidence = Some(PlanEvidence::new(
        planner,
        winner,
        &fleets,
        &mut plan.notes,
    )?);
    Ok(())
}

impl<'a> FleetRate<'a> {
    /// The highest rate of `fleet` that also holds on fresh seeds, if any does.
    fn find(planner: &Planner<'_>, fleet: SizedFleet<'a>) -> Result<Option<Self>, Error> {
        let standard = Standard::WithMargins;
        let rates = RateSearch {
            planner,
            fleet,
            standard,
            is_known_to_pass: false,
        };
        let Some(mut highest) = rates.highest()? else {
            return Ok(None);
        };
        let own_rate = highest.request_rate / highest.factor;
        for retreats in 0..MAX_RETREATS {
            let at_highest = fleet.layout.at_rate(planner.question, highest.factor);
            let passes = retreats == 0 || rates.passes(highest.factor)?;
            if passes && let Ok(seeds) = fresh_seeds(planner, at_highest.sized(fleet.replicas))? {
                return Ok(Some(Self {
                    fleet,
                    at_highest,
                    highest,
                    seeds,
                }));
            }
            highest.factor = rounded(highest.factor / RETREAT, 4);
            highest.request_rate = own_rate * highest.factor;
            highest.saturated = false;
        }
        Ok(None)
    }

    fn rate_for_the_money(&self) -> f64 {
        self.highest.factor / self.fleet.size().cost as f64
    }

    /// Its highest rate with no margin.
    fn bare_rate(&self, planner: &Planner<'_>) -> Result<MaxRate, Error> {
        let standard = Standard::Bare;
        let rates = RateSearch {
            planner,
            fleet: self.fleet,
            standard,
            is_known_to_pass: false,
        };
        Ok(match rates.highest()? {
            Some(bare) if bare.factor > self.highest.factor => bare,
            _ => self.highest,
        })
    }
}
