//! The real GPU. This module holds all of dryserve's unsafe code.
//!
//! Device addresses are plain numbers here. The host never dereferences one, so a wrong one can
//! make a kernel fault, which is reported, but cannot corrupt the process.

mod attention;
mod attention_kernels;
mod blas;
mod capture;
mod check;
mod common;
mod compile;
mod cudnn;
mod gpu;
mod layout;
mod libraries;
mod memory;
mod nccl;
mod reference;
mod small;
mod works;

pub use self::compile::Compiled;
pub use self::gpu::Gpu;
use crate::Result;

/// Compiles every kernel for a compute capability. That needs NVRTC, but no GPU and no driver.
pub fn compile_kernels(capability: (u32, u32)) -> Result<Vec<Compiled>> {
    libraries::require_nvrtc()?;
    let mut compiled = Vec::new();
    for head_dim in attention_kernels::HEAD_DIMS {
        let source = attention_kernels::source(head_dim);
        compiled.push(compile::compile(&source, capability)?);
    }
    compiled.push(compile::compile(small::SOURCE, capability)?);
    Ok(compiled)
}
