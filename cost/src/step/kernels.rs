//! Chooses the surface that prices each kernel of a deployment.

use dryserve_sim::{EngineFacts, Graphs, Runtime, Version};

use crate::profile::Grid;
use crate::shard::Shard;
use crate::{
    Call, DataSheet, Error, Kernel, Matrix, Model, MoeBackend, Precision, Profile, Surface,
};

/// The surface of one kernel.
pub(crate) struct Chosen {
    key: (Kernel, Precision),
    pub grid: Grid,
    /// Another kernel, which the engine takes for the sizes where that is faster.
    pub rival: Option<Grid>,
    /// What the engine's operator adds to every call of a bare kernel.
    pub wrapping_us: f64,
    /// How much older the engine's kernel is than the one that was timed.
    pub years_older: f64,
    /// Whether it is a bf16 GEMM that stands in for one that widens quantized weights.
    pub widens: bool,
}

/// The surfaces that one deployment needs.
pub(crate) struct Kernels<'a> {
    pub gpu: &'a DataSheet,
    chosen: Vec<Chosen>,
    /// Whether the norms run inside the all-reduces before them.
    pub fuses_norms: bool,
    /// Whether the model runs under `torch.compile`.
    pub is_compiled: bool,
    /// Whether the small kernels are the engine's own, and not the compiler's.
    pub are_hand_written: bool,
    /// Whether an fp32 router of a small batch is one kernel.
    pub fuses_routers: bool,
    /// What was borrowed, and from where.
    pub notes: Vec<String>,
}

impl<'a> Kernels<'a> {
    pub fn choose(
        shard: &Shard,
        profile: &'a Profile,
        backend: Option<MoeBackend>,
        facts: &EngineFacts,
    ) -> Result<Self, Error> {
        let gpu = &profile.gpu;
        let (mut chosen, mut borrowed) = (Vec::new(), Vec::new());
        let usual = usual_backend(shard, gpu, facts).filter(|_| backend.is_none());
        for (kernel, precision) in needed(shard) {
            let [backend, usual] =
                [backend, usual].map(|it| it.filter(|_| kernel == Kernel::Experts));
            let is_fused = kernel == Kernel::AllReduce && fuses_all_reduce(gpu, facts);
            let author = if is_fused {
                Runtime::TrtLlm
            } else {
                facts.runtime
            };
            let (owner, surface) = nearest(profile, kernel, precision, author, backend).expect(
                "the built-in profiles have every kernel in bf16, and backends are checked",
            );
            let is_usual = |other: &Surface| {
                (other.kernel, other.dtype, other.backend) == (kernel, surface.dtype, usual)
                    && was_timed_near(other, shard)
            };
            let surface = usual
                .and_then(|_| owner.surface(author, is_usual))
                .unwrap_or(surface);
            if !std::ptr::eq(owner, profile) || surface.dtype != precision {
                let (name, dtype) = (&owner.gpu.name, surface.dtype);
                borrowed.push(format!("{precision} {kernel} from {dtype} on {name}"));
            }
            // Kernels in 16 bits are mature, and so are NVIDIA's GEMMs with one scale or in 4 bits.
            let is_young = match kernel {
                Kernel::Gemm => precision == Precision::Fp8Block,
                _ => precision != Precision::Bf16,
            };
            let years_older = if is_young {
                years_older(owner, facts)
            } else {
                0.0
            };
            let grid = surface.grid().map_err(Error::Invalid)?;
            let has_rival = is_fused && facts.features.multicast_all_reduce;
            let rival = has_rival.then(|| nearest(profile, kernel, precision, Runtime::Vllm, None));
            let rival = rival.flatten().map(|(_, own)| own.grid()).transpose();
            let rival = rival.map_err(Error::Invalid)?;
            let wrapping_us = wrapping_us(profile, surface, facts.runtime);
            let widens =
                kernel == Kernel::Gemm && !gpu.computes_in(precision) && surface.dtype != precision;
            chosen.push(Chosen {
                key: (kernel, precision),
                grid,
                rival,
                wrapping_us,
                years_older,
                widens,
            });
        }
        let (name, weights, mut notes) = (&gpu.name, shard.model.precision, Vec::new());
        if !borrowed.is_empty() {
            let list = borrowed.join(", ");
            notes.push(format!(
                "This profile of {name} lacks some kernels, which borrow their efficiency: {list}."
            ));
        }
        if shard
            .model
            .weights
            .iter()
            .any(|group| group.format.is_weight_only)
        {
            notes.push(format!(
                "The {weights} weights are widened to 16 bits as they are read, so they save memory traffic but not arithmetic."
            ));
        } else if !gpu.computes_in(weights) {
            notes.push(format!(
                "{name} has no {weights} tensor cores, so those weights save memory traffic but not arithmetic."
            ));
        }
        let fuses_norms = shard.parallelism.tensor > 1 && fuses_all_reduce(gpu, facts);
        let is_compiled = facts.runtime == Runtime::Vllm && facts.graphs != Graphs::default();
        let are_hand_written =
            is_compiled && fuses_all_reduce(gpu, facts) && !facts.features.fuses_compiled_kernels;
        let fuses_routers =
            facts.features.fused_moe_router && matches!(gpu.compute_capability as u32, 9 | 10);
        Ok(Self {
            gpu,
            chosen,
            fuses_norms,
            is_compiled,
            are_hand_written,
            fuses_routers,
            notes,
        })
    }

