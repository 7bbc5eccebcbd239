//! Fits end-to-end parameters to measured runs: robust Gauss-Newton on logarithms, with priors.

use std::collections::BTreeMap;

use dryserve_cost::{Scope, Tuning};
use dryserve_sim::Runtime;
use rayon::prelude::*;

use super::{Error, Figures, Metric};

const PARAMETERS: usize = Tuning::PARAMETERS.len();
/// How far one engine's parameter may be from that of all engines, as a share of its spread.
const ENGINE_SPREAD: f64 = 0.4;
/// The step of a finite difference, as a share of a parameter's spread. Queues make smaller noisy.
const PROBE: f64 = 0.8;
/// The longest move of a parameter in one iteration, in spreads.
const LONGEST_MOVE: f64 = 1.0;
/// The last rounds of a fit, which discount outliers. The earlier ones must still heed them, for a
/// run may be far off only because a parameter that it alone shows is.
const DISCOUNTING_ROUNDS: usize = 2;

/// The metrics that are fitted, each with the error that counts as one standard deviation.
const TOLERANCES: [(Metric, f64); 3] = [
    (Metric::Tpot, 0.03),
    (Metric::Ttft, 0.10),
    (Metric::Throughput, 0.03),
];

/// How a residual counts once it is past its tolerance.
#[derive(Debug, Clone, Copy)]
pub(super) enum Loss {
    /// In proportion to its size.
    Huber,
    /// Less and less.
    Cauchy,
}

impl Loss {
    fn weight(self, residual: f64, tolerance: f64) -> f64 {
        1.0 / match self {
            Self::Huber => tolerance * (tolerance * tolerance + residual * residual).sqrt(),
            Self::Cauchy => tolerance * tolerance + residual * residual / 2.0,
        }
    }
}

/// Something measured that the parameters predict.
pub(super) trait Subject: Sync {
    fn runtime(&self) -> Runtime;
    fn predict(&self, tuning: Tuning) -> Result<Figures, Error>;
    /// A cheaper likeness, which responds to the parameters much as this does.
    fn abridged(&self) -> Box<dyn Subject>;
}

/// A run to fit to.
pub(super) struct Trial<'a> {
    pub subject: &'a dyn Subject,
    /// The figures that may be fitted to.
    pub measured: Figures,
    /// How many independent runs it is worth.
    pub weight: f64,
}

/// For each fitted metric, the slope of its logarithm along each parameter, in spreads.
pub(super) type Slopes = [[f64; PARAMETERS]; TOLERANCES.len()];

/// Each engine's parameters: a centre, moved by a shared offset and by its own, in spreads.
#[derive(Debug, Clone)]
pub(super) struct Estimate {
    centres: BTreeMap<Runtime, Tuning>,
    /// What the parameters' spreads are multiplied by.
    breadth: f64,
    /// The shared block, and then one for each engine.
    offsets: Vec<f64>,
}

fn log_ratio(a: &Figures, b: &Figures, metric: Metric) -> Option<f64> {
    Some(libm::log(a.get(metric)? / b.get(metric)?)).filter(|log| log.is_finite())
}

impl Estimate {
    pub fn new(centres: BTreeMap<Runtime, Tuning>, breadth: f64) -> Self {
        Self {
            offsets: vec![0.0; (centres.len() + 1) * PARAMETERS],
            centres,
            breadth,
        }
    }

    fn moved(&self, mut tuning: Tuning, offset: impl Fn(usize) -> f64) -> Tuning {
        for (index, parameter) in Tuning::PARAMETERS.iter().enumerate() {
            *(parameter.field)(&mut tuning) *=
                libm::exp(self.breadth * parameter.spread * offset(index));
        }
        tuning
    }

    fn block(&self, runtime: Runtime) -> usize {
        (1 + self.centres.range(..runtime).count()) * PARAMETERS
    }

    pub fn tuning(&self, runtime: Runtime) -> Tuning {
        let block = self.block(runtime);
        self.moved(self.centres[&runtime], |index| {
            self.offsets[index] + self.offsets[block + index]
        })
    }

    /// The parameters to four significant digits, as files hold them.
    pub fn rounded(&self, runtime: Runtime) -> Tuning {
        let mut tuning = self.tuning(runtime);
        for parameter in Tuning::PARAMETERS {
            let value = (parameter.field)(&mut tuning);
            *value = format!("{value:.3e}").parse().unwrap_or(*value);
        }
        tuning
    }

    /// The prediction for each trial that has any weight.
    pub fn predictions(&self, trials: &[Trial]) -> Result<Vec<Figures>, Error> {
        let predict = |trial: &Trial| match trial.weight > 0.0 {
            true => trial.subject.predict(self.tuning(trial.subject.runtime())),
            false => Ok(Figures::default()),
        };
        trials.par_iter().map(predict).collect()
    }

