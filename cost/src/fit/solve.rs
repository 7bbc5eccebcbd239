//! Robust least squares for the values of a grid.

use super::{Timing, quantile};
use crate::DataSheet;
use crate::profile::Grid;

/// The pull between neighbouring values, in timings' worth. It fills cells that have none.
const SMOOTHING: f64 = 0.02;
/// Residuals of the logarithm beyond this count linearly, so that a stalled timing does little harm.
const OUTLIER: f64 = 0.1;
const REWEIGHTINGS: usize = 3;

/// A weighted sum of values that should equal `target`.
struct Equation {
    terms: Vec<(u32, f64)>,
    target: f64,
    weight: f64,
}

impl Equation {
    fn sum(&self, values: &[f64]) -> f64 {
        self.terms
            .iter()
            .map(|&(at, share)| share * values[at as usize])
            .sum()
    }
}

/// `blank` with the values that best explain `timings`.
pub(super) fn fit(blank: &Grid, gpu: &DataSheet, timings: &[Timing]) -> Grid {
    let measured = timings.iter().map(|Timing { call, time_us, .. }| {
        let bound_us = blank.bound_us(call, gpu);
        // Taking out the time for other GPUs' visits must not leave less than the bound.
        let local_us = (time_us - blank.remote_us(call, gpu)).max(time_us.min(bound_us));
        let terms = blank.corners(call).as_slice().to_vec();
        Equation {
            terms,
            target: libm::log(local_us / bound_us),
            weight: 1.0,
        }
    });
    let mut equations: Vec<_> = measured.collect();
    let targets: Vec<_> = equations.iter().map(|equation| equation.target).collect();
    let cells: usize = blank.knots.iter().map(Vec::len).product();
    let mut stride = cells;
    for axis in &blank.knots {
        stride /= axis.len();
        for cell in (0..cells).filter(|cell| !(cell / stride).is_multiple_of(axis.len())) {
            let terms = vec![(cell as u32, 1.0), ((cell - stride) as u32, -1.0)];
            equations.push(Equation {
                terms,
                target: 0.0,
                weight: SMOOTHING,
            });
        }
    }
    let mut values = vec![quantile(&targets, 0.5).unwrap_or(0.0); cells];
    for _ in 0..REWEIGHTINGS {
        minimise(&equations, &mut values);
        for equation in &mut equations[..timings.len()] {
            equation.weight =
                OUTLIER / (equation.sum(&values) - equation.target).abs().max(OUTLIER);
        }
    }
    Grid {
        values,
        ..blank.clone()
    }
}

/// Gauss-Seidel on the normal equations, which are sparse and positive definite.
fn minimise(equations: &[Equation], values: &mut [f64]) {
    let mut rows = vec![Vec::<(u32, f64)>::new(); values.len()];
    let mut right = vec![0.0; values.len()];
    for equation in equations {
        for &(row, a) in &equation.terms {
            right[row as usize] += equation.weight * a * equation.target;
            let row = &mut rows[row as usize];
            for &(column, b) in &equation.terms {
                match row.binary_search_by_key(&column, |entry| entry.0) {
                    Ok(at) => row[at].1 += equation.weight * a * b,
                    Err(at) => row.insert(at, (column, equation.weight * a * b)),
                }
            }
        }
    }
    for _ in 0..2000 {
        let mut largest = 0f64;
        for (at, row) in rows.iter().enumerate() {
            let Some(&(_, own)) = row.iter().find(|entry| entry.0 as usize == at) else {
                continue;
            };
            let sum: f64 = row
                .iter()
                .map(|&(column, entry)| entry * values[column as usize])
                .sum();
            let change = (right[at] - sum) / own;
            values[at] += change;
            largest = largest.max(change.abs());
        }
        if largest < 1e-5 {
            break;
        }
    }
}
