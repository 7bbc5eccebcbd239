//! The kernels of `attention.cu`, and the tile sizes that they are compiled with.

use super::compile::CudaKernel;
use super::layout::PAGE;
use crate::HeadShape;

pub(super) const HEAD_DIMS: [u32; 3] = [64, 128, 256];

/// The template arguments of `attend`.
#[derive(Debug, Clone, Copy)]
pub(super) struct Tiling {
    /// In one thread block.
    pub warps: u32,
    /// Query rows in one tile.
    pub rows: u32,
    /// Keys that one stage loads.
    keys: u32,
    /// Loads that are in flight at once.
    stages: u32,
}

impl Tiling {
    /// As large as registers allow, so that each key that is read serves many rows.
    pub fn prefill(dim: u32) -> Self {
        Self {
            warps: 4,
            rows: if dim > 128 { 64 } else { 128 },
            keys: if dim > 128 { 32 } else { 64 },
            stages: 2,
        }
    }

    /// Lone warps with many reads in flight, since decoding is bound by memory.
    pub fn decode(dim: u32) -> Self {
        Self {
            warps: 1,
            rows: 16,
            keys: if dim > 128 { 16 } else { 32 },
            stages: 4,
        }
    }

    fn defines(self, name: &str) -> String {
        let mut text = String::new();
        text += &format!("#define {name}_WARPS {}\n", self.warps);
        text += &format!("#define {name}_ROWS {}\n", self.rows);
        text += &format!("#define {name}_KEYS {}\n", self.keys);
        text += &format!("#define {name}_STAGES {}\n", self.stages);
        text
    }

    pub fn shared_bytes(self, dim: u32) -> u32 {
        2 * dim * (self.rows + self.stages * self.keys)
    }
}

pub(super) fn source(dim: u32) -> String {
    let prefill = Tiling::prefill(dim).defines("PREFILL");
    let decode = Tiling::decode(dim).defines("DECODE");
    let text = include_str!("../../kernels/attention.cu");
    format!("#define HEAD_DIM {dim}\n#define PAGE {PAGE}\n{prefill}{decode}{text}")
}

/// Our kernels for one shape of heads.
pub(super) struct AttentionKernels {
    pub heads: HeadShape,
    pub prefill: CudaKernel<10>,
    pub decode: CudaKernel<10>,
    pub merge: CudaKernel<5>,
    /// Whether cuDNN runs the prompts where it can.
    pub uses_cudnn: bool,
}
