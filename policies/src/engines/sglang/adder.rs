//! SGLang's `PrefillAdder`: the budgets of one prefill batch.

use dryserve_sim::fast_forward::FastForwardStep;
use dryserve_sim::kv::{KvCache, RadixCache};
use dryserve_sim::{Sequence, Slot, Step};
use rustc_hash::{FxBuildHasher, FxHashSet};

use super::rules::Rules;

/// The most output that admission expects of any request.
const CLIP_TOKENS: u32 = 4096;

/// The answer to one waiting request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    /// All its context is in the batch.
    Whole,
    /// A first chunk is.
    Chunked,
    /// The pool cannot promise it room.
    NoRoom,
    /// The batch has no tokens for it.
    NoBudget,
}

#[derive(Debug)]
pub struct Adder<'a> {
    rules: &'a Rules,
    ratio: f64,
    /// What `total` and `now` lack of the tokens that are available at any moment.
    total_spent: f64,
    now_spent: i64,
    input: i64,
    chunk: Option<i64>,
    /// The tokens that a part-done request in the batch has left after it, in whole pages.
    unfinished: Option<u32>,
    pub batch: &'a mut Vec<(Slot, u32)>,
}

impl<'a> Adder<'a> {
    pub fn new(
        rules: &'a Rules,
        ratio: f64,
        running: &[Slot],
        batch: &'a mut Vec<(Slot, u32)>,
        step: &Step<'_, RadixCache>,
    ) -> Self {
        let decodes = if rules.mixed_chunk {
            running.len() as i64
        } else {
            0
        };
        let (input, chunk) = (
            i64::from(rules.max_prefill_tokens) - decodes,
            rules.chunk_size.map(|chunk| i64::from(chunk) - decodes),
        );
        let mut adder = Self {
            rules,
            ratio,
            total_spent: 0.0,
            now_spent: decodes,
            input,
            chunk,
            unfinished: None,
            batch,
        };
        adder.total_spent = decodes as f64
            + running
                .iter()
                .map(|&slot| adder.reserve(&step.progress(slot)))
                .sum::<f64>();
        adder
    }

    /// The output that a running request is expected to have left.
    pub fn reserve(&self, sequence: &Sequence) -> f64 {
        let is_exact = self.rules.ignore_eos && self.rules.is_1_0();
        f64::from(sequence.remaining().min(CLIP_TOKENS)) * if is_exact { 1.0 } else { self.ratio }
    }

    /// Gives back the reserve of a request that is preempted.
    pub fn refund(&mut self, sequence: &Sequence) {
        self.total_spent -= self.reserve(sequence);
    }

    /// What a request would lack of the room that it must be promised.
    pub fn shortfall(&self, sequence: &Sequence, tokens: u32, cache: &RadixCache) -> f64 {
        f64::from(tokens + sequence.max_tokens.min(CLIP_TOKENS)) - self.total(cache)
    }

    /// Whether the pool is promised away.
    pub fn is_out_of_room(&self, cache: &RadixCache) -> bool {
        self.total(cache) <= 0.0 || self.now(cache) <= 0
    }

    /// Whether the batch has all the tokens that it may.
    pub fn is_out_of_budget(&self) -> bool {
        self.input <= 0 || self.chunk.is_some_and(|chunk| chunk <= 0)
    }

    /// Continues the part-done request.
    pub fn add_chunked(&mut self, sequence: &Sequence, cache: &RadixCache) -> Verdict {
        let chunk = self.chunk.unwrap_or(i64::MAX);
        let mut room = chunk.min(self.total(cache) as i64);
        if room <= 0 && !self.rules.is_1_0() {
            room = chunk.min(self.now(cache));
        }
        if room <= 0 {
            Verdict::NoRoom
        } else {
            self.take(
                sequence,
                sequence.pending(),
                room.min(sequence.pending().into()) as u32,
            )
        }
    }

