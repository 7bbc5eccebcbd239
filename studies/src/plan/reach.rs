//! Why a target cannot be met, and the nearest one that can.

use dryserve_reports::Slo;
use serde::Serialize;

use super::bounds::BestCase;
use super::candidate::Candidate;
use super::describe::parallelism;
use super::layout::{FleetLayout, SizedFleet};
use super::margins::{Standard, shortfall};
use super::planner::Planner;
use super::question::rounded;
use super::rate::{MaxRate, RateSearch};
use super::search::FleetSearch;
use crate::scenario::Attainment;
use crate::verdict::{Check, CheckSubject, Targets, faults};
use crate::{Error, Fleet};

/// How many of the fleets that held out longest are run to the end.
const CONTENDERS: usize = 4;
/// A fleet is doubled for as long as that brings it this much closer. A target is eased by as much.
const MIN_GAIN: f64 = 1.03;
/// How often targets are eased. Each time may bring another run to light that misses them.
const MAX_EASINGS: usize = 12;

/// A GPU type and a parallelism with which no number of replicas can pass.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct RuledOut {
    /// The name of the GPU type.
    pub gpu: String,
    /// Such as `tensor parallel 2`.
    pub parallelism: String,
    /// Whether the model fits. If it does, a target is out of reach.
    pub fits: bool,
    /// The bound or the lack of memory, as a clause.
    pub reason: String,
}

/// Why nothing passes.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct OutOfReach {
    /// The reason, as a clause.
    pub reason: String,
    /// The nearest targets that can be met, if easing them is enough.
    pub nearest: Option<Nearest>,
    /// The highest rate at which the closest fleet passes, if easing the load is enough.
    pub max_rate: Option<MaxRate>,
}

/// Eased targets, and the smallest fleet of its layout that meets them.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Nearest {
    /// The values of `--slo`.
    pub slo: Vec<Slo>,
    /// The values of `--attainment`.
    pub attainment: Vec<Attainment>,
    /// All of them in words.
    pub targets: Vec<String>,
    /// It passes with every margin.
    pub fleet: Candidate,
}

/// The GPU types and parallelisms of which no layout is possible.
pub(super) fn ruled_out(layouts: &[FleetLayout]) -> Vec<RuledOut> {
    let mut groups: Vec<Vec<&FleetLayout>> = Vec::new();
    for layout in layouts {
        let deployment = &layout.scenario.deployment;
        match groups
            .iter_mut()
            .find(|group| group[0].scenario.deployment == *deployment)
        {
            Some(group) => group.push(layout),
            None => groups.push(vec![layout]),
        }
    }
    let mut ruled_out = Vec::new();
    for group in groups {
        if group.iter().any(|layout| layout.is_possible()) {
            continue;
        }
        let layout = most_promising(group.iter().copied()).unwrap_or(group[0]);
        ruled_out.push(RuledOut {
            gpu: layout.gpu.clone(),
            parallelism: parallelism(&layout.scenario),
            fits: layout.memory_error.is_none(),
            reason: layout
                .memory_error
                .as_ref()
                .unwrap_or(&layout.best_case.reason)
                .clone(),
        });
    }
    ruled_out
}

/// The layout that fits and would do best if each request had a replica to itself.
fn most_promising<'a>(layouts: impl Iterator<Item = &'a FleetLayout>) -> Option<&'a FleetLayout> {
    let fitting = layouts.filter(|layout| layout.memory_error.is_none());
    fitting.min_by(|a, b| {
        a.best_case
            .share_of_limit
            .total_cmp(&b.best_case.share_of_limit)
    })
}

impl OutOfReach {
    /// Explains a search that found nothing, and adds the closest fleet to `misses`.
    pub(super) fn new(
        planner: &Planner<'_>,
        search: &FleetSearch<'_>,
        misses: &mut Vec<Candidate>,
    ) -> Result<Self, Error> {
        let Some(promising) = most_promising(search.layouts.iter()) else {
            let largest = search
                .layouts
                .iter()
                .max_by_key(|layout| layout.replica_size.gpus);
            let reason = largest
                .map(|layout| memory_advice(planner, layout))
                .unwrap_or_default();
            return Ok(Self {
                reason,
                nearest: None,
                max_rate: None,
            });
        };
        let (fleet, mut closest) = closest(planner, search, promising)?;
        if closest.meets_targets {
            closest.shortfall = shortfall(planner, fleet)?.map(|shortfall| shortfall.reason);
        }
        let breaks_a_bound = promising.best_case.is_out_of_reach();
        let reason = if breaks_a_bound {
            let parallelism = parallelism(&promising.scenario);
            format!(
                "on {} at {parallelism}, {}",
                promising.gpu, promising.best_case.reason
            )
        } else if let Some(shortfall) = &closest.shortfall {
            format!(
                "{} meets them only with no margin: {shortfall}",
                closest.describe()
            )
        } else {
            format!(
                "the closest is {}, where {}",
                closest.describe(),
                faults(&closest.checks)
            )
        };

        let leaves_unserved = closest.checks.iter().any(|check| {
            check.subject != CheckSubject::Queue && check.share_of_limit.is_infinite()
        });
        let max_rate = if breaks_a_bound || leaves_unserved {
            None
        } else {
            let standard = Standard::WithMargins;
            RateSearch {
                planner,
                fleet,
                standard,
                is_known_to_pass: false,
            }
            .highest()?
        };
        misses.push(closest);
        Ok(Self {
            reason,
            nearest: nearest(planner, fleet)?,
            max_rate,
        })
    }
}

