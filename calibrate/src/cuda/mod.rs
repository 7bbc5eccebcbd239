//! The real GPU. This module holds all of dryserve's unsafe code.
//!
//! Device addresses are plain numbers here. The host never dereferences one, so a wrong one can
//! make a kernel fault, which is reported, but cannot corrupt the process.

mod attention;
mod blas;
mod check;
mod compile;
mod cudnn;
mod layout;
mod libraries;
mod memory;
mod nccl;
mod small;
mod works;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, DriverError};

pub use self::compile::{Compiled, compile_kernels};
use self::{
    attention::Attention, blas::Blas, cudnn::Cudnn, memory::Memory, nccl::Nccl, small::Small,
};
use crate::device::Launcher;
use crate::{Captured, Card, DeviceClock, Error, HeadShape, Library, Result, TimedDevice, Work};

/// An address in device memory.
type Address = u64;

/// The first GPU that CUDA shows, with its kernels compiled and checked.
pub struct Gpu {
    card: Card,
    stream: Arc<CudaStream>,
    small: Small,
    /// The attention kernels of each shape of heads, checked when they are first needed.
    attention: RefCell<BTreeMap<HeadShape, Rc<Attention>>>,
    blas: Blas,
    cudnn: Cudnn,
    nccl: Option<Nccl>,
    memory: Memory,
    notes: RefCell<Vec<String>>,
}

impl Gpu {
    /// Loads CUDA and takes most of the free memory of the first visible GPU. Collectives will use
    /// up to `gpus` of them. No setting of any card is changed.
    pub fn open(gpus: u32) -> Result<Self> {
        let (mut software, gpus) = libraries::load(gpus)?;
        let nccl = (gpus > 1).then(|| Nccl::new(gpus)).transpose()?;
        let context = CudaContext::new(0)?;
        software.extend(Nccl::version().map(|version| ("nccl".into(), version)));
        let card = describe(&context, software)?;
        if card.capability < (8, 0) {
            let needs = "bf16 tensor cores, which A100 and later GPUs have";
            return Err(Error::Missing(format!("{} has no {needs}", card.name)));
        }
        let stream = context.new_stream()?;
        let memory = Memory::new(&stream, card.l2_mib)?;
        let gpu = Self {
            small: Small::new(&stream, &card)?,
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

    fn note(&self, note: String) {
        let mut notes = self.notes.borrow_mut();
        if !notes.contains(&note) {
            notes.push(note);
        }
    }

    /// A graph of `calls` launches. It keeps `launch`, which owns what the graph refers to.
    fn graph<'a>(&'a self, launch: Launcher<'a>, calls: u32) -> Result<Launcher<'a>> {
        // Libraries load their kernels at the first call, which a capture may not allow.
        launch()?;
        self.stream.synchronize()?;
        self.stream
            .begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
        let launched = (0..calls).try_for_each(|_| launch());
        let graph = self
            .stream
            .end_capture(sys::CUgraphInstantiate_flags_enum(0));
        launched?;
        let graph = graph?.ok_or_else(|| Error::Cuda("CUDA captured no graph".into()))?;
        Ok(Box::new(move || {
            let _kept = &launch;
            Ok(graph.launch()?)
        }))
    }

    /// An eager collective would wait for the host, so each replay queues up behind a long read.
    /// One untimed collective after that brings the GPUs into step.
    fn collective(&self, gpus: u32, bytes: u32, sums: bool, calls: u32) -> Result<Captured<'_>> {
        let nccl = self.nccl.as_ref().filter(|nccl| nccl.gpus() >= gpus);
        let nccl = nccl.ok_or_else(|| Error::Unsupported(format!("they need {gpus} GPUs")))?;
        let once = move || nccl.run(&self.stream, gpus, bytes, sums);
        let reset = move || self.read(self.memory.weights.whole()).and_then(|()| once());
        let replay = repeat(Box::new(once), calls);
        Ok(Captured {
            library: Library::Nccl,
            replay,
            reset: Box::new(reset),
        })
    }

    fn read(&self, (start, bytes): (Address, u64)) -> Result<()> {
        self.small.scan(start, bytes, self.memory.workspace)
    }
}

impl TimedDevice for Gpu {
    type Clock = CudaStream;

    fn clock(&self) -> &CudaStream {
        &self.stream
    }

    fn card(&self) -> &Card {
        &self.card
    }

    fn capture(&self, work: &Work, calls: u32) -> Result<Captured<'_>> {
        self.stream.synchronize()?;
        match *work {
            Work::AllReduce { gpus, bytes } => return self.collective(gpus, bytes, true, calls),
            Work::AllGather { gpus, bytes } => return self.collective(gpus, bytes, false, calls),
            _ => {}
        }
        self.memory.clear();
        let (library, launch) = self.prepare(*work)?;
        let replay = match work {
            Work::Launch => repeat(launch, calls),
            Work::GraphReplay => repeat(self.graph(launch, 1)?, calls),
            _ => self.graph(launch, calls)?,
        };
        Ok(Captured {
            library,
            replay,
            reset: Box::new(|| self.read(self.memory.idle.whole())),
        })
    }
}

fn repeat(launch: Launcher<'_>, calls: u32) -> Launcher<'_> {
    Box::new(move || (0..calls).try_for_each(|_| launch()))
}

fn describe(context: &CudaContext, software: BTreeMap<String, String>) -> Result<Card> {
    let figure = |attribute| context.attribute(attribute).map(|value| value as u32);
    let (major, minor) = context.compute_capability()?;
    let memory_khz = u64::from(figure(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE)?);
    let bus_bits = u64::from(figure(
        Attribute::CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH,
    )?);
    Ok(Card {
        name: context.name()?,
        capability: (major as u32, minor as u32),
        sm_count: figure(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
        clock_mhz: figure(Attribute::CU_DEVICE_ATTRIBUTE_CLOCK_RATE)? / 1000,
        memory_mib: (context.total_mem()? >> 20) as u32,
        // Two transfers a cycle.
        memory_gb_s: (2 * memory_khz * bus_bits / 8 / 1_000_000) as u32,
        l2_mib: figure(Attribute::CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?.div_ceil(1 << 20),
        software,
    })
}

impl DeviceClock for CudaStream {
    type Event = CudaEvent;

    fn record(&self) -> Result<CudaEvent> {
        // cudarc's default event has no timestamp.
        Ok(self.record_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT))?)
    }

    fn has_passed(&self, event: &CudaEvent) -> bool {
        event.is_complete()
    }

    fn between(&self, start: &CudaEvent, end: &CudaEvent) -> Result<Duration> {
        let seconds = f64::from(start.elapsed_ms(end)?) / 1e3;
        Ok(Duration::try_from_secs_f64(seconds).unwrap_or_default())
    }
}

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        failed("the CUDA driver", error.0)
    }
}

fn failed(library: &str, status: impl Debug) -> Error {
    Error::Cuda(format!("{library} failed with {status:?}"))
}
