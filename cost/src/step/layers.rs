//! The kernels of one forward pass, summed over its layers. Times are in microseconds.

use dryserve_sim::Runtime;

use super::Kernels;
use super::in_model::{InModel, in_model};
use super::routing::Routing;
use crate::shard::{Linear, NODE_GPUS, Shard};
use crate::{Call, Kernel, Matrix, Precision, QkNorm, Tuning};

/// The share of the data sheet's bandwidth that a plain copy reaches.
const COPY_EFFICIENCY: f64 = 0.85;
/// What one SM reads and writes in a small kernel, where the L2 cache or memory could deliver more.
const SM_GB_S: f64 = 30.0;
/// The same for vLLM's hand-written ones. The published timings of its quantizer show even less.
const HAND_WRITTEN_SM_GB_S: f64 = 17.0;
/// How far below the power limit a memory-bound kernel draws, over how far a GEMM would draw above it,
/// as whole steps on an H200 show.
const HEADROOM: f64 = 0.5;
/// In layers' worth of plain PyTorch: the launches of a layer that `torch.compile` has fused, those
/// that piecewise graphs leave, and the Python around FlashInfer's four quantized GEMMs.
const COMPILED_LAUNCHES: f64 = 0.45;
const PIECEWISE_LAUNCHES: f64 = 0.19;
const WRAPPED_LAUNCHES: f64 = 1.3;
/// Reads and writes of the hidden states around a layer's experts.
const EXPERT_PASSES: f64 = 6.0;
/// The rate at which a plain core multiplies and adds in a GEMM: three quarters of a usual clock.
const FP32_LANE_MHZ: f64 = 1300.0;
/// The most tokens that a fused fp32 router takes.
const FUSED_ROUTER_TOKENS: f64 = 32.0;
/// Passes that sampling makes over the fp32 logits.
const SAMPLER_PASSES: f64 = 3.0;
/// Small kernels outside the layers: inputs, the embedding and the last norm.
const STEP_KERNELS: f64 = 9.0;
/// One GPU's network card: 400 Gb/s.
const NETWORK_GB_S: f64 = 50.0;
/// The latency of one transfer between nodes or pipeline stages.
const HOP_US: f64 = 10.0;

pub(super) struct Layers<'a> {
    shard: Shard,
    kernels: &'a Kernels<'a>,
    runtime: Runtime,
    tuning: Tuning,
    linears: Vec<Linear>,
    routing: Option<Routing>,
    /// Shared experts that run among the routed ones, and are left out of `shard`.
    fused_experts: f64,
}

impl<'a> Layers<'a> {
    pub fn new(shard: &Shard, kernels: &'a Kernels<'a>, runtime: Runtime, tuning: Tuning) -> Self {
        let (mut shard, mut fused_experts) = (shard.clone(), 0.0);
        // One kernel runs them all, so they must be in one format.
        let fuses = runtime == Runtime::SgLang && !shard.parallelism.expert && {
            let formats = |matrix| shard.model.groups_of(matrix).map(|group| group.format);
            formats(Matrix::SharedUp).eq(formats(Matrix::Experts))
        };
        if let Some(experts) = shard
            .model
            .experts
            .as_mut()
            .filter(|e| fuses && e.shared_width == e.width)
        {
            (experts.shared_width, fused_experts) = (0, 1.0);
        }
        let experts = shard.model.experts.zip(shard.experts());
        let routing = experts.map(|(all, local)| Routing::new(all, local, tuning.routing_skew));
        Self {
            linears: shard.linears(),
            shard,
            kernels,
            runtime,
            tuning,
            routing,
            fused_experts,
        }
    }

    fn time(&self, call: Call) -> f64 {
        in_model(&call, self.kernels, &self.tuning).time_us
    }

