//! Whole public traces.

use serde_json::Value;

use crate::{data, dryserve_in, json_of, repository};

fn on_trace(command: &str, trace: &str, flags: &str) -> Value {
    let trace = data(trace);
    let args = [command, "--json", "--trace", trace.to_str().unwrap()]
        .into_iter()
        .chain(flags.split(' '));
    json_of(dryserve_in(repository(), &args.collect::<Vec<_>>()))
}

#[test]
#[ignore = "needs DRYSERVE_DATA"]
fn every_engine_serves_all_of_the_azure_conversations() {
    let runs = on_trace(
        "compare",
        "traces/azure/AzureLLMInferenceTrace_conv.csv.gz",
        "--policy vllm --policy trtllm --policy sglang --policy esurge",
    );
    for run in runs["runs"].as_array().unwrap() {
        assert_eq!(
            [&run["completed"], &run["total_output_tokens"]],
            [19_366, 4_088_665],
            "{}",
            run["policy"]
        );
    }
}

#[test]
#[ignore = "needs DRYSERVE_DATA"]
fn mooncake_hits_as_often_as_in_other_simulators_and_more_with_cache_aware_routing() {
    let hit_rate = |router| {
        let flags = format!("--replicas 8 --max-num-seqs 256 --router {router}");
        on_trace("run", "traces/mooncake/conversation_trace.jsonl.gz", &flags)["prefix_cache_hit_rate"].as_f64().unwrap()
    };
    assert!((hit_rate("round-robin") - 0.059).abs() < 0.003);
    assert!(hit_rate("cache-aware") > 0.15);
}
