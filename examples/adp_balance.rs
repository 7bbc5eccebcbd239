//! TensorRT-LLM's ADP balance with DeepSeek-V3 on eight B200s, beside NVIDIA's published table.
//!
//! `cargo run --release --example adp_balance`
//!
//! The table is from "ADP Balance Strategy" in TensorRT-LLM's tech blog, measured on eight GB200s.
//! It gives only the mean lengths, so their spread, the precision and the limits are our choice.

use dryserve::policies::{PolicySpec, Traffic};
use dryserve::reports::plot::{Axis, Bars};
use dryserve::reports::text::{count, fixed, millis, percent};
use dryserve::reports::{OutDir, PAGE_FILE, Page, Summary, Table};
use dryserve::sim::{Nanos, Text, Workload, random};
use dryserve::{Error, Fleet, Registry, Scenario};
use rayon::prelude::*;

const DEPLOYMENT: &str = "--model=deepseek-v3 --gpu=b200 --data-parallel-size=8 \
    --enable-expert-parallel --quantization=nvfp4 --kv-cache-dtype=fp8 --prompt-content=text";
const POLICY: &str = "trtllm:version=1.0.0,max_batch_size=512,max_num_tokens=8192,\
    enable_block_reuse=false,enable_padding=true,cuda_graph_max_batch_size=512";
const REQUESTS: u64 = 16_000;
/// The blog's baseline starts its last prompt after about 12,000 steps, which takes about this
/// many.
const CLIENTS: u32 = 3584;
/// Each setting is run with this many seeds. The timing of the last long requests changes a run's
/// throughput by more than the last setting does.
const SEEDS: u64 = 12;

/// A log-normal distribution of lengths, in tokens.
struct LogNormalLength {
    mean: f64,
    /// The standard deviation of the logarithm.
    sigma: f64,
    limit: u32,
}

const PROMPT_LENGTH: LogNormalLength = LogNormalLength {
    mean: 803.0,
    sigma: 0.6,
    limit: 8000,
};
const OUTPUT_LENGTH: LogNormalLength = LogNormalLength {
    mean: 3653.0,
    sigma: 0.8,
    limit: 32_768,
};

impl LogNormalLength {
    fn draw(&self, seed: u64) -> u32 {
        // Twelve uniform draws add up to a nearly normal one.
        let normal = (0..12).map(|term| random::share(seed, term)).sum::<f64>() - 6.0;
        let factor = libm::exp(self.sigma * normal - self.sigma * self.sigma / 2.0);
        ((self.mean * factor) as u32).clamp(1, self.limit)
    }
}

/// A row of NVIDIA's table.
struct PublishedRow {
    name: &'static str,
    /// What it adds to `POLICY`.
    options: &'static str,
    tokens_per_s: f64,
    balance_ratio: f64,
}

const PUBLISHED: [PublishedRow; 3] = [
    PublishedRow {
        name: "Baseline",
        options: "",
        tokens_per_s: 25_664.0,
        balance_ratio: 0.5411,
    },
    PublishedRow {
        name: "Context wait",
        options: ",enable_balance=true,timeout_iters=50,batching_wait_iters=0",
        tokens_per_s: 33_499.0,
        balance_ratio: 0.8433,
    },
    PublishedRow {
        name: "And batch wait",
        options: ",enable_balance=true,timeout_iters=50,batching_wait_iters=10",
        tokens_per_s: 34_140.0,
        balance_ratio: 0.8770,
    },
];

/// What dryserve predicts for a row, as means over the seeds.
struct SimulatedRow {
    tokens_per_s: f64,
    balance_ratio: f64,
    ttft_ms: f64,
}

fn workload(seed: u64) -> Workload {
    let mut workload = Workload {
        max_concurrency: Some(CLIENTS),
        ..Workload::default()
    };
    for request in seed * REQUESTS..(seed + 1) * REQUESTS {
        let prompt_len = PROMPT_LENGTH.draw(2 * request);
        let output_len = OUTPUT_LENGTH.draw(2 * request + 1);
        let prompt = workload.corpus.append(Text::EMPTY, prompt_len);
        workload.push(Nanos::ZERO, prompt, output_len);
    }
    workload
}

fn run_once(scenario: &Scenario, policy: &PolicySpec, seed: u64) -> Result<Summary, Error> {
    let workload = workload(seed);
    let traffic = Traffic::of(&workload);
    let fleet = Fleet::new(scenario, policy, &Registry::default(), traffic)?;
    match fleet.simulate(&workload, 0, &mut []) {
        Ok(result) => Ok(Summary::new(&workload, &result)),
        Err(violation) => Err(Error::Violation {
            policy: policy.to_string(),
            violation,
        }),
    }
}

fn simulate(scenario: &Scenario, options: &str) -> Result<SimulatedRow, Error> {
    let policy = format!("{POLICY}{options}").parse().map_err(Error::Input)?;
    let summaries: Vec<Summary> = (0..SEEDS)
        .into_par_iter()
        .map(|seed| run_once(scenario, &policy, seed))
        .collect::<Result<_, _>>()?;
    let mean = |metric: fn(&Summary) -> Option<f64>| {
        summaries.iter().filter_map(metric).sum::<f64>() / SEEDS as f64
    };
    Ok(SimulatedRow {
        tokens_per_s: mean(|summary| summary.output_throughput),
        balance_ratio: mean(|summary| summary.balance_ratio),
        ttft_ms: mean(|summary| summary.mean_ttft_ms),
    })
}

fn main() -> Result<(), Error> {
    let scenario = Scenario::from_args(DEPLOYMENT.split(' '))?;
    let mut rows = Vec::new();
    for published in &PUBLISHED {
        rows.push(simulate(&scenario, published.options)?);
    }

    let mut table = Table::new([
        "Setting",
        "Tokens/s",
        "Published",
        "Speed-up",
        "Published",
        "Balance",
        "Published",
        "Mean TTFT",
    ]);
    let mut speed_ups = Bars::new("Throughput over the baseline's", Axis::linear("Speed-up"));
    let mut balances = Bars::new(
        "Mean balance ratio",
        Axis::percent("Mean over fullest rank"),
    );
    for (simulated, published) in rows.iter().zip(&PUBLISHED) {
        let simulated_speed_up = simulated.tokens_per_s / rows[0].tokens_per_s;
        let published_speed_up = published.tokens_per_s / PUBLISHED[0].tokens_per_s;
        table.row([
            published.name.to_owned(),
            count(simulated.tokens_per_s as u64),
            count(published.tokens_per_s as u64),
            fixed(simulated_speed_up, 2),
            fixed(published_speed_up, 2),
            percent(simulated.balance_ratio),
            percent(published.balance_ratio),
            millis(simulated.ttft_ms),
        ]);
        let simulated_label = format!("{}, dryserve", published.name);
        let published_label = format!("{}, published", published.name);
        speed_ups = speed_ups.bar(&simulated_label, simulated_speed_up, 0).bar(
            &published_label,
            published_speed_up,
            1,
        );
        balances = balances
            .bar(simulated_label, simulated.balance_ratio, 0)
            .bar(published_label, published.balance_ratio, 1);
    }

    let mut page = Page::new("ADP balance, DeepSeek-V3 on eight B200s");
    page.paragraph(
        "Data-parallel ranks step together, so one rank's prefill stalls the other seven. ADP \
         balance holds prefills back until every rank has one.",
    );
    page.table(table.clone());
    page.figures([speed_ups.figure("speed_up"), balances.figure("balance")]);
    page.paragraph(
        "The published figures are NVIDIA's, on eight GB200s, with lengths and limits that are \
         only partly known.",
    );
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
