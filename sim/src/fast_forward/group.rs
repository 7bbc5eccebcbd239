//! The shortcut for requests that do nothing but decode, while others come and go around them.
//!
//! *Cruising* requests run together, in the passes that are called *ticks*. They have no entries in
//! the batch, and their [`Sequence`]s and page tables stay as they were. The pages that all of them
//! grow by are set aside together. One *lands*, and is brought up to date, before it can end or when
//! the policy turns to it. The results are the same as those of the plain loop, to the byte.

use crate::Sequence;
use crate::acceptance::Acceptance;
use crate::kv::KvCache;
use crate::policy::step::Rules;
use crate::scheduler::Fate;
use crate::{CatchUp, EngineFacts, GroupedDecodes, Nanos, Phase, Sampler, Scheduled, Slot};

/// The most passes from one tick to the next. After that the members land.
const LONGEST_PAUSE: u32 = 32;

/// What is kept for each slot. All but `fate` holds only while its request cruises.
#[derive(Debug, Clone, Copy, Default)]
struct Seat {
    fate: Fate,
    /// Its position in a tick, less the number of that tick. Accepted drafts raise it.
    lead: i64,
    /// The position from which it may end.
    stop: u32,
    /// The first end of a step that its own table has no room for.
    grow: u32,
    /// The place in the cycle at which it starts its pages, if there are no drafts.
    phase: u32,
    verified: u32,
}

impl Seat {
    #[inline]
    fn position(&self, tick: i64) -> u32 {
        (tick + self.lead) as u32
    }

    /// The first tick in which it may end, unless drafts are accepted before.
    #[inline]
    fn landing(&self) -> i64 {
        i64::from(self.stop) - self.lead
    }

    /// The pages that its table lacks for a step up to `end`.
    #[inline]
    fn pages_to(&self, end: u32, page_size: u32) -> u32 {
        (end + page_size).saturating_sub(self.grow) / page_size
    }
}

/// One rank's cruising requests.
#[derive(Debug)]
pub struct Cruise {
    rules: Rules,
    page_size: u32,
    acceptance: Acceptance,
    seats: Vec<Seat>,
    is_member: Vec<bool>,
    /// Without drafts, the one that lands first is last.
    members: Vec<Slot>,
    /// For each tick in a cycle of the page size: the members that start a page in it. It is empty
    /// unless cruising is allowed.
    new_pages: Vec<u32>,
    /// The next tick, its place in the cycle, and, without drafts, what the members amount to in it.
    tick: i64,
    phase: u32,
    next: GroupedDecodes,
    /// The pages that are set aside for the members.
    pages: u32,
    /// The pass in hand, or else the next. Bit n is set if the members ran n passes before it.
    pass: u32,
    history: u64,
    /// When the members last got tokens, if others have had some since.
    waits_since: Option<Nanos>,
    /// Entries for those that have landed with a token still in flight.
    pub landed: Vec<Scheduled>,
    /// What those that have landed got on the way.
    pub credits: Vec<CatchUp>,
    /// A buffer for the decodes that a pass lists beside the members.
    pub others: Vec<(Slot, u32)>,
}

impl Cruise {
    pub fn new(facts: &EngineFacts) -> Self {
        Self {
            rules: Rules::new(facts),
            page_size: facts.page_size,
            acceptance: Acceptance::new(facts.speculation),
            seats: Vec::new(),
            is_member: Vec::new(),
            members: Vec::new(),
            new_pages: Vec::new(),
            tick: 0,
            phase: 0,
            next: GroupedDecodes::default(),
            pages: 0,
            pass: 1,
            history: 0,
            waits_since: None,
            landed: Vec::new(),
            credits: Vec::new(),
            others: Vec::new(),
        }
    }

    pub fn allow(&mut self) {
        self.new_pages = vec![0; self.page_size as usize];
    }

    #[inline]
    pub fn is_allowed(&self) -> bool {
        !self.new_pages.is_empty()
    }

    /// Learns of a new request.
    pub fn add(&mut self, slot: Slot, fate: Fate) {
        if slot.index() >= self.seats.len() {
            self.seats.resize(slot.index() + 1, Seat::default());
            self.is_member.resize(slot.index() + 1, false);
        }
        self.seats[slot.index()].fate = fate;
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.members.len()
    }

