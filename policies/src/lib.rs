//! Scheduling policies for dryserve: one module for each engine or idea, and the routers.
//!
//! A policy is named by a [`PolicySpec`] such as `vllm:max_num_seqs=256`. Its [`PolicyDef`] reads
//! that into a [`Blueprint`], which builds a scheduler for each replica. `docs/write-a-policy.md`
//! shows how to add one from another crate.

mod batcher;
mod engines;
mod queue;
mod registry;
mod research;
pub mod routers;
mod setup;

pub use batcher::Batcher;
pub use engines::esurge::buckets as esurge_buckets;
pub use engines::vllm::Paged;
pub use queue::Queue;
pub use registry::{Blueprint, Configured, FastForwarding, PolicyDef, Registry, Resources};
pub use setup::{
    Context, EngineOptions, Kind, PolicySpec, Setting, Setup, SetupError, Switch, Traffic,
};
