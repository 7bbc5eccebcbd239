//! Number formats of weights and of the KV cache.

use std::fmt;

use dryserve_sim::UnknownName;
use serde::{Deserialize, Serialize};

/// How weights or cached keys and values are stored.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Precision {
    /// 16 bits. fp16 runs at the same speed.
    #[default]
    Bf16,
    /// 8 bits, with one scale for each tensor or channel.
    Fp8,
    /// 8 bits, with one scale for each 128 x 128 block.
    Fp8Block,
    /// 4 bits, with an 8-bit scale for each 32 weights. Activations stay in 16 bits.
    Mxfp4,
    /// 4 bits, with an 8-bit scale for each 16 weights.
    Nvfp4,
    /// 4-bit integers, with a 16-bit scale for each group. Activations stay in 16 bits (W4A16).
    Int4,
}

/// The weights that share an INT4 scale, unless a checkpoint says otherwise.
pub(crate) const INT4_GROUP_SIZE: i64 = 128;

/// Bytes for each INT4 weight. A `group_size` under 1 means one scale for a whole row.
pub(crate) fn int4_bytes(group_size: i64, has_zero_points: bool) -> f64 {
    // A 16-bit scale, and perhaps a 4-bit zero point.
    let bytes_per_group = if has_zero_points { 2.5 } else { 2.0 };
    if group_size < 1 {
        0.5
    } else {
        0.5 + bytes_per_group / group_size as f64
    }
}

const WEIGHT_NAMES: &[(&str, Precision)] = &[
    ("bf16", Precision::Bf16),
    ("fp8", Precision::Fp8),
    ("fp8_block", Precision::Fp8Block),
    ("mxfp4", Precision::Mxfp4),
    ("nvfp4", Precision::Nvfp4),
    ("int4", Precision::Int4),
    ("none", Precision::Bf16),
    ("bfloat16", Precision::Bf16),
    ("fp16", Precision::Bf16),
    ("float16", Precision::Bf16),
    ("modelopt", Precision::Fp8),
    ("fbgemm_fp8", Precision::Fp8),
    ("modelopt_fp4", Precision::Nvfp4),
    ("awq", Precision::Int4),
    ("awq_marlin", Precision::Int4),
    ("gptq", Precision::Int4),
    ("gptq_marlin", Precision::Int4),
];

const KV_NAMES: &[(&str, Option<Precision>)] = &[
    ("auto", None),
    ("bf16", Some(Precision::Bf16)),
    ("bfloat16", Some(Precision::Bf16)),
    ("fp16", Some(Precision::Bf16)),
    ("float16", Some(Precision::Bf16)),
    ("fp8", Some(Precision::Fp8)),
    ("fp8_e4m3", Some(Precision::Fp8)),
    ("fp8_e5m2", Some(Precision::Fp8)),
];

fn look_up<T: Copy>(kind: &str, name: &str, names: &[(&str, T)]) -> Result<T, UnknownName> {
    let key = name.trim().to_lowercase().replace('-', "_");
    match names.iter().find(|(known, _)| *known == key) {
        Some(&(_, value)) => Ok(value),
        None => Err(UnknownName::new(
            kind,
            name,
            names.iter().map(|(known, _)| known),
        )),
    }
}

impl Precision {
    /// Reads a value of `--quantization`.
    pub fn of_weights(name: &str) -> Result<Self, UnknownName> {
        look_up("quantization", name, WEIGHT_NAMES)
    }

    /// Reads a value of `--kv-cache-dtype`. `auto` gives `None`.
    pub(crate) fn of_kv_cache(name: &str) -> Result<Option<Self>, UnknownName> {
        look_up("KV cache dtype", name, KV_NAMES)
    }

    /// Bytes for each value, with its share of the scales.
    pub(crate) fn bytes(self) -> f64 {
        match self {
            Self::Bf16 => 2.0,
            Self::Fp8 | Self::Fp8Block => 1.0,
            Self::Mxfp4 => 0.5 + 1.0 / 32.0,
            Self::Nvfp4 => 0.5 + 1.0 / 16.0,
            Self::Int4 => int4_bytes(INT4_GROUP_SIZE, false),
        }
    }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
