//! Scheduling many decodes at once, listed or [cruising](super::cruise).

use crate::kv::KvCache;
use crate::policy::step::Rules;
use crate::{Phase, Slot};
use crate::{Sequence, Status, Step};

impl<C: KvCache> Step<'_, C> {
    /// Like calling `schedule(slot, 1)` on each of `slots`, but faster. It may stop at any,
    /// and does at one that has anything else to do or lacks a page. Returns how many it scheduled.
    #[inline]
    pub fn schedule_decodes(&mut self, slots: &[Slot]) -> usize {
        if self.rules.drafts > 0 {
            0
        } else {
            self.schedule_decodes_or(slots, |_, _| u32::MAX)
        }
    }
}

/// The operations of a [`Step`] for a policy that lets its decodes be [grouped](super::OptIn).
pub trait FastForwardStep {
    /// Like [`Step::schedule_decodes`], but each request gets its draft tokens too.
    ///
    /// It need not stop at a decoding request that is near its limit or waits for a result.
    /// `otherwise` gives the tokens of such a request: 0 to pass it over, or more than a decode's
    /// to stop there. Returns how many of `slots` it has dealt with.
    fn schedule_decodes_or(
        &mut self,
        slots: &[Slot],
        otherwise: impl Fn(&Self, Slot) -> u32,
    ) -> usize;

    /// Like `step[slot]`, but up to date for a grouped request too, until the decodes are scheduled.
    fn progress(&self, slot: Slot) -> Sequence;

    /// The pages that grouped requests hold and their tables do not show. They count as set aside.
    fn grouped_pages(&self) -> u32;

    /// Brings every grouped request up to date, and gives those in the batch an entry. None of them
    /// can end in this batch, so the order of those entries does not matter.
    fn ungroup_all(&mut self);
}

impl<C: KvCache> FastForwardStep for Step<'_, C> {
    #[inline]
    fn schedule_decodes_or(
        &mut self,
        slots: &[Slot],
        otherwise: impl Fn(&Self, Slot) -> u32,
    ) -> usize {
        if self.output.grouped.requests > 0 {
            slots.iter().for_each(|&slot| self.land(slot));
        } else if self.cruise.len() > 0 || self.may_start_cruise(slots) {
            match self.cruise_decodes(slots, otherwise) {
                Some(count) => return count,
                None => self.ungroup_all(),
            }
        }
        self.list_decodes(slots)
    }

    #[inline(always)]
    fn progress(&self, slot: Slot) -> Sequence {
        if self.cruise.has(slot) {
            self.cruise.progress(self[slot])
        } else {
            self[slot]
        }
    }

    /// The pages that cruising requests hold and their tables do not show. They count as set aside.
    fn grouped_pages(&self) -> u32 {
        self.cruise.pages()
    }

    /// Brings all cruising requests up to date, and lists those that are in the batch. None of them
    /// can end in it, so their place is no matter.
    #[cold]
    fn ungroup_all(&mut self) {
        if self.cruise.len() > 0 {
            self.output.total_num_scheduled_tokens -= self.output.grouped.tokens();
            self.output.grouped = Default::default();
            let taken_back = self.cruise.land_all(self.sequences, self.cache);
            self.list_decodes(&taken_back);
        }
    }
}

impl<C: KvCache> Step<'_, C> {
    #[inline]
    pub(crate) fn land(&mut self, slot: Slot) {
        if self.cruise.has(slot) {
            self.ungroup_all();
        }
    }

    /// A cruise that would at once run short of pages is not worth starting.
    #[inline]
    fn may_start_cruise(&self, slots: &[Slot]) -> bool {
        let pages = slots.len() * self.rules.decode_tokens() as usize;
        self.cruise.is_allowed() && self.cache.free_pages() as usize >= pages
    }

    /// Schedules the leading `slots` that decode, and returns how many. It schedules none unless
    /// they have the pages and include all the cruising requests.
    #[inline]
    fn cruise_decodes(
        &mut self,
        slots: &[Slot],
        otherwise: impl Fn(&Self, Slot) -> u32,
    ) -> Option<usize> {
        let (mut count, most) = (0, self.rules.decode_tokens());
        self.cruise.others.clear();
        loop {
            count += self.cruise.leading(&slots[count..]);
            let Some(&slot) = slots.get(count) else { break };
            let sequence = &self.sequences[slot.index()];
            if sequence.status != Status::Decoding || sequence.pass == self.number {
                break;
            }
            let is_plain = sequence.is_plain_decode(self.rules);
            if !(is_plain && self.cruise.join(sequence)) {
                let tokens = if is_plain {
                    most
                } else {
                    otherwise(self, slot)
                };
                if tokens > most {
                    break;
                }
                self.cruise.others.push((slot, tokens));
            }
            count += 1;
        }
        let others = self.cruise.others.len();
        let pages = self.cruise.pages_wanted() + others as u32 * most;
        if count - others != self.cruise.len() || pages > self.cache.free_pages() {
            return None;
        }
        self.output.grouped = self.cruise.run(self.cache);
        self.output.total_num_scheduled_tokens += self.output.grouped.tokens();
        for index in 0..others {
            if let (slot, tokens @ 1..) = self.cruise.others[index] {
                self.schedule(slot, tokens).expect("the pages were counted");
            }
        }
        Some(count)
    }

    #[inline(never)]
    fn list_decodes(&mut self, slots: &[Slot]) -> usize {
        // The same call twice: with the constant spelled out, the usual case compiles to little.
        match self.rules.drafts {
            0 => self.list_with(
                slots,
                Rules {
                    drafts: 0,
                    ..self.rules
                },
            ),
            _ => self.list_with(slots, self.rules),
        }
    }

    #[inline(always)]
    fn list_with(&mut self, slots: &[Slot], rules: Rules) -> usize {
        let (tokens, number) = (rules.decode_tokens(), self.number);
        let (sequences, cache) = (&mut *self.sequences, &mut *self.cache);
        // A list of its own lets the compiler keep the length in a register.
        let mut scheduled = std::mem::take(&mut self.output.scheduled);
        let before = scheduled.len();
        for slot in slots {
            let sequence = &mut sequences[slot.index()];
            if !sequence.is_plain_decode(rules)
                || sequence.pass == number
                || sequence.grow(tokens, cache).is_err()
            {
                break;
            }
            scheduled.push(sequence.book(tokens, Some(rules.drafts), Phase::Decode, rules, number));
        }
        let count = scheduled.len() - before;
        self.output.scheduled = scheduled;
        self.output.total_num_scheduled_tokens += count as u32 * tokens;
        count
    }
}
