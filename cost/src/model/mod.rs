//! The shape of a model, and where to find it.

mod built_in;
mod config;
mod files;
mod formats;
mod modules;
mod quantization;
mod weights;

use std::path::Path;

use dryserve_sim::UnknownName;

use built_in::{BUILT_IN, BuiltIn};
pub use weights::{Matrix, WeightFormat, WeightGroup};

use crate::{Error, Precision};

/// What a decoder's cost depends on. Widths are those of the whole model, before sharding.
#[derive(Debug, Clone, PartialEq)]
pub struct Model {
    /// Its built-in name, or the path that it was read from.
    pub name: String,
    /// Decoder layers.
    pub layers: u32,
    /// The width of the residual stream.
    pub hidden: u32,
    /// The width of a dense MLP.
    pub intermediate: u32,
    /// Tokens in the vocabulary.
    pub vocab: u32,
    /// Whether the output head shares the embedding's weights.
    pub tied_embeddings: bool,
    /// The longest context.
    pub max_model_len: u32,
    /// Its attention.
    pub attention: Attention,
    /// Its sliding-window layers, if any.
    pub window: Option<Window>,
    /// Its mixture-of-experts layers, if any.
    pub experts: Option<Experts>,
    /// The precision that it is known by: that of its largest quantized matrices.
    pub precision: Precision,
    /// The format of each of its matrices. Embeddings and routers are always in 16 bits.
    pub weights: Vec<WeightGroup>,
    /// The KV cache that the checkpoint asks for.
    pub kv_precision: Precision,
}

/// The attention of every layer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Attention {
    /// Query heads.
    pub heads: u32,
    /// Key and value heads.
    pub kv_heads: u32,
    /// The width of a head. For MLA, that of its keys without their rotary part.
    pub head_dim: u32,
    /// How queries and keys are normalised, if they are.
    pub qk_norm: Option<QkNorm>,
    /// Whether each head has a learned sink, which not every kernel supports.
    pub sinks: bool,
    /// Set for multi-head latent attention (MLA).
    pub latent: Option<Latent>,
}

/// What a norm of queries and keys spans.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum QkNorm {
    /// Each head alone.
    EachHead,
    /// All heads, and so all the GPUs that share them.
    AllHeads,
}

/// The extra widths of multi-head latent attention.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Latent {
    /// The compressed query, if queries are compressed.
    pub q_rank: Option<u32>,
    /// The compressed keys and values.
    pub kv_rank: u32,
    /// The rotary part of a key, which all heads share.
    pub rope_dim: u32,
    /// The width of a head's values.
    pub value_dim: u32,
}

/// Layers that attend only to recent tokens.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Window {
    /// How many tokens they see.
    pub tokens: u32,
    /// How many such layers there are.
    pub layers: u32,
    /// Whether the first layer is one of them.
    pub first: bool,
}

/// Layers whose MLP is a mixture of experts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Experts {
    /// How many such layers there are. The rest are dense.
    pub layers: u32,
    /// Routed experts in a layer.
    pub count: u32,
    /// Those that each token visits.
    pub top_k: u32,
    /// The width of one.
    pub width: u32,
    /// The summed width of the shared experts, which every token visits.
    pub shared_width: u32,
    /// Whether the router's weights are in fp32, which keeps it off the tensor cores.
    pub fp32_router: bool,
}

impl Model {
    /// The names of the built-in models.
    pub fn names() -> impl Iterator<Item = &'static str> {
        BUILT_IN.iter().map(|row| row.name)
    }

    /// The Hugging Face id of the built-in model called `name`.
    pub fn hub_id(name: &str) -> Option<&'static str> {
        BUILT_IN
            .iter()
            .find(|row| row.name.eq_ignore_ascii_case(name))
            .map(|row| row.ids[0])
    }

    /// Finds a model by its built-in name, its exact Hugging Face id, or the path of its
    /// `config.json`.
    ///
    /// A similar name is never enough: checkpoints differ in context length and precision.
    pub fn find(name: &str) -> Result<Self, Error> {
        let path = Path::new(name);
        if path.is_file() || path.join("config.json").is_file() {
            return files::read(path);
        }
        if let Some(model) = Self::named(name) {
            return Ok(model);
        }
        let is_hub_id = name.matches('/').count() == 1 && !name.starts_with(['/', '.', '~']);
        if path.is_dir() || name.ends_with(".json") || (name.contains('/') && !is_hub_id) {
            files::read(path)
        } else if is_hub_id {
            Err(Error::UnknownCheckpoint(name.to_owned()))
        } else {
            Err(Error::UnknownModel(UnknownName::new(
                "model",
                name,
                Self::names(),
            )))
        }
    }

    /// The built-in model with exactly this name or Hugging Face id, in any case.
    pub fn named(name: &str) -> Option<Self> {
        BuiltIn::find(name).map(|row| row.model().clone())
    }

    /// Layers that attend to the whole context.
    pub fn full_layers(&self) -> u32 {
        self.layers - self.window.map_or(0, |window| window.layers)
    }

    /// The window of each KV group, by vLLM's rule: each kind of layer is split into groups as
    /// large as the rarest kind, or as the commonest if that has under 1.5 times as many layers.
    pub fn kv_groups(&self) -> Vec<Option<u32>> {
        let Some(window) = self.window else {
            return vec![None];
        };
        let size = self.layers_per_kv_group();
        let mut kinds = [
            (None, self.full_layers()),
            (Some(window.tokens), window.layers),
        ];
        if window.first {
            kinds.reverse();
        }
        kinds
            .iter()
            .flat_map(|&(kind, layers)| vec![kind; layers.div_ceil(size) as usize])
            .collect()
    }

    /// The layers in each of [`kv_groups`](Self::kv_groups), padding included.
    pub fn layers_per_kv_group(&self) -> u32 {
        let (full, windowed) = (self.full_layers(), self.layers - self.full_layers());
        let (rare, common) = (full.min(windowed), full.max(windowed));
        if rare == 0 || 2 * common < 3 * rare {
            common
        } else {
            rare
        }
    }
}
