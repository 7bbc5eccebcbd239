//! A cache of whole blocks found by their prefix, as in vLLM, eSurge and TensorRT-LLM.

mod config;
mod prefix;
mod store;

pub use config::{BlockCacheConfig, Reservation};
use store::{Span, Store, Table};

use super::pool::{NULL_PAGE, split_ids};
use super::{Due, KvCache, NoRoom, entry};
use crate::fast_forward::FastForwardCache;
use crate::{PageId, Path, SchedulerOutput, Sequence, Slot};

/// What the cache keeps for one request.
#[derive(Debug, Clone, Default)]
struct Holding {
    path: Path,
    tables: Vec<Table>,
    /// The length of each table.
    len: u32,
    /// The leading entries that an output has reported.
    reported: u32,
    /// The leading blocks that have been considered for a cache entry.
    published: u32,
    /// The leading blocks that may be in the cache already, or that another request may have too.
    shared: u32,
    /// In groups with no window, published blocks from this one on have no key yet. Only the
    /// request itself could look for them, so they get one if it is preempted.
    unnamed: u32,
    /// The block at which its last look-up found a shared prefix that some group lacked.
    junction: Option<u32>,
    /// Its `computed` when it last asked for pages, and its `len` before that.
    grown: Option<(u32, u32)>,
}

/// Page tables with reference counts, and a least-recently-freed cache of whole blocks.
#[derive(Debug, Clone)]
pub struct BlockCache {
    config: BlockCacheConfig,
    has_windows: bool,
    store: Store,
    holdings: Vec<Holding>,
    /// The length in blocks of the latest look-up's hit, and what each group needs of it.
    hit_blocks: u32,
    hit: Vec<Vec<Span>>,
    running: u32,
    /// Pages that are held for no request, and how many of them are dummies'.
    aside: (u32, Vec<PageId>),
    dummies: u32,
    /// The longest context that fits in the pool, or `u32::MAX` if every one does.
    capacity: u32,
}

