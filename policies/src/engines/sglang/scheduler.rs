//! One pass of SGLang's event loop: a prefill batch if there is one, and otherwise a decode batch.

use std::cmp::Reverse;
use std::collections::VecDeque;

use dryserve_sim::fast_forward::{FastForwardStep, OptIn};
use dryserve_sim::kv::{KvCache, RadixCache};
use dryserve_sim::{
    Outcome, Policy, Rejection, Sequence, Slot, Status, Step, Version, remove_slot,
};

use super::adder::{Adder, Verdict};
use super::order::Sorter;
use super::rules::Rules;

/// The decode steps over which the ratio decays, and the share of its first value that it ends at.
const DECAY_STEPS: f64 = 600.0;
const FLOOR_SHARE: f64 = 0.14;
/// The decode steps that a retraction makes room for.
const RETRACT_STEPS: u32 = 20;

#[derive(Debug)]
pub struct Scheduler {
    rules: Rules,
    sorter: Sorter,
    waiting: VecDeque<Slot>,
    /// How many requests at the back of `waiting` have come since the last pass.
    arrivals: usize,
    /// By slot: when a request last joined the queue, and its tokens at its last admission attempt.
    queued_at: Vec<u64>,
    attempted: Vec<u32>,
    queuings: u64,
    running: Vec<Slot>,
    /// The previous pass's extend batch, which joins `running` in this one.
    extended: Vec<Slot>,
    batch: Vec<(Slot, u32)>,
    chunked: Option<Slot>,
    /// Before 1.0, finished requests that keep their places until the next decode.
    lingering: u32,
    /// Once set, no prefill is tried until a request leaves.
    full: bool,
    /// The share of their declared output that running requests are expected to produce.
    ratio: f64,
    had_batch: bool,
    /// The requests of the last batch, if the next pass will repeat it.
    settled: Option<u32>,
}

impl Policy<RadixCache> for Scheduler {
    fn add(&mut self, sequence: &Sequence) {
        let slots = self.queued_at.len().max(sequence.slot.index() + 1);
        self.queued_at.resize(slots, 0);
        self.attempted.resize(slots, 0);
        self.attempted[sequence.slot.index()] = 0;
        self.enqueue(sequence.slot);
        self.arrivals += 1;
    }

    fn remove(&mut self, sequence: &Sequence, cache: &mut RadixCache) {
        let slot = sequence.slot;
        if !sequence.status.is_running() {
            self.waiting
                .iter()
                .position(|&other| other == slot)
                .and_then(|index| self.waiting.remove(index));
            return;
        }
        if remove_slot(&mut self.running, slot) && !self.rules.is_1_0() {
            self.lingering += 1;
        } else {
            self.full = false;
        }
        remove_slot(&mut self.extended, slot);
        self.chunked.take_if(|chunked| *chunked == slot);
        let caches_output = !(Version(0, 5, 6)..Version(0, 5, 9)).contains(&self.rules.version);
        let known = if caches_output {
            sequence.tokens()
        } else {
            sequence.prompt_len
        };
        self.rules
            .insert(sequence, sequence.computed.min(known), cache);
    }

    fn schedule(&mut self, step: &mut Step<'_, RadixCache>) {
        self.refuse_overflow(step);
        self.merge_extended(step);
        self.settled = None;
        if !self.prefill(step) {
            self.decode(step);
        }
        let has_batch = step.batch().requests() > 0;
        if !(has_batch || (self.rules.overlap && self.had_batch)) && step.load().requests == 0 {
            self.ratio = self.rules.initial_ratio;
        }
        self.had_batch = has_batch;
    }

    fn prefilled(&mut self, sequence: &Sequence, cache: &mut RadixCache) {
        self.rules.insert(sequence, sequence.tokens() - 1, cache);
    }

    fn idle(&mut self) {
        (self.ratio, self.had_batch) = (self.rules.initial_ratio, false);
    }

