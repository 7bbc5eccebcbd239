//! Finds NVIDIA's libraries before anything calls them, since cudarc panics over a missing one.

use std::collections::BTreeMap;

use cudarc::driver::CudaContext;
use cudarc::{cublaslt, cudnn, driver, nvrtc};

use super::common::dotted;
use super::nccl::Nccl;
use crate::{Error, Result};

/// The first release with every driver call that cudarc makes for us.
const OLDEST_DRIVER: i32 = 12_080;
/// The first whose attention takes a chunk of any length on a cached prefix.
const OLDEST_CUDNN: usize = 90_600;

const SEARCH_ADVICE: &str = "\
Libraries are looked for on LD_LIBRARY_PATH and in the system's folders. To add those of NVIDIA's wheels:
  pip install --target cuda PACKAGE...
  export LD_LIBRARY_PATH=$(printf '%s:' $PWD/cuda/nvidia/*/lib)$LD_LIBRARY_PATH
With a CUDA 12 driver, the packages' names end in -cu12.
Without a GPU, fit a profile to --timings or to --results.";

struct NeededLibrary {
    name: &'static str,
    /// How to get it.
    advice: &'static str,
    is_present: unsafe fn() -> bool,
}

const DRIVER: NeededLibrary = NeededLibrary {
    name: "the NVIDIA driver (libcuda)",
    advice: "install it for CUDA 12.8 or later, or start the container with --gpus",
    is_present: driver::sys::is_culib_present,
};
const NVRTC: NeededLibrary = NeededLibrary {
    name: "NVRTC (libnvrtc)",
    advice: "pip package nvidia-cuda-nvrtc",
    is_present: nvrtc::sys::is_culib_present,
};
const CUBLAS: NeededLibrary = NeededLibrary {
    name: "cuBLASLt (libcublasLt)",
    advice: "pip package nvidia-cublas",
    is_present: cublaslt::sys::is_culib_present,
};
const CUDNN: NeededLibrary = NeededLibrary {
    name: "cuDNN (libcudnn)",
    advice: "pip package nvidia-cudnn-cu13, 9.6 or later",
    is_present: cudnn::sys::is_culib_present,
};
const NCCL: NeededLibrary = NeededLibrary {
    name: "NCCL (libnccl)",
    advice: "pip package nvidia-nccl-cu13, for several GPUs",
    is_present: || Nccl::version().is_some(),
};

fn require(libraries: &[NeededLibrary]) -> Result<()> {
    let mut list = String::new();
    for library in libraries {
        // SAFETY: this loads NVIDIA's libraries by their usual names, whose initialisers are sound.
        let is_present = unsafe { (library.is_present)() };
        if !is_present {
            list += &format!("  {}: {}\n", library.name, library.advice);
        }
    }
    if list.is_empty() {
        return Ok(());
    }
    Err(Error::Missing(format!(
        "cannot time kernels, because this machine lacks:\n{list}{SEARCH_ADVICE}"
    )))
}

/// Fails unless NVRTC can be called.
pub(super) fn require_nvrtc() -> Result<()> {
    require(&[NVRTC])
}

/// Checks that the libraries are there and suit each other. Returns their versions, and how many
/// of the `wanted` GPUs there are.
pub(super) fn load(wanted: u32) -> Result<(BTreeMap<String, String>, u32)> {
    let mut needed = vec![DRIVER, NVRTC, CUBLAS, CUDNN];
    if wanted > 1 {
        needed.push(NCCL);
    }
    require(&needed)?;
    let mut driver = 0;
    let mut nvrtc_major = 0;
    let mut nvrtc_minor = 0;
    // SAFETY: the libraries are present, these calls need no set-up, and the pointers are valid.
    let (cublas, cudnn) = unsafe {
        driver::sys::cuDriverGetVersion(&mut driver);
        nvrtc::sys::nvrtcVersion(&mut nvrtc_major, &mut nvrtc_minor);
        (
            cublaslt::sys::cublasLtGetVersion(),
            cudnn::sys::cudnnGetVersion(),
        )
    };
    let visible = CudaContext::device_count().map_err(|error| {
        let advice = "check nvidia-smi and CUDA_VISIBLE_DEVICES";
        Error::Missing(format!(
            "the NVIDIA driver finds no GPU ({:?}); {advice}",
            error.0
        ))
    })?;
    let cuda = format!("{}.{}", driver / 1000, driver % 1000 / 10);
    let problem = if driver < OLDEST_DRIVER {
        format!("the NVIDIA driver is for CUDA {cuda}; update it to one for 12.8 or later")
    } else if nvrtc_major.max(cublas as i32 / 10_000) > driver / 1000 {
        format!("NVRTC or cuBLASLt is too new for a driver for CUDA {cuda}.\n{SEARCH_ADVICE}")
    } else if cudnn < OLDEST_CUDNN {
        format!("cuDNN is older than 9.6, and lacks the attention that is timed.\n{SEARCH_ADVICE}")
    } else {
        let nvrtc = format!("{nvrtc_major}.{nvrtc_minor}");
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