    /// Fails unless `backend` can price the experts of `model`.
    pub fn check_backend(
        model: &Model,
        profile: &Profile,
        backend: MoeBackend,
    ) -> Result<(), Error> {
        let is_timed = |precision| {
            nearest(
                profile,
                Kernel::Experts,
                precision,
                Runtime::Vllm,
                Some(backend),
            )
            .is_some()
        };
        let mut formats = model.groups_of(Matrix::Experts).map(|group| group.format);
        let problem = if model.experts.is_none() {
            format!("{} has no experts", model.name)
        } else if let Some(format) = formats.find(|format| !is_timed(format.kernel_precision())) {
            format!(
                "{backend} has no timings of {} experts on a GPU like {}",
                format.precision, profile.gpu.name
            )
        } else {
            return Ok(());
        };
        Err(Error::Invalid(format!(
            "{problem}; leave out --moe-backend"
        )))
    }

    pub fn chosen(&self, call: &Call) -> &Chosen {
        let found = self
            .chosen
            .iter()
            .find(|chosen| chosen.key == (call.kernel, call.precision));
        found.expect("`needed` lists every kernel that a step calls")
    }
}

fn needed(shard: &Shard) -> Vec<(Kernel, Precision)> {
    let (model, parallelism) = (&shard.model, shard.parallelism);
    let mut needed = vec![(Kernel::Gemm, Precision::Bf16)];
    for group in &model.weights {
        let kernel = if group.matrix == Matrix::Experts {
            Kernel::Experts
        } else {
            Kernel::Gemm
        };
        let key = (kernel, group.format.kernel_precision());
        if !needed.contains(&key) {
            needed.push(key);
        }
    }
    let attention = match model.attention.latent {
        Some(_) => [Kernel::PrefillMla, Kernel::DecodeMla],
        None => [Kernel::PrefillAttention, Kernel::DecodeAttention],
    };
    needed.extend(attention.map(|kernel| (kernel, model.kv_precision)));
    if parallelism.tensor > 1 {
        needed.push((Kernel::AllReduce, Precision::Bf16));
    }
    if parallelism.tensor > 1 || (parallelism.data > 1 && model.experts.is_some()) {
        needed.push((Kernel::AllGather, Precision::Bf16));
    }
    needed
}

/// The engine's own choice of experts, where that is not the one that a profile has most timings of.
fn usual_backend(shard: &Shard, gpu: &DataSheet, facts: &EngineFacts) -> Option<MoeBackend> {
    let is_spread = shard
        .experts()
        .filter(|_| facts.runtime == Runtime::Vllm)?
        .groups
        > 1.0;
    match (shard.model.precision, gpu.compute_capability as u32) {
        (Precision::Fp8Block, 9) if is_spread && facts.features.cutlass_for_expert_parallel_fp8 => {
            Some(MoeBackend::Cutlass)
        }
        (Precision::Bf16, 12) if shard.parallelism.data > 1 => Some(MoeBackend::Triton),
        (Precision::Bf16, _) if facts.features.triton_for_bf16_moe => Some(MoeBackend::Triton),
        _ => None,
    }
}

/// Whether the hidden size and the experts' width are within a factor of two of those timed.
fn was_timed_near(experts: &Surface, shard: &Shard) -> bool {
    let sizes = [
        shard.model.hidden.into(),
        shard.experts().map_or(0.0, |local| local.width),
    ];
    let is_near = |(knots, size): (&Vec<f64>, f64)| {
        knots[0] <= libm::log(2.0 * size) && libm::log(size / 2.0) <= knots[knots.len() - 1]
    };
    experts
        .grid()
        .is_ok_and(|grid| grid.knots.iter().zip(sizes).all(is_near))
}

/// Whether the engine uses TensorRT-LLM's all-reduce, which takes in the next norm.
fn fuses_all_reduce(gpu: &DataSheet, facts: &EngineFacts) -> bool {
    match gpu.compute_capability as u32 {
        10 => true,
        9 => facts.features.fused_all_reduce_on_hopper,
        _ => false,
    }
}