    /// The slopes of every trial, by one more abridged simulation for each parameter.
    fn slopes(&self, trials: &[Trial], probe: f64) -> Result<Vec<Slopes>, Error> {
        let slopes = |trial: &Trial| {
            let (case, tuning) = (
                trial.subject.abridged(),
                self.tuning(trial.subject.runtime()),
            );
            let here = case.predict(tuning)?;
            let mut slopes = [[0.0; PARAMETERS]; TOLERANCES.len()];
            for index in 0..PARAMETERS {
                let there =
                    case.predict(self.moved(tuning, |at| if at == index { probe } else { 0.0 }))?;
                for (row, (metric, _)) in slopes.iter_mut().zip(TOLERANCES) {
                    row[index] = log_ratio(&there, &here, metric).unwrap_or(0.0) / probe;
                }
            }
            Ok(slopes)
        };
        trials.par_iter().map(slopes).collect()
    }

    /// Moves to the best fit of a linear model of the trials, whose `predictions` were made here.
    pub fn improve(
        &mut self,
        trials: &[Trial],
        predictions: &[Figures],
        slopes: &[Slopes],
        loss: Loss,
    ) {
        let size = self.offsets.len();
        let mut step = vec![0.0; size];
        // Each pass weighs residuals by their size after the last.
        for _ in 0..20 {
            let mut system = vec![vec![0.0; size + 1]; size];
            for (at, row) in system.iter_mut().enumerate() {
                row[at] = match Tuning::PARAMETERS[at % PARAMETERS].scope {
                    _ if at < PARAMETERS => 1.0,
                    Scope::Engine => 1.0 / (ENGINE_SPREAD * ENGINE_SPREAD),
                    Scope::Shared => 1e12,
                };
                row[size] = -row[at] * self.offsets[at];
            }
            for ((trial, figures), slopes) in trials.iter().zip(predictions).zip(slopes) {
                let block = self.block(trial.subject.runtime());
                for (slopes, (metric, tolerance)) in slopes.iter().zip(TOLERANCES) {
                    let Some(residual) = log_ratio(figures, &trial.measured, metric) else {
                        continue;
                    };
                    let terms = || {
                        (0..PARAMETERS)
                            .chain(block..block + PARAMETERS)
                            .zip(slopes.iter().cycle())
                    };
                    let after = residual + terms().map(|(at, slope)| slope * step[at]).sum::<f64>();
                    let weight = trial.weight * loss.weight(after, tolerance);
                    for (row, a) in terms() {
                        terms().for_each(|(column, b)| system[row][column] += weight * a * b);
                        system[row][size] -= weight * a * residual;
                    }
                }
            }
            step = solve(system);
        }
        let longest = step
            .iter()
            .fold(LONGEST_MOVE, |longest, step| step.abs().max(longest));
        self.offsets
            .iter_mut()
            .zip(step)
            .for_each(|(offset, step)| *offset += step * LONGEST_MOVE / longest);
    }

    /// Fits from here, and returns the slopes.
    pub fn fit(&mut self, trials: &[Trial], rounds: usize) -> Result<Vec<Slopes>, Error> {
        let mut slopes = vec![Slopes::default(); trials.len()];
        for round in 0..rounds {
            // Queues make slopes noisy, so they are averaged over rounds, from both sides in turn.
            let fresh = self.slopes(trials, if round % 2 == 0 { PROBE } else { -PROBE })?;
            let share = 2.0 / (round + 2) as f64;
            let pairs = slopes
                .iter_mut()
                .flatten()
                .flatten()
                .zip(fresh.iter().flatten().flatten());
            pairs.for_each(|(slope, fresh)| *slope += share * (fresh - *slope));
            let loss = if round + DISCOUNTING_ROUNDS < rounds {
                Loss::Huber
            } else {
                Loss::Cauchy
            };
            self.improve(trials, &self.predictions(trials)?, &slopes, loss);
        }
        Ok(slopes)
    }
}

/// Solves a positive definite system, whose rows end in their right-hand sides.
fn solve(mut system: Vec<Vec<f64>>) -> Vec<f64> {
    for at in 0..system.len() {
        let pivot: Vec<_> = system[at]
            .iter()
            .map(|entry| entry / system[at][at])
            .collect();
        for row in &mut system {
            let factor = row[at];
            row.iter_mut()
                .zip(&pivot)
                .for_each(|(entry, pivot)| *entry -= factor * pivot);
        }
        system[at] = pivot;
    }
    system.iter().map(|row| row[row.len() - 1]).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn solves_a_small_system() {
        assert_eq!(
            super::solve(vec![vec![4.0, 2.0, 8.0], vec![2.0, 3.0, 8.0]]),
            [1.0, 2.0]
        );
    }
}
