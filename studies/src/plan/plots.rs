//! The plots of a plan.

use dryserve_reports::plot::{Axis, Bars, Chart, Figure, Marker, Series};
use dryserve_reports::{Latency, LatencyKey, Slo, Statistic};

use super::answer::Plan;
use super::candidate::Candidate;
use super::evidence::{CurvePoint, PlanEvidence};
use crate::jobs::{Diagnosis, TtftParts};
use crate::sweep::{pareto, with_target};

const FRONTIER: &str = "plan-frontier";
const TTFT: &str = "plan-ttft";
const TPOT: &str = "plan-tpot";
const CTX_PHASE_RATIO: &str = "plan-ctx-phase-ratio";
const TTFT_PARTS: &str = "plan-ttft-parts";
const STEP_TIME: &str = "plan-step-time";
pub(super) const NAMES: [&str; 6] = [FRONTIER, TTFT, TPOT, CTX_PHASE_RATIO, TTFT_PARTS, STEP_TIME];
/// The frontier leaves out fleets whose latency is over this many times the best fleet's.
const MAX_LATENCY_RATIO: f64 = 30.0;

fn p99(latency: Latency) -> LatencyKey {
    LatencyKey {
        statistic: Statistic::Percentile(99.0),
        latency,
    }
}

/// Cost against the latency whose target gives way first.
pub(super) fn frontier(plan: &Plan, best: &Candidate, evidence: &PlanEvidence) -> Option<Figure> {
    if evidence.neighbours.is_empty() {
        return None;
    }
    let slos = &best.scenario.slo;
    let in_summary = slos
        .iter()
        .filter(|slo| best.number(&slo.key.to_string()).is_some());
    let binding = in_summary.max_by_key(|slo| slo.key.title() == evidence.binds.target);
    let key = binding.map_or(p99(Latency::Ttft), |slo| slo.key);
    let place = |fleet: &Candidate| {
        let cost = fleet.usd_per_hour.unwrap_or(fleet.gpus.into());
        Some((cost, fleet.number(&key.to_string())?))
    };
    let (best_cost, best_ms) = place(best)?;

    let has_prices = best.usd_per_hour.is_some();
    let mut chart = Chart::new(
        format!(
            "{} against {}",
            if has_prices { "Cost" } else { "GPUs" },
            key.title()
        ),
        Axis::linear(if has_prices {
            "Dollars an hour"
        } else {
            "GPUs"
        }),
        Axis::log(format!("{} (ms)", key.title())),
    );
    let mut fleets: Vec<&Candidate> = plan.candidates.iter().collect();
    fleets.extend(&plan.bare_minimum);
    fleets.extend(&plan.near_misses);
    fleets.extend(&evidence.neighbours);
    for (colour, leader) in plan.leaders().into_iter().enumerate() {
        let mut passing = Vec::new();
        let mut missing = Vec::new();
        for fleet in fleets.iter().filter(|fleet| fleet.gpu == leader.gpu) {
            let point = place(fleet).filter(|&(_, ms)| ms < MAX_LATENCY_RATIO * best_ms);
            // Any fleet that is smaller than its type's best has failed a margin.
            if fleet.meets_targets && fleet.shortfall.is_none() && fleet.gpus >= leader.gpus {
                passing.extend(point);
            } else {
                missing.extend(point);
            }
        }
        let line = pareto(passing.iter().copied(), f64::total_cmp);
        chart = chart
            .series(
                Series::scatter("", passing)
                    .marker(Marker::Dot)
                    .colour(colour),
            )
            .series(
                Series::scatter("", missing)
                    .marker(Marker::Diamond)
                    .colour(colour),
            )
            .series(
                Series::line(&leader.gpu, line)
                    .with_markers()
                    .colour(colour),
            );
    }
    let chart = chart
        .marker_key(Marker::Diamond, "misses a target or a margin")
        .label((best_cost, best_ms), best.hardware());
    let caption = "Each line joins the fleets of one GPU type that pass, and that no other of that \
                   type beats on both axes.";
    Some(
        with_target(chart, slos, &key.to_string())
            .figure(FRONTIER)
            .caption(caption),
    )
}

/// One figure of a summary, plotted against the load.
struct LoadPlot {
    name: &'static str,
    title: String,
    axis: Axis,
    /// Its key in a summary, by which any target on it is found.
    key: &'static str,
    value: fn(&CurvePoint) -> Option<f64>,
}

/// TTFT, TPOT and the ctx-phase ratio against load, with a labelled line at `marked_rate`.
pub(super) fn against_load(
    evidence: &PlanEvidence,
    slos: &[Slo],
    marked_rate: f64,
    label: &str,
) -> Vec<Figure> {
    let plots = [
        LoadPlot {
            name: TTFT,
            title: p99(Latency::Ttft).title(),
            axis: Axis::log("TTFT p99 (ms)"),
            key: "p99_ttft_ms",
            value: |point| point.p99_ttft_ms,
        },
        LoadPlot {
            name: TPOT,
            title: p99(Latency::Tpot).title(),
            axis: Axis::linear("TPOT p99 (ms)"),
            key: "p99_tpot_ms",
            value: |point| point.p99_tpot_ms,
        },
        LoadPlot {
            name: CTX_PHASE_RATIO,
            title: "Ctx-phase ratio".to_owned(),
            axis: Axis::percent("Time in steps with prefill"),
            key: "ctx_phase_ratio",
            value: |point| point.ctx_phase_ratio,
        },
    ];
    let mut figures = Vec::new();
    for plot in plots {
        let title = format!("{} against load", plot.title);
        let mut chart = Chart::new(title, Axis::linear("Requests a second"), plot.axis);
        let mut has_points = false;
        for curve in &evidence.load_curves {
            let place = |point: &CurvePoint| Some((point.request_rate, (plot.value)(point)?));
            let points: Vec<_> = curve.points.iter().filter_map(place).collect();
            has_points |= !points.is_empty();
            chart = chart.series(Series::line(&curve.fleet, points).with_markers());
        }
        if has_points {
            let chart = with_target(chart, slos, plot.key).vertical_rule(marked_rate, label);
            figures.push(chart.figure(plot.name));
        }
    }
    figures
}

/// The parts of TTFT, and of the GPUs' busy time.
pub(super) fn breakdowns(diagnosis: &Diagnosis) -> [Figure; 2] {
    let parts = |ttft: TtftParts| [ttft.prefill_ms, ttft.queue_ms, ttft.front_end_ms];
    let ttft = Bars::new("What TTFT is made of", Axis::linear("Milliseconds"))
        .parts(["prefill", "queue", "API server"])
        .stack("All requests", parts(diagnosis.mean_ttft))
        .stack("Slowest 1%", parts(diagnosis.slowest_ttft))
        .figure(TTFT_PARTS)
        .caption("Means. Prefill runs from a request's first batch to its first token.");
    let time = Bars::new(
        "Where busy time goes",
        Axis::percent("Share of the time of all steps"),
    )
    .bar("Prefill", diagnosis.prefill, 0)
    .bar("Decode", diagnosis.decode, 3)
    .bar("Waiting for the host", diagnosis.host, 2)
    .figure(STEP_TIME)
    .caption("A step that does both is split by its tokens.");
    [ttft, time]
}