impl BlockCache {
    /// An empty cache.
    pub fn new(config: BlockCacheConfig) -> Self {
        // Drafts and the drafter's slots come on top of the tokens that a request needs.
        let fits = |tokens: u32| {
            let pages = config.groups.iter().map(|&window| {
                config.peak_pages(window, tokens, config.drafts + config.lookahead_slots)
            });
            pages.map(u64::from).sum::<u64>() <= config.pages.into()
        };
        Self {
            has_windows: config.groups.iter().any(Option::is_some),
            store: Store::new(config.pages, config.reuse_uncached_first),
            holdings: Vec::new(),
            hit_blocks: 0,
            hit: vec![Vec::new(); config.groups.len()],
            running: 0,
            aside: (0, Vec::new()),
            dummies: 0,
            capacity: (0..u32::BITS).rev().fold(0, |most, bit| {
                most | u32::from(fits(most | 1 << bit)) << bit
            }),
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
        self.holdings[slot.index()].len
    }

    /// The pages of the latest look-up that nobody holds. Admission takes them from the free ones.
    pub fn free_pages_in_hit(&self) -> u32 {
        self.hit
            .iter()
            .flatten()
            .filter(|span| !self.store.is_held(span))
            .map(|span| span.end - span.start)
            .sum()
    }

    /// The length of a table with room for tokens up to `end`.
    #[inline]
    fn blocks_for(&self, end: u32) -> u32 {
        (end + self.config.lookahead_slots)
            .min(self.config.max_model_len)
            .div_ceil(self.config.page_size)
    }

    /// Frees the pages that have left a request's windows.
    fn expire(&mut self, sequence: &Sequence) {
        let position = sequence.computed - sequence.in_flight;
        for (table, &window) in self.holdings[sequence.slot.index()]
            .tables
            .iter_mut()
            .zip(&self.config.groups)
        {
            let expired = self.config.expired_blocks(window, position);
            if expired > table.expired {
                self.store.release(table, table.expired..expired);
                table
                    .ids
                    .get_mut(table.expired as usize..expired as usize)
                    .unwrap_or_default()
                    .fill(NULL_PAGE);
                table.expired = expired;
            }
        }
    }

    /// Brings each of a request's tables to `len` entries, and publishes what ends by `end`.
    #[inline(always)]
    fn extend(&mut self, sequence: &Sequence, len: u32, end: u32) -> Due {
        let holding = &mut self.holdings[sequence.slot.index()];
        if len > holding.len {
            for table in &mut holding.tables {
                self.store.take(len - table.len, &mut table.ids);
                table.len = len;
            }
            holding.len = len;
        }
        let publishes = self.config.prefix_caching && self.config.publish_when_scheduled;
        if publishes {
            self.publish(sequence, end);
        }
        let (config, holding) = (&self.config, &self.holdings[sequence.slot.index()]);
        let grow = (holding.len * config.page_size + 1).saturating_sub(config.lookahead_slots);
        let mut publish = if publishes {
            (holding.published + 1) * config.page_size
        } else {
            u32::MAX
        };
        if self.has_windows {
            // A block leaves its window with the step of the token that is a window past its end.
            for (table, window) in holding.tables.iter().zip(&config.groups) {
                let leaves = |window| (table.expired + 1) * config.page_size + window;
                publish = publish.min(window.map_or(u32::MAX, leaves));
            }
        }
        Due { grow, publish }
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

    fn pages_for(&self, tokens: u32) -> u32 {
        self.config
            .groups
            .iter()
            .map(|&window| self.config.peak_pages(window, tokens, 0))
            .sum()
    }

    fn output_room(&self, prompt_len: u32) -> Option<u32> {
        // The last output token is never fed back, so it needs no slot.
        self.capacity
            .checked_sub(prompt_len)
            .map(|room| room.saturating_add(1))
    }

    fn add(&mut self, slot: Slot, path: &Path) {
        let holding = entry(&mut self.holdings, slot);
        holding.path.copy_from(path);
        holding.shared = u32::MAX;
        holding
            .tables
            .resize_with(self.config.groups.len(), Table::default);
    }

    fn lookup(&mut self, sequence: &Sequence) -> u32 {
        self.find_hit(sequence);
        self.hit_blocks * self.config.page_size
    }

    fn admit(&mut self, sequence: &Sequence, start: u32, tokens: u32) -> Result<Due, NoRoom> {
        let (config, hit) = (&self.config, self.hit_blocks);
        let taken = if config.reservation == Reservation::Take {
            sequence.tokens()
        } else {
            0
        };
        let len = self
            .blocks_for(start + tokens)
            .max(taken.div_ceil(config.page_size));
        let have = |window| hit.max(config.expired_blocks(window, start));
        let mut need = config
            .groups
            .iter()
            .map(|&window| len - have(window))
            .sum::<u32>();
        if config.reservation == Reservation::Check {
            let whole = config.groups.iter().map(|&window| {
                config
                    .peak_pages(window, sequence.tokens(), 0)
                    .saturating_sub(have(window))
            });
            need = need.max(whole.sum());
        }
        let margin = if self.running > 0 {
            config.watermark_pages
        } else {
            0
        };
        if need + margin + self.free_pages_in_hit() > self.store.free() {
            return Err(NoRoom);
        }
        let holding = &mut self.holdings[sequence.slot.index()];
        for ((table, spans), &window) in
            holding.tables.iter_mut().zip(&self.hit).zip(&config.groups)
        {
            let expired = config.expired_blocks(window, start);
            (table.len, table.expired) = (expired, expired);
            table.ids.resize(
                if self.store.pool.is_tracked() {
                    expired as usize
                } else {
                    0
                },
                NULL_PAGE,
            );
            for mut span in spans.iter().copied().filter(|span| span.end > expired) {
                span.start = span.start.max(expired);
                self.store.hold(span, table);
            }
        }
        (holding.published, holding.unnamed, holding.grown) = (hit, hit.max(holding.shared), None);
        self.running += 1;
        Ok(self.extend(sequence, len, start + tokens))
    }

    fn grow(&mut self, sequence: &Sequence, tokens: u32) -> Result<Due, NoRoom> {
        if self.has_windows {
            self.expire(sequence);
        }
        let end = sequence.computed + tokens;
        let (len, holding) = (
            self.blocks_for(end),
            &mut self.holdings[sequence.slot.index()],
        );
        if len.saturating_sub(holding.len) * holding.tables.len() as u32 > self.store.free() {
            return Err(NoRoom);
        }
        holding.grown = Some((sequence.computed, holding.len));
        Ok(self.extend(sequence, len, end))
    }

    fn confirm(&mut self, sequence: &Sequence) -> Due {
        self.extend(sequence, 0, sequence.computed - sequence.in_flight)
    }

    fn withdraw(&mut self, sequence: &Sequence) {
        self.name_blocks(sequence.slot);
        let holding = &mut self.holdings[sequence.slot.index()];
        let kept = holding
            .published
            .min(sequence.computed / self.config.page_size);
        if self.config.keep_withdrawn_blocks
            || !holding
                .tables
                .iter_mut()
                .all(|table| self.store.unpublish(table, kept))
        {
            return;
        }
        holding.published = kept;
        if let Some((_, len)) = holding
            .grown
            .take()
            .filter(|&(from, _)| from == sequence.computed)
        {
            for table in &mut holding.tables {
                self.store.release(table, len..table.len);
                table.ids.truncate(len as usize);
                table.len = len;
            }
            holding.len = len;
        }
    }

    fn release(&mut self, sequence: &Sequence) {
        self.name_blocks(sequence.slot);
        self.retire(sequence);
    }

    fn retire(&mut self, sequence: &Sequence) {
        let holding = &mut self.holdings[sequence.slot.index()];
        for (table, window) in holding.tables.iter_mut().zip(&self.config.groups) {
            if window.is_none() && holding.unnamed < holding.published {
                self.store
                    .publish_unnamed(holding.unnamed..holding.published, table);
            }
            self.store.release(table, table.expired..table.len);
            table.ids.clear();
        }
        (holding.len, holding.reported) = (0, 0);
        self.running -= 1;
    }

    #[inline]
    fn set_aside(&mut self, pages: u32) {
        self.store.take(pages, &mut self.aside.1);
        self.aside.0 += pages;
    }

    fn give_back(&mut self, pages: u32) {
        self.aside.0 -= pages;
        self.store
            .pool
            .give(pages, &split_ids(&mut self.aside.1, self.aside.0));
    }

    fn pages_aside(&self) -> u32 {
        self.aside.0
    }

    fn hold_dummy(&mut self) {
        let pages = u32::from(self.config.dummy_holds_page).min(self.store.free());
        self.set_aside(pages);
        self.dummies += pages;
    }

    fn release_dummy(&mut self) {
        let pages = self.dummies.min(1);
        self.give_back(pages);
        self.dummies -= pages;
    }

    #[inline]
    fn fast_forward(&mut self) -> Option<&mut dyn FastForwardCache> {
        Some(self)
    }

    fn track_pages(&mut self) {
        self.store.pool.track();
    }

    fn describe(&mut self, output: &mut SchedulerOutput) {
        for entry in &output.scheduled {
            let holding = &mut self.holdings[entry.slot.index()];
            let reported = std::mem::replace(&mut holding.reported, holding.len) as usize;
            output.page_ids.push(
                holding
                    .tables
                    .iter()
                    .map(|table| table.ids[reported..].to_vec())
                    .collect(),
            );
        }
        let (requests, first) = (
            output.scheduled.len() as u32,
            output
                .leading_entry()
                .map(|entry| &self.holdings[entry.slot.index()]),
        );
        output
            .num_common_prefix_pages
            .extend(
                self.config
                    .groups
                    .iter()
                    .enumerate()
                    .map(|(group, window)| {
                        first.filter(|_| window.is_none()).map_or(0, |first| {
                            self.store.blocks_held_by(&first.tables[group], requests)
                        })
                    }),
            );
    }
}

impl FastForwardCache for BlockCache {
    fn decodes_that_fit(&self, requests: u32) -> u32 {
        let rounds = self
            .store
            .free()
            .checked_div(requests * self.config.groups.len() as u32);
        rounds.map_or(u32::MAX, |rounds| {
            rounds.saturating_mul(self.config.page_size)
        })
    }

    fn frees_while_decoding(&self) -> bool {
        self.has_windows
    }

    fn can_defer_growth(&self) -> bool {
        self.config.groups == [None]
    }

    fn note_private(&mut self, slot: Slot, from: u32) {
        if !self.store.pool.is_tracked() {
            self.holdings[slot.index()].shared = self.config.keyed_blocks(from);
        }
    }
}
