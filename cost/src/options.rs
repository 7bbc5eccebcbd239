//! The settings that describe one replica.

use std::sync::Arc;

use dryserve_settings::heading;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::parallelism::Parallelism;
use crate::shard::Shard;
use crate::{Deployment, Error, Model, MoeBackend, Precision, Profile, PromptContent};

/// A model, a GPU, and how one replica spreads the first over the second.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(transform = heading("Model and hardware"))]
pub struct DeploymentOptions {
    /// A built-in model, its exact Hugging Face id, or a config.json or its folder [default: llama-3.1-8b]
    #[schemars(extend("value_name" = "MODEL"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    /// h100, h200, b200, b300, a100, l40s, rtx-pro-6000, rtx-4090, or a profile file [default: h100]
    #[schemars(extend("value_name" = "GPU"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<String>,
    /// GPUs that share each layer [default: 1]
    #[schemars(extend("value_name" = "N", "aliases" = ["tp", "tp_size"]))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tensor_parallel_size: Option<u32>,
    /// Pipeline stages [default: 1]
    #[schemars(extend("value_name" = "N", "aliases" = ["pp", "pp_size"]))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pipeline_parallel_size: Option<u32>,
    /// Ranks with their own requests and KV cache, which share the experts and step together [default: 1]
    #[schemars(extend("value_name" = "N", "aliases" = ["dp", "dp_size"]))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub data_parallel_size: Option<u32>,
    /// Give each GPU whole experts, not a slice of every expert
    #[schemars(extend("aliases" = ["ep"]))]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub enable_expert_parallel: bool,
    /// The weights: bf16, fp8, fp8_block, mxfp4, nvfp4 or int4 [default: the checkpoint's]
    #[schemars(extend("value_name" = "FORMAT", "short" = "q"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quantization: Option<String>,
    /// The KV cache: auto, bf16 or fp8 [default: auto, which is bf16 unless the checkpoint says fp8]
    #[schemars(extend("value_name" = "FORMAT"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kv_cache_dtype: Option<String>,
    /// The kernels of the routed experts [default: the engine's usual ones on this GPU]
    #[schemars(extend("value_name" = "BACKEND"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub moe_backend: Option<MoeBackend>,
    /// What prompts hold, which decides how many experts a batch touches [default: text, or
    /// random for synthetic load with --ignore-eos]
    #[schemars(extend("value_name" = "KIND"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_content: Option<PromptContent>,
}

impl DeploymentOptions {
    /// The model if none is named.
    pub const DEFAULT_MODEL: &str = "llama-3.1-8b";
    /// The GPU if none is named.
    pub const DEFAULT_GPU: &str = "h100";

    /// Finds the model and the GPU, and checks that the one can be spread over the other.
    pub fn resolve(&self) -> Result<Deployment, Error> {
        self.resolve_with(Profile::find(
            self.gpu.as_deref().unwrap_or(Self::DEFAULT_GPU),
        )?)
    }

    /// Like [`resolve`](Self::resolve), with `profile` in place of [`gpu`](Self::gpu).
    pub fn resolve_with(&self, profile: Arc<Profile>) -> Result<Deployment, Error> {
        let mut model = Model::find(self.model.as_deref().unwrap_or(Self::DEFAULT_MODEL))?;
        if let Some(name) = &self.quantization {
            // To vLLM, `modelopt` names the tool, and the checkpoint says which of its formats.
            let is_own_tool = name == "modelopt" && model.precision == Precision::Nvfp4;
            if !is_own_tool {
                model = model.quantized(Precision::of_weights(name)?);
            }
        }
        if let Some(name) = &self.kv_cache_dtype {
            model.kv_precision = Precision::of_kv_cache(name)?.unwrap_or(model.kv_precision);
        }
        let parallelism = Parallelism {
            tensor: self.tensor_parallel_size.unwrap_or(1),
            pipeline: self.pipeline_parallel_size.unwrap_or(1),
            data: self.data_parallel_size.unwrap_or(1),
            expert: self.enable_expert_parallel,
        };
        Deployment::new(
            Shard::new(model, parallelism)?,
            profile,
            self.moe_backend,
            self.prompt_content,
        )
    }
}
