"""`using`, with each built-in policy's options as typed keywords.

Written by `python -m dryserve._generate`. Do not edit it by hand.
"""

from __future__ import annotations

from typing import Literal, overload

from ._types import PolicyLike, Using


@overload
def using(
    name: Literal["vllm"],
    /,
    *,
    version: str = ...,
    spec_method: float | str | None = ...,
    num_speculative_tokens: float = ...,
    acceptance_rate: float = ...,
    draft_model_share: float = ...,
    enable_chunked_prefill: bool = ...,
    max_model_len: float = ...,
    max_num_batched_tokens: float = ...,
    max_num_seqs: float = ...,
    block_size: float = ...,
    num_gpu_blocks_override: float | str | None = ...,
    gpu_memory_utilization: float = ...,
    async_scheduling: bool = ...,
    enforce_eager: bool = ...,
    max_cudagraph_capture_size: float = ...,
    cudagraph_mode: str = ...,
    scheduler_reserve_full_isl: bool = ...,
    enable_prefix_caching: bool = ...,
    watermark: float = ...,
    prefix_cache_retention_interval: float = ...,
    long_prefill_token_threshold: float = ...,
    policy: str = ...,
) -> Using: ...


@overload
def using(
    name: Literal["trtllm"],
    /,
    *,
    version: str = ...,
    capacity_scheduler_policy: str = ...,
    max_seq_len: float = ...,
    max_batch_size: float = ...,
    max_num_tokens: float = ...,
    enable_chunked_prefill: bool = ...,
    context_chunking_policy: str = ...,
    tokens_per_block: float = ...,
    disable_overlap_scheduler: bool = ...,
    enable_block_reuse: bool = ...,
    free_gpu_memory_fraction: float = ...,
    num_blocks: float | str | None = ...,
    cuda_graph_max_batch_size: float = ...,
    enable_padding: bool = ...,
    break_deadlocks: bool = ...,
    enable_attention_dp: bool = ...,
    batch_wait_timeout_ms: float = ...,
    batch_wait_timeout_iters: float = ...,
    batch_wait_max_tokens_ratio: float = ...,
    enable_balance: bool = ...,
    timeout_iters: float = ...,
    batching_wait_iters: float = ...,
    waiting_queue_policy: str = ...,
) -> Using: ...


@overload
def using(
    name: Literal["sglang"],
    /,
    *,
    version: str = ...,
    page_size: float = ...,
    context_length: float = ...,
    max_running_requests: float | str | None = ...,
    chunked_prefill_size: float = ...,
    max_prefill_tokens: float = ...,
    disable_overlap_schedule: bool = ...,
    disable_radix_cache: bool = ...,
    radix_eviction_policy: str = ...,
    cuda_graph_max_bs: float = ...,
    disable_cuda_graph: bool = ...,
    mem_fraction_static: float = ...,
    max_total_tokens: float | str | None = ...,
    schedule_policy: str = ...,
    schedule_conservativeness: float = ...,
    enable_mixed_chunk: bool = ...,
    enable_priority_scheduling: bool = ...,
    schedule_low_priority_values_first: bool = ...,
    priority_scheduling_preemption_threshold: float = ...,
    max_queued_requests: float | str | None = ...,
    ignore_eos: bool = ...,
    break_deadlocks: bool = ...,
) -> Using: ...


@overload
def using(
    name: Literal["esurge"],
    /,
    *,
    version: str = ...,
    max_model_len: float = ...,
    max_num_seqs: float = ...,
    max_num_batched_tokens: float = ...,
    page_size: float = ...,
    num_pages: float | str | None = ...,
    hbm_utilization: float = ...,
    async_scheduling: bool = ...,
    chunked_prefill_enabled: bool = ...,
    long_prefill_token_threshold: float = ...,
    policy: str = ...,
    token_safety_margin: float | str | None = ...,
    enable_prefix_caching: bool = ...,
) -> Using: ...


@overload
def using(
    name: Literal["padded"],
    /,
    *,
    version: str = ...,
    slots: float = ...,
    max_model_len: float = ...,
) -> Using: ...


