//! The time of single kernels inside a running model.

use dryserve_sim::Runtime;

use super::in_model::{InModelTime, time_in_model};
use super::selection::{Fusions, KernelSet};
use crate::constants::{
    COPY_EFFICIENCY, HAND_WRITTEN_SM_GB_S, HOP_US, NETWORK_GB_S, NODE_GPUS, SM_GB_S,
    SMALL_KERNEL_L2_SHARE,
};
use crate::precision::Precision;
use crate::profile::{DataSheet, Kernel, KernelCall};
use crate::tuning::Tuning;
use crate::weights::Linear;

/// The time of some kernels, by the part of a [`Breakdown`](crate::Breakdown) that they count in.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct KernelTimes {
    pub gemm_us: f64,
    pub elementwise_us: f64,
    pub collectives_us: f64,
}

impl KernelTimes {
    pub fn total_us(self) -> f64 {
        self.gemm_us + self.elementwise_us + self.collectives_us
    }

    /// Adds `count` times `each`.
    pub fn add(&mut self, count: f64, each: Self) {
        self.gemm_us += count * each.gemm_us;
        self.elementwise_us += count * each.elementwise_us;
        self.collectives_us += count * each.collectives_us;
    }
}

/// Prices kernels on one GPU under one engine.
pub(crate) struct KernelPricer<'a> {
    pub gpu: &'a DataSheet,
    pub runtime: Runtime,
    pub tuning: Tuning,
    pub fusions: Fusions,
    kernels: KernelSet,
}

impl<'a> KernelPricer<'a> {
    pub fn new(kernels: KernelSet, gpu: &'a DataSheet, runtime: Runtime, tuning: Tuning) -> Self {
        Self {
            gpu,
            runtime,
            tuning,
            fusions: kernels.fusions,
            kernels,
        }
    }

    fn in_model(&self, call: KernelCall) -> InModelTime {
        time_in_model(&call, self.kernels.for_call(&call), self.gpu, &self.tuning)
    }

    /// One call of a profiled kernel.
    pub fn time_us(&self, call: KernelCall) -> f64 {
        self.in_model(call).time_us
    }

    /// The GEMMs of `linear` in all the layers that have it.
    pub fn linear(&self, linear: &Linear, tokens: f64) -> InModelTime {
        let precision = linear.format.kernel_precision();
        let call = KernelCall::gemm(precision, tokens, linear.outputs, linear.inputs);
        let each = self.in_model(call.with_weight_bytes(linear.format.bytes));
        InModelTime {
            time_us: linear.layers * each.time_us,
            throttling_us: linear.layers * each.throttling_us,
        }
    }

    /// A kernel that does little but read and write `bytes`. The L2 cache serves it while they fit.
    pub fn small_kernel_us(&self, bytes: f64) -> f64 {
        let sm_gb_s = if self.fusions.needs_hand_written_kernels {
            HAND_WRITTEN_SM_GB_S
        } else {
            SM_GB_S
        };
        let cache_gb_s = sm_gb_s * f64::from(self.gpu.sm_count);
        let memory_gb_s = cache_gb_s.min(self.gpu.memory_gb_s * COPY_EFFICIENCY);
        let missed_share = (bytes / self.gpu.l2_bytes() - SMALL_KERNEL_L2_SHARE).clamp(0.0, 1.0);
        let ns_per_byte = missed_share / memory_gb_s + (1.0 - missed_share) / cache_gb_s;
        self.tuning.small_kernel_us + bytes * ns_per_byte / 1e3
    }

    /// A small kernel that moves `values` 16-bit numbers for each token, reads and writes together.
    pub fn elementwise_us(&self, tokens: f64, values: f64) -> f64 {
        self.small_kernel_us(2.0 * tokens * values)
    }

    /// A norm of the hidden states, which reads and writes both them and the residual.
    pub fn norm_us(&self, tokens: f64, hidden: f64) -> f64 {
        let alone_us = self.elementwise_us(tokens, 4.0 * hidden);
        if self.fusions.norms {
            alone_us - self.tuning.small_kernel_us
        } else {
            alone_us
        }
    }

    /// Quantizing `width` values of each token to fp8 with one scale.
    pub fn quantize_us(&self, tokens: f64, width: f64) -> f64 {
        // TensorRT-LLM fuses that into the kernel before.
        if self.runtime == Runtime::TrtLlm || !self.gpu.computes_in(Precision::Fp8) {
            return 0.0;
        }
        // It reads 16 bits of each value, and writes 8.
        self.elementwise_us(tokens, 1.5 * width)
    }

    /// A collective over `gpus` whose result has `bytes`.
    pub fn collective_us(&self, kernel: Kernel, gpus: u32, bytes: f64) -> f64 {
        if gpus == 1 {
            return 0.0;
        }
        let in_node_us = self.time_us(KernelCall::collective(
            kernel,
            gpus.min(NODE_GPUS).into(),
            bytes,
        ));
        if gpus <= NODE_GPUS {
            return in_node_us;
        }
        // Each GPU of a node exchanges its slice with the other nodes over its own network card.
        let nodes = gpus.div_ceil(NODE_GPUS).into();
        let between_nodes = KernelCall::collective(kernel, nodes, bytes / f64::from(NODE_GPUS));
        in_node_us + 2.0 * HOP_US + between_nodes.stored_bytes / (NETWORK_GB_S * 1e3)
    }

    /// Sending `bytes` to the next pipeline stage.
    pub fn send_us(&self, bytes: f64) -> f64 {
        HOP_US + bytes / (self.gpu.link_bytes_per_us() * COPY_EFFICIENCY)
    }
}
