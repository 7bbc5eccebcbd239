//! Metrics, plots and reports for dryserve.
