//! The shortcut for requests that do nothing but decode, while others come and go around them.
//!
//! A *cruising* request runs in every pass, but has no entry in the batch, and its [`Sequence`] and
//! page table stay as they were. The pages that all of them grow by are set aside together. One
//! *lands*, and is brought up to date, before it can end or when the policy turns to it. The
//! results are the same as those of the plain loop, to the byte.

use super::Sequence;
use super::step::Rules;
use crate::kv::KvCache;
use crate::{Phase, Scheduled, Slot, Unlisted};

#[derive(Debug, Clone, Copy)]
struct Member {
    slot: Slot,
    /// The tick at which it joined, and the position that it fed then.
    joined: u64,
    position: u32,
    /// The tick in which it may end.
    lands: u64,
}

/// One rank's cruising requests. A *tick* is a pass in which they run.
#[derive(Debug, Default)]
pub struct Cruise {
    /// For each tick in a cycle of the page size: the members that start a page in it. It is empty
    /// unless cruising is allowed.
    new_pages: Vec<u32>,
    /// By slot: the position from which a request may end, which policies never see.
    ends: Vec<u32>,
    is_member: Vec<bool>,
    members: Vec<Member>,
    /// The next tick, its place in the cycle, and what the members amount to in it.
    tick: u64,
    phase: usize,
    next: Unlisted,
    /// The earliest of the members' `lands`.
    first_landing: u64,
    /// Entries for those that have landed with a token still in flight.
    pub landed: Vec<Scheduled>,
    /// The tokens that those that have landed got on the way.
    pub credits: Vec<(Slot, u32)>,
}

impl Cruise {
    pub fn allow(&mut self, page_size: u32) {
        (self.new_pages, self.first_landing) = (vec![0; page_size as usize], u64::MAX);
    }

    #[inline]
    pub fn is_allowed(&self) -> bool {
        !self.new_pages.is_empty()
    }

    /// Learns of a request that will end with `tokens` in all. With 0 it never cruises.
    pub fn add(&mut self, slot: Slot, tokens: u32) {
        if slot.index() >= self.ends.len() {
            self.ends.resize(slot.index() + 1, 0);
            self.is_member.resize(slot.index() + 1, false);
        }
        self.ends[slot.index()] = tokens.saturating_sub(2);
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.members.len()
    }

    /// How many leading `slots` are cruising.
    #[inline]
    pub fn leading(&self, slots: &[Slot]) -> usize {
        slots.iter().take_while(|slot| self.is_member[slot.index()]).count()
    }

    #[inline]
    pub fn has(&self, slot: Slot) -> bool {
        self.is_member.get(slot.index()) == Some(&true)
    }

    /// Takes in a request that is about to decode one token, unless it may end soon.
    #[inline]
    pub fn join(&mut self, sequence: &Sequence) -> bool {
        let (slot, position) = (sequence.slot, sequence.computed);
        let Some(ticks @ 1..) = self.ends[slot.index()].checked_sub(position) else { return false };
        let member =
            Member { slot, joined: self.tick, position, lands: self.tick + u64::from(ticks) };
        self.members.push(member);
        self.is_member[slot.index()] = true;
        *self.page_phase(member) += 1;
        self.next.requests += 1;
        self.next.kv_tokens += u64::from(position);
        self.next.longest_kv = self.next.longest_kv.max(position);
        self.first_landing = self.first_landing.min(member.lands);
        true
    }

    /// Runs the members for some ticks, whose pages must be free. Returns their part of the first.
    #[inline]
    pub fn run(&mut self, ticks: u32, cache: &mut impl KvCache) -> Unlisted {
        let (first, cycle) = (self.next, self.new_pages.len());
        if first.requests > 0 {
            let (cycles, rest) = if (ticks as usize) < cycle {
                (0, ticks)
            } else {
                (ticks / cycle as u32, ticks % cycle as u32)
            };
            let mut pages = cycles * first.requests;
            for _ in 0..rest {
                pages += self.new_pages[self.phase];
                self.phase = if self.phase + 1 == cycle { 0 } else { self.phase + 1 };
            }
            cache.set_aside(pages);
            self.tick += u64::from(ticks);
            self.next.kv_tokens += u64::from(ticks) * u64::from(first.requests);
            self.next.longest_kv += ticks;
        }
        first
    }

    /// Takes back the last tick, and returns the members.
    pub fn rewind(&mut self, cache: &mut impl KvCache) -> Vec<Slot> {
        self.phase = self.phase.checked_sub(1).unwrap_or(self.new_pages.len() - 1);
        cache.give_back(self.new_pages[self.phase]);
        self.tick -= 1;
        self.next.kv_tokens -= u64::from(self.next.requests);
        self.members.iter().map(|member| member.slot).collect()
    }

    /// The ticks in which no member can end.
    #[inline]
    pub fn ticks_left(&self) -> u32 {
        if self.members.is_empty() { u32::MAX } else { (self.first_landing - self.tick) as u32 }
    }

    /// Lands the members that `chosen` picks by their slot and whether they may end in the next tick.
    #[inline(never)]
    pub fn land(
        &mut self,
        sequences: &mut [Sequence],
        cache: &mut impl KvCache,
        rules: Rules,
        chosen: impl Fn(Slot, bool) -> bool,
    ) {
        let (mut index, tick) = (0, self.tick);
        (self.first_landing, self.next.longest_kv) = (u64::MAX, 0);
        while let Some(&member) = self.members.get(index) {
            let position = member.position + (tick - member.joined) as u32;
            if chosen(member.slot, member.lands == tick) {
                self.members.swap_remove(index);
                self.is_member[member.slot.index()] = false;
                *self.page_phase(member) -= 1;
                self.next.requests -= 1;
                self.next.kv_tokens -= u64::from(position);
                self.catch_up(
                    &mut sequences[member.slot.index()],
                    position - member.position,
                    cache,
                    rules,
                );
            } else {
                self.first_landing = self.first_landing.min(member.lands);
                self.next.longest_kv = self.next.longest_kv.max(position);
                index += 1;
            }
        }
    }

    /// Moves a request on by the `ticks` that it has cruised. Under overlap the last is still in flight.
    fn catch_up(
        &mut self,
        sequence: &mut Sequence,
        ticks: u32,
        cache: &mut impl KvCache,
        rules: Rules,
    ) {
        if ticks == 0 {
            return;
        }
        cache.give_back(
            cache.pages_for(sequence.computed + ticks) - cache.pages_for(sequence.computed),
        );
        let flying = u32::from(rules.overlap);
        // The last token that it had before it joined has been applied since.
        sequence.generated -= flying;
        sequence.repeat(ticks, cache);
        (sequence.in_flight, sequence.promised) = (flying, flying);
        self.credits.extend((ticks > flying).then_some((sequence.slot, ticks - flying)));
        let Sequence { id, slot, epoch, computed, .. } = *sequence;
        let entry = Scheduled {
            id,
            slot,
            num_computed_tokens: computed - 1,
            tokens: 1,
            drafts: 0,
            phase: Phase::Decode,
            samples: true,
            epoch,
        };
        self.landed.extend(rules.overlap.then_some(entry));
    }

    /// The count of the members that start their pages in the same ticks as this one.
    fn page_phase(&mut self, member: Member) -> &mut u32 {
        let cycle = self.new_pages.len() as u32;
        let into_page = (member.position + (self.tick - member.joined) as u32) % cycle;
        &mut self.new_pages[((self.phase as u32 + cycle - into_page) % cycle) as usize]
    }
}
