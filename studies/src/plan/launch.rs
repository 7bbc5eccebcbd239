//! The command that starts a replica in the real engine.
//!
//! Flags are those of vLLM 0.33.0, SGLang 1.0.1 and TensorRT-LLM 1.3. A policy's options are named
//! after its engine's, so the tables here hold only those that are not.

use std::collections::BTreeMap;
use std::path::Path;

use dryserve_cost::{Model, Precision};
use dryserve_policies::{Context, EngineOptions, PolicySpec, Registry, Traffic};
use dryserve_reports::text::printable;
use dryserve_sim::{KvRule, Platform, Version};

use super::layout::plural;
use super::shell::{Args, command_line};
use crate::{Error, Fleet, Scenario};

const PREFILL: &str = "prefill";
/// Options that describe the simulation rather than the engine.
const OURS: [&str; 5] = [
    "version",
    "break_deadlocks",
    "ignore_eos",
    "acceptance_rate",
    "draft_model_share",
];
/// Options whose defaults the engine works out from its limits, as dryserve does.
const DERIVED: [&str; 3] = [
    "max_cudagraph_capture_size",
    "cuda_graph_max_bs",
    "mem_fraction_static",
];
/// The limits that are written out even at their defaults, which differ between releases.
const LIMITS: [&str; 5] = [
    "max_num_seqs",
    "max_num_batched_tokens",
    "max_batch_size",
    "max_num_tokens",
    "chunked_prefill_size",
];
/// The section of TensorRT-LLM's configuration file that holds each option which is not at its top.
const SECTIONS: [(&str, &[&str]); 5] = [
    (
        "kv_cache_config",
        &[
            "tokens_per_block",
            "enable_block_reuse",
            "free_gpu_memory_fraction",
            "max_tokens",
            "dtype",
            "host_cache_size",
        ],
    ),
    (
        "scheduler_config",
        &[
            "capacity_scheduler_policy",
            "context_chunking_policy",
            "waiting_queue_policy",
        ],
    ),
    (
        "cuda_graph_config",
        &["cuda_graph_max_batch_size", "enable_padding"],
    ),
    (
        "attention_dp_config",
        &["enable_balance", "timeout_iters", "batching_wait_iters"],
    ),
    ("cache_transceiver_config", &["backend"]),
];

/// The shell command that starts a replica, for each of the scenario's pools, or `None` if no real
/// engine has its policy. `traffic` is that of its load.
pub fn launch_command(
    scenario: &Scenario,
    registry: &Registry,
    traffic: Traffic,
) -> Result<Option<String>, Error> {
    let Some(mut prefill) = scenario.prefill_pool() else {
        return command(scenario, None, registry, traffic);
    };
    prefill.policy = scenario
        .fleet
        .prefill_policy
        .clone()
        .map_or(prefill.policy, |policy| vec![policy]);
    let pool = |scenario: &Scenario, role: &'static str| {
        let heading = format!(
            "# {}\n",
            plural(scenario.replicas.unwrap_or(1), &format!("{role} replica"))
        );
        Ok::<_, Error>(
            command(scenario, Some(role), registry, traffic)?.map(|command| heading + &command),
        )
    };
    Ok(pool(&prefill, PREFILL)?
        .zip(pool(scenario, "decode")?)
        .map(|(first, second)| format!("{first}\n\n{second}")))
}

/// The tokens of the longest request that a replica of `pool` takes, once it is launched.
pub(super) fn context_limit(pool: &Fleet) -> u32 {
    let facts = pool.facts();
    let kv_tokens = pool.kv_tokens();
    if facts.kv_rule == KvRule::NoCache || kv_tokens > facts.max_model_len.into() {
        return facts.max_model_len;
    }
    if pool.policy.name.eq_ignore_ascii_case("vllm") {
        // vLLM will not start unless its KV cache holds one request of the longest context. The
        // limit leaves a tenth of the cache, in case the real one is smaller than predicted.
        let tokens = (kv_tokens * 9 / 10) as u32;
        return if tokens > 1024 {
            tokens - tokens % 1024
        } else {
            tokens
        };
    }
    // Layers with a sliding window leave the others more than an equal share of the cache.
    if facts.kv_groups.len() > 1 {
        facts.max_model_len
    } else {
        kv_tokens as u32
    }
}

