//! The deterministic event simulator at the core of dryserve.

mod cost;
mod facts;
mod histogram;
mod names;
mod observer;
mod output;
pub mod random;
mod result;
mod text;
mod time;
mod workload;

pub use cost::{BatchShape, Chunk, CostModel, FrontEnd, StepTime};
pub use facts::{
    DraftMethod, EngineFacts, Graphs, KvRule, Platform, Runtime, Speculation, Version,
};
pub use histogram::Histogram;
pub use names::UnknownName;
pub use observer::{Arrival, Detail, Emitted, Launch, Observer, Update};
pub use output::{Load, PageId, Phase, Remap, Scheduled, SchedulerOutput, Slot};
pub use result::{Outcome, Record, Rejection, RunResult, Totals};
pub use text::{Corpus, SegmentId, Text};
pub use time::Nanos;
pub use workload::{Class, MAX_TOKENS, Request, RequestId, Script, Workload};
