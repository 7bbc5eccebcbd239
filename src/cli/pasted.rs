//! Flags of `vllm serve` and `vllm bench serve` that come along when a command is pasted.

use std::ffi::OsString;

/// Flags that change nothing that is simulated, each with the values for which that is so. No
/// values means a switch, and `*` any value.
const IRRELEVANT: [(&str, &[&str]); 19] = [
    ("--host", &["*"]),
    ("--port", &["*"]),
    ("--base-url", &["*"]),
    ("--endpoint", &["*"]),
    ("--backend", &["*"]),
    ("--api-key", &["*"]),
    ("--served-model-name", &["*"]),
    ("--tokenizer", &["*"]),
    ("--download-dir", &["*"]),
    ("--percentile-metrics", &["*"]),
    ("--metric-percentiles", &["*"]),
    ("--dataset-name", &["random"]),
    ("--dtype", &["auto", "bfloat16", "float16", "half"]),
    ("--trust-remote-code", &[]),
    ("--disable-log-requests", &[]),
    ("--no-enable-log-requests", &[]),
    ("--disable-log-stats", &[]),
    ("--disable-tqdm", &[]),
    ("--save-result", &[]),
];

/// Flags that have another form here.
const ELSEWHERE: [(&str, &str); 10] = [
    ("--enforce-eager", "--policy vllm:enforce_eager=true"),
    ("--scheduling-policy", "--policy vllm:policy=priority"),
    (
        "--long-prefill-token-threshold",
        "--policy vllm:long_prefill_token_threshold=N",
    ),
    (
        "--max-cudagraph-capture-size",
        "--policy vllm:max_cudagraph_capture_size=N",
    ),
    ("--compilation-config", "--policy vllm:cudagraph_mode=MODE"),
    (
        "--speculative-config",
        "--policy vllm:spec_method=eagle,num_speculative_tokens=N",
    ),
    ("--goodput", "--class name=all,share=1,ttft_ms=N,tpot_ms=N"),
    ("--dataset-name", "--trace FILE, or the --random- flags"),
    ("--dataset-path", "--trace FILE"),
    ("--dtype", "--quantization; weights are otherwise 16-bit"),
];

/// Takes the irrelevant flags out of `args`, and returns them. Fails on one that has another form.
pub fn sift(args: &mut Vec<OsString>) -> Result<Vec<&'static str>, String> {
    let (mut index, mut dropped) = (0, Vec::new());
    while let Some(arg) = args
        .get(index)
        .map(|arg| arg.to_string_lossy().into_owned())
    {
        let (name, attached) = arg
            .split_once('=')
            .map_or((&*arg, None), |(name, value)| (name, Some(value)));
        let value = attached.or(args.get(index + 1).and_then(|next| next.to_str()));
        let is_harmless = |values: &[&str]| {
            values.is_empty()
                || value.is_some_and(|value| values == ["*"] || values.contains(&value))
        };
        if let Some((flag, values)) = IRRELEVANT
            .iter()
            .find(|(flag, values)| *flag == name && is_harmless(values))
        {
            args.drain(index..=index + usize::from(attached.is_none() && !values.is_empty()));
            dropped.push(*flag);
        } else if let Some((flag, form)) = ELSEWHERE.iter().find(|(flag, _)| *flag == name) {
            return Err(format!("in place of {flag}, use {form}"));
        } else {
            index += 1;
        }
    }
    Ok(dropped)
}
