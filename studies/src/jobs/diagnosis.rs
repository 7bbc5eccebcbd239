//! Where a run's time went, and how it did in each part of its workload.

use dryserve_reports::{Latency, Sample, Slo};
use dryserve_sim::{
    BatchShape, CostModel, Detail, EngineFacts, Histogram, Launch, Observer, Record,
};
use serde::{Deserialize, Serialize};

use crate::verdict::Check;
use crate::{Fleet, Load, Run};

/// A pool with less than this share of its pages free is full.
const FULL: f64 = 0.05;
/// The most windows that a run is cut into, and the fewest requests in one.
const WINDOWS: usize = 6;
const WINDOW_REQUESTS: usize = 200;

/// Where a run's time went. Shares are of the time of all steps.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Diagnosis {
    /// The share in which GPUs compute prompts. A mixed step is split by its tokens.
    pub prefill: f64,
    /// The share in which they decode.
    pub decode: f64,
    /// The share in which they wait for the host.
    pub host: f64,
    /// The share in which requests wait or are preempted while a KV pool is full.
    pub kv_full: f64,
    /// The share in which requests wait while a batch has as many as it may.
    pub batch_full: f64,
    /// The most of a KV pool that was ever held.
    pub peak_kv_use: f64,
    /// The parts of the mean TTFT.
    pub mean_ttft: TtftParts,
    /// The parts of the mean TTFT of the slowest 1% of requests.
    pub slowest_ttft: TtftParts,
    /// The run in parts with equally many requests.
    pub windows: Vec<Window>,
}

/// What a time to first token is made of.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct TtftParts {
    /// HTTP and tokenising.
    pub front_end_ms: f64,
    /// Waiting for a place in a batch.
    pub queue_ms: f64,
    /// From its first batch to its first token.
    pub prefill_ms: f64,
}

/// The requests that were sent in one part of a run.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Window {
    /// When the first was sent.
    pub from_s: f64,
    /// When the last was.
    pub to_s: f64,
    /// How they did against each target but those on ITL, which is not kept by request.
    pub checks: Vec<Check>,
}

/// Adds up the seconds behind the shares of a [`Diagnosis`].
pub(super) struct Steps {
    max_num_seqs: u32,
    seconds: Diagnosis,
}

impl Observer for Steps {
    fn detail(&self) -> Detail {
        Detail::Loads
    }

    fn on_schedule(&mut self, launch: &Launch<'_>) {
        let (sum, duration) = (&mut self.seconds, launch.duration.as_secs());
        let device = launch.time.device.as_secs().min(duration);
        let tokens = |count: fn(&BatchShape) -> u32| launch.shapes.iter().map(count).sum::<u32>();
        let context = f64::from(tokens(BatchShape::context_tokens));
        let prefill = device * context / f64::from(tokens(|shape| shape.tokens).max(1));
        sum.prefill += prefill;
        sum.decode += device - prefill;
        sum.host += duration - device;
        let (mut kv_full, mut batch_full) = (false, false);
        for load in launch.outputs.iter().map(|output| output.load) {
            let held = f64::from(load.total_pages.saturating_sub(load.free_pages));
            let used = held / f64::from(load.total_pages.max(1));
            sum.peak_kv_use = sum.peak_kv_use.max(used);
            // Long prompts can fail to fit a pool that has room. Nothing else holds them back then.
            let starved = used > 0.5 && !launch.has_context() && load.running < self.max_num_seqs;
            kv_full |= load.waiting > 0 && (used > 1.0 - FULL || starved);
            batch_full |= load.waiting > 0 && load.running >= self.max_num_seqs;
        }
        sum.kv_full += duration * f64::from(kv_full);
        sum.batch_full += duration * f64::from(batch_full);
    }
}

impl Steps {
    pub fn new(facts: &EngineFacts) -> Self {
        Self {
            max_num_seqs: facts.max_num_seqs,
            seconds: Diagnosis::default(),
        }
    }

    pub fn diagnose(&self, fleet: &Fleet, load: &Load, run: &Run) -> Diagnosis {
        let sum = &self.seconds;
        let total = (sum.prefill + sum.decode + sum.host).max(f64::MIN_POSITIVE);
        let ttfts = run
            .result
            .records
            .iter()
            .filter_map(|record| Latency::Ttft.of(record));
        let slow_ms = Sample::default()
            .fill(ttfts)
            .percentile(99.0)
            .unwrap_or(0.0);
        Diagnosis {
            prefill: sum.prefill / total,
            decode: sum.decode / total,
            host: sum.host / total,
            kv_full: sum.kv_full / total,
            batch_full: sum.batch_full / total,
            peak_kv_use: sum.peak_kv_use,
            mean_ttft: ttft_parts(fleet, load, &run.result.records, 0.0),
            slowest_ttft: ttft_parts(fleet, load, &run.result.records, slow_ms),
            windows: windows(load, run.result.records.clone()),
        }
    }
}

/// The mean parts of the TTFTs of at least `least_ms`.
fn ttft_parts(fleet: &Fleet, load: &Load, records: &[Record], least_ms: f64) -> TtftParts {
    let (mut sums, mut count) = ([0.0; 3], 0.0f64);
    for (request, record) in load.workload.requests.iter().zip(records) {
        let Some(ttft) = Latency::Ttft.of(record).filter(|&ttft| ttft >= least_ms) else {
            continue;
        };
        let front_end = fleet.step_model().front_end(request.prompt_len);
        let (intake, delivery) = (front_end.intake.as_millis(), front_end.delivery.as_millis());
        let queued = f64::from(record.queued_ms);
        let parts = [intake + delivery, queued - intake, ttft - queued - delivery];
        sums.iter_mut()
            .zip(parts)
            .for_each(|(sum, part)| *sum += part.max(0.0));
        count += 1.0;
    }
    let [front_end_ms, queue_ms, prefill_ms] = sums.map(|sum| sum / count.max(1.0));
    TtftParts {
        front_end_ms,
        queue_ms,
        prefill_ms,
    }
}

fn windows(load: &Load, mut records: Vec<Record>) -> Vec<Window> {
    let count = (records.len() / WINDOW_REQUESTS).min(WINDOWS);
    if count < 2 || records.iter().all(|record| record.sent == records[0].sent) {
        return Vec::new();
    }
    records.sort_by_key(|record| record.sent);
    let window = |part: &[Record]| {
        let slos = load
            .targets
            .slos
            .iter()
            .filter(|slo| slo.key.latency != Latency::Itl);
        let check = |slo: &Slo| {
            let served = part
                .iter()
                .map(|record| record.outcome.is_completed().then_some(record));
            Check::of_latency(slo, slo.value_ms(served, &Histogram::default()))
        };
        Window {
            from_s: part[0].sent.as_secs(),
            to_s: part[part.len() - 1].sent.as_secs(),
            checks: slos.map(check).collect(),
        }
    };
    records
        .chunks(records.len().div_ceil(count))
        .map(window)
        .collect()
}
