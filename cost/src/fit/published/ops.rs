//! NVIDIA's operator tables, as AIConfigurator and AISimulate publish them.

use std::collections::BTreeMap;
use std::path::Path;

use dryserve_sim::Runtime;
use serde::Deserialize;

use super::{entries, file_name};
use crate::fit::table::read_csv;
use crate::fit::{Row, quantile};
use crate::{Error, Kernel, Precision};

/// Narrower GEMMs than this occur in no model's hot path.
const NARROWEST: f64 = 128.0;

/// The columns of all the tables together.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Line {
    kernel_source: String,
    op_name: String,
    #[serde(
        alias = "gemm_dtype",
        alias = "moe_dtype",
        alias = "kv_cache_dtype",
        alias = "nccl_dtype"
    )]
    dtype: String,
    attn_dtype: String,
    distribution: String,
    #[serde(alias = "num_tokens", alias = "isl")]
    m: f64,
    #[serde(alias = "inter_size")]
    n: f64,
    #[serde(alias = "hidden_size")]
    k: f64,
    batch_size: f64,
    num_heads: f64,
    num_key_value_heads: f64,
    head_dim: f64,
    step: f64,
    window_size: f64,
    topk: f64,
    num_experts: f64,
    moe_tp_size: f64,
    moe_ep_size: f64,
    num_gpus: f64,
    message_size: f64,
    latency_us: f64,
}

/// Reads one GPU's folder, which has a folder of tables for each engine release.
pub fn read_ops(folder: &Path) -> Result<Vec<Row>, Error> {
    let mut rows = Vec::new();
    for release in entries(folder)? {
        let engine = match file_name(&release).split('-').next() {
            Some("vllm") => Some(Runtime::Vllm),
            Some("trtllm") => Some(Runtime::TrtLlm),
            Some("sglang") => Some(Runtime::SgLang),
            _ => None,
        };
        for file in entries(&release)? {
            let kernel = match file_name(&file).split('.').next() {
                Some("gemm") => Kernel::Gemm,
                Some("moe") => Kernel::Experts,
                Some("context_attention") => Kernel::PrefillAttention,
                Some("generation_attention") => Kernel::DecodeAttention,
                Some("context_mla") => Kernel::PrefillMla,
                Some("generation_mla") => Kernel::DecodeMla,
                Some("custom_allreduce") => Kernel::AllReduce,
                Some("nccl") => Kernel::AllGather,
                _ => continue,
            };
            let lines = read_csv(&file, |line: Line| Ok(line.row(kernel, engine)))?;
            let mut table: Vec<_> = lines.into_iter().flatten().collect();
            if kernel == Kernel::Gemm {
                remove_input_quantization(&mut table);
            }
            rows.append(&mut table);
        }
    }
    Ok(rows)
}

impl Line {
    /// `None` for a line that no deployment runs, or whose work is not known.
    fn row(&self, kernel: Kernel, engine: Option<Runtime>) -> Option<Row> {
        let dtype = match self.dtype.as_str() {
            "" | "half" => Precision::Bf16,
            "w4a16_mxfp4" => Precision::Mxfp4,
            name => Precision::of_weights(name).ok()?,
        };
        let row = Row {
            kernel: Some(kernel),
            dtype: Some(dtype),
            engine,
            time_us: Some(self.latency_us),
            ..Row::default()
        };
        let other_kernel =
            ["eager", "nongated", "situ"].iter().any(|w| self.kernel_source.contains(w));
        if other_kernel || self.latency_us <= 0.0 {
            return None;
        }
        match kernel {
            Kernel::Gemm => (self.n.min(self.k) >= NARROWEST).then_some(Row {
                tokens: Some(self.m),
                n: Some(self.n),
                k: Some(self.k),
                ..row
            }),
            Kernel::Experts => self.experts(row),
            Kernel::AllReduce | Kernel::AllGather => {
                let bytes = Some(2.0 * self.message_size);
                matches!(self.op_name.as_str(), "" | "all_gather" | "reduce_scatter")
                    .then_some(Row { gpus: Some(self.num_gpus), bytes, ..row })
            }
            _ => {
                // With an fp8 cache, these two engines prefill in fp8 too.
                let unused = kernel == Kernel::PrefillAttention
                    && engine != Some(Runtime::Vllm)
                    && self.attn_dtype != self.dtype;
                let kv_heads = if self.num_key_value_heads > 0.0 {
                    self.num_key_value_heads
                } else {
                    self.num_heads
                };
                (self.window_size == 0.0 && !unused).then_some(Row {
                    tokens: Some(self.m),
                    batch: Some(self.batch_size),
                    cached: Some(self.step),
                    heads: Some(self.num_heads),
                    kv_heads: Some(kv_heads),
                    head_dim: Some(self.head_dim),
                    ..row
                })
            }
        }
    }

    /// The tables name a routing, not the experts that it touched. That number is exact for the
    /// balanced routing, and for the others with one token or so many that every expert has some.
    fn experts(&self, row: Row) -> Option<Row> {
        let (visits, held) =
            (self.m * self.topk / self.moe_ep_size, self.num_experts / self.moe_ep_size);
        let known = match self.distribution.as_str() {
            "balanced" => visits >= 1.0,
            "power_law_1.01" => self.moe_ep_size == 1.0 && (self.m == 1.0 || visits >= 16.0 * held),
            _ => false,
        };
        let width = self.n / self.moe_tp_size;
        (known && held >= 1.0 && width >= NARROWEST).then_some(Row {
            tokens: Some(visits),
            experts: Some(visits.min(held)),
            n: Some(width),
            k: Some(self.k),
            ..row
        })
    }
}

/// The quantized GEMMs were timed with an unfused kernel that quantizes their input. Its time does
/// not depend on `n`, so it is what the narrowest ones take beyond their bf16 twins.
fn remove_input_quantization(rows: &mut [Row]) {
    let size = |value: Option<f64>| value.unwrap_or(0.0) as u64;
    let input = |row: &Row| (row.dtype, size(row.tokens), size(row.k));
    let mut narrow = BTreeMap::<_, Vec<f64>>::new();
    for row in rows.iter().filter(|row| row.n <= Some(2.0 * NARROWEST)) {
        narrow.entry(input(row)).or_default().extend(row.time_us);
    }
    let least = |key| narrow.get(&key).and_then(|times| quantile(times, 0.0));
    for row in rows {
        let (dtype, m, k) = input(row);
        if let Some((quantized, plain)) =
            least((dtype, m, k)).zip(least((Some(Precision::Bf16), m, k)))
        {
            row.time_us = row.time_us.map(|time| (time - quantized + plain).max(plain).min(time));
        }
    }
}
