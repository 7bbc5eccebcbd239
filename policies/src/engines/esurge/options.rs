//! eSurge's option table. It is started from Python, so its options have no flags.

use std::ops::RangeInclusive;

use dryserve_sim::{MAX_TOKENS, Version};

use super::releases::RELEASES;
use crate::setup::option_table::{
    BLOCK_TOKENS, COUNT, FCFS_OR_PRIORITY, Integer, MEMORY_SHARE, Number, OneOf, option,
    option_table,
};
use crate::setup::{SharedFlag, Switch};

option_table! {
    /// The release whose defaults and behaviour apply
    VERSION: RangeInclusive<Version> = option("version", &RELEASES.versions())
        .trials(&["0.2.0.2"]);

    /// The longest prompt plus output; at most the model's
    MAX_MODEL_LEN: Integer = option("max_model_len", &(2..=MAX_TOKENS))
        .same_as(SharedFlag::MaxModelLen);

    /// The most running requests
    MAX_NUM_SEQS: Integer = option("max_num_seqs", &COUNT)
        .same_as(SharedFlag::MaxNumSeqs);

    /// The most tokens in a batch
    MAX_NUM_BATCHED_TOKENS: Integer = option("max_num_batched_tokens", &COUNT)
        .same_as(SharedFlag::MaxNumBatchedTokens);

    /// Tokens in a KV block
    PAGE_SIZE: Integer = option("page_size", &BLOCK_TOKENS)
        .same_as(SharedFlag::BlockSize);

    /// Blocks in the KV cache, the null block included
    NUM_PAGES: Option<Integer> = option("num_pages", &Some(2..=MAX_TOKENS))
        .converted_from(SharedFlag::NumGpuBlocksOverride);

    /// The share of GPU memory that the engine uses
    HBM_UTILIZATION: Number = option("hbm_utilization", &MEMORY_SHARE)
        .same_as(SharedFlag::GpuMemoryUtilization);

    /// Schedule the next batch while this one runs
    ASYNC_SCHEDULING: Switch = option("async_scheduling", &Switch)
        .same_as(SharedFlag::AsyncScheduling);

    /// Split a prompt to fit what is left of the token budget
    CHUNKED_PREFILL_ENABLED: Switch = option("chunked_prefill_enabled", &Switch)
        .same_as(SharedFlag::EnableChunkedPrefill);

    /// The order of the queue, and which request is preempted
    POLICY: OneOf<bool, 2> = option("policy", &FCFS_OR_PRIORITY)
        .trials(&["priority"]);

    /// The most tokens of one request in a step; 0 is no limit
    LONG_PREFILL_TOKEN_THRESHOLD: Integer =
        option("long_prefill_token_threshold", &(0..=MAX_TOKENS))
            .trials(&["0", "3"]);

    /// Tokens of free KV cache kept out of the budget for each running request
    TOKEN_SAFETY_MARGIN: Option<Integer> = option("token_safety_margin", &Some(COUNT));

    /// Reuse the KV of equal prefixes
    ENABLE_PREFIX_CACHING: Switch = option("enable_prefix_caching", &Switch)
        .same_as(SharedFlag::EnablePrefixCaching);
}
