//! Reads a Hugging Face `config.json`.

use serde_json::Value;

use super::modules::Module;
use super::quantization::Quantization;
use super::weights::{add_group, main_precision};
use super::{Attention, Experts, Latent, Matrix, Model, QkNorm, WeightGroup, Window};
use crate::Precision;

/// The values of `model_type` that are modelled, and an `architectures` entry of each.
const FAMILIES: &[(&str, &str)] = &[
    ("llama", "LlamaForCausalLM"),
    ("llama4_text", "Llama4ForCausalLM"),
    ("mistral", "MistralForCausalLM"),
    ("mixtral", "MixtralForCausalLM"),
    ("qwen2", "Qwen2ForCausalLM"),
    ("qwen2_moe", "Qwen2MoeForCausalLM"),
    ("qwen3", "Qwen3ForCausalLM"),
    ("qwen3_moe", "Qwen3MoeForCausalLM"),
    ("gemma2", "Gemma2ForCausalLM"),
    ("gemma3_text", "Gemma3ForCausalLM"),
    ("phi3", "Phi3ForCausalLM"),
    ("deepseek_v2", "DeepseekV2ForCausalLM"),
    ("deepseek_v3", "DeepseekV3ForCausalLM"),
    ("kimi_k2", "DeepseekV3ForCausalLM"),
    ("glm4_moe", "Glm4MoeForCausalLM"),
    ("minimax_m2", "MiniMaxM2ForCausalLM"),
    ("gpt_oss", "GptOssForCausalLM"),
];

/// No width or count of a real model comes near this, and sums of such values cannot overflow.
const LARGEST: u64 = 1 << 24;
const MOST_LAYERS: u32 = 4096;

/// `beside` holds the quantization settings from the checkpoint's other files.
pub(super) fn parse(name: &str, root: &Value, beside: &[Value]) -> Result<Model, String> {
    let json = root.get("text_config").unwrap_or(root);
    let config = Config {
        json,
        family: family(json, root)?,
    };
    let gemma = config.family.starts_with("gemma");
    // Gemma 3's configs leave out what equals its defaults.
    let gemma3 = |value| (config.family == "gemma3_text").then_some(value);
    let layers = config.need("num_hidden_layers", None)?;
    if layers > MOST_LAYERS {
        return Err(format!(
            "`num_hidden_layers` is over the limit of {MOST_LAYERS}"
        ));
    }
    let quantization = Quantization::read(root, beside)?;
    let moe_layers = config.moe_layers(layers)?;
    let mut model = Model {
        name: name.to_owned(),
        layers,
        hidden: config.need("hidden_size", None)?,
        intermediate: match config.get("intermediate_size_mlp")? {
            Some(width) => width,
            None => config.need("intermediate_size", None)?,
        },
        vocab: config.need("vocab_size", gemma3(262_208))?,
        tied_embeddings: json["tie_word_embeddings"].as_bool().unwrap_or(gemma),
        max_model_len: config.context_length(gemma3(131_072))?,
        attention: config.attention()?,
        window: config.window(layers)?,
        experts: config.experts(&moe_layers)?,
        precision: Precision::Bf16,
        weights: Vec::new(),
        kv_precision: quantization.kv_precision,
    };
    model.weights = weight_groups(&model, config.family, &moe_layers, &quantization)?;
    model.precision = main_precision(&model.weights);
    if quantization.has_quantized_weights() && model.precision == Precision::Bf16 {
        return Err("its quantization selects no matrix of the language model; \
                    if the weights are in 16 bits, remove those settings"
            .to_owned());
    }
    Ok(model)
}

