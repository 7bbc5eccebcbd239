//! A sweep's table, plots and files.

use std::cmp::Ordering;
use std::collections::BTreeSet;

use dryserve_reports::plot::{Axis, Bars, Chart, Figure, Marker, Series};
use dryserve_reports::text::{count, number, optional, printable, remarks};
use dryserve_reports::{OutFile, PAGE_FILE, Page, Slo, Table};

use super::{Interval, Point, RepeatsOver, Sweep};
use crate::verdict::CheckSubject;

/// The settings that are a load, which go on a plot's x axis before any other.
const LOADS: [&str; 3] = ["request_rate", "rate_scale", "max_concurrency"];
/// The figures that are plotted against the load: the key, the title and the axis's label.
const PLOTS: [(&str, &str, &str); 6] = [
    ("p99_ttft_ms", "TTFT p99", "TTFT p99 (ms)"),
    ("median_ttft_ms", "TTFT median", "TTFT median (ms)"),
    ("p99_tpot_ms", "TPOT p99", "TPOT p99 (ms)"),
    ("median_tpot_ms", "TPOT median", "TPOT median (ms)"),
    ("output_throughput", "Throughput", "Output tokens/s"),
    ("ctx_phase_ratio", "Ctx-phase ratio", "Ctx-phase ratio"),
];
/// The latencies that are plotted against throughput.
const FRONTIERS: [usize; 2] = [0, 2];
/// A plot with more lines or bars than this cannot be read.
const MOST_LINES: usize = 12;
const MOST_BARS: usize = 24;
const MOST_WARNINGS: usize = 24;
const RUNS_FILE: &str = "runs.csv";
const POINTS_FILE: &str = "points.csv";

impl Sweep {
    /// The names that [`files`](Self::files) may use.
    pub fn file_names() -> Vec<String> {
        let plots = PLOTS.map(|plot| plot_name("", plot.0));
        let frontiers = FRONTIERS.map(|index| plot_name("frontier-", PLOTS[index].0));
        let plots = plots.into_iter().chain(frontiers).map(|name| name + ".svg");
        [PAGE_FILE, RUNS_FILE, POINTS_FILE]
            .map(String::from)
            .into_iter()
            .chain(plots)
            .collect()
    }

    /// Its report, its plots, and its runs and points as CSV.
    pub fn files(&self) -> Vec<OutFile> {
        let mut page = Page::new(self.title());
        self.warnings()
            .into_iter()
            .for_each(|warning| _ = page.warning(warning));
        page.section("Plots").figures(self.figures());
        page.section("Results")
            .paragraph(self.legend())
            .table(self.table());
        if !self.notes().is_empty() {
            page.section("Notes").list(self.notes());
        }
        let tables = [
            OutFile::new(RUNS_FILE, self.runs_csv()),
            OutFile::new(POINTS_FILE, self.points_csv()),
        ];
        page.files().into_iter().chain(tables).collect()
    }

    /// For a terminal.
    pub fn text(&self) -> String {
        let remarks = remarks("Warning", self.warnings()) + &remarks("Note", self.notes());
        format!(
            "{}\n\n{}\n{}\n{remarks}",
            self.title(),
            self.table().text(),
            self.legend()
        )
    }

    fn title(&self) -> String {
        let keys: Vec<_> = self.axes.iter().map(|axis| &*axis.key).collect();
        let keys = if keys.is_empty() {
            "policies".to_owned()
        } else {
            keys.join(", ")
        };
        printable(&format!(
            "A sweep of {keys}, in {} runs",
            count(self.all_runs().count() as u64)
        ))
    }

    fn all_runs(&self) -> impl Iterator<Item = &crate::jobs::Figures> {
        self.points
            .iter()
            .flat_map(|point| &point.runs)
            .map(|(_, run)| run)
    }

    fn legend(&self) -> String {
        let mut legend = "Times are in ms.".to_owned();
        for over in [RepeatsOver::Seeds, RepeatsOver::Windows] {
            let varies = |point: &&Point| point.repeats_over == Some(over) && point.runs_differ();
            if let Some(point) = self.points.iter().find(varies) {
                legend += &format!(
                    " A figure with ± is the mean of {} {over}, and its 95% confidence interval.",
                    point.runs.len()
                );
            }
        }
        if self
            .points
            .iter()
            .any(|point| point.runs.len() > 1 && !point.runs_differ())
        {
            legend += " Repeats that came out identical give no interval.";
        }
        legend
    }

