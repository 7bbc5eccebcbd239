//! A case's settings, which are spelled as one engine has them, for any policy.

use dryserve_policies::EngineOptions;
use dryserve_sim::{MAX_TOKENS, Platform};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::Error;

/// The keys that describe the deployment, rather than a policy.
const PLATFORM_KEYS: [&str; 3] = ["kv_groups", "num_ranks", "pipeline_stages"];

/// Each shared flag, and its keys in vLLM's, TensorRT-LLM's and SGLang's cases.
const SPELLINGS: [(&str, &[&str]); 8] = [
    (
        "--block-size",
        &["block_size", "tokens_per_block", "page_size"],
    ),
    (
        "--num-gpu-blocks-override",
        &["num_blocks", "max_total_tokens"],
    ),
    (
        "--max-num-seqs",
        &["max_num_seqs", "max_batch_size", "max_running_requests"],
    ),
    (
        "--max-num-batched-tokens",
        &[
            "max_num_batched_tokens",
            "max_num_tokens",
            "chunked_prefill_size",
        ],
    ),
    ("--max-model-len", &["max_model_len", "context_length"]),
    (
        "--enable-prefix-caching",
        &[
            "enable_prefix_caching",
            "enable_block_reuse",
            "disable_radix_cache",
        ],
    ),
    (
        "--async-scheduling",
        &["async_scheduling", "disable_overlap_schedule"],
    ),
    ("--enable-chunked-prefill", &["enable_chunked_prefill"]),
];

pub struct Config {
    pub platform: Platform,
    pub flags: EngineOptions,
    pub options: Vec<(String, String)>,
}

/// Whether every policy is told of this key, through the platform or a flag.
pub fn is_shared(key: &str) -> bool {
    PLATFORM_KEYS.contains(&key) || SPELLINGS.iter().any(|(_, keys)| keys.contains(&key))
}

impl Config {
    /// Reads a case's `config`. The `given` flags replace what it says.
    pub fn read(config: &Map<String, Value>, given: &EngineOptions) -> Result<Self, Error> {
        let count = |key| get::<u32>(config, key).map(|count| count.unwrap_or(1));
        let platform = Platform {
            gpu_name: String::new(),
            gpu_memory_bytes: 80 << 30,
            tensor_parallel_size: 1,
            pipeline_parallel_size: count("pipeline_stages")?,
            data_parallel_size: count("num_ranks")?,
            max_model_len: MAX_TOKENS,
            kv_groups: get(config, "kv_groups")?.unwrap_or(vec![None]),
        };
        let sizes = [
            platform.pipeline_parallel_size,
            platform.data_parallel_size,
            platform.kv_groups.len() as u32,
        ];
        if sizes.iter().any(|size| !(1..=1024).contains(size))
            || platform
                .kv_groups
                .iter()
                .flatten()
                .any(|window| !(1..=MAX_TOKENS).contains(window))
        {
            return Err(Error::Input("a case has 1 to 1024 ranks, stages and KV groups, and a window has at least one token".to_owned()));
        }
        let overridden = given.given();
        let replaced = |key: &str| {
            SPELLINGS
                .iter()
                .any(|(flag, keys)| overridden.contains(flag) && keys.contains(&key))
        };
        let text = |value: &Value| {
            value
                .as_str()
                .map_or_else(|| value.to_string(), str::to_owned)
        };
        let options = config
            .iter()
            .filter(|(key, _)| !replaced(key))
            .map(|(key, value)| (key.clone(), text(value)))
            .collect();
        Ok(Self {
            platform,
            flags: given.or(&flags(config)?),
            options,
        })
    }
}

fn flags(config: &Map<String, Value>) -> Result<EngineOptions, Error> {
    let [
        page,
        pool,
        seqs,
        budget,
        context,
        caching,
        overlap,
        chunking,
    ] = SPELLINGS.map(|(_, keys)| {
        keys.iter()
            .copied()
            .find(|&key| config.contains_key(key))
            .unwrap_or_default()
    });
    let switch = |key: &str| {
        get::<bool>(config, key).map(|on| on.map(|on| on != key.starts_with("disable")))
    };
    let (block_size, blocks) = (get::<u32>(config, page)?, get::<u32>(config, pool)?);
    let tokens_per_unit = if pool == "max_total_tokens" {
        block_size.unwrap_or(1).max(1)
    } else {
        1
    };
    Ok(EngineOptions {
        block_size,
        num_gpu_blocks_override: blocks.map(|blocks| blocks / tokens_per_unit),
        max_num_seqs: get(config, seqs)?,
        max_num_batched_tokens: get::<i64>(config, budget)?
            .and_then(|tokens| tokens.try_into().ok()),
        max_model_len: get(config, context)?,
        enable_prefix_caching: switch(caching)?,
        // TensorRT-LLM's cases say nothing of overlap, and are recorded without it.
        async_scheduling: switch(overlap)?.or(Some(false)),
        enable_chunked_prefill: switch(chunking)?,
        gpu_memory_utilization: None,
    })
}

fn get<T: DeserializeOwned>(config: &Map<String, Value>, key: &str) -> Result<Option<T>, Error> {
    let value = config.get(key).map(T::deserialize).transpose();
    value.map_err(|error| Error::Input(format!("the case's `{key}` cannot be used: {error}")))
}
