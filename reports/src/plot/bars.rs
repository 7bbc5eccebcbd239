//! Horizontal bars.

use plotters::style::text_anchor::HPos;

use super::canvas::{
    FONT, FOOT, Header, INK, Key, LINE, MARGIN, Marker, WIDTH, colour, fit, text_width,
};
use super::{Axis, Figure};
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
    /// Each bar's label, and the colour and the value of each of its parts.
    bars: Vec<(String, Vec<(usize, f64)>)>,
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
        self.bars.push((label.into(), vec![(colour, value)]));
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
        self.bars
            .push((label.into(), parts.into_iter().enumerate().collect()));
        self
    }

    /// Draws it, for a file called `name`.
    pub fn figure(&self, name: &str) -> Figure {
        let key = |(index, label): (usize, &String)| {
            let marker = Some(Marker::Square);
            Key {
                label: label.clone(),
                colour: colour(index),
                dashed: None,
                marker,
            }
        };
        let header = Header::new(&self.title, self.parts.iter().enumerate().map(key));
        let totals: Vec<f64> = self
            .bars
            .iter()
            .map(|(_, parts)| parts.iter().map(|part| part.1).sum())
            .collect();
        let scale = self.axis.scale(totals.iter().copied());
        let show = if scale.is_percent() { percent } else { number };

        let label_width = self
            .bars
            .iter()
            .map(|bar| text_width(&bar.0))
            .fold(0.0, f64::max);
        let total_width = totals
            .iter()
            .map(|&total| text_width(&show(total)))
            .fold(0.0, f64::max);
        let (indent, above) = if label_width > WIDEST_BESIDE {
            (0.0, LINE)
        } else {
            (label_width + 10.0, 0.0)
        };
        let scale = scale.across(MARGIN + indent, WIDTH - MARGIN - total_width - 6.0);
        let pitch = above + THICKNESS + 12.0;
        let top_of = |index: usize| header.bottom + pitch * index as f64;
        let bottom = top_of(self.bars.len());
        let spans: Vec<_> = (0..self.bars.len())
            .map(|i| (top_of(i) + above, top_of(i + 1)))
            .collect();

        header.figure(name, bottom + FOOT, |canvas| {
            canvas.x_axis(&scale, &self.axis.label, bottom, &spans);
            let (left, _) = scale.ends();
            let place = |value| {
                if self.axis.shows(value) {
                    scale.place(value)
                } else {
                    left
                }
            };
            for (((label, parts), &total), &(top, _)) in self.bars.iter().zip(&totals).zip(&spans) {
                let (top, middle) = (top + 2.0, top + 2.0 + THICKNESS / 2.0);
                let mut sum = 0.0;
                for &(index, value) in parts.iter().filter(|part| part.1.is_finite()) {
                    let (from, to) = ((place(sum), top), (place(sum + value), top + THICKNESS));
                    canvas.rectangle(from, to, colour(index).into());
                    sum += value;
                }
                let end = place(sum).max(place(0.0));
                canvas.text(&show(total), (end + 6.0, middle), HPos::Left, INK);
                if above > 0.0 {
                    let label = fit(label, WIDTH - MARGIN - left, FONT);
                    canvas.text(&label, (left, top - LINE / 2.0 - 1.0), HPos::Left, INK);
                } else {
                    canvas.text(label, (left - 10.0, middle), HPos::Right, INK);
                }
            }
        })
    }
}
