//! Python classes as policies, and the objects that they are handed.

mod batcher;
mod class;
mod engine;
mod lent_step;
mod option;
mod policy;
mod register;
mod sequence;
mod step;
mod vllm;

pub use batcher::PyBatcher;
pub use class::{ClassDefinition, HostedClass};
pub use engine::PyEngine;
pub use lent_step::PySequence;
pub use step::PyStep;
