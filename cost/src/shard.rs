//! The part of a model that one GPU holds.

use crate::{Error, Heads, Model, Precision};

/// GPUs in a node. Larger groups cross the network.
pub(crate) const NODE_GPUS: u32 = 8;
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
    pub precision: Precision,
    pub layers: f64,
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
        let Parallelism { tensor, pipeline, data, expert } = parallelism;
        let (name, attention) = (&model.name, model.attention);
        let gpus = (u64::from(tensor) * u64::from(pipeline)).saturating_mul(data.into());
        let splits = |size: u32| {
            let kv_heads = attention.kv_heads;
            attention.heads % size == 0 && (kv_heads % size == 0 || size.is_multiple_of(kv_heads))
        };
        let problem = if !(1..=MOST_GPUS).contains(&gpus) {
            format!("each parallel size must be at least 1, and their product at most {MOST_GPUS}")
        } else if !splits(tensor) {
            let sizes = (1..=64).filter(|&size| splits(size)).map(|size| size.to_string());
            format!(
                "the {} attention heads of {name} do not split over {tensor} GPUs; \
                 --tensor-parallel-size can be {}",
                attention.heads,
                sizes.collect::<Vec<_>>().join(", ")
            )
        } else if pipeline > model.layers {
            format!("{name} has only {} layers for {pipeline} pipeline stages", model.layers)
        } else if expert && model.experts.is_none() {
            format!("{name} has no experts; leave out --enable-expert-parallel")
        } else if expert && model.experts.is_some_and(|experts| experts.count < tensor * data) {
            format!("{name} has fewer experts than the {} GPUs that would hold them", tensor * data)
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

    /// The precision of the matrices outside the routed experts.
    pub fn dense_precision(&self) -> Precision {
        match self.model.precision {
            Precision::Mxfp4 if self.model.experts.is_some() => Precision::Bf16,
            precision => precision,
        }
    }

    pub fn expert_layers(&self) -> f64 {
        self.model.experts.map_or(0, |experts| experts.layers).into()
    }

    /// Every matrix of the decoder layers but the routed experts'.
    pub fn linears(&self) -> Vec<Linear> {
        let (model, heads) = (&self.model, self.heads());
        let (hidden, all) = (f64::from(model.hidden), f64::from(model.layers));
        let precision = self.dense_precision();
        let linear = |outputs, inputs, layers| Linear { outputs, inputs, precision, layers };
        let mlp = |width, layers| {
            let width = self.split(width);
            [linear(2.0 * width, hidden, layers), linear(hidden, width, layers)]
        };
        let mut linears = match model.attention.latent {
            None => vec![
                linear((heads.query + 2.0 * heads.kv) * heads.dim, hidden, all),
                linear(hidden, heads.query * heads.dim, all),
            ],
            Some(latent) => {
                let [q_rank, kv_rank, rope, value] =
                    [latent.q_rank.unwrap_or(0), latent.kv_rank, latent.rope_dim, latent.value_dim]
                        .map(f64::from);
                let query_inputs = if q_rank > 0.0 { q_rank } else { hidden };
                vec![
                    linear(q_rank + kv_rank + rope, hidden, all),
                    linear(heads.query * (heads.dim + rope), query_inputs, all),
                    // Decoding absorbs these two into the queries and outputs, at a like cost.
                    linear(heads.query * heads.dim, kv_rank, all),
                    linear(heads.query * value, kv_rank, all),
                    linear(hidden, heads.query * value, all),
                ]
            }
        };
        linears.extend(mlp(model.intermediate, all - self.expert_layers()));
        if let Some(experts) = model.experts {
            let router = linear(experts.count.into(), hidden, self.expert_layers());
            linears.push(Linear { precision: Precision::Bf16, ..router });
            linears.extend(mlp(experts.shared_width, self.expert_layers()));
        }
        linears.retain(|linear| linear.layers * linear.outputs * linear.inputs > 0.0);
        linears
    }

    /// The output head, which checkpoints leave unquantized.
    pub fn head(&self) -> Linear {
        let (outputs, inputs) = (self.split(self.model.vocab), self.model.hidden.into());
        Linear { outputs, inputs, precision: Precision::Bf16, layers: 1.0 }
    }

    /// Experts are spread over the GPUs of all data-parallel ranks, whole or in slices.
    pub fn experts(&self) -> Option<LocalExperts> {
        let gpus = self.parallelism.tensor * self.parallelism.data;
        let (groups, slices) = if self.parallelism.expert { (gpus, 1) } else { (1, gpus) };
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
        let bytes = |m: &Linear| m.outputs * m.inputs * m.precision.bytes() * m.layers;
        let experts = self.experts().map_or(0.0, |local| {
            let weights = 3.0 * local.count * local.width * f64::from(self.model.hidden);
            weights * self.model.precision.bytes() * self.expert_layers()
        });
        let one_table = self.model.tied_embeddings || self.parallelism.pipeline > 1;
        let tables = bytes(&self.head()) * if one_table { 1.0 } else { 2.0 };
        (self.linears().iter().map(bytes).sum::<f64>() + experts) * self.stage_share() + tables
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
