//! What a benchmark result says of the client that sent its requests.

/// The load settings that a benchmark's result records.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct RecordedClient {
    pub(crate) request_rate: Option<f64>,
    pub(crate) burstiness: Option<f64>,
    pub(crate) max_concurrency: Option<u32>,
    /// Whether a ramp set the rate, whatever `request_rate` says.
    pub(crate) is_ramp: bool,
}

impl RecordedClient {
    /// Whether it sent each request as soon as one of its clients was free.
    pub(crate) fn is_closed_loop(self) -> bool {
        self.request_rate == Some(f64::INFINITY) && self.max_concurrency.is_some() && !self.is_ramp
    }
}
