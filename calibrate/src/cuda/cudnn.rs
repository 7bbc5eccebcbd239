//! Causal attention through cuDNN's backend graph API: one SDPA operation with a band mask.

use std::ffi::{CStr, c_void};
use std::ptr::{from_ref, null_mut};
use std::rc::Rc;

use cudarc::cudnn::sys::{
    self, cudnnBackendAttributeName_t as Name, cudnnBackendAttributeName_t::*,
    cudnnBackendAttributeType_t::*, cudnnBackendDescriptorType_t::*, cudnnBackendHeurMode_t::*,
    cudnnDataType_t::*, cudnnPointwiseMode_t::CUDNN_POINTWISE_CMP_GE,
};
use cudarc::driver::CudaStream;

use super::Address;
use super::layout::PAGE;
use super::memory::WORKSPACE_BYTES;
use crate::{Batch, Error, HeadShape, Result};

/// The engine configurations that are tried from each heuristic.
const CANDIDATES: usize = 8;

/// The ids of the graph's tensors.
#[derive(Clone, Copy)]
enum Id {
    Queries = 1,
    Keys,
    Values,
    Out,
    Scale,
    Masked,
    QueryCount,
    KeyCount,
    Scores,
    MaskedScores,
}

fn check(status: sys::cudnnStatus_t) -> Result<()> {
    if status == sys::cudnnStatus_t::CUDNN_STATUS_SUCCESS {
        return Ok(());
    }
    let mut text = [0u8; 256];
    // SAFETY: cuDNN writes at most that many bytes.
    unsafe { sys::cudnnGetLastErrorString(text.as_mut_ptr().cast(), text.len()) };
    let text = CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy();
    Err(Error::Cuda(format!("cuDNN failed with {status:?} ({})", text.trim())))
}

/// The value of an attribute. Each variant pairs a Rust type with cuDNN's name for it.
enum Value<'a> {
    Integers(&'a [i64]),
    Pointers(&'a [*const c_void]),
    Flag(bool),
    Type(sys::cudnnDataType_t),
    Comparison(sys::cudnnPointwiseMode_t),
    Heuristic(sys::cudnnBackendHeurMode_t),
    Library(&'a Handle),
    Part(&'a Rc<Descriptor>),
}
use Value::*;

/// A descriptor, which keeps those that it refers to alive.
struct Descriptor {
    raw: sys::cudnnBackendDescriptor_t,
    parts: Vec<Rc<Descriptor>>,
}

impl Descriptor {
    fn blank(kind: sys::cudnnBackendDescriptorType_t) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: `raw` is a valid place for the result.
        check(unsafe { sys::cudnnBackendCreateDescriptor(kind, &mut raw) })?;
        Ok(Self { raw, parts: Vec::new() })
    }

    fn new(
        kind: sys::cudnnBackendDescriptorType_t,
        attributes: &[(Name, Value)],
    ) -> Result<Rc<Self>> {
        let mut this = Self::blank(kind)?;
        for (name, value) in attributes {
            let (kind, count, data): (_, _, *const c_void) = match value {
                Integers(all) => (CUDNN_TYPE_INT64, all.len(), all.as_ptr().cast()),
                Pointers(all) => (CUDNN_TYPE_VOID_PTR, all.len(), all.as_ptr().cast()),
                Flag(flag) => (CUDNN_TYPE_BOOLEAN, 1, from_ref(flag).cast()),
                Type(dtype) => (CUDNN_TYPE_DATA_TYPE, 1, from_ref(dtype).cast()),
                Comparison(mode) => (CUDNN_TYPE_POINTWISE_MODE, 1, from_ref(mode).cast()),
                Heuristic(mode) => (CUDNN_TYPE_HEUR_MODE, 1, from_ref(mode).cast()),
                Library(handle) => (CUDNN_TYPE_HANDLE, 1, from_ref(&handle.0).cast()),
                Part(part) => {
                    this.parts.push(Rc::clone(part));
                    (CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, from_ref(&part.raw).cast())
                }
            };
            // SAFETY: `data` points to `count` values of the type that `kind` names.
            check(unsafe {
                sys::cudnnBackendSetAttribute(this.raw, *name, kind, count as i64, data)
            })?;
        }
        // SAFETY: the descriptor is live.
        check(unsafe { sys::cudnnBackendFinalize(this.raw) })?;
        Ok(Rc::new(this))
    }

    /// A heuristic's engine configurations, best first.
    fn configurations(self: &Rc<Self>) -> Result<Vec<Rc<Self>>> {
        let blanks = (0..CANDIDATES).map(|_| Self::blank(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR));
        let mut all = blanks.collect::<Result<Vec<_>>>()?;
        let (mut raw, mut count) = (all.iter().map(|one| one.raw).collect::<Vec<_>>(), 0);
        let (name, kind) = (CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR);
        let (most, to) = (CANDIDATES as i64, raw.as_mut_ptr().cast());
        // SAFETY: `to` points to `most` live descriptors, which cuDNN fills in.
        check(unsafe {
            sys::cudnnBackendGetAttribute(self.raw, name, kind, most, &mut count, to)
        })?;
        all.truncate(count as usize);
        all.iter_mut().for_each(|one| one.parts.push(self.clone()));
        Ok(all.into_iter().map(Rc::new).collect())
    }

    /// What an execution plan needs.
    fn workspace_bytes(&self) -> Result<i64> {
        let (name, mut count, mut bytes) = (CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, 0, 0i64);
        let to = (&raw mut bytes).cast();
        // SAFETY: `to` points to one int64_t.
        check(unsafe {
            sys::cudnnBackendGetAttribute(self.raw, name, CUDNN_TYPE_INT64, 1, &mut count, to)
        })?;
        Ok(bytes)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: it is live, and whatever referred to it has gone.
        unsafe { sys::cudnnBackendDestroyDescriptor(self.raw) };
    }
}

struct Handle(sys::cudnnHandle_t);

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: it came from `cudnnCreate`, and is destroyed only here.
        unsafe { sys::cudnnDestroy(self.0) };
    }
}

