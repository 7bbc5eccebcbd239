//! From a kernel's time alone, in the release that was timed, to its time inside a running model.

use super::Kernels;
use crate::{Call, DataSheet, Kernel, Tuning};

/// The shares of the data sheet's rates that the best GEMMs in the published timings reach.
const BEST_MEMORY_EFFICIENCY: f64 = 0.9;
const BEST_COMPUTE_EFFICIENCY: f64 = 0.75;
/// The shares of its roofline between which a kernel comes to the power limit.
const COOL_SHARE: f64 = 0.5;
const HOT_SHARE: f64 = 0.8;
/// GeForce cards have fewer bf16 TFLOP/s for each SM than this, since their cores run at half rate
/// when they sum in 32 bits. That keeps them under their power limit.
const HALF_RATE_TFLOPS_PER_SM: f64 = 1.5;
/// Marlin's arithmetic over a plain GEMM's, as the published timings of its experts show.
const WIDENING: f64 = 1.45;

/// The time of a call inside a running model.
pub(super) struct InModel {
    pub time_us: f64,
    /// The part of it that the power limit adds.
    pub heat_us: f64,
}

pub(super) fn in_model(call: &Call, kernels: &Kernels, tuning: &Tuning) -> InModel {
    let (gpu, chosen) = (kernels.gpu, kernels.chosen(call));
    let (timed, remote) = (
        chosen.grid.local_us(call, gpu),
        chosen.grid.remote_us(call, gpu),
    );
    if call.kernel.is_collective() {
        let rival = chosen
            .rival
            .as_ref()
            .map_or(timed, |rival| rival.time_us(call, gpu));
        return InModel {
            time_us: timed.min(rival),
            heat_us: 0.0,
        };
    }
    let (bound, (memory, compute)) = (call.roofline_us(gpu), call.limits_us(gpu));
    let floor = chosen.grid.floor_us.min(timed - bound).max(0.0);
    // Releases differ only in what they lose against the best that any kernel does. Most of the
    // gain comes early, so the last months before the timed release bring little.
    let best = (memory / BEST_MEMORY_EFFICIENCY).max(compute / BEST_COMPUTE_EFFICIENCY);
    let ageing = (tuning.yearly_loss - 1.0) * chosen.years_older * chosen.years_older;
    let work = timed - floor + (timed - floor - best).max(0.0) * ageing;

    let computing = work * compute * compute / (bound * bound);
    let two_dies = gpu.compute_capability as u32 == 10;
    let memory_scale = tuning.memory_scale
        * if two_dies {
            tuning.blackwell_memory_scale
        } else {
            1.0
        };
    let heat = computing * (tuning.compute_scale - 1.0) * draw(call.kernel, gpu, bound / timed);
    InModel {
        time_us: (floor + chosen.wrapping_us) * tuning.floor_share
            + (work - computing + remote) * memory_scale
            + computing * if chosen.widens { WIDENING } else { 1.0 }
            + heat,
        heat_us: heat.max(0.0),
    }
}

/// How much of the power limit's slowing a kernel gets, from 0 to 1. One far from its roofline draws
/// less, or was already slowed as it was timed.
fn draw(kernel: Kernel, gpu: &DataSheet, roofline_share: f64) -> f64 {
    match kernel {
        _ if gpu.bf16_tflops < HALF_RATE_TFLOPS_PER_SM * f64::from(gpu.sm_count) => 0.0,
        // Their sorting and summing keep them from the roofline, however hot their GEMMs run.
        Kernel::Experts => 1.0,
        _ => ((roofline_share - COOL_SHARE) / (HOT_SHARE - COOL_SHARE)).clamp(0.0, 1.0),
    }
}
