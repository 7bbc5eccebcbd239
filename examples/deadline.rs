//! The highest rate at which 99% of requests have TTFT under 1 s and TPOT under 50 ms: `deadline`
//! against `vllm` with its best token budget, for Llama-3.1-8B on one H100.
//!
//! `cargo run --release --example deadline -- TRACE...`

use std::path::Path;

use dryserve::reports::plot::{Axis, Chart, Series};
use dryserve::reports::text::fixed;
use dryserve::reports::{OutDir, PAGE_FILE, Page, Table};
use dryserve::sim::{Nanos, Record};
use dryserve::{Error, Registry, Scenario};
use rayon::prelude::*;

/// The values of `max_num_batched_tokens` from which vLLM gets its best.
const TOKEN_BUDGETS: [u32; 8] = [256, 512, 768, 1024, 1536, 2048, 4096, 8192];
/// The share of requests that must meet both targets.
const GOAL: f64 = 0.99;
const TTFT_TARGET_S: f64 = 1.0;
const TPOT_TARGET_MS: f64 = 50.0;
const POINTS_PER_CURVE: u32 = 12;

fn meets_targets(record: &Record) -> bool {
    let meets_ttft = record.ttft() < Some(Nanos::from_secs(TTFT_TARGET_S));
    let meets_tpot = record.tpot_ms().is_none_or(|tpot| tpot < TPOT_TARGET_MS);
    record.outcome.is_completed() && meets_ttft && meets_tpot
}

/// The share of requests that meet both targets when the trace is scaled to `rate` a second.
fn attainment(trace: &str, policy: &str, rate: f64) -> Result<f64, Error> {
    let scenario = Scenario::from_args([
        "--trace",
        trace,
        "--policy",
        policy,
        "--request-rate",
        &rate.to_string(),
    ])?;
    let run = dryserve::run(&scenario, &Registry::default())?;
    let records = &run.result.records;
    let met = records
        .iter()
        .filter(|record| meets_targets(record))
        .count();
    Ok(met as f64 / records.len() as f64)
}

/// The highest rate that meets the goal, to 0.3%, by bisection.
fn highest_rate(trace: &str, policy: &str) -> Result<f64, Error> {
    let mut passing_rate: f64 = 0.05;
    let mut failing_rate = 100.0;
    while failing_rate / passing_rate > 1.003 {
        let rate = (passing_rate * failing_rate).sqrt();
        if attainment(trace, policy, rate)? >= GOAL {
            passing_rate = rate;
        } else {
            failing_rate = rate;
        }
    }
    Ok(passing_rate)
}

fn vllm_policy(token_budget: u32) -> String {
    format!("vllm:max_num_batched_tokens={token_budget}")
}

/// vLLM with one token budget, and the highest rate at which it meets the goal.
struct TunedVllm {
    token_budget: u32,
    rate: f64,
}

fn tune_vllm(trace: &str) -> Result<TunedVllm, Error> {
    let rates: Vec<f64> = TOKEN_BUDGETS
        .par_iter()
        .map(|&budget| highest_rate(trace, &vllm_policy(budget)))
        .collect::<Result<_, _>>()?;
    let mut best = TunedVllm {
        token_budget: 0,
        rate: 0.0,
    };
    for (token_budget, rate) in TOKEN_BUDGETS.into_iter().zip(rates) {
        if rate > best.rate {
            best = TunedVllm { token_budget, rate };
        }
    }
    Ok(best)
}

/// The attainment of `policy` at evenly spaced rates.
fn attainment_curve(
    trace: &str,
    policy: &str,
    lowest_rate: f64,
    highest_rate: f64,
) -> Result<Series, Error> {
    let point_at = |index: u32| {
        let rate = lowest_rate
            + (highest_rate - lowest_rate) * f64::from(index) / f64::from(POINTS_PER_CURVE - 1);
        Ok((rate, attainment(trace, policy, rate)?))
    };
    let points: Result<Vec<_>, Error> = (0..POINTS_PER_CURVE)
        .into_par_iter()
        .map(point_at)
        .collect();
    Ok(Series::line(policy, points?).with_markers())
}

fn main() -> Result<(), Error> {
    let traces: Vec<_> = std::env::args().skip(1).collect();
    if traces.is_empty() {
        return Err(Error::Input(
            "name the traces, such as Azure's two of 2023".to_owned(),
        ));
    }
    let mut table = Table::new([
        "Trace",
        "Best budget",
        "vllm (requests/s)",
        "deadline (requests/s)",
        "Ratio",
    ]);
    let mut figures = Vec::new();
    for (index, trace) in traces.iter().enumerate() {
        let name = Path::new(trace).file_name().unwrap_or_default();
        let name = name.to_string_lossy();
        let vllm = tune_vllm(trace)?;
        let deadline_rate = highest_rate(trace, "deadline")?;
        table.row([
            name.to_string(),
            vllm.token_budget.to_string(),
            fixed(vllm.rate, 2),
            fixed(deadline_rate, 2),
            fixed(deadline_rate / vllm.rate, 2),
        ]);

        let rate_axis = Axis::linear("Requests/s").without_zero();
        let attainment_axis = Axis::percent("Requests within both targets").without_zero();
        let mut chart = Chart::new(name, rate_axis, attainment_axis).horizontal_rule(GOAL, "99%");
        let lowest_rate = 0.7 * vllm.rate;
        let highest_rate = 1.1 * deadline_rate.max(vllm.rate);
        for policy in [&vllm_policy(vllm.token_budget), "deadline"] {
            chart = chart.series(attainment_curve(trace, policy, lowest_rate, highest_rate)?);
        }
        figures.push(chart.figure(&format!("attainment-{}", index + 1)));
    }
    let mut page = Page::new("The highest rate within TTFT 1 s and TPOT 50 ms");
    page.table(table.clone()).figures(figures);
    let out = OutDir::new("dryserve-report-deadline", &traces);
    out.commit(&page.files(), Vec::new())?;
    println!(
        "{}\nReport: {}",
        table.text(),
        out.path(PAGE_FILE).display()
    );
    Ok(())
}
