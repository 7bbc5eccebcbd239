//! Distributions, one above another on a shared logarithmic axis.

use std::ops::Range;

use super::axis::{Axis, AxisScale};
use super::canvas::Canvas;
use super::figure::Figure;
use super::legend::{Legend, LegendEntry};
use super::style::{
    Align, Colour, FONT_SIZE, INK, LINE_HEIGHT, MARGIN, MUTED, Marker, WIDTH, palette_colour,
};
use super::text_width::{shorten, text_width};
use crate::metrics::Stats;

const BINS: usize = 90;

/// One row of [`Ridges`].
#[derive(Debug, Clone)]
pub struct Distribution {
    label: String,
    stats: Stats,
    /// Values and how often each occurs. Those within 0.4% of each other are counted together.
    counts: Vec<(f64, u64)>,
}

impl Distribution {
    /// The distribution of `values`, marked with the median and p99 of `stats`. Either may be empty.
    pub fn new(label: impl Into<String>, stats: Stats, values: impl Iterator<Item = f64>) -> Self {
        // The leading bits of a float are a logarithmic bucket.
        const DROPPED_BITS: u32 = 15;
        let mut buckets = vec![0; 1 << (31 - DROPPED_BITS)];
        for value in values {
            let value = (value as f32).abs();
            if value.is_normal() {
                buckets[(value.to_bits() >> DROPPED_BITS) as usize] += 1;
            }
        }
        let mut counts = Vec::new();
        for (bucket, count) in buckets.into_iter().enumerate() {
            if count > 0 {
                let middle = f32::from_bits((2 * bucket as u32 + 1) << (DROPPED_BITS - 1));
                counts.push((f64::from(middle), count));
            }
        }
        Self {
            label: label.into(),
            stats,
            counts,
        }
    }

    fn marks(&self) -> Vec<MarkedPercentile> {
        let mut marks = Vec::new();
        if let Some(value) = self.stats.median {
            marks.push(MarkedPercentile {
                name: "p50",
                marker: Marker::Circle,
                value,
            });
        }
        if let Some(value) = self.stats.p99 {
            marks.push(MarkedPercentile {
                name: "p99",
                marker: Marker::Diamond,
                value,
            });
        }
        marks
    }

    /// Such as `p50 12 ms, p99 80 ms`.
    fn marks_text(&self, show: fn(f64) -> String) -> String {
        let mut parts = Vec::new();
        for mark in self.marks() {
            parts.push(format!("{} {}", mark.name, show(mark.value)));
        }
        parts.join(", ")
    }

    /// All that the axis must hold.
    fn values(&self) -> Vec<f64> {
        let mut values: Vec<f64> = self.counts.iter().map(|&(value, _)| value).collect();
        values.extend(self.marks().iter().map(|mark| mark.value));
        values
    }

    fn draw_histogram(
        &self,
        canvas: &mut Canvas,
        scale: &AxisScale,
        row: &Range<f64>,
        colour: Colour,
    ) {
        let (left, right) = scale.ends();
        let bin_width = (right - left) / BINS as f64;
        let mut bins = [0; BINS];
        for &(value, count) in &self.counts {
            let bin = ((scale.place(value) - left) / bin_width) as usize;
            bins[bin.min(BINS - 1)] += count;
        }
        let base = row.end;
        let tallest = bins.into_iter().max().unwrap_or(0) as f64;
        for (bin, count) in bins.into_iter().enumerate() {
            if count == 0 {
                continue;
            }
            // The rarest values still show.
            let height = ((base - row.start - 2.0) * count as f64 / tallest).max(1.5);
            let x = left + bin_width * bin as f64;
            canvas.rectangle(
                (x, base - height),
                (x + bin_width - 0.5, base),
                colour.with_opacity(0.6),
            );
        }
        canvas.line((left, base), (right, base), MUTED.with_opacity(0.4), 0.5);
    }
}

struct MarkedPercentile {
    name: &'static str,
    marker: Marker,
    value: f64,
}

/// Histograms in rows, each with its median and p99 marked and written out.
#[derive(Debug, Clone)]
pub struct Ridges {
    title: String,
    axis: Axis,
    show: fn(f64) -> String,
    rows: Vec<Distribution>,
}

impl Ridges {
    /// A plot of `rows`, in the palette's order. `show` writes a value with its unit.
    pub fn new(
        title: impl Into<String>,
        axis_label: impl Into<String>,
        show: fn(f64) -> String,
        rows: impl IntoIterator<Item = Distribution>,
    ) -> Self {
        let rows = rows.into_iter().collect();
        Self {
            title: title.into(),
            axis: Axis::log(axis_label),
            show,
            rows,
        }
    }

    /// Whether there is nothing to draw.
    pub fn is_empty(&self) -> bool {
        self.rows.iter().all(|row| row.values().is_empty())
    }

    /// Draws it, for a file called `name`.
    pub fn figure(&self, name: &str) -> Figure {
        let legend = Legend::new(vec![
            LegendEntry::of_marker("p50", Marker::Circle, MUTED),
            LegendEntry::of_marker("p99", Marker::Diamond, MUTED),
        ]);
        let scale = self
            .axis
            .scale(self.rows.iter().flat_map(Distribution::values));
        let scale = scale.across(MARGIN + 6.0, WIDTH - MARGIN - 6.0);
        let (left, right) = scale.ends();
        // Labels that would be cut get a line of their own, since they may differ anywhere.
        let is_crowded = self.rows.iter().any(|row| {
            text_width(&row.label) + 12.0 + text_width(&row.marks_text(self.show)) > right - left
        });
        let heading_height = if is_crowded {
            2.0 * LINE_HEIGHT
        } else {
            LINE_HEIGHT
        };
        let histogram_height = (232.0 / self.rows.len() as f64 - LINE_HEIGHT).clamp(44.0, 213.0);
        let top_of = |row: usize| legend.bottom + (heading_height + histogram_height) * row as f64;
        let spans: Vec<_> = (0..self.rows.len())
            .map(|row| top_of(row) + heading_height..top_of(row + 1) - 8.0)
            .collect();
        let bottom = top_of(self.rows.len()) - 8.0;

        let mut canvas = Canvas::new(&self.title, bottom);
        legend.draw(&mut canvas);
        canvas.x_axis(&scale, &self.axis.label, bottom, &spans);
        for (index, row) in self.rows.iter().enumerate() {
            let span = &spans[index];
            let colour = palette_colour(index);
            let label = shorten(&row.label, right - left, FONT_SIZE);
            let label_y = span.start - heading_height + LINE_HEIGHT / 2.0;
            canvas.text(&label, (left, label_y), Align::Left, INK);
            let marks_y = span.start - LINE_HEIGHT / 2.0;
            canvas.text(
                &row.marks_text(self.show),
                (right, marks_y),
                Align::Right,
                MUTED,
            );
            row.draw_histogram(&mut canvas, &scale, span, colour);
            for mark in row.marks() {
                if self.axis.shows(mark.value) {
                    let x = scale.place(mark.value);
                    canvas.line((x, span.start + 2.0), (x, span.end), INK, 1.0);
                    canvas.marker((x, span.end), mark.marker, colour);
                }
            }
        }
        canvas.into_figure(name)
    }
}
