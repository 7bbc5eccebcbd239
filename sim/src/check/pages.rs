//! One rank's pages as its outputs describe them: who holds each, and what is written in it.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::ledger::Account;
use super::{Coverage, Terms};
use crate::{
    Fault, Invariant, Load, PageId, Remap, RequestId, Scheduled, SchedulerOutput, SegmentId, Text,
};

/// A request's page table in each KV group. An entry that has left a window is 0.
#[derive(Debug, Clone, Default)]
pub(super) struct Tables {
    groups: Vec<Vec<PageId>>,
    /// Pages that it no longer needs, and that the engine may hold until it is next scheduled.
    lingering: u32,
}

#[derive(Debug, Clone, Copy)]
struct Page {
    holders: u32,
    /// The request that it was handed out to, and that request's text.
    writer: RequestId,
    text: Text,
    /// Its group and its index in that request's table.
    place: (usize, u32),
    /// The position in that text up to which it is written.
    written: u32,
}

/// The pages that have been handed out. Most pools do that from 1 up, and then none is hashed.
#[derive(Debug, Default)]
struct Pages {
    leading: Vec<Page>,
    others: FxHashMap<PageId, Page>,
}

impl Pages {
    fn get(&self, id: PageId) -> Option<&Page> {
        self.leading
            .get(id.wrapping_sub(1) as usize)
            .or_else(|| self.others.get(&id))
    }

    fn get_mut(&mut self, id: PageId) -> Option<&mut Page> {
        self.leading
            .get_mut(id.wrapping_sub(1) as usize)
            .or_else(|| self.others.get_mut(&id))
    }

    fn insert(&mut self, id: PageId, page: Page) -> Option<Page> {
        if let Some(old) = self.get_mut(id) {
            return Some(std::mem::replace(old, page));
        }
        if id as usize == self.leading.len() + 1 {
            self.leading.push(page);
        } else {
            self.others.insert(id, page);
        }
        None
    }
}

#[derive(Debug, Default)]
pub(super) struct Pool {
    pages: Pages,
    held: u32,
    lingering: u32,
    /// The latest counts.
    pub load: Load,
    /// Without page ids: how far into each segment any request has been scheduled.
    reached: FxHashMap<SegmentId, u32>,
}

impl Pool {
    /// Books the pages of one entry, and the tokens written to them. The KV of the `copied` tokens
    /// before its own is written too.
    pub fn run(
        &mut self,
        account: &mut Account,
        entry: &Scheduled,
        copied: u32,
        added: &[Vec<PageId>],
        terms: &Terms<'_>,
        coverage: &mut Coverage,
    ) -> Result<(), Fault> {
        let Some(page_size) = terms.contract.page_size.filter(|_| terms.evidence.page_ids) else {
            return self.run_without_ids(account, entry, terms);
        };
        let (id, start, end) = (
            entry.id,
            entry.num_computed_tokens - copied,
            account.computed,
        );
        self.lingering -= std::mem::take(&mut account.tables.lingering);
        let groups = account
            .tables
            .groups
            .len()
            .max(added.len())
            .max(terms.contract.kv_groups.len())
            .max(1);
        account.tables.groups.resize(groups, Vec::new());
        for group in 0..groups {
            for &page in added.get(group).into_iter().flatten() {
                let index = account.tables.groups[group].len() as u32;
                let is_hit = entry.phase.is_admission() && index < start.div_ceil(page_size);
                match (page, is_hit) {
                    (0, _) => {}
                    (_, true) => self.share(
                        page,
                        account,
                        (group, index),
                        start.min((index + 1) * page_size),
                        terms,
                    )?,
                    (_, false) => {
                        coverage.evictions +=
                            u64::from(self.hand_out(page, account, (group, index), page_size)?)
                    }
                }
                account.tables.groups[group].push(page);
            }
            let first = if entry.phase.is_admission() {
                reach(group, entry.num_computed_tokens, terms)
            } else {
                start
            };
            for index in first / page_size..end.div_ceil(page_size) {
                let page_id = account.tables.groups[group]
                    .get(index as usize)
                    .copied()
                    .unwrap_or(0);
                let page = self.pages.get_mut(page_id);
                ensure!(
                    page.is_some(),
                    TokenHasSlot,
                    "request {id} has no page for token {}",
                    first.max(index * page_size)
                );
                if let Some(page) = page.filter(|_| index >= start / page_size) {
                    ensure!(
                        page.holders == 1,
                        OneWriter,
                        "request {id} writes to page {page_id}, which has {} holders",
                        page.holders
                    );
                    (page.text, page.written) = (account.text, end);
                }
            }
        }
        Ok(())
    }

