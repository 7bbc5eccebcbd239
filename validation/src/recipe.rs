//! From a point's columns and launch flags to a deployment and a policy.

use std::path::Path;

use dryserve_cost::{DeploymentOptions, Model, MoeBackend, Precision};
use dryserve_policies::{EngineOptions, PolicySpec, Registry};

use super::prepared::{BenchClient, PreparedRun};
use super::{Error, Recipe};
use dryserve_studies::{FleetOptions, Scenario};

/// Launch flags as people note them down: `--max-model-len 4096`, `max_model_len=4096; ...`.
struct Flags(Vec<String>);

impl Flags {
    fn new(text: &str) -> Self {
        let text = text.to_lowercase().replace('-', "_");
        let words = text
            .split([' ', ';', ',', '=', ':', '{', '}', '"', '\''])
            .map(|word| word.trim_start_matches('_'));
        Self(
            words
                .filter(|word| !word.is_empty())
                .map(str::to_owned)
                .collect(),
        )
    }

    /// Where the words of `phrase` end.
    fn find(&self, phrase: &str) -> Option<usize> {
        let words: Vec<_> = phrase.split(' ').collect();
        self.0
            .windows(words.len())
            .position(|window| window == words)
            .map(|at| at + words.len())
    }

    fn has(&self, phrase: &str) -> bool {
        self.find(phrase).is_some()
    }

    /// The number after `phrase`.
    fn number<T: std::str::FromStr>(&self, phrase: &str) -> Option<T> {
        self.0.get(self.find(phrase)?)?.parse().ok()
    }

    fn moe_backend(&self) -> Option<MoeBackend> {
        if self.has("vllm_mxfp4_use_marlin 1") {
            return Some(MoeBackend::Marlin);
        }
        let at = ["moe backend", "moe_backend", "moe_runner_backend"]
            .iter()
            .find_map(|name| self.find(name))?;
        dryserve_settings::choice_named("MoE backend", self.0.get(at)?).ok()
    }

    /// The size of the engine's own tier of KV in host memory. A bare number is in GiB.
    fn offloaded_gib(&self) -> Option<f64> {
        let at = ["kv_offloading_size", "kv offload"]
            .iter()
            .find_map(|name| self.find(name))?;
        let size = self
            .0
            .get(at..)?
            .iter()
            .take(2)
            .cloned()
            .collect::<Vec<_>>()
            .join(" ");
        let (number, unit) = size.split_at(
            size.find(|c: char| c != '.' && !c.is_ascii_digit())
                .unwrap_or(size.len()),
        );
        let gib = number.parse::<f64>().ok()?
            / if unit.trim().starts_with("mib") {
                1024.0
            } else {
                1.0
            };
        (gib > 0.0 && !self.has("lmcache")).then_some(gib)
    }

    fn graph_mode(&self) -> Option<String> {
        let mode = self.0.get(self.find("cudagraph_mode")?)?.to_uppercase();
        ["FULL_AND_PIECEWISE", "FULL_DECODE_ONLY", "PIECEWISE"]
            .contains(&&*mode)
            .then_some(mode)
    }

    /// The setting of a switch, by its name with or without `no`.
    fn switch(&self, name: &str) -> Option<bool> {
        let off = self.has(&format!("no_{name}")) || self.has(&format!("{name} false"));
        (off || self.has(name)).then_some(!off)
    }
}

impl Recipe {
    /// Sets the point up for simulation.
    pub fn case(&self) -> Result<PreparedRun, Error> {
        let flags = Flags::new(&self.flags);
        let usual = self.deployment()?;
        // A backend that was never timed is priced as the usual one.
        let named = DeploymentOptions {
            moe_backend: flags.moe_backend(),
            ..usual.clone()
        };
        let mut deployment = named.resolve().or_else(|_| usual.resolve())?;
        // The prompts of a pool are made of random tokens, even where its arrivals were recorded.
        if self.load != "trace" || self.length_dist == "prompt_pool" {
            deployment = deployment.under_benchmark();
        }
        let client = BenchClient {
            over_http: !flags.has("no http") && !flags.has("trtllm_bench"),
            times_from_queue: flags.has("queued_ts"),
        };
        let scenario = Scenario {
            engine: self.limits(&flags, deployment.model().max_model_len),
            fleet: FleetOptions {
                kv_offloading_size: flags.offloaded_gib(),
                ..Default::default()
            },
            ..Scenario::default()
        };
        PreparedRun::new(
            deployment,
            &self.policy(&flags)?,
            scenario,
            &Registry::default(),
            self.loads()?,
            client,
        )
    }