#[derive(Clone)]
pub(super) struct Cudnn {
    handle: Rc<Handle>,
    workspace: Address,
}

/// The attention of a batch's prompts, compiled.
pub(super) struct Sdpa {
    plan: Rc<Descriptor>,
    cudnn: Cudnn,
    /// The tensors that are passed by value, as their bits.
    scalars: Vec<(Id, u32)>,
}

impl Cudnn {
    pub fn new(stream: &CudaStream, workspace: Address) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: `raw` is a valid place for the result.
        check(unsafe { sys::cudnnCreate(&mut raw) })?;
        let handle = Rc::new(Handle(raw));
        // SAFETY: the handle is live, and `Gpu` keeps the stream for as long as it uses the handle.
        check(unsafe { sys::cudnnSetStream(raw, stream.cu_stream().cast()) })?;
        Ok(Self { handle, workspace })
    }

    /// Compiles the first kernel that cuDNN's heuristics offer and that builds.
    pub fn plan(&self, heads: HeadShape, batch: Batch) -> Result<Sdpa> {
        let (operation, scalars) = operation(heads, batch)?;
        let graph = Descriptor::new(
            CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
            &[
                (CUDNN_ATTR_OPERATIONGRAPH_OPS, Part(&operation)),
                (CUDNN_ATTR_OPERATIONGRAPH_HANDLE, Library(&self.handle)),
            ],
        )?;
        let mut refusal = Error::Cuda(
            "it offers no kernel (CUDNN_LOGLEVEL_DBG=2 CUDNN_LOGDEST_DBG=stderr says why)".into(),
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
            for configuration in offered.map_err(|error| refusal = error).unwrap_or_default() {
                let attributes = [
                    (CUDNN_ATTR_EXECUTION_PLAN_HANDLE, Library(&self.handle)),
                    (CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, Part(&configuration)),
                ];
                match Descriptor::new(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, &attributes) {
                    Ok(plan) if plan.workspace_bytes()? <= WORKSPACE_BYTES as i64 => {
                        return Ok(Sdpa { plan, cudnn: self.clone(), scalars });
                    }
                    Ok(_) => {}
                    Err(error) => refusal = error,
                }
            }
        }
        Err(refusal)
    }
}

