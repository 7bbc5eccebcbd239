//! Files that real engines and clients wrote, and the values that their guide gives for them.

use std::path::PathBuf;

use dryserve_formats::read::{
    LogOptions, MeasurementFormat, Round, Scrapes, StepTimeLine, read_bench_results, read_log,
    read_results, read_scrapes, script_csv, script_text,
};

use crate::assert_close;

fn sample(name: &str, format: Option<MeasurementFormat>) -> Vec<u8> {
    let data = PathBuf::from(std::env::var_os("DRYSERVE_DATA").expect("DRYSERVE_DATA is not set"));
    let bytes = std::fs::read(data.join("formats").join(name)).unwrap();
    assert_eq!(MeasurementFormat::recognise(&bytes), format, "{name}");
    bytes
}

fn log(name: &str) -> Vec<Round> {
    read_log(
        &sample(name, Some(MeasurementFormat::Log))[..],
        &LogOptions::default(),
    )
    .unwrap()
}

fn assert_figures(round: &Round, expected: &[(&str, f64)]) {
    for &(key, value) in expected {
        let found = round.get(key).unwrap_or(f64::NAN);
        assert!(
            (found - value).abs() <= value * 1e-5,
            "{key} is {found}, not {value}"
        );
    }
}

#[test]
#[ignore = "needs DRYSERVE_DATA"]
fn the_scripts_recorded_outputs_are_reproduced() {
    let recorded = String::from_utf8(sample("trtllm/parser-output.txt", None)).unwrap();
    let cases = recorded
        .split("# ")
        .filter_map(|case| case.split_once('\n'));
    let mut checked = 0;
    for (command, expected) in
        cases.filter(|(c, out)| !out.contains("Error") && !c.contains("current"))
    {
        let name = command.split(' ').next().unwrap();
        // The script's reading of this log is wrong, and must be asked for.
        let step_time = name.contains("overlap").then_some(StepTimeLine::SameLine);
        let text = sample(&format!("trtllm/{name}"), Some(MeasurementFormat::Log));
        let rounds = read_log(
            &text[..],
            &LogOptions {
                step_time,
                ..LogOptions::default()
            },
        )
        .unwrap();
        let output = if command.contains("--csv") {
            script_csv
        } else {
            script_text
        };
        assert_eq!(output(&rounds).unwrap(), expected, "{command}");
        checked += 1;
    }
    assert_eq!(checked, 6);
}

#[test]
#[ignore = "needs DRYSERVE_DATA"]
fn logs_that_the_script_fails_on_are_read() {
    for name in ["trtllm/made-overlap.log", "trtllm/made-current.log"] {
        assert_figures(
            &log(name)[0],
            &[
                ("ctx_time_ms", 220.0),
                ("gen_time_ms", 70.0),
                ("steps", 10.0),
            ],
        );
    }
    assert_figures(
        &log("trtllm/made-adp-two-ranks.log")[0],
        &[("ctx_requests", 6.0), ("ranks", 2.0)],
    );
    assert_figures(
        &log("trtllm/real-lines.log")[0],
        &[("steps", 1.0), ("gen_time_ms", 5.060911)],
    );
    let spellings = &log("trtllm/made-spellings.log")[0];
    assert_figures(spellings, &[("steps", 11.0), ("ctx_iterations", 1.0)]);
    assert!(spellings.notes.iter().all(|note| !note.contains("broken")));
    assert_figures(
        &log("trtllm/real-summary.txt")[0],
        &[("p99_itl_ms", 1.77), ("output_throughput", 622.56)],
    );
    let stdout = &log("vllm-bench/made-0.33.0-stdout.txt")[0];
    assert_figures(
        stdout,
        &[
            ("failed", 1.0),
            ("output_throughput", 153.06),
            ("p99.9_ttft_ms", 77.65),
        ],
    );
    assert_figures(
        &log("step-logs/vllm-real.log")[0],
        &[("gen_time_ms", 32.73)],
    );
    assert_figures(
        &log("step-logs/vllm-made-0.33.0.log")[0],
        &[("ctx_tokens", 2948.0), ("steps", 2.0)],
    );
    let sglang = &log("step-logs/sglang-real.log")[0];
    assert_figures(
        sglang,
        &[
            ("ctx_iterations", 9.0),
            ("cached_tokens", 309.0),
            ("decode_lines", 6.0),
        ],
    );
}

