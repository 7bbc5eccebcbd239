//! The attention of a whole batch, over all layers. Times are in microseconds.

use dryserve_sim::{BatchShape, Chunk};

use super::layers::Layers;
use super::table::Table;
use crate::shard::Shard;

/// How far a skewed decode batch's time lies from that at its mean length towards that at its
/// longest. Split-KV kernels hide nearly all of it: this is the median in LLMServingSim's timings.
const SKEW: f64 = 0.02;

#[derive(Debug, Clone)]
pub(super) struct Attention {
    prefill: Table,
    decode: Table,
    full_layers: f64,
    /// The window's size, and the layers that have it.
    window: Option<(u32, f64)>,
}

impl Attention {
    pub fn new(shard: &Shard, layers: &Layers) -> Self {
        Self {
            prefill: Table::new(|tokens, keys| layers.prefill(tokens, keys)),
            decode: Table::new(|batch, context| layers.decode(batch, context)),
            full_layers: shard.model.full_layers().into(),
            window: shard.model.window.map(|window| (window.tokens, window.layers.into())),
        }
    }

    pub fn window(&self) -> Option<u32> {
        self.window.map(|(tokens, _)| tokens)
    }

    pub fn time(&self, shape: &BatchShape) -> f64 {
        if !shape.has_context() {
            return self.decodes(shape);
        }
        self.decodes(shape)
            + self.over_layers(shape, |_, window| self.chunks(&shape.chunks, window.into()))
    }

    /// The decoding requests, as a batch of their own.
    #[inline]
    pub fn decodes(&self, shape: &BatchShape) -> f64 {
        if shape.decodes == 0 {
            return 0.0;
        }
        let batch = f64::from(shape.decodes);
        self.over_layers(shape, |kv_tokens, window| {
            let longest = f64::from(shape.longest_kv.min(window));
            self.decode.at(batch, (1.0 - SKEW) * kv_tokens / batch + SKEW * longest + 1.0)
        })
    }

    /// Sums `layer`, which takes the decodes' cached tokens and the window, over all layers.
    #[inline]
    fn over_layers(&self, shape: &BatchShape, layer: impl Fn(f64, u32) -> f64) -> f64 {
        let full = self.full_layers * layer(shape.kv_tokens as f64, u32::MAX);
        match self.window {
            None => full,
            Some((size, layers)) => full + layers * layer(shape.windowed_kv_tokens as f64, size),
        }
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
        self.prefill.at(tokens, pairs / tokens.max(1.0)).max(self.decode.at(count, cached / count))
    }
}
