//! Fits a profile to kernel timings, whoever measured them.
//!
//! Timings come from a [table](read_table) or from the [published] ones, and
//! [`fit_profile`] makes a [`Surface`] of each engine's kernel in each precision.

pub mod published;
mod solve;
mod table;

use std::collections::BTreeMap;
use std::ops::Range;

pub use dryserve_sim::quantile::quantile;

use dryserve_sim::Runtime;

pub use table::{Row, read_table, write_table};

use crate::profile::Grid;
use crate::{Call, DataSheet, Kernel, MoeBackend, Precision, Profile, Surface};

/// One in this many shapes is left out of the trial fit that measures a surface's error.
const HELD_OUT_ONE_IN: u64 = 5;
/// A surface with fewer timings states no error.
const FEWEST_FOR_ERROR: usize = 20;
/// The best share of the data sheet's memory bandwidth that large reads reach.
const BEST_READ_EFFICIENCY: f64 = 0.95;
/// Traffic for other GPUs' experts that takes this long stands out from a call's fixed time.
const LONG_REMOTE_US: f64 = 100.0;
/// The median `remote_scale` of Triton's and Marlin's experts, for a table that does not show it.
/// They keep a row for every visit, where most other backends gather the local ones first.
const IN_PLACE_REMOTE_SCALE: f64 = 1.4;

/// One measured call.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Timing {
    /// Whose implementation was timed. `None` serves every engine.
    pub engine: Option<Runtime>,
    /// For experts, which of its implementations.
    pub backend: Option<MoeBackend>,
    /// The call.
    pub call: Call,
    /// Its time.
    pub time_us: f64,
}

impl Timing {
    /// Whether `surface` is the one that is fitted to it.
    pub fn belongs_to(&self, surface: &Surface) -> bool {
        self.key()
            == (
                surface.kernel,
                surface.dtype,
                surface.engine,
                surface.backend,
            )
    }

    fn key(&self) -> (Kernel, Precision, Option<Runtime>, Option<MoeBackend>) {
        (
            self.call.kernel,
            self.call.precision,
            self.engine,
            self.backend,
        )
    }
}

/// Fits a surface to the timings of each engine, kernel and precision.
pub fn fit_profile(gpu: DataSheet, timings: &[Timing]) -> Profile {
    let mut groups = BTreeMap::<_, Vec<Timing>>::new();
    for timing in timings {
        groups.entry(timing.key()).or_default().push(*timing);
    }
    let mut profile = Profile::new(gpu);
    profile.kernels = groups
        .into_values()
        .map(|group| fit_surface(&profile.gpu, group))
        .collect();
    profile
}

fn fit_surface(gpu: &DataSheet, mut timings: Vec<Timing>) -> Surface {
    let Timing {
        engine,
        backend,
        call: Call {
            kernel, precision, ..
        },
        ..
    } = timings[0];
    let floor_us = round_to(floor_us(gpu, &timings), 100.0);
    if !kernel.is_collective() {
        raise_cache_hits(gpu, floor_us, &mut timings);
    }
    let knots = knots(kernel, &timings);
    let logs = knots
        .iter()
        .map(|axis| axis.iter().copied().map(libm::log).collect())
        .collect();
    let remote_scale =
        (kernel == Kernel::Experts).then(|| round_to(remote_scale(gpu, &timings), 100.0));
    let blank = Grid {
        floor_us,
        remote_scale: remote_scale.unwrap_or(0.0),
        knots: logs,
        values: Vec::new(),
    };
    let errors = held_out_errors(&blank, gpu, &timings);
    let error = |share| quantile(&errors, share).map(|error| round_to(100.0 * error, 10.0));
    let percents = solve::fit(&blank, gpu, &timings)
        .values
        .into_iter()
        .map(|log| {
            let percent = 100.0 * libm::exp(log);
            if percent < 20.0 {
                round_to(percent, 1000.0).max(0.001)
            } else {
                percent.round()
            }
        });
    let line = |values: &[f64]| {
        values
            .iter()
            .map(f64::to_string)
            .collect::<Vec<_>>()
            .join(" ")
            + "\n"
    };
    let axes = kernel
        .axes()
        .iter()
        .zip(&knots)
        .map(|((name, _), at)| format!("{name} {}", line(at)));
    let width = knots.last().map_or(1, Vec::len);
    Surface {
        kernel,
        dtype: precision,
        engine,
        backend,
        timings: timings.len() as u32,
        median_error_pct: error(0.5),
        p90_error_pct: error(0.9),
        floor_us,
        remote_scale,
        axes: axes.collect(),
        percent_of_bound: percents
            .collect::<Vec<_>>()
            .chunks(width)
            .map(line)
            .collect(),
    }
}

