//! The flags of `plan`, beside those of its scenario.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;

use crate::sweep::Vary;

/// What a plan searches, and what it asks.
#[derive(Debug, Clone, Default, PartialEq, clap::Args, Serialize)]
#[group(id = "plan-options")]
#[command(next_help_heading = "Plan")]
pub struct Options {
    /// The GPU types to try. If there are none: the scenario's, or those with prices, or `h100`.
    #[arg(skip)]
    #[serde(rename = "gpu", skip_serializing_if = "Vec::is_empty")]
    pub gpus: Vec<String>,
    /// Find the highest rate that the given fleet sustains, rather than a fleet
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub max_rate: bool,
    /// The share of a class's requests that must meet the class's own targets (goodput), for all
    /// classes or for one; may repeat [default: 0.99]
    #[arg(long, value_name = "[CLASS=]SHARE")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub attainment: Vec<Attainment>,
    /// Try these values of a flag or a policy's option, such as `quantization=bf16,fp8`, in place
    /// of the usual ones; may repeat
    #[arg(long, value_name = "KEY=V1,V2,...")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub vary: Vec<Vary>,
    /// Try only one pool, or only separate prefill and decode pools [default: both]
    #[arg(long, value_name = "1|2", value_parser = clap::value_parser!(u8).range(1..=2))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pools: Option<u8>,
    /// The most GPUs in a fleet [default: 1024]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=65_535))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_gpus: Option<u32>,
    /// Simulate every cheaper fleet, even where a larger one of its kind has missed
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub exhaustive: bool,
    /// See whether the answer survives steps that take this much longer than predicted, such as
    /// 0.1 or 10% [default: the cost model's measured error]
    #[arg(long, value_name = "SHARE", value_parser = share)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model_error: Option<f64>,
}

/// The value of `--attainment`.
#[derive(Debug, Clone, PartialEq)]
pub struct Attainment {
    /// The class, or `None` for all.
    pub class: Option<String>,
    /// The share of its requests, above 0 and at most 1.
    pub share: f64,
}

/// Reads `0.95` or `95%`.
fn share(text: &str) -> Result<f64, String> {
    let text = text.trim();
    let (number, whole) = text.strip_suffix('%').map_or((text, 1.0), |percent| (percent, 100.0));
    let share = number.trim().parse::<f64>().map(|number| number / whole);
    share.ok().filter(|&share| share > 0.0 && share <= 1.0).ok_or_else(|| {
        format!("`{text}` is not a share above 0 and at most 1; write it as 0.95 or 95%")
    })
}

impl FromStr for Attainment {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (class, value) =
            text.rsplit_once('=').map_or((None, text), |(class, value)| (Some(class), value));
        Ok(Self { class: class.map(|class| class.trim().to_owned()), share: share(value)? })
    }
}

impl fmt::Display for Attainment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.class.iter().try_for_each(|class| write!(f, "{class}="))?;
        write!(f, "{}", self.share)
    }
}

impl Serialize for Attainment {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
