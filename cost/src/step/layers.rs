//! The kernels of one forward pass, summed over its layers. Times are in microseconds.

use super::Kernels;
use super::routing::Routing;
use crate::shard::{Linear, Shard};
use crate::{Call, Kernel, Precision, Tuning};

/// The share of the data sheet's bandwidth that a plain copy reaches.
const COPY_EFFICIENCY: f64 = 0.85;
/// Passes that sampling makes over the fp32 logits.
const SAMPLER_PASSES: f64 = 3.0;
/// Small kernels outside the layers: inputs, the embedding, the last norm and the sampler.
const STEP_KERNELS: f64 = 12.0;
/// GPUs in a node. Larger groups cross the network.
const NODE_GPUS: u32 = 8;
/// One GPU's network card: 400 Gb/s.
const NETWORK_GB_S: f64 = 50.0;
/// The latency of one transfer between nodes or pipeline stages.
const HOP_US: f64 = 10.0;

pub(super) struct Layers<'a> {
    shard: &'a Shard,
    kernels: &'a Kernels<'a>,
    tuning: Tuning,
    linears: Vec<Linear>,
    routing: Option<Routing>,
}

impl<'a> Layers<'a> {
    pub fn new(shard: &'a Shard, kernels: &'a Kernels<'a>, tuning: Tuning) -> Self {
        let experts = shard.model.experts.zip(shard.experts());
        let routing = experts.map(|(all, local)| Routing::new(all, local, tuning.routing_skew));
        Self { shard, kernels, tuning, linears: shard.linears(), routing }
    }

    /// A call's time inside a running model.
    fn time(&self, call: Call) -> f64 {
        let gpu = self.kernels.gpu;
        let alone = self.kernels.grid(&call).time_us(&call, gpu);
        if call.kernel.is_collective() {
            return alone * self.tuning.collective_scale;
        }
        let (memory, compute) = call.limits_us(gpu);
        let compute_share = compute * compute / (compute * compute + memory * memory);
        let Tuning { memory_scale, compute_scale, .. } = self.tuning;
        alone * (memory_scale + (compute_scale - memory_scale) * compute_share)
    }

    fn linear(&self, linear: &Linear, tokens: f64) -> f64 {
        linear.layers
            * self.time(Call::gemm(linear.precision, tokens, linear.outputs, linear.inputs))
    }

    fn small_kernels(&self, count: f64, bytes: f64) -> f64 {
        let bytes_per_us = self.kernels.gpu.memory_gb_s * 1e3 * COPY_EFFICIENCY;
        count * self.tuning.small_kernel_us + bytes / bytes_per_us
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

    /// The projections and dense MLPs.
    pub fn gemms(&self, tokens: f64) -> f64 {
        self.linears.iter().map(|linear| self.linear(linear, tokens)).sum()
    }

    /// Norms, rotary embeddings, activations, and the quantization of GEMM inputs.
    pub fn elementwise(&self, tokens: f64) -> f64 {
        let (model, heads) = (&self.shard.model, self.shard.heads());
        let (layers, expert_layers) = (f64::from(model.layers), self.shard.expert_layers());
        let shared = model.experts.map_or(0, |experts| experts.shared_width);
        let activations = layers - if shared == 0 { expert_layers } else { 0.0 };
        let activated = (layers - expert_layers) * self.shard.split(model.intermediate)
            + expert_layers * self.shard.split(shared);
        let normed = model.attention.qk_norm || model.attention.latent.is_some();
        let head_passes = if normed { 2.0 } else { 1.0 };
        // A norm reads and writes both the stream and the residual.
        let mut count = layers * (2.0 + head_passes) + activations;
        let mut values = layers * 8.0 * f64::from(model.hidden)
            + layers * 2.0 * head_passes * (heads.query + heads.kv) * heads.dim
            + 3.0 * activated;
        // Engines fuse a per-tensor scale into the kernel before, but not scales for blocks.
        let by_block = |linear: &&Linear| {
            matches!(linear.precision, Precision::Fp8Block | Precision::Nvfp4)
                && self.kernels.gpu.computes_in(linear.precision)
        };
        for linear in self.linears.iter().filter(by_block) {
            count += linear.layers;
            values += 1.5 * linear.layers * linear.inputs;
        }
        self.small_kernels(count, 2.0 * tokens * values)
    }

    /// The all-reduces after attention and after the MLP, and the sends between pipeline stages.
    pub fn collectives(&self, tokens: f64) -> f64 {
        let (parallelism, bytes) = (self.shard.parallelism, self.hidden_bytes(tokens));
        let all_reduce = self.collective(Kernel::AllReduce, parallelism.tensor, bytes);
        let send = HOP_US + 2.0 * bytes / (self.kernels.gpu.link_gb_s * 1e3 * COPY_EFFICIENCY);
        (2.0 * f64::from(self.shard.model.layers) + 1.0) * all_reduce
            + f64::from(parallelism.pipeline - 1) * send
    }

    /// The routed experts on the busiest GPU, for the tokens of all ranks.
    pub fn experts(&self, tokens: f64) -> f64 {
        let Some((routing, local)) = self.routing.as_ref().zip(self.shard.experts()) else {
            return 0.0;
        };
        let (model, (visits, touched)) = (&self.shard.model, routing.busiest(tokens));
        let call =
            Call::experts(model.precision, visits, touched, local.width, model.hidden.into());
        self.shard.expert_layers() * self.time(call)
    }

    /// Gathering every rank's tokens before the experts and scattering their sums after them.
    /// The rank with the most, `tokens`, sets the pace.
    pub fn exchange(&self, tokens: f64) -> f64 {
        let ranks = self.shard.parallelism.data;
        if self.routing.is_none() {
            return 0.0;
        }
        let bytes = self.hidden_bytes(tokens * f64::from(ranks));
        2.0 * self.shard.expert_layers() * self.collective(Kernel::AllGather, ranks, bytes)
    }

    /// The output head's GEMM, the sampler, and the gathering of logits.
    pub fn head(&self, rows: f64) -> [f64; 3] {
        let logits = rows * f64::from(self.shard.model.vocab);
        [
            self.linear(&self.shard.head(), rows),
            self.small_kernels(STEP_KERNELS, 4.0 * SAMPLER_PASSES * logits),
            self.collective(Kernel::AllGather, self.shard.parallelism.tensor, 2.0 * logits),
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
