//! Writing a run in the formats of real engines and clients, for the tools that read those.

mod bench;
mod export;
mod perfetto;
mod prometheus;
mod scheduler_output;
mod trtllm;
mod vllm_metrics;

pub use bench::{BenchJson, BenchSettings};
pub use export::{Export, Finished};
pub use perfetto::Perfetto;
pub use prometheus::Prometheus;
pub use scheduler_output::SchedulerOutputs;
pub use trtllm::TrtllmLog;
