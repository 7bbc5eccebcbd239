//! Reading traces.
//!
//! The first columns or keys choose a [`format`](mod@format) and a [`layout`]. The [`delimited`],
//! [`json`] or [`vllm_bench`] reader then streams [`row`]s, which [`block_size`] completes and
//! [`assemble`] turns into requests. Rows that count requests pass through [`buckets`] first. Last,
//! [`outliers`] and [`ticks`] adjust the times. [`read`](mod@read) joins these steps.

mod assemble;
mod block_size;
mod buckets;
mod calendar;
mod client;
mod delimited;
mod facts;
mod format;
mod json;
mod json_stream;
mod layout;
mod line_template;
mod names;
mod outliers;
mod prefixes;
mod read;
mod row;
mod ticks;
mod vllm_bench;

pub use facts::{LengthStats, TraceFacts};
pub(crate) use outliers::assume_max_tokens;
pub(crate) use read::{Trace, read};
pub use read::{is_trace, trace_format};
