//! The things that can be timed, and their lines in a timings table.

use dryserve_cost::fit::TimingRow;
use dryserve_cost::{Heads, Kernel, Precision};
use dryserve_sim::{BatchShape, Chunk};
use serde::{Deserialize, Serialize};

/// One call of something. Sizes are those on one GPU, and data is bf16 unless a `dtype` is given.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(tag = "kernel", rename_all = "snake_case")]
#[allow(missing_docs, reason = "each variant's line explains its fields")]
pub enum Work {
    /// `tokens` through a layer of `k` inputs and `n` outputs.
    Gemm {
        dtype: Precision,
        tokens: u32,
        n: u32,
        k: u32,
    },
    /// Gated MLPs of `width` that get `each` tokens apiece, of which every token visits `top_k`.
    Experts {
        experts: u32,
        each: u32,
        top_k: u32,
        width: u32,
        hidden: u32,
    },
    /// One layer's attention, with its write to the KV cache.
    Attention { heads: HeadShape, batch: TimedBatch },
    /// The residual sum and RMSNorm.
    Norm { tokens: u32, width: u32 },
    /// Rotary embedding.
    Rope { tokens: u32, heads: HeadShape },
    /// The gated activation.
    Activation { tokens: u32, width: u32 },
    /// Drawing `tokens` from as many rows of logits.
    Sample { tokens: u32, vocab: u32 },
    /// An empty kernel inside a graph.
    GraphNode,
    /// An empty kernel that the host launches.
    Launch,
    /// A graph of one empty kernel that the host launches.
    GraphReplay,
    /// Reading device memory.
    Read { bytes: u32 },
    /// A copy from pinned host memory.
    Upload { bytes: u32 },
    /// A copy to pinned host memory.
    Download { bytes: u32 },
    /// An all-reduce whose result has `bytes`.
    AllReduce { gpus: u32, bytes: u32 },
    /// An all-gather whose result has `bytes`.
    AllGather { gpus: u32, bytes: u32 },
    /// A whole forward pass, from the embedding to the sampler.
    Step {
        model: DenseModel,
        batch: TimedBatch,
    },
}

/// The attention heads of a layer.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct HeadShape {
    /// Query heads.
    pub query: u32,
    /// Key and value heads.
    pub kv: u32,
    /// The width of each.
    pub dim: u32,
}

impl HeadShape {
    /// The width of a token's queries.
    pub fn query_width(self) -> u32 {
        self.query * self.dim
    }

    /// The width of its keys, and of its values.
    pub fn kv_width(self) -> u32 {
        self.kv * self.dim
    }

    /// The width of all three together.
    pub fn qkv_width(self) -> u32 {
        self.query_width() + 2 * self.kv_width()
    }
}

impl From<Heads> for HeadShape {
    fn from(heads: Heads) -> Self {
        Self {
            query: heads.query as u32,
            kv: heads.kv as u32,
            dim: heads.dim as u32,
        }
    }
}

/// A decoder like Llama.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DenseModel {
    /// The number of decoder layers, all alike.
    pub layers: u32,
    /// The width of the residual stream.
    pub hidden: u32,
    /// The width of an MLP.
    pub intermediate: u32,
    /// The number of logits of one token.
    pub vocab: u32,
    /// The same in every layer.
    pub heads: HeadShape,
}

/// A batch of equal prefill chunks, followed by decoding requests.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TimedBatch {
    /// The number of requests in prefill.
    pub prompts: u32,
    /// The prompt tokens that each of those computes.
    pub chunk: u32,
    /// The tokens that each of those already has in the KV cache.
    pub prefix: u32,
    /// The number of requests that decode one token.
    pub decodes: u32,
    /// The context length of each of those, the new token included.
    pub context: u32,
    /// Whether one in eight has 4.5 times `context`, and the rest have half of it.
    pub skewed: bool,
}

impl TimedBatch {
    /// A batch with no decoding requests.
    pub fn prefill(prompts: u32, chunk: u32, prefix: u32) -> Self {
        Self {
            prompts,
            chunk,
            prefix,
            ..Self::default()
        }
    }

    /// Only decoding requests, all as long.
    pub fn decode(decodes: u32, context: u32) -> Self {
        Self {
            decodes,
            context,
            ..Self::default()
        }
    }

    /// The tokens that the batch computes.
    pub fn tokens(self) -> u32 {
        self.prompts * self.chunk + self.decodes
    }

