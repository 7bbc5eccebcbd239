use dryserve_cost::{DeploymentOptions, Model, MoeBackend, Precision, PromptContent};
use serde_json::{Value, json};

use crate::options;

fn read(changes: Value) -> Result<Model, String> {
    let mut config = json!({
        "architectures": ["MistralForCausalLM"], "model_type": "mistral", "hidden_size": 512,
        "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 8,
        "vocab_size": 1000, "max_position_embeddings": 2048,
    });
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    Model::find(folder.path().to_str().unwrap()).map_err(|error| error.to_string())
}

#[test]
fn variants_of_a_built_in_model_share_its_shape() {
    let found = |name| Model::find(name).map(|model| (model.name, model.precision)).unwrap();
    assert_eq!(
        found("meta-llama/Meta-Llama-3.1-8B-Instruct"),
        ("llama-3.1-8b".into(), Precision::Bf16)
    );
    assert_eq!(found("deepseek-ai/DeepSeek-R1-0528"), ("deepseek-r1".into(), Precision::Fp8Block));
    assert_eq!(found("Qwen/Qwen3-235B-A22B-Instruct-2507-FP8").1, Precision::Fp8Block);
    assert_eq!(found("nvidia/Llama-3.3-70B-Instruct-FP4").1, Precision::Nvfp4);
    assert_eq!(found("meta-llama/Llama-4-Scout-17B-16E-Instruct").1, Precision::Bf16);
    // A distilled model is not the one that it is named after.
    assert!(Model::find("deepseek-ai/DeepSeek-R1-Distill-Llama-8B").is_err());
    assert!(
        Model::find("lama-3.1-8b").unwrap_err().to_string().contains("did you mean `llama-3.1-8b`")
    );
}

#[test]
fn a_config_gives_defaults_windows_and_precision() {
    let plain = read(json!({})).unwrap();
    assert_eq!((plain.attention.kv_heads, plain.attention.head_dim), (8, 64));
    assert_eq!(read(json!({"sliding_window": 256})).unwrap().kv_groups(), [Some(256)]);
    let blocks = json!({"quant_method": "fp8", "weight_block_size": [128, 128]});
    assert_eq!(
        read(json!({"quantization_config": blocks})).unwrap().precision,
        Precision::Fp8Block
    );
}

#[test]
fn what_is_not_modelled_is_refused_by_name() {
    let refusals = [
        (json!({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}), "MambaForCausalLM"),
        (
            json!({"architectures": ["MistralForSequenceClassification"]}),
            "ForSequenceClassification",
        ),
        (json!({"quantization_config": {"quant_method": "awq"}}), "awq"),
        (json!({"hidden_size": -1}), "hidden_size"),
        (json!({"num_attention_heads": 0}), "num_attention_heads"),
        (json!({"num_local_experts": 2, "num_experts_per_tok": 3}), "num_experts_per_tok"),
    ];
    for (changes, named) in refusals {
        let error = read(changes).unwrap_err();
        assert!(error.contains(named) && error.contains("config.json"), "{error}");
    }
}

#[test]
fn options_that_cannot_apply_are_errors() {
    let dense = || options("llama-3.1-8b", "h100", 1);
    let faults = [
        (options("qwen2.5-7b", "h100", 8), "can be 1, 2, 4, 28"),
        (options("llama-3.1-8b", "h100", 0), "at least 1"),
        (options("llama-3.1-8b", "h1000", 1), "did you mean `h100`"),
        (DeploymentOptions { enable_expert_parallel: true, ..dense() }, "no experts"),
        (DeploymentOptions { moe_backend: Some(MoeBackend::Triton), ..dense() }, "no experts"),
        (DeploymentOptions { prompt_content: Some(PromptContent::Text), ..dense() }, "no experts"),
        (DeploymentOptions { pipeline_parallel_size: Some(33), ..dense() }, "only 32 layers"),
        (
            DeploymentOptions { quantization: Some("int3".into()), ..dense() },
            "unknown quantization",
        ),
        (
            DeploymentOptions {
                moe_backend: Some(MoeBackend::Trtllm),
                ..options("deepseek-v3", "h200", 8)
            },
            "no timings",
        ),
    ];
    for (options, named) in faults {
        let error = options.resolve().unwrap_err().to_string();
        assert!(error.contains(named), "{error}");
    }
}
