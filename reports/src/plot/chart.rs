//! Lines, steps and points on two axes.

use super::axis::{Axis, AxisScale};
use super::canvas::Canvas;
use super::figure::Figure;
use super::legend::{Legend, LegendEntry};
use super::series::Series;
use super::style::{
    Align, FONT_SIZE, GRID, INK, LineStyle, MARGIN, MUTED, Marker, Position, WIDTH,
};
use super::text_width::{shorten, text_width};

const PLOT_HEIGHT: f64 = 220.0;

/// Series on two axes, with a legend.
#[derive(Debug, Clone)]
pub struct Chart {
    title: String,
    x: Axis,
    y: Axis,
    series: Vec<Series>,
    rules: Vec<ReferenceLine>,
    labels: Vec<((f64, f64), String)>,
    marker_keys: Vec<LegendEntry>,
}

/// A dashed line across the plot.
#[derive(Debug, Clone)]
struct ReferenceLine {
    value: f64,
    label: String,
    horizontal: bool,
}

impl Chart {
    /// A chart with no series yet.
    pub fn new(title: impl Into<String>, x: Axis, y: Axis) -> Self {
        Self {
            title: title.into(),
            x,
            y,
            series: Vec::new(),
            rules: Vec::new(),
            labels: Vec::new(),
            marker_keys: Vec::new(),
        }
    }

    /// With one more series, drawn over the others.
    pub fn series(mut self, mut series: Series) -> Self {
        if series.colour.is_none() {
            let last_used = self.series.iter().filter_map(|other| other.colour).max();
            series.colour = Some(last_used.map_or(0, |index| index + 1));
        }
        self.series.push(series);
        self
    }

    /// With all of these series.
    pub fn all_series(mut self, series: impl IntoIterator<Item = Series>) -> Self {
        for one in series {
            self = self.series(one);
        }
        self
    }

    /// With a dashed line at the height `y`, such as a target.
    pub fn horizontal_rule(mut self, y: f64, label: impl Into<String>) -> Self {
        self.rules.push(ReferenceLine {
            value: y,
            label: label.into(),
            horizontal: true,
        });
        self
    }

    /// With a dashed line at `x`.
    pub fn vertical_rule(mut self, x: f64, label: impl Into<String>) -> Self {
        self.rules.push(ReferenceLine {
            value: x,
            label: label.into(),
            horizontal: false,
        });
        self
    }

    /// With `text` beside a point. It is left out if earlier labels leave no room.
    pub fn label(mut self, point: (f64, f64), text: impl Into<String>) -> Self {
        self.labels.push((point, text.into()));
        self
    }

    /// With a legend entry that says what a shape means in every colour.
    pub fn marker_key(mut self, marker: Marker, label: impl Into<String>) -> Self {
        self.marker_keys
            .push(LegendEntry::of_marker(label, marker, MUTED));
        self
    }

    /// Draws it, for a file called `name`.
    pub fn figure(&self, name: &str) -> Figure {
        let mut entries: Vec<_> = self.series.iter().map(Series::legend_entry).collect();
        entries.extend_from_slice(&self.marker_keys);
        let legend = Legend::new(entries);
        let top = legend.bottom + 4.0;
        let bottom = top + PLOT_HEIGHT;
        let (x_scale, y_scale) = self.fit_axes(top, bottom);
        let (left, right) = x_scale.ends();

        let mut canvas = Canvas::new(&self.title, bottom);
        legend.draw(&mut canvas);
        for (y, text) in y_scale.ticks() {
            canvas.line((left, y), (right, y), GRID, 1.0);
            canvas.text(&text, (left - 8.0, y), Align::Right, MUTED);
        }
        let y_label = shorten(&self.y.label, PLOT_HEIGHT + 20.0, FONT_SIZE);
        canvas.vertical_text(&y_label, (MARGIN + 6.0, (top + bottom) / 2.0));
        let plot_rows = top..bottom;
        canvas.x_axis(&x_scale, &self.x.label, bottom, &[plot_rows]);

        let place = |(x, y)| {
            self.shows((x, y))
                .then(|| (x_scale.place(x), y_scale.place(y)))
        };
        for series in &self.series {
            series.draw(&mut canvas, place);
        }

        let mut labels = LabelPlacer {
            within: TextBox {
                left,
                top: top - 8.0,
                right,
                bottom,
            },
            taken: Vec::new(),
        };
        for rule in &self.rules {
            let ends = if rule.horizontal && self.y.shows(rule.value) {
                let y = y_scale.place(rule.value);
                [(left, y), (right, y)]
            } else if !rule.horizontal && self.x.shows(rule.value) {
                let x = x_scale.place(rule.value);
                [(x, top), (x, bottom)]
            } else {
                continue;
            };
            canvas.path(ends.to_vec(), INK.with_opacity(0.7), 1.0, LineStyle::Dashed);
            labels.draw(&mut canvas, &rule.label, &ends);
        }
        for (point, text) in &self.labels {
            if let Some(anchor) = place(*point) {
                labels.draw(&mut canvas, text, &[anchor]);
            }
        }
        canvas.into_figure(name)
    }

