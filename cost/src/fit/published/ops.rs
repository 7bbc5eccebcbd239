//! NVIDIA's operator tables, as AIConfigurator and AISimulate publish them.

use std::collections::BTreeMap;
use std::path::Path;

use dryserve_sim::Runtime;
use serde::Deserialize;

use super::{entries, file_name};
use crate::fit::table::read_csv;
use crate::fit::{Row, quantile};
use crate::profile::built_in_sheet;
use crate::{Error, Kernel, MoeBackend, Precision};

/// Narrower GEMMs than this occur in no model's hot path.
const NARROWEST: f64 = 128.0;

/// No model that is read has more experts.
const MOST_EXPERTS: f64 = 512.0;
/// No model shares a KV head among more query heads, and some kernels are ten times slower past it.
const WIDEST_GROUP: f64 = 16.0;
/// The word in a kernel's name that tells its backend. The first that occurs counts.
const BACKENDS: [(&str, MoeBackend); 6] = [
    ("marlin", MoeBackend::Marlin),
    ("cutlass", MoeBackend::Cutlass),
    ("deepgemm", MoeBackend::Deepgemm),
    ("triton", MoeBackend::Triton),
    ("trtllm", MoeBackend::Trtllm),
    ("min_latency", MoeBackend::Trtllm),
];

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
    let is_hopper =
        built_in_sheet(&file_name(folder)).is_some_and(|gpu| gpu.compute_capability == 9.0);
    let mut rows = Vec::new();
    for release in entries(folder)? {
        let engine = engine_release(&release).map(|(engine, _)| engine);
        for file in entries(&release)? {
            rows.extend(read_table(&file, engine, is_hopper)?);
        }
    }
    Ok(rows)
}

/// Reads one table. A file of a kernel that is not modelled has no rows.
pub(super) fn read_table(
    file: &Path,
    engine: Option<Runtime>,
    is_hopper: bool,
) -> Result<Vec<Row>, Error> {
    let kernel = match file_name(file).split('.').next() {
        Some("gemm") => Kernel::Gemm,
        Some("moe" | "moe_int4") => Kernel::Experts,
        Some("context_attention") => Kernel::PrefillAttention,
        Some("generation_attention") => Kernel::DecodeAttention,
        // SGLang's table times the absorbed form, which it does not use for a fresh prompt.
        Some("context_mla") if engine != Some(Runtime::SgLang) => Kernel::PrefillMla,
        Some("generation_mla") => Kernel::DecodeMla,
        Some("custom_allreduce") => Kernel::AllReduce,
        Some("nccl") => Kernel::AllGather,
        _ => return Ok(Vec::new()),
    };
    let mut lines = read_csv(file, |line: Line| Ok(line))?;
    // Where mxfp4 experts can take 8-bit inputs, engines give them those.
    if lines.iter().any(|line| line.dtype == "w4a8_mxfp4_mxfp8") {
        lines.retain(|line| line.dtype != "w4a16_mxfp4");
    }
    // Trained routers are nearer to balanced than to a power law, until every expert is busy.
    if lines.iter().any(|line| line.distribution == "balanced") {
        lines.retain(|line| {
            line.distribution == "balanced" || line.m * line.topk >= 128.0 * line.num_experts
        });
    }
    remove_long_sorts(&mut lines);
    let mut table: Vec<_> = lines
        .iter()
        .filter_map(|line| line.row(kernel, engine))
        .collect();
    match kernel {
        Kernel::Gemm => remove_input_quantization(&mut table),
        Kernel::Experts => keep_served_experts(&mut table, is_hopper),
        _ => {}
    }
    Ok(table)
}

/// The engine and the release that a folder such as `vllm-0.25.0` is named for.
pub(super) fn engine_release(folder: &Path) -> Option<(Runtime, String)> {
    let name = file_name(folder);
    let (engine, release) = name.split_once('-')?;
    Some((
        serde_json::from_value(engine.into()).ok()?,
        release.to_owned(),
    ))
}

