//! The counters, histograms and gauges of vLLM's that a simulated run has values for.

use dryserve_sim::{Nanos, SchedulerLoad};

// vLLM's bucket bounds: three sets in seconds, and two in tokens.
const TTFT: &[f64] = &[
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0,
    20.0, 40.0, 80.0, 160.0, 640.0, 2560.0,
];
const GAP: &[f64] = &[
    0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5, 5.0, 7.5, 10.0, 20.0,
    40.0, 80.0,
];
const REQUEST: &[f64] = &[
    0.3, 0.5, 0.8, 1.0, 1.5, 2.0, 2.5, 5.0, 10.0, 15.0, 20.0, 30.0, 40.0, 50.0, 60.0, 120.0, 240.0,
    480.0, 960.0, 1920.0, 7680.0,
];
const LENGTH: &[f64] = &[
    1., 2., 5., 10., 20., 50., 100., 200., 500., 1e3, 2e3, 5e3, 1e4, 2e4, 5e4, 1e5,
];
const BATCH: &[f64] = &[
    1., 8., 16., 32., 64., 128., 256., 512., 1024., 2048., 4096., 8192., 16384.,
];

#[derive(Clone, Copy)]
pub(super) enum CounterId {
    PromptTokens,
    GenerationTokens,
    Queries,
    Hits,
    Preemptions,
    Stop,
    Length,
    Abort,
}

pub(super) struct CounterSpec {
    pub name: &'static str,
    pub help: &'static str,
    /// A label and its comma, or nothing.
    pub label: &'static str,
}

/// In the order of [`CounterId`].
pub(super) const COUNTERS: [CounterSpec; 8] = [
    CounterSpec {
        name: "prompt_tokens_total",
        help: "Prompt tokens, cached ones included.",
        label: "",
    },
    CounterSpec {
        name: "generation_tokens_total",
        help: "Output tokens.",
        label: "",
    },
    CounterSpec {
        name: "prefix_cache_queries_total",
        help: "Tokens looked up in the prefix cache.",
        label: "",
    },
    CounterSpec {
        name: "prefix_cache_hits_total",
        help: "Tokens found in the prefix cache.",
        label: "",
    },
    CounterSpec {
        name: "num_preemptions_total",
        help: "Preemptions.",
        label: "",
    },
    CounterSpec {
        name: "request_success_total",
        help: "Requests that ended.",
        label: r#"finished_reason="stop","#,
    },
    CounterSpec {
        name: "request_success_total",
        help: "Requests that ended.",
        label: r#"finished_reason="length","#,
    },
    CounterSpec {
        name: "request_success_total",
        help: "Requests that ended.",
        label: r#"finished_reason="abort","#,
    },
];

#[derive(Clone, Copy)]
pub(super) enum HistogramId {
    Ttft,
    Itl,
    Tpot,
    E2el,
    Queue,
    Prompt,
    Generation,
    Iteration,
}

pub(super) struct HistogramSpec {
    pub name: &'static str,
    pub help: &'static str,
    pub bounds: &'static [f64],
}

/// In the order of [`HistogramId`].
pub(super) const HISTOGRAMS: [HistogramSpec; 8] = [
    HistogramSpec {
        name: "time_to_first_token_seconds",
        help: "Time to first token.",
        bounds: TTFT,
    },
    HistogramSpec {
        name: "inter_token_latency_seconds",
        help: "Gaps between a request's outputs.",
        bounds: GAP,
    },
    HistogramSpec {
        name: "request_time_per_output_token_seconds",
        help: "A request's mean time per output token.",
        bounds: GAP,
    },
    HistogramSpec {
        name: "e2e_request_latency_seconds",
        help: "End-to-end latency.",
        bounds: REQUEST,
    },
    HistogramSpec {
        name: "request_queue_time_seconds",
        help: "Time until a request is first scheduled.",
        bounds: REQUEST,
    },
    HistogramSpec {
        name: "request_prompt_tokens",
        help: "Prompt lengths.",
        bounds: LENGTH,
    },
    HistogramSpec {
        name: "request_generation_tokens",
        help: "Output lengths.",
        bounds: LENGTH,
    },
    HistogramSpec {
        name: "iteration_tokens_total",
        help: "Tokens in a step.",
        bounds: BATCH,
    },
];

pub(super) struct GaugeSpec {
    pub name: &'static str,
    pub help: &'static str,
    pub value: fn(SchedulerLoad) -> f64,
}

pub(super) const GAUGES: [GaugeSpec; 3] = [
    GaugeSpec {
        name: "num_requests_running",
        help: "Requests that are admitted.",
        value: |load| load.running.into(),
    },
    GaugeSpec {
        name: "num_requests_waiting",
        help: "Requests that wait.",
        value: |load| load.waiting.into(),
    },
    GaugeSpec {
        name: "kv_cache_usage_perc",
        help: "The share of KV pages held, from 0 to 1.",
        value: |load| {
            f64::from(load.total_pages - load.free_pages) / f64::from(load.total_pages.max(1))
        },
    },
];

/// What one engine did over some time.
#[derive(Debug, Clone, Default)]
pub(super) struct MetricTotals {
    pub counters: [u64; COUNTERS.len()],
    pub histograms: [HistogramCounts; HISTOGRAMS.len()],
    /// The load at the last launch, and when that batch ends.
    pub load: Option<(SchedulerLoad, Nanos)>,
}

#[derive(Debug, Clone, Default)]
pub(super) struct HistogramCounts {
    pub sum: f64,
    /// The count in each bucket alone. TTFT's histogram has the most.
    buckets: [u64; TTFT.len() + 1],
}

impl HistogramCounts {
    /// The count in this bucket and all below it.
    pub fn up_to(&self, bucket: usize) -> u64 {
        self.buckets[..=bucket].iter().sum()
    }
}

impl MetricTotals {
    pub fn count(&mut self, counter: CounterId, amount: u32) {
        self.counters[counter as usize] += u64::from(amount);
    }

    pub fn observe(&mut self, quantity: HistogramId, value: f64) {
        let bounds = HISTOGRAMS[quantity as usize].bounds;
        let histogram = &mut self.histograms[quantity as usize];
        histogram.sum += value;
        histogram.buckets[bounds.partition_point(|&bound| bound < value)] += 1;
    }

    /// Takes in the interval that follows this one.
    pub fn add(&mut self, next: &Self) {
        for (total, count) in self.counters.iter_mut().zip(next.counters) {
            *total += count;
        }
        for (histogram, more) in self.histograms.iter_mut().zip(&next.histograms) {
            histogram.sum += more.sum;
            for (total, count) in histogram.buckets.iter_mut().zip(more.buckets) {
                *total += count;
            }
        }
        self.load = next.load.or(self.load);
    }

    pub fn merged(intervals: &[Self]) -> Self {
        let mut whole = Self::default();
        for interval in intervals {
            whole.add(interval);
        }
        whole
    }
}
