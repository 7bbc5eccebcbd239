//! `trtllm-serve`, after a here-document that writes its YAML config file.

use std::collections::BTreeMap;

use dryserve_policies::engines::trtllm::options::ENABLE_ATTENTION_DP;

use super::command::ServerCommand;
use super::replica::{ReplicaLaunch, WorkerRole};

const CUDA_GRAPH_SECTION: &str = "cuda_graph_config";

pub(super) fn write(replica: &mut ReplicaLaunch<'_>, mut command: ServerCommand) -> String {
    command.positional(replica.model());
    command.flag("--tp_size", replica.gpus_per_stage());
    command.parallel_size("--pp_size", replica.platform.pipeline_parallel_size);
    command.parallel_size("--ep_size", replica.expert_parallel_size());
    replica.ask_for_quantized_checkpoint();

    if replica.platform.data_parallel_size > 1 {
        replica.set_option(&ENABLE_ATTENTION_DP, true);
    } else {
        replica.take_option(&ENABLE_ATTENTION_DP);
    }
    let mut config = YamlConfig::default();
    for option in &replica.options {
        if let Some(flag) = option.row.flag {
            command.flag(flag, &option.value);
        } else if let Some(path) = option.row.yaml_path {
            config.set(path, &option.value);
        }
    }
    add_deployment(&mut config, replica);

    let yaml = config.text();
    if yaml.is_empty() {
        return command.shell_text();
    }
    let file_name = format!(
        "dryserve-{}.yaml",
        replica.role.map_or("trtllm", WorkerRole::name)
    );
    command.flag("--extra_llm_api_options", &file_name);
    format!(
        "cat > {file_name} <<'EOF'\n{yaml}EOF\n{}",
        command.shell_text()
    )
}

/// Adds what the config file must say beside the policy's options.
fn add_deployment(config: &mut YamlConfig, replica: &ReplicaLaunch<'_>) {
    if replica.has_fp8_kv_cache() {
        config.set("kv_cache_config.dtype", "fp8");
    }
    if let Some(bytes) = replica.offloading_bytes_per_gpu() {
        config.set("kv_cache_config.host_cache_size", bytes);
    }
    if let Some(tokens) = replica.fixed_kv_tokens() {
        config.set("kv_cache_config.max_tokens", tokens);
    }
    if replica.role.is_some() {
        config.set("cache_transceiver_config.backend", "DEFAULT");
    }
    if let Some(backend) = replica.moe_backend() {
        config.set(
            "moe_config",
            format!("{{backend: {}}}", backend.to_uppercase()),
        );
    }
    if replica.fleet.facts().graphs.decode.is_empty() {
        config.sections.remove(CUDA_GRAPH_SECTION);
        config.set(CUDA_GRAPH_SECTION, "null");
    }
}

/// A YAML mapping, at most two levels deep, of values that need no quotes.
#[derive(Default)]
struct YamlConfig {
    top_level_lines: String,
    /// The indented lines of each section, by its name.
    sections: BTreeMap<&'static str, String>,
}

impl YamlConfig {
    /// `path` is `key` or `section.key`.
    fn set(&mut self, path: &'static str, value: impl std::fmt::Display) {
        match path.split_once('.') {
            Some((section, key)) => {
                *self.sections.entry(section).or_default() += &format!("  {key}: {value}\n");
            }
            None => self.top_level_lines += &format!("{path}: {value}\n"),
        }
    }

    fn text(&self) -> String {
        let mut text = self.top_level_lines.clone();
        for (name, lines) in &self.sections {
            text += &format!("{name}:\n{lines}");
        }
        text
    }
}
