//! Chooses the surface that prices each kernel of a deployment.

use dryserve_sim::Runtime;

use crate::profile::Grid;
use crate::shard::Shard;
use crate::{Call, DataSheet, Error, Kernel, Precision, Profile, Surface};

/// The surfaces that one deployment needs.
pub(crate) struct Kernels<'a> {
    pub gpu: &'a DataSheet,
    grids: Vec<(Kernel, Precision, Grid)>,
    /// What was borrowed, and from where.
    pub notes: Vec<String>,
}

impl<'a> Kernels<'a> {
    pub fn choose(shard: &Shard, profile: &'a Profile, runtime: Runtime) -> Result<Self, Error> {
        let gpu = &profile.gpu;
        let mut kernels = Self { gpu, grids: Vec::new(), notes: Vec::new() };
        let mut borrowed = Vec::new();
        for (kernel, precision) in needed(shard) {
            let (owner, surface) = nearest(profile, kernel, precision, runtime);
            if !std::ptr::eq(owner, profile) || surface.dtype != precision {
                let (name, dtype) = (&owner.gpu.name, surface.dtype);
                borrowed.push(format!("{precision} {kernel} from {dtype} on {name}"));
            }
            kernels.grids.push((kernel, precision, surface.grid().map_err(Error::Invalid)?));
        }
        if !borrowed.is_empty() {
            kernels.notes.push(format!(
                "Some kernels were not timed on {}, and borrow their efficiency: {}.",
                gpu.name,
                borrowed.join(", ")
            ));
        }
        let weights = shard.model.precision;
        if !gpu.computes_in(weights) {
            kernels.notes.push(format!(
                "{} has no {weights} tensor cores, so those weights save memory traffic but not arithmetic.",
                gpu.name
            ));
        }
        Ok(kernels)
    }

    pub fn grid(&self, call: &Call) -> &Grid {
        let mut grids = self.grids.iter();
        let found =
            grids.find(|(kernel, dtype, _)| (*kernel, *dtype) == (call.kernel, call.precision));
        &found.expect("`needed` lists every kernel that a step calls").2
    }
}

fn needed(shard: &Shard) -> Vec<(Kernel, Precision)> {
    let (model, parallelism) = (&shard.model, shard.parallelism);
    let mut needed = vec![(Kernel::Gemm, Precision::Bf16), (Kernel::Gemm, shard.dense_precision())];
    needed.dedup();
    let attention = match model.attention.latent {
        Some(_) => [Kernel::PrefillMla, Kernel::DecodeMla],
        None => [Kernel::PrefillAttention, Kernel::DecodeAttention],
    };
    needed.extend(attention.map(|kernel| (kernel, model.kv_precision)));
    needed.extend(model.experts.map(|_| (Kernel::Experts, model.precision)));
    if parallelism.tensor > 1 {
        needed.push((Kernel::AllReduce, Precision::Bf16));
    }
    if parallelism.tensor > 1 || (parallelism.data > 1 && model.experts.is_some()) {
        needed.push((Kernel::AllGather, Precision::Bf16));
    }
    needed
}

/// The best surface: this GPU's own, then the most similar GPU's, then one of a like precision.
fn nearest(
    profile: &Profile,
    kernel: Kernel,
    precision: Precision,
    runtime: Runtime,
) -> (&Profile, &Surface) {
    let weighted = matches!(kernel, Kernel::Gemm | Kernel::Experts);
    let dtypes = match precision {
        // A kernel that widens its weights does bf16 arithmetic.
        _ if weighted && !profile.gpu.computes_in(precision) => vec![Precision::Bf16],
        _ => vec![precision, Precision::Bf16],
    };
    let found = dtypes.into_iter().find_map(|dtype| {
        let own = profile.surface(kernel, dtype, runtime).map(|surface| (profile, surface));
        own.or_else(|| {
            let mut others = profile.neighbours();
            others.find_map(|other| Some((other, other.surface(kernel, dtype, runtime)?)))
        })
    });
    found.expect("the built-in profiles have every kernel in bf16")
}
