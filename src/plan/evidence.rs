//! How sure the answer is, what limits it, and what would change it.

use dryserve_reports::text::number;
use serde::Serialize;

use super::kind::Kind;
use super::rate::{self, MaxRate, scaled};
use super::search::Search;
use super::{Binding, Candidate, Check, Lab, Options, launch_command};
use crate::jobs::{Diagnosis, Figures, Job};
use crate::sweep::{is_random, reseeded};
use crate::{Error, Fleet, Scenario, Slowdown};

const SEEDS: u32 = 5;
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
    /// The most load that it sustains, if the load has a rate.
    pub max_rate: Option<MaxRate>,
    /// How it does under each seed or, if nothing is random, in each window of the trace.
    pub spread: Vec<Sample>,
    /// Whether it still passes if steps are slower than predicted.
    pub model_error: Option<ModelError>,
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
    /// Whether that is the cost model's measured error, rather than `--model-error`.
    pub measured: bool,
    /// Whether it still passes.
    pub survives: bool,
    /// How it does.
    pub checks: Vec<Check>,
    /// If it does not pass, the best fleet that does. Its figures are those with slower steps.
    pub fleet: Option<Candidate>,
    /// With `--max-rate`, the highest rate with slower steps.
    pub max_request_rate: Option<f64>,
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

