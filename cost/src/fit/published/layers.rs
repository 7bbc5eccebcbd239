//! LLMServingSim's per-layer tables.

use std::path::Path;

use dryserve_sim::Runtime;
use serde::Deserialize;

use super::folders::{entries, file_name};
use crate::error::Error;
use crate::fit::table::{TimingRow, read_csv};
use crate::model::Model;
use crate::parallelism::Parallelism;
use crate::profile::{Kernel, MoeBackend};
use crate::shard::Shard;
use crate::weights::Linear;

/// The tables' names for a dense layer's GEMMs, in the order of [`Shard::linears`].
const LINEAR_NAMES: [&str; 4] = ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"];

/// The columns of all the tables together.
#[derive(Default, Deserialize)]
#[serde(default)]
struct LayerLine {
    layer: String,
    #[serde(alias = "sequences")]
    tokens: f64,
    activated_experts: f64,
    prefill_chunk: f64,
    kv_prefill: f64,
    n_decode: f64,
    kv_decode: f64,
    time_us: f64,
}

/// Reads one GPU's folder, which has `MODEL/tpN/` folders of tables for built-in models.
pub(super) fn read_layers(folder: &Path) -> Result<Vec<TimingRow>, Error> {
    let mut rows = Vec::new();
    for model_folder in entries(folder)? {
        let Some(model) = Model::named(&file_name(&model_folder)) else {
            continue;
        };
        for tables in entries(&model_folder)? {
            let size = file_name(&tables)
                .strip_prefix("tp")
                .and_then(|size| size.parse().ok());
            let Some(tensor) = size else { continue };
            let parallelism = Parallelism {
                tensor,
                ..Parallelism::ONE_GPU
            };
            let shard = Shard::new(model.clone(), parallelism)?;
            for file in entries(&tables)? {
                // Skewed batches are kept to check the model, and are not fitted.
                if file_name(&file).starts_with("skew") {
                    continue;
                }
                for line in read_csv(&file, |line: LayerLine| Ok(line))? {
                    rows.extend(line.row(&shard));
                }
            }
        }
    }
    Ok(rows)
}

impl LayerLine {
    /// `None` for the small kernels and for mixed batches, which are modelled and not fitted.
    fn row(&self, shard: &Shard) -> Option<TimingRow> {
        let mut row = if let Some(linear) = self.linear(shard) {
            self.gemm_sizes(linear)
        } else if self.activated_experts > 0.0 {
            self.experts_sizes(shard)?
        } else {
            self.attention_sizes(shard)?
        };
        row.engine = Some(Runtime::Vllm);
        row.time_us = Some(self.time_us);
        Some(row)
    }

    fn linear(&self, shard: &Shard) -> Option<Linear> {
        if self.layer == "lm_head" {
            return Some(shard.output_head());
        }
        let index = LINEAR_NAMES.iter().position(|name| *name == self.layer)?;
        shard.linears().get(index).copied()
    }

    fn gemm_sizes(&self, linear: Linear) -> TimingRow {
        TimingRow {
            kernel: Some(Kernel::Gemm),
            tokens: Some(self.tokens),
            n: Some(linear.outputs),
            k: Some(linear.inputs),
            ..TimingRow::default()
        }
    }

    fn experts_sizes(&self, shard: &Shard) -> Option<TimingRow> {
        Some(TimingRow {
            kernel: Some(Kernel::Experts),
            backend: Some(MoeBackend::Triton),
            tokens: Some(self.tokens * f64::from(shard.model.moe()?.top_k)),
            experts: Some(self.activated_experts),
            n: Some(shard.local_experts()?.width),
            k: Some(shard.model.hidden.into()),
            ..TimingRow::default()
        })
    }

    fn attention_sizes(&self, shard: &Shard) -> Option<TimingRow> {
        let has_prefill = self.prefill_chunk > 0.0;
        let has_decodes = self.n_decode > 0.0;
        if has_prefill == has_decodes {
            return None;
        }
        let heads = shard.attention_heads();
        let mut row = TimingRow {
            tokens: Some(self.prefill_chunk.max(1.0)),
            heads: Some(heads.query),
            kv_heads: Some(heads.kv),
            head_dim: Some(heads.dim),
            ..TimingRow::default()
        };
        if has_prefill {
            row.kernel = Some(Kernel::PrefillAttention);
            row.batch = Some(1.0);
            row.cached = Some(self.kv_prefill);
        } else {
            row.kernel = Some(Kernel::DecodeAttention);
            row.batch = Some(self.n_decode);
            row.cached = Some(self.kv_decode);
        }
        Some(row)
    }
}
