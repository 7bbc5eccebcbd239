//! Metrics, plots and reports for dryserve.

mod metrics;

pub use metrics::{
    ClassSummary, Latency, LatencyKey, Sample, Slo, SloError, Statistic, Stats, Summary, Verdict,
};
