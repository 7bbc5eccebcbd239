//! Horizontal bars.

use super::axis::{Axis, AxisScale};
use super::canvas::Canvas;
use super::figure::Figure;
use super::legend::{Legend, LegendEntry};
use super::style::{Align, FONT_SIZE, INK, LINE_HEIGHT, MARGIN, Marker, WIDTH, palette_colour};
use super::text_width::{shorten, text_width};
use crate::text::{number, percent};

const THICKNESS: f64 = 20.0;
/// A wider label than this goes above its bar instead of beside it, and so do all the others.
const WIDEST_BESIDE: f64 = 170.0;

/// Labelled horizontal bars, plain or stacked, each with its total at its end.
#[derive(Debug, Clone)]
pub struct Bars {
    title: String,
    axis: Axis,
    parts: Vec<String>,
    bars: Vec<Bar>,
}

#[derive(Debug, Clone)]
struct Bar {
    label: String,
    /// The palette's colour for the first part. Each later part takes the next.
    first_colour: usize,
    parts: Vec<f64>,
}

impl Bar {
    fn total(&self) -> f64 {
        self.parts.iter().sum()
    }
}

impl Bars {
    /// A plot with no bars yet.
    pub fn new(title: impl Into<String>, axis: Axis) -> Self {
        Self {
            title: title.into(),
            axis,
            parts: Vec::new(),
            bars: Vec::new(),
        }
    }

    /// With one more bar, in the palette's colour with the number `colour`.
    pub fn bar(mut self, label: impl Into<String>, value: f64, colour: usize) -> Self {
        self.bars.push(Bar {
            label: label.into(),
            first_colour: colour,
            parts: vec![value],
        });
        self
    }

    /// With these names in the legend for the parts of [stacked](Self::stack) bars.
    pub fn parts(self, names: impl IntoIterator<Item: Into<String>>) -> Self {
        Self {
            parts: names.into_iter().map(Into::into).collect(),
            ..self
        }
    }

    /// With one more bar, made of one value for each of the [parts](Self::parts).
    pub fn stack(mut self, label: impl Into<String>, parts: impl IntoIterator<Item = f64>) -> Self {
        self.bars.push(Bar {
            label: label.into(),
            first_colour: 0,
            parts: parts.into_iter().collect(),
        });
        self
    }

    /// Draws it, for a file called `name`.
    pub fn figure(&self, name: &str) -> Figure {
        let mut entries = Vec::new();
        for (index, part) in self.parts.iter().enumerate() {
            entries.push(LegendEntry::of_marker(
                part,
                Marker::Square,
                palette_colour(index),
            ));
        }
        let legend = Legend::new(entries);
        let scale = self.axis.scale(self.bars.iter().map(Bar::total));
        let show = if scale.is_percent() { percent } else { number };

        let mut label_width: f64 = 0.0;
        let mut total_width: f64 = 0.0;
        for bar in &self.bars {
            label_width = label_width.max(text_width(&bar.label));
            total_width = total_width.max(text_width(&show(bar.total())));
        }
        let labels_above = label_width > WIDEST_BESIDE;
        let indent = if labels_above {
            0.0
        } else {
            label_width + 10.0
        };
        let label_height = if labels_above { LINE_HEIGHT } else { 0.0 };
        let scale = scale.across(MARGIN + indent, WIDTH - MARGIN - total_width - 6.0);
        let (left, _) = scale.ends();
        let row_height = label_height + THICKNESS + 12.0;
        let top_of = |row: usize| legend.bottom + row_height * row as f64;
        let bottom = top_of(self.bars.len());
        let rows: Vec<_> = (0..self.bars.len())
            .map(|row| top_of(row) + label_height..top_of(row + 1))
            .collect();

        let mut canvas = Canvas::new(&self.title, bottom);
        legend.draw(&mut canvas);
        canvas.x_axis(&scale, &self.axis.label, bottom, &rows);
        for (bar, row) in self.bars.iter().zip(&rows) {
            let top = row.start + 2.0;
            let middle = top + THICKNESS / 2.0;
            let end = self.draw_parts(&mut canvas, bar, &scale, top);
            canvas.text(&show(bar.total()), (end + 6.0, middle), Align::Left, INK);
            if labels_above {
                let label = shorten(&bar.label, WIDTH - MARGIN - left, FONT_SIZE);
                canvas.text(
                    &label,
                    (left, top - LINE_HEIGHT / 2.0 - 1.0),
                    Align::Left,
                    INK,
                );
            } else {
                canvas.text(&bar.label, (left - 10.0, middle), Align::Right, INK);
            }
        }
        canvas.into_figure(name)
    }

    /// Returns the x at which the bar ends.
    fn draw_parts(&self, canvas: &mut Canvas, bar: &Bar, scale: &AxisScale, top: f64) -> f64 {
        let (left, _) = scale.ends();
        let x_of = |value| {
            if self.axis.shows(value) {
                scale.place(value)
            } else {
                left
            }
        };
        let mut sum = 0.0;
        for (index, &value) in bar.parts.iter().enumerate() {
            if value.is_finite() {
                let colour = palette_colour(bar.first_colour + index);
                canvas.rectangle(
                    (x_of(sum), top),
                    (x_of(sum + value), top + THICKNESS),
                    colour,
                );
                sum += value;
            }
        }
        x_of(sum).max(x_of(0.0))
    }
}
