//! Device memory: one allocation, cut into arenas.

use std::cell::Cell;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream, PinnedHostSlice, result};

use super::common::Address;
use super::small::SmallKernels;
use crate::{Error, Result};

/// What cuBLASLt asks for on Hopper. cuDNN and `scan` use the same bytes.
pub(super) const WORKSPACE_BYTES: usize = 32 << 20;
/// More than this would not make any read colder.
const MAX_BYTES: u64 = 40 << 30;
const MIN_FREE_BYTES: u64 = 6 << 30;
/// cuBLASLt's heuristics assume this of every operand.
const ALIGNMENT: u64 = 256;
const PINNED_BYTES: usize = 64 << 20;

/// Device memory that is freed when this is dropped.
pub(super) struct DeviceAllocation {
    pub start: Address,
    context: Arc<CudaContext>,
}

impl DeviceAllocation {
    pub fn new(context: &Arc<CudaContext>, bytes: u64) -> Result<Self> {
        context.bind_to_thread()?;
        // SAFETY: the memory is uninitialised, but only the device and its copies read it.
        let start = unsafe { result::malloc_sync(bytes as usize) }?;
        Ok(Self {
            start,
            context: context.clone(),
        })
    }
}

impl Drop for DeviceAllocation {
    fn drop(&mut self) {
        _ = self.context.synchronize();
        // SAFETY: it came from `malloc_sync`, is freed once, and the device has finished with it.
        _ = unsafe { result::free_sync(self.start) };
    }
}

/// A range of memory that is handed out in order.
pub(super) struct Arena {
    start: Address,
    bytes: u64,
    used: Cell<u64>,
}

impl Arena {
    fn new(start: Address, bytes: u64) -> Self {
        Self {
            start,
            bytes: bytes / ALIGNMENT * ALIGNMENT,
            used: Cell::new(0),
        }
    }

    /// Memory that nothing else has until the arena is cleared.
    pub fn take(&self, bytes: u64) -> Result<Address> {
        let used = self.used.get();
        if bytes > self.bytes - used {
            return Err(Error::Unsupported(
                "too large for the GPU's free memory".into(),
            ));
        }
        self.used.set(used + bytes.next_multiple_of(ALIGNMENT));
        Ok(self.start + used)
    }

    /// The memory that has gone unused the longest, which is in no cache.
    pub fn cycle(&self, bytes: u64) -> Result<Address> {
        self.take(bytes).or_else(|_| {
            self.used.set(0);
            self.take(bytes)
        })
    }

    /// Its start and its size.
    pub fn whole(&self) -> (Address, u64) {
        (self.start, self.bytes)
    }
}

/// The bytes of a bf16 matrix.
pub(super) fn bf16_bytes(rows: u32, width: u32) -> u64 {
    2 * u64::from(rows) * u64::from(width)
}

pub(super) struct DeviceMemory {
    /// Random bf16 values that are never written.
    pub weights: Arena,
    /// The same in fp8.
    pub fp8: Arena,
    /// Random bf16 values, for KV caches. AttentionKernels writes its new keys and values here.
    pub cache: Arena,
    /// Activations, which are always bf16.
    pub scratch: Arena,
    /// Indices and partial results.
    pub tables: Arena,
    /// Four times the L2 cache. Reading it evicts everything else.
    pub idle: Arena,
    pub workspace: Address,
    /// The start of `_pinned`.
    pinned_start: *mut u8,
    _pinned: PinnedHostSlice<u8>,
    stream: Arc<CudaStream>,
    _block: DeviceAllocation,
}