@overload
def using(
    name: Literal["sjf"],
    /,
    *,
    ageing_tokens_per_s: float = ...,
    by_priority: bool = ...,
    max_model_len: float = ...,
    max_num_batched_tokens: float = ...,
    max_num_seqs: float = ...,
    block_size: float = ...,
    num_gpu_blocks_override: float | str | None = ...,
    gpu_memory_utilization: float = ...,
    async_scheduling: bool = ...,
    enforce_eager: bool = ...,
    max_cudagraph_capture_size: float = ...,
    cudagraph_mode: str = ...,
    scheduler_reserve_full_isl: bool = ...,
    enable_prefix_caching: bool = ...,
    watermark: float = ...,
) -> Using: ...


@overload
def using(
    name: Literal["fair"],
    /,
    *,
    output_token_weight: float = ...,
    by_priority: bool = ...,
    max_model_len: float = ...,
    max_num_batched_tokens: float = ...,
    max_num_seqs: float = ...,
    block_size: float = ...,
    num_gpu_blocks_override: float | str | None = ...,
    gpu_memory_utilization: float = ...,
    async_scheduling: bool = ...,
    enforce_eager: bool = ...,
    max_cudagraph_capture_size: float = ...,
    cudagraph_mode: str = ...,
    scheduler_reserve_full_isl: bool = ...,
    enable_prefix_caching: bool = ...,
    watermark: float = ...,
) -> Using: ...


@overload
def using(
    name: Literal["deadline"],
    /,
    *,
    ttft_ms: float = ...,
    tpot_ms: float = ...,
    min_chunk_tokens: float = ...,
    max_model_len: float = ...,
    max_num_batched_tokens: float = ...,
    max_num_seqs: float = ...,
    block_size: float = ...,
    num_gpu_blocks_override: float | str | None = ...,
    gpu_memory_utilization: float = ...,
    async_scheduling: bool = ...,
    enforce_eager: bool = ...,
    max_cudagraph_capture_size: float = ...,
    cudagraph_mode: str = ...,
    scheduler_reserve_full_isl: bool = ...,
    enable_prefix_caching: bool = ...,
    watermark: float = ...,
) -> Using: ...


@overload
def using(name: PolicyLike, /, **options: object) -> Using: ...


