//! The price of a step, from tables that are built once for a deployment.

mod breakdown;
mod forward;
mod pricing;

pub use breakdown::Breakdown;
pub use pricing::StepModel;
