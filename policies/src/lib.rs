//! Scheduling policies for dryserve: one module for each engine or idea, and the routers.
//!
//! A policy is named by a [`PolicySpec`] such as `vllm:max_num_seqs=256`. Its [`PolicyDef`] reads
//! that into a [`Blueprint`], which builds a scheduler for each replica. `docs/write-a-policy.md`
//! shows how to add one from another crate.

mod batcher;
mod deadline;
mod esurge;
mod fair;
mod padded;
mod queue;
mod registry;
pub mod routers;
mod setup;
mod sglang;
mod sjf;
mod trtllm;
mod vllm;

pub use batcher::Batcher;
pub use esurge::buckets as esurge_buckets;
pub use queue::Queue;
pub use registry::{Blueprint, Configured, FastForwarding, PolicyDef, Registry, Resources};
pub use setup::{
    Context, EngineOptions, Kind, PolicySpec, Setting, Setup, SetupError, Switch, Traffic,
};
pub use vllm::Paged;
