//! Scheduling ideas that no engine ships, one file each. They run on vLLM's engine.

pub(crate) mod deadline;
pub(crate) mod fair;
pub(crate) mod sjf;