/// Why the model does not fit `layout`, with a change that was checked to work.
fn memory_advice(planner: &Planner<'_>, layout: &FleetLayout) -> String {
    let scenario = layout.sized(*layout.replicas.start()).scenario();
    let traffic = planner.question.load.traffic;
    match Fleet::new(&scenario, &scenario.policy[0], planner.registry, traffic) {
        Err(error) => error.to_string(),
        Ok(_) => layout.memory_error.clone().unwrap_or_default(),
    }
}

/// The fleet that misses by least, with its figures. It is one that held out long in the search, or
/// an ample one like the `promising` layout.
fn closest<'a>(
    planner: &Planner<'_>,
    search: &'a FleetSearch<'_>,
    promising: &'a FleetLayout,
) -> Result<(SizedFleet<'a>, Candidate), Error> {
    let mut fleets = Vec::new();
    for layout in &search.layouts {
        let is_alike = layout.scenario.deployment == promising.scenario.deployment
            && layout.scenario.engine == promising.scenario.engine
            && layout.scenario.fleet == promising.scenario.fleet;
        if is_alike && layout.memory_error.is_none() {
            let ample = (4 * layout.min_replicas).max(8);
            fleets
                .push(layout.sized(ample.clamp(*layout.replicas.start(), *layout.replicas.end())));
        }
    }
    fleets.extend(
        search
            .missing()
            .into_iter()
            .take(CONTENDERS)
            .map(|choice| search.fleet(choice)),
    );
    let mut runs: Vec<_> = fleets
        .iter()
        .copied()
        .zip(planner.candidates(&fleets)?)
        .collect();
    runs.sort_by(|(_, a), (_, b)| a.share_of_limit().total_cmp(&b.share_of_limit()));

    // The promising layout is like itself, so there is a run.
    let (mut fleet, mut closest) = runs.swap_remove(0);
    let most = *fleet.layout.replicas.end();
    while fleet.replicas < most {
        let doubled = fleet.layout.sized((2 * fleet.replicas).min(most));
        let larger = planner.candidate(doubled)?;
        let gains = larger.share_of_limit() * MIN_GAIN < closest.share_of_limit();
        if !gains && !closest.is_overloaded() {
            break;
        }
        fleet = doubled;
        closest = larger;
    }
    Ok((fleet, closest))
}

/// The targets eased until `closest` passes, with the fewest replicas of its layout that do.
fn nearest(planner: &Planner<'_>, closest: SizedFleet<'_>) -> Result<Option<Nearest>, Error> {
    // The bounds were those of the old targets.
    let mut layout = FleetLayout {
        best_case: BestCase::default(),
        min_replicas: 1,
        min_prefill_replicas: 0,
        first_guess: closest.replicas,
        replicas: *closest.layout.replicas.start()..=closest.replicas,
        ..closest.layout.clone()
    };
    let mut targets = planner.question.load.targets.clone();
    for _ in 0..MAX_EASINGS {
        let Some(shortfall) = shortfall(planner, layout.sized(closest.replicas))? else {
            break;
        };
        if !ease(&mut targets, &shortfall.checks) {
            return Ok(None);
        }
        layout.scenario.slo = targets.slos.clone();
        for goodput in &targets.goodputs {
            let class = Some(goodput.class.name.clone());
            layout
                .scenario
                .attainment
                .retain(|given| given.class != class);
            layout.scenario.attainment.push(Attainment {
                class,
                share: goodput.share,
            });
        }
    }
    let mut search = FleetSearch::new(planner, vec![layout]);
    search.find_each(&[0], u64::MAX)?;
    let Some(fleet) = search.best().and_then(|best| search.candidate(best)) else {
        return Ok(None);
    };
    Ok(Some(Nearest {
        slo: fleet.scenario.slo.clone(),
        attainment: fleet.scenario.attainment.clone(),
        targets: targets.words(),
        fleet,
    }))
}

/// Eases each target that `checks` miss to a round number that they would meet. Returns `false` if
/// no target could make up for a miss.
fn ease(targets: &mut Targets, checks: &[Check]) -> bool {
    if checks.is_empty()
        || checks
            .iter()
            .any(|check| check.share_of_limit.is_infinite())
    {
        return false;
    }
    let (of_slos, of_goodputs) = checks.split_at(targets.slos.len());
    for (slo, check) in targets.slos.iter_mut().zip(of_slos) {
        if !check.met {
            let eased_ms = slo.limit_ms * check.share_of_limit * MIN_GAIN;
            let second_digit_ms = 10f64.powf(eased_ms.log10().floor() - 1.0);
            slo.limit_ms = rounded((eased_ms / second_digit_ms).ceil() * second_digit_ms, 3);
        }
    }
    for (goodput, check) in targets.goodputs.iter_mut().zip(of_goodputs) {
        if !check.met {
            let missed = check.share_of_limit * (1.0 - goodput.share).max(1e-9) * MIN_GAIN;
            goodput.share = ((1.0 - missed) * 1000.0).floor() / 1000.0;
        }
    }
    targets.goodputs.iter().all(|goodput| goodput.share > 0.0)
}
