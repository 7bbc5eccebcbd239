//! Targets on a run's latencies.

use std::fmt;
use std::str::FromStr;

use dryserve_sim::{Histogram, Record, UnknownName};
use serde::{Deserialize, Serialize};

use super::latency::{Latency, LatencyKey, Statistic};
use super::ratio::ratio;
use super::sample::Sample;

/// A target such as `p99_ttft_ms=1000`.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Slo {
    /// The figure that it limits, such as `p99_ttft_ms`.
    pub key: LatencyKey,
    /// The most that it may be.
    pub limit_ms: f64,
}

impl Slo {
    /// The figure that it limits, over some requests. A request given as `None` was not served, and
    /// counts as infinitely slow. `itl` has the gaps between their outputs.
    ///
    /// The figure is `None` if no request has this latency.
    pub fn value_ms<'a>(
        &self,
        requests: impl Iterator<Item = Option<&'a Record>>,
        itl: &Histogram,
    ) -> Option<f64> {
        let latency = self.key.latency;
        if latency == Latency::Itl {
            return self.pooled_value_ms(requests, itl);
        }
        let value_of = |request: Option<&Record>| match request {
            Some(record) => latency.of(record),
            None => Some(f64::INFINITY),
        };
        Sample::default()
            .fill(requests.filter_map(value_of))
            .statistic(self.key.statistic)
    }

    /// Requests that were not served take their share of the pooled gaps, at the slow end.
    fn pooled_value_ms<'a>(
        &self,
        requests: impl Iterator<Item = Option<&'a Record>>,
        itl: &Histogram,
    ) -> Option<f64> {
        let mut all = 0.0;
        let mut served = 0.0;
        for request in requests {
            all += 1.0;
            served += f64::from(request.is_some());
        }
        let share = ratio(served, all)?;
        match self.key.statistic {
            Statistic::Mean if share == 1.0 => itl.mean_ms(),
            Statistic::Percentile(percent) if percent <= share * 100.0 => {
                itl.percentile_ms((percent / share).min(100.0))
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
        let (key, limit) = text
            .split_once('=')
            .ok_or_else(|| SloError::Form(text.to_owned()))?;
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
