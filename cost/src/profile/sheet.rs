//! Data sheets, and the GPUs that are built in.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use crate::Precision;

/// What a GPU's maker states. Arithmetic rates are dense, without sparsity.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DataSheet {
    /// The name that results show.
    pub name: Cow<'static, str>,
    /// The memory that CUDA reports.
    pub memory_gib: f64,
    /// Memory bandwidth.
    pub memory_gb_s: f64,
    /// Bandwidth to another GPU of the node, in one direction.
    pub link_gb_s: f64,
    /// Tensor-core rate in 16 bits.
    pub bf16_tflops: f64,
    /// The same in 8 bits, if it has such cores.
    pub fp8_tflops: Option<f64>,
    /// The same in 4 bits, if it has such cores.
    pub fp4_tflops: Option<f64>,
    /// CUDA's compute capability, which decides the kernels that engines choose.
    pub compute_capability: f64,
    /// Streaming multiprocessors.
    pub sm_count: u32,
    /// The L2 cache.
    pub l2_mib: f64,
}

impl DataSheet {
    pub(crate) fn l2_bytes(&self) -> f64 {
        self.l2_mib * f64::from(1 << 20)
    }

    fn native_tflops(&self, precision: Precision) -> Option<f64> {
        match precision {
            Precision::Bf16 | Precision::Mxfp4 => Some(self.bf16_tflops),
            Precision::Fp8 | Precision::Fp8Block => self.fp8_tflops,
            Precision::Nvfp4 => self.fp4_tflops,
            Precision::Int4 => None,
        }
    }

    /// Whether it has tensor cores for `precision`. Otherwise weights are widened as they are read.
    pub fn computes_in(&self, precision: Precision) -> bool {
        self.native_tflops(precision).is_some()
    }

    /// Its arithmetic rate with weights in `precision`.
    pub fn tflops(&self, precision: Precision) -> f64 {
        self.native_tflops(precision).unwrap_or(self.bf16_tflops)
    }

    /// How unlike two GPUs are: in generation first, then in their rates.
    pub(crate) fn distance(&self, other: &Self) -> f64 {
        let gap = |rate: fn(&Self) -> f64| libm::log(rate(self) / rate(other)).abs();
        2.0 * (self.compute_capability - other.compute_capability)
            .abs()
            .min(1.0)
            + gap(|gpu| gpu.memory_gb_s)
            + gap(|gpu| gpu.bf16_tflops)
            + 0.5 * gap(|gpu| gpu.link_gb_s)
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        let figures = [
            ("memory_gib", Some(self.memory_gib)),
            ("memory_gb_s", Some(self.memory_gb_s)),
            ("link_gb_s", Some(self.link_gb_s)),
            ("bf16_tflops", Some(self.bf16_tflops)),
            ("fp8_tflops", self.fp8_tflops),
            ("fp4_tflops", self.fp4_tflops),
            ("compute_capability", Some(self.compute_capability)),
            ("sm_count", Some(self.sm_count.into())),
            ("l2_mib", Some(self.l2_mib)),
        ];
        let bad = figures
            .iter()
            .find(|(_, value)| value.is_some_and(|v| !(1.0..=1e6).contains(&v)));
        bad.map_or(Ok(()), |(key, _)| {
            Err(format!("`gpu.{key}` must be between 1 and 1,000,000"))
        })
    }
}

/// A built-in GPU.
pub(crate) struct BuiltIn {
    pub sheet: DataSheet,
    /// The text of its profile.
    pub profile: &'static str,
}

macro_rules! gpus {
    ($($name:literal: $gib:literal, $memory:literal, $link:literal, $bf16:literal, $fp8:expr,
       $fp4:expr, $capability:literal, $sms:literal, $l2:literal;)+) => {
        [$(BuiltIn {
            sheet: DataSheet {
                name: Cow::Borrowed($name),
                memory_gib: $gib,
                memory_gb_s: $memory,
                link_gb_s: $link,
                bf16_tflops: $bf16,
                fp8_tflops: $fp8,
                fp4_tflops: $fp4,
                compute_capability: $capability,
                sm_count: $sms,
                l2_mib: $l2,
            },
            profile: include_str!(concat!("../../data/profiles/", $name, ".toml")),
        }),+]
    };
}

pub(crate) static BUILT_IN: [BuiltIn; 8] = gpus! {
    "h100": 79.2, 3350.0, 450.0, 989.0, Some(1978.0), None, 9.0, 132, 50.0;
    "h200": 139.8, 4800.0, 450.0, 989.0, Some(1978.0), None, 9.0, 132, 60.0;
    "b200": 178.4, 7700.0, 900.0, 2250.0, Some(4500.0), Some(9000.0), 10.0, 148, 126.0;
    "b300": 267.7, 7750.0, 900.0, 2250.0, Some(4500.0), Some(14000.0), 10.3, 148, 126.0;
    "a100": 79.2, 2039.0, 300.0, 312.0, None, None, 8.0, 108, 40.0;
    "l40s": 44.4, 864.0, 32.0, 362.0, Some(733.0), None, 8.9, 142, 96.0;
    "rtx-pro-6000": 95.0, 1597.0, 64.0, 468.0, Some(936.0), Some(1871.0), 12.0, 188, 128.0;
    "rtx-4090": 23.5, 1008.0, 32.0, 165.0, Some(330.0), None, 8.9, 128, 72.0;
};

/// The index of the built-in GPU called `name`, as data sheets and drivers spell it too.
pub(crate) fn position(name: &str) -> Option<usize> {
    let key = |name: &str| {
        let name = name.to_lowercase();
        let noise = [
            "nvidia", "geforce", "sxm", "sxm4", "sxm5", "80gb", "hbm3", "server", "rtx",
        ];
        let words = name
            .split(['-', '_', ' '])
            .filter(|word| !noise.contains(word));
        words
            .map(|word| word.trim_start_matches("rtx"))
            .collect::<String>()
    };
    let wanted = key(name);
    BUILT_IN
        .iter()
        .position(|gpu| key(&gpu.sheet.name) == wanted)
}
