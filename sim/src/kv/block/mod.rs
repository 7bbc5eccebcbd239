//! A cache of whole blocks found by their prefix, as in vLLM, eSurge and TensorRT-LLM.

mod prefix;
mod store;

use store::Store;

use super::pool::NULL_PAGE;
use super::{KvCache, NoRoom, entry};
use crate::{DraftMethod, EngineFacts, PageId, Path, SchedulerOutput, Sequence, Slot};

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

/// The settings of a [`BlockCache`].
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
    /// [`BlockCache::publish`].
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
        let drafter =
            facts.speculation.filter(|speculation| speculation.method != DraftMethod::Ngram);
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
            drafts: facts.speculation.map_or(0, |speculation| speculation.tokens),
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
    fn peak_pages(&self, window: Option<u32>, tokens: u32, extra: u32) -> u32 {
        let pages = |tokens: u32| {
            tokens.saturating_add(extra).min(self.max_model_len).div_ceil(self.page_size)
        };
        let cap = window.map_or(u32::MAX, |window| {
            pages((window - 1).saturating_add(self.max_tokens_in_flight)) + 1
        });
        pages(tokens).min(cap)
    }

    /// The leading blocks that a window no longer reaches from `position`.
    fn expired_blocks(&self, window: Option<u32>, position: u32) -> u32 {
        window.map_or(0, |window| (position + 1).saturating_sub(window) / self.page_size)
    }
}

/// One request's pages in one KV group.
#[derive(Debug, Clone, Default)]
struct Table {
    pages: Vec<PageId>,
    /// The leading entries that are the null page.
    expired: u32,
    /// The leading entries that an output has reported.
    reported: usize,
}

/// What the cache keeps for one request.
#[derive(Debug, Clone, Default)]
struct Holding {
    path: Path,
    tables: Vec<Table>,
    /// The leading blocks that have been considered for a cache entry.
    published: u32,
    /// The block at which its last look-up found a shared prefix that some group lacked.
    junction: Option<u32>,
    /// Its `computed` when it last asked for pages, and the length of its tables before that.
    grown: Option<(u32, u32)>,
}

/// Page tables with reference counts, and a least-recently-freed cache of whole blocks.
#[derive(Debug, Clone)]
pub struct BlockCache {
    config: BlockCacheConfig,
    store: Store,
    holdings: Vec<Holding>,
    /// The pages that the latest look-up found, for each group.
    hit: Vec<Vec<PageId>>,
    running: u32,
    dummy_pages: Vec<PageId>,
    /// The longest context that fits in the pool, or `u32::MAX` if every one does.
    capacity: u32,
}

impl BlockCache {
    /// An empty cache.
    pub fn new(config: BlockCacheConfig) -> Self {
        let fits = |tokens: u32| {
            // Drafts and the drafter's slots come on top of the tokens that a request needs.
            let extra = config.drafts + config.lookahead_slots;
            let pages = config
                .groups
                .iter()
                .map(|&window| u64::from(config.peak_pages(window, tokens, extra)));
            pages.sum::<u64>() <= u64::from(config.pages)
        };
        let capacity = (0..u32::BITS)
            .rev()
            .fold(0, |most, bit| most | u32::from(fits(most | 1 << bit)) << bit);
        Self {
            store: Store::new(config.pages, config.reuse_uncached_first),
            holdings: Vec::new(),
            hit: vec![Vec::new(); config.groups.len()],
            running: 0,
            dummy_pages: Vec::new(),
            capacity,
            config,
        }
    }

    /// Its settings.
    pub fn config(&self) -> &BlockCacheConfig {
        &self.config
    }

    /// The length of a request's page table.
    #[inline]
    pub fn table_len(&self, slot: Slot) -> u32 {
        self.holdings[slot.index()].tables[0].pages.len() as u32
    }