    /// The points that were left out, and then the warnings of each point's first run that has any.
    pub(super) fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        for point in &self.points {
            if let Some(reason) = &point.refusal {
                warnings.push(format!("{} is left out: {reason}", self.label(point, None)));
            }
        }
        for point in &self.points {
            let mut of_runs = point.runs.iter().map(|(_, run)| &run.judgement.warnings);
            if let Some(own) = of_runs.find(|own| !own.is_empty()) {
                warnings.push(format!("{}: {}", self.label(point, None), own.join(" ")));
            }
        }
        if warnings.len() > MOST_WARNINGS {
            let more = count((warnings.len() - MOST_WARNINGS) as u64);
            warnings.truncate(MOST_WARNINGS);
            warnings.push(format!(
                "{more} more points have warnings. The table marks them all."
            ));
        }
        warnings
    }

    /// The runs' notes, each once.
    fn notes(&self) -> Vec<String> {
        let mut seen = BTreeSet::new();
        let all = self
            .points
            .iter()
            .filter_map(|point| point.runs.first())
            .flat_map(|(_, run)| &run.notes);
        all.filter(|note| seen.insert(*note))
            .take(MOST_LINES)
            .cloned()
            .collect()
    }

    /// A point's name, leaving out the axis `but`.
    fn label(&self, point: &Point, but: Option<usize>) -> String {
        let settings = self
            .axes
            .iter()
            .zip(&point.values)
            .enumerate()
            .filter(|(index, _)| Some(*index) != but);
        let mut parts: Vec<_> = settings
            .filter_map(|(_, (axis, value))| Some(format!("{}={}", axis.key, value.as_ref()?)))
            .collect();
        if self.scenario.policy.len() > 1 || parts.is_empty() {
            parts.insert(0, point.policy.clone());
        }
        parts.join(", ")
    }

    fn table(&self) -> Table {
        let columns = [4, 1, 0, 3, 2].map(|index| PLOTS[index]);
        let keys = self.axes.iter().map(|axis| &*axis.key);
        let titles = columns
            .iter()
            .map(|&(_, title, label)| if label.ends_with("/s") { label } else { title });
        let alone = self.axes.is_empty().then_some("Policy");
        let mut table = Table::new(alone.into_iter().chain(keys).chain(titles).chain([""]));
        let mut last = None;
        for point in self.points.iter().filter(|point| point.refusal.is_none()) {
            // With spaces, a long name can wrap.
            let policy = point.policy.replace(',', ", ");
            if alone.is_none() && last.replace(&point.policy) != Some(&point.policy) {
                table.heading(&policy);
            }
            let values = point
                .values
                .iter()
                .map(|value| optional(value.clone(), |value| value));
            let figures = columns.iter().map(|(key, ..)| {
                optional(point.interval(key), |Interval { mean, ci95 }| {
                    number(mean)
                        + &ci95
                            .map(|half| format!(" ± {}", rough(half)))
                            .unwrap_or_default()
                })
            });
            table.row(
                alone
                    .map(|_| policy)
                    .into_iter()
                    .chain(values)
                    .chain(figures)
                    .chain([state(point)]),
            );
        }
        table
    }

    /// The axis that plots have along the bottom: a load, or else the last with numbers.
    fn x_axis(&self) -> Option<usize> {
        let is_plottable = |&index: &usize| {
            let numbers = self
                .points
                .iter()
                .filter_map(|point| x_of(point, index))
                .count();
            self.axes[index].values.len() > 1 && 2 * numbers > self.points.len()
        };
        let indices = (0..self.axes.len()).filter(is_plottable);
        indices.max_by_key(|&index| LOADS.contains(&&*self.axes[index].key))
    }

    /// The points that differ only on the axis `x`, in its order.
    fn lines(&self, x: Option<usize>) -> Vec<(String, Vec<&Point>)> {
        let mut lines: Vec<(String, Vec<&Point>)> = Vec::new();
        for point in self.points.iter().filter(|point| point.refusal.is_none()) {
            let label = self.label(point, x);
            match lines.iter().position(|(other, _)| *other == label) {
                Some(index) => lines[index].1.push(point),
                None if lines.len() <= MOST_BARS => lines.push((label, vec![point])),
                None => {}
            }
        }
        let place = |point: &Point| x.and_then(|x| x_of(point, x)).unwrap_or(f64::INFINITY);
        lines
            .iter_mut()
            .for_each(|(_, points)| points.sort_by(|a, b| place(a).total_cmp(&place(b))));
        lines
    }

    fn figures(&self) -> Vec<Figure> {
        let x = self.x_axis();
        let mut lines = self.lines(x);
        let most = if x.is_some() { MOST_LINES } else { MOST_BARS };
        let caption = match lines.len() > most {
            true => format!("Only the first {most} are shown. The table has all."),
            false => String::new(),
        };
        lines.truncate(most);
        let is_defined =
            |plot: &&(&str, _, _)| self.all_runs().any(|run| run.number(plot.0).is_some());
        let plots = PLOTS.iter().filter(is_defined).map(|&(key, title, label)| {
            let Some(x) = x else {
                return bars(key, title, label, &lines);
            };
            let key_of_x = &self.axes[x].key;
            let values = || self.points.iter().filter_map(|point| x_of(point, x));
            let chart = Chart::new(
                format!("{title} against {key_of_x}"),
                axis(key_of_x, values()),
                self.y_axis(key, label),
            );
            let chart = with_lines(chart, &lines, |point| x_of(point, x), key);
            with_target(chart, &self.scenario.slo, key).figure(&plot_name("", key))
        });
        let frontiers = FRONTIERS
            .iter()
            .map(|&index| &PLOTS[index])
            .filter(is_defined);
        let frontiers =
            frontiers.map(|plot| self.frontier(plot, &lines[..lines.len().min(MOST_LINES)]));
        plots
            .map(|figure| figure.caption(&caption))
            .chain(frontiers)
            .collect()
    }

    fn frontier(
        &self,
        &(key, title, label): &(&str, &str, &str),
        lines: &[(String, Vec<&Point>)],
    ) -> Figure {
        let throughput = |point: &Point| Some(point.interval("output_throughput")?.mean);
        let all = self
            .points
            .iter()
            .filter(|point| flaws(point).is_empty())
            .filter_map(|point| throughput(point).zip(Some(point.interval(key)?.mean)));
        let all = pareto(all, |a, b| b.total_cmp(a));
        let chart = Chart::new(
            format!("Throughput and {title}"),
            Axis::linear("Output tokens/s").without_zero(),
            self.y_axis(key, label),
        );
        let chart = with_lines(chart, lines, throughput, key);
        let chart = if lines.len() > 1 {
            chart.series(Series::line("frontier", all).dashed())
        } else {
            chart
        };
        let figure =
            with_target(chart, &self.scenario.slo, key).figure(&plot_name("frontier-", key));
        figure.caption("Lower and further right is better. The frontier leaves out crossed points, and no other point beats it on both.")
    }

    fn y_axis(&self, key: &str, label: &str) -> Axis {
        match key {
            "ctx_phase_ratio" => Axis::percent(label),
            _ => axis(label, self.all_runs().filter_map(|run| run.number(key))),
        }
    }
}