/// A surface that is no engine's has a bare kernel. Engines' operators also plan, sort and merge, so
/// their least time is taken from the most similar built-in GPU.
fn wrapping_us(profile: &Profile, bare: &Surface, runtime: Runtime) -> f64 {
    if bare.engine.is_some() || bare.kernel.is_collective() {
        return 0.0;
    }
    let suit = |surface: &Surface| (surface.kernel, surface.dtype) == (bare.kernel, bare.dtype);
    let operator = profile
        .neighbours()
        .find_map(|other| other.surface(runtime, suit));
    operator.map_or(0.0, |operator| (operator.floor_us - bare.floor_us).max(0.0))
}

/// How long before the release that was timed this one came out, by each engine's pace of releases.
fn years_older(profile: &Profile, facts: &EngineFacts) -> f64 {
    let year = |Version(major, minor, patch)| match facts.runtime {
        Runtime::Vllm => f64::from(major) * 100.0 + f64::from(minor) / 18.0,
        Runtime::TrtLlm => f64::from(major) * 100.0 + f64::from(minor) / 3.0,
        Runtime::SgLang => f64::from(major) * 100.0 + f64::from(minor) + f64::from(patch) / 15.0,
    };
    let timed = profile
        .releases
        .get(&facts.runtime)
        .and_then(|release| release.parse().ok());
    timed.map_or(0.0, |timed| {
        (year(timed) - year(facts.version)).clamp(0.0, 1.0)
    })
}

/// The best surface. Those of a like precision come first, on this GPU and then on the most similar.
fn nearest(
    profile: &Profile,
    kernel: Kernel,
    precision: Precision,
    runtime: Runtime,
    backend: Option<MoeBackend>,
) -> Option<(&Profile, &Surface)> {
    use Precision::{Bf16, Fp8, Fp8Block, Int4, Mxfp4};
    let widens = !profile.gpu.computes_in(precision) || backend == Some(MoeBackend::Marlin);
    // A kernel that widens its weights does bf16 arithmetic, as those for mxfp4 do.
    let alike: &[_] = match (kernel, precision) {
        (Kernel::Experts, Int4) => &[Int4, Mxfp4],
        (Kernel::Gemm, Int4) => &[Int4, Bf16],
        (Kernel::Experts, _) if widens && precision != Bf16 => &[Mxfp4],
        (Kernel::Gemm, _) if widens => &[Bf16],
        (Kernel::Experts, Fp8) => &[Fp8, Fp8Block],
        (Kernel::Gemm | Kernel::Experts, Fp8Block) => &[Fp8Block, Fp8],
        _ => &[precision],
    };
    let generation = |profile: &Profile| profile.gpu.compute_capability as u32;
    let search = |dtypes: &[Precision], only_author: bool| {
        let on = |owner, dtypes: &[Precision]| {
            let suit = |surface: &Surface, dtype| {
                // Of the kernels for mxfp4 experts, only Marlin takes INT4 too.
                let takes_precision = (precision, dtype) != (Int4, Mxfp4)
                    || surface.backend == Some(MoeBackend::Marlin);
                (surface.kernel, surface.dtype) == (kernel, dtype)
                    && takes_precision
                    && backend.is_none_or(|backend| surface.backend == Some(backend))
                    && (!only_author || surface.engine.is_none_or(|engine| engine == runtime))
            };
            let found = dtypes
                .iter()
                .find_map(|&dtype| Profile::surface(owner, runtime, |s| suit(s, dtype)));
            found.map(|surface| (owner, surface))
        };
        // A named backend, or another engine's kernel, is looked for in this generation only.
        let is_near = |other: &&Profile| {
            (backend.is_none() && !only_author) || generation(other) == generation(profile)
        };
        // The built-in timings of the same GPU in one precision beat a user's in the next best.
        let twin = || {
            profile
                .neighbours()
                .next()
                .filter(|twin| twin.gpu.name == profile.gpu.name)
        };
        let own = dtypes
            .chunks(1)
            .find_map(|one| on(profile, one).or_else(|| on(twin()?, one)));
        own.or_else(|| {
            profile
                .neighbours()
                .filter(is_near)
                .find_map(|other| on(other, dtypes))
        })
    };
    // Blackwell GPUs share their links, so one's all-reduce stands in well for another's.
    let same_links = kernel == Kernel::AllReduce && generation(profile) == 10;
    same_links
        .then(|| search(alike, true))
        .flatten()
        .or_else(|| search(alike, false))
        .or_else(|| search(&[Bf16], false).filter(|_| backend.is_none()))
}
