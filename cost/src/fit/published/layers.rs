//! LLMServingSim's per-layer tables.

use std::path::Path;

use dryserve_sim::Runtime;
use serde::Deserialize;

use super::{entries, file_name};
use crate::fit::Row;
use crate::fit::table::read_csv;
use crate::shard::{Parallelism, Shard};
use crate::{Error, Kernel, Model, MoeBackend};

/// The columns of all the tables together.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Line {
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
pub fn read_layers(folder: &Path) -> Result<Vec<Row>, Error> {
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
                pipeline: 1,
                data: 1,
                expert: false,
            };
            let shard = Shard::new(model.clone(), parallelism)?;
            for file in entries(&tables)?
                .iter()
                .filter(|file| !file_name(file).starts_with("skew"))
            {
                rows.extend(
                    read_csv(file, |line: Line| Ok(line.row(&shard)))?
                        .into_iter()
                        .flatten(),
                );
            }
        }
    }
    Ok(rows)
}

impl Line {
    /// `None` for the small kernels and for mixed batches, which are modelled and not fitted.
    fn row(&self, shard: &Shard) -> Option<Row> {
        let row = Row {
            engine: Some(Runtime::Vllm),
            time_us: Some(self.time_us),
            ..Row::default()
        };
        let order = ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"];
        let linear = match order.iter().position(|name| *name == self.layer) {
            Some(index) => shard.linears().get(index).copied(),
            None => (self.layer == "lm_head").then(|| shard.head()),
        };
        if let Some(linear) = linear {
            let (n, k) = (Some(linear.outputs), Some(linear.inputs));
            return Some(Row {
                kernel: Some(Kernel::Gemm),
                tokens: Some(self.tokens),
                n,
                k,
                ..row
            });
        }
        if self.activated_experts > 0.0 {
            return Some(Row {
                kernel: Some(Kernel::Experts),
                backend: Some(MoeBackend::Triton),
                tokens: Some(self.tokens * f64::from(shard.model.experts?.top_k)),
                experts: Some(self.activated_experts),
                n: Some(shard.experts()?.width),
                k: Some(shard.model.hidden.into()),
                ..row
            });
        }
        let (kernel, batch, cached) = match (self.prefill_chunk > 0.0, self.n_decode > 0.0) {
            (true, false) => (Kernel::PrefillAttention, 1.0, self.kv_prefill),
            (false, true) => (Kernel::DecodeAttention, self.n_decode, self.kv_decode),
            _ => return None,
        };
        let heads = shard.heads();
        Some(Row {
            kernel: Some(kernel),
            tokens: Some(self.prefill_chunk.max(1.0)),
            batch: Some(batch),
            cached: Some(cached),
            heads: Some(heads.query),
            kv_heads: Some(heads.kv),
            head_dim: Some(heads.dim),
            ..row
        })
    }
}