    /// The pages of the latest look-up that nobody holds. Admission takes them from the free ones.
    pub fn free_pages_in_hit(&self) -> u32 {
        let pages = self.hit.iter().flatten();
        pages.filter(|&&page| page != NULL_PAGE && self.store.holders(page) == 0).count() as u32
    }

    fn slots_for(&self, end: u32) -> u32 {
        (end + self.config.lookahead_slots).min(self.config.max_model_len)
    }

    /// Frees the pages that have left a request's windows.
    fn expire(&mut self, sequence: &Sequence) {
        let position = sequence.computed - sequence.in_flight;
        for (table, &window) in
            self.holdings[sequence.slot.index()].tables.iter_mut().zip(&self.config.groups)
        {
            let expired = self.config.expired_blocks(window, position);
            if expired > table.expired {
                let pages = &mut table.pages[table.expired as usize..expired as usize];
                self.store.release(pages);
                pages.fill(NULL_PAGE);
                table.expired = expired;
            }
        }
    }

    /// Brings each of a request's tables to `len` entries, and publishes what ends by `end`.
    fn extend(&mut self, sequence: &Sequence, len: u32, end: u32) -> u32 {
        for table in &mut self.holdings[sequence.slot.index()].tables {
            if let missing @ 1.. = len.saturating_sub(table.pages.len() as u32) {
                self.store.take(missing, &mut table.pages);
            }
        }
        if self.config.publish_when_scheduled {
            self.publish(sequence, end);
        }
        self.due(sequence.slot)
    }

    /// The lowest position at which a request may need a page, fill one, or leave one behind.
    fn due(&self, slot: Slot) -> u32 {
        let (config, holding) = (&self.config, &self.holdings[slot.index()]);
        let mut due =
            (self.table_len(slot) * config.page_size + 1).saturating_sub(config.lookahead_slots);
        if config.prefix_caching && config.publish_when_scheduled {
            due = due.min((holding.published + 1) * config.page_size);
        }
        let windows = holding.tables.iter().zip(&config.groups).filter_map(|(table, window)| {
            window.map(|window| ((table.expired + 1) * config.page_size).saturating_add(window - 1))
        });
        windows.fold(due, u32::min)
    }
}

impl KvCache for BlockCache {
    #[inline]
    fn free_pages(&self) -> u32 {
        self.store.free()
    }

    fn total_pages(&self) -> u32 {
        self.config.pages
    }

    fn dummy_pages(&self) -> u32 {
        self.dummy_pages.len() as u32
    }

    fn output_room(&self, prompt_len: u32) -> Option<u32> {
        // The last output token is never fed back, so it needs no slot.
        self.capacity.checked_sub(prompt_len).map(|room| room.saturating_add(1))
    }

    fn add(&mut self, slot: Slot, path: &Path) {
        let holding = entry(&mut self.holdings, slot);
        holding.path.copy_from(path);
        holding.tables.resize_with(self.config.groups.len(), Table::default);
    }

    fn lookup(&mut self, sequence: &Sequence) -> u32 {
        self.find_hit(sequence) * self.config.page_size
    }

    fn admit(&mut self, sequence: &Sequence, tokens: u32) -> Result<u32, NoRoom> {
        let (config, hit) = (&self.config, self.hit[0].len() as u32);
        let start = hit * config.page_size;
        let taken = if config.reservation == Reservation::Take { sequence.tokens() } else { 0 };
        let len = self.slots_for(start + tokens).max(taken).div_ceil(config.page_size);
        let mut need = len.saturating_sub(hit) * config.groups.len() as u32;
        if config.reservation == Reservation::Check {
            let peaks =
                config.groups.iter().map(|&window| config.peak_pages(window, sequence.tokens(), 0));
            need = need.max(peaks.map(|peak| peak.saturating_sub(hit)).sum());
        }
        let margin = if self.running > 0 { config.watermark_pages } else { 0 };
        if need + margin + self.free_pages_in_hit() > self.store.free() {
            return Err(NoRoom);
        }
        let holding = &mut self.holdings[sequence.slot.index()];
        for (table, pages) in holding.tables.iter_mut().zip(&self.hit) {
            self.store.hold(pages);
            table.pages.extend_from_slice(pages);
            table.expired = pages.iter().take_while(|&&page| page == NULL_PAGE).count() as u32;
        }
        (holding.published, holding.grown) = (hit, None);
        self.running += 1;
        Ok(self.extend(sequence, len, start + tokens))
    }

