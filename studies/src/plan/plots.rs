//! The plots of a plan.

use dryserve_reports::plot::{Axis, Bars, Chart, Figure, Marker, Series};
use dryserve_reports::{Latency, LatencyKey, Slo, Statistic};

use super::{Candidate, CurvePoint, Evidence, Plan};
use crate::jobs::{Diagnosis, TtftParts};
use crate::sweep::{pareto, with_target};

/// The names of all the plots.
pub(super) const NAMES: [&str; 6] = [
    "plan-frontier",
    "plan-ttft",
    "plan-tpot",
    "plan-ctx-phase-ratio",
    "plan-ttft-parts",
    "plan-step-time",
];
/// The frontier leaves out fleets whose latency is over this many times the best fleet's.
const FAR: f64 = 30.0;

fn p99(latency: Latency) -> LatencyKey {
    LatencyKey {
        statistic: Statistic::Percentile(99.0),
        latency,
    }
}

/// Cost against the latency that is closest to its target.
pub(super) fn frontier(plan: &Plan, best: &Candidate, evidence: &Evidence) -> Option<Figure> {
    let slos = &best.scenario.slo;
    let in_summary = slos
        .iter()
        .filter(|slo| best.number(&slo.key.to_string()).is_some());
    let key = in_summary
        .max_by_key(|slo| slo.key.title() == evidence.binds.target)
        .map_or(p99(Latency::Ttft), |slo| slo.key);
    let place = |fleet: &Candidate| {
        Some((
            fleet.usd_per_hour.unwrap_or(fleet.gpus.into()),
            fleet.number(&key.to_string())?,
        ))
    };
    let chosen = place(best).filter(|_| !evidence.neighbours.is_empty())?;
    let fleets = || {
        let cheaper = plan.bare_minimum.iter().chain(&plan.near_misses);
        plan.candidates
            .iter()
            .chain(cheaper)
            .chain(&evidence.neighbours)
    };
    let (title, x) = if best.usd_per_hour.is_some() {
        ("Cost", "Dollars an hour")
    } else {
        ("GPUs", "GPUs")
    };
    let mut chart = Chart::new(
        format!("{title} against {}", key.title()),
        Axis::linear(x),
        Axis::log(format!("{} (ms)", key.title())),
    );
    for (colour, leader) in plan.leaders().enumerate() {
        // Any fleet that costs less than its type's best has failed a margin.
        let holds = move |fleet: &Candidate| {
            fleet.meets_targets && fleet.shortfall.is_none() && fleet.gpus >= leader.gpus
        };
        let points = |passes: bool| {
            let own =
                fleets().filter(move |fleet| fleet.gpu == leader.gpu && holds(fleet) == passes);
            own.filter_map(place)
                .filter(|point| point.1 < FAR * chosen.1)
        };
        let line = pareto(points(true), f64::total_cmp);
        chart = chart
            .series(
                Series::scatter("", points(true))
                    .marker(Marker::Dot)
                    .colour(colour),
            )
            .series(
                Series::scatter("", points(false))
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
        .label(chosen, best.hardware());
    let caption = "Each line joins the fleets of one GPU type that pass, and that no other of that type beats on both axes.";
    Some(
        with_target(chart, slos, &key.to_string())
            .figure(NAMES[0])
            .caption(caption),
    )
}

/// TTFT, TPOT and the ctx-phase ratio against load. `rate` is the load to mark, with its name.
pub(super) fn against_load(evidence: &Evidence, slos: &[Slo], rate: (f64, &str)) -> Vec<Figure> {
    type Value = fn(&CurvePoint) -> Option<f64>;
    let plots: [(Option<Latency>, Value); 3] = [
        (Some(Latency::Ttft), |point| point.p99_ttft_ms),
        (Some(Latency::Tpot), |point| point.p99_tpot_ms),
        (None, |point| point.ctx_phase_ratio),
    ];
    let has_values = |value: Value| {
        evidence
            .load_curves
            .iter()
            .flat_map(|curve| &curve.points)
            .any(|point| value(point).is_some())
    };
    let figure = |((latency, value), name): ((Option<Latency>, Value), &&str)| {
        let title = latency.map_or("Ctx-phase ratio".to_owned(), |latency| p99(latency).title());
        let y = match latency {
            Some(Latency::Ttft) => Axis::log(format!("{title} (ms)")),
            Some(_) => Axis::linear(format!("{title} (ms)")),
            None => Axis::percent("Time in steps with prompts"),
        };
        let lines = evidence.load_curves.iter().map(|curve| {
            let points = curve
                .points
                .iter()
                .filter_map(|point| Some((point.request_rate, value(point)?)));
            Series::line(&curve.fleet, points).with_markers()
        });
        let chart = Chart::new(
            format!("{title} against load"),
            Axis::linear("Requests a second"),
            y,
        )
        .all_series(lines);
        let chart = latency.into_iter().fold(chart, |chart, latency| {
            with_target(chart, slos, &p99(latency).to_string())
        });
        chart.vertical_rule(rate.0, rate.1).figure(name)
    };
    plots
        .into_iter()
        .zip(&NAMES[1..])
        .filter(|((_, value), _)| has_values(*value))
        .map(figure)
        .collect()
}

/// The parts of TTFT, and of the GPUs' busy time.
pub(super) fn breakdowns(diagnosis: &Diagnosis) -> [Figure; 2] {
    let parts = |TtftParts {
                     front_end_ms,
                     queue_ms,
                     prefill_ms,
                 }| [prefill_ms, queue_ms, front_end_ms];
    let ttft = Bars::new("What TTFT is made of", Axis::linear("Milliseconds"))
        .parts(["prefill", "queue", "API server"])
        .stack("All requests", parts(diagnosis.mean_ttft))
        .stack("Slowest 1%", parts(diagnosis.slowest_ttft));
    let time = Bars::new(
        "Where busy time goes",
        Axis::percent("Share of the time of all steps"),
    )
    .bar("Prefill", diagnosis.prefill, 0)
    .bar("Decode", diagnosis.decode, 3)
    .bar("Waiting for the host", diagnosis.host, 2);
    [
        ttft.figure(NAMES[4])
            .caption("Means. Prefill runs from a request's first batch to its first token."),
        time.figure(NAMES[5])
            .caption("A step that does both is split by its tokens."),
    ]
}