/// A benchmark that rereads its data from the L2 cache beats memory. Inside a model, it cannot.
///
/// In a table that shows such hits, a call that fits the cache reads no more efficiently than the
/// better ones of those that are just too large for it.
fn raise_cache_hits(gpu: &DataSheet, floor_us: f64, timings: &mut [Timing]) {
    let read_us = |timing: &Timing| timing.call.stored_bytes / (gpu.memory_gb_s * 1e3);
    let efficiency = |timing: &Timing| read_us(timing) / (timing.time_us - floor_us).max(1e-3);
    let caches = |timing: &Timing| timing.call.stored_bytes / gpu.l2_bytes();
    let of_size = |sizes: Range<f64>| {
        let reads = |timing: &&Timing| {
            let (memory, compute) = timing.call.limits_us(gpu);
            sizes.contains(&caches(timing)) && memory > 2.0 * compute
        };
        timings
            .iter()
            .filter(reads)
            .map(efficiency)
            .collect::<Vec<_>>()
    };
    let has_hits = quantile(&of_size(0.125..1.0), 0.9) > Some(BEST_READ_EFFICIENCY);
    let cold = quantile(&of_size(1.0..3.0), 0.75).filter(|_| has_hits);
    for timing in timings {
        let best = cold
            .filter(|_| caches(timing) < 1.0)
            .unwrap_or(1.0)
            .min(BEST_READ_EFFICIENCY);
        timing.time_us = timing.time_us.max(floor_us + read_us(timing) / best);
    }
}

/// What the smallest twentieth of the calls take beyond their roofline, at the least.
fn floor_us(gpu: &DataSheet, timings: &[Timing]) -> f64 {
    let mut by_size: Vec<_> = timings
        .iter()
        .map(|t| (t.call.roofline_us(gpu), t.time_us))
        .collect();
    by_size.sort_by(|a, b| a.0.total_cmp(&b.0));
    let smallest = &by_size[..by_size.len().div_ceil(20)];
    let excess: Vec<_> = smallest
        .iter()
        .map(|(bound, time)| time - bound / BEST_READ_EFFICIENCY)
        .collect();
    // A table of large shapes alone says little about the floor, and no launch takes longer.
    quantile(&excess, 0.05).unwrap_or(0.0).clamp(0.0, 30.0)
}

/// What visits to other GPUs' experts cost. A long call that has some is set against one that has
/// none, with the same work for each expert.
fn remote_scale(gpu: &DataSheet, timings: &[Timing]) -> f64 {
    let work = |&Timing {
                    call:
                        Call {
                            shape: [hidden, width, _, visits],
                            ..
                        },
                    ..
                }: &Timing| { [hidden, width, visits].map(f64::to_bits) };
    let each_us = |timing: &Timing| timing.time_us / timing.call.shape[2];
    let local = timings
        .iter()
        .filter(|timing| timing.call.remote_bytes == 0.0);
    let alone: BTreeMap<_, _> = local
        .map(|timing| (work(timing), each_us(timing)))
        .collect();
    let long = timings
        .iter()
        .filter(|timing| timing.call.remote_us(gpu) > LONG_REMOTE_US);
    let scales = long.filter_map(|timing| {
        let excess_us = (each_us(timing) - alone.get(&work(timing))?) * timing.call.shape[2];
        Some(excess_us / timing.call.remote_us(gpu))
    });
    let usual = match (timings[0].backend, timings[0].engine) {
        (Some(MoeBackend::Triton | MoeBackend::Marlin), _)
        | (None, Some(Runtime::Vllm | Runtime::SgLang)) => IN_PLACE_REMOTE_SCALE,
        _ => 0.0,
    };
    quantile(&scales.collect::<Vec<_>>(), 0.5)
        .unwrap_or(usual)
        .max(0.0)
}

/// The measured sizes of each axis if they are few, and otherwise the usual knots in their range.
fn knots(kernel: Kernel, timings: &[Timing]) -> Vec<Vec<f64>> {
    let axis = |(index, (_, usual)): (usize, &(&str, &[u32]))| {
        let mut sizes: Vec<_> = timings
            .iter()
            .map(|t| round_to(t.call.shape[index], 1e3).max(1e-3))
            .collect();
        sizes.sort_by(f64::total_cmp);
        sizes.dedup();
        if sizes.len() <= usual.len() + 2 {
            return sizes;
        }
        let (least, most) = (sizes[0], sizes[sizes.len() - 1]);
        let mut knots: Vec<_> = usual
            .iter()
            .map(|&knot| f64::from(knot).clamp(least, most))
            .collect();
        knots.dedup();
        knots
    };
    kernel.axes().iter().enumerate().map(axis).collect()
}

/// The relative errors of a trial fit on the shapes that it was not shown.
fn held_out_errors(blank: &Grid, gpu: &DataSheet, timings: &[Timing]) -> Vec<f64> {
    // Chosen by shape, so that repeats of one shape stay on one side.
    let is_held_out = |timing: &&Timing| {
        let mix = |hash: u64, size: &f64| {
            (hash ^ size.to_bits())
                .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                .rotate_left(23)
        };
        timing.call.shape.iter().fold(1, mix) % HELD_OUT_ONE_IN == 0
    };
    let (held_out, shown): (Vec<Timing>, Vec<Timing>) = timings.iter().partition(is_held_out);
    if timings.len() < FEWEST_FOR_ERROR || shown.is_empty() {
        return Vec::new();
    }
    let trial = solve::fit(blank, gpu, &shown);
    held_out
        .iter()
        .map(|t| (trial.time_us(&t.call, gpu) / t.time_us - 1.0).abs())
        .collect()
}

fn round_to(value: f64, per_unit: f64) -> f64 {
    (value * per_unit).round() / per_unit
}
