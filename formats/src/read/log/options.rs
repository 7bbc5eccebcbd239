//! The options of the log reader.

use dryserve_settings::heading;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How to read a TensorRT-LLM log.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(transform = heading("TensorRT-LLM logs"))]
pub struct LogOptions {
    /// The ranks that the log should have; a note says if it has more or fewer [default: those found]
    #[schemars(range(min = 1), extend("value_name" = "N"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_rank: Option<u32>,
    /// Which line has a batch's time [default: as the log's times show]
    #[schemars(extend("value_name" = "LINE"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step_time: Option<StepTimeLine>,
    /// Count the sleep in the first step after a quiet spell, rather than estimate and leave it out
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub keep_idle: bool,
}

/// The line of a TensorRT-LLM log that has a batch's time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum StepTimeLine {
    /// Its own, as without the overlap scheduler
    SameLine,
    /// The next one, as with the overlap scheduler
    NextLine,
}