    #[inline]
    pub fn has(&self, slot: Slot) -> bool {
        self.is_member.get(slot.index()) == Some(&true)
    }

    /// How many leading `slots` are cruising.
    #[inline]
    pub fn leading(&self, slots: &[Slot]) -> usize {
        let is_member = |slot: &Slot| self.is_member[slot.index()];
        // Four at a time is nearly twice as fast.
        let whole = slots.as_chunks::<4>().0.iter();
        let whole = 4 * whole.take_while(|four| four.iter().all(is_member)).count();
        whole
            + slots[whole..]
                .iter()
                .take_while(|slot| is_member(slot))
                .count()
    }

    /// The pages that the members hold beyond their tables.
    #[inline]
    pub fn pages(&self) -> u32 {
        self.pages
    }

    /// The most pages that the next tick takes.
    #[inline]
    pub fn pages_wanted(&self) -> u32 {
        match self.rules.drafts {
            0 => self.new_pages[self.phase as usize],
            _ => self.members.len() as u32 * self.rules.decode_tokens().div_ceil(self.page_size),
        }
    }

    /// A member's sequence, until it runs in this pass.
    #[inline(always)]
    pub fn progress(&self, mut sequence: Sequence) -> Sequence {
        let position = self.seats[sequence.slot.index()].position(self.tick);
        sequence.move_to(position, self.is_flying(1), self.rules);
        sequence
    }

    /// Takes in a request that is about to make a plain decode, if it can cruise.
    #[inline]
    pub fn join(&mut self, sequence: &Sequence) -> bool {
        let (slot, position, due) = (sequence.slot, sequence.computed, sequence.due);
        let (fate, tokens) = (self.seats[slot.index()].fate, self.rules.decode_tokens());
        let stop = fate.tokens.saturating_sub(2 * tokens);
        // All get their tokens at the same times, so it must last have run when the others did.
        let ago = if self.members.is_empty() {
            1
        } else {
            self.history.trailing_zeros()
        };
        let is_steady = match self.rules.drafts {
            0 => due.grow.wrapping_sub(position + 1) < self.page_size,
            _ => {
                let in_flight = tokens * u32::from(self.rules.overlap);
                sequence.verified > 0 && sequence.in_flight == in_flight && due.grow > position
            }
        };
        // An answer that another prompt quotes may have to be published as it is written.
        let is_watched = fate.shared_tokens == u32::MAX && due.publish != u32::MAX;
        if position >= stop
            || sequence.pass != self.pass.wrapping_sub(ago)
            || !is_steady
            || is_watched
        {
            return false;
        }
        if self.members.is_empty() {
            (self.history, self.waits_since) = (0b10, None);
        }
        let (lead, grow, verified) = (i64::from(position) - self.tick, due.grow, sequence.verified);
        let phase = (self.phase + (grow - position - 1)) % self.page_size;
        let seat = Seat {
            fate,
            lead,
            stop,
            grow,
            phase,
            verified,
        };
        let later = |other: &Slot| self.seats[other.index()].landing() > seat.landing();
        self.members
            .insert(self.members.partition_point(later), slot);
        (self.seats[slot.index()], self.is_member[slot.index()]) = (seat, true);
        self.new_pages[phase as usize] += 1;
        self.next.requests += 1;
        self.next.kv_tokens += u64::from(position);
        self.next.longest_kv = self.next.longest_kv.max(position);
        true
    }

    /// Runs the members in this pass, and returns their part of its batch. Their pages must be free.
    #[inline]
    pub fn run(&mut self, cache: &mut impl KvCache) -> GroupedDecodes {
        if self.members.is_empty() {
            return GroupedDecodes::default();
        }
        self.history |= 1;
        if self.rules.drafts > 0 {
            return self.verify(cache);
        }
        let part = self.next;
        self.repeat(1, cache);
        part
    }

