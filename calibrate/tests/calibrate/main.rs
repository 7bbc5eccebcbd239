//! Calibration against a fake device, whose times are a formula and say nothing of any real GPU.

mod calibration;
#[cfg(feature = "cuda")]
mod kernels;
mod resuming;
mod timer;

use std::cell::{Cell, RefCell};
use std::time::Duration;

use dryserve_calibrate::{
    Calibration, Captured, Card, DenseModel, DeviceClock, Error, Library, MeasurementJournal,
    TimedBatch, TimedDevice, TimingPlan, Work,
};
use dryserve_cost::{Deployment, DeploymentOptions, Precision};

/// A queue whose events are the moments at which the device reaches them.
#[derive(Default)]
struct FakeStream {
    /// When all that is queued will be done.
    end_us: Cell<f64>,
    /// How far the device has come. Only a wait or a test moves it.
    now_us: Cell<f64>,
    waits: Cell<u32>,
}

impl FakeStream {
    fn push(&self, time_us: f64) {
        self.end_us.set(self.end_us.get() + time_us);
    }
}

impl DeviceClock for FakeStream {
    type Event = f64;

    fn record(&self) -> Result<f64, Error> {
        Ok(self.end_us.get())
    }

    fn has_passed(&self, event: &f64) -> bool {
        *event <= self.now_us.get()
    }

    fn between(&self, start: &f64, end: &f64) -> Result<Duration, Error> {
        if !self.has_passed(end) {
            self.waits.set(self.waits.get() + 1);
            self.now_us.set(*end);
        }
        Ok(Duration::from_secs_f64((end - start) / 1e6))
    }
}

/// Kernels at a fixed share of their roofline, on a card that throttles and has a cache.
struct FakeGpu {
    card: Card,
    queue: FakeStream,
    prefill: Library,
    /// Factors on the times of successive replays.
    noise: Vec<f64>,
    /// A factor on the times of whole steps, which no kernel's timing shows.
    step_overhead: f64,
    fails: fn(&Work) -> Option<Error>,
    captures: RefCell<Vec<(Work, u32)>>,
    busy_us: Cell<f64>,
    is_cold: Cell<bool>,
}

#[derive(Default)]
struct FakeTime {
    total_us: f64,
    /// The part that slows down when the card throttles.
    arithmetic_us: f64,
}

const THROTTLES_AFTER_US: f64 = 3e5;
const THROTTLED: f64 = 1.1;
/// What a read from a warm cache takes, over a cold one.
const WARM: f64 = 0.5;

impl FakeGpu {
    fn new() -> Self {
        let card = Card {
            name: "NVIDIA H100 80GB HBM3".into(),
            capability: (9, 0),
            sm_count: 132,
            clock_mhz: 1980,
            memory_mib: 81_000,
            memory_gb_s: 3352,
            l2_mib: 50,
            software: [("cudnn".into(), "9.24.0".into())].into(),
        };
        Self {
            card,
            queue: FakeStream::default(),
            prefill: Library::Cudnn,
            noise: vec![1.0],
            step_overhead: 1.0,
            fails: |_| None,
            captures: RefCell::default(),
            busy_us: Cell::default(),
            is_cold: Cell::default(),
        }
    }

    /// The time of one call of `work`.
    fn call_time(&self, work: Work) -> FakeTime {
        let elementwise = |values: u32| FakeTime {
            total_us: 2.0 + f64::from(values) / 1.4e6,
            arithmetic_us: 0.0,
        };
        match work {
            Work::Norm { tokens, width } => elementwise(4 * tokens * width),
            Work::Rope { tokens, heads } => {
                elementwise(2 * tokens * (heads.qkv_width() - heads.kv_width()))
            }
            Work::Activation { tokens, width } => elementwise(3 * tokens * width),
            Work::Sample { tokens, vocab } => elementwise(6 * tokens * vocab),
            Work::Step { model, batch } => self.step_time(model, batch),
            _ => self.roofline_time(work),
        }
    }

    fn roofline_time(&self, work: Work) -> FakeTime {
        let Some(row) = work.row(1.0) else {
            return FakeTime {
                total_us: 1.0,
                arithmetic_us: 0.0,
            };
        };
        let call = row.timing().unwrap().call;
        let gpu = self.card.data_sheet();
        let bound_us = call.roofline_us(&gpu);
        let arithmetic_share = call.flops / gpu.tflops(call.precision) / 1e6 / bound_us;
        FakeTime {
            total_us: 3.0 + 1.25 * bound_us,
            arithmetic_us: 1.25 * bound_us * arithmetic_share * arithmetic_share,
        }
    }

