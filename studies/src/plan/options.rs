//! The flags of `plan`, beside those of its scenario.

use serde::Serialize;

use crate::sweep::Vary;
use crate::verdict::parse_share;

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
    /// The fleet must hold with steps that take this much longer than predicted, such as 0.1 or
    /// 10%; 0 drops this margin [default: the cost model's measured error]
    #[arg(long, value_name = "SHARE", value_parser = parse_share)]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model_error: Option<f64>,
    /// Hold every batch of every run to the invariants, and fail at the first that breaks one
    #[arg(long)]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub check: bool,
}
