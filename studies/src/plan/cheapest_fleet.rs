//! The usual question: what is the cheapest fleet that holds this load?

use super::answer::Plan;
use super::candidate::Candidate;
use super::evidence::{PlanEvidence, SpreadRun, Winner, fresh_seeds};
use super::layout::{FleetLayout, SizedFleet};
use super::margins::{Standard, shortfall};
use super::planner::Planner;
use super::rate::RateSearch;
use super::reach::OutOfReach;
use super::search::{FleetChoice, FleetSearch};
use crate::Error;

/// Runners-up are sized for as long as they cost at most this many times the best.
const RUNNER_UP_RANGE: u64 = 2;
/// How many cheaper fleets that miss are run to the end, to show by how much.
const NEAR_MISSES: usize = 4;

/// Searches the `layouts`, and fills in the fleets and the evidence of `plan`.
pub(super) fn answer(
    planner: &Planner<'_>,
    layouts: Vec<FleetLayout>,
    plan: &mut Plan,
) -> Result<(), Error> {
    let mut search = FleetSearch::new(planner, layouts);
    let seeds = find_winner(planner, &mut search)?;
    let passing = search.passing();
    plan.search = search.counts();
    plan.candidates = passing
        .iter()
        .filter_map(|&choice| search.candidate(choice))
        .collect();
    plan.bare_minimum = bare_minimum(planner, &search)?;
    let Some(&best) = passing.first() else {
        plan.out_of_reach = Some(OutOfReach::new(planner, &search, &mut plan.near_misses)?);
        return Ok(());
    };
    plan.near_misses = near_misses(planner, &search, best)?;

    let mut leaders: Vec<SizedFleet<'_>> = Vec::new();
    for fleet in passing.iter().map(|&choice| search.fleet(choice)) {
        if leaders
            .iter()
            .all(|leader| leader.layout.gpu != fleet.layout.gpu)
        {
            leaders.push(fleet);
        }
    }
    let fleet = search.fleet(best);
    let highest_rate = |standard| {
        RateSearch {
            planner,
            fleet,
            standard,
            is_known_to_pass: true,
        }
        .highest()
    };
    let winner = Winner {
        fleet,
        max_rate: highest_rate(Standard::WithMargins)?,
        bare_max_rate: highest_rate(Standard::Bare)?,
        seeds,
    };
    let mut evidence = PlanEvidence::new(planner, winner, &leaders, &mut plan.notes)?;
    let duration_s = plan.candidates[0].number("duration").unwrap_or(0.0);
    evidence.add_other_sizes(planner, &leaders, duration_s)?;
    plan.evidence = Some(evidence);
    Ok(())
}

/// Searches until the best fleet also holds on fresh seeds, and returns how it does on them.
fn find_winner(
    planner: &Planner<'_>,
    search: &mut FleetSearch<'_>,
) -> Result<Vec<SpreadRun>, Error> {
    loop {
        search.find_best(planner.options.exhaustive)?;
        if let Some(best) = search.best() {
            let most_cost = search.cost(best).saturating_mul(RUNNER_UP_RANGE);
            search.find_each(&rivals(&search.layouts, best.layout), most_cost)?;
            search.shrink_best()?;
        }
        let Some(best) = search.best() else {
            return Ok(Vec::new());
        };
        match fresh_seeds(planner, search.fleet(best))? {
            Ok(seeds) => return Ok(seeds),
            Err(shortfall) => search.disqualify(best, shortfall),
        }
    }
}

/// The layouts with default settings that share their policy or their GPUs with the layout `best`.
fn rivals(layouts: &[FleetLayout], best: usize) -> Vec<usize> {
    let best = &layouts[best].scenario;
    let mut rivals = Vec::new();
    for (index, layout) in layouts.iter().enumerate() {
        let own = &layout.scenario;
        let is_alike = own.policy == best.policy || own.deployment == best.deployment;
        if layout.departures == 0 && is_alike {
            rivals.push(index);
        }
    }
    rivals
}

/// The cheapest fleet that passes with no margin, which is the best of `search` if none is cheaper.
fn bare_minimum(
    planner: &Planner<'_>,
    search: &FleetSearch<'_>,
) -> Result<Option<Candidate>, Error> {
    let best = search.best();
    let mut bare = FleetSearch::bare(
        planner,
        search.layouts.clone(),
        best.map(|best| search.cost(best)),
    );
    bare.find_best(planner.options.exhaustive)?;
    let Some(cheapest) = bare.best() else {
        return Ok(best.and_then(|best| search.candidate(best)));
    };
    // A fleet that fails only on a fresh seed has its reason from the search.
    let with_figures = shortfall(planner, bare.fleet(cheapest))?;
    let shortfall = with_figures.as_ref().or(search.shortfall(cheapest));
    let shortfall = shortfall.map(|shortfall| shortfall.reason.clone());
    Ok(bare
        .candidate(cheapest)
        .map(|fleet| Candidate { shortfall, ..fleet }))
}

/// The best fleet with a replica fewer, and for each other GPU type and parallelism the cheaper
/// fleet that held out longest.
fn near_misses(
    planner: &Planner<'_>,
    search: &FleetSearch<'_>,
    best: FleetChoice,
) -> Result<Vec<Candidate>, Error> {
    let mut misses = Vec::new();
    if search.is_tried(best.with_one_fewer()) {
        misses.push(best.with_one_fewer());
    }
    let deployment = |choice: FleetChoice| &search.layouts[choice.layout].scenario.deployment;
    for choice in search.missing() {
        let is_new = misses
            .iter()
            .all(|&miss| deployment(miss) != deployment(choice));
        if is_new && search.cost(choice) < search.cost(best) && misses.len() < NEAR_MISSES {
            misses.push(choice);
        }
    }

    let fleets: Vec<_> = misses.iter().map(|&choice| search.fleet(choice)).collect();
    let mut candidates = planner.candidates(&fleets)?;
    for (candidate, &choice) in candidates.iter_mut().zip(&misses) {
        if candidate.meets_targets {
            candidate.shortfall = search
                .shortfall(choice)
                .map(|shortfall| shortfall.reason.clone());
        }
    }
    Ok(candidates)
}
