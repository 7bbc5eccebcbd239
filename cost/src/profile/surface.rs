//! The fitted time of one kernel over all its shapes.

use dryserve_sim::Runtime;
use serde::{Deserialize, Serialize};

use crate::{Call, DataSheet, Kernel, MoeBackend, Precision};

/// A kernel's time, as a percentage of its physical bound on a grid of shapes.
///
/// The bound is `floor_us` plus the roofline. The percentage is interpolated in logarithms between
/// the knots and held beyond them, so outside the measured range the time follows the bound.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Surface {
    /// The kernel.
    pub kernel: Kernel,
    /// The precision of its weights or KV cache.
    pub dtype: Precision,
    /// Whose implementation was timed. `None` serves every engine.
    pub engine: Option<Runtime>,
    /// For experts, which of its implementations.
    pub backend: Option<MoeBackend>,
    /// How many timings were fitted.
    pub timings: u32,
    /// The median error on shapes left out of a trial fit, if there were enough to leave some out.
    pub median_error_pct: Option<f64>,
    /// The 90th percentile of that error.
    pub p90_error_pct: Option<f64>,
    /// The time of the smallest calls.
    pub floor_us: f64,
    /// For experts, what [`Call::remote_bytes`] add, over their time at the data sheet's bandwidth.
    pub remote_scale: Option<f64>,
    /// A line for each of [`Kernel::axes`]: its name and its knots, which span the measured range.
    pub axes: String,
    /// The grid, with the last axis along each line.
    pub percent_of_bound: String,
}

impl Surface {
    /// Its kernel and precision, and whose implementation it is.
    pub fn name(&self) -> String {
        let engine = self
            .engine
            .map(|engine| format!("{engine:?}").to_lowercase());
        let words = [
            Some(self.kernel.to_string()),
            Some(self.dtype.to_string()),
            engine,
            self.backend.map(|backend| backend.to_string()),
        ];
        words.into_iter().flatten().collect::<Vec<_>>().join(" ")
    }

    /// Its time for each of `calls` on `gpu`, in microseconds.
    pub fn times_us(&self, gpu: &DataSheet, calls: &[Call]) -> Result<Vec<f64>, String> {
        let grid = self.grid()?;
        Ok(calls.iter().map(|call| grid.time_us(call, gpu)).collect())
    }

    /// Reads the numbers. That is left until a surface is used, since a run needs few of them.
    pub(crate) fn grid(&self) -> Result<Grid, String> {
        let problem = |text: &str| format!("the surface `{}` {text}", self.name());
        let logs = |text: &str| {
            let numbers = text
                .split_ascii_whitespace()
                .map(|word| word.parse::<f64>().ok());
            let logs = numbers.map(|number| number.map(libm::log).filter(|log| log.abs() < 50.0));
            logs.collect::<Option<Vec<_>>>()
                .ok_or_else(|| problem("needs positive numbers"))
        };
        let mut lines = self.axes.trim().lines();
        let mut knots = Vec::new();
        for (name, _) in self.kernel.axes() {
            let line = lines.next().and_then(|line| line.trim().strip_prefix(name));
            let axis = logs(line.ok_or_else(|| problem(&format!("lacks the axis `{name}`")))?)?;
            if axis.is_empty() || !axis.is_sorted_by(|a, b| a < b) {
                return Err(problem(&format!("needs rising knots on the axis `{name}`")));
            }
            knots.push(axis);
        }
        let mut values = logs(&self.percent_of_bound)?;
        let cells = knots
            .iter()
            .fold(1usize, |cells, axis| cells.saturating_mul(axis.len()));
        if values.len() != cells {
            return Err(problem(&format!(
                "has {} values, but its axes need {cells}",
                values.len()
            )));
        }
        if !(0.0..1e9).contains(&self.floor_us) {
            return Err(problem("needs a `floor_us` of 0 or more"));
        }
        let remote_scale = self.remote_scale.unwrap_or(0.0);
        if !(0.0..1e9).contains(&remote_scale) {
            return Err(problem("needs a `remote_scale` of 0 or more"));
        }
        values.iter_mut().for_each(|log| *log -= libm::log(100.0));
        Ok(Grid {
            floor_us: self.floor_us,
            remote_scale,
            knots,
            values,
        })
    }
}

/// A surface ready for use. Knots and values are natural logarithms.
#[derive(Debug, Clone)]
pub(crate) struct Grid {
    pub floor_us: f64,
    pub remote_scale: f64,
    pub knots: Vec<Vec<f64>>,
    pub values: Vec<f64>,
}

/// The corners of the cell around a shape, each an index into the values and its weight.
pub(crate) struct Corners {
    corners: [(u32, f64); 16],
    len: usize,
}

impl Corners {
    pub fn as_slice(&self) -> &[(u32, f64)] {
        &self.corners[..self.len]
    }
}

impl Grid {
    pub fn corners(&self, call: &Call) -> Corners {
        let (mut corners, mut len) = ([(0, 1.0); 16], 1);
        for (knots, &size) in self.knots.iter().zip(&call.shape) {
            let place = libm::log(size);
            let below = knots
                .partition_point(|&knot| knot <= place)
                .saturating_sub(1);
            let next = knots.get(below + 1);
            let share = next.map_or(0.0, |next| (place - knots[below]) / (next - knots[below]));
            for corner in &mut corners[..len] {
                corner.0 = corner.0 * knots.len() as u32 + below as u32;
            }
            if share > 0.0 {
                for low in 0..len {
                    let (index, weight) = corners[low];
                    corners[low].1 = weight * (1.0 - share);
                    corners[low + len] = (index + 1, weight * share);
                }
                len *= 2;
            }
        }
        Corners { corners, len }
    }

    pub fn bound_us(&self, call: &Call, gpu: &DataSheet) -> f64 {
        self.floor_us + call.roofline_us(gpu)
    }

    pub fn time_us(&self, call: &Call, gpu: &DataSheet) -> f64 {
        self.local_us(call, gpu) + self.remote_us(call, gpu)
    }

    /// The part of a call's time that the grid gives.
    pub fn local_us(&self, call: &Call, gpu: &DataSheet) -> f64 {
        let corners = self.corners(call);
        let terms = corners
            .as_slice()
            .iter()
            .map(|&(at, weight)| weight * self.values[at as usize]);
        self.bound_us(call, gpu) * libm::exp(terms.sum())
    }

    /// The part of a call's time that is spent on other GPUs' visits.
    pub fn remote_us(&self, call: &Call, gpu: &DataSheet) -> f64 {
        self.remote_scale * call.remote_us(gpu)
    }
}