impl Line {
    /// `None` for a line that no deployment runs, or whose work is not known.
    fn row(&self, kernel: Kernel, engine: Option<Runtime>) -> Option<Row> {
        let dtype = match self.dtype.as_str() {
            "" | "half" => Precision::Bf16,
            "w4a16_mxfp4" | "w4a8_mxfp4_mxfp8" => Precision::Mxfp4,
            "int4_wo" => Precision::Int4,
            name => Precision::of_weights(name).ok()?,
        };
        let row = Row {
            kernel: Some(kernel),
            dtype: Some(dtype),
            engine,
            time_us: Some(self.latency_us),
            ..Row::default()
        };
        let other_kernel = ["eager", "nongated"]
            .iter()
            .any(|w| self.kernel_source.contains(w));
        if other_kernel || self.latency_us <= 0.0 {
            return None;
        }
        match kernel {
            // TensorRT-LLM picks its nvfp4 kernels as it starts. In this table they are slower than
            // its fp8 ones, which its served runs are not.
            Kernel::Gemm if (engine, dtype) == (Some(Runtime::TrtLlm), Precision::Nvfp4) => None,
            Kernel::Gemm => (self.n.min(self.k) >= NARROWEST).then_some(Row {
                tokens: Some(self.m),
                n: Some(self.n),
                k: Some(self.k),
                ..row
            }),
            Kernel::Experts => self.experts(row),
            Kernel::AllReduce | Kernel::AllGather => {
                let bytes = Some(2.0 * self.message_size);
                matches!(self.op_name.as_str(), "" | "all_gather" | "reduce_scatter").then_some(
                    Row {
                        gpus: Some(self.num_gpus),
                        bytes,
                        ..row
                    },
                )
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
                (self.window_size == 0.0 && self.num_heads <= WIDEST_GROUP * kv_heads && !unused)
                    .then_some(Row {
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
        let (visits, held) = (
            self.m * self.topk / self.moe_ep_size,
            self.num_experts / self.moe_ep_size,
        );
        let known = match self.distribution.as_str() {
            "balanced" => visits >= 1.0,
            "power_law_1.01" => self.moe_ep_size == 1.0 && (self.m == 1.0 || visits >= 16.0 * held),
            _ => false,
        };
        let width = self.n / self.moe_tp_size;
        (known && held >= 1.0 && width >= NARROWEST).then_some(Row {
            backend: BACKENDS
                .iter()
                .find(|(word, _)| self.kernel_source.contains(word))
                .map(|known| known.1),
            tokens: Some(visits),
            experts: Some(visits.min(held)),
            remote_tokens: Some(visits * (self.moe_ep_size - 1.0)),
            n: Some(width),
            k: Some(self.k),
            ..row
        })
    }
}

/// Sorting tokens among very many experts adds a fixed time that surfaces have no axis for. It is
/// what the quickest call of such a layer takes beyond that of the others in its precision.
fn remove_long_sorts(lines: &mut [Line]) {
    let mut quickest = BTreeMap::<_, f64>::new();
    for line in lines.iter().filter(|line| line.num_experts > 0.0) {
        let least = quickest
            .entry((line.dtype.clone(), line.num_experts > MOST_EXPERTS))
            .or_insert(f64::MAX);
        *least = least.min(line.latency_us);
    }
    for line in lines
        .iter_mut()
        .filter(|line| line.num_experts > MOST_EXPERTS)
    {
        let [own, others] = [true, false].map(|many| quickest.get(&(line.dtype.clone(), many)));
        line.latency_us -= own
            .zip(others)
            .map_or(0.0, |(own, others)| (own - others).max(0.0));
    }
}

/// Drops a backend that was timed only as a fallback for a few odd shapes. On Hopper it drops the
/// per-tensor fp8 CUTLASS experts too: they take up to six times as long as reading their weights,
/// and several times what whole served steps do.
fn keep_served_experts(rows: &mut Vec<Row>, is_hopper: bool) {
    let mut counts = BTreeMap::<_, usize>::new();
    rows.iter()
        .for_each(|row| *counts.entry((row.dtype, row.backend)).or_default() += 1);
    let most = |dtype| {
        counts
            .iter()
            .filter(|(key, _)| key.0 == dtype)
            .map(|(_, &n)| n)
            .max()
    };
    rows.retain(|row| {
        let key = (row.dtype, row.backend);
        let is_slow = is_hopper && key == (Some(Precision::Fp8), Some(MoeBackend::Cutlass));
        Some(4 * counts[&key]) >= most(row.dtype) && !is_slow
    });
}

/// Per-tensor fp8 GEMMs were timed with a kernel that quantizes their input, which engines fuse
/// away. Its time does not depend on `n`, so it is what the narrowest take beyond their bf16 twins.
fn remove_input_quantization(rows: &mut [Row]) {
    let size = |value: Option<f64>| value.unwrap_or(0.0) as u64;
    let input = |row: &Row| (row.dtype, size(row.tokens), size(row.k));
    let mut narrow = BTreeMap::<_, Vec<f64>>::new();
    for row in rows.iter().filter(|row| row.n <= Some(2.0 * NARROWEST)) {
        narrow.entry(input(row)).or_default().extend(row.time_us);
    }
    let least = |key| narrow.get(&key).and_then(|times| quantile(times, 0.0));
    for row in rows
        .iter_mut()
        .filter(|row| row.dtype == Some(Precision::Fp8))
    {
        let (dtype, m, k) = input(row);
        if let Some((quantized, plain)) =
            least((dtype, m, k)).zip(least((Some(Precision::Bf16), m, k)))
        {
            row.time_us = row
                .time_us
                .map(|time| (time - quantized + plain).max(plain).min(time));
        }
    }
}
