//! The ways in which engines' block caches differ.

use crate::{DraftMethod, EngineFacts};

/// What admission asks of the pool, beyond the pages of the first chunk.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reservation {
    /// Nothing.
    None,
    /// The whole context must fit in the free pages, but nothing is set aside.
    Check,
    /// The pages of the whole context are taken at once.
    Take,
}

/// The settings of a [`BlockCache`](super::BlockCache).
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BlockCacheConfig {
    /// Pages that can be held. The null page is not among them.
    pub pages: u32,
    /// Tokens in a page.
    pub page_size: u32,
    /// Each KV group's sliding window, or `None` for full attention.
    pub groups: Vec<Option<u32>>,
    /// The longest context.
    pub max_model_len: u32,
    /// Whether blocks are reused.
    pub prefix_caching: bool,
    /// Whether blocks are published as their tokens are scheduled. Otherwise the policy calls
    /// [`publish`](super::BlockCache::publish).
    pub publish_when_scheduled: bool,
    /// Whether blocks stay published when their tokens are taken back out of the batch. That lets
    /// a request hit KV that was never computed, and is here because vLLM does it.
    pub keep_withdrawn_blocks: bool,
    /// Whether a sliding-window group publishes only the blocks that a known prefix ends on.
    pub sparse_windows: bool,
    /// Whether freed pages with no cache entry are reused before any cached one is evicted.
    pub reuse_uncached_first: bool,
    /// What admission asks for.
    pub reservation: Reservation,
    /// Pages that an admission must leave free while anything is running.
    pub watermark_pages: u32,
    /// Draft tokens in one step of a request.
    pub drafts: u32,
    /// Slots kept past the scheduled tokens, for a drafter to write.
    pub lookahead_slots: u32,
    /// Tokens past a block's end that are part of its key.
    pub key_lookahead: u32,
    /// The most tokens of one request in all batches in flight, which a window must also hold.
    pub max_tokens_in_flight: u32,
    /// Whether a dummy request holds a page.
    pub dummy_holds_page: bool,
}

impl BlockCacheConfig {
    /// vLLM's allocator for an engine with these facts and that many usable pages.
    pub fn new(facts: &EngineFacts, pages: u32) -> Self {
        let drafter = facts
            .speculation
            .filter(|speculation| speculation.method != DraftMethod::Ngram);
        Self {
            pages,
            page_size: facts.page_size,
            groups: facts.kv_groups.clone(),
            max_model_len: facts.max_model_len,
            prefix_caching: true,
            publish_when_scheduled: true,
            keep_withdrawn_blocks: false,
            sparse_windows: true,
            reservation: Reservation::Check,
            watermark_pages: 0,
            reuse_uncached_first: true,
            drafts: facts.drafts(),
            lookahead_slots: drafter.map_or(0, |drafter| drafter.tokens),
            key_lookahead: drafter
                .map_or(0, |drafter| u32::from(drafter.method == DraftMethod::Eagle)),
            max_tokens_in_flight: facts
                .max_num_batched_tokens
                .saturating_mul(facts.batches_in_flight()),
            dummy_holds_page: false,
        }
    }

    /// The pages that a group needs at once for a context of `tokens`, with `extra` slots past it.
    pub(super) fn peak_pages(&self, window: Option<u32>, tokens: u32, extra: u32) -> u32 {
        let pages = |tokens: u32| {
            tokens
                .saturating_add(extra)
                .min(self.max_model_len)
                .div_ceil(self.page_size)
        };
        let cap = window.map_or(u32::MAX, |window| {
            pages((window - 1).saturating_add(self.max_tokens_in_flight)) + 1
        });
        pages(tokens).min(cap)
    }

    /// The leading blocks that a window no longer reaches from `position`.
    pub(super) fn expired_blocks(&self, window: Option<u32>, position: u32) -> u32 {
        window.map_or(0, |window| {
            (position + 1).saturating_sub(window) / self.page_size
        })
    }
}