/// Counts the layers in which each matrix has each format.
fn weight_groups(
    model: &Model,
    family: &str,
    moe_layers: &[bool],
    quantization: &Quantization,
) -> Result<Vec<WeightGroup>, String> {
    let has_experts = model.experts.is_some();
    let dense_modules = Module::of_layer(model, family, false);
    let moe_modules = Module::of_layer(model, family, true);
    let mut groups = Vec::new();
    for (layer, &is_moe) in (0..).zip(moe_layers) {
        for module in if is_moe { &moe_modules } else { &dense_modules } {
            let matrix = module.matrix;
            let mut format = Precision::Bf16.into();
            if quantization.has_quantized_weights() {
                let parts = module.names(layer);
                format = quantization.format_of(matrix, &parts[0], has_experts)?;
                for part in &parts[1..] {
                    if quantization.format_of(matrix, part, has_experts)? != format {
                        return Err(format!(
                            "`{}` and `{}` differ in precision, which is not modelled, since \
                             engines run them as one kernel",
                            parts[0][0], part[0]
                        ));
                    }
                }
            }
            add_group(
                &mut groups,
                WeightGroup {
                    matrix,
                    format,
                    layers: 1,
                },
            );
        }
    }
    let head_names = ["lm_head".to_owned(), "language_model.lm_head".to_owned()];
    let format = quantization.format_of(Matrix::Head, &head_names, has_experts)?;
    groups.push(WeightGroup {
        matrix: Matrix::Head,
        format,
        layers: 1,
    });
    Ok(groups)
}

fn family(json: &Value, root: &Value) -> Result<&'static str, String> {
    let (kind, architecture) = (
        json["model_type"].as_str(),
        root["architectures"][0].as_str(),
    );
    let known = |class: &str| FAMILIES.iter().any(|(_, known)| *known == class);
    // A class of its own on a known type, such as a classifier or remote code, is another model.
    let foreign = architecture.is_some_and(|class| !known(class)) && std::ptr::eq(json, root);
    let found = FAMILIES.iter().find(|(name, class)| match kind {
        Some(kind) => kind == *name,
        None => architecture == Some(class),
    });
    match found {
        Some((name, _)) if !foreign => Ok(name),
        _ if kind.is_none() && architecture.is_none() => {
            Err("has neither `model_type` nor `architectures`, so it is no model config".into())
        }
        _ => Err(format!(
            "the architecture `{}` (model type `{}`) is not modelled; these types are: {}",
            architecture.unwrap_or("not given"),
            kind.unwrap_or("not given"),
            FAMILIES
                .iter()
                .map(|(name, _)| *name)
                .collect::<Vec<_>>()
                .join(", ")
        )),
    }
}

struct Config<'a> {
    json: &'a Value,
    family: &'static str,
}

