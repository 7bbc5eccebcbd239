//! Capturing work in CUDA graphs, and timing it by CUDA events.

use std::time::Duration;

use cudarc::driver::{CudaEvent, CudaStream, sys};

use super::gpu::Gpu;
use crate::device::Launcher;
use crate::{Captured, Card, DeviceClock, Error, Library, Result, TimedDevice, Work};

impl Gpu {
    /// A graph of `calls` launches. It keeps `launch`, which owns what the graph refers to.
    fn graph<'a>(&'a self, launch: Launcher<'a>, calls: u32) -> Result<Launcher<'a>> {
        // Libraries load their kernels at the first call, which a capture may not allow.
        launch()?;
        self.stream.synchronize()?;
        self.stream
            .begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
        // The capture must be ended even if a launch fails.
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
    fn collective(
        &self,
        gpus: u32,
        bytes: u32,
        is_reduce: bool,
        calls: u32,
    ) -> Result<Captured<'_>> {
        let nccl = self.nccl.as_ref().filter(|nccl| nccl.gpus() >= gpus);
        let nccl = nccl.ok_or_else(|| Error::Unsupported(format!("they need {gpus} GPUs")))?;
        let once = move || nccl.run(&self.stream, gpus, bytes, is_reduce);
        let reset = move || {
            self.read(self.memory.weights.whole())?;
            once()
        };
        let replay = repeat(Box::new(once), calls);
        Ok(Captured {
            library: Library::Nccl,
            replay,
            reset: Box::new(reset),
        })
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
