//! Distributions, one above another on a shared logarithmic axis.

use plotters::style::Color;
use plotters::style::text_anchor::HPos;

use super::canvas::{
    FONT, FOOT, Header, INK, Key, LINE, MARGIN, MUTED, Marker, WIDTH, colour, fit, text_width,
};
use super::{Axis, Figure};
use crate::Stats;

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
        for value in values
            .map(|value| value as f32)
            .filter(|value| value.is_normal())
        {
            buckets[(value.abs().to_bits() >> DROPPED_BITS) as usize] += 1;
        }
        let counts = (0..)
            .zip(buckets)
            .filter(|&(_, count)| count > 0)
            .map(|(bucket, count)| {
                (
                    f32::from_bits((2 * bucket + 1) << (DROPPED_BITS - 1)).into(),
                    count,
                )
            });
        Self {
            label: label.into(),
            stats,
            counts: counts.collect(),
        }
    }

    fn marks(&self) -> impl Iterator<Item = (&'static str, Marker, f64)> {
        let marks = [
            ("p50", Marker::Circle, self.stats.median),
            ("p99", Marker::Diamond, self.stats.p99),
        ];
        marks
            .into_iter()
            .filter_map(|(name, marker, value)| Some((name, marker, value?)))
    }

    fn written(&self, show: fn(f64) -> String) -> String {
        let marks = self
            .marks()
            .map(|(name, _, value)| format!("{name} {}", show(value)));
        marks.collect::<Vec<_>>().join(", ")
    }

    fn values(&self) -> impl Iterator<Item = f64> + '_ {
        self.counts
            .iter()
            .map(|count| count.0)
            .chain(self.marks().map(|mark| mark.2))
    }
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
        self.rows.iter().all(|row| row.values().next().is_none())
    }

    /// Draws it, for a file called `name`.
    pub fn figure(&self, name: &str) -> Figure {
        let keys = [("p50", Marker::Circle), ("p99", Marker::Diamond)].map(|(label, marker)| Key {
            label: label.to_owned(),
            colour: MUTED,
            dashed: None,
            marker: Some(marker),
        });
        let header = Header::new(&self.title, keys);
        let scale = self
            .axis
            .scale(self.rows.iter().flat_map(Distribution::values));
        let scale = scale.across(MARGIN + 6.0, WIDTH - MARGIN - 6.0);
        let (left, right) = scale.ends();
        let figures: Vec<_> = self.rows.iter().map(|row| row.written(self.show)).collect();
        // Labels that would be cut get a line of their own, since they may differ anywhere.
        let crowded = self.rows.iter().zip(&figures).any(|(row, figures)| {
            text_width(&row.label) + 12.0 + text_width(figures) > right - left
        });
        let heading = if crowded { 2.0 * LINE } else { LINE };
        let pitch = heading + (232.0 / self.rows.len() as f64 - LINE).clamp(44.0, 213.0);
        let top_of = |index: usize| header.bottom + pitch * index as f64;
        let spans: Vec<_> = (0..self.rows.len())
            .map(|i| (top_of(i) + heading, top_of(i + 1) - 8.0))
            .collect();
        let bottom = top_of(self.rows.len()) - 8.0;

        header.figure(name, bottom + FOOT, |canvas| {
            canvas.x_axis(&scale, &self.axis.label, bottom, &spans);
            for (index, (row, &(top, base))) in self.rows.iter().zip(&spans).enumerate() {
                let colour = colour(index);
                let label = fit(&row.label, right - left, FONT);
                canvas.text(&label, (left, top - heading + LINE / 2.0), HPos::Left, INK);
                canvas.text(
                    &figures[index],
                    (right, top - LINE / 2.0),
                    HPos::Right,
                    MUTED,
                );

                let bin_width = (right - left) / BINS as f64;
                let mut bins = [0; BINS];
                for &(value, count) in &row.counts {
                    bins[(((scale.place(value) - left) / bin_width) as usize).min(BINS - 1)] +=
                        count;
                }
                let tallest = bins.into_iter().max().unwrap_or(0) as f64;
                for (bin, &count) in bins.iter().enumerate().filter(|(_, count)| **count > 0) {
                    // The rarest values still show.
                    let height = ((base - top - 2.0) * count as f64 / tallest).max(1.5);
                    let x = left + bin_width * bin as f64;
                    canvas.rectangle(
                        (x, base - height),
                        (x + bin_width - 0.5, base),
                        colour.mix(0.6),
                    );
                }
                canvas.line(&[(left, base), (right, base)], MUTED.mix(0.4), 0.5, false);
                for (_, marker, value) in row.marks().filter(|mark| self.axis.shows(mark.2)) {
                    let x = scale.place(value);
                    canvas.line(&[(x, top + 2.0), (x, base)], INK.into(), 1.0, false);
                    canvas.marker((x, base), marker, colour);
                }
            }
        })
    }
}
