//! Compiles our kernels with NVRTC, and launches them.

use std::ffi::{CStr, CString};
use std::sync::Arc;

use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
use cudarc::driver::{CudaFunction, CudaModule, CudaStream, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::{Ptx, result, sys};

use super::common::failed;
use crate::{Error, Result};

/// One source file, compiled for one architecture.
#[derive(Debug, Clone)]
pub struct Compiled {
    /// Machine code, as an ELF file that the driver loads.
    pub cubin: Vec<u8>,
    /// The compiler's warnings, and each kernel's registers, spills and shared memory.
    pub log: String,
}

/// Machine code, not PTX, so that a driver older than NVRTC can load it.
pub(super) fn compile(source: &str, (major, minor): (u32, u32)) -> Result<Compiled> {
    let source = CString::new([include_str!("../../kernels/ptx.cuh"), source].concat());
    let source = source.expect("the kernels' text has no NUL");
    let architecture = format!("--gpu-architecture=sm_{major}{minor}");
    let options = [
        &architecture,
        "--std=c++17",
        "--use_fast_math",
        "--ptxas-options=-v",
    ];
    let nvrtc = |error: result::NvrtcError| failed("NVRTC", error.0);
    let program = result::create_program(&source, None).map_err(nvrtc)?;
    // SAFETY: `program` is live until it is destroyed here, and `cubin` has the size that NVRTC
    // gave.
    let (cubin, log) = unsafe {
        let cubin = result::compile_program(program, &options).and_then(|()| {
            let mut size = 0;
            sys::nvrtcGetCUBINSize(program, &mut size).result()?;
            let mut cubin = vec![0u8; size];
            sys::nvrtcGetCUBIN(program, cubin.as_mut_ptr().cast())
                .result()
                .map(|()| cubin)
        });
        let log = result::get_program_log(program).unwrap_or_default();
        _ = result::destroy_program(program);
        (
            cubin,
            log.into_iter().map(|byte| byte as u8).collect::<Vec<_>>(),
        )
    };
    let log = CStr::from_bytes_until_nul(&log)
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned();
    match cubin {
        Ok(cubin) => Ok(Compiled { cubin, log }),
        Err(error) => Err(Error::Cuda(format!("{}:\n{log}", nvrtc(error)))),
    }
}

/// The kernels of one source file, on a stream's GPU.
pub(super) struct KernelModule {
    module: Arc<CudaModule>,
    stream: Arc<CudaStream>,
}

impl KernelModule {
    pub fn new(stream: &Arc<CudaStream>, source: &str, capability: (u32, u32)) -> Result<Self> {
        let cubin = Ptx::from_binary(compile(source, capability)?.cubin);
        Ok(Self {
            module: stream.context().load_module(cubin)?,
            stream: stream.clone(),
        })
    }

    /// The kernel `name`, which takes `shared_bytes` of dynamic shared memory.
    pub fn kernel<const N: usize>(&self, name: &str, shared_bytes: u32) -> Result<CudaKernel<N>> {
        let function = self.module.load_function(name)?;
        let limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        function.set_attribute(limit, shared_bytes as i32)?;
        Ok(CudaKernel {
            function,
            stream: self.stream.clone(),
            shared_bytes,
        })
    }
}

/// A kernel with `N` parameters, each an address or an integer.
pub(super) struct CudaKernel<const N: usize> {
    function: CudaFunction,
    stream: Arc<CudaStream>,
    shared_bytes: u32,
}

impl<const N: usize> CudaKernel<N> {
    pub fn launch(&self, blocks: u32, threads: u32, arguments: [u64; N]) -> Result<()> {
        let mut builder = self.stream.launch_builder(&self.function);
        for argument in &arguments {
            builder.arg(argument);
        }
        let config = LaunchConfig {
            grid_dim: (blocks, 1, 1),
            block_dim: (threads, 1, 1),
            shared_mem_bytes: self.shared_bytes,
        };
        // SAFETY: the driver reads at most 8 bytes for each of the N parameters. CUDA's hosts are
        // little-endian, so an `int` is the first four of them.
        unsafe { builder.launch(config) }?;
        Ok(())
    }

    /// The blocks of `threads` that one SM can hold.
    pub fn blocks_per_sm(&self, threads: u32) -> Result<u32> {
        let bytes = self.shared_bytes as usize;
        Ok(self
            .function
            .occupancy_max_active_blocks_per_multiprocessor(threads, bytes, None)?)
    }
}