    /// The context length of each decoding request.
    pub(crate) fn contexts(self) -> impl Iterator<Item = u32> {
        (0..self.decodes).map(move |index| {
            if !self.skewed {
                self.context
            } else if index % 8 == 0 {
                self.context * 9 / 2
            } else {
                self.context.div_ceil(2)
            }
        })
    }

    /// The batch as a cost model sees it.
    pub(crate) fn shape(self) -> BatchShape {
        let cached = || self.contexts().map(|keys| keys - 1);
        let kv_tokens = cached().map(u64::from).sum();
        let chunk = Chunk {
            tokens: self.chunk,
            prefix: self.prefix,
        };
        BatchShape {
            tokens: self.tokens(),
            chunks: vec![chunk; self.prompts as usize],
            decodes: self.decodes,
            kv_tokens,
            windowed_kv_tokens: kv_tokens,
            longest_kv: cached().max().unwrap_or(0),
            sampled: self.prompts + self.decodes,
            ..BatchShape::default()
        }
    }
}

impl Work {
    /// Whether its batch is small enough to be real. It guards against a damaged journal.
    pub(crate) fn could_run(&self) -> bool {
        let fits = |count: u32, each: u32| {
            count <= 1 << 16 && u64::from(count) * u64::from(each) <= 1 << 28
        };
        match *self {
            Self::Experts { experts, each, .. } => fits(experts, each),
            Self::Attention { batch, .. } | Self::Step { batch, .. } => {
                fits(batch.prompts, batch.chunk) && fits(batch.decodes, batch.context)
            }
            _ => true,
        }
    }

    /// Its line in a timings table, if profiles have a surface for it.
    pub fn row(&self, time_us: f64) -> Option<TimingRow> {
        let size = |size: u32| Some(f64::from(size));
        let row = |kernel| TimingRow {
            kernel: Some(kernel),
            time_us: Some(time_us),
            ..TimingRow::default()
        };
        let attention = |kernel, heads: HeadShape, batch| TimingRow {
            batch: size(batch),
            heads: size(heads.query),
            kv_heads: size(heads.kv),
            head_dim: size(heads.dim),
            ..row(kernel)
        };
        let collective = |kernel, gpus, bytes| TimingRow {
            gpus: size(gpus),
            bytes: size(bytes),
            ..row(kernel)
        };
        Some(match *self {
            Self::Gemm {
                dtype,
                tokens,
                n,
                k,
            } => TimingRow {
                dtype: Some(dtype),
                tokens: size(tokens),
                n: size(n),
                k: size(k),
                ..row(Kernel::Gemm)
            },
            Self::Experts {
                experts,
                each,
                width,
                hidden,
                ..
            } => TimingRow {
                tokens: size(experts * each),
                experts: size(experts),
                n: size(width),
                k: size(hidden),
                ..row(Kernel::Experts)
            },
            Self::Attention { heads, batch } if batch.decodes == 0 => TimingRow {
                tokens: size(batch.chunk),
                cached: size(batch.prefix),
                ..attention(Kernel::PrefillAttention, heads, batch.prompts)
            },
            Self::Attention { heads, batch } if batch.prompts == 0 => TimingRow {
                cached: Some(batch.shape().kv_tokens as f64 / f64::from(batch.decodes)),
                ..attention(Kernel::DecodeAttention, heads, batch.decodes)
            },
            Self::AllReduce { gpus, bytes } => collective(Kernel::AllReduce, gpus, bytes),
            Self::AllGather { gpus, bytes } => collective(Kernel::AllGather, gpus, bytes),
            _ => return None,
        })
    }

    /// The bf16 GEMM or attention that a line of a timings table describes.
    pub(crate) fn of_row(row: &TimingRow) -> Option<Self> {
        let dtype = row.dtype.unwrap_or_default();
        if dtype != Precision::Bf16 {
            return None;
        }
        let size = |size: Option<f64>| size.map(|size| size as u32);
        let batch = match row.kernel? {
            Kernel::Gemm => {
                return Some(Self::Gemm {
                    dtype,
                    tokens: size(row.tokens)?,
                    n: size(row.n)?,
                    k: size(row.k)?,
                });
            }
            Kernel::PrefillAttention => TimedBatch::prefill(
                size(row.batch)?,
                size(row.tokens)?,
                size(row.cached).unwrap_or(0),
            ),
            Kernel::DecodeAttention => {
                TimedBatch::decode(size(row.batch)?, size(row.cached)?.checked_add(1)?)
            }
            _ => return None,
        };
        let heads = Heads {
            query: row.heads?,
            kv: row.kv_heads?,
            dim: row.head_dim?,
        };
        Some(Self::Attention {
            heads: heads.into(),
            batch,
        })
    }
}
