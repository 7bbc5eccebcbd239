//! The plots of runs, whether simulated or read from a log. One with nothing to show is left out.

use dryserve_sim::Record;

use crate::metrics::{Latency, Sample, Stats};
use crate::plot::{Axis, Bars, Chart, Distribution, Figure, Marker, Ridges, Series, over_time};
use crate::text::millis;
use crate::timeline::{Timeline, Track};

/// What is known of one run. Any part may be empty.
#[derive(Debug, Clone, Copy)]
pub struct PlottedRun<'a> {
    /// Its name in legends.
    pub label: &'a str,
    /// False for a run read from a log, where a gauge that is always zero was not logged.
    pub simulated: bool,
    /// The share of step time in steps with prefill tokens, from 0 to 1.
    pub ctx_phase_ratio: Option<f64>,
    /// Time to first token, in milliseconds.
    pub ttft: Stats,
    /// Time per output token, in milliseconds.
    pub tpot: Stats,
    /// The requests, for the histograms of latencies.
    pub records: &'a [Record],
    /// The source of the plots over time.
    pub timeline: &'a Timeline,
}

const RATIO_LABEL: &str = "Share of step time in prefill steps";

const TTFT_DISTRIBUTION: &str = "ttft-distribution";
const TPOT_DISTRIBUTION: &str = "tpot-distribution";
const RATIO_BARS: &str = "ctx-phase-ratio";
const TTFT_AGAINST_RATIO: &str = "ttft-against-ctx-phase-ratio";
const RATIO_OVER_TIME: &str = "ctx-phase-ratio-over-time";
const TTFT_OVER_TIME: &str = "ttft-over-time";
const QUEUE_OVER_TIME: &str = "queue-length-over-time";
const RUNNING_OVER_TIME: &str = "running-over-time";
const KV_USE_OVER_TIME: &str = "kv-use-over-time";

const NAMES: [&str; 9] = [
    TTFT_DISTRIBUTION,
    TPOT_DISTRIBUTION,
    RATIO_BARS,
    TTFT_AGAINST_RATIO,
    RATIO_OVER_TIME,
    TTFT_OVER_TIME,
    QUEUE_OVER_TIME,
    RUNNING_OVER_TIME,
    KV_USE_OVER_TIME,
];

fn rank_plot_name(run: usize) -> String {
    format!("tokens-by-rank-{}", run + 1)
}

/// The names that the plots of so many runs may have.
pub(super) fn names(runs: usize) -> impl Iterator<Item = String> {
    NAMES
        .map(str::to_owned)
        .into_iter()
        .chain((0..runs).map(rank_plot_name))
}

/// The plots that every report of runs has: latencies, the ctx-phase ratio, and load over time.
pub fn standard_figures(runs: &[PlottedRun<'_>]) -> Vec<Figure> {
    let ttfts: Vec<_> = runs.iter().map(median_ttfts).collect();
    let mut figures = vec![
        distribution(
            TTFT_DISTRIBUTION,
            "Time to first token",
            Latency::Ttft,
            runs,
        ),
        distribution(
            TPOT_DISTRIBUTION,
            "Time per output token",
            Latency::Tpot,
            runs,
        ),
        ratio_bars(runs),
        ttft_against_ratio(runs, &ttfts),
        over_time(
            RATIO_OVER_TIME,
            "Ctx-phase ratio over time",
            Axis::percent(RATIO_LABEL),
            lines_of(runs, Track::CtxPhaseRatio),
        ),
        ttft_over_time(runs, ttfts),
        over_time(
            QUEUE_OVER_TIME,
            "Queue length over time",
            Axis::linear("Requests waiting").including(1.0),
            lines_of(runs, Track::Waiting),
        ),
        over_time(
            RUNNING_OVER_TIME,
            "Batch size over time",
            Axis::linear("Requests running"),
            lines_of(runs, Track::Running),
        ),
        over_time(
            KV_USE_OVER_TIME,
            "KV cache use over time",
            Axis::percent("Share of the KV cache held"),
            lines_of(runs, Track::KvUse),
        ),
    ];
    for (index, run) in runs.iter().enumerate() {
        figures.push(tokens_by_rank(index, run));
    }
    figures.into_iter().flatten().collect()
}

/// Values at times in seconds.
type TimeSeries = Vec<(f64, f64)>;

/// Each run's label, and its values of `track`.
fn lines_of<'a>(runs: &[PlottedRun<'a>], track: Track) -> Vec<(&'a str, TimeSeries)> {
    let mut lines = Vec::new();
    for run in runs {
        let mut points = run.timeline.points(track);
        // Where a log does not have a gauge, it reads as zero.
        if !run.simulated && !points.iter().any(|(_, value)| *value > 0.0) {
            points.clear();
        }
        lines.push((run.label, points));
    }
    lines
}

