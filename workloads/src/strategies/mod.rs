//! Proptest strategies for cases that stress a scheduler.

mod large;
mod small;

pub use large::large_cases;
pub use small::{Trials, cases, limits, requests};