    fn output_room(&self, prompt_len: u32, cache: &RadixCache) -> Result<u32, Rejection> {
        let (rules, pool) = (&self.rules, cache.total_pages() * self.rules.page_size);
        let room = pool
            .checked_sub(rules.round_up(prompt_len) + rules.page_size + 1)
            .ok_or(Rejection::KvPool)?;
        Ok(room.min(rules.max_model_len - prompt_len))
    }

    fn repeats(&self, cache: &RadixCache) -> u32 {
        match self.settled {
            None => 0,
            Some(_) if self.rules.is_1_0() => u32::MAX,
            // How much an earlier release evicts depends on the very step that runs short.
            Some(requests) => cache
                .free_tokens()
                .checked_div(requests * self.rules.page_size)
                .unwrap_or(u32::MAX),
        }
    }

    fn skip(
        &mut self,
        passes: u32,
        batch: &mut dyn Iterator<Item = &Sequence>,
        cache: &mut RadixCache,
    ) {
        if !self.running.is_empty() {
            (0..passes).for_each(|_| self.decay_ratio());
        }
        if self.rules.page_size > 1 {
            // The last repeat makes room for a page each, after the others have taken theirs.
            let earlier = batch.map(|sequence| {
                self.rules.round_up(sequence.computed + passes - 1) - cache.slots(sequence.slot)
            });
            cache
                .make_room(earlier.sum::<u32>() + self.running.len() as u32 * self.rules.page_size);
        }
    }

    fn fast_forward(&self) -> Option<OptIn> {
        Some(OptIn {
            repeats_past_ends: self.rules.is_1_0(),
            groups_decodes: true,
        })
    }

    fn discards_preempted_output(&self) -> bool {
        true
    }
}

impl Scheduler {
    pub fn new(rules: Rules) -> Self {
        Self {
            rules,
            sorter: Sorter::default(),
            waiting: VecDeque::new(),
            arrivals: 0,
            queued_at: Vec::new(),
            attempted: Vec::new(),
            queuings: 0,
            running: Vec::new(),
            extended: Vec::new(),
            batch: Vec::new(),
            chunked: None,
            lingering: 0,
            full: false,
            ratio: rules.initial_ratio,
            had_batch: false,
            settled: None,
        }
    }

    fn enqueue(&mut self, slot: Slot) {
        self.queuings += 1;
        self.queued_at[slot.index()] = self.queuings;
        self.waiting.push_back(slot);
    }

    /// Rejects the arrivals that found the queue full.
    fn refuse_overflow(&mut self, step: &mut Step<'_, RadixCache>) {
        let excess = self
            .rules
            .max_queued
            .map_or(0, |most| self.waiting.len().saturating_sub(most as usize));
        let kept = self.waiting.len() - excess.min(std::mem::take(&mut self.arrivals));
        self.waiting
            .drain(kept..)
            .for_each(|slot| step.drop_request(slot, Outcome::Rejected(Rejection::QueueFull)));
    }

    fn merge_extended(&mut self, step: &mut Step<'_, RadixCache>) {
        if self.running.is_empty() {
            (self.full, self.lingering) = (false, 0);
        }
        if let Some(slot) = self
            .chunked
            .filter(|&slot| remove_slot(&mut self.extended, slot))
        {
            let (sequence, cache) = step.with_cache(slot);
            self.rules.insert(sequence, sequence.computed, cache);
            self.full = false;
        }
        self.running.append(&mut self.extended);
    }

