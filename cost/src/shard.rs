//! The part of a model that one GPU holds.

use crate::{Error, Heads, Matrix, Model, Precision, WeightFormat, WeightGroup};

/// GPUs in a node. Larger groups cross the network.
pub const NODE_GPUS: u32 = 8;
/// No replica of a real deployment has more GPUs.
const MOST_GPUS: u64 = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Parallelism {
    pub tensor: u32,
    pub pipeline: u32,
    pub data: u32,
    pub expert: bool,
}

/// A weight matrix on one GPU, and how many layers have one.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Linear {
    pub outputs: f64,
    pub inputs: f64,
    pub format: WeightFormat,
    pub layers: f64,
}

impl Linear {
    /// Its weights in all of those layers.
    fn bytes(&self) -> f64 {
        self.outputs * self.inputs * self.format.bytes * self.layers
    }
}

/// The routed experts of one layer on one GPU.
#[derive(Debug, Clone, Copy)]
pub(crate) struct LocalExperts {
    pub count: f64,
    pub width: f64,
    /// The GPUs that hold different experts.
    pub groups: f64,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Shard {
    pub model: Model,
    pub parallelism: Parallelism,
}

impl Shard {
    pub fn new(model: Model, parallelism: Parallelism) -> Result<Self, Error> {
        let Parallelism {
            tensor,
            pipeline,
            data,
            expert,
        } = parallelism;
        let (name, attention) = (&model.name, model.attention);
        let gpus = (u64::from(tensor) * u64::from(pipeline)).saturating_mul(data.into());
        let splits = |size: u32| {
            let kv_heads = attention.kv_heads;
            attention.heads % size == 0 && (kv_heads % size == 0 || size.is_multiple_of(kv_heads))
        };
        let problem = if !(1..=MOST_GPUS).contains(&gpus) {
            format!("each parallel size must be at least 1, and their product at most {MOST_GPUS}")
        } else if !splits(tensor) {
            let sizes = (1..=64)
                .filter(|&size| splits(size))
                .map(|size| size.to_string());
            format!(
                "the {} attention heads of {name} do not split over {tensor} GPUs; \
                 an even split can be {} ways",
                attention.heads,
                sizes.collect::<Vec<_>>().join(", ")
            )
        } else if pipeline > model.layers {
            format!(
                "{name} has only {} layers for {pipeline} pipeline stages",
                model.layers
            )
        } else if expert && model.experts.is_none() {
            format!("{name} has no experts; leave out --enable-expert-parallel")
        } else if expert
            && model
                .experts
                .is_some_and(|experts| experts.count < tensor * data)
        {
            format!(
                "{name} has fewer experts than the {} GPUs that would hold them",
                tensor * data
            )
        } else {
            return Ok(Self { model, parallelism });
        };
        Err(Error::Invalid(problem))
    }

    /// One GPU's slice of `width` under tensor parallelism.
    pub fn split(&self, width: u32) -> f64 {
        width.div_ceil(self.parallelism.tensor).into()
    }

    /// The attention heads on one GPU. KV heads are copied when there are fewer than GPUs.
    pub fn heads(&self) -> Heads {
        let attention = self.model.attention;
        Heads {
            query: self.split(attention.heads),
            kv: self.split(attention.kv_heads),
            dim: attention.head_dim.into(),
        }
    }

    pub fn expert_layers(&self) -> f64 {
        self.model
            .experts
            .map_or(0, |experts| experts.layers)
            .into()
    }

