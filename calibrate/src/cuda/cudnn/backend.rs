//! The descriptors of cuDNN's backend API, with their types checked and their lives managed.

use std::ffi::{CStr, c_void};
use std::ptr::{from_ref, null_mut};
use std::rc::Rc;

use cudarc::cudnn::sys::{
    self, cudnnBackendAttributeName_t as Name, cudnnBackendAttributeName_t::*,
    cudnnBackendAttributeType_t::*, cudnnBackendDescriptorType_t::*,
};

use crate::{Error, Result};

/// The engine configurations that are tried from each heuristic.
const CANDIDATES: usize = 8;

pub(super) fn check(status: sys::cudnnStatus_t) -> Result<()> {
    if status == sys::cudnnStatus_t::CUDNN_STATUS_SUCCESS {
        return Ok(());
    }
    let mut text = [0u8; 256];
    // SAFETY: cuDNN writes at capacity that many bytes.
    unsafe { sys::cudnnGetLastErrorString(text.as_mut_ptr().cast(), text.len()) };
    let text = CStr::from_bytes_until_nul(&text)
        .unwrap_or_default()
        .to_string_lossy();
    Err(Error::Cuda(format!(
        "cuDNN failed with {status:?} ({})",
        text.trim()
    )))
}

/// The value of an attribute. Each variant pairs a Rust type with cuDNN's name for it.
pub(super) enum AttributeValue<'a> {
    Integers(&'a [i64]),
    Pointers(&'a [*const c_void]),
    Flag(bool),
    Type(sys::cudnnDataType_t),
    Pointwise(sys::cudnnPointwiseMode_t),
    Reduction(sys::cudnnReduceTensorOp_t),
    Heuristic(sys::cudnnBackendHeurMode_t),
    Library(&'a CudnnHandle),
    Part(&'a Rc<Descriptor>),
    Parts(&'a [Rc<Descriptor>]),
}
use AttributeValue::*;

/// A descriptor, which keeps those that it refers to alive.
pub(super) struct Descriptor {
    pub raw: sys::cudnnBackendDescriptor_t,
    parts: Vec<Rc<Descriptor>>,
}

impl Descriptor {
    fn blank(kind: sys::cudnnBackendDescriptorType_t) -> Result<Self> {
        let mut raw = null_mut();
        // SAFETY: `raw` is a valid place for the result.
        check(unsafe { sys::cudnnBackendCreateDescriptor(kind, &mut raw) })?;
        Ok(Self {
            raw,
            parts: Vec::new(),
        })
    }

    pub fn new(
        kind: sys::cudnnBackendDescriptorType_t,
        attributes: &[(Name, AttributeValue)],
    ) -> Result<Rc<Self>> {
        let mut this = Self::blank(kind)?;
        for (name, value) in attributes {
            let raws: Vec<_>;
            let (kind, count, data): (_, _, *const c_void) = match value {
                Integers(all) => (CUDNN_TYPE_INT64, all.len(), all.as_ptr().cast()),
                Pointers(all) => (CUDNN_TYPE_VOID_PTR, all.len(), all.as_ptr().cast()),
                Flag(flag) => (CUDNN_TYPE_BOOLEAN, 1, from_ref(flag).cast()),
                Type(dtype) => (CUDNN_TYPE_DATA_TYPE, 1, from_ref(dtype).cast()),
                Pointwise(mode) => (CUDNN_TYPE_POINTWISE_MODE, 1, from_ref(mode).cast()),
                Reduction(mode) => (CUDNN_TYPE_REDUCTION_OPERATOR_TYPE, 1, from_ref(mode).cast()),
                Heuristic(mode) => (CUDNN_TYPE_HEUR_MODE, 1, from_ref(mode).cast()),
                Library(handle) => (CUDNN_TYPE_HANDLE, 1, from_ref(&handle.0).cast()),
                Part(part) => {
                    this.parts.push(Rc::clone(part));
                    (CUDNN_TYPE_BACKEND_DESCRIPTOR, 1, from_ref(&part.raw).cast())
                }
                Parts(parts) => {
                    this.parts.extend_from_slice(parts);
                    raws = parts.iter().map(|part| part.raw).collect();
                    (
                        CUDNN_TYPE_BACKEND_DESCRIPTOR,
                        raws.len(),
                        raws.as_ptr().cast(),
                    )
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
    pub fn configurations(self: &Rc<Self>) -> Result<Vec<Rc<Self>>> {
        let blanks = (0..CANDIDATES).map(|_| Self::blank(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR));
        let mut all = blanks.collect::<Result<Vec<_>>>()?;
        let mut raw = all.iter().map(|one| one.raw).collect::<Vec<_>>();
        let mut count = 0;
        let name = CUDNN_ATTR_ENGINEHEUR_RESULTS;
        let kind = CUDNN_TYPE_BACKEND_DESCRIPTOR;
        let capacity = CANDIDATES as i64;
        let to = raw.as_mut_ptr().cast();
        // SAFETY: `to` points to `capacity` live descriptors, which cuDNN fills in.
        check(unsafe {
            sys::cudnnBackendGetAttribute(self.raw, name, kind, capacity, &mut count, to)
        })?;
        all.truncate(count as usize);
        for configuration in &mut all {
            configuration.parts.push(self.clone());
        }
        Ok(all.into_iter().map(Rc::new).collect())
    }

    /// What an execution plan needs.
    pub fn workspace_bytes(&self) -> Result<i64> {
        let name = CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE;
        let mut count = 0;
        let mut bytes = 0i64;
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

pub(super) struct CudnnHandle(pub sys::cudnnHandle_t);

impl Drop for CudnnHandle {
    fn drop(&mut self) {
        // SAFETY: it came from `cudnnCreate`, and is destroyed only here.
        unsafe { sys::cudnnDestroy(self.0) };
    }
}
