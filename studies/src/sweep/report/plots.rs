//! A sweep's plots: each figure against one setting, and latencies against throughput.

use std::cmp::Ordering;

use dryserve_reports::Slo;
use dryserve_reports::plot::{Axis, Bars, Chart, Figure, Marker, Series};

use super::figures::{
    CTX_PHASE_RATIO, MEDIAN_TPOT, MEDIAN_TTFT, P99_TPOT, P99_TTFT, ShownFigure, THROUGHPUT,
};
use crate::sweep::interval::Interval;
use crate::sweep::results::{Point, Sweep};

/// The settings that are a load, which go on a plot's x axis before any other.
const LOAD_KEYS: [&str; 3] = ["request_rate", "rate_scale", "max_concurrency"];
const PLOTTED: [ShownFigure; 6] = [
    P99_TTFT,
    MEDIAN_TTFT,
    P99_TPOT,
    MEDIAN_TPOT,
    THROUGHPUT,
    CTX_PHASE_RATIO,
];
/// The latencies that are also plotted against throughput.
const FRONTIERS: [ShownFigure; 2] = [P99_TTFT, P99_TPOT];
const FRONTIER_PREFIX: &str = "frontier-";
/// A plot with more lines or bars than this cannot be read.
const MAX_LINES: usize = 12;
const MAX_BARS: usize = 24;
/// An axis is logarithmic if its largest value is more than this many times its smallest.
const LOG_AXIS_SPAN: f64 = 20.0;

/// The points that differ only in the setting along the x axis, in its order.
struct PointSeries<'a> {
    label: String,
    points: Vec<&'a Point>,
}

/// The files that [`all`] may give.
pub(super) fn file_names() -> Vec<String> {
    let plots = PLOTTED.map(|figure| plot_name("", figure));
    let frontiers = FRONTIERS.map(|figure| plot_name(FRONTIER_PREFIX, figure));
    let names = plots.into_iter().chain(frontiers);
    names.map(|name| name + ".svg").collect()
}

/// Lines if a setting with numbers varies, and otherwise bars.
pub(super) fn all(sweep: &Sweep) -> Vec<Figure> {
    let x_axis = x_axis(sweep);
    let mut series = series_along(sweep, x_axis);
    let limit = if x_axis.is_some() {
        MAX_LINES
    } else {
        MAX_BARS
    };
    let mut caption = String::new();
    if series.len() > limit {
        caption = format!("Only the first {limit} are shown. The table has all.");
        series.truncate(limit);
    }

    let is_measured = |figure: &ShownFigure| {
        let mut runs = sweep.all_runs();
        runs.any(|run| run.number(figure.key).is_some())
    };
    let mut plots = Vec::new();
    for figure in PLOTTED.into_iter().filter(is_measured) {
        let plot = match x_axis {
            Some(x_axis) => line_plot(sweep, figure, x_axis, &series),
            None => bar_plot(figure, &series),
        };
        plots.push(plot.caption(&caption));
    }
    series.truncate(MAX_LINES);
    for figure in FRONTIERS.into_iter().filter(is_measured) {
        plots.push(frontier_plot(sweep, figure, &series));
    }
    plots
}

/// The index of the setting along the bottom: a load, or else the last with mostly numbers.
fn x_axis(sweep: &Sweep) -> Option<usize> {
    let is_plottable = |&index: &usize| {
        let numbers = numbers_on(sweep, index).count();
        sweep.axes[index].values.len() > 1 && 2 * numbers > sweep.points.len()
    };
    (0..sweep.axes.len())
        .filter(is_plottable)
        .max_by_key(|&index| LOAD_KEYS.contains(&sweep.axes[index].key.as_str()))
}

fn numbers_on(sweep: &Sweep, axis: usize) -> impl Iterator<Item = f64> {
    let points = sweep.points.iter();
    points.filter_map(move |point| number_on(point, axis))
}

fn number_on(point: &Point, axis: usize) -> Option<f64> {
    let number: f64 = point.values[axis].as_ref()?.parse().ok()?;
    number.is_finite().then_some(number)
}

/// It stops at one more series than any plot can show.
fn series_along(sweep: &Sweep, x_axis: Option<usize>) -> Vec<PointSeries<'_>> {
    let mut all: Vec<PointSeries<'_>> = Vec::new();
    for point in sweep.points_that_ran() {
        let label = sweep.label(point, x_axis);
        if let Some(series) = all.iter_mut().find(|series| series.label == label) {
            series.points.push(point);
        } else if all.len() <= MAX_BARS {
            let points = vec![point];
            all.push(PointSeries { label, points });
        }
    }
    if let Some(x_axis) = x_axis {
        let x = |point: &Point| number_on(point, x_axis).unwrap_or(f64::INFINITY);
        for series in &mut all {
            series.points.sort_by(|a, b| x(a).total_cmp(&x(b)));
        }
    }
    all
}

