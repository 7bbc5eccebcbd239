//! What a fleet runs out of first.

use dryserve_reports::Latency;
use dryserve_reports::text::{millis, percent};
use serde::Serialize;

use crate::jobs::{Diagnosis, Figures};
use crate::verdict::{Check, tightest};

/// A limit binds if it holds requests back for this share of the time.
const BINDING_SHARE: f64 = 0.01;
/// The host binds if GPUs wait for it for this share of the time.
const HOST_BOUND_SHARE: f64 = 0.3;

/// The resource that limits a fleet.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Binding {
    /// `prefill compute`, `decode bandwidth`, `KV memory`, `host time` or `queueing`.
    pub resource: &'static str,
    /// The name of the check that gives way first.
    pub target: String,
    /// What shows it, as a clause.
    pub evidence: String,
}

impl Binding {
    /// Reads a diagnosed run at or just past its fleet's limit.
    pub(super) fn of(run: &Figures, is_disaggregated: bool) -> Self {
        let diagnosis = run.diagnosis.clone().unwrap_or_default();
        let check = tightest(&run.judgement.checks);
        let target = check.map_or("Queue", |check| &check.name);
        let latency = check.and_then(Check::latency);
        let binding = |resource, evidence| Self {
            resource,
            target: target.to_owned(),
            evidence,
        };

        if diagnosis.kv_full > BINDING_SHARE && diagnosis.kv_full >= diagnosis.batch_full {
            let evidence = format!(
                "requests wait for room in the KV cache {} of the time, with {} preemptions",
                percent(diagnosis.kv_full),
                run.summary.preemptions
            );
            return binding("KV memory", evidence);
        }
        if diagnosis.host > HOST_BOUND_SHARE {
            let share = percent(diagnosis.host);
            return binding(
                "host time",
                format!("the GPUs wait for the host for {share} of each step"),
            );
        }
        if diagnosis.batch_full > BINDING_SHARE {
            let share = percent(diagnosis.batch_full);
            let evidence =
                format!("requests wait for a place under the sequence limit {share} of the time");
            return binding("queueing", evidence);
        }

        let slowest = diagnosis.slowest_ttft;
        if latency == Some(Latency::Ttft) {
            if slowest.front_end_ms > slowest.queue_ms.max(slowest.prefill_ms) {
                let time = millis(slowest.front_end_ms);
                let evidence = format!("the slowest 1% of requests spend {time} in the API server");
                return binding("host time", evidence);
            }
            let waits_longer = slowest.queue_ms > slowest.prefill_ms;
            let resource = if waits_longer {
                "queueing"
            } else {
                "prefill compute"
            };
            return binding(resource, slowest_requests(&diagnosis));
        }
        if is_disaggregated && latency.is_none() {
            return binding("prefill compute", slowest_requests(&diagnosis));
        }

        // Even a little prefill decides the tail of the gaps between tokens.
        let sets_itl_tail = target.starts_with("ITL p") && diagnosis.prefill > BINDING_SHARE;
        let prefill_stalls_decodes = diagnosis.prefill > diagnosis.decode || sets_itl_tail;
        if prefill_stalls_decodes && !is_disaggregated {
            let evidence = format!(
                "prefill holds up the requests that are decoding: {}",
                busy_time(&diagnosis)
            );
            return binding("prefill compute", evidence);
        }
        binding("decode bandwidth", busy_time(&diagnosis))
    }
}

fn slowest_requests(diagnosis: &Diagnosis) -> String {
    format!(
        "the slowest 1% of requests wait {} behind other prompts, and their own prefill takes {}",
        millis(diagnosis.slowest_ttft.queue_ms),
        millis(diagnosis.slowest_ttft.prefill_ms)
    )
}

fn busy_time(diagnosis: &Diagnosis) -> String {
    format!(
        "the GPUs spend {} of their busy time on prefill and {} on decoding",
        percent(diagnosis.prefill),
        percent(diagnosis.decode)
    )
}