    /// A result is applied: `rejected` drafts are taken back, and windows move on.
    pub fn confirm(
        &mut self,
        account: &mut Account,
        rejected: u32,
        terms: &Terms<'_>,
        coverage: &mut Coverage,
    ) {
        account.computed -= rejected;
        let page_size = terms.contract.page_size.unwrap_or(1);
        for (group, table) in account.tables.groups.iter_mut().enumerate() {
            for page in table
                .iter()
                .skip((account.computed / page_size) as usize)
                .filter(|_| rejected > 0)
            {
                if let Some(page) = self.pages.get_mut(*page) {
                    page.written = page.written.min(account.computed);
                }
            }
            let behind = reach(group, account.computed - account.in_flight, terms) / page_size;
            for page in table
                .iter_mut()
                .take(behind as usize)
                .rev()
                .take_while(|page| **page != 0)
            {
                self.drop_holder(std::mem::take(page));
                (account.tables.lingering, self.lingering) =
                    (account.tables.lingering + 1, self.lingering + 1);
                coverage.window_frees += 1;
            }
        }
    }

    pub fn remap(
        &mut self,
        account: &mut Account,
        remap: &Remap,
        terms: &Terms<'_>,
    ) -> Result<(), Fault> {
        let Some(page_size) = terms.contract.page_size.filter(|_| terms.evidence.page_ids) else {
            return Ok(());
        };
        for (index, &page) in (remap.first..).zip(&remap.pages) {
            self.share(page, account, (0, index), (index + 1) * page_size, terms)?;
            let entry = account
                .tables
                .groups
                .first_mut()
                .and_then(|table| table.get_mut(index as usize));
            ensure!(
                entry.is_some(),
                TokenHasSlot,
                "request {} has no page {index} to replace",
                remap.id
            );
            self.drop_holder(entry.map_or(0, |entry| std::mem::replace(entry, page)));
        }
        Ok(())
    }

    pub fn release(&mut self, account: &mut Account) {
        let tables = std::mem::take(&mut account.tables);
        tables
            .groups
            .iter()
            .flatten()
            .for_each(|&page| self.drop_holder(page));
        self.lingering -= tables.lingering;
    }

    /// Checks the counts of an output whose entries are all booked.
    pub fn check_output(
        &mut self,
        output: &SchedulerOutput,
        accounts: &BTreeMap<RequestId, Account>,
        terms: &Terms<'_>,
    ) -> Result<(), Fault> {
        self.load = output.load;
        if terms.checks(Invariant::PageCount) {
            let Load {
                free_pages: free,
                total_pages: total,
                pages_aside,
                ..
            } = output.load;
            let stray = output
                .page_ids
                .iter()
                .flatten()
                .flatten()
                .find(|&&page| page > total);
            ensure!(
                stray.is_none(),
                TokenHasSlot,
                "page {} is not in the pool of {total}",
                stray.unwrap_or(&0)
            );
            let held = self.held + pages_aside;
            let spare = i64::from(total) - i64::from(free) - i64::from(held);
            ensure!(
                (0..=self.lingering.into()).contains(&spare),
                PageCount,
                "{free} pages are free and {held} are held, but the pool has {total}"
            );
        }
        if terms.checks(Invariant::CommonPrefix) {
            let leader = output
                .leading_entry()
                .and_then(|entry| accounts.get(&entry.id));
            let shared = |page: &&PageId| {
                self.pages
                    .get(**page)
                    .is_some_and(|page| page.holders as usize >= output.scheduled.len())
            };
            for (group, &given) in output.num_common_prefix_pages.iter().enumerate() {
                let table = leader
                    .and_then(|leader| leader.tables.groups.get(group))
                    .filter(|_| window(group, terms).is_none());
                let expected = table.map_or(0, |table| {
                    if output.scheduled.len() == 1 {
                        table.len()
                    } else {
                        table.iter().take_while(shared).count()
                    }
                });
                ensure!(
                    given as usize == expected,
                    CommonPrefix,
                    "group {group} has {expected} common pages, not {given}"
                );
            }
        }
        Ok(())
    }

