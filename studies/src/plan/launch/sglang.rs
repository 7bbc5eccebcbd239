//! `sglang serve`, or `python -m sglang.launch_server`.

use dryserve_policies::engines::sglang::options::{
    ENABLE_PRIORITY_SCHEDULING, MAX_TOTAL_TOKENS, SCHEDULE_LOW_PRIORITY_VALUES_FIRST,
};

use super::command::ServerCommand;
use super::replica::{ReplicaLaunch, StatedOption};

pub(super) fn write(replica: &mut ReplicaLaunch<'_>, mut command: ServerCommand) -> String {
    let platform = replica.platform;
    command.flag("--model-path", replica.model());
    command.flag("--tp-size", replica.gpus_per_stage());
    command.parallel_size("--pp-size", platform.pipeline_parallel_size);
    if platform.data_parallel_size > 1 {
        command.flag("--dp-size", platform.data_parallel_size);
        command.switch("--enable-dp-attention");
    }
    command.parallel_size("--ep-size", replica.expert_parallel_size());
    if let Some(backend) = replica.vllm_moe_backend() {
        command.flag("--moe-runner-backend", backend);
    }
    replica.quantize_on_load(&mut command);
    if replica.has_fp8_kv_cache() {
        command.flag("--kv-cache-dtype", "fp8_e4m3");
    }

    if let Some(tokens) = replica.fixed_kv_tokens() {
        replica.set_option(&MAX_TOTAL_TOKENS, tokens);
    }
    let has_priorities = replica
        .options
        .iter()
        .any(|option| option.row.key == ENABLE_PRIORITY_SCHEDULING.key && option.value == "true");
    if has_priorities {
        // This is on by default here but not in SGLang, so it is stated even if it was not given.
        let row = *SCHEDULE_LOW_PRIORITY_VALUES_FIRST;
        let value = replica.take_option(&row).unwrap_or("true".to_owned());
        write_option(&mut command, &StatedOption { row, value });
    }
    for option in &replica.options {
        write_option(&mut command, option);
    }

    if let Some(bytes) = replica.offloading_bytes_per_gpu() {
        command.switch("--enable-hierarchical-cache");
        command.flag("--hicache-size", bytes.div_ceil(1_000_000_000));
    }
    if let Some(role) = replica.role {
        command.flag("--disaggregation-mode", role.name());
    }
    command.shell_text()
}

fn write_option(command: &mut ServerCommand, option: &StatedOption) {
    let Some(flag) = option.row.flag else {
        return;
    };
    match option.value.as_str() {
        // SGLang's flags have no negative form.
        "false" | "none" => {}
        "true" => command.switch(flag),
        value => command.flag(flag, value),
    }
}
