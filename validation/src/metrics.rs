//! The metrics of a run that are both measured and predicted.

use serde::{Serialize, Serializer};

/// A metric that is both measured and predicted.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ScoredMetric {
    /// Mean time per output token, in milliseconds.
    Tpot,
    /// Mean time to first token, in milliseconds.
    Ttft,
    /// Mean end-to-end latency, in milliseconds.
    E2e,
    /// Output tokens a second.
    Throughput,
}

impl ScoredMetric {
    /// Every metric, in the order of tables.
    pub const ALL: [Self; 4] = [Self::Tpot, Self::Ttft, Self::E2e, Self::Throughput];

    /// Its column in a points file.
    pub fn key(self) -> &'static str {
        match self {
            Self::Tpot => "tpot_mean_ms",
            Self::Ttft => "ttft_mean_ms",
            Self::E2e => "e2e_mean_ms",
            Self::Throughput => "output_tok_s",
        }
    }

    /// Its heading in tables.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tpot => "Mean TPOT",
            Self::Ttft => "Mean TTFT",
            Self::E2e => "Mean E2E",
            Self::Throughput => "Throughput",
        }
    }
}

/// A number for each metric, where it is known: a measurement, a prediction or an error.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct MetricValues([Option<f64>; ScoredMetric::ALL.len()]);

impl MetricValues {
    /// Asks `value` for each metric.
    pub(crate) fn from_fn(value: impl FnMut(ScoredMetric) -> Option<f64>) -> Self {
        Self(ScoredMetric::ALL.map(value))
    }

    /// `value` for one metric, and nothing for the others.
    pub(crate) fn only(metric: ScoredMetric, value: Option<f64>) -> Self {
        let mut values = Self::default();
        values.set(metric, value);
        values
    }

    /// The number for `metric`, or `None` if it is unknown.
    pub fn get(&self, metric: ScoredMetric) -> Option<f64> {
        self.0[metric as usize]
    }

    pub(crate) fn set(&mut self, metric: ScoredMetric, value: Option<f64>) {
        self.0[metric as usize] = value;
    }

    /// Whether no metric is known.
    pub fn is_empty(&self) -> bool {
        self.0.iter().all(Option::is_none)
    }

    /// The mean of each metric over those of `all` that have it.
    pub(crate) fn mean(all: &[Self]) -> Self {
        Self::from_fn(|metric| mean(all.iter().filter_map(|values| values.get(metric))))
    }

    /// How far each value is from `measured`, as an absolute percentage.
    pub fn errors_pct(&self, measured: &Self) -> Self {
        Self::from_fn(|metric| {
            let ratio = self.get(metric)? / measured.get(metric)?;
            Some(100.0 * (ratio - 1.0).abs())
        })
    }
}

impl Serialize for MetricValues {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(ScoredMetric::ALL.map(|metric| (metric.key(), self.get(metric))))
    }
}

/// `None` if there are no values.
pub(crate) fn mean(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut sum = 0.0;
    let mut count = 0.0;
    for value in values {
        sum += value;
        count += 1.0;
    }
    (count > 0.0).then_some(sum / count)
}
