//! The plots of runs, whether simulated or read from a log. One with nothing to show is left out.

use dryserve_sim::Record;

use crate::plot::{Axis, Bars, Chart, Distribution, Figure, Marker, Ridges, Series, over_time};
use crate::text::millis;
use crate::{Latency, Sample, Stats, Timeline, Track};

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

const RATIO_LABEL: &str = "Share of step time in context steps";

const NAMES: [&str; 9] = [
    "ttft-distribution",
    "tpot-distribution",
    "ctx-phase-ratio",
    "ttft-against-ctx-phase-ratio",
    "ctx-phase-ratio-over-time",
    "ttft-over-time",
    "queue-length-over-time",
    "running-over-time",
    "kv-use-over-time",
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
    let tracked = |name, title, axis, track| {
        let line = |run: &PlottedRun<'_>| {
            let points = run.timeline.points(track);
            // Where a log does not have a gauge, it reads as zero.
            let is_known = run.simulated || points.iter().any(|(_, value)| *value > 0.0);
            if is_known { points } else { Vec::new() }
        };
        over_time(
            name,
            title,
            axis,
            runs.iter().map(|run| (run.label, line(run))).collect(),
        )
    };
    let [
        ttft,
        tpot,
        ratio,
        trade_off,
        ratios,
        waits,
        queue,
        running,
        kv_use,
    ] = NAMES;
    let ttft_lines = runs
        .iter()
        .map(|run| run.label)
        .zip(ttfts.iter().cloned())
        .collect();
    let figures = [
        distribution(ttft, "Time to first token", Latency::Ttft, runs),
        distribution(tpot, "Time per output token", Latency::Tpot, runs),
        ratio_bars(ratio, runs),
        ttft_against_ratio(trade_off, runs, &ttfts),
        tracked(
            ratios,
            "Ctx-phase ratio over time",
            Axis::percent(RATIO_LABEL),
            Track::CtxPhaseRatio,
        ),
        over_time(
            waits,
            "TTFT over time",
            Axis::log("Median TTFT (ms)"),
            ttft_lines,
        )
        .map(|figure| figure.caption("Requests count at the time when they were sent.")),
        tracked(
            queue,
            "Queue length over time",
            Axis::linear("Requests waiting").including(1.0),
            Track::Waiting,
        ),
        tracked(
            running,
            "Batch size over time",
            Axis::linear("Requests running"),
            Track::Running,
        ),
        tracked(
            kv_use,
            "KV use over time",
            Axis::percent("Share of KV pages held"),
            Track::KvUse,
        ),
    ];
    figures
        .into_iter()
        .chain(runs.iter().enumerate().map(tokens_by_rank))
        .flatten()
        .collect()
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

fn ratio_bars(name: &str, runs: &[PlottedRun<'_>]) -> Option<Figure> {
    runs.iter().find_map(|run| run.ctx_phase_ratio)?;
    let mut bars = Bars::new("Ctx-phase ratio", Axis::percent(RATIO_LABEL).including(1.0));
    for (index, run) in runs.iter().enumerate() {
        bars = bars.bar(run.label, run.ctx_phase_ratio.unwrap_or(f64::NAN), index);
    }
    Some(bars.figure(name).caption(
        "The time of the steps in which any rank computes context (prefill) tokens, over the time \
         of all steps. Idle time is in neither.",
    ))
}

/// The median TTFT of the requests sent in each window of the run's timeline.
fn median_ttfts(run: &PlottedRun<'_>) -> Vec<(f64, f64)> {
    let times = run.timeline.points(Track::CtxPhaseRatio);
    let mut windows = vec![Vec::new(); times.len()];
    for (record, ms) in latencies(run, Latency::Ttft) {
        if let Some(window) = windows.get_mut((record.sent.0 / run.timeline.window().0) as usize) {
            window.push(ms as f32);
        }
    }
    let mut sample = Sample::default();
    let mut median = |ms: Vec<f32>| sample.fill(ms.into_iter().map(f64::from)).percentile(50.0);
    times
        .iter()
        .zip(windows)
        .map(|(&(at, _), ms)| (at, median(ms).unwrap_or(f64::NAN)))
        .collect()
}

fn ttft_against_ratio(
    name: &str,
    runs: &[PlottedRun<'_>],
    ttfts: &[Vec<(f64, f64)>],
) -> Option<Figure> {
    runs.iter()
        .find_map(|run| run.ctx_phase_ratio.and(run.ttft.median))?;
    let (x, y) = (Axis::percent("Ctx-phase ratio"), Axis::log("TTFT (ms)"));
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
            .map(|(ratio, ttft)| (ratio.1, ttft.1));
        chart = chart.series(Series::scatter("", cloud).marker(Marker::Dot).colour(index));
    }
    for (index, run) in runs
        .iter()
        .enumerate()
        .filter(|(_, run)| run.ctx_phase_ratio.is_some())
    {
        let [median, p99] = [run.ttft.median, run.ttft.p99].map(|ms| run.ctx_phase_ratio.zip(ms));
        let series = [
            Series::line(run.label, median.into_iter().chain(p99)),
            Series::scatter("", median),
            Series::scatter("", p99).marker(Marker::Diamond),
        ];
        chart = chart.all_series(series.map(|series| series.colour(index)));
    }
    Some(chart.figure(name))
}

fn tokens_by_rank((index, run): (usize, &PlottedRun<'_>)) -> Option<Figure> {
    let lines = (0..run.timeline.ranks()).map(|rank| {
        (
            format!("rank {rank}"),
            run.timeline.points(Track::RankTokens(rank)),
        )
    });
    let title = format!("Tokens by rank: {}", run.label);
    over_time(
        &rank_plot_name(index),
        &title,
        Axis::linear("Tokens/s"),
        lines.collect(),
    )
}
