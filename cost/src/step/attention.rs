//! The attention of a whole batch, over all layers. Times are in microseconds.

use dryserve_sim::{BatchShape, Chunk, Runtime};

use super::layers::Layers;
use super::table::{Row, Table};
use super::unsplit::{TILE_ROWS, Unsplit};
use crate::DataSheet;
use crate::shard::Shard;

/// [`Tuning::decode_skew`](crate::Tuning::decode_skew) for kernels that split each sequence by its
/// own length, as FlashAttention does. They hide nearly all skew, as LLMServingSim's timings show.
const BALANCED_SKEW: f64 = 0.02;
/// The query rows in a tile of the Triton kernel that stands in for FlashAttention 2 when attention
/// has sinks. A tile takes about as long for each key, however few its rows.
const TRITON_TILE_ROWS: f64 = 16.0;

/// What the attention of decodes depends on, apart from their contexts.
#[derive(Debug, Clone, Copy)]
pub(super) struct Decodes {
    row: Row,
    /// The weights of their summed contexts and of the longest, in the length that is looked up.
    per_token: f64,
    skew: f64,
}

#[derive(Debug, Clone)]
pub(super) struct Attention {
    prefill: Table,
    decode: Table,
    unsplit: Option<Unsplit>,
    skew: f64,
    full_layers: f64,
    /// The window's size, and the layers that have it.
    window: Option<(u32, f64)>,
}

impl Attention {
    pub fn new(
        shard: &Shard,
        layers: &Layers,
        gpu: &DataSheet,
        runtime: Runtime,
        skew: f64,
    ) -> Self {
        let (attention, generation) = (shard.model.attention, gpu.compute_capability as u32);
        let is_older =
            runtime == Runtime::Vllm && !matches!(generation, 9 | 10) && attention.latent.is_none();
        let tiles = if is_older && attention.sinks {
            TILE_ROWS / TRITON_TILE_ROWS
        } else {
            1.0
        };
        let prefill = Table::new(|tokens, keys| layers.prefill(tokens * tiles, keys));
        // TensorRT-LLM's decode kernels, which all engines use on Blackwell, split by the longest.
        let splits_alike = runtime == Runtime::TrtLlm || generation == 10;
        Self {
            unsplit: (is_older && !attention.sinks).then(|| Unsplit::new(shard, &prefill, gpu)),
            skew: if splits_alike {
                skew.min(1.0)
            } else {
                BALANCED_SKEW
            },
            prefill,
            decode: Table::new(|batch, context| layers.decode(batch, context)),
            full_layers: shard.model.full_layers().into(),
            window: shard
                .model
                .window
                .map(|window| (window.tokens, window.layers.into())),
        }
    }

    pub fn window(&self) -> Option<u32> {
        self.window.map(|(tokens, _)| tokens)
    }

    pub fn time(&self, shape: &BatchShape) -> f64 {
        if !shape.has_context() {
            return self.decodes(shape);
        }
        let decodes = self.prepare(shape.decodes);
        self.over_layers(shape, |kv_tokens, window| {
            let chunks = self.chunks(&shape.chunks, window.into());
            match &self.unsplit {
                Some(unsplit) => unsplit.mixed(shape, chunks, kv_tokens, window),
                None => {
                    chunks
                        + decodes.map_or(0.0, |it| self.decode_layer(it, shape, kv_tokens, window))
                }
            }
        })
    }

    /// `None` if there are no decodes.
    pub fn prepare(&self, count: u32) -> Option<Decodes> {
        let batch = f64::from(count);
        (count > 0).then(|| {
            let skew = self
                .unsplit
                .as_ref()
                .map_or(self.skew, |unsplit| unsplit.skew(batch).max(BALANCED_SKEW));
            Decodes {
                row: Table::row(batch),
                per_token: (1.0 - skew) / batch,
                skew,
            }
        })
    }

    /// The decoding requests, as a batch of their own.
    pub fn decodes(&self, shape: &BatchShape) -> f64 {
        self.prepare(shape.decodes)
            .map_or(0.0, |decodes| self.prepared(decodes, shape))
    }

    /// The same, given what [`prepare`](Self::prepare) made of their count.
    #[inline(always)]
    pub fn prepared(&self, decodes: Decodes, shape: &BatchShape) -> f64 {
        self.over_layers(
            shape,
            #[inline(always)]
            |kv_tokens, window| self.decode_layer(decodes, shape, kv_tokens, window),
        )
    }

    /// Sums `layer`, which takes the decodes' cached tokens and the window, over all layers.
    #[inline(always)]
    fn over_layers(&self, shape: &BatchShape, layer: impl Fn(f64, u32) -> f64) -> f64 {
        // A signed count converts in one instruction.
        let full = self.full_layers * layer(shape.kv_tokens as i64 as f64, u32::MAX);
        match self.window {
            None => full,
            Some((size, layers)) => {
                full + layers * layer(shape.windowed_kv_tokens as i64 as f64, size)
            }
        }
    }

    #[inline(always)]
    fn decode_layer(
        &self,
        decodes: Decodes,
        shape: &BatchShape,
        kv_tokens: f64,
        window: u32,
    ) -> f64 {
        let longest = f64::from(shape.longest_kv.min(window));
        self.decode.along(
            decodes.row,
            decodes.per_token * kv_tokens + decodes.skew * longest + 1.0,
        )
    }

    /// Chunks cost what a uniform batch with as many tokens and query-key pairs does, but no less
    /// than reading their cached prefixes.
    fn chunks(&self, chunks: &[Chunk], window: f64) -> f64 {
        let pairs_up_to = |tokens: f64| {
            let ramp = tokens.min(window);
            ramp * (ramp + 1.0) / 2.0 + (tokens - ramp) * window
        };
        let (mut tokens, mut pairs, mut cached) = (0.0, 0.0, 0.0);
        for chunk in chunks {
            let (new, prefix) = (f64::from(chunk.tokens), f64::from(chunk.prefix));
            tokens += new;
            pairs += pairs_up_to(prefix + new) - pairs_up_to(prefix);
            cached += prefix.min(window);
        }
        let count = chunks.len() as f64;
        self.prefill
            .at(tokens, pairs / tokens.max(1.0))
            .max(self.decode.at(count, cached / count))
    }
}
