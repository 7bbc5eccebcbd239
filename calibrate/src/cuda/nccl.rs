//! Collectives through NCCL, from one thread.
//!
//! cudarc does not look for `libnccl.so.2`, the only name in NVIDIA's wheel, so these few
//! functions are loaded here. Their signatures and constants are those of nccl.h.

use std::cell::RefCell;
use std::collections::btree_map::{BTreeMap, Entry};
use std::ffi::{c_int, c_void};
use std::ptr::{null, null_mut};
use std::sync::{Arc, LazyLock};

use cudarc::driver::sys::CUstream;
use cudarc::driver::{CudaContext, CudaStream};
use libloading::Library;

use super::common::{Address, dotted, failed};
use super::memory::DeviceAllocation;
use crate::{Error, Result};

const BFLOAT16: c_int = 9;
const SUM: c_int = 0;
const MAX_BYTES: u32 = 256 << 20;
/// The GPUs of a node.
const MAX_GPUS: u32 = 8;

type Communicator = *mut c_void;

struct NcclApi {
    version: unsafe extern "C" fn(*mut c_int) -> c_int,
    init_all: unsafe extern "C" fn(*mut Communicator, c_int, *const c_int) -> c_int,
    destroy: unsafe extern "C" fn(Communicator) -> c_int,
    group_start: unsafe extern "C" fn() -> c_int,
    group_end: unsafe extern "C" fn() -> c_int,
    all_reduce: unsafe extern "C" fn(
        Address,
        Address,
        usize,
        c_int,
        c_int,
        Communicator,
        CUstream,
    ) -> c_int,
    all_gather:
        unsafe extern "C" fn(Address, Address, usize, c_int, Communicator, CUstream) -> c_int,
    _library: Library,
}

// SAFETY: NCCL's initialisers are sound, each field has its symbol's type, and the library is
// never unloaded.
static API: LazyLock<Option<NcclApi>> = LazyLock::new(|| unsafe {
    let library = Library::new("libnccl.so.2").ok()?;
    Some(NcclApi {
        version: *library.get("ncclGetVersion").ok()?,
        init_all: *library.get("ncclCommInitAll").ok()?,
        destroy: *library.get("ncclCommDestroy").ok()?,
        group_start: *library.get("ncclGroupStart").ok()?,
        group_end: *library.get("ncclGroupEnd").ok()?,
        all_reduce: *library.get("ncclAllReduce").ok()?,
        all_gather: *library.get("ncclAllGather").ok()?,
        _library: library,
    })
});

fn check(status: c_int) -> Result<()> {
    if status == 0 {
        Ok(())
    } else {
        Err(failed("NCCL (NCCL_DEBUG=WARN makes it say why)", status))
    }
}

struct NcclRank {
    stream: Arc<CudaStream>,
    /// Room for what it sends, and then for what it receives.
    buffer: DeviceAllocation,
}

pub(super) struct Nccl {
    api: &'static NcclApi,
    /// One for each GPU.
    ranks: Vec<NcclRank>,
    /// The communicators of the first so many GPUs.
    groups: RefCell<BTreeMap<u32, Vec<Communicator>>>,
}

impl Nccl {
    /// Its version, if it is installed.
    pub fn version() -> Option<String> {
        let mut version = 0;
        // SAFETY: `version` is a valid place for the result.
        unsafe { (API.as_ref()?.version)(&mut version) };
        Some(dotted(version as usize))
    }

    pub fn new(gpus: u32) -> Result<Self> {
        let api = API
            .as_ref()
            .ok_or_else(|| Error::Missing("NCCL is not installed".into()))?;
        let mut ranks = Vec::new();
        for index in 0..gpus.min(MAX_GPUS) {
            let context = CudaContext::new(index as usize)?;
            ranks.push(NcclRank {
                stream: context.new_stream()?,
                buffer: DeviceAllocation::new(&context, 2 * u64::from(MAX_BYTES))?,
            });
        }
        Ok(Self {
            api,
            ranks,
            groups: RefCell::default(),
        })
    }

    pub fn gpus(&self) -> u32 {
        self.ranks.len() as u32
    }

    /// Queues an all-reduce if `is_reduce`, or else an all-gather. The first GPU's goes on `timed`.
    pub fn run(&self, timed: &CudaStream, gpus: u32, bytes: u32, is_reduce: bool) -> Result<()> {
        if bytes > MAX_BYTES || gpus < 2 {
            return Err(Error::Unsupported(
                "collectives are timed from 2 GPUs, up to 256 MiB".into(),
            ));
        }
        let api = self.api;
        let mut groups = self.groups.borrow_mut();
        let group = match groups.entry(gpus) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let mut group = vec![null_mut(); gpus as usize];
                // SAFETY: `group` has room for `gpus`. No list of devices means the first so many.
                check(unsafe { (api.init_all)(group.as_mut_ptr(), gpus as c_int, null()) })?;
                place.insert(group)
            }
        };
        let values = bytes as usize / 2;
        let queue_on_every_rank = || -> Result<()> {
            for (index, (&communicator, rank)) in group.iter().zip(&self.ranks).enumerate() {
                let stream = if index == 0 {
                    timed.cu_stream()
                } else {
                    rank.stream.cu_stream()
                };
                let send = rank.buffer.start;
                let receive = rank.buffer.start + u64::from(MAX_BYTES);
                let slice = values / gpus as usize;
                // SAFETY: the communicator, the stream and the buffers are live, and of the same
                // GPU.
                check(unsafe {
                    if is_reduce {
                        (api.all_reduce)(send, receive, values, BFLOAT16, SUM, communicator, stream)
                    } else {
                        (api.all_gather)(send, receive, slice, BFLOAT16, communicator, stream)
                    }
                })?;
            }
            Ok(())
        };
        // SAFETY: one thread may drive several GPUs inside a group, which is always ended.
        check(unsafe { (api.group_start)() })?;
        let queued = queue_on_every_rank();
        // SAFETY: this ends the group that was started above.
        check(unsafe { (api.group_end)() }).and(queued)
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        for &communicator in self.groups.get_mut().values().flatten() {
            // SAFETY: it is live, is destroyed only here, and NCCL waits for its work.
            unsafe { (self.api.destroy)(communicator) };
        }
    }
}
