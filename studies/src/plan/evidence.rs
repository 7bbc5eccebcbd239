//! How sure the answer is, what limits it, and what would change it.

use dryserve_reports::text::number;
use serde::Serialize;

use super::kind::Kind;
use super::margins::{FIRST_UNUSED_SEED, Shortfall, Standard, worst_of};
use super::rate::{MaxRate, RateSearch, rounded};
use super::search::Search;
use super::{Binding, Candidate, Lab, Options, launch_command};
use crate::jobs::{Diagnosis, Figures, Job};
use crate::sweep::{is_random, reseeded};
use crate::verdict::{Check, all_met, faults};
use crate::{Error, Fleet, LoadForm, Slowdown};

/// The seeds on which the best fleet is tried last, and fewer for a load of many requests.
const SEEDS: u32 = 10;
const SEEDS_OF_LONG_LOAD: u32 = 3;
const LONG_LOAD_REQUESTS: usize = 50_000;
const GROWTH: [f64; 3] = [1.5, 2.0, 4.0];
/// The loads at which curves are drawn, as shares of the highest that the best fleet sustains.
const CURVE: [f64; 6] = [0.2, 0.4, 0.6, 0.8, 1.0, 1.2];
/// The most fleets with a curve.
const CURVES: usize = 3;
/// How far past its highest rate a fleet is taken to see what gives way.
const PAST: f64 = 1.03;

/// A kind, and its number of replicas.
type Choice<'a> = (&'a Kind, u32);

/// What is known of the best fleet, beyond its own run.
#[derive(Debug, Clone, Serialize)]
pub struct Evidence {
    /// The most load that it sustains with every margin, if the load has a rate.
    pub max_rate: Option<MaxRate>,
    /// The same with no margin.
    pub bare_max_rate: Option<MaxRate>,
    /// How it does under seeds that the search did not use or, if nothing is random, in each of a
    /// few windows of the run.
    pub spread: Vec<Sample>,
    /// How it does if steps are slower than predicted.
    pub model_error: ModelError,
    /// How it does if one of several replicas is lost half way through, and not replaced.
    pub after_loss: Option<Vec<Check>>,
    /// What limits it.
    pub binds: Binding,
    /// Where its time goes.
    pub diagnosis: Diagnosis,
    /// The smallest fleet of its kind under other conditions.
    pub what_if: Vec<WhatIf>,
    /// Latency against load, for the best fleet of each GPU type.
    pub load_curves: Vec<Curve>,
    /// Those fleets with other numbers of replicas.
    #[serde(skip)]
    pub neighbours: Vec<Candidate>,
    /// The command that starts one replica, if a real engine has its policy.
    pub launch: Option<String>,
}

/// One seed, or one window.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Sample {
    /// Which.
    pub name: String,
    /// Whether it is a seed.
    pub is_seed: bool,
    /// How it did.
    pub checks: Vec<Check>,
}

/// The best fleet, had the cost model been too hopeful.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct ModelError {
    /// How much longer its steps were made.
    pub slowdown: Slowdown,
    /// Whether that is an error that was measured, rather than `--model-error`.
    pub measured: bool,
    /// Whether it was measured on deployments of this kind. If not, it is the wider margin.
    pub measured_on_this_kind: bool,
    /// Whether it still passes.
    pub survives: bool,
    /// How it does.
    pub checks: Vec<Check>,
}

/// The fleet that another case needs.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct WhatIf {
    /// The case, in words.
    pub case: String,
    /// The fleet, unless more replicas do not help.
    pub fleet: Option<Candidate>,
}

/// One fleet at several loads.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Curve {
    /// The fleet's GPUs.
    pub fleet: String,
    /// Its figures, by rising load.
    pub points: Vec<CurvePoint>,
}

/// One fleet at one load. The figures are those of a summary.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct CurvePoint {
    /// Requests a second.
    pub request_rate: f64,
    /// The p99 time to first token.
    pub p99_ttft_ms: Option<f64>,
    /// The p99 time per output token.
    pub p99_tpot_ms: Option<f64>,
    /// The ctx-phase ratio.
    pub ctx_phase_ratio: Option<f64>,
}

