//! Lines, steps and points on two axes.

use plotters::style::Color;
use plotters::style::text_anchor::HPos;

use super::canvas::{
    Canvas, FONT, FOOT, GRID, Header, INK, Key, MARGIN, MUTED, Marker, Point, WIDTH, fit,
    text_width,
};
use super::{Axis, Figure, Series};

const PLOT_HEIGHT: f64 = 220.0;

/// Series on two axes, with a legend.
#[derive(Debug, Clone)]
pub struct Chart {
    title: String,
    x: Axis,
    y: Axis,
    series: Vec<Series>,
    rules: Vec<Rule>,
    labels: Vec<((f64, f64), String)>,
    marker_keys: Vec<Key>,
}

/// A reference line across the plot.
#[derive(Debug, Clone)]
struct Rule {
    value: f64,
    label: String,
    horizontal: bool,
}

impl Chart {
    /// A chart with no series yet.
    pub fn new(title: impl Into<String>, x: Axis, y: Axis) -> Self {
        let (series, rules, labels, marker_keys) = Default::default();
        Self {
            title: title.into(),
            x,
            y,
            series,
            rules,
            labels,
            marker_keys,
        }
    }

    /// With one more series, drawn over the others.
    pub fn series(mut self, mut series: Series) -> Self {
        let unused = self
            .series
            .iter()
            .filter_map(|series| Some(series.colour? + 1))
            .max();
        series.colour = series.colour.or(unused).or(Some(0));
        self.series.push(series);
        self
    }

    /// With all of these series.
    pub fn all_series(self, series: impl IntoIterator<Item = Series>) -> Self {
        series.into_iter().fold(self, Self::series)
    }

    /// With a dashed line at the height `y`, such as a target.
    pub fn horizontal_rule(mut self, y: f64, label: impl Into<String>) -> Self {
        self.rules.push(Rule {
            value: y,
            label: label.into(),
            horizontal: true,
        });
        self
    }

    /// With a dashed line at `x`.
    pub fn vertical_rule(mut self, x: f64, label: impl Into<String>) -> Self {
        self.rules.push(Rule {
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
        let key = Key {
            label: label.into(),
            colour: MUTED,
            dashed: None,
            marker: Some(marker),
        };
        self.marker_keys.push(key);
        self
    }

    /// Draws it, for a file called `name`.
    pub fn figure(&self, name: &str) -> Figure {
        let keys = self
            .series
            .iter()
            .map(Series::key)
            .chain(self.marker_keys.iter().cloned());
        let header = Header::new(&self.title, keys);
        let (top, bottom) = (header.bottom + 4.0, header.bottom + 4.0 + PLOT_HEIGHT);
        let y = self
            .y
            .scale(self.points().map(|(_, y)| y).chain(self.rule_values(true)));
        let y = y.between(bottom, top);
        let x = self
            .x
            .scale(self.points().map(|(x, _)| x).chain(self.rule_values(false)));
        let x = x.across(MARGIN + 28.0 + y.widest_label(), WIDTH - MARGIN);
        let (left, right) = x.ends();
        let place = |point| {
            self.shows(point)
                .then(|| (x.place(point.0), y.place(point.1)))
        };

        header.figure(name, bottom + FOOT, |canvas| {
            for (y, text) in y.ticks() {
                canvas.line(&[(left, y), (right, y)], GRID.into(), 1.0, false);
                canvas.text(&text, (left - 8.0, y), HPos::Right, MUTED);
            }
            let y_label = fit(&self.y.label, PLOT_HEIGHT + 20.0, FONT);
            canvas.upright_text(&y_label, (MARGIN + 6.0, (top + bottom) / 2.0));
            canvas.x_axis(&x, &self.x.label, bottom, &[(top, bottom)]);
            self.series
                .iter()
                .for_each(|series| series.draw(canvas, place));

            let mut labels = Labels {
                within: [(left, top - 8.0), (right, bottom)],
                taken: vec![],
            };
            for Rule {
                value,
                label,
                horizontal,
            } in &self.rules
            {
                let ends = match horizontal {
                    true if self.y.shows(*value) => [left, right].map(|x| (x, y.place(*value))),
                    false if self.x.shows(*value) => [top, bottom].map(|y| (x.place(*value), y)),
                    _ => continue,
                };
                canvas.line(&ends, INK.mix(0.7), 1.0, true);
                labels.draw(canvas, label, &ends);
            }
            for (point, text) in &self.labels {
                labels.draw(canvas, text, place(*point).as_slice());
            }
        })
    }

    fn shows(&self, (x, y): (f64, f64)) -> bool {
        self.x.shows(x) && self.y.shows(y)
    }

    /// All that the axes must hold.
    fn points(&self) -> impl Iterator<Item = (f64, f64)> + '_ {
        let points = self.series.iter().flat_map(|series| {
            let ends = series
                .intervals
                .iter()
                .flat_map(|&(x, low, high)| [(x, low), (x, high)]);
            series.points.iter().copied().chain(ends)
        });
        points.filter(|&point| self.shows(point))
    }

    fn rule_values(&self, horizontal: bool) -> impl Iterator<Item = f64> + '_ {
        self.rules
            .iter()
            .filter(move |rule| rule.horizontal == horizontal)
            .map(|rule| rule.value)
    }
}

/// The text inside a plot. A box is its top left and bottom right corners.
struct Labels {
    within: [Point; 2],
    taken: Vec<[Point; 2]>,
}

impl Labels {
    /// Writes `text` at the first free place around any of `anchors`.
    fn draw(&mut self, canvas: &Canvas<'_>, text: &str, anchors: &[Point]) {
        let text = fit(text, WIDTH / 2.0, FONT);
        let (width, height) = (text_width(&text), FONT + 3.0);
        let offsets = [-height - 2.0, 2.0, -2.0 * height - 2.0, height + 2.0]
            .into_iter()
            .flat_map(|down| [(7.0, down), (-width - 7.0, down)]);
        let mut boxes = offsets.flat_map(|(right, down)| {
            let corners = anchors.iter().map(move |(x, y)| (x + right, y + down));
            corners.map(|(x, y)| [(x, y), (x + width, y + height)])
        });
        if let Some([from, to]) = boxes.find(|&candidate| self.is_free(candidate)) {
            canvas.text(&text, (from.0, (from.1 + to.1) / 2.0), HPos::Left, INK);
            self.taken.push([from, to]);
        }
    }

    fn is_free(&self, [from, to]: [Point; 2]) -> bool {
        let [least, most] = self.within;
        let apart = |[a, b]: &[Point; 2]| to.0 < a.0 || b.0 < from.0 || to.1 < a.1 || b.1 < from.1;
        (least.0 <= from.0 && to.0 <= most.0 && least.1 <= from.1 && to.1 <= most.1)
            && self.taken.iter().all(apart)
    }
}
