//! A dry run for LLM serving: simulate schedulers, check them, and plan capacity.
//!
//! A [`Scenario`] has the command line's flags as its fields, and the library can do all that the
//! command line does.
//!
//! ```
//! use dryserve::{Registry, Scenario};
//!
//! let scenario = Scenario::from_args(["--num-prompts=100", "--policy=vllm", "--policy=sglang"])?;
//! for run in dryserve::compare(&scenario, &Registry::default())? {
//!     assert_eq!(run.summary.completed, 100);
//!     println!("{}: p99 TTFT {:?} ms", run.label, run.summary.p99_ttft_ms);
//! }
//! # Ok::<(), dryserve::Error>(())
//! ```

pub mod case;
pub mod check;
pub mod cli;
mod compare;
pub mod emit;
mod error;
mod fleet;
mod input;
pub mod inspect;
pub mod jobs;
mod load;
mod memory;
pub mod plan;
mod run;
mod scenario;
pub mod sweep;
pub mod validate;
pub mod verdict;

pub use compare::{Comparison, compare, run};
pub use dryserve_policies::Registry;
pub use error::Error;
pub use fleet::{Fleet, FleetOptions, Slowdown};
pub use load::{Load, LoadForm};
pub use run::{Run, Usage};
pub use scenario::{Price, Scenario, from_keys};
pub use {
    dryserve_calibrate as calibrate, dryserve_cost as cost, dryserve_policies as policies,
    dryserve_reports as reports, dryserve_sim as sim, dryserve_workloads as workloads,
};
