//! What TensorRT-LLM's batch waiting buys: fewer context steps, for a longer time to first token.
//!
//! `cargo run --release --example batch_wait`

use dryserve::reports::plot::{Axis, Chart, Series};
use dryserve::reports::text::{fixed, millis, optional, percent};
use dryserve::reports::{OutDir, PAGE_FILE, Page, Summary, Table};
use dryserve::{Registry, Scenario};

/// Short prompts, so that a context step is mostly overhead that waiting can share.
const LOAD: &str = "--num-prompts=6000 --request-rate=30 --random-input-len=200 --random-output-len=250 --random-range-ratio=0.8";
const WAITS: [u32; 7] = [0, 1, 2, 4, 8, 16, 32];

fn main() -> Result<(), dryserve::Error> {
    let policies = WAITS.map(|wait| format!("--policy=trtllm:enable_padding=true,batch_wait_max_tokens_ratio=1,batch_wait_timeout_iters={wait}"));
    let scenario = Scenario::from_args(LOAD.split(' ').map(str::to_owned).chain(policies))?;
    let runs = dryserve::compare(&scenario, &Registry::default())?;
    let summaries = || WAITS.into_iter().zip(runs.iter().map(|run| &run.summary));

    let mut table = Table::new([
        "Wait (iterations)",
        "Ctx-phase ratio",
        "Median TTFT",
        "p99 TTFT",
        "Mean TPOT (ms)",
    ]);
    for (wait, summary) in summaries() {
        let [median, p99] =
            [summary.median_ttft_ms, summary.p99_ttft_ms].map(|ttft| optional(ttft, millis));
        let tpot = optional(summary.mean_tpot_ms, |tpot| fixed(tpot, 1));
        table.row([
            wait.to_string(),
            optional(summary.ctx_phase_ratio, percent),
            median,
            p99,
            tpot,
        ]);
    }
    let against_ratio = |label: &str, value: fn(&Summary) -> Option<f64>| {
        let points =
            summaries().filter_map(|(_, summary)| summary.ctx_phase_ratio.zip(value(summary)));
        Series::line(label, points).with_markers()
    };
    let labelled = |chart: Chart, value: fn(&Summary) -> Option<f64>| {
        let points = summaries().filter_map(|(wait, summary)| {
            Some((summary.ctx_phase_ratio.zip(value(summary))?, wait))
        });
        points.fold(chart, |chart, (point, wait)| {
            chart.label(point, wait.to_string())
        })
    };
    let ratio = || Axis::percent("Ctx-phase ratio").without_zero();
    let ttft = Chart::new(
        "TTFT at each wait, in iterations",
        ratio(),
        Axis::log("TTFT (ms)"),
    )
    .series(against_ratio("median", |summary| summary.median_ttft_ms))
    .series(against_ratio("p99", |summary| summary.p99_ttft_ms));
    let tpot = Chart::new(
        "TPOT at each wait, in iterations",
        ratio(),
        Axis::linear("Mean TPOT (ms)"),
    )
    .series(against_ratio("", |summary| summary.mean_tpot_ms));
    let (ttft, tpot) = (
        labelled(ttft, |summary| summary.p99_ttft_ms),
        labelled(tpot, |summary| summary.mean_tpot_ms),
    );

    let mut page = Page::new("TensorRT-LLM's batch wait, Llama-3.1-8B on one H100");
    page.paragraph("While requests are decoding, new prompts are withheld for up to batch_wait_timeout_iters iterations, and then run together.");
    page.table(table.clone())
        .figures([ttft.figure("ttft"), tpot.figure("tpot")])
        .code(LOAD);
    let out = OutDir::new("dryserve-report-batch-wait", scenario.inputs());
    out.commit(&page.files(), Vec::new())?;
    println!(
        "{}\nReport: {}",
        table.text(),
        out.path(PAGE_FILE).display()
    );
    Ok(())
}
