//! The settings of `sweep`, beside those of its scenario.

use dryserve_settings::heading;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::scenario::Vary;

/// What a sweep varies.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(transform = heading("Sweep"))]
pub struct SweepOptions {
    /// A flag or a policy's option, and its values; may repeat. A value may be a range, as in
    /// `replicas=1:4`, `request_rate=5:20:5` or `max_num_seqs=8:256:x2` [default: the load]
    #[schemars(extend("value_name" = "KEY=V1,V2,..."))]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub vary: Vec<Vary>,
    /// Run each point this many times, for confidence intervals: on windows of a trace, or with
    /// seeds from --seed up [default: 1]
    #[schemars(range(min = 1, max = 1000), extend("value_name" = "N"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repeats: Option<u32>,
    /// Hold every batch of every run to the invariants, and fail at the first that breaks one
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub check: bool,
}