/// How a fleet does under seeds that no search uses. It is empty if nothing is random.
pub(super) fn fresh_seeds(
    lab: &Lab<'_>,
    (kind, replicas): Choice<'_>,
) -> Result<Result<Vec<Sample>, Shortfall>, Error> {
    let scenario = kind.with_replicas(replicas);
    let load = &lab.question.load;
    let count = match load.workload.requests.len() {
        _ if !is_random(&scenario, load) => 0,
        ..LONG_LOAD_REQUESTS => SEEDS,
        _ => SEEDS_OF_LONG_LOAD,
    };
    let seeded: Vec<_> =
        reseeded(&scenario, FIRST_UNUSED_SEED..FIRST_UNUSED_SEED + count).collect();
    let jobs = seeded.iter().map(|scenario| Job {
        form: LoadForm::Sample,
        ..Job::new(scenario)
    });
    let mut samples = Vec::new();
    for (scenario, run) in seeded.iter().zip(lab.finish(jobs)?) {
        let name = format!("Seed {}", scenario.seed.unwrap_or(0));
        samples.push(Sample {
            name,
            is_seed: true,
            checks: run.judgement.checks,
        });
    }
    let worst = worst_of(samples.iter().map(|sample| sample.checks.clone()));
    if all_met(&worst) {
        return Ok(Ok(samples));
    }
    Ok(Err(Shortfall {
        reason: format!("under another seed, {}", faults(&worst)),
        checks: worst,
    }))
}

/// The best fleet, and what is known of it already.
pub(super) struct Winner<'a> {
    /// The fleet under the load that the report is about.
    pub fleet: Choice<'a>,
    pub max_rate: Option<MaxRate>,
    pub bare_max_rate: Option<MaxRate>,
    /// What [`fresh_seeds`] found.
    pub seeds: Vec<Sample>,
}

