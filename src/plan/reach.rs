//! Why a target cannot be met, and the nearest one that can.

use dryserve_reports::Slo;
use serde::Serialize;

use super::candidate::parallelism;
use super::kind::Kind;
use super::rate::{self, MaxRate, rounded};
use super::search::Search;
use super::targets::Targets;
use super::{Attainment, Candidate, Lab};
use crate::{Error, Slowdown};

/// How many of the fleets that held out longest are run to the end.
const CONTENDERS: usize = 4;
/// A fleet is doubled for as long as that brings it this much closer. A target is eased by as much.
const GAIN: f64 = 1.03;

/// A GPU type and a parallelism with which no number of replicas can pass.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct RuledOut {
    /// The GPU type.
    pub gpu: String,
    /// The parallelism, in words.
    pub parallelism: String,
    /// Whether the model fits. If it does, a target is out of reach.
    pub fits: bool,
    /// Why.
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

/// Eased targets, and the smallest fleet of its kind that meets them.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Nearest {
    /// The values of `--slo`.
    pub slo: Vec<Slo>,
    /// The values of `--attainment`.
    pub attainment: Vec<Attainment>,
    /// All of them in words.
    pub targets: Vec<String>,
    /// The fleet.
    pub fleet: Candidate,
}

/// The layouts of which no kind is possible.
pub(super) fn ruled_out(kinds: &[Kind]) -> Vec<RuledOut> {
    let mut layouts: Vec<Vec<&Kind>> = Vec::new();
    for kind in kinds {
        match layouts
            .iter_mut()
            .find(|same| same[0].scenario.deployment == kind.scenario.deployment)
        {
            Some(same) => same.push(kind),
            None => layouts.push(vec![kind]),
        }
    }
    let hopeless = layouts.iter().filter(|same| !same.iter().any(|kind| kind.is_possible()));
    let explain = |same: &Vec<&Kind>| {
        let kind = most_promising(same.iter().copied()).unwrap_or(same[0]);
        RuledOut {
            gpu: kind.gpu.clone(),
            parallelism: parallelism(&kind.scenario),
            fits: kind.misfit.is_none(),
            reason: kind.misfit.clone().unwrap_or_else(|| kind.floor.reason.clone()),
        }
    };
    hopeless.map(explain).collect()
}

/// The kind that fits and would do best if each request had a replica to itself.
fn most_promising<'a>(kinds: impl Iterator<Item = &'a Kind>) -> Option<&'a Kind> {
    kinds
        .filter(|kind| kind.misfit.is_none())
        .min_by(|a, b| a.floor.strain.total_cmp(&b.floor.strain))
}

impl OutOfReach {
    /// Explains a search that found nothing, and adds the closest fleet to `misses`.
    pub(super) fn new(
        lab: &Lab<'_>,
        search: &Search<'_>,
        misses: &mut Vec<Candidate>,
    ) -> Result<Self, Error> {
        let Some(promising) = most_promising(search.kinds.iter()) else {
            let largest = search.kinds.iter().max_by_key(|kind| kind.each.gpus);
            let reason = largest.and_then(|kind| kind.misfit.clone()).unwrap_or_default();
            return Ok(Self { reason, nearest: None, max_rate: None });
        };
        let (kind, closest) = closest(lab, search, promising)?;
        let rejections = closest.summary.get("rejections").and_then(|reasons| reasons.as_object());
        let rejection =
            rejections.and_then(|reasons| reasons.iter().max_by_key(|(_, count)| count.as_u64()));
        let is_unserved = closest
            .checks
            .iter()
            .any(|check| !check.met && !check.is_queue() && check.strain.is_infinite());
        let reason = match rejection {
            _ if promising.floor.is_out_of_reach() => {
                format!(
                    "on {} at {}, {}",
                    promising.gpu,
                    parallelism(&promising.scenario),
                    promising.floor.reason
                )
            }
            Some((why, requests)) if is_unserved => {
                format!("{requests} requests are rejected, because {why}")
            }
            _ => format!("the closest is {}, where {}", closest.describe(), closest.faults()),
        };
        let max_rate = match promising.floor.is_out_of_reach() || is_unserved {
            true => None,
            false => rate::highest(
                lab,
                std::slice::from_ref(&closest.scenario),
                Slowdown::default(),
                false,
            )?
            .remove(0),
        };
        let nearest = nearest(lab, kind, &closest)?;
        misses.push(closest);
        Ok(Self { reason, nearest, max_rate })
    }
}

