//! The deterministic event simulator at the core of dryserve.

mod acceptance;
pub mod check;
mod cost;
mod engine;
mod error;
mod facts;
pub mod fast_forward;
mod histogram;
mod invariant;
pub mod kv;
mod names;
mod observer;
mod output;
mod policy;
pub mod quantile;
pub mod random;
mod result;
mod router;
mod scheduler;
mod text;
mod time;
mod workload;

pub use cost::{BatchShape, Chunk, CostModel, FrontEnd, StepTime};
pub use engine::{
    Autoscaler, Clock, Engine, MAX_REPLICAS, PrefillPool, Sample, Sampler, Simulation,
};
pub use error::{Fault, RunError};
pub use facts::{
    DraftMethod, EngineFacts, Graphs, KvRule, Offloading, Platform, Runtime, RuntimeFeatures,
    Speculation, Version,
};
use fast_forward::CatchUp;
pub use histogram::Histogram;
pub use invariant::Invariant;
pub use names::UnknownName;
pub use observer::{Arrival, Detail, Emitted, Launch, Observer, Update};
use output::GroupedDecodes;
pub use output::{KvCopy, Load, PageId, Phase, Remap, Scheduled, SchedulerOutput, Slot};
pub use policy::{
    Coordinator, FewestRequests, Hit, Policy, PolicyScheduler, Proposal, RankLoad, Routing,
    Sequence, Status, Step, remove_slot,
};
pub use result::{Outcome, Record, Rejection, RunResult, Totals};
pub use router::{ReplicaLoad, RoundRobin, Routed, Router};
pub use scheduler::{NewRequest, PagesAside, Pass, Scheduler};
pub use text::{Corpus, Path, SegmentId, Text};
pub use time::Nanos;
pub use workload::{Class, MAX_TOKENS, Request, RequestId, Script, Workload};