    /// The sum of a step's kernels, times `step_overhead`.
    fn step_time(&self, model: DenseModel, batch: TimedBatch) -> FakeTime {
        let DenseModel {
            hidden,
            intermediate,
            vocab,
            heads,
            ..
        } = model;
        let tokens = batch.tokens();
        let norm = Work::Norm {
            tokens,
            width: hidden,
        };
        let mut layer = vec![
            gemm(tokens, heads.qkv_width(), hidden),
            gemm(tokens, hidden, heads.query_width()),
            gemm(tokens, 2 * intermediate, hidden),
            gemm(tokens, hidden, intermediate),
            Work::Rope { tokens, heads },
            Work::Activation {
                tokens,
                width: intermediate,
            },
            norm,
            norm,
        ];
        let prefills = TimedBatch {
            decodes: 0,
            ..batch
        };
        let decodes = TimedBatch {
            prompts: 0,
            ..batch
        };
        for batch in [prefills, decodes] {
            if batch.tokens() > 0 {
                layer.push(Work::Attention { heads, batch });
            }
        }
        let requests = batch.prompts + batch.decodes;
        let mut kernels = layer.repeat(model.layers as usize);
        kernels.push(gemm(requests, vocab, hidden));
        kernels.push(Work::Sample {
            tokens: requests,
            vocab,
        });

        let mut sum = FakeTime::default();
        for kernel in kernels {
            let time = self.call_time(kernel);
            sum.total_us += self.step_overhead * time.total_us;
            sum.arithmetic_us += self.step_overhead * time.arithmetic_us;
        }
        sum
    }

    fn calibrate(
        &self,
        plan: &TimingPlan,
        journal: MeasurementJournal,
    ) -> Result<Calibration, Error> {
        Calibration::measure(self, self.card.data_sheet(), plan, journal, |_| {})
    }

    fn run(&self, plan: &TimingPlan) -> Calibration {
        self.calibrate(plan, MeasurementJournal::new(&self.card))
            .unwrap()
    }

    fn plan(&self, model: &str, gpus: u32) -> TimingPlan {
        TimingPlan::new(&deploy(model, gpus), &self.card.data_sheet(), gpus)
    }
}

impl TimedDevice for FakeGpu {
    type Clock = FakeStream;

    fn clock(&self) -> &FakeStream {
        &self.queue
    }

    fn card(&self) -> &Card {
        &self.card
    }

    fn capture(&self, work: &Work, calls: u32) -> Result<Captured<'_>, Error> {
        if let Some(error) = (self.fails)(work) {
            return Err(error);
        }
        self.captures.borrow_mut().push((*work, calls));
        let time = self.call_time(*work);
        let replays = Cell::new(0);
        let is_attention = matches!(work, Work::Attention { .. });
        let replay = move || {
            let slowed = if self.busy_us.get() > THROTTLES_AFTER_US {
                THROTTLED - 1.0
            } else {
                0.0
            };
            let cache = if !self.is_cold.take() && is_attention {
                WARM
            } else {
                1.0
            };
            let noise = self.noise[replays.replace(replays.get() + 1) % self.noise.len()];
            let time_us =
                f64::from(calls) * (time.total_us + slowed * time.arithmetic_us) * cache * noise;
            self.busy_us.set(self.busy_us.get() + time_us);
            self.queue.push(time_us);
            Ok(())
        };
        let reset = || {
            self.is_cold.set(true);
            self.queue.push(70.0);
            Ok(())
        };
        let is_prefill = matches!(work, Work::Attention { batch, .. } if batch.prompts > 0);
        let library = if is_prefill {
            self.prefill
        } else {
            Library::Dryserve
        };
        Ok(Captured {
            library,
            replay: Box::new(replay),
            reset: Box::new(reset),
        })
    }

    fn rest(&self, time: Duration) {
        self.busy_us
            .set((self.busy_us.get() - 1.01e6 * time.as_secs_f64()).max(0.0));
    }
}

fn deploy(model: &str, gpus: u32) -> Deployment {
    let model = Some(model.into());
    let tensor_parallel_size = Some(gpus);
    DeploymentOptions {
        model,
        tensor_parallel_size,
        ..Default::default()
    }
    .resolve()
    .unwrap()
}

fn gemm(tokens: u32, n: u32, k: u32) -> Work {
    Work::Gemm {
        dtype: Precision::Bf16,
        tokens,
        n,
        k,
    }
}
