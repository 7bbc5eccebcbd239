//! Multi-head and grouped-query attention, over the whole context or a sliding window.

use std::sync::Arc;

use dryserve_sim::Runtime;

use super::layer::{
    DenseLaunches, FoundLayers, KvLayers, LaunchWork, Layer, LayerShard, LayerState,
};
use crate::checkpoint::{CheckpointModule, ModelConfig, QkNorm};
use crate::constants::{FA2_TILE_ROWS, PIECEWISE_LAUNCHES, QK_NORM_WAITS, TRITON_TILE_ROWS};
use crate::kernels::{AttentionTables, KernelKey, KernelPricer, KernelTimes, SlidingWindow};
use crate::parallelism::Parallelism;
use crate::precision::Precision;
use crate::profile::{Capability, Heads, Kernel, KernelCall};
use crate::weights::{Linear, WeightMatrix};

const QKV: WeightMatrix = WeightMatrix::projection("qkv", 13);
pub(super) const OUTPUT: WeightMatrix = WeightMatrix::projection("attention_output", 14);

/// The checkpoint's name for a layer's attention.
pub(super) const MODULE: &str = "self_attn";

/// Attention layers of one size. Full and sliding-window layers have the same weights, so they are
/// one group.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct GroupedAttention {
    pub query_heads: u32,
    pub kv_heads: u32,
    pub head_dim: u32,
    pub qk_norm: Option<QkNorm>,
    pub has_sinks: bool,
    /// `None` if every layer has full attention.
    pub window: Option<SlidingWindow>,
}

pub(super) fn read(config: &ModelConfig, indices: &[u32]) -> Result<Option<FoundLayers>, String> {
    Ok(Some(FoundLayers {
        layer: Arc::new(GroupedAttention::read(config, indices)?),
        indices: indices.to_vec(),
    }))
}

/// The window of the layers with these indices, if any of them has one.
fn read_window(config: &ModelConfig, indices: &[u32]) -> Result<Option<SlidingWindow>, String> {
    // Llama 4's chunked attention is treated as a window of one chunk.
    let Some(tokens) = config.first_of(&["sliding_window", "attention_chunk_size"])? else {
        return Ok(None);
    };
    let is_opt_in = config.family.window_is_opt_in;
    if !config.json["use_sliding_window"]
        .as_bool()
        .unwrap_or(!is_opt_in)
    {
        return Ok(None);
    }
    let stated_period = config.optional("sliding_window_pattern")?;
    let period = stated_period.or(config.family.full_attention_period);
    let first_sliding = if is_opt_in {
        config.optional("max_window_layers")?.unwrap_or(0)
    } else {
        0
    };
    let slides = |index: u32| {
        if let Some(layer_type) = config.json["layer_types"][index as usize].as_str() {
            return layer_type != "full_attention";
        }
        let ends_period = period.is_some_and(|period| (index + 1).is_multiple_of(period));
        index >= first_sliding && !ends_period
    };
    let layers = indices.iter().filter(|&&index| slides(index)).count() as u32;
    if layers == 0 {
        return Ok(None);
    }
    Ok(Some(SlidingWindow {
        tokens,
        layers,
        comes_first: slides(indices[0]),
    }))
}

impl GroupedAttention {
    pub(super) fn read(config: &ModelConfig, indices: &[u32]) -> Result<Self, String> {
        let query_heads = config.required("num_attention_heads")?;
        let kv_heads = config
            .optional("num_key_value_heads")?
            .unwrap_or(query_heads);
        if query_heads % kv_heads != 0 {
            return Err(format!(
                "{query_heads} attention heads cannot share {kv_heads} KV heads evenly"
            ));
        }
        let head_dim = match config
            .optional("head_dim")?
            .or(config.family.default_head_dim)
        {
            Some(head_dim) => head_dim,
            None => config.required("hidden_size")?.div_ceil(query_heads),
        };
        Ok(Self {
            query_heads,
            kv_heads,
            head_dim,
            qk_norm: config.family.qk_norm,
            has_sinks: config.family.has_sinks,
            window: read_window(config, indices)?,
        })
    }

    /// The heads on one GPU. KV heads are copied when there are fewer than GPUs.
    pub fn heads(&self, parallelism: Parallelism) -> Heads {
        Heads {
            query: parallelism.split(self.query_heads),
            kv: parallelism.split(self.kv_heads),
            dim: self.head_dim.into(),
        }
    }

    fn splits_over(&self, gpus: u32) -> bool {
        let splits_kv = self.kv_heads.is_multiple_of(gpus) || gpus.is_multiple_of(self.kv_heads);
        self.query_heads.is_multiple_of(gpus) && splits_kv
    }

    fn kv_bytes_per_token(&self, shard: &LayerShard) -> f64 {
        let heads = self.heads(shard.parallelism);
        2.0 * heads.kv * heads.dim * shard.kv_precision.bytes()
    }

    /// The state of these layers if a token takes `bytes_per_token` in each.
    pub(super) fn kv_cache(&self, shard: &LayerShard, bytes_per_token: f64) -> LayerState {
        let mut kv_layers = vec![KvLayers {
            count: shard.group.count,
            window: None,
            bytes_per_token,
        }];
        if let Some(window) = self.window {
            kv_layers[0].count -= window.layers;
            kv_layers.push(KvLayers {
                count: window.layers,
                window: Some(window.tokens),
                bytes_per_token,
            });
            if window.comes_first {
                kv_layers.reverse();
            }
            kv_layers.retain(|layers| layers.count > 0);
        }
        LayerState {
            kv_layers,
            ..LayerState::default()
        }
    }

