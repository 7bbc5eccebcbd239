//! What was measured over one stretch of time.

use dryserve_reports::{Latency, LatencyKey, Statistic, Stats, Timeline};
use dryserve_sim::{Nanos, Outcome, Record};
use serde::Serialize;
use serde_json::{Map, Value};

/// The keys that every round has, in a summary's order. The latencies come between the two lists.
const LEADING_KEYS: [&str; 6] = [
    "completed",
    "total_input_tokens",
    "total_output_tokens",
    "duration",
    "request_throughput",
    "output_throughput",
];
const TRAILING_KEYS: [&str; 4] = [
    "ctx_phase_ratio",
    "prefix_cache_hit_rate",
    "steps",
    "preemptions",
];

/// One benchmark round, or the interval between two scrapes.
#[derive(Debug, Clone, Serialize)]
pub struct Round {
    /// Its name in tables.
    pub label: String,
    /// What wrote it, such as `trtllm-log`.
    pub source: &'static str,
    /// Its figures, under a summary's names wherever they apply. Unknown is null.
    #[serde(flatten)]
    pub figures: Map<String, Value>,
    /// What its reader should know.
    pub notes: Vec<String>,
    #[serde(skip)]
    pub(super) plotted: Plotted,
    #[serde(skip)]
    pub(super) script: Option<ScriptRow>,
}

/// What the plots of a round need besides its figures.
#[derive(Debug, Clone, Default)]
pub(super) struct Plotted {
    pub records: Vec<Record>,
    /// Its time is the sum of the steps' times.
    pub timeline: Timeline,
    pub curves: Vec<FigureCurve>,
}

/// Values of a figure at times in seconds.
#[derive(Debug, Clone)]
pub(super) struct FigureCurve {
    pub key: &'static str,
    pub label: String,
    pub points: Vec<(f64, f64)>,
}

/// The steps of one phase, prefill or decode, in a round of a log.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct PhaseTotals {
    pub iterations: u64,
    pub ms: f64,
    pub requests: u64,
    pub tokens: u64,
    /// The time of its latest step.
    pub last_ms: Option<f64>,
}

/// What TensorRT-LLM's `iteration_log_parser.py` knows of a round.
#[derive(Debug, Clone, Copy)]
pub(super) struct ScriptRow {
    pub ctx: PhaseTotals,
    pub generation: PhaseTotals,
    /// The script counts the prefill requests of rank 0 alone.
    pub request_num: u64,
    /// Whether the round ends with the client's summary.
    pub finished: bool,
}

impl Round {
    pub(super) fn new(source: &'static str, label: impl Into<String>) -> Self {
        let mut keys = LEADING_KEYS.map(str::to_owned).to_vec();
        keys.extend(LatencyKey::all().map(|key| key.to_string()));
        keys.extend(TRAILING_KEYS.map(str::to_owned));
        Self {
            label: label.into(),
            source,
            figures: keys.into_iter().map(|key| (key, Value::Null)).collect(),
            notes: vec![],
            plotted: Plotted::default(),
            script: None,
        }
    }

    /// The figure named `key`, if it is known.
    pub fn get(&self, key: &str) -> Option<f64> {
        self.figures.get(key)?.as_f64()
    }

    /// The statistics of one latency, in milliseconds.
    pub fn stats(&self, latency: Latency) -> Stats {
        Stats::from_fn(|statistic| self.get(&LatencyKey { statistic, latency }.to_string()))
    }

    pub(super) fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.figures.insert(key.to_owned(), value.into());
    }

    pub(super) fn set_count(&mut self, key: &str, count: Option<f64>) {
        self.set(key, count.map(|count| count.round() as u64));
    }

    /// Sets the usual statistics of `latency` to what `value_ms` gives.
    pub(super) fn set_latency(
        &mut self,
        latency: Latency,
        mut value_ms: impl FnMut(Statistic) -> Option<f64>,
    ) {
        for statistic in Statistic::USUAL {
            self.set(
                &LatencyKey { statistic, latency }.to_string(),
                value_ms(statistic),
            );
        }
    }

    /// Clients write zeros where no request completed.
    pub(super) fn forget_latencies_of_no_request(&mut self) {
        if self.get("completed") == Some(0.0) {
            for (key, value) in &mut self.figures {
                if key.parse::<LatencyKey>().is_ok() {
                    *value = Value::Null;
                }
            }
            self.note("No request completed, so there are no latencies.");
        }
    }

    pub(super) fn note(&mut self, text: impl Into<String>) {
        self.notes.push(text.into());
    }
}

/// A request that completed, for the plots. Times are in seconds.
pub(super) fn completed_record(sent: f64, ttft: f64, e2el: f64, output_tokens: u32) -> Record {
    Record {
        sent: Nanos::from_secs(sent),
        first_token: Nanos::from_secs(sent + ttft),
        end: Nanos::from_secs(sent + e2el),
        output_tokens,
        outcome: Outcome::Length,
        ..Record::default()
    }
}