fn line_plot(
    sweep: &Sweep,
    figure: ShownFigure,
    x_axis: usize,
    series: &[PointSeries<'_>],
) -> Figure {
    let x_key = &sweep.axes[x_axis].key;
    let chart = Chart::new(
        format!("{} against {x_key}", figure.title),
        axis_for(x_key, numbers_on(sweep, x_axis)),
        y_axis(sweep, figure),
    );
    let chart = with_lines(chart, series, |point| number_on(point, x_axis), figure);
    with_target(chart, &sweep.scenario.slo, figure.key).figure(&plot_name("", figure))
}

fn bar_plot(figure: ShownFigure, series: &[PointSeries<'_>]) -> Figure {
    let axis = if figure == CTX_PHASE_RATIO {
        Axis::percent(figure.axis_label)
    } else {
        Axis::linear(figure.axis_label)
    };
    let mut bars = Bars::new(figure.title, axis);
    for (colour, PointSeries { label, points }) in series.iter().enumerate() {
        let Some(mean) = mean_of(points[0], figure) else {
            continue;
        };
        let flaws = points[0].flaws();
        let mut label = label.clone();
        if !flaws.is_empty() {
            label += &format!(" ({})", flaws.join(", "));
        }
        bars = bars.bar(label, mean, colour);
    }
    bars.figure(&plot_name("", figure))
}

fn frontier_plot(sweep: &Sweep, latency: ShownFigure, series: &[PointSeries<'_>]) -> Figure {
    let throughput = |point: &Point| mean_of(point, THROUGHPUT);
    let mut chart = Chart::new(
        format!("Throughput and {}", latency.title),
        Axis::linear(THROUGHPUT.axis_label).without_zero(),
        y_axis(sweep, latency),
    );
    chart = with_lines(chart, series, throughput, latency);
    if series.len() > 1 {
        let sound = sweep.points.iter().filter(|point| point.flaws().is_empty());
        let placed = sound.filter_map(|point| Some((throughput(point)?, mean_of(point, latency)?)));
        let frontier = pareto(placed, |a, b| b.total_cmp(a));
        chart = chart.series(Series::line("frontier", frontier).dashed());
    }
    with_target(chart, &sweep.scenario.slo, latency.key)
        .figure(&plot_name(FRONTIER_PREFIX, latency))
        .caption(
            "Lower and further right is better. The frontier leaves out crossed points, and no \
             other point beats it on both.",
        )
}

/// `chart` with a line for each series, and a cross on each point that has a flaw.
fn with_lines(
    mut chart: Chart,
    series: &[PointSeries<'_>],
    x_of: impl Fn(&Point) -> Option<f64>,
    figure: ShownFigure,
) -> Chart {
    let mut has_crosses = false;
    for (colour, PointSeries { label, points }) in series.iter().enumerate() {
        let mut means = Vec::new();
        let mut error_bars = Vec::new();
        let mut crosses = Vec::new();
        for point in points {
            let Some(x) = x_of(point) else { continue };
            let Some(Interval { mean, ci95 }) = point.interval(figure.key) else {
                continue;
            };
            means.push((x, mean));
            if let Some(half_width) = ci95 {
                // No figure is below zero, though its interval may reach there.
                let low = (mean - half_width).max(mean / 10.0);
                error_bars.push((x, low, mean + half_width));
            }
            if !point.flaws().is_empty() {
                crosses.push((x, mean));
                has_crosses = true;
            }
        }
        let line = Series::line(label, means).with_markers();
        let crosses = Series::scatter("", crosses).marker(Marker::Cross);
        chart = chart
            .series(line.intervals(error_bars).colour(colour))
            .series(crosses.colour(colour));
    }
    if has_crosses {
        chart = chart.marker_key(Marker::Cross, "overloaded, or not all served");
    }
    chart
}

/// `chart` with a line at each target on the figure `key`.
pub(crate) fn with_target(mut chart: Chart, slos: &[Slo], key: &str) -> Chart {
    for slo in slos {
        if slo.key.to_string() == key {
            chart = chart.horizontal_rule(slo.limit_ms, "target");
        }
    }
    chart
}

/// The `(x, y)` points that no other beats on both axes. A lower y is better, and so is an x that
/// `order` puts first.
pub(crate) fn pareto(
    points: impl Iterator<Item = (f64, f64)>,
    order: fn(&f64, &f64) -> Ordering,
) -> Vec<(f64, f64)> {
    let mut points: Vec<_> = points.collect();
    points.sort_by(|(x_a, y_a), (x_b, y_b)| order(x_a, x_b).then(y_a.total_cmp(y_b)));
    points.dedup_by(|(_, next_y), (_, kept_y)| next_y >= kept_y);
    points
}

fn y_axis(sweep: &Sweep, figure: ShownFigure) -> Axis {
    if figure == CTX_PHASE_RATIO {
        return Axis::percent(figure.axis_label);
    }
    let values = sweep.all_runs().filter_map(|run| run.number(figure.key));
    axis_for(figure.axis_label, values)
}

fn axis_for(label: &str, values: impl Iterator<Item = f64>) -> Axis {
    let mut least = f64::INFINITY;
    let mut most = 0.0_f64;
    for value in values {
        least = least.min(value);
        most = most.max(value);
    }
    if least > 0.0 && most > LOG_AXIS_SPAN * least {
        Axis::log(label)
    } else {
        Axis::linear(label)
    }
}

fn mean_of(point: &Point, figure: ShownFigure) -> Option<f64> {
    Some(point.interval(figure.key)?.mean)
}

fn plot_name(prefix: &str, figure: ShownFigure) -> String {
    let name = figure.key.trim_end_matches("_ms").replace('_', "-");
    format!("sweep-{prefix}{name}")
}
