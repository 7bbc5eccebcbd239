//! One set of points in a chart.

use std::collections::BTreeSet;

use plotters::style::Color;

use super::canvas::{COLOURS, Canvas, Key, Marker, Point, colour};

/// The most markers that a series draws.
const MOST_MARKERS: usize = 1500;

/// Points and how to draw them. A point that is not finite breaks a line.
#[derive(Debug, Clone)]
pub struct Series {
    label: String,
    pub(super) points: Vec<(f64, f64)>,
    pub(super) colour: Option<usize>,
    joined: bool,
    dashed: bool,
    marker: Option<Marker>,
    /// The x, the low and the high of each error bar.
    pub(super) intervals: Vec<(f64, f64, f64)>,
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
            intervals: Vec::new(),
        }
    }

    /// Values that each hold until the next point.
    pub fn step(label: impl Into<String>, points: impl IntoIterator<Item = (f64, f64)>) -> Self {
        let mut held = None;
        let corners = |(x, y)| {
            held.replace(y)
                .map(|held| (x, held))
                .into_iter()
                .chain([(x, y)])
        };
        Self::line(label, points.into_iter().flat_map(corners))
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
        Self {
            intervals: intervals.into_iter().collect(),
            ..self
        }
    }

    pub(super) fn key(&self) -> Key {
        let index = self.colour.unwrap_or(0);
        // Once the colours repeat, dashes tell lines apart.
        let dashed = self
            .joined
            .then_some(self.dashed || index / COLOURS % 2 == 1);
        Key {
            label: self.label.clone(),
            colour: colour(index),
            dashed,
            marker: self.marker,
        }
    }

    /// Draws it with each point where `place` puts it.
    pub(super) fn draw(&self, canvas: &Canvas<'_>, place: impl Fn((f64, f64)) -> Option<Point>) {
        let Key { colour, dashed, .. } = self.key();
        for &(x, low, high) in &self.intervals {
            if let (Some(low), Some(high)) = (place((x, low)), place((x, high))) {
                canvas.line(&[low, high], colour.mix(0.6), 1.5, false);
            }
        }
        let placed: Vec<_> = self.points.iter().copied().map(place).collect();
        if let Some(dashed) = dashed {
            for stretch in placed.split(Option::is_none) {
                match envelope(stretch.iter().flatten().copied())[..] {
                    [] => {}
                    [(x, y)] => {
                        canvas.line(&[(x - 1.0, y), (x + 1.0, y)], colour.into(), 2.0, false)
                    }
                    ref points => canvas.line(points, colour.mix(0.9), 1.5, dashed),
                }
            }
        }
        if let Some(marker) = self.marker {
            let points = spaced(placed.into_iter().flatten().collect());
            points
                .into_iter()
                .for_each(|point| canvas.marker(point, marker, colour));
        }
    }
}

/// A line that looks the same: of the points within one unit of x, the outer and the extreme ones.
fn envelope(points: impl Iterator<Item = Point>) -> Vec<Point> {
    let points: Vec<Point> = points.collect();
    let columns = points.chunk_by(|a, b| a.0 as i32 == b.0 as i32);
    let outline = |column: &[Point]| {
        let by_height = |a: &usize, b: &usize| column[*a].1.total_cmp(&column[*b].1);
        let (top, bottom) = (
            (0..column.len()).min_by(by_height),
            (0..column.len()).max_by(by_height),
        );
        let kept: BTreeSet<_> = [0, column.len() - 1]
            .into_iter()
            .chain(top)
            .chain(bottom)
            .collect();
        kept.into_iter()
            .map(|index| column[index])
            .collect::<Vec<_>>()
    };
    columns.flat_map(outline).collect()
}

/// One point from each cell of the finest grid that leaves few enough, so that outliers stay.
fn spaced(mut points: Vec<Point>) -> Vec<Point> {
    let mut cell = 1.0;
    while points.len() > MOST_MARKERS {
        let mut taken = BTreeSet::new();
        points.retain(|(x, y)| taken.insert(((x / cell) as i32, (y / cell) as i32)));
        cell *= 1.5;
    }
    points
}