    /// Moves members with no drafts on by some ticks, whose pages must be free.
    #[inline(always)]
    pub fn repeat(&mut self, ticks: u32, cache: &mut impl KvCache) {
        if self.members.is_empty() || ticks == 0 {
            return;
        }
        let (cycles, rest) = if ticks == 1 {
            (0, 1)
        } else {
            (ticks / self.page_size, ticks % self.page_size)
        };
        let mut pages = cycles * self.next.requests;
        for _ in 0..rest {
            pages += self.new_pages[self.phase as usize];
            self.phase = if self.phase + 1 == self.page_size {
                0
            } else {
                self.phase + 1
            };
        }
        cache.set_aside(pages);
        self.pages += pages;
        self.tick += i64::from(ticks);
        self.next.kv_tokens += u64::from(ticks) * u64::from(self.next.requests);
        self.next.longest_kv += ticks;
    }

    /// A tick in which each member moves on by its own accepted drafts.
    fn verify(&mut self, cache: &mut impl KvCache) -> GroupedDecodes {
        let (requests, tokens) = (self.members.len() as u32, self.rules.decode_tokens());
        let (mut kv_tokens, mut longest_kv, mut pages) = (0, 0, 0);
        let (seats, tick, page_size) = (&mut self.seats[..], self.tick, self.page_size);
        for slot in &self.members {
            let seat = &mut seats[slot.index()];
            let position = seat.position(tick);
            (kv_tokens, longest_kv) = (kv_tokens + u64::from(position), longest_kv.max(position));
            pages += seat.pages_to(position + tokens, page_size);
            seat.lead += i64::from(self.acceptance.accepted(seat.fate.draws, seat.verified));
            seat.verified += 1;
        }
        cache.set_aside(pages - self.pages);
        (self.pages, self.tick) = (pages, self.tick + 1);
        GroupedDecodes {
            requests,
            drafts: requests * (tokens - 1),
            longest_kv,
            kv_tokens,
        }
    }

    /// Ends a pass. Members that did not run in it may have to land.
    #[inline]
    pub fn end_pass(&mut self, sequences: &mut [Sequence], cache: &mut impl KvCache) {
        // A position counts the drafts in flight, so with drafts a pause would change it.
        let longest = if self.rules.drafts > 0 {
            0
        } else {
            LONGEST_PAUSE
        };
        if !self.members.is_empty() && self.history.trailing_zeros() > longest {
            self.land_all(sequences, cache);
        }
        (self.pass, self.history) = (self.pass.wrapping_add(1), self.history << 1);
    }

    /// Gives the members their tokens from the oldest batch in flight, which has so many `grouped`.
    #[inline]
    pub fn sample(&mut self, grouped: u32, sampler: &mut Sampler<'_>) {
        if self.members.is_empty() {
            return;
        }
        if self.ran(1 + u32::from(self.rules.overlap)) {
            sampler.sample_unlisted(grouped - self.landed.len() as u32, self.waits_since.take());
        } else {
            self.waits_since.get_or_insert(sampler.previous());
        }
    }

    /// How often the latest batch can be repeated before a member's result could end it.
    #[inline]
    pub fn repeats(&self, lists_others: bool) -> u32 {
        let landing = |slot: &Slot| self.seats[slot.index()].landing();
        let Some((first, rest)) = self.members.split_last() else {
            return u32::MAX;
        };
        if !self.ran(1) || self.waits_since.is_some() {
            return 0;
        }
        // Under overlap its last token may be left in flight. It then loses its place in the
        // batch, which matters only among those that end together.
        let alone = !lists_others
            && rest
                .last()
                .is_none_or(|next| landing(next) > landing(first));
        (landing(first) - self.tick) as u32 + u32::from(self.rules.overlap && alone)
    }

    /// Lands the members that may end in the next tick.
    #[inline]
    pub fn land_due(&mut self, sequences: &mut [Sequence], cache: &mut impl KvCache) {
        loop {
            let unordered = if self.rules.drafts > 0 {
                0
            } else {
                self.len().saturating_sub(1)
            };
            let is_due = |&at: &usize| self.seats[self.members[at].index()].landing() <= self.tick;
            let Some(index) = (unordered..self.len()).find(is_due) else {
                return;
            };
            self.land_at(index, sequences, cache);
        }
    }

    /// Lands a request, between passes, if it is cruising.
    pub fn land(&mut self, slot: Slot, sequences: &mut [Sequence], cache: &mut impl KvCache) {
        if let Some(index) = self.members.iter().position(|&member| member == slot) {
            self.land_at(index, sequences, cache);
        }
    }

