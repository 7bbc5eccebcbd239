//! One verdict, and the same warnings, in every command and every form of output.

use std::fs;

use serde_json::Value;

use crate::{dryserve, dryserve_in};

/// What a command says as text, as JSON and as a page.
struct Said {
    status: Option<i32>,
    text: String,
    json: Value,
    html: String,
}

fn say(line: &str) -> Said {
    let folder = tempfile::tempdir().unwrap();
    let args: Vec<_> = line.split_whitespace().chain(["--out", "out"]).collect();
    let output = dryserve_in(folder.path(), &args);
    let read = |name: &str| {
        let path = folder.path().join("out").join(name);
        fs::read_to_string(path).unwrap_or_else(|_| panic!("{line}: {output:?}"))
    };
    Said {
        status: output.status.code(),
        json: serde_json::from_str(&read("results.json")).unwrap(),
        html: read("report.html"),
        text: String::from_utf8_lossy(&output.stdout).into_owned(),
    }
}

/// Every command finds that one replica misses on `load`, with a warning that has `words`.
#[track_caller]
fn assert_all_miss(load: &str, words: &str) {
    let commands = [
        "run",
        "compare --repeats 1 --policy vllm:max_num_seqs=900",
        "sweep --vary seed=0",
        "plan --replicas 1 --tp 1 --max-num-seqs 1024 --max-num-batched-tokens 8192 --model-error 0",
    ];
    for command in commands {
        let said = say(&format!("{command} --policy vllm {load}"));
        assert_eq!(said.status, Some(1), "{command}: {}", said.text);
        let warnings = said
            .json
            .get("warnings")
            .unwrap_or(&said.json["runs"][0]["warnings"]);
        for form in [&said.text, &said.html, &warnings.to_string()] {
            assert!(form.contains(words), "{command}: {form}");
        }
        assert!(!said.text.contains("is met"), "{command}: {}", said.text);
    }
}

#[test]
fn an_overloaded_run_misses_however_loose_its_targets() {
    assert_all_miss(
        "--request-rate 40 --num-prompts 2000 --slo p99_ttft_ms=60000",
        "Overloaded.",
    );
}

#[test]
fn a_sample_too_short_to_show_its_overload_misses_too() {
    let load = "--request-rate 30 --num-prompts 40 --random-output-len 500";
    let without_targets = say(&format!("run {load}"));
    assert_eq!(without_targets.json["overloaded"], true);
    assert!(
        without_targets
            .text
            .contains("This run is too short to show it")
    );
    assert_all_miss(
        &format!("{load} --slo p99_ttft_ms=60000"),
        "cannot keep up with 30.0 requests",
    );
    assert_eq!(
        say(&format!("run {load} --replicas 3 --slo p99_ttft_ms=60000")).status,
        Some(0)
    );
}

#[test]
fn a_batch_that_is_still_filling_is_no_overload() {
    let folder = tempfile::tempdir().unwrap();
    // Short outputs come first, so the number of open requests grows to the end of the sample.
    let mut rows = "arrival_ms,input,output\n".to_owned();
    for index in 0..400 {
        let output = if index < 100 { 2 } else { 600 };
        rows += &format!("{},200,{output}\n", index * 11 + index % 3);
    }
    let trace = folder.path().join("rising.csv");
    fs::write(&trace, rows).unwrap();
    let load = format!("--trace {} --slo p99_ttft_ms=1000", trace.display());
    let ample = say(&format!("run {load} --replicas 50"));
    assert_eq!(
        (ample.status, &ample.json["overloaded"]),
        (Some(0), &false.into())
    );
    let plan = say(&format!(
        "plan {load} --policy vllm --tp 1 --pools 1 --max-gpus 8"
    ));
    assert!(plan.json["best"]["gpus"].is_u64(), "{}", plan.text);
}

#[test]
fn a_daily_pattern_with_no_length_is_judged_at_its_peak() {
    let load = "--request-rate 20 --rate-pattern 6,1 --slo p99_ttft_ms=30000";
    assert_all_miss(load, "MISSED");
}

#[test]
fn a_trace_that_is_mostly_one_gap_has_no_rate_to_set_or_search() {
    let folder = tempfile::tempdir().unwrap();
    let mut rows = "arrival_s,input,output\n".to_owned();
    for index in 0..400 {
        let day = if index < 40 { 0.0 } else { 86_400.0 };
        rows += &format!("{},200,20\n", day + f64::from(index) * 0.317);
    }
    let trace = folder.path().join("two-captures.csv");
    fs::write(&trace, rows).unwrap();
    for command in ["plan --max-rate", "run --request-rate 5"] {
        let line = format!("{command} --trace {}", trace.display());
        let refused = dryserve(&line);
        let error = String::from_utf8_lossy(&refused.stderr);
        assert!(error.contains("after its first 40 requests"), "{error}");
        assert_eq!(
            dryserve(&format!("{line} --trace-start 86400"))
                .status
                .code(),
            Some(0)
        );
    }
}

#[test]
fn targets_on_a_load_of_the_default_length_are_judged_in_a_steady_state() {
    // The default 1,000 requests end before the batch has filled.
    let load =
        "run --request-rate 100 --replicas 12 --random-input-len 100 --random-output-len 3000";
    let sample_ms = say(load).json["p99_tpot_ms"].as_f64().unwrap();
    let slo = format!("--slo p99_tpot_ms={}", sample_ms * 1.01);
    assert_eq!(say(&format!("{load} {slo}")).status, Some(1));
}

