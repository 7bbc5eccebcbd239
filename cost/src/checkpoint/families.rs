//! The model types that are modelled, and what their code fixes that their configs do not say.

/// What a norm of queries and keys spans.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum QkNorm {
    EachHead,
    /// All heads, and so all the GPUs that share them.
    AllHeads,
}

#[derive(Debug)]
pub(crate) struct ModelFamily {
    /// The config's `model_type`.
    pub model_type: &'static str,
    /// The first of its `architectures`.
    pub class: &'static str,
    pub default_vocab: Option<u32>,
    pub default_max_model_len: Option<u32>,
    pub default_head_dim: Option<u32>,
    pub default_shared_experts: u32,
    pub ties_embeddings_by_default: bool,
    pub qk_norm: Option<QkNorm>,
    /// Whether each head has a learned attention sink, which not every kernel supports.
    pub has_sinks: bool,
    /// In a model with a sliding window, one layer in this many has full attention.
    pub full_attention_period: Option<u32>,
    /// Whether `sliding_window` counts only with `use_sliding_window`, from `max_window_layers` on.
    pub window_is_opt_in: bool,
    /// Whether the MoE router's weights are in fp32, which keeps it off the tensor cores.
    pub has_fp32_router: bool,
    /// The checkpoint's name for a layer's MLP or MoE block.
    pub mlp_module: &'static str,
    /// Its name for the shared experts within that block.
    pub shared_experts_module: &'static str,
    /// Its names for the three projections of a routed expert.
    pub expert_projections: &'static [&'static str],
}

const LLAMA: ModelFamily = ModelFamily {
    model_type: "llama",
    class: "LlamaForCausalLM",
    default_vocab: None,
    default_max_model_len: None,
    default_head_dim: None,
    default_shared_experts: 0,
    ties_embeddings_by_default: false,
    qk_norm: None,
    has_sinks: false,
    full_attention_period: None,
    window_is_opt_in: false,
    has_fp32_router: false,
    mlp_module: "mlp",
    shared_experts_module: "shared_experts",
    expert_projections: &["gate_proj", "up_proj", "down_proj"],
};

const fn like_llama(model_type: &'static str, class: &'static str) -> ModelFamily {
    ModelFamily {
        model_type,
        class,
        ..LLAMA
    }
}

pub(super) const FAMILIES: &[ModelFamily] = &[
    LLAMA,
    ModelFamily {
        default_shared_experts: 1,
        qk_norm: Some(QkNorm::EachHead),
        full_attention_period: Some(4),
        mlp_module: "feed_forward",
        shared_experts_module: "shared_expert",
        ..like_llama("llama4_text", "Llama4ForCausalLM")
    },
    like_llama("mistral", "MistralForCausalLM"),
    ModelFamily {
        mlp_module: "block_sparse_moe",
        expert_projections: &["w1", "w2", "w3"],
        ..like_llama("mixtral", "MixtralForCausalLM")
    },
    ModelFamily {
        window_is_opt_in: true,
        ..like_llama("qwen2", "Qwen2ForCausalLM")
    },
    ModelFamily {
        window_is_opt_in: true,
        shared_experts_module: "shared_expert",
        ..like_llama("qwen2_moe", "Qwen2MoeForCausalLM")
    },
    ModelFamily {
        qk_norm: Some(QkNorm::EachHead),
        window_is_opt_in: true,
        ..like_llama("qwen3", "Qwen3ForCausalLM")
    },
    ModelFamily {
        qk_norm: Some(QkNorm::EachHead),
        window_is_opt_in: true,
        ..like_llama("qwen3_moe", "Qwen3MoeForCausalLM")
    },
    ModelFamily {
        default_head_dim: Some(256),
        ties_embeddings_by_default: true,
        full_attention_period: Some(2),
        ..like_llama("gemma2", "Gemma2ForCausalLM")
    },
    ModelFamily {
        default_vocab: Some(262_208),
        default_max_model_len: Some(131_072),
        default_head_dim: Some(256),
        ties_embeddings_by_default: true,
        qk_norm: Some(QkNorm::EachHead),
        full_attention_period: Some(6),
        ..like_llama("gemma3_text", "Gemma3ForCausalLM")
    },
    like_llama("phi3", "Phi3ForCausalLM"),
    like_llama("deepseek_v2", "DeepseekV2ForCausalLM"),
    like_llama("deepseek_v3", "DeepseekV3ForCausalLM"),
    like_llama("kimi_k2", "DeepseekV3ForCausalLM"),
    ModelFamily {
        has_fp32_router: true,
        ..like_llama("glm4_moe", "Glm4MoeForCausalLM")
    },
    ModelFamily {
        qk_norm: Some(QkNorm::AllHeads),
        has_fp32_router: true,
        mlp_module: "block_sparse_moe",
        expert_projections: &["w1", "w2", "w3"],
        ..like_llama("minimax_m2", "MiniMaxM2ForCausalLM")
    },
    ModelFamily {
        has_sinks: true,
        full_attention_period: Some(2),
        ..like_llama("gpt_oss", "GptOssForCausalLM")
    },
];