    fn linear(&self, linear: &Linear, tokens: f64) -> InModel {
        let call = Call::gemm(
            linear.format.kernel_precision(),
            tokens,
            linear.outputs,
            linear.inputs,
        )
        .with_weight_bytes(linear.format.bytes);
        let InModel { time_us, heat_us } = in_model(&call, self.kernels, &self.tuning);
        InModel {
            time_us: linear.layers * time_us,
            heat_us: linear.layers * heat_us,
        }
    }

    /// A kernel that does little but read and write `bytes`. The L2 cache serves it while they fit.
    fn small_kernel(&self, bytes: f64) -> f64 {
        let gpu = self.kernels.gpu;
        let sm_gb_s = if self.kernels.are_hand_written {
            HAND_WRITTEN_SM_GB_S
        } else {
            SM_GB_S
        };
        let cache_gb_s = sm_gb_s * f64::from(gpu.sm_count);
        let memory_gb_s = cache_gb_s.min(gpu.memory_gb_s * COPY_EFFICIENCY);
        let missed = (bytes / gpu.l2_bytes() - 0.7).clamp(0.0, 1.0);
        self.tuning.small_kernel_us
            + bytes * (missed / memory_gb_s + (1.0 - missed) / cache_gb_s) / 1e3
    }

    fn collective(&self, kernel: Kernel, gpus: u32, bytes: f64) -> f64 {
        if gpus == 1 {
            return 0.0;
        }
        let inside = self.time(Call::collective(kernel, gpus.min(NODE_GPUS).into(), bytes));
        if gpus <= NODE_GPUS {
            return inside;
        }
        // Each GPU of a node exchanges its slice with the other nodes over its own card.
        let nodes = gpus.div_ceil(NODE_GPUS).into();
        let between = Call::collective(kernel, nodes, bytes / f64::from(NODE_GPUS));
        inside + 2.0 * HOP_US + between.stored_bytes / (NETWORK_GB_S * 1e3)
    }

    fn hidden_bytes(&self, tokens: f64) -> f64 {
        2.0 * tokens * f64::from(self.shard.model.hidden)
    }

    /// The host's work to launch every kernel, in layers' worth of plain PyTorch. Routing takes as
    /// many calls again, latent attention thrice as many, and quantizing by block a quarter more.
    pub fn launches(&self) -> f64 {
        let model = &self.shard.model;
        let dense = if self.kernels.is_compiled {
            COMPILED_LAUNCHES
        } else {
            1.0
        };
        let latent = if model.attention.latent.is_some() {
            3.0
        } else {
            0.0
        };
        let wrapped = self.runtime == Runtime::Vllm
            && self.kernels.gpu.compute_capability >= 10.0
            && self.linears.iter().any(|linear| {
                matches!(
                    linear.format.kernel_precision(),
                    Precision::Fp8 | Precision::Nvfp4
                )
            });
        let each = dense + latent + if wrapped { WRAPPED_LAUNCHES } else { 0.0 };
        let layers = each * f64::from(model.layers) + self.shard.expert_layers();
        if model.precision == Precision::Fp8Block {
            1.25 * layers
        } else {
            layers
        }
    }

    /// The same with piecewise graphs, which leave a graph and attention to launch in each layer.
    pub fn piecewise_launches(&self) -> f64 {
        let model = &self.shard.model;
        let latent = if model.attention.latent.is_some() {
            2.0
        } else {
            1.0
        };
        PIECEWISE_LAUNCHES * latent * f64::from(model.layers)
    }

    /// What a microsecond of a kernel that draws little power takes off the throttling of others.
    pub fn relief(&self) -> f64 {
        (HEADROOM * (self.tuning.compute_scale - 1.0)).clamp(0.0, HEADROOM)
    }

    /// The projections and dense MLPs, the small kernels, the collectives, and the throttling of the
    /// first that the others leave. The limit is on the mean power, so they make room for the GEMMs.
    pub fn body(&self, tokens: f64) -> [f64; 4] {
        let each = self
            .linears
            .iter()
            .map(|linear| self.linear(linear, tokens));
        let (gemms, heat) = each.fold((0.0, 0.0), |sum, one| {
            (sum.0 + one.time_us, sum.1 + one.heat_us)
        });
        let (elementwise, collectives) = (self.elementwise(tokens), self.collectives(tokens));
        let relief = heat.min(self.relief() * (elementwise + collectives));
        [
            gemms + self.fp32_routers(tokens) - relief,
            elementwise,
            collectives,
            heat - relief,
        ]
    }

