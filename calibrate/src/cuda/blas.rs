//! GEMMs through cuBLASLt, with the kernel that its heuristic prefers, as PyTorch does.

use std::ptr::from_ref;
use std::sync::Arc;

use cudarc::cublaslt::result::{self, CublasError};
use cudarc::cublaslt::sys::{
    self, cublasLtMatmulDescAttributes_t::*, cublasLtMatmulPreferenceAttributes_t::*,
    cublasLtMatrixLayoutAttribute_t::*, cudaDataType::*,
};
use cudarc::driver::CudaStream;
use dryserve_cost::Precision;

use super::common::{Address, failed};
use super::memory::WORKSPACE_BYTES;
use crate::{Error, Result};

/// `CUBLAS_OP_T`, which cuBLASLt's own header leaves to cuBLAS's.
const TRANSPOSE: i32 = 1;

impl From<CublasError> for Error {
    fn from(error: CublasError) -> Self {
        use sys::cublasStatus_t::{CUBLAS_STATUS_ARCH_MISMATCH, CUBLAS_STATUS_NOT_SUPPORTED};
        match error.0 {
            CUBLAS_STATUS_NOT_SUPPORTED | CUBLAS_STATUS_ARCH_MISMATCH => {
                Self::Unsupported("cuBLASLt has no kernel of that shape and precision".into())
            }
            status => failed("cuBLASLt", status),
        }
    }
}

/// One of cuBLASLt's objects, with the function that destroys it.
struct BlasObject<T: Copy> {
    raw: T,
    destroy: unsafe fn(T) -> Result<(), CublasError>,
}

impl<T: Copy> BlasObject<T> {
    fn new(raw: T, destroy: unsafe fn(T) -> Result<(), CublasError>) -> Self {
        Self { raw, destroy }
    }
}

impl<T: Copy> Drop for BlasObject<T> {
    fn drop(&mut self) {
        // SAFETY: each is made with its own destructor, and is destroyed only here.
        _ = unsafe { (self.destroy)(self.raw) };
    }
}

pub(super) struct Blas {
    handle: BlasObject<sys::cublasLtHandle_t>,
    stream: Arc<CudaStream>,
    workspace: Address,
}

/// `out = input * weights^T / sqrt(k)`, in row-major order. The scale keeps random values in range.
pub(super) struct PlannedGemm<'a> {
    blas: &'a Blas,
    operation: BlasObject<sys::cublasLtMatmulDesc_t>,
    /// Of the weights, the input and the output.
    layouts: [BlasObject<sys::cublasLtMatrixLayout_t>; 3],
    algorithm: sys::cublasLtMatmulAlgo_t,
    scale: f32,
    pub weight_bytes: u64,
}

impl Blas {
    pub fn new(stream: &Arc<CudaStream>, workspace: Address) -> Result<Self> {
        let handle = BlasObject::new(result::create_handle()?, result::destroy_handle);
        Ok(Self {
            handle,
            stream: stream.clone(),
            workspace,
        })
    }

    /// Plans `groups` GEMMs, whose operands lie one after another. The output is bf16.
    pub fn plan(
        &self,
        dtype: Precision,
        groups: u32,
        [tokens, n, k]: [u32; 3],
    ) -> Result<PlannedGemm<'_>> {
        let (operands, bytes) = match dtype {
            Precision::Bf16 => (CUDA_R_16BF, 2),
            Precision::Fp8 => (CUDA_R_8F_E4M3, 1),
            _ => return Err(Error::Unsupported(format!("{dtype} GEMMs are not timed"))),
        };
        // cuBLASLt is column-major, so this is out^T = weights * input^T: the "TN" that fp8 needs.
        let layouts = [
            layout(operands, groups, k, n)?,
            layout(operands, groups, k, tokens)?,
            layout(CUDA_R_16BF, groups, n, tokens)?,
        ];
        let operation =
            result::create_matmul_desc(sys::cublasComputeType_t::CUBLAS_COMPUTE_32F, CUDA_R_32F)?;
        let operation = BlasObject::new(operation, result::destroy_matmul_desc);
        let preference =
            BlasObject::new(result::create_matmul_pref()?, result::destroy_matmul_pref);
        let [a, b, c] = layouts.each_ref().map(|layout| layout.raw);
        // SAFETY: every object is live, and each value has the type and size that cublasLt.h gives.
        let best = unsafe {
            let set = |name, value, size| {
                result::set_matmul_desc_attribute(operation.raw, name, value, size)
            };
            set(CUBLASLT_MATMUL_DESC_TRANSA, from_ref(&TRANSPOSE).cast(), 4)?;
            if dtype == Precision::Fp8 {
                set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, from_ref(&1i8).cast(), 1)?;
            }
            let name = CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
            let workspace_bytes = WORKSPACE_BYTES as u64;
            result::set_matmul_pref_attribute(
                preference.raw,
                name,
                from_ref(&workspace_bytes).cast(),
                8,
            )?;
            result::get_matmul_algo_heuristic(
                self.handle.raw,
                operation.raw,
                a,
                b,
                c,
                c,
                preference.raw,
            )?
        };
        let weight_bytes = bytes * u64::from(groups) * u64::from(n) * u64::from(k);
        let scale = (k as f32).sqrt().recip();
        Ok(PlannedGemm {
            blas: self,
            operation,
            layouts,
            algorithm: best.algo,
            scale,
            weight_bytes,
        })
    }
}

fn layout(
    dtype: sys::cudaDataType,
    groups: u32,
    rows: u32,
    columns: u32,
) -> Result<BlasObject<sys::cublasLtMatrixLayout_t>> {
    let layout = result::create_matrix_layout(dtype, rows.into(), columns.into(), rows.into())?;
    let layout = BlasObject::new(layout, result::destroy_matrix_layout);
    if groups > 1 {
        let count = groups as i32;
        let stride = i64::from(rows) * i64::from(columns);
        // SAFETY: the layout is live, the count is an int32_t and the stride an int64_t.
        unsafe {
            let set = |name, value, size| {
                result::set_matrix_layout_attribute(layout.raw, name, value, size)
            };
            set(
                CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                from_ref(&count).cast(),
                4,
            )?;
            set(
                CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                from_ref(&stride).cast(),
                8,
            )?;
        }
    }
    Ok(layout)
}

impl PlannedGemm<'_> {
    pub fn run(&self, out: Address, input: Address, weights: Address) -> Result<()> {
        let [a, b, c] = self.layouts.each_ref().map(|layout| layout.raw);
        // SAFETY: every object is live, and the two scales are host floats, as the operation says.
        Ok(unsafe {
            result::matmul(
                self.blas.handle.raw,
                self.operation.raw,
                from_ref(&self.scale).cast(),
                from_ref(&0f32).cast(),
                weights as _,
                a,
                input as _,
                b,
                out as _,
                c,
                out as _,
                c,
                &self.algorithm,
                self.blas.workspace as _,
                WORKSPACE_BYTES,
                self.blas.stream.cu_stream().cast(),
            )
        }?)
    }
}
