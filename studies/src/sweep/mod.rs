//! Any settings varied over a grid, with repeats and confidence intervals.
//!
//! ```
//! use dryserve_studies::sweep::{SweepOptions, sweep};
//! use dryserve_studies::{Registry, Scenario, jobs::Local};
//!
//! let scenario = Scenario::from_args(["--num-prompts=50"])?;
//! let vary = vec!["request_rate=5,10".parse().unwrap()];
//! let options = SweepOptions { vary, repeats: Some(3), ..SweepOptions::default() };
//! let sweep = sweep(&scenario, &options, &Local::new(&Registry::default()))?;
//! assert!(sweep.points[1].interval("p99_ttft_ms").unwrap().ci95.is_some());
//! # Ok::<(), dryserve_studies::Error>(())
//! ```

mod csv_files;
mod interval;
mod journal;
mod noise;
mod options;
mod repeats;
mod report;
mod results;
mod run_grid;
pub(crate) mod vary;

pub use interval::Interval;
pub use journal::Journal;
pub use noise::{Noise, PairedDifference};
pub use options::SweepOptions;
pub use repeats::RepeatsOver;
pub(crate) use repeats::{is_random, reseeded};
pub(crate) use report::{pareto, with_target};
pub use results::{Point, Sweep, SweepRun};
pub use run_grid::sweep;
pub use vary::Vary;