    pub fn check_drained(&self) -> Result<(), Fault> {
        let Load {
            free_pages: free,
            total_pages: total,
            pages_aside,
            ..
        } = self.load;
        ensure!(
            (total.saturating_sub(pages_aside)..=total).contains(&free),
            Drained,
            "only {free} of {total} pages are free after the last request"
        );
        Ok(())
    }

    /// Books a page that a request will write. Returns whether a full page was overwritten.
    fn hand_out(
        &mut self,
        id: PageId,
        account: &Account,
        place: (usize, u32),
        page_size: u32,
    ) -> Result<bool, Fault> {
        let old = self.pages.insert(
            id,
            Page {
                holders: 1,
                writer: account.id,
                text: account.text,
                place,
                written: 0,
            },
        );
        if let Some(Page {
            holders: 1..,
            writer,
            ..
        }) = old
        {
            ensure!(
                false,
                OneWriter,
                "request {} is given page {id}, which request {writer} filled and is still held",
                account.id
            );
        }
        self.held += 1;
        Ok(old.is_some_and(|old| old.written >= (old.place.1 + 1) * page_size))
    }

    /// Books a page that a request reads up to position `end` without having written it.
    fn share(
        &mut self,
        id: PageId,
        account: &Account,
        place: (usize, u32),
        end: u32,
        terms: &Terms<'_>,
    ) -> Result<(), Fault> {
        let request = account.id;
        let Some(page) = self.pages.get_mut(id) else {
            ensure!(
                false,
                HitComputed,
                "request {request} hits page {id}, which nothing has written"
            );
            return Ok(());
        };
        let same_text =
            !terms.evidence.requests || terms.corpus.common_prefix(page.text, account.text) >= end;
        let (same, writer) = (same_text && page.place == place, page.writer);
        let shared = page.holders > 0 && terms.evidence.requests;
        ensure!(
            same || !shared,
            EqualPrefix,
            "request {request} shares page {id} of request {writer}, whose text differs before token {end}"
        );
        ensure!(
            same,
            HitComputed,
            "request {request} hits page {id}, which holds other content of request {writer}"
        );
        ensure!(
            page.written >= end,
            HitComputed,
            "request {request} hits page {id} up to token {end}, but request {writer} never computed that far in it"
        );
        self.held += u32::from(page.holders == 0);
        page.holders += 1;
        Ok(())
    }

    fn drop_holder(&mut self, id: PageId) {
        if let Some(page) = self.pages.get_mut(id) {
            page.holders -= 1;
            self.held -= u32::from(page.holders == 0);
        }
    }

    /// Without page ids, a hit must at least be on text that some request has reached.
    fn run_without_ids(
        &mut self,
        account: &Account,
        entry: &Scheduled,
        terms: &Terms<'_>,
    ) -> Result<(), Fault> {
        if !terms.evidence.requests {
            return Ok(());
        }
        let (id, hit) = (
            entry.id,
            if entry.phase.is_admission() {
                entry.num_computed_tokens
            } else {
                0
            },
        );
        let reached = self
            .reached
            .get(&terms.corpus.prefix(account.text, hit).segment())
            .copied()
            .unwrap_or(0);
        ensure!(
            hit <= reached,
            HitComputed,
            "request {id} hits {hit} tokens, but no request has computed them"
        );
        let parts = terms
            .corpus
            .ancestors(terms.corpus.prefix(account.text, account.computed));
        for part in parts.take_while(|part| part.tokens() > entry.num_computed_tokens) {
            let reached = self.reached.entry(part.segment()).or_default();
            *reached = part.tokens().max(*reached);
        }
        Ok(())
    }
}

fn window(group: usize, terms: &Terms<'_>) -> Option<u32> {
    terms.contract.kv_groups.get(group).copied().flatten()
}

/// The first token that the token at `position` attends to.
fn reach(group: usize, position: u32, terms: &Terms<'_>) -> u32 {
    window(group, terms).map_or(0, |window| position.saturating_sub(window - 1))
}