impl DeviceMemory {
    pub fn new(stream: &Arc<CudaStream>, l2_mib: u32) -> Result<Self> {
        let context = stream.context();
        let free = context.mem_get_info()?.0 as u64;
        if free < MIN_FREE_BYTES {
            return Err(Error::Missing(format!(
                "the GPU has {} MiB free, and timing needs 6 GiB; stop what else runs on it, or \
                 choose another with CUDA_VISIBLE_DEVICES",
                free >> 20
            )));
        }
        let bytes = (free / 5 * 4).min(MAX_BYTES);
        let block = DeviceAllocation::new(context, bytes)?;
        let all = Arena::new(block.start, bytes);
        let cut = |bytes| all.take(bytes).map(|start| Arena::new(start, bytes));
        let workspace = all.take(WORKSPACE_BYTES as u64)?;
        let tables = cut(512 << 20)?;
        let idle = cut(u64::from(4 * l2_mib) << 20)?;
        // A thousandth of what is left, with room for alignment.
        let share = (bytes - all.used.get()) / 1001;
        // SAFETY: the bytes are uninitialised, but only the copy engines ever read them.
        let mut pinned = unsafe { context.alloc_pinned_with_flags(PINNED_BYTES, 0) }?;
        Ok(Self {
            weights: cut(400 * share)?,
            fp8: cut(100 * share)?,
            cache: cut(330 * share)?,
            scratch: cut(170 * share)?,
            pinned_start: pinned.as_mut_ptr()?,
            _pinned: pinned,
            stream: stream.clone(),
            _block: block,
            tables,
            idle,
            workspace,
        })
    }

    pub fn randomize(&self, small: &SmallKernels) -> Result<()> {
        let arenas = [&self.weights, &self.cache, &self.scratch, &self.idle];
        for arena in arenas {
            small.fill(arena.whole(), false)?;
        }
        small.fill(self.fp8.whole(), true)
    }

    /// Takes back all activations and tables.
    pub fn clear(&self) {
        self.scratch.used.set(0);
        self.tables.used.set(0);
    }

    /// Room for a bf16 matrix of activations.
    pub fn matrix(&self, rows: u32, width: u32) -> Result<Address> {
        self.scratch.take(bf16_bytes(rows, width))
    }

    /// Puts indices on the device.
    pub fn table(&self, indices: &[i32]) -> Result<Address> {
        let to = self.tables.take(size_of_val(indices) as u64)?;
        self.upload(to, indices)?;
        Ok(to)
    }

    pub fn upload<T: AnyBits>(&self, to: Address, values: &[T]) -> Result<()> {
        if !values.is_empty() {
            // SAFETY: `values` outlives the copy, which is waited for below.
            unsafe { result::memcpy_htod_async(to, values, self.stream.cu_stream()) }?;
        }
        Ok(self.stream.synchronize()?)
    }

    pub fn download<T: AnyBits>(&self, from: Address, count: usize) -> Result<Vec<T>> {
        let mut values = vec![T::default(); count];
        // SAFETY: any bits are a valid `T`, and `values` outlives the copy, which is waited for.
        unsafe { result::memcpy_dtoh_async(&mut values, from, self.stream.cu_stream()) }?;
        self.stream.synchronize()?;
        Ok(values)
    }

    /// Queues a copy between `device` and pinned host memory.
    pub fn copy(&self, device: Address, bytes: u32, to_device: bool) -> Result<()> {
        use cudarc::driver::sys::{cuMemcpyDtoHAsync_v2, cuMemcpyHtoDAsync_v2};
        let host = self.pinned_start.cast();
        let bytes = bytes as usize;
        let stream = self.stream.cu_stream();
        if bytes > PINNED_BYTES {
            return Err(Error::Unsupported("copies are timed up to 64 MiB".into()));
        }
        // SAFETY: the pinned buffer has that many bytes, the host never touches it, and `drop`
        // waits for the stream before it is freed.
        let status = unsafe {
            if to_device {
                cuMemcpyHtoDAsync_v2(device, host, bytes, stream)
            } else {
                cuMemcpyDtoHAsync_v2(host, device, bytes, stream)
            }
        };
        Ok(status.result()?)
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        _ = self.stream.synchronize();
    }
}

/// An integer, for which any bits are a value.
pub(super) trait AnyBits: Copy + Default {}
impl AnyBits for u8 {}
impl AnyBits for u16 {}
impl AnyBits for i32 {}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_arena_aligns_refuses_what_is_too_large_and_cycles_to_its_start() {
        let arena = Arena::new(4096, 1100);
        assert_eq!(
            [arena.take(10).unwrap(), arena.take(500).unwrap()],
            [4096, 4352]
        );
        assert!(matches!(arena.take(257), Err(Error::Unsupported(_))));
        assert_eq!(
            [arena.cycle(256).unwrap(), arena.cycle(1).unwrap()],
            [4864, 4096]
        );
        assert!(arena.cycle(1025).is_err());
    }
}