    /// Builds and allocates an extend batch. Returns whether there is one.
    fn prefill(&mut self, step: &mut Step<'_, RadixCache>) -> bool {
        let rules = self.rules;
        self.full &= rules.priorities.is_none();
        if self.chunked.is_none() {
            let no_place = step.load().running + self.lingering >= rules.max_running
                && rules.priorities.is_none();
            self.full |= no_place && !self.waiting.is_empty();
            if self.full || self.waiting.is_empty() {
                return false;
            }
        }
        if !self.waiting.is_empty() {
            self.sorter
                .sort(&rules, &mut self.waiting, &self.queued_at, step);
        }
        let mut batch = std::mem::take(&mut self.batch);
        batch.clear();
        self.admit(
            &mut Adder::new(&rules, self.ratio, &self.running, &mut batch, step),
            step,
        );
        let spare_pages = if rules.page_size > 1 {
            batch.len() as u32 * rules.page_size
        } else {
            0
        };
        rules.make_room(
            step,
            batch.iter().map(|(_, tokens)| tokens).sum::<u32>() + spare_pages,
        );
        for &(slot, tokens) in &batch {
            if step.schedule(slot, tokens).is_ok() {
                self.extended.push(slot);
            } else {
                self.abort(slot, step);
            }
        }
        self.batch = batch;
        let any = !self.extended.is_empty();
        if any && rules.mixed_chunk {
            self.drop_ending(step);
            if self.decode_fits(step) {
                self.allocate_decodes(step);
                self.extended.append(&mut self.running);
            }
        }
        any
    }

    /// Walks the part-done request, and then the queue up to the first refusal.
    fn admit(&mut self, adder: &mut Adder<'_>, step: &mut Step<'_, RadixCache>) {
        match self
            .chunked
            .map(|slot| adder.add_chunked(&step[slot], step.cache()))
        {
            Some(Verdict::NoRoom) => return,
            Some(Verdict::Whole) => self.chunked = None,
            _ => {}
        }
        let (mut admitted, mut victims) = (0, Vec::new());
        while let Some(&slot) = self.waiting.front() {
            if adder.is_out_of_budget() && !adder.is_out_of_room(step.cache()) {
                break;
            }
            self.full |= step.load().running + self.lingering + admitted >= self.rules.max_running;
            if self.full && !self.preempt_for(slot, adder, &mut victims, step) {
                break;
            }
            let hit = step.lookup(slot);
            let tokens = step[slot].tokens() - hit.cached - hit.copied;
            self.attempted[slot.index()] = tokens;
            step.set_lock(slot, true);
            let verdict = adder.add(slot, tokens, hit.copied, &self.running, step);
            if matches!(verdict, Verdict::NoRoom | Verdict::NoBudget) {
                step.set_lock(slot, false);
                self.full |= verdict == Verdict::NoRoom;
                break;
            }
            self.waiting.pop_front();
            admitted += 1;
            self.chunked = self
                .chunked
                .or((verdict == Verdict::Chunked).then_some(slot));
            if adder.is_out_of_room(step.cache()) {
                self.full = true;
                break;
            }
        }
        victims.into_iter().for_each(|slot| self.enqueue(slot));
    }

    /// Preempts enough less urgent requests to promise a candidate its room, or none at all.
    fn preempt_for(
        &mut self,
        slot: Slot,
        adder: &mut Adder<'_>,
        victims: &mut Vec<Slot>,
        step: &mut Step<'_, RadixCache>,
    ) -> bool {
        let Some(priorities) = self.rules.priorities else {
            return false;
        };
        let bar = priorities.rank(&step[slot]) + priorities.threshold;
        let mut candidates: Vec<_> = self
            .running
            .iter()
            .copied()
            .filter(|&other| priorities.rank(&step[other]) > bar)
            .collect();
        candidates.sort_by_key(|&other| {
            Reverse((priorities.rank(&step[other]), self.queued_at[other.index()]))
        });
        let mut shortfall =
            adder.shortfall(&step[slot], self.attempted[slot.index()], step.cache());
        let enough = candidates.iter().position(|&other| {
            shortfall -= adder.reserve(&step.progress(other));
            shortfall <= 0.0
        });
        let Some(last) = enough else { return false };
        for victim in self
            .running
            .extract_if(.., |other| candidates[..=last].contains(other))
        {
            adder.refund(&step.progress(victim));
            step.preempt(victim);
            victims.push(victim);
        }
        true
    }

