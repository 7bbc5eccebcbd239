//! TensorRT-LLM's ADP balance with DeepSeek-V3 on eight B200s, beside NVIDIA's published table.
//!
//! `cargo run --release --example adp_balance`
//!
//! The table is from "ADP Balance Strategy" in TensorRT-LLM's tech blog, measured on eight GB200s.
//! It gives only the mean lengths, so their spread, the precision and the limits are our choice.

use dryserve::policies::Traffic;
use dryserve::reports::plot::{Axis, Bars};
use dryserve::reports::text::{count, fixed, millis, percent};
use dryserve::reports::{OutDir, PAGE_FILE, Page, Summary, Table};
use dryserve::sim::{Nanos, Text, Workload, random};
use dryserve::{Error, Fleet, Registry, Scenario};
use rayon::prelude::*;

const DEPLOYMENT: &str = "--model=deepseek-v3 --gpu=b200 --data-parallel-size=8 --enable-expert-parallel --quantization=nvfp4 --kv-cache-dtype=fp8 --prompt-content=text";
const POLICY: &str = "trtllm:version=1.0.0,max_batch_size=512,max_num_tokens=8192,enable_block_reuse=false,enable_padding=true,cuda_graph_max_batch_size=512";
const REQUESTS: u64 = 16_000;
/// The blog's baseline starts its last prompt after about 12,000 steps, which takes about this many.
const CLIENTS: u32 = 3584;
/// Where the last long requests land moves a run's figures by more than the last setting does.
const DRAWS: u64 = 12;
/// The mean, the standard deviation of the logarithm, and the limit of each length.
const INPUT: (f64, f64, u32) = (803.0, 0.6, 8000);
const OUTPUT: (f64, f64, u32) = (3653.0, 0.8, 32_768);

/// Each setting's name and options, and its published tokens a second and balance ratio.
const SETTINGS: [(&str, &str, f64, f64); 3] = [
    ("Baseline", "", 25_664.0, 0.5411),
    (
        "Context wait",
        ",enable_balance=true,timeout_iters=50,batching_wait_iters=0",
        33_499.0,
        0.8433,
    ),
    (
        "And batch wait",
        ",enable_balance=true,timeout_iters=50,batching_wait_iters=10",
        34_140.0,
        0.8770,
    ),
];

/// A log-normal length. Twelve uniform draws add up to a nearly normal one.
fn length((mean, sigma, limit): (f64, f64, u32), draw: u64) -> u32 {
    let normal = (0..12).map(|term| random::share(draw, term)).sum::<f64>() - 6.0;
    ((mean * libm::exp(sigma * normal - sigma * sigma / 2.0)) as u32).clamp(1, limit)
}

fn workload(seed: u64) -> Workload {
    let mut workload = Workload {
        max_concurrency: Some(CLIENTS),
        ..Workload::default()
    };
    for request in seed * REQUESTS..(seed + 1) * REQUESTS {
        let prompt = workload
            .corpus
            .append(Text::EMPTY, length(INPUT, 2 * request));
        workload.push(Nanos::ZERO, prompt, length(OUTPUT, 2 * request + 1));
    }
    workload
}

/// Tokens a second, the balance ratio and the mean TTFT, each as its mean over the draws.
fn serve(scenario: &Scenario, options: &str) -> Result<[f64; 3], Error> {
    let policy = format!("{POLICY}{options}").parse().map_err(Error::Input)?;
    let run = |seed| {
        let workload = workload(seed);
        let fleet = Fleet::new(
            scenario,
            &policy,
            &Registry::default(),
            Traffic::of(&workload),
        )?;
        let result = fleet.simulate(&workload, 0, &mut []);
        let result = result.map_err(|violation| Error::Violation {
            policy: policy.to_string(),
            violation,
        })?;
        let summary = Summary::new(&workload, &result);
        Ok([
            summary.output_throughput,
            summary.balance_ratio,
            summary.mean_ttft_ms,
        ])
    };
    let runs: Vec<_> = (0..DRAWS)
        .into_par_iter()
        .map(run)
        .collect::<Result<_, Error>>()?;
    Ok([0, 1, 2].map(|at| runs.iter().filter_map(|run| run[at]).sum::<f64>() / DRAWS as f64))
}

fn main() -> Result<(), Error> {
    let scenario = Scenario::from_args(DEPLOYMENT.split(' '))?;
    let header = [
        "Setting",
        "Tokens/s",
        "Published",
        "Speed-up",
        "Published",
        "Balance",
        "Published",
        "Mean TTFT",
    ];
    let mut table = Table::new(header);
    let mut speeds = Bars::new("Throughput over the baseline's", Axis::linear("Speed-up"));
    let mut balances = Bars::new(
        "Mean balance ratio",
        Axis::percent("Mean over fullest rank"),
    );
    let mut baseline = None;
    for (name, options, their_rate, their_balance) in SETTINGS {
        let [rate, balance, ttft_ms] = serve(&scenario, options)?;
        let (ours, theirs) = (
            rate / *baseline.get_or_insert(rate),
            their_rate / SETTINGS[0].2,
        );
        table.row([
            name.to_owned(),
            count(rate as u64),
            count(their_rate as u64),
            fixed(ours, 2),
            fixed(theirs, 2),
            percent(balance),
            percent(their_balance),
            millis(ttft_ms),
        ]);
        let [simulated, published] =
            ["dryserve", "published"].map(|source| format!("{name}, {source}"));
        speeds = speeds.bar(&simulated, ours, 0).bar(&published, theirs, 1);
        balances = balances
            .bar(simulated, balance, 0)
            .bar(published, their_balance, 1);
    }

    let mut page = Page::new("ADP balance, DeepSeek-V3 on eight B200s");
    page.paragraph("Ranks step together, so one rank's prompt stalls the other seven. Balance withholds prompts until every rank has one.");
    page.table(table.clone())
        .figures([speeds.figure("speed_up"), balances.figure("balance")]);
    page.paragraph("The published figures are NVIDIA's, on eight GB200s, with lengths and limits that are only partly known.");
    page.code(format!("{DEPLOYMENT}\n--policy={POLICY}"));
    let out = OutDir::new("dryserve-report-adp-balance", scenario.inputs());
    out.commit(&page.files(), Vec::new())?;
    println!(
        "{}\nReport: {}",
        table.text(),
        out.path(PAGE_FILE).display()
    );
    Ok(())
}