    /// Offers a waiting request, whose match is locked and leaves it `tokens` to compute and `copied` to copy in.
    pub fn add(
        &mut self,
        slot: Slot,
        tokens: u32,
        copied: u32,
        running: &[Slot],
        step: &Step<'_, RadixCache>,
    ) -> Verdict {
        let (sequence, cache, rules) = (&step[slot], step.cache(), self.rules);
        let forecasts = rules.ignore_eos && (rules.is_1_0() || !cache.config().enabled);
        let fits = if forecasts {
            let need = rules.round_up(tokens + copied)
                + rules.spare_tokens()
                + self.unfinished.unwrap_or(0);
            self.peak_is_under(self.now(cache) - i64::from(need), slot, running, step)
        } else {
            f64::from(
                tokens + copied + sequence.remaining().min(CLIP_TOKENS) + rules.spare_tokens(),
            ) < self.total(cache)
        };
        let whole = i64::from(rules.round_up(tokens));
        // Alone it does fit, whatever the margins say, and refusing it would block the queue for ever.
        let alone = step.load().running == 0 && self.batch.is_empty() && cache.pages_aside() == 0;
        if !(fits || rules.breaks_deadlocks && alone) {
            return Verdict::NoRoom;
        }
        if (self.chunk.is_none() || !rules.is_1_0())
            && whole >= self.input
            && !self.batch.is_empty()
        {
            return Verdict::NoBudget;
        }
        // If it is refused after all, the walk ends and these no longer matter.
        self.total_spent += f64::from(rules.round_up(copied));
        self.now_spent += i64::from(rules.round_up(copied));
        match self
            .chunk
            .filter(|&chunk| whole > chunk)
            .map(|chunk| chunk - chunk % i64::from(rules.page_size))
        {
            None => self.take(sequence, tokens, tokens),
            Some(cut @ 1..) if self.unfinished.is_none() => self.take(sequence, tokens, cut as u32),
            Some(_) => Verdict::NoBudget,
        }
    }

    /// Puts `tokens` of the `left` that a request has in the batch.
    fn take(&mut self, sequence: &Sequence, left: u32, tokens: u32) -> Verdict {
        let paged = self.rules.round_up(tokens);
        let output = if tokens == left {
            sequence.max_tokens.min(CLIP_TOKENS)
        } else {
            0
        };
        self.total_spent += f64::from(paged + self.rules.spare_tokens() + output);
        self.now_spent += i64::from(paged + self.rules.spare_tokens());
        self.input -= i64::from(paged);
        self.chunk = self.chunk.map(|chunk| chunk - i64::from(paged));
        self.batch.push((sequence.slot, tokens));
        if tokens == left {
            return Verdict::Whole;
        }
        self.unfinished = Some(self.rules.round_up(left - tokens));
        Verdict::Chunked
    }

    fn total(&self, cache: &RadixCache) -> f64 {
        f64::from(cache.available_tokens()) - self.total_spent
    }

    fn now(&self, cache: &RadixCache) -> i64 {
        i64::from(cache.available_tokens()) - self.now_spent
    }

    /// With exact output lengths: whether the running, batched and candidate requests will always
    /// hold fewer than `room` new tokens, less what those that end first give back.
    fn peak_is_under(
        &self,
        room: i64,
        candidate: Slot,
        running: &[Slot],
        step: &Step<'_, RadixCache>,
    ) -> bool {
        let batched = self.batch.iter().map(|&(slot, _)| slot);
        let slots = running.iter().copied().chain(batched).chain([candidate]);
        let growth = |slot| i64::from(step.progress(slot).remaining() + 1);
        // Mostly there is room even if none gives anything back.
        if slots.clone().map(growth).sum::<i64>() < room {
            return true;
        }
        let mut ends: Vec<_> = slots.map(|slot| (growth(slot), slot)).collect();
        ends.sort_by_key(|&(growth, _)| growth);
        // From the last to end, so that a node is given back by the last request that uses it.
        let mut used = FxHashSet::with_capacity_and_hasher(ends.len(), FxBuildHasher);
        let mut returns = vec![0; ends.len()];
        for (&(_, slot), returned) in ends.iter().zip(&mut returns).rev() {
            let shared = step
                .cache()
                .branches(slot)
                .find(|branch| !used.insert(branch.node));
            *returned = i64::from(step.progress(slot).tokens())
                - shared.map_or(0, |branch| i64::from(branch.tokens));
        }
        let mut returned = 0;
        ends.iter()
            .zip(returns)
            .enumerate()
            .all(|(passed, (&(growth, _), returns))| {
                let held = growth * (ends.len() - passed) as i64 - returned;
                returned += returns;
                held < room
            })
    }
}
