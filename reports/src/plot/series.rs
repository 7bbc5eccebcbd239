//! One set of points in a chart.

use std::collections::BTreeSet;

use super::canvas::Canvas;
use super::legend::LegendEntry;
use super::style::{LineStyle, Marker, PALETTE, Position, palette_colour};

/// The most markers that a series draws.
const MAX_MARKERS: usize = 1500;

/// Points and how to draw them. A point that is not finite breaks a line.
#[derive(Debug, Clone)]
pub struct Series {
    label: String,
    pub(super) points: Vec<(f64, f64)>,
    pub(super) colour: Option<usize>,
    joined: bool,
    dashed: bool,
    marker: Option<Marker>,
    pub(super) error_bars: Vec<ErrorBar>,
}

#[derive(Debug, Clone, Copy)]
pub(super) struct ErrorBar {
    pub x: f64,
    pub low: f64,
    pub high: f64,
}

impl Series {
    /// Points joined in their order. A series with an empty label stays out of the legend.
    pub fn line(label: impl Into<String>, points: impl IntoIterator<Item = (f64, f64)>) -> Self {
        Self {
            label: label.into(),
            points: points.into_iter().collect(),
            colour: None,
            joined: true,
            dashed: false,
            marker: None,
            error_bars: Vec::new(),
        }
    }

    /// Values that each hold until the next point.
    pub fn step(label: impl Into<String>, points: impl IntoIterator<Item = (f64, f64)>) -> Self {
        let mut corners = Vec::new();
        for (x, y) in points {
            if let Some(&(_, previous_y)) = corners.last() {
                corners.push((x, previous_y));
            }
            corners.push((x, y));
        }
        Self::line(label, corners)
    }

    /// Points on their own.
    pub fn scatter(label: impl Into<String>, points: impl IntoIterator<Item = (f64, f64)>) -> Self {
        Self {
            joined: false,
            ..Self::line(label, points).with_markers()
        }
    }

    /// In the palette's colour with this number, rather than the next unused one.
    pub fn colour(self, index: usize) -> Self {
        Self {
            colour: Some(index),
            ..self
        }
    }

    /// With a dashed line.
    pub fn dashed(self) -> Self {
        Self {
            dashed: true,
            ..self
        }
    }

    /// With a disc on each point.
    pub fn with_markers(self) -> Self {
        self.marker(Marker::Circle)
    }

    /// With this shape on each point.
    pub fn marker(self, marker: Marker) -> Self {
        Self {
            marker: Some(marker),
            ..self
        }
    }

    /// With vertical error bars, each given as its x, its low and its high.
    pub fn intervals(self, intervals: impl IntoIterator<Item = (f64, f64, f64)>) -> Self {
        let bars = intervals
            .into_iter()
            .map(|(x, low, high)| ErrorBar { x, low, high });
        Self {
            error_bars: bars.collect(),
            ..self
        }
    }

    pub(super) fn legend_entry(&self) -> LegendEntry {
        let index = self.colour.unwrap_or(0);
        // Once the colours repeat, dashes tell lines apart.
        let repeats_colour = index / PALETTE.len() % 2 == 1;
        let style = if self.dashed || repeats_colour {
            LineStyle::Dashed
        } else {
            LineStyle::Solid
        };
        LegendEntry {
            label: self.label.clone(),
            colour: palette_colour(index),
            line: self.joined.then_some(style),
            marker: self.marker,
        }
    }

    /// Draws it with each point where `place` puts it. A point with no place breaks the line.
    pub(super) fn draw(&self, canvas: &mut Canvas, place: impl Fn((f64, f64)) -> Option<Position>) {
        let LegendEntry { colour, line, .. } = self.legend_entry();
        for bar in &self.error_bars {
            if let Some(low) = place((bar.x, bar.low))
                && let Some(high) = place((bar.x, bar.high))
            {
                canvas.line(low, high, colour.with_opacity(0.6), 1.5);
            }
        }
        let placed: Vec<_> = self.points.iter().copied().map(place).collect();
        if let Some(style) = line {
            for unbroken in placed.split(Option::is_none) {
                let points: Vec<Position> = unbroken.iter().flatten().copied().collect();
                match points[..] {
                    [] => {}
                    [(x, y)] => canvas.line((x - 1.0, y), (x + 1.0, y), colour, 2.0),
                    _ => canvas.path(thin_line(&points), colour.with_opacity(0.9), 1.5, style),
                }
            }
        }
        if let Some(marker) = self.marker {
            for point in thin_markers(placed.into_iter().flatten().collect()) {
                canvas.marker(point, marker, colour);
            }
        }
    }
}

/// A line that looks the same: in each column of pixels, its first, last, top and bottom points.
fn thin_line(points: &[Position]) -> Vec<Position> {
    let mut thinned = Vec::new();
    for column in points.chunk_by(|(a, _), (b, _)| *a as i32 == *b as i32) {
        let by_y = |a: &usize, b: &usize| column[*a].1.total_cmp(&column[*b].1);
        let mut kept = BTreeSet::from([0, column.len() - 1]);
        kept.extend((0..column.len()).min_by(by_y));
        kept.extend((0..column.len()).max_by(by_y));
        thinned.extend(kept.into_iter().map(|index| column[index]));
    }
    thinned
}

/// One point from each cell of the finest grid that leaves few enough, so that outliers stay.
fn thin_markers(mut points: Vec<Position>) -> Vec<Position> {
    let mut cell = 1.0;
    while points.len() > MAX_MARKERS {
        let mut taken = BTreeSet::new();
        points.retain(|(x, y)| taken.insert(((x / cell) as i32, (y / cell) as i32)));
        cell *= 1.5;
    }
    points
}
