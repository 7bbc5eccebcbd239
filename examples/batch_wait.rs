//! What TensorRT-LLM's batch waiting buys: fewer prefill steps, for a longer time to first token.
//!
//! `cargo run --release --example batch_wait`

use dryserve::reports::plot::{Axis, Chart, Series};
use dryserve::reports::text::{fixed, millis, optional, percent};
use dryserve::reports::{OutDir, PAGE_FILE, Page, Summary, Table};
use dryserve::{Registry, Scenario};

/// Short prompts, so that a prefill step is mostly overhead that waiting can share.
const LOAD: &str = "--num-prompts=6000 --request-rate=30 --random-input-len=200 \
    --random-output-len=250 --random-range-ratio=0.8";
const POLICY: &str = "trtllm:enable_padding=true,batch_wait_max_tokens_ratio=1";
/// The values of `batch_wait_timeout_iters`.
const WAITS: [u32; 7] = [0, 1, 2, 4, 8, 16, 32];

/// The run with one of the waits.
struct WaitResult<'a> {
    wait_iters: u32,
    summary: &'a Summary,
}

/// Picks a latency, in milliseconds, from a summary.
type PickLatency = fn(&Summary) -> Option<f64>;

impl WaitResult<'_> {
    /// Its place on a chart of `latency` against the ctx-phase ratio.
    fn point(&self, latency: PickLatency) -> Option<(f64, f64)> {
        Some((self.summary.ctx_phase_ratio?, latency(self.summary)?))
    }
}

fn table(results: &[WaitResult]) -> Table {
    let mut table = Table::new([
        "Wait (iterations)",
        "Ctx-phase ratio",
        "Median TTFT",
        "p99 TTFT",
        "Mean TPOT (ms)",
    ]);
    for result in results {
        let summary = result.summary;
        table.row([
            result.wait_iters.to_string(),
            optional(summary.ctx_phase_ratio, percent),
            optional(summary.median_ttft_ms, millis),
            optional(summary.p99_ttft_ms, millis),
            optional(summary.mean_tpot_ms, |tpot| fixed(tpot, 1)),
        ]);
    }
    table
}

fn empty_chart(title: &str, latency_axis: Axis) -> Chart {
    let ratio_axis = Axis::percent("Ctx-phase ratio").without_zero();
    Chart::new(title, ratio_axis, latency_axis)
}

fn line(name: &str, results: &[WaitResult], latency: PickLatency) -> Series {
    let points = results.iter().filter_map(|result| result.point(latency));
    Series::line(name, points).with_markers()
}

/// Writes each wait beside its point on the line of `latency`.
fn label_waits(mut chart: Chart, results: &[WaitResult], latency: PickLatency) -> Chart {
    for result in results {
        if let Some(point) = result.point(latency) {
            chart = chart.label(point, result.wait_iters.to_string());
        }
    }
    chart
}

fn ttft_chart(results: &[WaitResult]) -> Chart {
    let chart = empty_chart("TTFT at each wait, in iterations", Axis::log("TTFT (ms)"))
        .series(line("median", results, |summary| summary.median_ttft_ms))
        .series(line("p99", results, |summary| summary.p99_ttft_ms));
    label_waits(chart, results, |summary| summary.p99_ttft_ms)
}

fn tpot_chart(results: &[WaitResult]) -> Chart {
    let axis = Axis::linear("Mean TPOT (ms)");
    let chart = empty_chart("TPOT at each wait, in iterations", axis).series(line(
        "",
        results,
        |summary| summary.mean_tpot_ms,
    ));
    label_waits(chart, results, |summary| summary.mean_tpot_ms)
}

fn main() -> Result<(), dryserve::Error> {
    let mut flags: Vec<String> = LOAD.split(' ').map(str::to_owned).collect();
    for wait in WAITS {
        flags.push(format!("--policy={POLICY},batch_wait_timeout_iters={wait}"));
    }
    let scenario = Scenario::from_args(flags)?;
    let runs = dryserve::compare(&scenario, &Registry::default())?;
    let mut results = Vec::new();
    for (wait_iters, run) in WAITS.into_iter().zip(&runs) {
        results.push(WaitResult {
            wait_iters,
            summary: &run.summary,
        });
    }

    let table = table(&results);
    let mut page = Page::new("TensorRT-LLM's batch wait, Llama-3.1-8B on one H100");
    page.paragraph(
        "While requests are decoding, new prompts are held back for up to \
         batch_wait_timeout_iters iterations, and then prefilled together.",
    );
    page.table(table.clone());
    page.figures([
        ttft_chart(&results).figure("ttft"),
        tpot_chart(&results).figure("tpot"),
    ]);
    page.code(LOAD);
    let out = OutDir::new("dryserve-report-batch-wait", scenario.inputs());
    out.commit(&page.files(), Vec::new())?;
    println!(
        "{}\nReport: {}",
        table.text(),
        out.path(PAGE_FILE).display()
    );
    Ok(())
}