fn tensor(
    id: Id,
    dtype: sys::cudnnDataType_t,
    sizes: [i64; 4],
    strides: [i64; 4],
) -> Result<Rc<Descriptor>> {
    let by_value = matches!(id, Id::Scale | Id::Masked | Id::QueryCount | Id::KeyCount);
    Descriptor::new(
        CUDNN_BACKEND_TENSOR_DESCRIPTOR,
        &[
            (CUDNN_ATTR_TENSOR_UNIQUE_ID, Integers(&[id as i64])),
            (CUDNN_ATTR_TENSOR_DATA_TYPE, Type(dtype)),
            (CUDNN_ATTR_TENSOR_DIMENSIONS, Integers(&sizes)),
            (CUDNN_ATTR_TENSOR_STRIDES, Integers(&strides)),
            (CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, Integers(&[16])),
            (CUDNN_ATTR_TENSOR_IS_VIRTUAL, Flag(matches!(id, Id::Scores | Id::MaskedScores))),
            (CUDNN_ATTR_TENSOR_IS_BY_VALUE, Flag(by_value)),
        ],
    )
}

/// The SDPA operation, and the scalars that it needs. Tensors are (batch, heads, tokens, width).
#[allow(clippy::type_complexity)]
fn operation(heads: HeadShape, batch: Batch) -> Result<(Rc<Descriptor>, Vec<(Id, u32)>)> {
    let key_count = batch.prefix + batch.chunk;
    let [prompts, chunk, keys, slots] =
        [batch.prompts, batch.chunk, key_count, key_count.next_multiple_of(PAGE)].map(i64::from);
    let [query, kv, dim] = [heads.query, heads.kv, heads.dim].map(i64::from);
    let matrix = |id, heads, tokens, room, width: u32| {
        let strides = [room * i64::from(width), dim, width.into(), 1];
        tensor(id, CUDNN_DATA_BFLOAT16, [prompts, heads, tokens, dim], strides)
    };
    let scores = |id| {
        let strides = [query * chunk * keys, chunk * keys, keys, 1];
        tensor(id, CUDNN_DATA_FLOAT, [prompts, query, chunk, keys], strides)
    };
    let mut scalars = Vec::new();
    let mut scalar = |id, dtype, bits| {
        scalars.push((id, bits));
        tensor(id, dtype, [1; 4], [1; 4])
    };
    let scale = scalar(Id::Scale, CUDNN_DATA_FLOAT, (heads.dim as f32).sqrt().recip().to_bits())?;
    let masked = scalar(Id::Masked, CUDNN_DATA_FLOAT, f32::NEG_INFINITY.to_bits())?;
    let (before, after, counts) =
        (scores(Id::Scores)?, scores(Id::MaskedScores)?, [batch.chunk, key_count]);
    let mut mask = vec![
        (CUDNN_ATTR_OPERATION_DIAGONAL_BAND_MASK_XDESC, Part(&before)),
        (CUDNN_ATTR_OPERATION_DIAGONAL_BAND_MASK_BDESC, Part(&masked)),
        (CUDNN_ATTR_OPERATION_DIAGONAL_BAND_MASK_YDESC, Part(&after)),
        (
            CUDNN_ATTR_OPERATION_DIAGONAL_BAND_MASK_COMPARISON_MODE,
            Comparison(CUDNN_POINTWISE_CMP_GE),
        ),
    ];
    // Given both lengths, the diagonal ends at the last key, as a cached prefix needs.
    let lengths;
    if batch.prefix > 0 {
        lengths = [
            scalar(Id::QueryCount, CUDNN_DATA_INT32, counts[0])?,
            scalar(Id::KeyCount, CUDNN_DATA_INT32, counts[1])?,
        ];
        mask.push((CUDNN_ATTR_OPERATION_DIAGONAL_BAND_MASK_SEQ_LEN_QDESC, Part(&lengths[0])));
        mask.push((CUDNN_ATTR_OPERATION_DIAGONAL_BAND_MASK_SEQ_LEN_KVDESC, Part(&lengths[1])));
    }
    let mask = Descriptor::new(CUDNN_BACKEND_OPERATION_DIAGONAL_BAND_MASK_DESCRIPTOR, &mask)?;
    let subgraph = Descriptor::new(
        CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
        &[(CUDNN_ATTR_OPERATIONGRAPH_OPS, Part(&mask))],
    )?;
    let queries = matrix(Id::Queries, query, chunk, chunk, heads.qkv_width())?;
    let out = matrix(Id::Out, query, chunk, chunk, heads.query_width())?;
    let cache = |id| matrix(id, kv, keys, slots, heads.kv_width());
    let operation = Descriptor::new(
        CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR,
        &[
            (CUDNN_ATTR_OPERATION_SDPA_FWD_QDESC, Part(&queries)),
            (CUDNN_ATTR_OPERATION_SDPA_FWD_KDESC, Part(&cache(Id::Keys)?)),
            (CUDNN_ATTR_OPERATION_SDPA_FWD_VDESC, Part(&cache(Id::Values)?)),
            (CUDNN_ATTR_OPERATION_SDPA_FWD_ODESC, Part(&out)),
            (CUDNN_ATTR_OPERATION_SDPA_FWD_SCALEDESC, Part(&scale)),
            (CUDNN_ATTR_OPERATION_SDPA_FWD_SUBGRAPH, Part(&subgraph)),
            (CUDNN_ATTR_OPERATION_SDPA_FWD_SUBGRAPH_INPUT_UID, Integers(&[Id::Scores as i64])),
            (
                CUDNN_ATTR_OPERATION_SDPA_FWD_SUBGRAPH_OUTPUT_UID,
                Integers(&[Id::MaskedScores as i64]),
            ),
        ],
    )?;
    Ok((operation, scalars))
}

