//! What a fleet runs out of first.

use dryserve_reports::Latency;
use dryserve_reports::text::{millis, percent};
use serde::Serialize;

use crate::jobs::{Diagnosis, TtftParts};
use crate::verdict::{Check, tightest};

/// A limit binds if it holds requests back for this share of the time.
const OFTEN: f64 = 0.01;
/// The host binds if GPUs wait for it for this share of the time.
const HOST_BOUND: f64 = 0.3;

/// The resource that limits a fleet.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Binding {
    /// `prefill compute`, `decode bandwidth`, `KV memory`, `host time` or `queueing`.
    pub resource: &'static str,
    /// The target that gives way first.
    pub target: String,
    /// What shows it, in a sentence.
    pub evidence: String,
}

impl Binding {
    /// Reads a run at or just past its fleet's limit.
    pub(super) fn of(
        run: &Diagnosis,
        preemptions: u64,
        checks: &[Check],
        has_two_pools: bool,
    ) -> Self {
        let Diagnosis {
            prefill,
            decode,
            host,
            kv_full,
            batch_full,
            ..
        } = *run;
        let target = tightest(checks).map_or("Queue", |check| &check.name);
        let TtftParts {
            front_end_ms,
            queue_ms,
            prefill_ms,
        } = run.slowest_ttft;
        let slowest = format!(
            "the slowest 1% of requests wait {} behind other prompts, and their own prompts take {}",
            millis(queue_ms),
            millis(prefill_ms)
        );
        let time = format!(
            "the GPUs spend {} of their busy time on prompts and {} on decoding",
            percent(prefill),
            percent(decode)
        );
        let latency = tightest(checks).and_then(Check::latency);
        let is_ttft = latency == Some(Latency::Ttft);
        let stalls = prefill > decode || target.starts_with("ITL p") && prefill > OFTEN;
        let (resource, evidence) = if kv_full > OFTEN && kv_full >= batch_full {
            (
                "KV memory",
                format!(
                    "requests wait for KV pages {} of the time, with {preemptions} preemptions",
                    percent(kv_full)
                ),
            )
        } else if host > HOST_BOUND {
            (
                "host time",
                format!(
                    "the GPUs wait for the host for {} of each step",
                    percent(host)
                ),
            )
        } else if batch_full > OFTEN {
            (
                "queueing",
                format!(
                    "requests wait for a place under the sequence limit {} of the time",
                    percent(batch_full)
                ),
            )
        } else if is_ttft && front_end_ms > queue_ms.max(prefill_ms) {
            (
                "host time",
                format!(
                    "the slowest 1% of requests spend {} in the API server",
                    millis(front_end_ms)
                ),
            )
        } else if is_ttft {
            (
                if queue_ms > prefill_ms {
                    "queueing"
                } else {
                    "prefill compute"
                },
                slowest,
            )
        } else if has_two_pools && latency.is_none() {
            ("prefill compute", slowest)
        } else if stalls && !has_two_pools {
            (
                "prefill compute",
                format!("prompts hold up the requests that are decoding: {time}"),
            )
        } else {
            ("decode bandwidth", time)
        };
        Self {
            resource,
            target: target.to_owned(),
            evidence,
        }
    }
}
