//! The result of building a workload.

use dryserve_sim::Workload;

/// A workload, with what a report should say about it.
#[derive(Debug, Clone, Default)]
pub struct BuiltWorkload {
    /// The requests, in order of arrival; a follow-up comes after the turn that it waits for.
    pub workload: Workload,
    /// What the user should know, such as rows that were left out.
    pub notes: Vec<String>,
    /// The settings that made it, with defaults and what was found in the trace.
    pub settings: Vec<(String, String)>,
    /// Whether another seed gives other arrivals, lengths, prefixes or classes.
    pub is_random: bool,
    /// Whether any of it is a trace whose arrivals were not drawn, so that no seed changes them.
    pub replays_trace: bool,
    /// If it has traces, how many windows of a useful size `--trace-part` can cut from each.
    pub trace_windows: Option<u32>,
    /// The `max_tokens` that was assumed for a trace whose rows declare none. Of several, the largest.
    pub assumed_max_tokens: Option<u32>,
    /// The `--request-rate` that was given, assumed or found in the trace. A class's own is not here.
    pub request_rate: Option<f64>,
    /// Likewise the `--burstiness`.
    pub burstiness: Option<f64>,
}