impl Sdpa {
    /// `operands` are the queries, keys, values and output.
    pub fn run(&self, operands: [Address; 4]) -> Result<()> {
        let ids = [Id::Queries, Id::Keys, Id::Values, Id::Out].into_iter();
        let on_device = ids.zip(operands.map(|address| address as *const c_void));
        let on_host = self.scalars.iter().map(|(id, bits)| (*id, from_ref(bits).cast()));
        let (ids, pointers): (Vec<_>, Vec<_>) =
            on_device.chain(on_host).map(|(id, pointer)| (id as i64, pointer)).unzip();
        let pack = Descriptor::new(
            CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
            &[
                (CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, Integers(&ids)),
                (CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, Pointers(&pointers)),
                (CUDNN_ATTR_VARIANT_PACK_WORKSPACE, Pointers(&[self.cudnn.workspace as _])),
            ],
        )?;
        // SAFETY: all three are live, and the pack's host pointers are to this plan's scalars.
        check(unsafe { sys::cudnnBackendExecute(self.cudnn.handle.0, self.plan.raw, pack.raw) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// cuDNN checks descriptors without a GPU. Only planning and running need one.
    #[test]
    #[ignore = "needs cuDNN on LD_LIBRARY_PATH"]
    fn cudnn_accepts_the_attention_graph() {
        let heads = HeadShape { query: 32, kv: 8, dim: 128 };
        for batch in
            [Batch::prefill(1, 16, 0), Batch::prefill(3, 75, 40), Batch::prefill(1, 8192, 32_768)]
        {
            let (operation, _) = operation(heads, batch).unwrap();
            let operations = [(CUDNN_ATTR_OPERATIONGRAPH_OPS, Part(&operation))];
            Descriptor::new(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, &operations).unwrap();
        }
        assert!(Descriptor::new(CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR, &[]).is_err());
    }
}
