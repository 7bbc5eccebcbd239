//! Finds NVIDIA's libraries before anything calls them, since cudarc panics over a missing one.

use std::collections::BTreeMap;

use cudarc::driver::CudaContext;
use cudarc::{cublaslt, cudnn, driver, nvrtc};

use super::nccl::Nccl;
use crate::{Error, Result};

/// The first release with every driver call that cudarc makes for us.
const OLDEST_DRIVER: i32 = 12_080;
/// The first whose attention takes a chunk of any length on a cached prefix.
const OLDEST_CUDNN: usize = 90_600;

const SEARCH: &str = "\
Libraries are looked for on LD_LIBRARY_PATH and in the system's folders. To add those of NVIDIA's wheels:
  pip install --target cuda PACKAGE...
  export LD_LIBRARY_PATH=$(printf '%s:' $PWD/cuda/nvidia/*/lib)$LD_LIBRARY_PATH
With a CUDA 12 driver, the packages' names end in -cu12.
Without a GPU, fit a profile to --timings or to --results.";

/// A library: its name, how to get it, and whether it can be loaded.
type Needed = (&'static str, &'static str, unsafe fn() -> bool);

const DRIVER: Needed = (
    "the NVIDIA driver (libcuda)",
    "install it for CUDA 12.8 or later, or start the container with --gpus",
    driver::sys::is_culib_present,
);
const NVRTC: Needed = (
    "NVRTC (libnvrtc)",
    "pip package nvidia-cuda-nvrtc",
    nvrtc::sys::is_culib_present,
);
const CUBLAS: Needed = (
    "cuBLASLt (libcublasLt)",
    "pip package nvidia-cublas",
    cublaslt::sys::is_culib_present,
);
const CUDNN: Needed = (
    "cuDNN (libcudnn)",
    "pip package nvidia-cudnn-cu13, 9.6 or later",
    cudnn::sys::is_culib_present,
);
const NCCL: Needed = (
    "NCCL (libnccl)",
    "pip package nvidia-nccl-cu13, for several GPUs",
    || Nccl::version().is_some(),
);

fn require(libraries: &[Needed]) -> Result<()> {
    // SAFETY: this loads NVIDIA's libraries by their usual names, whose initialisers are sound.
    let missing = libraries
        .iter()
        .filter(|(.., is_present)| !unsafe { is_present() });
    let list: String = missing
        .map(|(name, cure, _)| format!("  {name}: {cure}\n"))
        .collect();
    if list.is_empty() {
        return Ok(());
    }
    Err(Error::Missing(format!(
        "cannot time kernels, because this machine lacks:\n{list}{SEARCH}"
    )))
}

/// Fails unless NVRTC can be called.
pub(super) fn require_nvrtc() -> Result<()> {
    require(&[NVRTC])
}

/// Checks that the libraries are there and suit each other. Returns their versions, and how many
/// of the `wanted` GPUs there are.
pub(super) fn load(wanted: u32) -> Result<(BTreeMap<String, String>, u32)> {
    require(&[DRIVER, NVRTC, CUBLAS, CUDNN, NCCL][..if wanted > 1 { 5 } else { 4 }])?;
    let mut driver = 0;
    let mut nvrtc = (0, 0);
    // SAFETY: the libraries are present, these calls need no set-up, and the pointers are valid.
    let (cublas, cudnn) = unsafe {
        driver::sys::cuDriverGetVersion(&mut driver);
        nvrtc::sys::nvrtcVersion(&mut nvrtc.0, &mut nvrtc.1);
        (
            cublaslt::sys::cublasLtGetVersion(),
            cudnn::sys::cudnnGetVersion(),
        )
    };
    let visible = CudaContext::device_count().map_err(|error| {
        let cure = "check nvidia-smi and CUDA_VISIBLE_DEVICES";
        Error::Missing(format!(
            "the NVIDIA driver finds no GPU ({:?}); {cure}",
            error.0
        ))
    })?;
    let cuda = format!("{}.{}", driver / 1000, driver % 1000 / 10);
    let problem = if driver < OLDEST_DRIVER {
        format!("the NVIDIA driver is for CUDA {cuda}; update it to one for 12.8 or later")
    } else if nvrtc.0.max(cublas as i32 / 10_000) > driver / 1000 {
        format!("NVRTC or cuBLASLt is too new for a driver for CUDA {cuda}.\n{SEARCH}")
    } else if cudnn < OLDEST_CUDNN {
        format!("cuDNN is older than 9.6, and lacks the attention that is timed.\n{SEARCH}")
    } else {
        let nvrtc = format!("{}.{}", nvrtc.0, nvrtc.1);
        let versions = [
            ("driver_cuda", cuda),
            ("nvrtc", nvrtc),
            ("cublaslt", dotted(cublas)),
            ("cudnn", dotted(cudnn)),
        ];
        let versions = versions.map(|(name, version)| (name.to_owned(), version));
        return Ok((versions.into(), wanted.min(visible as u32)));
    };
    Err(Error::Missing(problem))
}

/// A version that is packed as MMmmpp.
pub(super) fn dotted(version: usize) -> String {
    format!(
        "{}.{}.{}",
        version / 10_000,
        version / 100 % 100,
        version % 100
    )
}