def using(name: PolicyLike, /, **options: object) -> Using:
    """A policy with options, as `NAME:key=value` is on the command line. The options of a class are
    the arguments of its `__init__`, and the limits of vLLM's engine. Defaults here are for the
    default model and GPU; `policies` gives them for others.

    Options of "vllm":
        version: The release whose defaults and behaviour apply. Default: 0.33.0.
        spec_method: The source of draft tokens for speculative decoding. Default: none.
        num_speculative_tokens: Draft tokens in each step; 3 if a method is set. Default: 0.
        acceptance_rate: The chance that a draft token is accepted if those before it were. Default:
            0.7.
        draft_model_share: The draft model's weights as a share of the target's. Default: 0.1.
        enable_chunked_prefill: Split a prompt to fit the token budget. Default: true.
        max_model_len: The longest prompt plus output; at most the model's. Default: 131072.
        max_num_batched_tokens: The most tokens in a batch. Default: 8192.
        max_num_seqs: The most running requests. Default: 1024.
        block_size: Tokens in a KV block. Default: 16.
        num_gpu_blocks_override: Blocks in the KV cache, the null block included. Default: none.
        gpu_memory_utilization: The share of GPU memory that the engine uses. Default: 0.92.
        async_scheduling: Schedule the next batch while this one runs. Default: true.
        enforce_eager: Use no CUDA graphs. Default: false.
        max_cudagraph_capture_size: The most tokens in a CUDA graph. Default: 512.
        cudagraph_mode: Full CUDA graphs for decode batches, piecewise ones, or both. Default:
            FULL_AND_PIECEWISE.
        scheduler_reserve_full_isl: Admit a request only if its whole prompt fits in the KV cache.
            Default: true.
        enable_prefix_caching: Reuse the KV of equal prefixes. Default: true.
        watermark: The share of the KV cache that an admission leaves free. Default: 0.
        prefix_cache_retention_interval: 0: sliding-window layers are cached only where a known
            prefix ends; none: everywhere. Default: 0.
        long_prefill_token_threshold: The most tokens of one request in a step; 0 is no limit.
            Default: 0.
        policy: The order of the queue, and which request is preempted. Default: fcfs.

    Options of "trtllm":
        version: The release whose defaults and behaviour apply. Default: 1.3.0.
        capacity_scheduler_policy: How KV blocks are reserved. Default: GUARANTEED_NO_EVICT.
        max_seq_len: The longest prompt plus output; at most the model's. Default: 131072.
        max_batch_size: The most active requests on a rank. Default: 2048.
        max_num_tokens: The most tokens in a rank's batch. Default: 8192.
        enable_chunked_prefill: Split prompts to fit the token budget. Default: false.
        context_chunking_policy: How the token budget is shared between prompts. Default:
            FIRST_COME_FIRST_SERVED.
        tokens_per_block: Tokens in a KV block, and the unit of prefill chunks. Default: 32.
        disable_overlap_scheduler: Wait for each batch before scheduling the next. Default: false.
        enable_block_reuse: Reuse the KV of equal prefixes. Default: true.
        free_gpu_memory_fraction: The share of free GPU memory that goes to the KV cache. Default:
            0.9.
        num_blocks: Blocks in each rank's KV cache, instead of a share. Default: none.
        cuda_graph_max_batch_size: The largest decode batch that runs as a CUDA graph; 0 is none.
            Default: 128.
        enable_padding: Pad decode batches to the next CUDA graph size. Default: false.
        break_deadlocks: Not the engine's own: go on where its rules would hang. Default: true.
        enable_attention_dp: Whether ranks have their own requests; --data-parallel-size sets it.
            Default: false.
        batch_wait_timeout_ms: How long every iteration waits for more arrivals. Default: 0.
        batch_wait_timeout_iters: Iterations for which a small prefill batch is held back. Default:
            0.
        batch_wait_max_tokens_ratio: The share of the token budget that ends that wait. Default: 0.
        enable_balance: Hold prefill back until every rank has some. Default: false.
        timeout_iters: The longest such wait, in iterations. Default: 50.
        batching_wait_iters: Iterations waited after that, for more prompts. Default: 10.
        waiting_queue_policy: The order of the requests that wait beyond max_batch_size. Default:
            fcfs.

    Options of "sglang":
        version: The release whose defaults and behaviour apply. Default: 1.0.1.
        page_size: Tokens in a KV block. Default: 1.
        context_length: The longest prompt plus output; at most the model's. Default: 131072.
        max_running_requests: The most running requests of all ranks; none: from the KV cache's
            size. Default: none.
        chunked_prefill_size: The most prefill tokens of all ranks in a step; -1 is off. Default:
            8192.
        max_prefill_tokens: A prefill batch takes no more requests past this; at least the chunk
            size. Default: 16384.
        disable_overlap_schedule: Wait for each batch before scheduling the next. Default: false.
        disable_radix_cache: Turn prefix caching off. Default: false.
        radix_eviction_policy: Which leaves of the radix cache are evicted first. Default: lru.
        cuda_graph_max_bs: The largest decode batch that runs as a CUDA graph. Default: 256.
        disable_cuda_graph: Use no CUDA graphs. Default: false.
        mem_fraction_static: The share of GPU memory for weights and the KV cache. Default: 0.829.
        max_total_tokens: Tokens in each rank's KV cache, instead of a share. Default: none.
        schedule_policy: The order of the queue. Default: fcfs.
        schedule_conservativeness: Scales the output that running requests are expected to have
            left. Default: 1.
        enable_mixed_chunk: Let running requests decode in prefill batches. Default: false.
        enable_priority_scheduling: Sort by priority first, and let a request preempt less urgent
            ones. Default: false.
        schedule_low_priority_values_first: On, since dryserve's priorities are in vLLM's sense.
            Default: true.
        priority_scheduling_preemption_threshold: A preempted request's priority must be worse by
            more than this. Default: 10.
        max_queued_requests: The longest queue; later arrivals are rejected. Default: none.
        ignore_eos: Whether requests say that they run to their limit; on for exact lengths.
            Default: false.
        break_deadlocks: Not the engine's own: go on where its rules would hang. Default: true.

    Options of "esurge":
        version: The release whose defaults and behaviour apply. Default: 0.3.0.
        max_model_len: The longest prompt plus output; at most the model's. Default: 8192.
        max_num_seqs: The most running requests. Default: 256.
        max_num_batched_tokens: The most tokens in a batch. Default: 2048.
        page_size: Tokens in a KV block. Default: 128.
        num_pages: Blocks in the KV cache, the null block included. Default: none.
        hbm_utilization: The share of GPU memory that the engine uses. Default: 0.85.
        async_scheduling: Schedule the next batch while this one runs. Default: true.
        chunked_prefill_enabled: Split a prompt to fit what is left of the token budget. Default:
            false.
        long_prefill_token_threshold: The most tokens of one request in a step; 0 is no limit.
            Default: 2048.
        policy: The order of the queue, and which request is preempted. Default: fcfs.
        token_safety_margin: Tokens of free KV cache kept out of the budget for each running
            request. Default: none.
        enable_prefix_caching: Reuse the KV of equal prefixes. Default: true.

    Options of "padded":
        version: The release whose defaults and behaviour apply. Default: 0.1.9.
        slots: Rows of the batch tensor. Default: 16.
        max_model_len: The longest prompt plus output; at most the model's. Default: 131072.

    Options of "sjf":
        ageing_tokens_per_s: How many prompt tokens a second of waiting makes up for. Default: 1000.
        by_priority: Admit the most urgent class first. Default: false.
        max_model_len: The longest prompt plus output; at most the model's. Default: 131072.
        max_num_batched_tokens: The most tokens in a batch. Default: 8192.
        max_num_seqs: The most running requests. Default: 1024.
        block_size: Tokens in a KV block. Default: 16.
        num_gpu_blocks_override: Blocks in the KV cache, the null block included. Default: none.
        gpu_memory_utilization: The share of GPU memory that the engine uses. Default: 0.92.
        async_scheduling: Schedule the next batch while this one runs. Default: true.
        enforce_eager: Use no CUDA graphs. Default: false.
        max_cudagraph_capture_size: The most tokens in a CUDA graph. Default: 512.
        cudagraph_mode: Full CUDA graphs for decode batches, piecewise ones, or both. Default:
            FULL_AND_PIECEWISE.
        scheduler_reserve_full_isl: Admit a request only if its whole prompt fits in the KV cache.
            Default: true.
        enable_prefix_caching: Reuse the KV of equal prefixes. Default: true.
        watermark: The share of the KV cache that an admission leaves free. Default: 0.

    Options of "fair":
        output_token_weight: The charge for an output token, in prompt tokens. Default: 2.
        by_priority: Admit the most urgent class first, and share fairly within each priority.
            Default: false.
        max_model_len: The longest prompt plus output; at most the model's. Default: 131072.
        max_num_batched_tokens: The most tokens in a batch. Default: 8192.
        max_num_seqs: The most running requests. Default: 1024.
        block_size: Tokens in a KV block. Default: 16.
        num_gpu_blocks_override: Blocks in the KV cache, the null block included. Default: none.
        gpu_memory_utilization: The share of GPU memory that the engine uses. Default: 0.92.
        async_scheduling: Schedule the next batch while this one runs. Default: true.
        enforce_eager: Use no CUDA graphs. Default: false.
        max_cudagraph_capture_size: The most tokens in a CUDA graph. Default: 512.
        cudagraph_mode: Full CUDA graphs for decode batches, piecewise ones, or both. Default:
            FULL_AND_PIECEWISE.
        scheduler_reserve_full_isl: Admit a request only if its whole prompt fits in the KV cache.
            Default: true.
        enable_prefix_caching: Reuse the KV of equal prefixes. Default: true.
        watermark: The share of the KV cache that an admission leaves free. Default: 0.

    Options of "deadline":
        ttft_ms: The TTFT target of requests that have none; --slo sets it too. Default: 1000.
        tpot_ms: The TPOT target of requests that have none; --slo sets it too. Default: 50.
        min_chunk_tokens: Prompt tokens that a step takes whatever the slack. Default: 256.
        max_model_len: The longest prompt plus output; at most the model's. Default: 131072.
        max_num_batched_tokens: The most tokens in a batch. Default: 8192.
        max_num_seqs: The most running requests. Default: 1024.
        block_size: Tokens in a KV block. Default: 16.
        num_gpu_blocks_override: Blocks in the KV cache, the null block included. Default: none.
        gpu_memory_utilization: The share of GPU memory that the engine uses. Default: 0.92.
        async_scheduling: Schedule the next batch while this one runs. Default: true.
        enforce_eager: Use no CUDA graphs. Default: false.
        max_cudagraph_capture_size: The most tokens in a CUDA graph. Default: 512.
        cudagraph_mode: Full CUDA graphs for decode batches, piecewise ones, or both. Default:
            FULL_AND_PIECEWISE.
        scheduler_reserve_full_isl: Admit a request only if its whole prompt fits in the KV cache.
            Default: true.
        enable_prefix_caching: Reuse the KV of equal prefixes. Default: true.
        watermark: The share of the KV cache that an admission leaves free. Default: 0.
    """
    return Using(name, options)
