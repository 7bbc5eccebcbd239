//! The highest rate at which 99% of requests have TTFT under 1 s and TPOT under 50 ms: `deadline`
//! against `vllm` with its best token budget, for Llama-3.1-8B on one H100.
//!
//! `cargo run --release --example deadline -- TRACE...`

use dryserve::reports::plot::{Axis, Chart, Series};
use dryserve::reports::text::fixed;
use dryserve::reports::{OutDir, PAGE_FILE, Page, Table};
use dryserve::sim::{Nanos, Record};
use dryserve::{Error, Registry, Scenario};
use rayon::prelude::*;

const BUDGETS: [u32; 8] = [256, 512, 768, 1024, 1536, 2048, 4096, 8192];
const GOAL: f64 = 0.99;

fn is_good(record: &Record) -> bool {
    let in_time = record.ttft() < Some(Nanos::from_secs(1.0))
        && record.tpot_ms().is_none_or(|tpot| tpot < 50.0);
    record.outcome.is_completed() && in_time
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
    let records = dryserve::run(&scenario, &Registry::default())?
        .result
        .records;
    Ok(records.iter().filter(|record| is_good(record)).count() as f64 / records.len() as f64)
}

/// The highest rate that meets the goal, to 0.3%, by bisection.
fn highest_rate(trace: &str, policy: &str) -> Result<f64, Error> {
    let (mut good, mut bad) = (0.05f64, 100.0);
    while bad / good > 1.003 {
        let rate = (good * bad).sqrt();
        *if attainment(trace, policy, rate)? >= GOAL {
            &mut good
        } else {
            &mut bad
        } = rate;
    }
    Ok(good)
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
        let name = std::path::Path::new(trace)
            .file_name()
            .unwrap_or_default()
            .to_string_lossy();
        let vllm = |budget| format!("vllm:max_num_batched_tokens={budget}");
        let rates = BUDGETS
            .par_iter()
            .map(|&budget| Ok((highest_rate(trace, &vllm(budget))?, budget)));
        let (best, budget) = rates
            .collect::<Result<Vec<_>, Error>>()?
            .into_iter()
            .fold((0.0, 0), |a, b| if b.0 > a.0 { b } else { a });
        let ours = highest_rate(trace, "deadline")?;
        table.row([
            name.to_string(),
            budget.to_string(),
            fixed(best, 2),
            fixed(ours, 2),
            fixed(ours / best, 2),
        ]);

        let axes = (
            Axis::linear("Requests/s").without_zero(),
            Axis::percent("Requests within both targets").without_zero(),
        );
        let mut chart = Chart::new(name, axes.0, axes.1).horizontal_rule(GOAL, "99%");
        for policy in [vllm(budget), "deadline".to_owned()] {
            let rates = (0..12).into_par_iter().map(|step| {
                0.7 * best + (1.1 * ours.max(best) - 0.7 * best) * f64::from(step) / 11.0
            });
            let points = rates
                .map(|rate| Ok((rate, attainment(trace, &policy, rate)?)))
                .collect::<Result<Vec<_>, Error>>()?;
            chart = chart.series(Series::line(policy, points).with_markers());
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
