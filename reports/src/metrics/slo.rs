//! Targets on a run's latencies.

use std::fmt;
use std::str::FromStr;

use dryserve_sim::{Record, RunResult, UnknownName};
use serde::{Deserialize, Serialize};

use super::{Latency, LatencyKey, Sample, Statistic, ratio};

/// A target such as `p99_ttft_ms=1000`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Slo {
    /// The figure.
    pub key: LatencyKey,
    /// The most that it may be.
    pub limit_ms: f64,
}

/// How a run did against an [`Slo`].
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    /// The target.
    pub slo: Slo,
    /// Whether the run meets it.
    pub met: bool,
    /// The figure, with each request that did not complete taken as infinitely slow. It is `None`
    /// if those decide it (a miss), or if no request has this latency (not a miss).
    pub value_ms: Option<f64>,
}

impl Slo {
    /// Judges a run. A request that did not complete, for whatever reason, is a miss.
    pub fn evaluate(&self, result: &RunResult) -> Verdict {
        let value = match self.key.latency {
            Latency::Itl => self.pooled_value(result),
            latency => {
                let value_of = |record: &Record| match record.outcome.is_completed() {
                    true => latency.of(record),
                    false => Some(f64::INFINITY),
                };
                let mut sample = Sample::with_capacity(result.records.len());
                sample.fill(result.records.iter().filter_map(value_of));
                sample.statistic(self.key.statistic)
            }
        };
        let met = value.is_none_or(|value| value <= self.limit_ms);
        Verdict { slo: *self, met, value_ms: value.filter(|value| value.is_finite()) }
    }

    /// Requests that did not complete take their share of the pooled gaps, at the slow end.
    fn pooled_value(&self, result: &RunResult) -> Option<f64> {
        let completed = result.records.iter().filter(|record| record.outcome.is_completed());
        let share = ratio(completed.count() as f64, result.records.len() as f64)?;
        match self.key.statistic {
            Statistic::Mean if share == 1.0 => result.itl.mean_ms(),
            Statistic::Percentile(percent) if percent <= share * 100.0 => {
                result.itl.percentile_ms((percent / share).min(100.0))
            }
            _ => Some(f64::INFINITY),
        }
    }
}

/// Why a text is not an [`Slo`].
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum SloError {
    /// It has no `=`.
    #[error("`{0}` is not a target; write KEY=LIMIT, such as p99_ttft_ms=1000")]
    Form(String),
    /// Its key is not a latency's.
    #[error(transparent)]
    Key(#[from] UnknownName),
    /// Its limit is not a positive number.
    #[error("the limit `{0}` is not a positive number of milliseconds, such as 1000")]
    Limit(String),
}

impl FromStr for Slo {
    type Err = SloError;

    fn from_str(text: &str) -> Result<Self, SloError> {
        let (key, limit) = text.split_once('=').ok_or_else(|| SloError::Form(text.to_owned()))?;
        let key = key.trim().parse()?;
        match limit.trim().parse::<f64>() {
            Ok(limit_ms) if limit_ms > 0.0 && limit_ms.is_finite() => Ok(Self { key, limit_ms }),
            _ => Err(SloError::Limit(limit.to_owned())),
        }
    }
}

impl fmt::Display for Slo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.key, self.limit_ms)
    }
}

impl TryFrom<String> for Slo {
    type Error = SloError;

    fn try_from(text: String) -> Result<Self, SloError> {
        text.parse()
    }
}

impl From<Slo> for String {
    fn from(slo: Slo) -> Self {
        slo.to_string()
    }
}