    /// Lands all the members, as they stood at the start of this pass. If they have run in it, that
    /// is taken back and they are returned.
    #[inline(never)]
    pub fn land_all(&mut self, sequences: &mut [Sequence], cache: &mut impl KvCache) -> Vec<Slot> {
        let (mut members, ran) = (std::mem::take(&mut self.members), self.ran(0));
        cache.give_back(std::mem::take(&mut self.pages));
        for slot in members.iter().filter(|_| ran && self.rules.drafts > 0) {
            let mut seat = self.seats[slot.index()];
            seat.lead = i64::from(self.last_fed(&seat)) - (self.tick - 1);
            self.seats[slot.index()] = Seat {
                verified: seat.verified - 1,
                ..seat
            };
        }
        (self.tick, self.history) = (self.tick - i64::from(ran), self.history & !1);
        self.next = GroupedDecodes::default();
        members
            .iter()
            .for_each(|slot| self.catch_up(&mut sequences[slot.index()], cache));
        members.retain(|_| ran);
        members
    }

    #[inline(never)]
    fn land_at(&mut self, index: usize, sequences: &mut [Sequence], cache: &mut impl KvCache) {
        let slot = self.members.remove(index);
        let (seat, sequence) = (&self.seats[slot.index()], &mut sequences[slot.index()]);
        let pages = seat.pages_to(
            self.last_fed(seat) + self.rules.decode_tokens(),
            self.page_size,
        );
        cache.give_back(pages);
        self.pages -= pages;
        self.next.requests -= 1;
        if self.rules.drafts == 0 {
            let position = |slot: &Slot| self.seats[slot.index()].position(self.tick);
            self.next.kv_tokens -= u64::from(position(&slot));
            if position(&slot) == self.next.longest_kv {
                self.next.longest_kv = self.members.iter().map(position).max().unwrap_or(0);
            }
        }
        self.catch_up(sequence, cache);
    }

    /// Brings up to date a request that has left `members`. The pages that it grew by must be free.
    #[inline(always)]
    fn catch_up(&mut self, sequence: &mut Sequence, cache: &mut impl KvCache) {
        let Sequence {
            id, slot, epoch, ..
        } = *sequence;
        let (seat, rules) = (self.seats[slot.index()], self.rules);
        self.is_member[slot.index()] = false;
        self.new_pages[seat.phase as usize] -= 1;
        if seat.position(self.tick) == sequence.computed {
            return;
        }
        // The cache hears of its last tick and its last result, as it would have.
        let (fed, ago, tokens) = (
            self.last_fed(&seat),
            self.history.trailing_zeros(),
            rules.decode_tokens(),
        );
        sequence.move_to(fed, self.is_flying(ago + 1), rules);
        sequence
            .grow(tokens, cache)
            .expect("its pages were set aside");
        sequence.move_to(seat.position(self.tick), self.is_flying(1), rules);
        sequence.confirm(cache);
        (sequence.pass, sequence.verified) = (self.pass.wrapping_sub(ago), seat.verified);
        let (generated, verified) = (sequence.generated, seat.verified);
        self.credits.push(CatchUp {
            slot,
            generated,
            verified,
            last_token: self.waits_since,
        });
        if self.is_flying(1) {
            self.landed.push(Scheduled {
                id,
                slot,
                num_computed_tokens: fed,
                tokens,
                drafts: rules.drafts,
                phase: Phase::Decode,
                samples: true,
                epoch,
            });
        }
    }

    /// The position that a member had in the last tick.
    #[inline]
    fn last_fed(&self, seat: &Seat) -> u32 {
        let accepted = match self.rules.drafts {
            0 => 0,
            _ => self.acceptance.accepted(seat.fate.draws, seat.verified - 1),
        };
        seat.position(self.tick) - 1 - accepted
    }

    /// Whether the members ran so many passes `ago`.
    #[inline]
    fn ran(&self, ago: u32) -> bool {
        self.history >> ago & 1 == 1
    }

    /// Whether that batch of theirs was still in flight during the pass after it.
    #[inline]
    fn is_flying(&self, ago: u32) -> bool {
        self.rules.overlap && self.ran(ago)
    }
}