impl Evidence {
    /// For the first of the fleets that are `passing`, whose run lasts `duration_s`.
    pub(super) fn of_fleet(
        lab: &Lab<'_>,
        options: &Options,
        passing: &[Choice<'_>],
        seeds: Vec<Sample>,
        duration_s: f64,
        notes: &mut Vec<String>,
    ) -> Result<Self, Error> {
        let (kind, replicas) = passing[0];
        let highest = |standard| {
            RateSearch {
                lab,
                kind,
                replicas,
                standard,
                is_known_to_pass: true,
            }
            .highest()
        };
        let winner = Winner {
            fleet: passing[0],
            max_rate: highest(Standard::WithMargins)?,
            bare_max_rate: highest(Standard::Bare)?,
            seeds,
        };
        let mut evidence = Self::new(lab, options, winner, notes)?;
        let mut leaders: Vec<Choice<'_>> = Vec::new();
        for &fleet in passing {
            if leaders.iter().all(|leader| leader.0.gpu != fleet.0.gpu) {
                leaders.push(fleet);
            }
        }
        if let Some(most) = evidence.bare_max_rate {
            evidence.load_curves = curves(lab, &leaders, most.factor)?;
        }
        evidence.what_if = what_if(lab, passing[0])?;
        let mut losing = kind.clone();
        losing
            .scenario
            .fleet
            .lose_replica_at
            .push(rounded(duration_s / 2.0, 2));
        if losing.allows(replicas) {
            evidence.after_loss = lab
                .candidates(&[(&losing, replicas)])?
                .pop()
                .map(|fleet| fleet.checks);
        }
        let mut neighbours = Vec::new();
        for &(kind, replicas) in &leaders {
            let mut sizes = vec![
                replicas - 1,
                replicas + 1,
                (3 * replicas).div_ceil(2),
                2 * replicas,
            ];
            sizes.dedup();
            let sizes = sizes.into_iter().filter(|size| kind.allows(*size));
            neighbours.extend(sizes.map(|size| (kind, size)));
        }
        evidence.neighbours = lab.candidates(&neighbours)?;
        Ok(evidence)
    }

    /// For the `winner` among `fleets`, whose scenarios are at their highest rates.
    pub(super) fn of_rate(
        lab: &Lab<'_>,
        options: &Options,
        winner: Winner<'_>,
        fleets: &[Choice<'_>],
        notes: &mut Vec<String>,
    ) -> Result<Self, Error> {
        let own_factor = winner.fleet.0.rate_factor;
        let mut evidence = Self::new(lab, options, winner, notes)?;
        let limit = evidence
            .bare_max_rate
            .map_or(1.0, |most| most.factor / own_factor);
        evidence.load_curves = curves(lab, fleets, limit)?;
        Ok(evidence)
    }

    /// What both questions share.
    fn new(
        lab: &Lab<'_>,
        options: &Options,
        winner: Winner<'_>,
        notes: &mut Vec<String>,
    ) -> Result<Self, Error> {
        let (kind, replicas) = winner.fleet;
        let scenario = kind.with_replicas(replicas);
        let traffic = lab.question.load.traffic;
        let fleet = Fleet::new(&scenario, &scenario.policy[0], lab.registry, traffic)?;
        let strained = match winner.bare_max_rate {
            Some(most) => lab.question.at_rate(&scenario, most.factor * PAST),
            None => kind.with_replicas(replicas - u32::from(kind.allows(replicas - 1))),
        };
        let runs = lab.finish([
            Job {
                diagnose: true,
                form: LoadForm::Sample,
                ..Job::new(&scenario)
            },
            Job {
                diagnose: true,
                ..lab.steady_job(&strained)
            },
            Job {
                slowdown: kind.slowdown,
                ..lab.steady_job(&scenario)
            },
        ])?;
        let [own, at_limit, slower] = [&runs[0], &runs[1], &runs[2]];
        notes.extend(own.notes.iter().cloned());

        let diagnosis = own.diagnosis.clone().unwrap_or_default();
        let measured = options.model_error.is_none();
        Ok(Self {
            max_rate: winner.max_rate,
            bare_max_rate: winner.bare_max_rate,
            spread: if winner.seeds.is_empty() {
                windows(&diagnosis)
            } else {
                winner.seeds
            },
            model_error: ModelError {
                slowdown: kind.slowdown,
                measured,
                measured_on_this_kind: measured
                    && fleet.deployment.model_error(fleet.facts()).measured,
                survives: all_met(&slower.judgement.checks),
                checks: slower.judgement.checks.clone(),
            },
            binds: Binding::of(
                &at_limit.diagnosis.clone().unwrap_or_default(),
                at_limit.summary.preemptions,
                &at_limit.judgement.checks,
                fleet.prefill.is_some(),
            ),
            diagnosis,
            after_loss: None,
            what_if: Vec::new(),
            load_curves: Vec::new(),
            neighbours: Vec::new(),
            launch: launch_command(&scenario, lab.registry, traffic)?,
        })
    }
}

fn windows(diagnosis: &Diagnosis) -> Vec<Sample> {
    let in_minutes = diagnosis
        .windows
        .last()
        .is_some_and(|last| last.to_s > 1200.0);
    let (unit, seconds) = if in_minutes {
        ("min", 60.0)
    } else {
        ("s", 1.0)
    };
    let time = |at: f64| {
        if at / seconds < 0.5 {
            "0".to_owned()
        } else {
            number(at / seconds)
        }
    };
    let windows = diagnosis
        .windows
        .iter()
        .filter(|window| !window.checks.is_empty());
    let sample = |window: &crate::jobs::Window| Sample {
        name: format!("{} to {} {unit}", time(window.from_s), time(window.to_s)),
        is_seed: false,
        checks: window.checks.clone(),
    };
    windows.map(sample).collect()
}

/// The curve of each fleet, up to a little past `limit` times its scenario's rate.
fn curves(lab: &Lab<'_>, fleets: &[Choice<'_>], limit: f64) -> Result<Vec<Curve>, Error> {
    let question = lab.question;
    let mut curves = Vec::new();
    for &(kind, replicas) in fleets.iter().take(CURVES) {
        let mut factors = CURVE
            .map(|share| rounded(share * limit * kind.rate_factor, 4))
            .to_vec();
        factors.retain(|&factor| factor >= question.least_factor());
        let scenario = kind.with_replicas(replicas);
        let jobs = factors
            .iter()
            .map(|&factor| lab.steady_job(&question.at_rate(&scenario, factor)));
        let mut points = Vec::new();
        for (factor, Figures { summary, .. }) in factors.iter().zip(lab.finish(jobs)?) {
            points.push(CurvePoint {
                request_rate: question.rate.unwrap_or(0.0) * factor,
                p99_ttft_ms: summary.p99_ttft_ms,
                p99_tpot_ms: summary.p99_tpot_ms,
                ctx_phase_ratio: summary.ctx_phase_ratio,
            });
        }
        let fleet = format!(
            "{} × {}, {}",
            kind.size(replicas).gpus,
            kind.gpu,
            scenario.policy[0]
        );
        curves.push(Curve { fleet, points });
    }
    Ok(curves)
}

/// The replicas that the kind needs for more traffic, and to lose one, with every margin.
fn what_if(lab: &Lab<'_>, (kind, replicas): Choice<'_>) -> Result<Vec<WhatIf>, Error> {
    let mut cases = Vec::new();
    let mut kinds = Vec::new();
    for factor in GROWTH.into_iter().filter(|_| lab.question.rate.is_some()) {
        let grown = |replicas: u32| (f64::from(replicas) * factor).ceil() as u32;
        let mut busier = kind.at_rate(lab.question, factor);
        let fleet = &mut busier.scenario.fleet;
        fleet.prefill_replicas = fleet.prefill_replicas.map(grown);
        cases.push(format!("{factor}× the traffic"));
        kinds.push(busier.resized(replicas, grown(replicas)));
    }
    let mut spare = kind.resized(replicas + 1, replicas + 1);
    spare.scenario.fleet.lose_replica_at.push(0.0);
    cases.push("One replica down".to_owned());
    kinds.push(spare);

    let mut search = Search::new(lab, kinds);
    search.find_each(&Vec::from_iter(0..cases.len()), u64::MAX)?;
    let what_if = |(index, case)| {
        let fleet = search
            .smallest(index)
            .and_then(|replicas| search.candidate((index, replicas)));
        WhatIf { case, fleet }
    };
    Ok(cases.into_iter().enumerate().map(what_if).collect())
}
