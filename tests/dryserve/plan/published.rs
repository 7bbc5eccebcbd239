//! Plans for whole public traces.

use serde_json::Value;

use super::{assert_is_smallest, assert_passes, rerun};
use crate::{data, dryserve_in, repository};

fn plan(trace: &str, flags: &str) -> Value {
    let trace = data(trace);
    let args = ["plan", "--json", "--trace", trace.to_str().unwrap()]
        .into_iter()
        .chain(flags.split_whitespace());
    serde_json::from_slice(&dryserve_in(repository(), &args.collect::<Vec<_>>()).stdout).unwrap()
}

#[test]
#[ignore = "needs DRYSERVE_DATA"]
fn the_azure_conversations_get_a_fleet_from_three_gpu_types() {
    let flags = "--model llama-3.1-70b --price h100=2.5 --price h200=3.2 --price b200=5.5 \
        --slo p99_ttft_ms=1000 --slo p99_tpot_ms=50";
    let plan = plan("traces/azure/AzureLLMInferenceTrace_conv.csv.gz", flags);
    assert_passes(&plan["best"]);
    assert_is_smallest(&plan["bare_minimum"]);
    assert_eq!(plan["model_error"]["survives"], true);
    let count = |key: &str| plan["search"][key].as_u64().unwrap();
    assert!(count("fleets") >= 500 && count("stopped_early") > 0 && count("pruned_by_memory") > 0);
    assert_eq!(plan["spread"].as_array().unwrap().len(), 6);
}

#[test]
#[ignore = "needs DRYSERVE_DATA"]
fn a_second_to_mooncakes_first_token_is_out_of_reach_on_one_gpu() {
    let plan = plan(
        "traces/mooncake/conversation_trace.jsonl.gz",
        "--tp 1 --policy vllm --slo p99_ttft_ms=1000",
    );
    let answer = plan["answer"].as_str().unwrap();
    assert!(
        plan["best"].is_null()
            && answer.contains("the p99 prompt")
            && answer.contains("alone takes")
    );

    let nearest = &plan["out_of_reach"]["nearest"]["fleet"];
    assert_passes(nearest);
    let hit_rate = |router| {
        rerun(nearest, &["--router", router]).1["prefix_cache_hit_rate"]
            .as_f64()
            .unwrap()
    };
    assert!(hit_rate("cache-aware") > 2.0 * hit_rate("round-robin"));
}