/// `chart` with a line at each target on the figure `key`.
pub(crate) fn with_target(chart: Chart, slos: &[Slo], key: &str) -> Chart {
    let slos = slos.iter().filter(|slo| slo.key.to_string() == key);
    slos.fold(chart, |chart, slo| {
        chart.horizontal_rule(slo.limit_ms, "target")
    })
}

/// The points that no other beats on both axes. A lower y is better, and so is an x that `order` puts first.
pub(crate) fn pareto(
    points: impl Iterator<Item = (f64, f64)>,
    order: fn(&f64, &f64) -> Ordering,
) -> Vec<(f64, f64)> {
    let mut points: Vec<_> = points.collect();
    points.sort_by(|a, b| order(&a.0, &b.0).then(a.1.total_cmp(&b.1)));
    points.dedup_by(|next, kept| next.1 >= kept.1);
    points
}

/// A linear axis, or a logarithmic one if `values` span much.
fn axis(label: &str, values: impl Iterator<Item = f64>) -> Axis {
    let (least, most) = values.fold((f64::INFINITY, 0.0f64), |(least, most), v| {
        (least.min(v), most.max(v))
    });
    if least > 0.0 && most > 20.0 * least {
        Axis::log(label)
    } else {
        Axis::linear(label)
    }
}