    /// The model's name in groups: its config's folder, or else its own name.
    pub fn model_name(&self) -> &str {
        if self.model_config.is_empty() {
            &self.model
        } else {
            &self.model_config
        }
    }

    fn deployment(&self) -> Result<DeploymentOptions, Error> {
        let given = |text: &str| (!text.is_empty()).then(|| text.to_owned());
        let quantization = given(&self.dtype.replace("16bit", "bf16"));
        // TensorRT-LLM serves these from NVIDIA's Model Optimizer checkpoints, whose KV is fp8.
        let weights = quantization
            .as_deref()
            .and_then(|name| Precision::of_weights(name).ok());
        let fp8_kv =
            self.engine == "trtllm" && matches!(weights, Some(Precision::Fp8 | Precision::Nvfp4));
        let unset = ["", "auto"].contains(&self.kv_dtype.as_str());
        Ok(DeploymentOptions {
            model: Some(self.find_model()?),
            gpu: Some(
                self.beside(&self.gpu, &["."])
                    .unwrap_or_else(|| self.gpu.clone()),
            ),
            tensor_parallel_size: self.tp,
            pipeline_parallel_size: self.pp,
            data_parallel_size: self.dp,
            enable_expert_parallel: self.ep > Some(1),
            quantization,
            moe_backend: None,
            prompt_content: None,
            kv_cache_dtype: if unset && fp8_kv {
                given("fp8")
            } else {
                given(&self.kv_dtype.replace("16bit", "bf16"))
            },
        })
    }

    /// The path of `name` in the first of `places` near the points file that has it.
    fn beside(&self, name: &str, places: &[&str]) -> Option<String> {
        let paths = places
            .iter()
            .map(|place| self.folder.join(place).join(name));
        let exists = |path: &Path| path.is_file() || path.join("config.json").is_file();
        paths
            .filter(|path| exists(path))
            .find_map(|path| path.to_str().map(str::to_owned))
    }

    fn find_model(&self) -> Result<String, Error> {
        let names = [&self.model_config, &self.model]
            .into_iter()
            .filter(|name| !name.is_empty());
        let found = names.clone().find_map(|name| {
            let built_in = || Model::named(name).map(|_| name.clone());
            self.beside(name, &["../models", "models", "."])
                .or_else(built_in)
        });
        let missing = || Error::Input("neither `model` nor `model_config` is given".into());
        found
            .or_else(|| names.into_iter().next().cloned())
            .ok_or_else(missing)
    }

    fn limits(&self, flags: &Flags, longest: u32) -> EngineOptions {
        let context = ["max_model_len", "max_seq_len", "context_length"];
        let context = context.iter().find_map(|name| flags.number::<u32>(name));
        EngineOptions {
            max_num_seqs: self.max_seqs,
            max_num_batched_tokens: self.max_batched_tokens,
            max_model_len: context.map(|tokens| tokens.min(longest)),
            num_gpu_blocks_override: self.kv_tokens.map(|tokens| tokens / 16),
            enable_prefix_caching: self
                .prefix_caching
                .or(flags.switch("enable_prefix_caching")),
            async_scheduling: flags.switch("async_scheduling"),
            enable_chunked_prefill: flags.switch("enable_chunked_prefill"),
            ..EngineOptions::default()
        }
    }

