//! The public traces, against facts that were computed independently.

use std::path::PathBuf;

use dryserve_workloads::{WorkloadOptions, trace_format};
use serde_json::Value;

use crate::{options, shapes};

fn data(path: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("DRYSERVE_DATA").expect("DRYSERVE_DATA is set")).join(path)
}

fn trace(path: &str, flags: &str) -> WorkloadOptions {
    WorkloadOptions {
        trace: Some(data(path)),
        ..options(flags)
    }
}

#[test]
#[ignore = "needs DRYSERVE_DATA"]
fn every_trace_reproduces_its_facts() {
    let facts = std::fs::read(data("traces/facts.json")).unwrap();
    let facts: serde_json::Map<String, Value> = serde_json::from_slice(&facts).unwrap();
    assert!(facts.len() >= 17);
    for (name, expected) in facts {
        let path = format!("traces/{name}");
        let found = serde_json::to_value(trace(&path, "").facts().unwrap()).unwrap();
        for (key, value) in expected.as_object().unwrap() {
            assert!(
                found[key] == *value || key.starts_with("sha256"),
                "{name} {key}: {found}"
            );
        }
        let requests = trace(&path, "--request-rate 1")
            .build(0)
            .unwrap()
            .workload
            .requests;
        let input: u64 = requests.iter().map(|r| u64::from(r.prompt_len)).sum();
        let output: u64 = requests.iter().map(|r| u64::from(r.output_len)).sum();
        assert_eq!(
            [
                expected["input_tokens"] == input,
                expected["output_tokens"] == output
            ],
            [true; 2]
        );
    }
}

#[test]
#[ignore = "needs DRYSERVE_DATA"]
fn two_spellings_of_one_trace_agree() {
    let read = |path| shapes(&trace(path, "").build(0).unwrap().workload);
    let azure = read("traces/azure/AzureLLMInferenceTrace_conv.csv.gz");
    assert!(azure == read("traces/vidur/splitwise_conv.csv.gz"));
}

#[test]
#[ignore = "needs DRYSERVE_DATA"]
fn benchmark_results_replay_their_successful_requests() {
    for (path, requests, input_tokens) in [
        ("formats/vllm-bench/made-0.33.0-detailed.json", 19, 1294),
        (
            "formats/vllm-bench/real-2025-03-h100-detailed.json",
            100,
            93_766,
        ),
        ("formats/clients/aiperf-records.jsonl", 1, 550),
    ] {
        let found = trace(path, "").build(0).unwrap().workload.requests;
        assert_eq!(
            (found.len(), found.iter().map(|r| r.prompt_len).sum()),
            (requests, input_tokens)
        );
    }
}

#[test]
#[ignore = "needs DRYSERVE_DATA"]
fn logs_and_summaries_are_not_traces() {
    for folder in [
        "trtllm",
        "step-logs",
        "vllm-metrics",
        "vllm-bench",
        "clients",
    ] {
        for entry in std::fs::read_dir(data("formats").join(folder)).unwrap() {
            let path = entry.unwrap().path();
            let name = path.file_name().unwrap().to_string_lossy();
            let has_requests = name.contains("detailed") || name.contains("records");
            assert_eq!(trace_format(&path).is_some(), has_requests, "{name}");
        }
    }
}