    /// Every matrix of the decoder layers but the routed experts', once for each of its formats.
    pub fn linears(&self) -> Vec<Linear> {
        let model = &self.model;
        let heads = self.heads();
        let hidden = f64::from(model.hidden);
        let mut linears = Vec::new();
        let mut add = |matrix, outputs: f64, inputs: f64| {
            for &WeightGroup { format, layers, .. } in model.groups_of(matrix) {
                linears.push(Linear {
                    outputs,
                    inputs,
                    format,
                    layers: layers.into(),
                });
            }
        };
        match model.attention.latent {
            None => {
                add(
                    Matrix::Qkv,
                    (heads.query + 2.0 * heads.kv) * heads.dim,
                    hidden,
                );
                add(Matrix::AttentionOutput, hidden, heads.query * heads.dim);
            }
            Some(latent) => {
                let q_rank = f64::from(latent.q_rank.unwrap_or(0));
                let kv_rank = f64::from(latent.kv_rank);
                let rope = f64::from(latent.rope_dim);
                let value = f64::from(latent.value_dim);
                let query_inputs = if q_rank > 0.0 { q_rank } else { hidden };
                add(Matrix::LatentDown, q_rank + kv_rank + rope, hidden);
                add(
                    Matrix::LatentQuery,
                    heads.query * (heads.dim + rope),
                    query_inputs,
                );
                // Decoding absorbs these two into the queries and outputs, at a like cost.
                add(Matrix::LatentKv, heads.query * heads.dim, kv_rank);
                add(Matrix::LatentKv, heads.query * value, kv_rank);
                add(Matrix::AttentionOutput, hidden, heads.query * value);
            }
        }
        let width = self.split(model.intermediate);
        add(Matrix::MlpUp, 2.0 * width, hidden);
        add(Matrix::MlpDown, hidden, width);
        if let Some(experts) = model.experts {
            let width = self.split(experts.shared_width);
            add(Matrix::SharedUp, 2.0 * width, hidden);
            add(Matrix::SharedDown, hidden, width);
            let router = Linear {
                outputs: experts.count.into(),
                inputs: hidden,
                format: Precision::Bf16.into(),
                layers: self.expert_layers(),
            };
            linears.push(router);
        }
        linears.retain(|linear| linear.outputs * linear.inputs > 0.0);
        linears
    }

    /// The output head.
    pub fn head(&self) -> Linear {
        let group = self.model.groups_of(Matrix::Head).next();
        Linear {
            outputs: self.split(self.model.vocab),
            inputs: self.model.hidden.into(),
            format: group.map_or(Precision::Bf16.into(), |group| group.format),
            layers: 1.0,
        }
    }

    /// Experts are spread over the GPUs of all data-parallel ranks, whole or in slices.
    pub fn experts(&self) -> Option<LocalExperts> {
        let gpus = self.parallelism.tensor * self.parallelism.data;
        let (groups, slices) = if self.parallelism.expert {
            (gpus, 1)
        } else {
            (1, gpus)
        };
        self.model.experts.map(|experts| LocalExperts {
            count: experts.count.div_ceil(groups).into(),
            width: experts.width.div_ceil(slices).into(),
            groups: groups.into(),
        })
    }

    /// The share of the layers in the fullest pipeline stage.
    pub fn stage_share(&self) -> f64 {
        let layers = self.model.layers;
        f64::from(layers.div_ceil(self.parallelism.pipeline)) / f64::from(layers)
    }

    /// The weights on the fullest GPU.
    pub fn weight_bytes(&self) -> f64 {
        let mut layer_bytes: f64 = self.linears().iter().map(Linear::bytes).sum();
        if let Some(local) = self.experts() {
            let weights = 3.0 * local.count * local.width * f64::from(self.model.hidden);
            for group in self.model.groups_of(Matrix::Experts) {
                layer_bytes += weights * group.format.bytes * f64::from(group.layers);
            }
        }
        let head = self.head();
        let embedding = Linear {
            format: Precision::Bf16.into(),
            ..head
        };
        let has_one_table = self.model.tied_embeddings || self.parallelism.pipeline > 1;
        let head_bytes = if has_one_table { 0.0 } else { head.bytes() };
        layer_bytes * self.stage_share() + embedding.bytes() + head_bytes
    }

    /// What one token adds to one layer's KV cache on one GPU.
    pub fn kv_bytes_per_layer(&self) -> f64 {
        let values = match self.model.attention.latent {
            Some(latent) => f64::from(latent.kv_rank + latent.rope_dim),
            None => 2.0 * self.heads().kv * self.heads().dim,
        };
        values * self.model.kv_precision.bytes()
    }
}
