//! Why a target cannot be met, and the nearest one that can.

use dryserve_reports::Slo;
use serde::Serialize;

use super::kind::Kind;
use super::layout::parallelism;
use super::margins::{Shortfall, Standard, Trial};
use super::rate::{MaxRate, RateSearch, rounded};
use super::search::Search;
use super::{Candidate, Lab};
use crate::verdict::{Attainment, Check, Subject, Targets, faults};
use crate::{Error, Fleet};

/// How many of the fleets that held out longest are run to the end.
const CONTENDERS: usize = 4;
/// A fleet is doubled for as long as that brings it this much closer. A target is eased by as much.
const GAIN: f64 = 1.03;
/// How often targets are eased. Each time may bring another run to light that misses them.
const MAX_EASINGS: usize = 12;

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
    let hopeless = layouts
        .iter()
        .filter(|same| !same.iter().any(|kind| kind.is_possible()));
    let explain = |same: &Vec<&Kind>| {
        let kind = most_promising(same.iter().copied()).unwrap_or(same[0]);
        RuledOut {
            gpu: kind.gpu.clone(),
            parallelism: parallelism(&kind.scenario),
            fits: kind.misfit.is_none(),
            reason: kind
                .misfit
                .clone()
                .unwrap_or_else(|| kind.floor.reason.clone()),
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
            let reason = largest
                .map(|kind| misfit_with_advice(lab, kind))
                .unwrap_or_default();
            return Ok(Self {
                reason,
                nearest: None,
                max_rate: None,
            });
        };
        let (kind, mut closest) = closest(lab, search, promising)?;
        if closest.meets_targets {
            closest.shortfall = shortfall(lab, kind, closest.replicas)?.map(|short| short.reason);
        }
        let is_unserved = closest.checks.iter().any(|check| {
            !check.met && check.subject != Subject::Queue && check.strain.is_infinite()
        });
        let reason = match &closest.shortfall {
            _ if promising.floor.is_out_of_reach() => {
                let layout = parallelism(&promising.scenario);
                format!(
                    "on {} at {layout}, {}",
                    promising.gpu, promising.floor.reason
                )
            }
            Some(shortfall) => {
                format!(
                    "{} meets them only with no margin: {shortfall}",
                    closest.describe()
                )
            }
            None => {
                format!(
                    "the closest is {}, where {}",
                    closest.describe(),
                    faults(&closest.checks)
                )
            }
        };
        let rates = RateSearch {
            lab,
            kind,
            replicas: closest.replicas,
            standard: Standard::WithMargins,
            is_known_to_pass: false,
        };
        let is_hopeless = promising.floor.is_out_of_reach() || is_unserved;
        let max_rate = if is_hopeless { None } else { rates.highest()? };
        let nearest = nearest(lab, kind, closest.replicas)?;
        misses.push(closest);
        Ok(Self {
            reason,
            nearest,
            max_rate,
        })
    }
}

/// Why the model does not fit `kind`, with a change that was checked to work.
fn misfit_with_advice(lab: &Lab<'_>, kind: &Kind) -> String {
    let scenario = kind.with_replicas(*kind.replicas.start());
    let traffic = lab.question.load.traffic;
    match Fleet::new(&scenario, &scenario.policy[0], lab.registry, traffic) {
        Err(error) => error.to_string(),
        Ok(_) => kind.misfit.clone().unwrap_or_default(),
    }
}

/// Why a fleet does not pass with every margin, with the figures of the run that shows it.
pub(super) fn shortfall(
    lab: &Lab<'_>,
    kind: &Kind,
    replicas: u32,
) -> Result<Option<Shortfall>, Error> {
    let trial = Trial {
        gives_up: false,
        ..Trial::new(lab, kind, replicas, Standard::WithMargins)
    };
    Ok(trial.run()?.err())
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
        (
            kind,
            (4 * kind.fewest)
                .max(8)
                .clamp(*kind.replicas.start(), *kind.replicas.end()),
        )
    };
    let lasting = search
        .missing()
        .into_iter()
        .take(CONTENDERS)
        .map(|(kind, replicas)| (&search.kinds[kind], replicas));
    let fleets: Vec<_> = search
        .kinds
        .iter()
        .filter(is_alike)
        .map(ample)
        .chain(lasting)
        .collect();
    let mut runs: Vec<_> = fleets
        .iter()
        .map(|fleet| fleet.0)
        .zip(lab.candidates(&fleets)?)
        .collect();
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

/// The targets eased until so many `replicas` of `kind` pass, with the fewest replicas that do.
fn nearest(lab: &Lab<'_>, kind: &Kind, replicas: u32) -> Result<Option<Nearest>, Error> {
    let mut kind = Kind {
        floor: Default::default(),
        fewest: 1,
        fewest_prefill: 0,
        guess: replicas,
        replicas: *kind.replicas.start()..=replicas,
        ..kind.clone()
    };
    let mut targets = lab.question.load.targets.clone();
    for _ in 0..MAX_EASINGS {
        let Some(shortfall) = shortfall(lab, &kind, replicas)? else {
            break;
        };
        if !ease(&mut targets, &shortfall.checks) {
            return Ok(None);
        }
        kind.scenario.slo = targets.slos.clone();
        for goodput in &targets.goodputs {
            let class = Some(goodput.class.name.clone());
            kind.scenario
                .attainment
                .retain(|given| given.class != class);
            kind.scenario.attainment.push(Attainment {
                class,
                share: goodput.share,
            });
        }
    }
    let mut search = Search::new(lab, vec![kind]);
    search.find_each(&[0], u64::MAX)?;
    let fleet = search
        .passing()
        .first()
        .and_then(|&choice| search.candidate(choice));
    Ok(fleet.map(|fleet| Nearest {
        slo: fleet.scenario.slo.clone(),
        attainment: fleet.scenario.attainment.clone(),
        targets: targets.words(),
        fleet,
    }))
}

/// Eases each target that `checks` miss to a round number that they would meet. Returns `false` if
/// no target could make up for a miss.
fn ease(targets: &mut Targets, checks: &[Check]) -> bool {
    if checks.is_empty() || checks.iter().any(|check| check.strain.is_infinite()) {
        return false;
    }
    let (of_slos, of_goodputs) = checks.split_at(targets.slos.len());
    for (slo, check) in targets
        .slos
        .iter_mut()
        .zip(of_slos)
        .filter(|(_, check)| !check.met)
    {
        let eased = slo.limit_ms * check.strain * GAIN;
        let unit = 10f64.powf(eased.log10().floor() - 1.0);
        slo.limit_ms = rounded((eased / unit).ceil() * unit, 3);
    }
    for (goodput, check) in targets.goodputs.iter_mut().zip(of_goodputs) {
        if !check.met {
            let missed = check.strain * (1.0 - goodput.share).max(1e-9) * GAIN;
            goodput.share = ((1.0 - missed) * 1000.0).floor() / 1000.0;
        }
    }
    targets.goodputs.iter().all(|goodput| goodput.share > 0.0)
}