    fn grow(&mut self, sequence: &Sequence, tokens: u32) -> Result<u32, NoRoom> {
        self.expire(sequence);
        let end = sequence.computed + tokens;
        let len = self.slots_for(end).div_ceil(self.config.page_size);
        if len.saturating_sub(self.table_len(sequence.slot)) * self.config.groups.len() as u32
            > self.store.free()
        {
            return Err(NoRoom);
        }
        self.holdings[sequence.slot.index()].grown =
            Some((sequence.computed, self.table_len(sequence.slot)));
        Ok(self.extend(sequence, len, end))
    }

    fn confirm(&mut self, sequence: &Sequence) -> u32 {
        self.extend(sequence, 0, sequence.computed - sequence.in_flight)
    }

    fn withdraw(&mut self, sequence: &Sequence) {
        if self.config.keep_withdrawn_blocks {
            return;
        }
        let holding = &mut self.holdings[sequence.slot.index()];
        let kept = holding.published.min(sequence.computed / self.config.page_size);
        let grown = holding.grown.take().filter(|&(from, _)| from == sequence.computed);
        for table in &mut holding.tables {
            table.pages[kept as usize..holding.published as usize]
                .iter()
                .for_each(|&page| self.store.unpublish(page));
            if let Some((_, len)) = grown {
                self.store.release(&table.pages[len as usize..]);
                table.pages.truncate(len as usize);
            }
        }
        holding.published = kept;
    }

    fn release(&mut self, sequence: &Sequence) {
        for table in &mut self.holdings[sequence.slot.index()].tables {
            self.store.release(&table.pages[table.expired as usize..]);
            table.pages.clear();
            (table.expired, table.reported) = (0, 0);
        }
        self.running -= 1;
    }

    fn hold_dummy(&mut self) {
        if self.config.dummy_holds_page && self.store.free() > 0 {
            self.store.take(1, &mut self.dummy_pages);
        }
    }

    fn release_dummy(&mut self) {
        if let Some(page) = self.dummy_pages.pop() {
            self.store.release(&[page]);
        }
    }

    fn decodes_that_fit(&self, requests: u32) -> u32 {
        // Pages that leave a window join the eviction queue, whose order matters.
        if self.config.groups.iter().any(Option::is_some) {
            return 0;
        }
        let rounds = self.store.free().checked_div(requests * self.config.groups.len() as u32);
        rounds.map_or(u32::MAX, |rounds| rounds.saturating_mul(self.config.page_size))
    }

    fn describe(&mut self, output: &mut SchedulerOutput) {
        for entry in &output.scheduled {
            let tables = self.holdings[entry.slot.index()].tables.iter_mut();
            let added = tables.map(|table| {
                table.pages[std::mem::replace(&mut table.reported, table.pages.len())..].to_vec()
            });
            output.page_ids.push(added.collect());
        }
        let requests = output.scheduled.len() as u32;
        let first = output.leading_entry().map(|entry| &self.holdings[entry.slot.index()]);
        output.num_common_prefix_pages.extend(self.config.groups.iter().enumerate().map(
            |(group, window)| {
                let pages = first
                    .filter(|_| window.is_none())
                    .map_or(&[][..], |first| &first.tables[group].pages);
                pages.iter().take_while(|&&page| self.store.holders(page) >= requests).count()
                    as u32
            },
        ));
    }
}
