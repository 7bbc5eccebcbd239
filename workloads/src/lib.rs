//! Load generators and trace readers for dryserve.
//!
//! [`WorkloadOptions`] describes the load, and builds it:
//!
//! ```
//! use dryserve_workloads::WorkloadOptions;
//!
//! let options =
//!     WorkloadOptions { num_prompts: Some(50), request_rate: Some(5.0), ..Default::default() };
//! let requests = options.build(0)?.workload.requests;
//! assert_eq!(requests[49].arrival.as_secs(), 10.0);
//! # Ok::<(), dryserve_workloads::Error>(())
//! ```

mod arrivals;
mod built;
mod case;
mod class;
mod csv_row;
mod csv_table;
mod edit;
mod error;
mod input;
pub mod limits;
mod load;
mod mix;
mod number;
mod options;
mod part;
mod pattern;
pub mod strategies;
mod sustained;
mod synthetic;
mod trace;

pub use built::BuiltWorkload;
pub use case::{Case, CaseRequest};
pub use class::ClassSpec;
pub use csv_table::{CsvHeader, CsvTable};
pub use error::Error;
pub use input::open_text;
pub use number::TimeUnit;
pub use options::{RampStrategy, WorkloadOptions};
pub use part::{MIN_WINDOW_REQUESTS, TracePart};
pub use sustained::{Course, Pace};
pub use trace::{LengthStats, TraceFacts, is_trace, trace_format};
