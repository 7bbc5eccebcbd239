//! Plots as SVG, drawn with plotters and without any font files.
//!
//! A plot lays itself out around its text, so that nothing overlaps or is clipped, and thins its
//! points to what can be seen, so that it stays small.
//!
//! ```
//! use dryserve_reports::plot::{Axis, Chart, Series};
//!
//! let chart = Chart::new("TTFT against load", Axis::linear("Requests/s"), Axis::log("TTFT (ms)"))
//!     .series(Series::line("vllm", [(1.0, 40.0), (8.0, 95.0), (16.0, 900.0)]).with_markers())
//!     .horizontal_rule(500.0, "target");
//! let figure = chart.figure("ttft-against-load");
//! assert_eq!(figure.svg().contains("target"), cfg!(feature = "plots"));
//! ```

mod axis;
mod bars;
mod canvas;
mod chart;
mod figure;
mod legend;
mod ridges;
mod series;
mod style;
#[cfg(feature = "plots")]
mod svg;
mod text_width;

pub use axis::Axis;
pub use bars::Bars;
pub use chart::{Chart, over_time};
pub use figure::Figure;
pub use ridges::{Distribution, Ridges};
pub use series::Series;
pub use style::Marker;