    fn shows(&self, (x, y): (f64, f64)) -> bool {
        self.x.shows(x) && self.y.shows(y)
    }

    /// Scales for x and y that hold every point, error bar and reference line.
    fn fit_axes(&self, top: f64, bottom: f64) -> (AxisScale, AxisScale) {
        let mut points = Vec::new();
        for series in &self.series {
            points.extend_from_slice(&series.points);
            for bar in &series.error_bars {
                points.push((bar.x, bar.low));
                points.push((bar.x, bar.high));
            }
        }
        points.retain(|&point| self.shows(point));
        let (mut xs, mut ys): (Vec<f64>, Vec<f64>) = points.into_iter().unzip();
        for rule in &self.rules {
            if rule.horizontal {
                ys.push(rule.value);
            } else {
                xs.push(rule.value);
            }
        }
        let y_scale = self.y.scale(ys).between(bottom, top);
        let left = MARGIN + 28.0 + y_scale.widest_label();
        let x_scale = self.x.scale(xs).across(left, WIDTH - MARGIN);
        (x_scale, y_scale)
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
    let all_points = lines.iter().flat_map(|(_, points)| points);
    let last_time_s = all_points.map(|&(time_s, _)| time_s).fold(0.0, f64::max);
    let (unit, unit_s) = match last_time_s {
        ..600.0 => ("s", 1.0),
        ..18_000.0 => ("min", 60.0),
        _ => ("h", 3600.0),
    };
    let x = Axis::linear(format!("Time ({unit})")).tight();
    let mut chart = Chart::new(title, x, y);
    for (index, (label, points)) in lines.into_iter().enumerate() {
        if points.iter().any(|(_, value)| value.is_finite()) {
            let points = points
                .into_iter()
                .map(|(time_s, value)| (time_s / unit_s, value));
            chart = chart.series(Series::line(label, points).colour(index));
        }
    }
    if chart.series.is_empty() {
        return None;
    }
    Some(chart.figure(name))
}

#[derive(Clone, Copy)]
struct TextBox {
    left: f64,
    top: f64,
    right: f64,
    bottom: f64,
}

impl TextBox {
    fn contains(self, other: Self) -> bool {
        self.left <= other.left
            && other.right <= self.right
            && self.top <= other.top
            && other.bottom <= self.bottom
    }

    fn is_clear_of(self, other: Self) -> bool {
        self.right < other.left
            || other.right < self.left
            || self.bottom < other.top
            || other.bottom < self.top
    }
}

/// Finds room for text inside a plot, so that no two labels overlap.
struct LabelPlacer {
    within: TextBox,
    taken: Vec<TextBox>,
}

impl LabelPlacer {
    /// Writes `text` at the first free place around any of `anchors`, if there is one.
    fn draw(&mut self, canvas: &mut Canvas, text: &str, anchors: &[Position]) {
        let text = shorten(text, WIDTH / 2.0, FONT_SIZE);
        if let Some(free) = self.find_room(text_width(&text), anchors) {
            let middle = (free.top + free.bottom) / 2.0;
            canvas.text(&text, (free.left, middle), Align::Left, INK);
            self.taken.push(free);
        }
    }

    fn find_room(&self, width: f64, anchors: &[Position]) -> Option<TextBox> {
        let height = FONT_SIZE + 3.0;
        // Just above, just below, and then a line further each way.
        for y_offset in [-height - 2.0, 2.0, -2.0 * height - 2.0, height + 2.0] {
            for x_offset in [7.0, -width - 7.0] {
                for (x, y) in anchors {
                    let left = x + x_offset;
                    let top = y + y_offset;
                    let candidate = TextBox {
                        left,
                        top,
                        right: left + width,
                        bottom: top + height,
                    };
                    let is_free = self.taken.iter().all(|&taken| candidate.is_clear_of(taken));
                    if is_free && self.within.contains(candidate) {
                        return Some(candidate);
                    }
                }
            }
        }
        None
    }
}