/// The command for one pool, which has a `role` if there are two.
fn command(
    scenario: &Scenario,
    role: Option<&'static str>,
    registry: &Registry,
    traffic: Traffic,
) -> Result<Option<String>, Error> {
    let policy = scenario
        .policy
        .first()
        .cloned()
        .unwrap_or_else(|| PolicySpec::new("vllm"));
    let write = match &*policy.name.to_lowercase() {
        "vllm" => Replica::vllm,
        "sglang" => Replica::sglang,
        "trtllm" => Replica::trtllm,
        _ => return Ok(None),
    };
    let fleet = Fleet::new(scenario, &policy, registry, traffic)?;
    let (platform, no_flags) = (fleet.deployment.platform(), EngineOptions::default());
    let settings = |policy: &PolicySpec, flags, traffic| {
        registry
            .configure(
                policy,
                Context {
                    platform: &platform,
                    flags,
                    traffic,
                    case: &[],
                },
            )
            .map(|policy| policy.settings)
    };
    let bare = PolicySpec::new(&policy.name).with("version", fleet.facts().version);
    let defaults = settings(&bare, &no_flags, Traffic::default())?;
    let mut options = settings(&policy, &scenario.engine, traffic)?;
    options.retain(|own| {
        let is_set = LIMITS.contains(&own.key)
            || policy.option(own.key).is_some()
            || !(defaults.contains(own) || DERIVED.contains(&own.key));
        is_set && !OURS.contains(&own.key)
    });
    let options = options
        .into_iter()
        .map(|setting| (setting.key, setting.value))
        .collect();
    let mut replica = Replica {
        scenario,
        role,
        fleet: &fleet,
        platform: &platform,
        options,
        comments: Vec::new(),
    };
    let command = write(&mut replica);
    let comments = replica
        .comments
        .iter()
        .map(|comment| format!("# {}\n", printable(comment)));
    Ok(Some(comments.chain([command]).collect()))
}

struct Replica<'a> {
    scenario: &'a Scenario,
    role: Option<&'static str>,
    fleet: &'a Fleet,
    platform: &'a Platform,
    /// The policy's options that are not at their defaults.
    options: Vec<(&'static str, String)>,
    comments: Vec<String>,
}

