//! The texts that divide a log into rounds, for both its reader and its writer.

/// What a client prints when a round starts.
pub(crate) const ROUND_MARK: &str = "Starting main benchmark run";
/// The title of its block of figures.
pub(crate) const SUMMARY_MARK: &str = "Serving Benchmark Result";
/// What a simulated log says of itself. A real engine's times include its sleep.
pub(crate) const NO_SLEEP_MARK: &str = "Simulated benchmark: no step time includes sleep";
