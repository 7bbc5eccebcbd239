//! What a launch command must say of a replica, in no engine's spelling yet.

use std::path::Path;

use dryserve_cost::{Model, Precision};
use dryserve_policies::OptionRow;
use dryserve_sim::{KvRule, Platform};

use super::command::ServerCommand;
use crate::{Fleet, Scenario};

/// A replica's part under prefill/decode disaggregation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum WorkerRole {
    Prefill,
    Decode,
}

impl WorkerRole {
    pub fn name(self) -> &'static str {
        match self {
            Self::Prefill => "prefill",
            Self::Decode => "decode",
        }
    }
}

/// An option of the policy, with its value as `--policy` spells it.
pub(super) struct StatedOption {
    pub row: OptionRow,
    pub value: String,
}

pub(super) struct ReplicaLaunch<'a> {
    pub scenario: &'a Scenario,
    pub role: Option<WorkerRole>,
    pub fleet: &'a Fleet,
    pub platform: &'a Platform,
    /// The policy's options that the engine must be told.
    pub options: Vec<StatedOption>,
    /// What the user must know or do, printed above the command.
    pub comments: Vec<String>,
}

impl ReplicaLaunch<'_> {
    /// Takes an option out of those to state, and returns its value.
    pub fn take_option(&mut self, row: &OptionRow) -> Option<String> {
        let index = self
            .options
            .iter()
            .position(|option| option.row.key == row.key)?;
        Some(self.options.remove(index).value)
    }

    /// States an option last, in place of any value that it had.
    pub fn set_option(&mut self, row: &OptionRow, value: impl ToString) {
        self.take_option(row);
        self.options.push(StatedOption {
            row: *row,
            value: value.to_string(),
        });
    }

    /// The model as an engine takes it: a Hugging Face id, or a folder.
    pub fn model(&mut self) -> String {
        let given = self
            .scenario
            .resolved()
            .deployment
            .model
            .unwrap_or_default();
        let path = Path::new(&given);
        if path.exists() {
            let folder = match path.parent() {
                Some(parent) if path.is_file() => parent,
                _ => path,
            };
            return Path::new(".").join(folder).to_string_lossy().into_owned();
        }
        if let Some(id) = Model::hub_id(&given) {
            return id.to_owned();
        }
        if !given.contains('/') {
            self.comments.push(format!(
                "Put the id or the folder of your checkpoint in place of {given}."
            ));
        }
        given
    }

    /// For vLLM and SGLang, which can turn weights into fp8 as they load them.
    pub fn quantize_on_load(&mut self, command: &mut ServerCommand) {
        if self.changed_precision() == Some(Precision::Fp8) {
            command.flag("--quantization", "fp8");
        } else {
            self.ask_for_quantized_checkpoint();
        }
    }

    /// Adds a comment if the weights are simulated in another precision than the checkpoint's.
    pub fn ask_for_quantized_checkpoint(&mut self) {
        if let Some(precision) = self.changed_precision() {
            self.comments.push(format!(
                "Use a checkpoint of this model whose weights are in {precision}."
            ));
        }
    }

    /// The precision of the weights, if it is not the checkpoint's own.
    fn changed_precision(&self) -> Option<Precision> {
        let name = self.scenario.resolved().deployment.model?;
        let stored = Model::find(&name).ok()?.precision;
        let served = self.fleet.deployment.model().precision;
        (served != stored).then_some(served)
    }

    /// Any `--moe-backend`, as dryserve spells it.
    pub fn moe_backend(&self) -> Option<String> {
        let settings = self.fleet.deployment.settings();
        let (_, name) = settings.into_iter().find(|(key, _)| key == "moe_backend")?;
        Some(name)
    }

    /// The same, as vLLM and SGLang spell it.
    pub fn vllm_moe_backend(&self) -> Option<String> {
        let name = self.moe_backend()?;
        Some(match name.as_str() {
            "cutlass" | "trtllm" => format!("flashinfer_{name}"),
            other => other.replace("deepgemm", "deep_gemm"),
        })
    }

    pub fn has_fp8_kv_cache(&self) -> bool {
        self.fleet.deployment.model().kv_precision == Precision::Fp8
    }

    /// The CPU memory for KV offloading that goes with each GPU.
    pub fn offloading_bytes_per_gpu(&self) -> Option<u64> {
        let bytes = self.scenario.fleet.kv_offloading_size? * f64::from(1 << 30);
        let gpus = self.platform.tensor_parallel_size * self.platform.pipeline_parallel_size;
        Some(bytes as u64 / u64::from(gpus))
    }

    /// The GPUs of one pipeline stage, which SGLang and TensorRT-LLM call the tensor-parallel size.
    pub fn gpus_per_stage(&self) -> u32 {
        self.platform.tensor_parallel_size * self.platform.data_parallel_size
    }

    pub fn expert_parallel_size(&self) -> u32 {
        if self.scenario.deployment.enable_expert_parallel {
            self.gpus_per_stage()
        } else {
            1
        }
    }

    /// The tokens of a KV cache that was sized by a count or by vLLM's rule. Other engines must be
    /// told these.
    pub fn fixed_kv_tokens(&self) -> Option<u64> {
        match self.fleet.facts().kv_rule {
            KvRule::Pages(_) | KvRule::ShareOfTotal(_) => Some(self.fleet.kv_tokens()),
            _ => None,
        }
    }
}

/// The tokens of the longest request that a replica of `fleet` takes, once it is launched.
pub(in crate::plan) fn context_limit(fleet: &Fleet) -> u32 {
    let facts = fleet.facts();
    let kv_tokens = fleet.kv_tokens();
    if facts.kv_rule == KvRule::NoCache || kv_tokens > facts.max_model_len.into() {
        return facts.max_model_len;
    }
    if fleet.policy.name.eq_ignore_ascii_case("vllm") {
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