impl Replica<'_> {
    fn vllm(&mut self) -> String {
        let mut args = Args(vec![self.model()]);
        args.flag("--tensor-parallel-size", self.platform.tensor_parallel_size);
        args.size(
            "--pipeline-parallel-size",
            self.platform.pipeline_parallel_size,
        );
        args.size("--data-parallel-size", self.platform.data_parallel_size);
        args.switch(
            "--enable-expert-parallel",
            self.scenario.deployment.enable_expert_parallel,
        );
        self.moe_backend()
            .iter()
            .for_each(|(_, name)| args.flag("--moe-backend", name));
        self.quantization(&mut args);
        if self.has_fp8_cache() {
            args.flag("--kv-cache-dtype", "fp8");
        }
        let limit = context_limit(self.fleet);
        if limit < self.fleet.facts().max_model_len {
            self.options.retain(|(key, _)| *key != "max_model_len");
            self.options.push(("max_model_len", limit.to_string()));
            self.comments.push(
                "--max-model-len is cut to what the KV pool holds, or vLLM would not start."
                    .to_owned(),
            );
        }
        let speculation = self.fleet.facts().speculation;
        for (key, value) in &self.options {
            let flag = key.replace('_', "-");
            match (*key, &**value) {
                ("policy", _) => args.flag("--scheduling-policy", value),
                ("spec_method", method) => {
                    let Some(speculation) = speculation else {
                        continue;
                    };
                    let drafter = if method == "ngram" {
                        r#""prompt_lookup_max": 4"#
                    } else {
                        r#""model": "DRAFT_MODEL""#
                    };
                    let tokens = speculation.tokens;
                    args.flag("--speculative-config", format!(r#"{{"method": "{method}", {drafter}, "num_speculative_tokens": {tokens}}}"#));
                }
                ("num_speculative_tokens", _) => {}
                ("cudagraph_mode", mode) => args.flag(
                    "--compilation-config",
                    format!(r#"{{"cudagraph_mode": "{mode}"}}"#),
                ),
                (_, "none") => args.flag(&format!("--{flag}"), "None"),
                (_, "true") => args.switch(&format!("--{flag}"), true),
                (_, "false") => args.switch(&format!("--no-{flag}"), true),
                _ => args.flag(&format!("--{flag}"), value),
            }
        }
        if let Some(gib) = self.scenario.fleet.kv_offloading_size {
            args.flag("--kv-offloading-size", gib);
        }
        if let Some(role) = self.role {
            let role = if role == PREFILL {
                "kv_producer"
            } else {
                "kv_consumer"
            };
            args.flag(
                "--kv-transfer-config",
                format!(r#"{{"kv_connector": "NixlConnector", "kv_role": "{role}"}}"#),
            );
        }
        command_line("vllm serve", &args.0)
    }

    fn sglang(&mut self) -> String {
        let Platform {
            tensor_parallel_size,
            pipeline_parallel_size,
            data_parallel_size: ranks,
            ..
        } = *self.platform;
        let (mut args, is_1_0) = (
            Args::default(),
            self.fleet.facts().version >= Version(1, 0, 0),
        );
        args.flag("--model-path", self.model());
        args.flag("--tp-size", tensor_parallel_size * ranks);
        args.size("--pp-size", pipeline_parallel_size);
        args.size(
            if is_1_0 {
                "--attn-dp-size"
            } else {
                "--dp-size"
            },
            ranks,
        );
        args.switch("--enable-dp-attention", ranks > 1 && !is_1_0);
        args.size("--ep-size", self.expert_gpus());
        self.moe_backend()
            .iter()
            .for_each(|(_, name)| args.flag("--moe-runner-backend", name));
        self.quantization(&mut args);
        if self.has_fp8_cache() {
            args.flag("--kv-cache-dtype", "fp8_e4m3");
        }
        self.fix_pool("max_total_tokens");
        if self
            .options
            .iter()
            .any(|(key, value)| *key == "enable_priority_scheduling" && value == "true")
        {
            self.options.retain(|(key, value)| {
                *key != "schedule_low_priority_values_first" || value != "true"
            });
            let low_first = self
                .options
                .iter()
                .all(|(key, _)| *key != "schedule_low_priority_values_first");
            args.switch("--schedule-low-priority-values-first", low_first);
        }
        for (key, value) in &self.options {
            let flag = format!("--{}", key.replace('_', "-"));
            match (*key, &**value) {
                (_, "false" | "none") => {}
                ("cuda_graph_max_bs", _) if is_1_0 => {
                    args.flag("--cuda-graph-max-bs-decode", value)
                }
                ("disable_cuda_graph", _) if is_1_0 => {
                    args.0.extend(
                        [
                            "--disable-decode-cuda-graph",
                            "--disable-prefill-cuda-graph",
                        ]
                        .map(String::from),
                    );
                }
                (_, "true") => args.switch(&flag, true),
                _ => args.flag(&flag, value),
            }
        }
        if let Some(bytes) = self.host_bytes() {
            args.switch("--enable-hierarchical-cache", true);
            args.flag("--hicache-size", bytes.div_ceil(1_000_000_000));
        }
        self.role
            .iter()
            .for_each(|role| args.flag("--disaggregation-mode", role));
        command_line(
            if is_1_0 {
                "sglang serve"
            } else {
                "python -m sglang.launch_server"
            },
            &args.0,
        )
    }

    fn trtllm(&mut self) -> String {
        let mut args = Args(vec![self.model()]);
        args.flag(
            "--tp_size",
            self.platform.tensor_parallel_size * self.platform.data_parallel_size,
        );
        args.size("--pp_size", self.platform.pipeline_parallel_size);
        args.size("--ep_size", self.expert_gpus());
        self.needs_checkpoint();
        self.options
            .retain(|(key, _)| !["enable_attention_dp", "num_blocks"].contains(key));
        self.options.extend(
            (self.platform.data_parallel_size > 1)
                .then(|| ("enable_attention_dp", "true".to_owned())),
        );
        self.options
            .extend(self.has_fp8_cache().then(|| ("dtype", "fp8".to_owned())));
        self.options.extend(
            self.host_bytes()
                .map(|bytes| ("host_cache_size", bytes.to_string())),
        );
        self.options
            .extend(self.role.map(|_| ("backend", "DEFAULT".to_owned())));
        self.options.extend(self.moe_backend().map(|(name, _)| {
            (
                "moe_config",
                format!("{{backend: {}}}", name.to_uppercase()),
            )
        }));
        self.fix_pool("max_tokens");
        if self.fleet.facts().graphs.decode.is_empty() {
            self.options.retain(|(key, _)| !SECTIONS[2].1.contains(key));
            self.options.push(("cuda_graph_config", "null".to_owned()));
        }
        let mut sections = BTreeMap::<_, String>::new();
        for (key, value) in &self.options {
            match SECTIONS.iter().find(|(_, keys)| keys.contains(key)) {
                _ if ["max_batch_size", "max_num_tokens", "max_seq_len"].contains(key) => {
                    args.flag(&format!("--{key}"), value)
                }
                Some((name, _)) => {
                    let section = sections
                        .entry(*name)
                        .or_insert_with(|| format!("{name}:\n"));
                    *section += &format!("  {}: {value}\n", key.trim_start_matches("cuda_graph_"));
                }
                None => *sections.entry("").or_default() += &format!("{key}: {value}\n"),
            }
        }
        if sections.is_empty() {
            return command_line("trtllm-serve", &args.0);
        }
        let name = format!("dryserve-{}.yaml", self.role.unwrap_or("trtllm"));
        args.flag("--extra_llm_api_options", &name);
        let file: String = sections.into_values().collect();
        format!(
            "cat > {name} <<'EOF'\n{file}EOF\n{}",
            command_line("trtllm-serve", &args.0)
        )
    }

    /// The model as an engine takes it: a Hugging Face id, or a folder.
    fn model(&mut self) -> String {
        let given = self
            .scenario
            .resolved()
            .deployment
            .model
            .unwrap_or_default();
        let path = Path::new(&given);
        if path.exists() {
            let folder = path.parent().filter(|_| path.is_file()).unwrap_or(path);
            return Path::new(".").join(folder).to_string_lossy().into_owned();
        }
        Model::hub_id(&given).map(String::from).unwrap_or_else(|| {
            if !given.contains('/') {
                self.comments.push(format!(
                    "Put the id or the folder of your checkpoint in place of {given}."
                ));
            }
            given
        })
    }

    /// The precision of the weights, if it is not the checkpoint's own.
    fn new_precision(&self) -> Option<Precision> {
        let stored = Model::find(self.scenario.resolved().deployment.model.as_deref()?)
            .ok()?
            .precision;
        Some(self.fleet.deployment.model().precision).filter(|&served| served != stored)
    }

    /// vLLM and SGLang turn weights into fp8 as they load them.
    fn quantization(&mut self, args: &mut Args) {
        match self.new_precision() {
            Some(Precision::Fp8) => args.flag("--quantization", "fp8"),
            _ => self.needs_checkpoint(),
        }
    }

    fn needs_checkpoint(&mut self) {
        let comment =
            |precision| format!("Use a checkpoint of this model whose weights are in {precision}.");
        self.comments.extend(self.new_precision().map(comment));
    }

    /// Any `--moe-backend`, as dryserve spells it and as vLLM and SGLang do.
    fn moe_backend(&self) -> Option<(String, String)> {
        let (_, name) = self
            .fleet
            .deployment
            .settings()
            .into_iter()
            .find(|(key, _)| key == "moe_backend")?;
        let theirs = match &*name {
            "cutlass" | "trtllm" => format!("flashinfer_{name}"),
            other => other.replace("deepgemm", "deep_gemm"),
        };
        Some((name, theirs))
    }

    fn has_fp8_cache(&self) -> bool {
        self.fleet.deployment.model().kv_precision == Precision::Fp8
    }

    /// The host memory for KV of each GPU.
    fn host_bytes(&self) -> Option<u64> {
        let gpus = self.platform.tensor_parallel_size * self.platform.pipeline_parallel_size;
        Some(
            (self.scenario.fleet.kv_offloading_size? * f64::from(1 << 30)) as u64 / u64::from(gpus),
        )
    }

    fn expert_gpus(&self) -> u32 {
        let gpus = self.platform.tensor_parallel_size * self.platform.data_parallel_size;
        if self.scenario.deployment.enable_expert_parallel {
            gpus
        } else {
            1
        }
    }

    /// States in tokens a pool that was sized by a rule of vLLM's.
    fn fix_pool(&mut self, key: &'static str) {
        if matches!(
            self.fleet.facts().kv_rule,
            KvRule::Pages(_) | KvRule::ShareOfTotal(_)
        ) {
            self.options.retain(|(other, _)| *other != key);
            self.options.push((key, self.fleet.kv_tokens().to_string()));
        }
    }
}
