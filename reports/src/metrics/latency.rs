//! The names of latency figures, such as `p99_ttft_ms`.

use std::fmt;
use std::str::FromStr;

use dryserve_sim::{Nanos, Record, UnknownName};

/// A latency, as `vllm bench serve` defines it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Latency {
    /// Time to first token.
    Ttft,
    /// A request's time per output token after the first.
    Tpot,
    /// The gap between two outputs of a request, pooled over requests.
    Itl,
    /// End-to-end latency.
    E2el,
}

impl Latency {
    /// All four, in the order of a summary.
    pub const ALL: [Self; 4] = [Self::Ttft, Self::Tpot, Self::Itl, Self::E2el];

    /// Its name in keys.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ttft => "ttft",
            Self::Tpot => "tpot",
            Self::Itl => "itl",
            Self::E2el => "e2el",
        }
    }

    /// Its value for one request, in milliseconds. Records do not hold ITLs.
    #[inline]
    pub fn of(self, record: &Record) -> Option<f64> {
        match self {
            Self::Ttft => record.ttft().map(Nanos::as_millis),
            Self::Tpot => record.tpot_ms(),
            Self::Itl => None,
            Self::E2el => Some(record.e2el().as_millis()),
        }
    }
}

/// What is taken of a sample.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Statistic {
    /// The mean.
    Mean,
    /// A percentile, from 0 to 100.
    Percentile(f64),
}

impl Statistic {
    /// The four that a summary holds.
    pub const USUAL: [Self; 4] = [
        Self::Mean,
        Self::Percentile(50.0),
        Self::Percentile(90.0),
        Self::Percentile(99.0),
    ];

    fn parse(text: &str) -> Option<Self> {
        match text {
            "mean" => Some(Self::Mean),
            "median" => Some(Self::Percentile(50.0)),
            _ => {
                let percent = text.strip_prefix('p')?.parse().ok()?;
                (percent > 0.0 && percent <= 100.0).then_some(Self::Percentile(percent))
            }
        }
    }
}

impl fmt::Display for Statistic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Mean => f.write_str("mean"),
            Self::Percentile(50.0) => f.write_str("median"),
            Self::Percentile(percent) => write!(f, "p{percent}"),
        }
    }
}

/// A statistic of a latency. Any percentile can be named: `p99.9_ttft_ms`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct LatencyKey {
    /// The key's first part, such as `p99`.
    pub statistic: Statistic,
    /// Its second part, such as `ttft`.
    pub latency: Latency,
}

impl LatencyKey {
    /// The sixteen that a summary holds, in its order.
    pub fn all() -> impl Iterator<Item = Self> {
        let keys_of = |latency| Statistic::USUAL.map(|statistic| Self { statistic, latency });
        Latency::ALL.into_iter().flat_map(keys_of)
    }

    /// Its name in a table, such as `TTFT p99`.
    pub fn title(self) -> String {
        format!("{} {}", self.latency.name().to_uppercase(), self.statistic)
    }

    fn parse(text: &str) -> Option<Self> {
        let (statistic, name) = text.strip_suffix("_ms")?.split_once('_')?;
        let latency = Latency::ALL
            .into_iter()
            .find(|latency| latency.name() == name)?;
        Some(Self {
            statistic: Statistic::parse(statistic)?,
            latency,
        })
    }
}

impl FromStr for LatencyKey {
    type Err = UnknownName;

    fn from_str(text: &str) -> Result<Self, UnknownName> {
        Self::parse(&text.to_lowercase())
            .ok_or_else(|| UnknownName::new("latency key", text, Self::all()))
    }
}

impl fmt::Display for LatencyKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}_{}_ms", self.statistic, self.latency.name())
    }
}
