//! Causal attention through cuDNN's fused kernels.

mod backend;
mod graph;

use std::ffi::c_void;
use std::ptr::{from_ref, null_mut};
use std::rc::Rc;

use cudarc::cudnn::sys::{
    self, cudnnBackendAttributeName_t::*, cudnnBackendDescriptorType_t::*,
    cudnnBackendHeurMode_t::*,
};
use cudarc::driver::CudaStream;

use self::backend::{AttributeValue::*, CudnnHandle, Descriptor, check};
use self::graph::{AttentionGraph, OPERANDS, Scalar};
use super::common::Address;
use super::memory::WORKSPACE_BYTES;
use crate::{Error, HeadShape, Result, TimedBatch};

#[derive(Clone)]
pub(super) struct Cudnn {
    handle: Rc<CudnnHandle>,
    workspace: Address,
}

/// A scaled dot-product attention (SDPA) kernel, compiled for the prompts of one batch.
pub(super) struct Sdpa {
    plan: Rc<Descriptor>,
    cudnn: Cudnn,
    scalars: Vec<Scalar>,
}

impl Cudnn {
    pub fn new(stream: &CudaStream, workspace: Address) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: `raw` is a valid place for the result.
        check(unsafe { sys::cudnnCreate(&mut raw) })?;
        let handle = Rc::new(CudnnHandle(raw));
        // SAFETY: the handle is live, and `Gpu` keeps the stream for as long as it uses the handle.
        check(unsafe { sys::cudnnSetStream(raw, stream.cu_stream().cast()) })?;
        Ok(Self { handle, workspace })
    }

    /// Compiles the first kernel that cuDNN's heuristics offer and that builds.
    pub fn plan(&self, heads: HeadShape, batch: TimedBatch) -> Result<Sdpa> {
        let AttentionGraph {
            operations,
            scalars,
            ..
        } = AttentionGraph::attention(heads, batch)?;
        let graph = Descriptor::new(
            CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
            &[
                (CUDNN_ATTR_OPERATIONGRAPH_OPS, Parts(&operations)),
                (CUDNN_ATTR_OPERATIONGRAPH_HANDLE, Library(&self.handle)),
            ],
        )?;
        let mut last_error = Error::Cuda(
            "it offers no kernel that fits the workspace (CUDNN_LOGLEVEL_DBG=2 CUDNN_LOGDEST_DBG=stderr says why)".into(),
        );
        for mode in [CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK] {
            let heuristic = Descriptor::new(
                CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR,
                &[
                    (CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, Part(&graph)),
                    (CUDNN_ATTR_ENGINEHEUR_MODE, Heuristic(mode)),
                ],
            );
            let offered = heuristic.and_then(|heuristic| heuristic.configurations());
            let configurations = match offered {
                Ok(configurations) => configurations,
                Err(error) => {
                    last_error = error;
                    continue;
                }
            };
            for configuration in configurations {
                let attributes = [
                    (CUDNN_ATTR_EXECUTION_PLAN_HANDLE, Library(&self.handle)),
                    (
                        CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG,
                        Part(&configuration),
                    ),
                ];
                match Descriptor::new(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, &attributes) {
                    Ok(plan) if plan.workspace_bytes()? <= WORKSPACE_BYTES as i64 => {
                        return Ok(Sdpa {
                            plan,
                            cudnn: self.clone(),
                            scalars,
                        });
                    }
                    // It needs more workspace than there is.
                    Ok(_) => {}
                    Err(error) => last_error = error,
                }
            }
        }
        Err(last_error)
    }
}

impl Sdpa {
    /// `operands` are the queries, keys, values and output.
    pub fn run(&self, operands: [Address; 4]) -> Result<()> {
        let on_device = OPERANDS
            .into_iter()
            .zip(operands.map(|address| address as *const c_void));
        let on_host = self
            .scalars
            .iter()
            .map(|scalar| (scalar.id, from_ref(&scalar.bits).cast()));
        let (ids, pointers): (Vec<_>, Vec<_>) = on_device.chain(on_host).unzip();
        let pack = Descriptor::new(
            CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
            &[
                (CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, Integers(&ids)),
                (CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, Pointers(&pointers)),
                (
                    CUDNN_ATTR_VARIANT_PACK_WORKSPACE,
                    Pointers(&[self.cudnn.workspace as _]),
                ),
            ],
        )?;
        // SAFETY: the handle, plan and pack are live, and the pack's host pointers are to this plan's scalars.
        check(unsafe { sys::cudnnBackendExecute(self.cudnn.handle.0, self.plan.raw, pack.raw) })
    }
}
