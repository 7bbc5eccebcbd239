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
//! assert!(chart.figure("ttft-against-load").svg().contains("target"));
//! ```

mod axis;
mod bars;
mod canvas;
mod chart;
mod ridges;
mod series;

pub use axis::Axis;
pub use bars::Bars;
pub use canvas::Marker;
pub use chart::Chart;
pub use ridges::{Distribution, Ridges};
pub use series::Series;

use crate::OutFile;

/// A finished plot.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Figure {
    /// Its file's name, without the extension.
    pub name: String,
    /// Its title, which the drawing shows too.
    pub title: String,
    /// How to read it. A page shows this underneath.
    pub caption: String,
    svg: String,
}

impl Figure {
    /// With a sentence on how to read it.
    pub fn caption(self, caption: impl Into<String>) -> Self {
        Self {
            caption: caption.into(),
            ..self
        }
    }

    /// The drawing.
    pub fn svg(&self) -> &str {
        &self.svg
    }

    /// The drawing as a file.
    pub fn file(&self) -> OutFile {
        OutFile::new(format!("{}.svg", self.name), self.svg.as_str())
    }
}

/// A chart of labelled lines of values at times in seconds, unless no line has a value.
///
/// Each line has the colour of its position, even if an earlier one is empty and left out.
pub fn over_time<L: Into<String>>(
    name: &str,
    title: &str,
    y: Axis,
    lines: Vec<(L, Vec<(f64, f64)>)>,
) -> Option<Figure> {
    let points = || lines.iter().flat_map(|(_, points)| points);
    points().find(|(_, value)| value.is_finite())?;
    let (unit, seconds) = match points().map(|point| point.0).fold(0.0, f64::max) {
        ..600.0 => ("s", 1.0),
        ..18_000.0 => ("min", 60.0),
        _ => ("h", 3600.0),
    };
    let series = lines
        .into_iter()
        .enumerate()
        .filter_map(|(index, (label, points))| {
            points.iter().find(|(_, value)| value.is_finite())?;
            let points = points.into_iter().map(|(at, value)| (at / seconds, value));
            Some(Series::line(label, points).colour(index))
        });
    let x = Axis::linear(format!("Time ({unit})")).tight();
    Some(Chart::new(title, x, y).all_series(series).figure(name))
}
