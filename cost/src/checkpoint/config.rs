//! Checked access to a Hugging Face `config.json`. Each kind of layer reads its own keys.

use serde_json::Value;

use super::families::{FAMILIES, ModelFamily};

/// No width or count of a real model comes near this, and sums of such values cannot overflow.
const LARGEST_COUNT: u64 = 1 << 24;
const MOST_LAYERS: u32 = 4096;

/// The config of a checkpoint's language model.
pub(crate) struct ModelConfig<'a> {
    pub json: &'a Value,
    pub family: &'static ModelFamily,
}

impl<'a> ModelConfig<'a> {
    /// Fails if the architecture is not modelled.
    pub fn new(root: &'a Value) -> Result<Self, String> {
        let text_config = root.get("text_config");
        let json = text_config.unwrap_or(root);
        let model_type = json["model_type"].as_str();
        let class = root["architectures"][0].as_str();
        if model_type.is_none() && class.is_none() {
            return Err(
                "has neither `model_type` nor `architectures`, so it is no model config".into(),
            );
        }
        let family = match model_type {
            Some(name) => FAMILIES.iter().find(|family| family.model_type == name),
            None => FAMILIES.iter().find(|family| Some(family.class) == class),
        };
        // A class of its own on a known type, such as a classifier or remote code, is another
        // model. But a multimodal model's class is that of the wrapper around its `text_config`.
        let is_known_class = |name| FAMILIES.iter().any(|family| family.class == name);
        if let Some(family) = family
            && (text_config.is_some() || class.is_none_or(is_known_class))
        {
            return Ok(Self { json, family });
        }
        let known: Vec<_> = FAMILIES.iter().map(|family| family.model_type).collect();
        Err(format!(
            "the architecture `{}` (model type `{}`) is not modelled; these types are: {}",
            class.unwrap_or("not given"),
            model_type.unwrap_or("not given"),
            known.join(", ")
        ))
    }

    /// A positive count. Configs write "none" as 0 or `null`, or leave the key out.
    pub fn optional(&self, key: &str) -> Result<Option<u32>, String> {
        let value = &self.json[key];
        match value.as_u64() {
            None if value.is_null() => Ok(None),
            Some(0) => Ok(None),
            Some(count) if count <= LARGEST_COUNT => Ok(Some(count as u32)),
            _ => Err(format!(
                "`{key}` is {value}; it must be a whole number up to {LARGEST_COUNT}"
            )),
        }
    }

    /// The first count that is given, of several spellings of one setting.
    pub fn first_of(&self, keys: &[&str]) -> Result<Option<u32>, String> {
        let mut first = None;
        for key in keys {
            first = first.or(self.optional(key)?);
        }
        Ok(first)
    }

    pub fn required(&self, key: &str) -> Result<u32, String> {
        self.required_or(key, None)
    }

    /// Fails only if there is no `default` either.
    pub fn required_or(&self, key: &str, default: Option<u32>) -> Result<u32, String> {
        let count = self.optional(key)?.or(default);
        count.ok_or_else(|| format!("`{key}` is missing or 0"))
    }

    pub fn decoder_layers(&self) -> Result<u32, String> {
        let layers = self.required("num_hidden_layers")?;
        if layers > MOST_LAYERS {
            return Err(format!(
                "`num_hidden_layers` is over the limit of {MOST_LAYERS}"
            ));
        }
        Ok(layers)
    }

    pub fn vocab(&self) -> Result<u32, String> {
        self.required_or("vocab_size", self.family.default_vocab)
    }

    pub fn dense_mlp_width(&self) -> Result<u32, String> {
        match self.optional("intermediate_size_mlp")? {
            Some(width) => Ok(width),
            None => self.required("intermediate_size"),
        }
    }

    /// The longest context. As in vLLM, YaRN stretches the length that the model was trained on.
    pub fn max_model_len(&self) -> Result<u32, String> {
        let default = self.family.default_max_model_len;
        let stated = self.required_or("max_position_embeddings", default)?;
        for key in ["rope_scaling", "rope_parameters"] {
            let rope = &self.json[key];
            if rope["rope_type"] == "yarn" || rope["type"] == "yarn" {
                let trained = rope["original_max_position_embeddings"].as_f64();
                let factor = rope["factor"].as_f64().unwrap_or(1.0);
                let stretched = factor * trained.unwrap_or(stated.into());
                return Ok(stated.max(stretched.min(LARGEST_COUNT as f64) as u32));
            }
        }
        Ok(stated)
    }
}