    /// The small kernels of one layer, and both norms of the decoder layer that it starts.
    pub(super) fn small_kernel_times(
        &self,
        shard: &LayerShard,
        pricer: &KernelPricer,
        tokens: f64,
        normalizes_qk: bool,
    ) -> KernelTimes {
        let heads = self.heads(shard.parallelism);
        let norms_us = 2.0 * pricer.norm_us(tokens, shard.hidden);
        let mut rotary_us =
            pricer.elementwise_us(tokens, 2.0 * (heads.query + heads.kv) * heads.dim);
        if normalizes_qk {
            // The norm moves the same values as the rotary embedding.
            rotary_us *= 2.0;
        }
        let quantize_queries_us = if shard.kv_precision == Precision::Fp8 {
            pricer.quantize_us(tokens, heads.query * heads.dim)
        } else {
            0.0
        };
        let mut times = KernelTimes {
            elementwise_us: norms_us + rotary_us + quantize_queries_us,
            ..KernelTimes::default()
        };
        // A norm over all heads sums two fp32 numbers for each token over the GPUs.
        let gpus = shard.parallelism.tensor;
        if self.qk_norm == Some(QkNorm::AllHeads) && gpus > 1 {
            times.collectives_us = pricer.collective_us(Kernel::AllReduce, gpus, 8.0 * tokens)
                + QK_NORM_WAITS * pricer.tuning.small_kernel_us;
        }
        times
    }
}

impl Layer for GroupedAttention {
    fn modules(&self, _config: &ModelConfig) -> Vec<CheckpointModule> {
        vec![
            CheckpointModule::new(QKV, MODULE, &["q_proj", "k_proj", "v_proj"])
                .fused_as("qkv_proj"),
            CheckpointModule::new(OUTPUT, MODULE, &["o_proj"]),
        ]
    }

    fn check_parallelism(&self, model: &str, parallelism: Parallelism) -> Result<(), String> {
        if self.splits_over(parallelism.tensor) {
            return Ok(());
        }
        let possible: Vec<_> = (1..=64)
            .filter(|&gpus| self.splits_over(gpus))
            .map(|gpus| gpus.to_string())
            .collect();
        Err(format!(
            "the {} attention heads of {model} do not split over {} GPUs; \
             an even split can be {} ways",
            self.query_heads,
            parallelism.tensor,
            possible.join(", ")
        ))
    }

    fn linears(&self, shard: &LayerShard) -> Vec<Linear> {
        let heads = self.heads(shard.parallelism);
        let qkv_width = (heads.query + 2.0 * heads.kv) * heads.dim;
        [
            shard.linears_of(QKV, qkv_width, shard.hidden),
            shard.linears_of(OUTPUT, shard.hidden, heads.query * heads.dim),
        ]
        .concat()
    }

    fn state(&self, shard: &LayerShard) -> LayerState {
        self.kv_cache(shard, self.kv_bytes_per_token(shard))
    }

    fn kernels(&self, shard: &LayerShard) -> Vec<KernelKey> {
        vec![
            KernelKey::new(Kernel::PrefillAttention, shard.kv_precision),
            KernelKey::new(Kernel::DecodeAttention, shard.kv_precision),
        ]
    }

    fn token_times(&self, shard: &LayerShard, pricer: &KernelPricer, tokens: f64) -> KernelTimes {
        self.small_kernel_times(shard, pricer, tokens, self.qk_norm.is_some())
    }

    fn attention_tables(
        &self,
        shard: &LayerShard,
        pricer: &KernelPricer,
    ) -> Option<AttentionTables> {
        let heads = self.heads(shard.parallelism);
        let precision = shard.kv_precision;
        let uses_older_kernels =
            pricer.runtime == Runtime::Vllm && !pricer.gpu.has(Capability::WarpgroupAttention);
        // FlashAttention 2 has no sinks, so a Triton kernel stands in. Its tiles have fewer rows,
        // but take about as long for each key.
        let tile_factor = if uses_older_kernels && self.has_sinks {
            FA2_TILE_ROWS / TRITON_TILE_ROWS
        } else {
            1.0
        };
        let mut tables = AttentionTables::new(
            pricer,
            shard.group.count,
            self.window,
            |tokens, keys| {
                pricer.time_us(KernelCall::prefill(
                    precision,
                    heads,
                    tokens * tile_factor,
                    keys,
                ))
            },
            |batch, context| pricer.time_us(KernelCall::decode(precision, heads, batch, context)),
        );
        if uses_older_kernels && !self.has_sinks {
            tables.use_flash_attention_2(pricer.gpu, heads, self.kv_bytes_per_token(shard));
        }
        Some(tables)
    }

    fn launches(&self, dense: DenseLaunches) -> LaunchWork {
        LaunchWork {
            eager: dense.kernels + dense.gemm_wrappers,
            piecewise: PIECEWISE_LAUNCHES,
        }
    }
}