#[test]
fn requests_that_a_concurrency_cap_holds_back_are_misses() {
    let load = "--request-rate 100 --num-prompts 300 --max-concurrency 8";
    assert_all_miss(
        &format!("{load} --slo p99_ttft_ms=60000"),
        "--max-concurrency 8 holds back",
    );
    let without_targets = say(&format!("run {load}"));
    assert_eq!(without_targets.status, Some(0));
    assert!(
        without_targets
            .text
            .contains("Warning: --max-concurrency 8 holds back")
    );
    // A closed loop has no rate to fall behind, and a generous cap holds nothing back.
    for load in [
        "--max-concurrency 8",
        "--request-rate 2 --max-concurrency 80",
    ] {
        let said = say(&format!(
            "run --num-prompts 300 {load} --slo p99_ttft_ms=60000"
        ));
        assert_eq!(
            (said.status, &said.json["warnings"]),
            (Some(0), &serde_json::json!([]))
        );
    }
}

#[test]
fn an_output_that_is_cut_short_is_a_miss() {
    let load = "--request-rate 2 --num-prompts 50 --max-model-len 1100 --slo p99_ttft_ms=60000";
    assert_all_miss(
        load,
        "50 answers were cut short by the context limit of 1,100 tokens",
    );
}

#[test]
fn a_classs_own_limits_are_judged_whenever_anything_is() {
    let load = "--request-rate 2 --num-prompts 50 --class name=chat,ttft_ms=5";
    let missed = "of chat within TTFT 5.00 ms is MISSED";
    assert_all_miss(&format!("{load} --attainment 0.9"), missed);
    let beside_a_target = say(&format!("run {load} --slo p99_ttft_ms=60000"));
    assert_eq!(beside_a_target.status, Some(1));
    assert!(beside_a_target.text.contains(missed));
    let plan = say(&format!("plan {load} --policy vllm --tp 1 --replicas 1"));
    assert_eq!(plan.status, Some(1));
    assert!(plan.text.contains(missed));

    for only_measured in ["", "--slo p99_ttft_ms=60000 --attainment 0"] {
        let run = say(&format!("run {load} {only_measured}"));
        assert_eq!(run.status, Some(0));
        assert_eq!(run.json["attainment"], 0.0);
    }
}

#[test]
fn each_kind_of_target_must_hold_in_the_busiest_hour() {
    let folder = tempfile::tempdir().unwrap();
    // Ten quiet hours, and one in which requests come in threes.
    let mut rows = "arrival_s,input,output\n".to_owned();
    for index in 0..11 * 60 {
        let together = if (180..240).contains(&index) { 3 } else { 1 };
        for place in 0..together {
            rows += &format!(
                "{},4000,4\n",
                f64::from(index) * 60.013 + f64::from(place) * 0.02
            );
        }
    }
    let trace = folder.path().join("day.csv");
    fs::write(&trace, rows).unwrap();
    let load = format!("run --trace {} --json", trace.display());
    for target in [
        "--slo p75_ttft_ms=135",
        "--slo p92_itl_ms=30",
        "--class name=all,ttft_ms=135 --attainment 0.75",
    ] {
        let hourly = dryserve(&format!("{load} {target}"));
        let checks = &serde_json::from_slice::<Value>(&hourly.stdout).unwrap()["checks"];
        assert_eq!(hourly.status.code(), Some(1), "{target}: {checks}");
        assert_eq!(checks[0]["scope"], "from 3 h to 4 h");
        let pooled = dryserve(&format!("{load} {target} --slo-window 86400"));
        assert_eq!(pooled.status.code(), Some(0), "{target}");
    }
}

#[test]
fn keeping_gaps_by_window_changes_no_figure() {
    let load = "run --num-prompts 400 --request-rate 3 --replicas 2 --random-range-ratio 0.9";
    let plain = say(load).json;
    let windowed = format!("{load} --slo p99_itl_ms=1000 --slo-window 20");
    let quick: Value =
        serde_json::from_slice(&dryserve(&format!("{windowed} --json")).stdout).unwrap();
    let step_by_step = say(&format!("{windowed} --check")).json;
    for key in ["mean_itl_ms", "median_itl_ms", "p99_itl_ms", "steps"] {
        assert_eq!(quick[key], plain[key], "{key}");
    }
    assert!(quick["checks"][0]["scope"].is_string());
    assert_eq!(quick["checks"], step_by_step["checks"]);
}

#[test]
fn a_sweeps_plots_mark_the_points_that_were_overloaded_or_did_not_serve_everything() {
    let is_marked = |flags: &str, mark: &str| {
        say(&format!("sweep --num-prompts 1000 {flags}"))
            .html
            .contains(mark)
    };
    let key = "overloaded, or not all served";
    assert!(!is_marked("--vary request_rate=5,10", key));
    assert!(is_marked("--vary request_rate=5,100", key));
    assert!(is_marked(
        "--request-rate 5 --vary client_timeout=0.5,60",
        key
    ));
    assert!(is_marked(
        "--request-rate 100 --vary gpu=h100,b200",
        "gpu=h100 (overloaded)"
    ));
}