    /// What routers in fp32 take beyond those in bf16: a cast, the arithmetic on plain cores, and the
    /// sum of its slices.
    fn fp32_routers(&self, tokens: f64) -> f64 {
        let (model, gpu) = (&self.shard.model, self.kernels.gpu);
        let Some(experts) = model.experts.filter(|experts| experts.fp32_router) else {
            return 0.0;
        };
        let lanes = if gpu.compute_capability == 8.0 {
            64.0
        } else {
            128.0
        } * f64::from(gpu.sm_count);
        let products = tokens * f64::from(model.hidden) * f64::from(experts.count);
        let cast = self.small_kernel(3.0 * self.hidden_bytes(tokens));
        let arithmetic = products / (lanes * FP32_LANE_MHZ);
        let is_fused = self.kernels.fuses_routers && tokens <= FUSED_ROUTER_TOKENS;
        let apart = if is_fused {
            0.0
        } else {
            cast + self.tuning.small_kernel_us
        };
        self.shard.expert_layers() * (arithmetic + apart)
    }

    /// Norms, rotary embeddings, activations, and the quantization of GEMM inputs.
    fn elementwise(&self, tokens: f64) -> f64 {
        let (model, heads) = (&self.shard.model, self.shard.heads());
        let (layers, expert_layers) = (f64::from(model.layers), self.shard.expert_layers());
        let over = |values: f64| self.small_kernel(2.0 * tokens * values);
        // A norm reads and writes both the stream and the residual.
        let saved = if self.kernels.fuses_norms {
            self.tuning.small_kernel_us
        } else {
            0.0
        };
        let norms = 2.0 * (over(4.0 * f64::from(model.hidden)) - saved);
        let normed = model.attention.qk_norm.is_some() || model.attention.latent.is_some();
        let rotary =
            if normed { 2.0 } else { 1.0 } * over(2.0 * (heads.query + heads.kv) * heads.dim);
        let activation = |width| {
            if width > 0 {
                over(3.0 * self.shard.split(width))
            } else {
                0.0
            }
        };
        let shared = model.experts.map_or(0, |experts| experts.shared_width);
        // TensorRT-LLM fuses a per-tensor scale into the kernel before. The others run a kernel for it.
        let scales_apart =
            self.runtime != Runtime::TrtLlm && self.kernels.gpu.computes_in(Precision::Fp8);
        let scaled = self
            .linears
            .iter()
            .filter(|linear| scales_apart && linear.format.kernel_precision() == Precision::Fp8);
        // With an fp8 cache they quantize the queries too.
        let queries = match scales_apart && model.kv_precision == Precision::Fp8 {
            true => over(1.5 * heads.query * heads.dim),
            false => 0.0,
        };
        // Every GPU casts the router's input, and scales and adds the experts' output, at full width.
        let around_experts = over(EXPERT_PASSES * f64::from(model.hidden));
        layers * (norms + rotary + queries)
            + (layers - expert_layers) * activation(model.intermediate)
            + expert_layers * (activation(shared) + around_experts)
            + scaled
                .map(|linear| linear.layers * over(1.5 * linear.inputs))
                .sum::<f64>()
    }

