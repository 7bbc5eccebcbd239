//! Engines' logs, counters and benchmark results.
//!
//! [`read`] takes in what real engines and benchmark clients write. [`write`](mod@write) makes a
//! simulated run look like them, for the tools that read those formats.

mod marks;
pub mod read;
pub mod write;
