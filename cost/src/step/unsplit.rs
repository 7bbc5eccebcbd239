//! FlashAttention 2, which vLLM uses on all but Hopper and data-centre Blackwell GPUs.
//!
//! In a batch with context tokens, that kernel neither splits a long sequence over SMs nor lets the
//! heads of a group share a tile. So each head of each decode takes a whole tile, and walks its keys
//! alone. The constants are from LLMServingSim's timings of such batches, and are alike on both its GPUs.

use dryserve_sim::BatchShape;

use super::table::Table;
use crate::DataSheet;
use crate::shard::Shard;

/// The query rows in a tile.
pub(super) const TILE_ROWS: f64 = 64.0;
/// Starting and ending a tile takes as long as this many keys.
const TILE_OVERHEAD_KEYS: f64 = 240.0;
/// How much longer a tile takes once the L2 cache no longer holds its keys.
const MISS_STALL: f64 = 0.15;
/// An SM's time to start a tile and find that its sequence has no such rows.
const EMPTY_TILE_US: f64 = 0.27;
/// The share of the data sheet's bandwidth that the tiles' reads reach.
const READ_EFFICIENCY: f64 = 0.93;
/// The L2 cache keeps a layer's keys and values until they fill this share of it.
const KEPT_SHARE: f64 = 0.57;
/// With a batch of this share of the SMs, the heads of a group no longer run together at all.
const APART_SHARE: f64 = 0.77;
/// A long sequence starts at any point of a kernel's run, so about this share of it sticks out.
const TAIL_SHARE: f64 = 0.35;

/// One layer's kernel. Times are in microseconds.
#[derive(Debug, Clone, Copy)]
pub(super) struct Unsplit {
    /// One tile's time for one key, on one SM.
    tile_key_us: f64,
    /// The time to read one token's keys and values once.
    read_us: f64,
    /// Query heads for each SM.
    waves: f64,
    /// Query heads for each KV head.
    group: f64,
    sms: f64,
    /// The tokens of one KV head that the L2 cache holds.
    l2_tokens: f64,
}

impl Unsplit {
    pub fn new(shard: &Shard, prefill: &Table, gpu: &DataSheet) -> Self {
        let (heads, sms, large) = (shard.heads(), f64::from(gpu.sm_count), 8192.0);
        Self {
            tile_key_us: prefill.at(large, large) * sms * TILE_ROWS / (large * large * heads.query),
            read_us: shard.kv_bytes_per_layer() / (gpu.memory_gb_s * 1e3 * READ_EFFICIENCY),
            waves: heads.query / sms,
            group: heads.query / heads.kv,
            sms,
            l2_tokens: gpu.l2_bytes() * heads.kv / shard.kv_bytes_per_layer(),
        }
    }

    /// The time of a batch whose chunks alone take `chunks_us`, and whose decodes see `kv_tokens`.
    pub fn mixed(&self, shape: &BatchShape, chunks_us: f64, kv_tokens: f64, window: u32) -> f64 {
        let (batch, longest) = (f64::from(shape.decodes), shape.longest_kv.min(window));
        let (mut widest, mut deepest) = (0, longest);
        for chunk in &shape.chunks {
            (widest, deepest) = (
                widest.max(chunk.tokens),
                deepest.max(chunk.prefix.min(window)),
            );
        }
        let filled = kv_tokens / self.l2_tokens;
        let keys = (kv_tokens + TILE_OVERHEAD_KEYS * batch) * (1.0 + MISS_STALL * filled.min(1.0));
        let tiles = keys * self.waves * self.tile_key_us;
        // The heads of a group share a read only while they run together or the cache keeps it.
        let evicted = (filled - KEPT_SHARE).clamp(0.0, 1.0);
        let apart = (batch / (APART_SHARE * self.sms)).min(1.0);
        let reads = kv_tokens * self.read_us * (1.0 + evicted * apart * (self.group - 1.0));
        // The grid gives every sequence as many tiles as the widest chunk needs.
        let empty = batch * self.waves * (f64::from(widest) / TILE_ROWS - 1.0).max(0.0);
        let tail = TAIL_SHARE * (f64::from(longest) - kv_tokens / batch.max(1.0)).max(0.0);
        (chunks_us + tiles.max(reads) + empty * EMPTY_TILE_US + tail * self.tile_key_us)
            .max(f64::from(deepest) * self.tile_key_us)
    }

    /// The skew of a batch of only decodes, which is split until its KV heads alone fill the SMs.
    /// A tile that is left alone then has the memory to itself, and runs about twice as fast.
    pub fn skew(&self, batch: f64) -> f64 {
        let waves = batch * self.waves / self.group;
        TAIL_SHARE / 2.0 * (waves - 1.0).min(1.0) / waves
    }
}
