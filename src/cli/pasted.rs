//! Flags of `vllm serve` and `vllm bench serve` that come along when a command is pasted.

use std::ffi::OsString;

use dryserve_policies::OptionRow;
use dryserve_policies::engines::vllm;

/// When a flag changes nothing that is simulated.
#[derive(Clone, Copy)]
enum Harmless {
    /// Always, and it takes no value.
    Switch,
    AnyValue,
    OnlyWith(&'static [&'static str]),
}

const HARMLESS_FLAGS: [(&str, Harmless); 19] = [
    ("--host", Harmless::AnyValue),
    ("--port", Harmless::AnyValue),
    ("--base-url", Harmless::AnyValue),
    ("--endpoint", Harmless::AnyValue),
    ("--backend", Harmless::AnyValue),
    ("--api-key", Harmless::AnyValue),
    ("--served-model-name", Harmless::AnyValue),
    ("--tokenizer", Harmless::AnyValue),
    ("--download-dir", Harmless::AnyValue),
    ("--percentile-metrics", Harmless::AnyValue),
    ("--metric-percentiles", Harmless::AnyValue),
    ("--dataset-name", Harmless::OnlyWith(&["random"])),
    (
        "--dtype",
        Harmless::OnlyWith(&["auto", "bfloat16", "float16", "half"]),
    ),
    ("--trust-remote-code", Harmless::Switch),
    ("--disable-log-requests", Harmless::Switch),
    ("--no-enable-log-requests", Harmless::Switch),
    ("--disable-log-stats", Harmless::Switch),
    ("--disable-tqdm", Harmless::Switch),
    ("--save-result", Harmless::Switch),
];

/// Flags that are no scheduler options, each with what to use here instead.
const REPLACED_FLAGS: [(&str, &str); 4] = [
    ("--goodput", "--class name=all,share=1,ttft_ms=N,tpot_ms=N"),
    ("--dataset-name", "--trace FILE, or the --random- flags"),
    ("--dataset-path", "--trace FILE"),
    ("--dtype", "--quantization; weights are otherwise 16-bit"),
];

/// Takes the harmless flags out of `args`, and returns them. Fails on one that has another form.
pub fn sift(args: &mut Vec<OsString>) -> Result<Vec<&'static str>, String> {
    let mut dropped = Vec::new();
    let mut index = 0;
    while index < args.len() {
        let arg = args[index].to_string_lossy().into_owned();
        let (name, attached_value) = match arg.split_once('=') {
            Some((name, value)) => (name, Some(value)),
            None => (arg.as_str(), None),
        };
        let next_word = args.get(index + 1).and_then(|next| next.to_str());
        if let Some((flag, harmless)) = find_harmless(name, attached_value.or(next_word)) {
            args.remove(index);
            if attached_value.is_none() && !matches!(harmless, Harmless::Switch) {
                args.remove(index);
            }
            dropped.push(flag);
        } else if let Some(replacement) = replacement_for(name) {
            return Err(format!("in place of {name}, use {replacement}"));
        } else {
            index += 1;
        }
    }
    Ok(dropped)
}

/// The entry for the flag `name`, if it is harmless with this `value`.
fn find_harmless(name: &str, value: Option<&str>) -> Option<(&'static str, Harmless)> {
    let (flag, harmless) = HARMLESS_FLAGS.into_iter().find(|(flag, _)| *flag == name)?;
    let is_harmless = match harmless {
        Harmless::Switch => true,
        Harmless::AnyValue => value.is_some(),
        Harmless::OnlyWith(values) => value.is_some_and(|value| values.contains(&value)),
    };
    is_harmless.then_some((flag, harmless))
}

/// What to type here for a flag of vLLM's that dryserve does not have.
fn replacement_for(name: &str) -> Option<String> {
    if let Some((_, replacement)) = REPLACED_FLAGS.iter().find(|(flag, _)| *flag == name) {
        return Some((*replacement).to_owned());
    }
    // An option with a shared flag has the same flag here.
    let rows = vllm::TABLES.options.iter();
    let options: Vec<String> = rows
        .filter(|row| row.flag == Some(name) && row.shared_flag.is_none())
        .map(key_and_placeholder)
        .collect();
    if options.is_empty() {
        return None;
    }
    Some(format!("--policy vllm:{}", options.join(",")))
}

fn key_and_placeholder(row: &OptionRow) -> String {
    let value = if row.is_switch() { "true" } else { "VALUE" };
    format!("{}={value}", row.key)
}
