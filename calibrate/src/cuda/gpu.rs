//! Opening the GPU, with its libraries, kernels and memory.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use cudarc::driver::sys::CUdevice_attribute as Attribute;
use cudarc::driver::{CudaContext, CudaStream};

use super::attention_kernels::AttentionKernels;
use super::blas::Blas;
use super::common::Address;
use super::cudnn::Cudnn;
use super::libraries;
use super::memory::DeviceMemory;
use super::nccl::Nccl;
use super::small::SmallKernels;
use crate::{Card, Error, HeadShape, Result};

/// The first GPU that CUDA shows, with its kernels compiled and checked.
pub struct Gpu {
    pub(super) card: Card,
    pub(super) stream: Arc<CudaStream>,
    pub(super) small: SmallKernels,
    /// The attention kernels of each shape of heads, checked when they are first needed.
    pub(super) attention: RefCell<BTreeMap<HeadShape, Rc<AttentionKernels>>>,
    pub(super) blas: Blas,
    pub(super) cudnn: Cudnn,
    pub(super) nccl: Option<Nccl>,
    pub(super) memory: DeviceMemory,
    notes: RefCell<Vec<String>>,
}

impl Gpu {
    /// Loads CUDA and takes most of the free memory of the first visible GPU. Collectives will use
    /// up to `gpus` of them. No setting of any card is changed.
    pub fn open(gpus: u32) -> Result<Self> {
        let (mut software, gpus) = libraries::load(gpus)?;
        let nccl = if gpus > 1 {
            Some(Nccl::new(gpus)?)
        } else {
            None
        };
        let context = CudaContext::new(0)?;
        if let Some(version) = Nccl::version() {
            software.insert("nccl".into(), version);
        }
        let card = describe(&context, software)?;
        if card.capability < (8, 0) {
            let needs = "bf16 tensor cores, which A100 and later GPUs have";
            return Err(Error::Missing(format!("{} has no {needs}", card.name)));
        }
        let stream = context.new_stream()?;
        let memory = DeviceMemory::new(&stream, card.l2_mib)?;
        let gpu = Self {
            small: SmallKernels::new(&stream, &card)?,
            attention: RefCell::default(),
            blas: Blas::new(&stream, memory.workspace)?,
            cudnn: Cudnn::new(&stream, memory.workspace)?,
            notes: RefCell::default(),
            card,
            stream,
            nccl,
            memory,
        };
        gpu.memory.randomize(&gpu.small)?;
        gpu.check_kernels()?;
        Ok(gpu)
    }

    /// The GPUs that collectives can use.
    pub fn gpus(&self) -> u32 {
        self.nccl.as_ref().map_or(1, Nccl::gpus)
    }

    /// Where a library could not be used and why, a sentence each.
    pub fn notes(&self) -> Vec<String> {
        self.notes.borrow().clone()
    }

    pub(super) fn note(&self, note: String) {
        let mut notes = self.notes.borrow_mut();
        if !notes.contains(&note) {
            notes.push(note);
        }
    }

    /// Queues a read of a range of device memory, given by its start and its size.
    pub(super) fn read(&self, (start, bytes): (Address, u64)) -> Result<()> {
        self.small.scan(start, bytes, self.memory.workspace)
    }
}

fn describe(context: &CudaContext, software: BTreeMap<String, String>) -> Result<Card> {
    let attribute = |name| context.attribute(name).map(|value| value as u32);
    let (major, minor) = context.compute_capability()?;
    let memory_khz = u64::from(attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?);
    let bus_bits = u64::from(attribute(
        Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH,
    )?);
    Ok(Card {
        name: context.name()?,
        capability: (major as u32, minor as u32),
        sm_count: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        clock_mhz: attribute(Attribute::CU_DEVICE_ATTRIBUTE_CLOCK_RATE)? / 1000,
        memory_mib: (context.total_mem()? >> 20) as u32,
        // Two transfers a cycle.
        memory_gb_s: (2 * memory_khz * bus_bits / 8 / 1_000_000) as u32,
        l2_mib: attribute(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?.div_ceil(1 << 20),
        software,
    })
}