impl Config<'_> {
    /// A count. Configs write "none" as 0 or `null`, or leave the key out.
    fn get(&self, key: &str) -> Result<Option<u32>, String> {
        match &self.json[key] {
            Value::Null => Ok(None),
            value => match value.as_u64() {
                Some(number) if number <= LARGEST => Ok((number > 0).then_some(number as u32)),
                _ => Err(format!(
                    "`{key}` is {value}; it must be a whole number up to {LARGEST}"
                )),
            },
        }
    }

    fn need(&self, key: &str, default: Option<u32>) -> Result<u32, String> {
        self.get(key)?
            .or(default)
            .ok_or_else(|| format!("`{key}` is missing or 0"))
    }

    /// The longest context. As in vLLM, YaRN stretches the length that the model was trained on.
    fn context_length(&self, default: Option<u32>) -> Result<u32, String> {
        let stated = self.need("max_position_embeddings", default)?;
        for key in ["rope_scaling", "rope_parameters"] {
            let rope = &self.json[key];
            if rope["rope_type"] == "yarn" || rope["type"] == "yarn" {
                let trained = rope["original_max_position_embeddings"].as_f64();
                let factor = rope["factor"].as_f64().unwrap_or(1.0);
                let stretched = (factor * trained.unwrap_or(stated.into())).min(LARGEST as f64);
                return Ok(stated.max(stretched as u32));
            }
        }
        Ok(stated)
    }

    fn attention(&self) -> Result<Attention, String> {
        let heads = self.need("num_attention_heads", None)?;
        let kv_heads = self.need("num_key_value_heads", Some(heads))?;
        if heads % kv_heads != 0 {
            return Err(format!(
                "{heads} attention heads cannot share {kv_heads} KV heads evenly"
            ));
        }
        let qk_norm = match self.family {
            "qwen3" | "qwen3_moe" | "gemma3_text" | "llama4_text" => Some(QkNorm::EachHead),
            "minimax_m2" => Some(QkNorm::AllHeads),
            _ => None,
        };
        let sinks = self.family == "gpt_oss";
        let Some(kv_rank) = self.get("kv_lora_rank")? else {
            let split = self.need("hidden_size", None)?.div_ceil(heads);
            let default = if self.family.starts_with("gemma") {
                256
            } else {
                split
            };
            let head_dim = self.need("head_dim", Some(default))?;
            return Ok(Attention {
                heads,
                kv_heads,
                head_dim,
                qk_norm,
                sinks,
                latent: None,
            });
        };
        let latent = Some(Latent {
            q_rank: self.get("q_lora_rank")?,
            kv_rank,
            rope_dim: self.need("qk_rope_head_dim", None)?,
            value_dim: self.need("v_head_dim", None)?,
        });
        let head_dim = self.need("qk_nope_head_dim", None)?;
        Ok(Attention {
            heads,
            kv_heads: 1,
            head_dim,
            qk_norm,
            sinks,
            latent,
        })
    }

    fn window(&self, layers: u32) -> Result<Option<Window>, String> {
        // Llama 4's chunked attention is treated as a window of one chunk.
        let size = self
            .get("sliding_window")?
            .or(self.get("attention_chunk_size")?);
        let opt_in = self.family.starts_with("qwen");
        let used = self.json["use_sliding_window"].as_bool().unwrap_or(!opt_in);
        let Some(tokens) = size.filter(|_| used) else {
            return Ok(None);
        };
        let period = self.get("sliding_window_pattern")?.or(match self.family {
            "gemma2" | "gpt_oss" => Some(2),
            "llama4_text" => Some(4),
            "gemma3_text" => Some(6),
            _ => None,
        });
        let full_below = if opt_in {
            self.get("max_window_layers")?.unwrap_or(0)
        } else {
            0
        };
        let slides = |layer: u32| match self.json["layer_types"][layer as usize].as_str() {
            Some(kind) => kind != "full_attention",
            None => {
                layer >= full_below
                    && period.is_none_or(|period| !(layer + 1).is_multiple_of(period))
            }
        };
        let layers = (0..layers).filter(|&layer| slides(layer)).count() as u32;
        Ok((layers > 0).then(|| Window {
            tokens,
            layers,
            first: slides(0),
        }))
    }

    /// Whether each layer is a MoE layer, if the model has experts at all.
    fn moe_layers(&self, layers: u32) -> Result<Vec<bool>, String> {
        let first = self.get("first_k_dense_replace")?.unwrap_or(0);
        let step = self
            .get("interleave_moe_layer_step")?
            .or(self.get("decoder_sparse_step")?);
        let listed_dense = self.json["mlp_only_layers"].as_array();
        let is_moe = |layer: u32| {
            layer >= first
                && (layer + 1).is_multiple_of(step.unwrap_or(1))
                && !listed_dense.is_some_and(|dense| dense.contains(&layer.into()))
        };
        Ok((0..layers).map(is_moe).collect())
    }

    fn experts(&self, moe_layers: &[bool]) -> Result<Option<Experts>, String> {
        let count = self.get("num_local_experts")?.or(self.get("num_experts")?);
        let Some(count) = count.or(self.get("n_routed_experts")?) else {
            return Ok(None);
        };
        let top_k = self.need("num_experts_per_tok", self.get("experts_per_token")?)?;
        if top_k > count {
            return Err(format!(
                "`num_experts_per_tok` is {top_k}, but there are {count} experts"
            ));
        }
        let width = self.need("moe_intermediate_size", self.get("intermediate_size")?)?;
        let shared = self
            .get("n_shared_experts")?
            .unwrap_or((self.family == "llama4_text").into());
        let shared_width = self.get("shared_expert_intermediate_size")?;
        let shared_width = shared_width.unwrap_or(shared.saturating_mul(width));
        let layers = moe_layers.iter().filter(|&&is_moe| is_moe).count() as u32;
        let fp32_router = matches!(self.family, "minimax_m2" | "glm4_moe");
        Ok((layers > 0).then_some(Experts {
            layers,
            count,
            top_k,
            width,
            shared_width,
            fp32_router,
        }))
    }
}
