//! Refits the built-in end-to-end parameters, and scores them on what they were not fitted to.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use dryserve_cost::{Fitted, Tuning, Validated};
use dryserve_sim::Runtime;
use rayon::prelude::*;

use super::fit::{Estimate, Loss, Subject, Trial};
use super::{
    Case, Error, Figures, Metric, Point, Prediction, Recipe, Recording, Validation, read_points,
};

/// The points of a group are so alike that together they are worth only this many runs.
const GROUP_WORTH: f64 = 6.0;
/// The same for a group whose set-up is partly known.
const PARTIAL_GROUP_WORTH: f64 = 3.0;
/// Recorded steps show each phase alone, so they say twice as much.
const RECORDINGS_WORTH: f64 = 2.0 * GROUP_WORTH;
/// A larger group is thinned evenly to about this many points for fitting. All are scored.
const MOST_FITTED: usize = 30;
const ROUNDS: usize = 5;
/// Iterations that move the fit once a pair is left out.
const HELD_OUT_ITERATIONS: usize = 2;

/// New built-in parameters, and their score.
#[derive(Debug, Clone)]
pub struct Refit {
    /// The parameters fitted to every group, with the errors of `held_out`.
    pub fitted: Fitted,
    /// Each point as predicted by a fit that saw no point of its GPU and model.
    pub held_out: Validation,
}

fn pair(recipe: &Recipe) -> (&str, &str) {
    (&recipe.gpu, recipe.model_name())
}

/// Fits every engine's parameters from their priors to the points at `path` and to `recordings`.
///
/// Of a point whose set-up is partly known only the TPOT is used, and nothing of one in doubt.
pub fn refit(path: &Path, recordings: &[Recording]) -> Result<Refit, Error> {
    let points = read_points(path)?;
    let cases = points.par_iter().map(|point| {
        let case = point.recipe.case()?;
        case.predict(Tuning::default()).map(|_| case)
    });
    let cases: Vec<_> = cases.collect();
    let weight = RECORDINGS_WORTH / recordings.len() as f64;
    let recorded = recordings.iter().map(|subject| {
        (
            pair(&subject.recipe),
            Trial {
                subject,
                measured: Recording::target(),
                weight,
            },
        )
    });
    let (owners, mut trials): (Vec<_>, Vec<_>) =
        trials(&points, &cases).into_iter().chain(recorded).unzip();
    if trials.is_empty() {
        return Err(Error::file(path, "has no measurement to fit to"));
    }
    let runtimes = [Runtime::Vllm, Runtime::TrtLlm, Runtime::SgLang];
    let mut all = Estimate::new(
        runtimes.map(|runtime| (runtime, Tuning::default())).into(),
        1.0,
    );
    let slopes = all.fit(&trials, ROUNDS)?;

    let predictions = all.predictions(&trials)?;
    let weights: Vec<_> = trials.iter().map(|trial| trial.weight).collect();
    let mut without = BTreeMap::new();
    for left_out in owners.iter().copied().collect::<BTreeSet<_>>() {
        for ((trial, &owner), &weight) in trials.iter_mut().zip(&owners).zip(&weights) {
            trial.weight = if owner == left_out { 0.0 } else { weight };
        }
        let mut estimate = all.clone();
        estimate.improve(&trials, &predictions, &slopes, Loss::Cauchy);
        for _ in 1..HELD_OUT_ITERATIONS {
            estimate.improve(
                &trials,
                &estimate.predictions(&trials)?,
                &slopes,
                Loss::Cauchy,
            );
        }
        without.insert(left_out, estimate);
    }
    let predict = |(point, case): (&Point, &Result<Case, Error>)| {
        let estimate = without.get(&pair(&point.recipe)).unwrap_or(&all);
        let figures = case.as_ref().map_err(Error::to_string).and_then(|case| {
            case.predict(estimate.rounded(case.facts().runtime))
                .map_err(|error| error.to_string())
        });
        Prediction {
            point: point.clone(),
            figures,
        }
    };
    let steps = Recording::errors(recordings, |recording| {
        without[&pair(&recording.recipe)].rounded(recording.runtime())
    })?;
    let held_out = Validation::new(
        path,
        points.par_iter().zip(&cases).map(predict).collect(),
        steps,
    )?;
    let engines = runtimes
        .map(|runtime| (runtime, all.rounded(runtime)))
        .into();
    Ok(Refit {
        fitted: Fitted {
            engines,
            validated: validated(&held_out, &cases),
        },
        held_out,
    })
}

/// What may be fitted to, each with its GPU and model.
fn trials<'a>(
    points: &'a [Point],
    cases: &'a [Result<Case, Error>],
) -> Vec<((&'a str, &'a str), Trial<'a>)> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (point, case) in points.iter().zip(cases) {
        let allowed = |metric| !point.in_doubt && (point.known_setup || metric == Metric::Tpot);
        let measured =
            Figures::from_fn(|metric| point.measured.get(metric).filter(|_| allowed(metric)));
        if let (Ok(case), true) = (case, measured != Figures::default()) {
            let key = (pair(&point.recipe), &point.recipe.engine, point.known_setup);
            groups
                .entry(key)
                .or_default()
                .push((case as &dyn Subject, measured));
        }
    }
    let weigh = |((pair, _, known), group): ((_, _, bool), Vec<_>)| {
        // An even stride could keep in step with a sweep's own period.
        let stride = group.len().div_ceil(MOST_FITTED) as u64;
        let kept = (0..)
            .zip(group)
            .filter(|(at, _)| dryserve_sim::random::mix(0, *at).is_multiple_of(stride));
        let kept: Vec<_> = kept.map(|(_, trial)| trial).collect();
        let worth = if known {
            GROUP_WORTH
        } else {
            PARTIAL_GROUP_WORTH
        };
        let weight = (worth / kept.len() as f64).min(worth / 2.0);
        kept.into_iter().map(move |(case, measured)| {
            (
                pair,
                Trial {
                    subject: case,
                    measured,
                    weight,
                },
            )
        })
    };
    groups.into_iter().flat_map(weigh).collect()
}

/// The error of each group whose set-up is known, for reports to quote.
fn validated(held_out: &Validation, cases: &[Result<Case, Error>]) -> Vec<Validated> {
    let mut entries = Vec::new();
    for group in &held_out.errors.known_setup.groups {
        let mut members = Vec::new();
        for (Prediction { point, .. }, case) in held_out.points.iter().zip(cases) {
            let is_member = point.known_setup
                && pair(&point.recipe) == (&group.gpu, &group.model)
                && point.recipe.engine == group.engine;
            if is_member && let Ok(case) = case {
                members.push(case);
            }
        }
        let error = |metric| {
            group
                .mape
                .get(metric)
                .map(|pct| (pct * 10.0).round() / 10.0)
        };
        let (Some(case), Some(tpot_pct), Some(ttft_pct)) =
            (members.first(), error(Metric::Tpot), error(Metric::Ttft))
        else {
            continue;
        };
        let precisions: BTreeSet<_> = members
            .iter()
            .map(|case| case.deployment().model().precision)
            .collect();
        entries.push(Validated {
            engine: case.facts().runtime,
            version: case.facts().version.to_string(),
            gpu: case.deployment().profile().gpu.name.to_string(),
            experts: case.deployment().model().experts.is_some(),
            precisions: precisions.into_iter().collect(),
            tpot_pct,
            ttft_pct,
        });
    }
    entries
}
