//! What was measured over one stretch of time.

use dryserve_sim::Record;
use serde::Serialize;
use serde_json::{Map, Value};

use dryserve_reports::{Latency, LatencyKey, Statistic, Stats, Timeline};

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
    pub(super) script: Option<super::log::ScriptRow>,
}

/// What the plots of a round need besides its figures.
#[derive(Debug, Clone, Default)]
pub(super) struct Plotted {
    pub records: Vec<Record>,
    /// Its time is the sum of the steps' times.
    pub timeline: Timeline,
    pub curves: Vec<Curve>,
}

/// Values of a figure at times in seconds.
#[derive(Debug, Clone)]
pub(super) struct Curve {
    pub key: &'static str,
    pub label: String,
    pub points: Vec<(f64, f64)>,
}

impl Round {
    pub(super) fn new(source: &'static str, label: impl Into<String>) -> Self {
        let latencies = LatencyKey::all().map(|key| key.to_string());
        let [leading, trailing] =
            [&LEADING_KEYS[..], &TRAILING_KEYS].map(|keys| keys.iter().map(|&key| key.to_owned()));
        let figures = leading
            .chain(latencies)
            .chain(trailing)
            .map(|key| (key, Value::Null));
        let (label, figures) = (label.into(), figures.collect());
        Self {
            label,
            source,
            figures,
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
            let latencies = self
                .figures
                .iter_mut()
                .filter(|(key, _)| key.parse::<LatencyKey>().is_ok());
            latencies.for_each(|(_, value)| *value = Value::Null);
            self.note("No request completed, so there are no latencies.");
        }
    }

    pub(super) fn note(&mut self, text: impl Into<String>) {
        self.notes.push(text.into());
    }
}

/// `value`, unless no measurement of `name` could be that.
pub(super) fn plausible(name: &str, value: f64) -> Result<f64, String> {
    match value {
        0.0..1e15 => Ok(value),
        _ => Err(format!(
            "`{name}` is {value:?}, which no measurement can be; correct or remove it"
        )),
    }
}