#[test]
#[ignore = "needs DRYSERVE_DATA"]
fn scrapes_give_the_guides_values() {
    let overall = |names: &[&str]| {
        let read = |name| {
            read_scrapes(
                &sample(
                    &format!("vllm-metrics/{name}.prom"),
                    Some(MeasurementFormat::Scrape),
                )[..],
            )
        };
        Scrapes(names.iter().flat_map(|name| read(name).unwrap()).collect())
            .overall()
            .unwrap()
    };
    let keys = [
        "prefix_cache_hit_rate",
        "finished",
        "mean_ttft_ms",
        "median_ttft_ms",
        "p99_ttft_ms",
        "kv_cache_usage",
        "running",
    ];
    let pairs = [
        (
            ["real-0.25.1-idle", "real-0.25.1-loaded"],
            [
                2480.0 / 339968.0,
                600.0,
                132.899,
                158.314,
                476.620,
                0.112239,
                64.0,
            ],
        ),
        (
            ["made-0.33.0-two-engines-t0", "made-0.33.0-two-engines-t1"],
            [0.4, 10.0, 123.0, 125.0, 247.5, 0.2, 7.0],
        ),
    ];
    for ([before, after], values) in pairs {
        assert_figures(
            &overall(&[before, after]),
            &keys.into_iter().zip(values).collect::<Vec<_>>(),
        );
        let reversed = overall(&[after, before]);
        assert!(keys[..5].iter().all(|key| reversed.figures[*key].is_null()));
    }
    assert_close(
        overall(&["real-2024-06-v0-excerpt"]).get("mean_itl_ms"),
        190.1631355 / 6.0,
    );
    assert_close(
        overall(&["real-2026-06-long-running"]).get("prefix_cache_hit_rate"),
        5819712.0 / 19106864.0,
    );
}

#[test]
#[ignore = "needs DRYSERVE_DATA"]
fn results_follow_each_clients_definitions() {
    let results =
        |name: &str| read_results(&sample(name, Some(MeasurementFormat::Results))[..]).unwrap();
    // Without its stored figures, a detailed file must give the same ones from its arrays.
    for name in ["real-2025-03-h100-detailed", "made-0.33.0-detailed"] {
        let file = sample(
            &format!("vllm-bench/{name}.json"),
            Some(MeasurementFormat::Results),
        );
        let mut arrays: serde_json::Map<_, _> = serde_json::from_slice(&file).unwrap();
        let stored = arrays.clone();
        arrays.retain(|key, _| !key.ends_with("_ms"));
        let derived = &read_bench_results(&serde_json::to_vec(&arrays).unwrap()[..]).unwrap()[0];
        let shared: Vec<_> = stored
            .iter()
            .filter_map(|(key, ms)| Some((derived.latency(key)?, ms.as_f64()?)))
            .collect();
        assert!(
            shared.len() >= 9
                && shared
                    .iter()
                    .all(|(ours, theirs)| (ours / theirs - 1.0).abs() < 1e-4)
        );
    }
    assert_figures(
        &results("vllm-bench/real-0.25.1-summary.json")[0],
        &[("output_throughput", 82.89297)],
    );
    assert_eq!(
        results("vllm-bench/real-0.25.1-all-failed.json")[0].get("p99_ttft_ms"),
        None
    );
    let aiperf = &results("clients/aiperf-records.jsonl")[0];
    assert_figures(
        aiperf,
        &[
            ("completed", 1.0),
            ("failed", 1.0),
            ("mean_tpot_ms", 5.2048325),
        ],
    );
    let guidellm = results("clients/guidellm-0.8-report.json");
    assert_eq!(guidellm.len(), 2);
    assert_figures(
        &guidellm[0],
        &[("mean_tpot_ms", 1.150846), ("median_e2el_ms", 19.269228)],
    );
}