impl Evidence {
    /// For the first of the fleets that are `passing`, whose run lasts `duration_s`.
    pub(super) fn of_fleet(
        lab: &Lab<'_>,
        options: &Options,
        passing: &[Choice<'_>],
        duration_s: f64,
        notes: &mut Vec<String>,
    ) -> Result<Self, Error> {
        let (kind, replicas) = passing[0];
        let max_rate =
            rate::highest(lab, &[kind.with_replicas(replicas)], Slowdown::default(), true)?
                .remove(0);
        let mut leaders: Vec<Choice<'_>> = Vec::new();
        for &fleet in passing {
            if leaders.iter().all(|leader| leader.0.gpu != fleet.0.gpu) {
                leaders.push(fleet);
            }
        }
        let mut evidence =
            Self::new(lab, options, passing[0], max_rate.map(|most| most.factor), notes)?;
        evidence.max_rate = max_rate;
        if let Some((most, rate)) = max_rate.zip(lab.rate) {
            let fleets = leaders.iter().map(|&fleet| (fleet, rate, most.factor));
            evidence.load_curves = curves(lab, fleets)?;
        }
        if let Some(error) = evidence.model_error.as_mut().filter(|error| !error.survives) {
            error.fleet = survivor(lab, passing, error.slowdown)?;
        }
        evidence.what_if = what_if(lab, passing[0], &evidence.spread)?;
        let mut losing = kind.clone();
        losing.scenario.fleet.lose_replica_at.push(rate::rounded(duration_s / 2.0, 2));
        if losing.allows(replicas) {
            evidence.after_loss =
                lab.candidates(&[(&losing, replicas)])?.pop().map(|fleet| fleet.checks);
        }
        let mut neighbours = Vec::new();
        for &(kind, replicas) in &leaders {
            let mut sizes =
                vec![replicas - 1, replicas + 1, (3 * replicas).div_ceil(2), 2 * replicas];
            sizes.dedup();
            let sizes = sizes.into_iter().filter(|size| kind.allows(*size));
            neighbours.extend(sizes.map(|size| (kind, size)));
        }
        evidence.neighbours = lab.candidates(&neighbours)?;
        Ok(evidence)
    }

    /// For the first of `fleets`, whose scenarios are at their highest rates.
    pub(super) fn of_rate(
        lab: &Lab<'_>,
        options: &Options,
        fleets: &[(Choice<'_>, MaxRate)],
        notes: &mut Vec<String>,
    ) -> Result<Self, Error> {
        let (best, highest) = fleets[0];
        let mut evidence = Self::new(lab, options, best, Some(1.0), notes)?;
        evidence.max_rate = Some(highest);
        evidence.load_curves =
            curves(lab, fleets.iter().map(|&(fleet, most)| (fleet, most.request_rate, 1.0)))?;
        if let Some(error) = &mut evidence.model_error {
            let fleet = Scenario {
                workload: lab.scenario.workload.clone(),
                ..best.0.with_replicas(best.1)
            };
            let slower = rate::highest(lab, &[fleet], error.slowdown, false)?.remove(0);
            error.max_request_rate = slower.map(|most| most.request_rate);
        }
        Ok(evidence)
    }

    /// What both questions share. The fleet sustains `limit` times its scenario's load.
    fn new(
        lab: &Lab<'_>,
        options: &Options,
        (kind, replicas): Choice<'_>,
        limit: Option<f64>,
        notes: &mut Vec<String>,
    ) -> Result<Self, Error> {
        let scenario = kind.with_replicas(replicas);
        let fleet = Fleet::new(&scenario, &scenario.policy[0], lab.registry, lab.load.traffic)?;
        let error = model_error(options, &fleet);
        let diagnosed = |scenario: &Scenario| Job { diagnose: true, ..Job::new(scenario) };
        let strained = limit.map_or_else(
            || kind.with_replicas(replicas - u32::from(kind.allows(replicas - 1))),
            |limit| scaled(&scenario, limit * PAST),
        );
        let slower = error.iter().map(|&slowdown| Job { slowdown, ..Job::new(&scenario) });
        let seeds = if is_random(&scenario, lab.load) { 1..SEEDS } else { 0..0 };
        let reseeded: Vec<_> = reseeded(&scenario, seeds).collect();
        let jobs = [diagnosed(&scenario), diagnosed(&strained)]
            .into_iter()
            .chain(reseeded.iter().map(Job::new));
        let runs = lab.finish(jobs.chain(slower))?;
        let [diagnosis, at_limit] =
            [0, 1].map(|index| runs[index].diagnosis.clone().unwrap_or_default());
        let checks = |run: &Figures| lab.targets.checks(run);
        let spread = match &reseeded[..] {
            [] => windows(&diagnosis),
            others => {
                let seeded =
                    [(&scenario, &runs[0])].into_iter().chain(others.iter().zip(&runs[2..]));
                let sample = |(scenario, run): (&Scenario, _)| Sample {
                    name: format!("Seed {}", scenario.seed.unwrap_or(0)),
                    is_seed: true,
                    checks: checks(run),
                };
                seeded.map(sample).collect()
            }
        };
        let model_error = error.zip(runs.last()).map(|(slowdown, run)| ModelError {
            slowdown,
            measured: options.model_error.is_none(),
            survives: lab.targets.are_met(run),
            checks: checks(run),
            fleet: None,
            max_request_rate: None,
        });
        notes.extend(runs[0].notes.iter().cloned());
        Ok(Self {
            max_rate: None,
            spread,
            model_error,
            binds: Binding::of(
                &at_limit,
                runs[1].summary.preemptions,
                &checks(&runs[1]),
                fleet.prefill.is_some(),
            ),
            diagnosis,
            after_loss: None,
            what_if: Vec::new(),
            load_curves: Vec::new(),
            neighbours: Vec::new(),
            launch: launch_command(&scenario, lab.registry, lab.load.traffic)?,
        })
    }
}

/// How much steps are slowed: prompts by the error in TTFT, and decoding by that in TPOT.
fn model_error(options: &Options, fleet: &Fleet) -> Option<Slowdown> {
    let error = fleet.deployment.model_error(fleet.facts());
    let shares = options.model_error.map(|share| [share; 2]).or(Some([error.ttft, error.tpot]));
    shares.map(|[prefill, decode]| Slowdown { prefill, decode })
}

fn windows(diagnosis: &Diagnosis) -> Vec<Sample> {
    let in_minutes = diagnosis.windows.last().is_some_and(|last| last.to_s > 1200.0);
    let (unit, seconds) = if in_minutes { ("min", 60.0) } else { ("s", 1.0) };
    let time = |at: f64| if at / seconds < 0.5 { "0".to_owned() } else { number(at / seconds) };
    let windows = diagnosis.windows.iter().filter(|window| !window.verdicts.is_empty());
    let sample = |window: &crate::jobs::Window| Sample {
        name: format!("{} to {} {unit}", time(window.from_s), time(window.to_s)),
        is_seed: false,
        checks: window.verdicts.iter().map(Check::of).collect(),
    };
    windows.map(sample).collect()
}

/// The curve of each fleet, given with its scenario's rate and the multiple of that which is its limit.
fn curves<'a>(
    lab: &Lab<'_>,
    fleets: impl Iterator<Item = (Choice<'a>, f64, f64)>,
) -> Result<Vec<Curve>, Error> {
    let fleets: Vec<_> = fleets.take(CURVES).collect();
    let (mut jobs, mut places) = (Vec::new(), Vec::new());
    for share in CURVE {
        for (index, &((kind, replicas), rate, limit)) in fleets.iter().enumerate() {
            let factor = rate::rounded(share * limit, 4);
            if rate * factor >= lab.least_factor() * lab.rate.unwrap_or(rate) {
                jobs.push(Job::new(&scaled(&kind.with_replicas(replicas), factor)));
                places.push((index, rate * factor));
            }
        }
    }
    let name = |kind: &Kind, replicas| {
        format!("{} × {}, {}", kind.size(replicas).gpus, kind.gpu, kind.scenario.policy[0])
    };
    let mut curves: Vec<_> = fleets
        .iter()
        .map(|&((kind, replicas), ..)| Curve { fleet: name(kind, replicas), points: Vec::new() })
        .collect();
    for ((index, request_rate), Figures { summary, .. }) in
        places.into_iter().zip(lab.finish(jobs)?)
    {
        let dryserve_reports::Summary { p99_ttft_ms, p99_tpot_ms, ctx_phase_ratio, .. } = summary;
        curves[index].points.push(CurvePoint {
            request_rate,
            p99_ttft_ms,
            p99_tpot_ms,
            ctx_phase_ratio,
        });
    }
    Ok(curves)
}

/// The best of the `passing` kinds, with as many replicas as it needs when steps are slower.
fn survivor(
    lab: &Lab<'_>,
    passing: &[Choice<'_>],
    slowdown: Slowdown,
) -> Result<Option<Candidate>, Error> {
    let slowed =
        |&(kind, replicas): &Choice<'_>| Kind { slowdown, ..kind.resized(replicas, replicas) };
    let mut search = Search::new(lab, passing.iter().map(slowed).collect());
    for index in 0..passing.len() {
        let cheaper = search.passing().first().map_or(u64::MAX, |&best| search.size(best).cost - 1);
        search.find_each(&[index], cheaper)?;
    }
    Ok(search.passing().first().and_then(|&best| search.candidate(best)))
}

/// The replicas that the kind needs for more traffic, to lose one, and under the seeds that it misses.
fn what_if(
    lab: &Lab<'_>,
    (kind, replicas): Choice<'_>,
    spread: &[Sample],
) -> Result<Vec<WhatIf>, Error> {
    let mut cases = Vec::new();
    for factor in GROWTH.into_iter().filter(|_| lab.rate.is_some()) {
        let grown = |replicas: u32| (f64::from(replicas) * factor).ceil() as u32;
        let mut scenario = rate::grown(lab, &kind.scenario, factor);
        scenario.fleet.prefill_replicas = scenario.fleet.prefill_replicas.map(grown);
        cases.push((
            format!("{factor}× the traffic"),
            Kind { scenario, ..kind.resized(replicas, grown(replicas)) },
        ));
    }
    let mut spare = kind.resized(replicas + 1, replicas + 1);
    spare.scenario.fleet.lose_replica_at.push(0.0);
    cases.push(("One replica down".to_owned(), spare));
    let seeds = reseeded(&kind.scenario, 0..SEEDS).zip(spread);
    for (scenario, sample) in
        seeds.filter(|(_, seed)| seed.is_seed && seed.checks.iter().any(|check| !check.met))
    {
        cases.push((
            sample.name.clone(),
            Kind { scenario, ..kind.resized(replicas + 1, replicas + 1) },
        ));
    }
    let (names, kinds): (Vec<_>, Vec<_>) = cases.into_iter().unzip();
    let mut search = Search::new(lab, kinds);
    search.find_each(&Vec::from_iter(0..names.len()), u64::MAX)?;
    let fleet = |index: usize| search.candidate((index, search.smallest(index)?));
    Ok(names
        .into_iter()
        .enumerate()
        .map(|(index, case)| WhatIf { case, fleet: fleet(index) })
        .collect())
}