    fn decode(&mut self, step: &mut Step<'_, RadixCache>) {
        let quiet = self.chunked.is_none()
            && self
                .rules
                .priorities
                .is_none_or(|_| self.waiting.is_empty());
        let any_left = self.drop_ending(step);
        if self.running.is_empty() {
            self.settled = (step.load().requests == 0 && !self.had_batch).then_some(0);
            return;
        }
        if self.decode_fits(step) {
            self.decay_ratio();
            self.settled = (quiet && (self.full || self.waiting.is_empty()))
                .then_some(self.running.len() as u32);
        } else if (any_left && self.rules.is_1_0())
            || step.cache().pages_aside() > step.grouped_pages()
        {
            // Pages are about to come back.
            return;
        } else {
            self.retract(step);
        }
        self.allocate_decodes(step);
    }

    /// Takes out of `running` those that are finished or sure to be. Returns whether there were any.
    fn drop_ending(&mut self, step: &Step<'_, RadixCache>) -> bool {
        let before = self.running.len() + std::mem::take(&mut self.lingering) as usize;
        if self.rules.is_1_0() && self.running.iter().any(|&slot| step[slot].is_ending()) {
            self.running.retain(|&slot| !step[slot].is_ending());
        }
        self.full &= self.running.len() == before;
        self.running.len() < before
    }

    fn decode_fits(&self, step: &mut Step<'_, RadixCache>) -> bool {
        if step.cache().free_tokens() >= self.running.len() as u32 * self.rules.page_size {
            return true;
        }
        let at_boundary = |slot: &&Slot| {
            let sequence = step.progress(**slot);
            sequence.computed + sequence.pending() > self.rules.round_up(sequence.computed)
        };
        let tokens = self.running.iter().filter(at_boundary).count() as u32 * self.rules.page_size;
        self.rules.make_room(step, tokens);
        step.cache().free_tokens() >= tokens
    }

    fn allocate_decodes(&self, step: &mut Step<'_, RadixCache>) {
        self.rules
            .make_room(step, self.running.len() as u32 * self.rules.page_size);
        let plain = step.schedule_decodes(&self.running);
        for &slot in &self.running[plain..] {
            if step[slot].pending() > 0 {
                step.schedule(slot, 1)
                    .expect("`decode_fits` has counted the pages");
            }
        }
    }

    fn decay_ratio(&mut self) {
        let floor = self.rules.initial_ratio * FLOOR_SHARE;
        self.ratio = (self.ratio - (self.rules.initial_ratio - floor) / DECAY_STEPS).max(floor);
    }

    /// Sends the requests with least output back to the queue until the decode step fits.
    fn retract(&mut self, step: &mut Step<'_, RadixCache>) {
        step.ungroup_all();
        self.running
            .sort_by_key(|&slot| (Reverse(step[slot].generated), step[slot].prompt_len));
        while let Some(victim) = self.running.pop() {
            if self.running.is_empty() {
                self.abort(victim, step);
                break;
            }
            step.preempt(victim);
            self.enqueue(victim);
            self.rules
                .make_room(step, self.running.len() as u32 * RETRACT_STEPS);
            if self.decode_fits(step) {
                break;
            }
        }
        let sum = |field: fn(&Sequence) -> u32| {
            self.running
                .iter()
                .map(|&slot| f64::from(field(&step[slot])))
                .sum::<f64>()
        };
        self.ratio = (sum(|sequence| sequence.generated + RETRACT_STEPS)
            / (sum(|sequence| sequence.max_tokens) + 1.0))
            .min(1.0);
        self.full = false;
    }

    /// Gives up on a request that the pool cannot hold after all.
    fn abort(&mut self, slot: Slot, step: &mut Step<'_, RadixCache>) {
        if step[slot].status == Status::New || step[slot].status == Status::Preempted {
            step.set_lock(slot, false);
        }
        self.chunked.take_if(|chunked| *chunked == slot);
        step.drop_request(slot, Outcome::Dropped);
    }
}