    /// The all-reduces after attention and after the MLP, and the sends between pipeline stages.
    fn collectives(&self, tokens: f64) -> f64 {
        let (parallelism, bytes) = (self.shard.parallelism, self.hidden_bytes(tokens));
        let all_reduce = self.collective(Kernel::AllReduce, parallelism.tensor, bytes);
        let send = HOP_US + 2.0 * bytes / (self.kernels.gpu.link_gb_s * 1e3 * COPY_EFFICIENCY);
        // Waiting for the last GPU to arrive takes about as long as a small kernel.
        let wait = if parallelism.tensor > 1 {
            self.tuning.small_kernel_us
        } else {
            0.0
        };
        let layers = f64::from(self.shard.model.layers);
        // A norm over all heads sums two numbers for each token over the GPUs, between two kernels.
        let norm = match self.shard.model.attention.qk_norm {
            Some(QkNorm::AllHeads) => {
                self.collective(Kernel::AllReduce, parallelism.tensor, 8.0 * tokens) + 3.0 * wait
            }
            _ => 0.0,
        };
        (2.0 * layers + 1.0) * (all_reduce + wait)
            + layers * norm
            + f64::from(parallelism.pipeline - 1) * send
    }

    /// The routed experts on the busiest GPU, for the tokens of all ranks.
    pub fn experts(&self, tokens: f64) -> f64 {
        let Some((routing, local)) = self.routing.as_ref().zip(self.shard.experts()) else {
            return 0.0;
        };
        let (model, (visits, touched)) = (&self.shard.model, routing.busiest(tokens));
        let remote = (routing.visits(tokens) - visits).max(0.0);
        let (visits, touched) = (
            visits + self.fused_experts * tokens,
            touched + self.fused_experts,
        );
        let mut time_us = 0.0;
        for group in model.groups_of(Matrix::Experts) {
            let precision = group.format.kernel_precision();
            let call = Call::experts(precision, visits, touched, local.width, model.hidden.into())
                .with_weight_bytes(group.format.bytes)
                .beside_remote(remote);
            time_us += f64::from(group.layers) * self.time(call);
        }
        time_us
    }

    /// Gathering every rank's tokens and their choices of experts, scattering the experts' sums, and
    /// copying those into place. The rank with the most, `tokens`, sets the pace.
    pub fn exchange(&self, tokens: f64) -> f64 {
        let ranks = self.shard.parallelism.data;
        let Some(routing) = self.routing.as_ref().filter(|_| ranks > 1) else {
            return 0.0;
        };
        let pooled = tokens * f64::from(ranks);
        let gather = |bytes| self.collective(Kernel::AllGather, ranks, bytes);
        let states = gather(self.hidden_bytes(pooled)) + self.tuning.small_kernel_us;
        // An expert's number and its weight take four bytes each.
        let choices = gather(8.0 * routing.visits(pooled));
        let copy = self.small_kernel(2.0 * self.hidden_bytes(tokens));
        self.shard.expert_layers() * (2.0 * states + choices + copy)
    }

    /// The output head's GEMM, the sampler, and the gathering of logits.
    pub fn head(&self, rows: f64) -> [f64; 3] {
        let logits = rows * f64::from(self.shard.model.vocab);
        [
            self.linear(&self.shard.head(), rows).time_us,
            STEP_KERNELS * self.small_kernel(0.0)
                + SAMPLER_PASSES * self.small_kernel(4.0 * logits),
            self.collective(
                Kernel::AllGather,
                self.shard.parallelism.tensor,
                2.0 * logits,
            ),
        ]
    }

    /// One layer's attention for context tokens.
    pub fn prefill(&self, tokens: f64, keys: f64) -> f64 {
        let (model, heads) = (&self.shard.model, self.shard.heads());
        self.time(match model.attention.latent {
            Some(_) => Call::prefill_mla(model.kv_precision, heads.query, tokens, keys),
            None => Call::prefill(model.kv_precision, heads, tokens, keys),
        })
    }

    /// One layer's attention for decoding requests.
    pub fn decode(&self, batch: f64, context: f64) -> f64 {
        let (model, heads) = (&self.shard.model, self.shard.heads());
        self.time(match model.attention.latent {
            Some(_) => Call::decode_mla(model.kv_precision, heads.query, batch, context),
            None => Call::decode(model.kv_precision, heads, batch, context),
        })
    }
}