/// `chart` with the figure `key` of each line, and a cross on each point that has a flaw.
fn with_lines(
    mut chart: Chart,
    lines: &[(String, Vec<&Point>)],
    x: impl Fn(&Point) -> Option<f64> + Copy,
    key: &str,
) -> Chart {
    let mut has_flaws = false;
    for (colour, (name, points)) in lines.iter().enumerate() {
        let flawed = points.iter().filter(|point| !flaws(point).is_empty());
        let crosses: Vec<_> = flawed
            .filter_map(|point| Some((x(point)?, point.interval(key)?.mean)))
            .collect();
        has_flaws |= !crosses.is_empty();
        chart = chart
            .series(series(name, points, x, key).colour(colour))
            .series(
                Series::scatter("", crosses)
                    .marker(Marker::Cross)
                    .colour(colour),
            );
    }
    if has_flaws {
        chart.marker_key(Marker::Cross, "overloaded, or not all served")
    } else {
        chart
    }
}

fn series(name: &str, points: &[&Point], x: impl Fn(&Point) -> Option<f64>, key: &str) -> Series {
    let placed: Vec<_> = points
        .iter()
        .filter_map(|point| x(point).zip(point.interval(key)))
        .collect();
    // No figure is below zero, though its interval may reach there.
    let bars = placed.iter().filter_map(|&(x, Interval { mean, ci95 })| {
        Some((x, (mean - ci95?).max(mean / 10.0), mean + ci95?))
    });
    Series::line(name, placed.iter().map(|(x, y)| (*x, y.mean)))
        .with_markers()
        .intervals(bars)
}

fn bars(key: &str, title: &str, label: &str, lines: &[(String, Vec<&Point>)]) -> Figure {
    let axis = if key == "ctx_phase_ratio" {
        Axis::percent(label)
    } else {
        Axis::linear(label)
    };
    let mut bars = Bars::new(title, axis);
    for (colour, (name, points)) in lines.iter().enumerate() {
        let Some(Interval { mean, .. }) = points[0].interval(key) else {
            continue;
        };
        let label = match &flaws(points[0])[..] {
            [] => name.clone(),
            flaws => format!("{name} ({})", flaws.join(", ")),
        };
        bars = bars.bar(label, mean, colour);
    }
    bars.figure(&plot_name("", key))
}

fn x_of(point: &Point, axis: usize) -> Option<f64> {
    point.values[axis]
        .as_ref()?
        .parse()
        .ok()
        .filter(|value: &f64| value.is_finite())
}

fn plot_name(prefix: &str, key: &str) -> String {
    format!(
        "sweep-{prefix}{}",
        key.trim_end_matches("_ms").replace('_', "-")
    )
}

/// What makes a point's figures unfit to set against others', in a few words.
fn flaws(point: &Point) -> Vec<&'static str> {
    let runs = || point.runs.iter().map(|(_, run)| run);
    let fails = |subject: CheckSubject| {
        let mut checks = runs().flat_map(|run| &run.judgement.checks);
        checks.any(|check| check.subject == subject && !check.met)
    };
    let mut flaws = Vec::new();
    if fails(CheckSubject::Queue) {
        flaws.push("overloaded");
    }
    if fails(CheckSubject::ConcurrencyCap) {
        flaws.push("held back");
    }
    if fails(CheckSubject::RequestLength) || runs().any(|run| run.summary.not_served() > 0) {
        flaws.push("not all served");
    }
    flaws
}

/// Whatever is wrong with a point, in a few words.
fn state(point: &Point) -> String {
    let mut faults = flaws(point);
    if !point.meets_targets() {
        faults.push("misses a target");
    }
    faults.join(", ")
}

/// `value` to two significant digits.
fn rough(value: f64) -> String {
    if value >= 10.0 {
        count(value.round() as u64)
    } else {
        format!("{value:.1e}").parse().unwrap_or(value).to_string()
    }
}