    fn policy(&self, flags: &Flags) -> Result<PolicySpec, Error> {
        let passed =
            |key: &'static str| (key, flags.number::<f64>(key).map(|value| value.to_string()));
        let on = |key, is_on: bool| (key, is_on.then(|| "true".to_owned()));
        let share = self.gpu_mem_util.or(flags.number("kv memory fraction"));
        let share = share
            .filter(|_| self.kv_tokens.is_none())
            .map(|share| share.to_string());
        let text = |count: Option<u32>| count.map(|count| count.to_string());
        let options = match self.engine.as_str() {
            "vllm" => vec![
                ("gpu_memory_utilization", share),
                passed("max_cudagraph_capture_size"),
                passed("block_size"),
                ("cudagraph_mode", flags.graph_mode()),
                on("enforce_eager", flags.has("enforce_eager")),
            ],
            "trtllm" => {
                let padded = flags.has("cuda graph padding");
                // `trtllm-bench` captures graphs for every batch size that it allows.
                let bench = flags.has("trtllm_bench").then_some(8192);
                let graphs = flags.number("padding max_batch_size").or(bench);
                let balanced = flags.has("enable_balance") && self.dp > Some(1);
                let mut options = vec![
                    ("free_gpu_memory_fraction", share),
                    ("cuda_graph_max_batch_size", text(graphs)),
                    on("enable_padding", padded),
                    on("enable_balance", balanced),
                ];
                options.extend(
                    match (self.dp > Some(1), balanced) {
                        (false, _) => {
                            vec!["batch_wait_timeout_iters", "batch_wait_max_tokens_ratio"]
                        }
                        (true, true) => vec!["timeout_iters", "batching_wait_iters"],
                        (true, false) => vec![],
                    }
                    .into_iter()
                    .map(passed),
                );
                options
            }
            // SGLang's limits are for all ranks together.
            "sglang" => vec![
                ("mem_fraction_static", share),
                ("max_running_requests", text(self.max_seqs)),
                ("chunked_prefill_size", text(self.max_batched_tokens)),
                passed("cuda_graph_max_bs"),
            ],
            other => {
                let unknown =
                    dryserve_sim::UnknownName::new("engine", other, ["vllm", "trtllm", "sglang"]);
                return Err(unknown.into());
            }
        };
        let version = (
            "version",
            Some(self.engine_version.clone()).filter(|text| !text.is_empty()),
        );
        let given = options
            .into_iter()
            .chain([version])
            .filter_map(|(key, value)| Some((key, value?)));
        Ok(
            given.fold(PolicySpec::new(&self.engine), |spec, (key, value)| {
                spec.with(key, value)
            }),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_are_read_in_any_spelling() {
        let flags = Flags::new(
            "vllm serve m --max-model-len 32768 --no-async-scheduling; timeout_iters=60",
        );
        assert_eq!(flags.number("max_model_len"), Some(32768));
        assert_eq!(flags.number("timeout_iters"), Some(60));
        assert_eq!(flags.number::<u32>("batch_wait_timeout_iters"), None);
        assert_eq!(flags.switch("async_scheduling"), Some(false));
        assert_eq!(flags.switch("enable_chunked_prefill"), None);
    }

    #[test]
    fn kv_is_offloaded_only_where_a_size_is_given() {
        let gib = |text| Flags::new(text).offloaded_gib();
        assert_eq!(gib("--kv-offloading-size=2.5"), Some(2.5));
        assert_eq!(gib("max_model_len=4096; CPU KV offload 8 GiB"), Some(8.0));
        assert_eq!(gib("--kv-offloading-size 4 --max-model-len 100"), Some(4.0));
        assert_eq!(gib("KV offload 32GiB"), Some(32.0));
        assert_eq!(gib("KV offload: 512 MiB"), Some(0.5));
        assert_eq!(
            gib("--kv-offloading-size 8 --kv-offloading-backend lmcache"),
            None
        );
        assert_eq!(gib("CPU KV offload; tracing on"), None);
        assert_eq!(gib("--kv-offloading-size 0 --cpu-offload-gb 4"), None);
    }
}