fn ttft_over_time(runs: &[PlottedRun<'_>], ttfts: Vec<TimeSeries>) -> Option<Figure> {
    let lines = runs.iter().map(|run| run.label).zip(ttfts).collect();
    let figure = over_time(
        TTFT_OVER_TIME,
        "TTFT over time",
        Axis::log("Median TTFT (ms)"),
        lines,
    )?;
    Some(figure.caption("Requests count at the time when they were sent."))
}

fn latencies<'a>(
    run: &PlottedRun<'a>,
    latency: Latency,
) -> impl Iterator<Item = (&'a Record, f64)> {
    let completed = run
        .records
        .iter()
        .filter(|record| record.outcome.is_completed());
    completed.filter_map(move |record| Some((record, latency.of(record)?)))
}

fn distribution(
    name: &str,
    title: &str,
    latency: Latency,
    runs: &[PlottedRun<'_>],
) -> Option<Figure> {
    let rows = runs.iter().map(|run| {
        let stats = if latency == Latency::Ttft {
            run.ttft
        } else {
            run.tpot
        };
        Distribution::new(run.label, stats, latencies(run, latency).map(|(_, ms)| ms))
    });
    let axis = format!("{} (ms)", latency.name().to_uppercase());
    let ridges = Ridges::new(title, axis, millis, rows);
    (!ridges.is_empty()).then(|| ridges.figure(name))
}

fn ratio_bars(runs: &[PlottedRun<'_>]) -> Option<Figure> {
    if runs.iter().all(|run| run.ctx_phase_ratio.is_none()) {
        return None;
    }
    let mut bars = Bars::new("Ctx-phase ratio", Axis::percent(RATIO_LABEL).including(1.0));
    for (index, run) in runs.iter().enumerate() {
        bars = bars.bar(run.label, run.ctx_phase_ratio.unwrap_or(f64::NAN), index);
    }
    Some(bars.figure(RATIO_BARS).caption(
        "The time of the steps in which any rank computes prefill (context) tokens, over the time \
         of all steps. Idle time is in neither.",
    ))
}

/// The median TTFT of the requests sent in each window of the run's timeline.
fn median_ttfts(run: &PlottedRun<'_>) -> TimeSeries {
    let mut points = run.timeline.points(Track::CtxPhaseRatio);
    let mut windows = vec![Vec::new(); points.len()];
    for (record, ms) in latencies(run, Latency::Ttft) {
        let index = record.sent.0 / run.timeline.window().0;
        if let Some(window) = windows.get_mut(index as usize) {
            window.push(ms as f32);
        }
    }
    let mut sample = Sample::default();
    for ((_, value), ttfts_ms) in points.iter_mut().zip(windows) {
        sample.fill(ttfts_ms.into_iter().map(f64::from));
        *value = sample.percentile(50.0).unwrap_or(f64::NAN);
    }
    points
}

fn ttft_against_ratio(runs: &[PlottedRun<'_>], ttfts: &[TimeSeries]) -> Option<Figure> {
    let has_both =
        |run: &PlottedRun<'_>| run.ctx_phase_ratio.is_some() && run.ttft.median.is_some();
    if !runs.iter().any(has_both) {
        return None;
    }
    let x = Axis::percent("Ctx-phase ratio");
    let y = Axis::log("TTFT (ms)");
    let mut chart = Chart::new("TTFT against ctx-phase ratio", x, y)
        .marker_key(Marker::Circle, "p50")
        .marker_key(Marker::Diamond, "p99");
    if runs.iter().any(|run| run.simulated) {
        chart = chart.marker_key(Marker::Dot, "p50 in one time window");
    }
    for (index, (run, ttfts)) in runs.iter().zip(ttfts).enumerate() {
        let ratios = run.timeline.points(Track::CtxPhaseRatio);
        let cloud = ratios
            .iter()
            .zip(ttfts)
            .map(|(&(_, ratio), &(_, ttft_ms))| (ratio, ttft_ms));
        chart = chart.series(Series::scatter("", cloud).marker(Marker::Dot).colour(index));
    }
    for (index, run) in runs.iter().enumerate() {
        let Some(ratio) = run.ctx_phase_ratio else {
            continue;
        };
        let median = run.ttft.median.map(|ms| (ratio, ms));
        let p99 = run.ttft.p99.map(|ms| (ratio, ms));
        let series = [
            Series::line(run.label, median.into_iter().chain(p99)),
            Series::scatter("", median),
            Series::scatter("", p99).marker(Marker::Diamond),
        ];
        chart = chart.all_series(series.map(|series| series.colour(index)));
    }
    Some(chart.figure(TTFT_AGAINST_RATIO))
}

fn tokens_by_rank(index: usize, run: &PlottedRun<'_>) -> Option<Figure> {
    let mut lines = Vec::new();
    for rank in 0..run.timeline.ranks() {
        lines.push((
            format!("rank {rank}"),
            run.timeline.points(Track::RankTokens(rank)),
        ));
    }
    let title = format!("Tokens by rank: {}", run.label);
    over_time(
        &rank_plot_name(index),
        &title,
        Axis::linear("Tokens/s"),
        lines,
    )
}
