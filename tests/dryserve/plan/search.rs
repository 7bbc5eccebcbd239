//! The search against one that simulates everything, and its shortcuts one by one.

use dryserve::jobs::{Job, Local, Outcome};
use dryserve::plan::Options;
use dryserve::{Registry, Scenario};

use super::{plan, scenario};

const MAX_GPUS: u32 = 6;

fn passes(scenario: &Scenario) -> bool {
    let run = dryserve::run(scenario, &Registry::default());
    run.is_ok_and(|run| run.meets_targets())
}

/// The fewest GPUs that pass, of every fleet with one pool and no sequence limit that `plan` knows.
fn fewest_gpus(flags: &str, gpu: &str) -> Option<u32> {
    let mut kinds = Vec::new();
    for policy in ["vllm", "trtllm", "sglang"] {
        for budget in ["", "8192", "2048", "512"] {
            let budget = if budget.is_empty() {
                String::new()
            } else {
                format!("--max-num-batched-tokens {budget}")
            };
            kinds.extend(
                ["round-robin", "least-loaded"]
                    .map(|router| format!("--policy {policy} {budget} --router {router}")),
            );
        }
    }
    (1..=MAX_GPUS).find(|gpus| {
        [1, 2, 4]
            .into_iter()
            .filter(|tensor| gpus % tensor == 0)
            .any(|tensor| {
                let fleet = format!(
                    "{flags} --gpu {gpu} --tp {tensor} --replicas {}",
                    gpus / tensor
                );
                kinds
                    .iter()
                    .any(|kind| passes(&scenario(&format!("{fleet} {kind}"))))
            })
    })
}

#[test]
fn the_bare_minimum_is_what_exhaustive_search_finds() {
    let cases = [
        "--request-rate 40 --random-input-len 2000 --slo p99_ttft_ms=400",
        "--request-rate 25 --random-input-len 3000 --slo p90_tpot_ms=25 --slo p99_ttft_ms=2000",
        "--request-rate 90 --random-input-len 500 --burstiness 0.2 --slo mean_ttft_ms=70",
        "--request-rate 5 --random-input-len 6000 --slo median_ttft_ms=130",
        "--request-rate 30 --random-input-len 1000 --slo p99_e2el_ms=350 --slo p99_itl_ms=30",
        "--request-rate 3 --random-input-len 100 --slo p99_tpot_ms=5.5",
        "--random-input-len 2000 --slo p99_ttft_ms=2000",
    ];
    let mut answers = Vec::new();
    for (seed, case) in cases.iter().enumerate() {
        let flags = format!(
            "--num-prompts 80 --random-output-len 20 --random-range-ratio 0.8 --max-num-seqs 128 --seed {seed} {case}"
        );
        for gpu in ["h100", "a100"] {
            let options = Options {
                gpus: vec![gpu.to_owned()],
                max_gpus: Some(MAX_GPUS),
                pools: Some(1),
                ..Options::default()
            };
            let found = plan(&flags, &options).bare_minimum.map(|fleet| fleet.gpus);
            assert_eq!(found, fewest_gpus(&flags, gpu), "{gpu} {case}");
            answers.push(found);
        }
    }
    assert!(
        answers.contains(&None) && answers.iter().flatten().filter(|&&gpus| gpus > 2).count() >= 3,
        "{answers:?}"
    );
}

#[test]
fn it_finds_a_fleet_that_passes_though_a_larger_one_misses() {
    // Every fourth prompt is long, so with two or four replicas in turn, one gets them all.
    let rows = (0..200).map(|index| {
        format!(
            "{},{},2\n",
            index * 40,
            if index % 4 == 0 { 8000 } else { 10 }
        )
    });
    let folder = tempfile::tempdir().unwrap();
    let trace = folder.path().join("trace.csv");
    std::fs::write(
        &trace,
        format!("arrival_ms,input,output\n{}", rows.collect::<String>()),
    )
    .unwrap();
    let flags = format!(
        "--trace {} --tp 1 --policy vllm --router round-robin --max-num-batched-tokens 8192 --slo p99_ttft_ms=500",
        trace.display()
    );
    assert_eq!(
        [2, 3, 4].map(|replicas| passes(&scenario(&format!("{flags} --replicas {replicas}")))),
        [false, true, false]
    );
    assert_eq!(
        plan(
            &flags,
            &Options {
                pools: Some(1),
                ..Options::default()
            }
        )
        .best
        .unwrap()
        .replicas,
        3
    );
}

#[test]
fn a_run_gives_up_only_if_it_would_miss() {
    let local = Local::new(&Registry::default());
    let load =
        "--num-prompts 150 --request-rate 25 --random-range-ratio 0.9 --random-output-len 10";
    let whole = dryserve::run(&scenario(load), &Registry::default()).unwrap();
    for key in [
        "p99_ttft_ms",
        "median_ttft_ms",
        "mean_ttft_ms",
        "p90_tpot_ms",
        "mean_tpot_ms",
        "p99_e2el_ms",
    ] {
        let outcome = |factor: f64| {
            let limit = whole.summary.latency(key).unwrap() * factor;
            local
                .run_one(&Job {
                    give_up: true,
                    ..Job::new(&scenario(&format!("{load} --slo {key}={limit}")))
                })
                .unwrap()
        };
        assert_eq!(
            outcome(1.0).finished().unwrap().summary,
            whole.summary,
            "{key}"
        );
        assert!(matches!(outcome(0.3), Outcome::GaveUp(..100)), "{key}");
    }
}