/// The fleet that misses by least: one that held out long, or an ample one of the `promising` layout.
fn closest<'a>(
    lab: &Lab<'_>,
    search: &'a Search<'_>,
    promising: &'a Kind,
) -> Result<(&'a Kind, Candidate), Error> {
    let is_alike = |kind: &&Kind| {
        let (ours, theirs) = (&kind.scenario, &promising.scenario);
        kind.misfit.is_none()
            && ours.deployment == theirs.deployment
            && ours.engine == theirs.engine
            && ours.fleet == theirs.fleet
    };
    let ample = |kind: &'a Kind| {
        (kind, (4 * kind.fewest).max(8).clamp(*kind.replicas.start(), *kind.replicas.end()))
    };
    let lasting = search
        .missing()
        .into_iter()
        .take(CONTENDERS)
        .map(|(kind, replicas)| (&search.kinds[kind], replicas));
    let fleets: Vec<_> = search.kinds.iter().filter(is_alike).map(ample).chain(lasting).collect();
    let mut runs: Vec<_> =
        fleets.iter().map(|fleet| fleet.0).zip(lab.candidates(&fleets)?).collect();
    runs.sort_by(|a, b| a.1.strain().total_cmp(&b.1.strain()));
    // The promising kind is among its own likes, so there is a run.
    let (kind, mut closest) = runs.swap_remove(0);
    while closest.replicas < *kind.replicas.end() {
        let doubled = (2 * closest.replicas).min(*kind.replicas.end());
        let larger = lab.candidates(&[(kind, doubled)])?.remove(0);
        if !closest.is_overloaded() && larger.strain() * GAIN >= closest.strain() {
            break;
        }
        closest = larger;
    }
    Ok((kind, closest))
}

/// The targets eased to what `closest` does, in round numbers, with the fewest replicas that meet them.
fn nearest(lab: &Lab<'_>, kind: &Kind, closest: &Candidate) -> Result<Option<Nearest>, Error> {
    if closest.strain().is_infinite() {
        return Ok(None);
    }
    let (mut targets, mut checks): (Targets, _) = (lab.targets.clone(), closest.checks.iter());
    for (slo, check) in targets.slos.iter_mut().zip(&mut checks).filter(|(_, check)| !check.met) {
        let eased = slo.limit_ms * check.strain * GAIN;
        let unit = 10f64.powf(eased.log10().floor() - 1.0);
        slo.limit_ms = rounded((eased / unit).ceil() * unit, 3);
    }
    for (share, check) in targets.attainment.iter_mut().filter(|share| **share > 0.0).zip(checks) {
        if !check.met {
            *share = ((1.0 - check.strain * (1.0 - *share).max(1e-9)) * 1000.0).floor() / 1000.0;
        }
    }
    if targets.goodputs().count() < lab.targets.goodputs().count() {
        return Ok(None);
    }
    let mut kind = Kind {
        floor: Default::default(),
        fewest: 1,
        fewest_prefill: 0,
        guess: closest.replicas,
        ..kind.clone()
    };
    kind.scenario.slo = targets.slos.clone();
    kind.replicas = *kind.replicas.start()..=closest.replicas;
    let lab = Lab { targets, ..lab.clone() };
    let mut search = Search::new(&lab, vec![kind]);
    search.find_each(&[0], u64::MAX)?;
    let attainment = lab
        .targets
        .goodputs()
        .map(|(_, class, share)| Attainment { class: Some(class.name.clone()), share });
    Ok(search.passing().first().and_then(|&choice| search.candidate(choice)).map(|fleet| Nearest {
        slo: lab.targets.slos.clone(),
        attainment: attainment.collect(),
        targets: lab.targets.words(),
        fleet,
    }))
}
