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

use super::libraries::dotted;
use super::memory::Block;
use super::{Address, failed};
use crate::{Error, Result};

const BFLOAT16: c_int = 9;
const SUM: c_int = 0;
const MOST_BYTES: u32 = 256 << 20;
/// The GPUs of a node.
const MOST_GPUS: u32 = 8;

type Communicator = *mut c_void;

struct Api {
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
static API: LazyLock<Option<Api>> = LazyLock::new(|| unsafe {
    let library = Library::new("libnccl.so.2").ok()?;
    Some(Api {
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

pub(super) struct Nccl {
    api: &'static Api,
    /// Each GPU's stream, and its buffer for what it sends and then for what it receives.
    ranks: Vec<(Arc<CudaStream>, Block)>,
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
        let rank = |index| -> Result<_> {
            let context = CudaContext::new(index as usize)?;
            Ok((
                context.new_stream()?,
                Block::new(&context, 2 * u64::from(MOST_BYTES))?,
            ))
        };
        let ranks = (0..gpus.min(MOST_GPUS)).map(rank).collect::<Result<_>>()?;
        Ok(Self {
            api,
            ranks,
            groups: RefCell::default(),
        })
    }

    pub fn gpus(&self) -> u32 {
        self.ranks.len() as u32
    }

    /// Queues an all-reduce if it `sums`, or else an all-gather. The first GPU's goes on `timed`.
    pub fn run(&self, timed: &CudaStream, gpus: u32, bytes: u32, sums: bool) -> Result<()> {
        if bytes > MOST_BYTES || gpus < 2 {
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
        let queue =
            |(rank, (&communicator, (stream, block))): (usize, (_, &(Arc<CudaStream>, Block)))| {
                let stream = if rank == 0 {
                    timed.cu_stream()
                } else {
                    stream.cu_stream()
                };
                let send = block.start;
                let receive = block.start + u64::from(MOST_BYTES);
                let slice = values / gpus as usize;
                // SAFETY: the communicator, the stream and the buffers are live, and of the same GPU.
                check(unsafe {
                    match sums {
                        true => (api.all_reduce)(
                            send,
                            receive,
                            values,
                            BFLOAT16,
                            SUM,
                            communicator,
                            stream,
                        ),
                        false => {
                            (api.all_gather)(send, receive, slice, BFLOAT16, communicator, stream)
                        }
                    }
                })
            };
        // SAFETY: one thread may drive several GPUs inside a group, which is always ended.
        check(unsafe { (api.group_start)() })?;
        let queued = group
            .iter()
            .zip(&self.ranks)
            .enumerate()
            .try_for_each(queue);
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
