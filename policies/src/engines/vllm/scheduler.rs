//! The two passes of vLLM's `schedule()`, which eSurge shares.

use dryserve_sim::fast_forward::{FastForwardStep, OptIn};
use dryserve_sim::kv::{BlockCache, KvCache};
use dryserve_sim::{EngineFacts, Policy, Sequence, Slot, Status, Step, remove_slot};

use crate::Queue;

/// The engines that pass requests over walk their whole queue in every step, which would make a
/// long queue take quadratic time. A pass ends after this many instead.
const MOST_SKIPPED: usize = 256;

/// What happens to a waiting request whose tokens exceed what is left of the budget.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Oversized {
    /// It is cut to fit.
    Cut,
    /// It ends the pass.
    Stop,
    /// It is passed over.
    Skip,
    /// It is passed over, unless it exceeds the whole budget and the batch is empty (eSurge 0.2).
    SkipUnlessAlone,
    /// It is passed over, unless it fills the whole budget or the batch is empty (eSurge 0.3).
    SkipUnlessWhole,
}

#[derive(Debug, Clone, Copy)]
pub struct Rules {
    pub token_budget: u32,
    pub max_num_seqs: usize,
    pub max_model_len: u32,
    pub by_priority: bool,
    /// The most tokens of one request in a step.
    pub threshold: Option<u32>,
    pub lifts_threshold_when_alone: bool,
    pub oversized: Oversized,
    /// Whether a request is left out when a batch in flight is sure to finish it.
    pub foresees_length: bool,
    /// Dummy drafts for an admission that would otherwise spoil a uniform decode batch.
    pub padding_drafts: u32,
    /// The tokens of a decode, drafts included.
    pub decode_tokens: u32,
    /// The budget that the drafter takes for each request.
    pub drafter_tokens: u32,
    /// Free slots kept back from the budget for each running request.
    pub safety_margin: Option<u32>,
}

impl Rules {
    pub fn new(facts: &EngineFacts) -> Self {
        Self {
            token_budget: facts.max_num_batched_tokens,
            max_num_seqs: facts.max_num_seqs as usize,
            max_model_len: facts.max_model_len,
            by_priority: false,
            threshold: None,
            lifts_threshold_when_alone: false,
            oversized: Oversized::Cut,
            foresees_length: false,
            padding_drafts: 0,
            decode_tokens: 1 + facts.drafts(),
            drafter_tokens: 0,
            safety_margin: None,
        }
    }
}

#[derive(Debug)]
pub struct Scheduler {
    rules: Rules,
    running: Vec<Slot>,
    /// By priority, which is 0 under first come first served, and then by arrival.
    waiting: Queue<(i32, u32)>,
    /// Requests that were put back ahead of those. The last is at the front.
    returned: Vec<Slot>,
    /// What is left of this step's tokens.
    budget: u32,
    /// Whether the next pass will decide as the last did.
    settled: bool,
}

impl Policy for Scheduler {
    fn add(&mut self, sequence: &Sequence) {
        let priority = if self.rules.by_priority {
            sequence.priority
        } else {
            0
        };
        self.waiting
            .insert(sequence.slot, (priority, sequence.order));
    }

    fn remove(&mut self, sequence: &Sequence, _: &mut BlockCache) {
        if sequence.status.is_running() {
            remove_slot(&mut self.running, sequence.slot);
        } else if !self.waiting.remove(sequence.slot) {
            remove_slot(&mut self.returned, sequence.slot);
        }
    }

    fn schedule(&mut self, step: &mut Step<'_>) {
        let rules = &self.rules;
        let lifted = rules.lifts_threshold_when_alone && step.load().requests <= 1;
        let threshold = rules.threshold.filter(|_| !lifted).unwrap_or(u32::MAX);
        self.budget = rules.safety_margin.map_or(rules.token_budget, |margin| {
            self.budget_within(margin, step.cache())
        });
        self.settled = rules.safety_margin.is_none();
        let any_prefill = self.running_pass(step, threshold);
        self.settled &= step.batch().requests() == self.running.len();
        let any_waits = !(self.waiting.is_empty() && self.returned.is_empty());
        if any_waits && step.batch().preempted_req_ids.is_empty() {
            self.waiting_pass(step, threshold, any_prefill);
        }
    }

    fn repeats(&self, _: &BlockCache) -> u32 {
        if self.settled { u32::MAX } else { 0 }
    }

    fn fast_forward(&self) -> Option<OptIn> {
        Some(OptIn {
            repeats_past_ends: true,
            groups_decodes: true,
        })
    }
}

impl Scheduler {
    pub fn new(rules: Rules) -> Self {
        Self {
            rules,
            running: Vec::new(),
            waiting: Queue::default(),
            returned: Vec::new(),
            budget: 0,
            settled: false,
        }
    }

    /// Running requests go first, in order of admission. Returns whether any was mid-prefill.
    fn running_pass(&mut self, step: &mut Step<'_>, threshold: u32) -> bool {
        let Rules {
            drafter_tokens: extra,
            foresees_length,
            decode_tokens,
            ..
        } = self.rules;
        let wanted = |step: &Step<'_>, slot: Slot| {
            let is_left_out = foresees_length && step[slot].is_ending();
            if is_left_out {
                0
            } else {
                step.pending_tokens(slot).min(threshold)
            }
        };
        let (mut index, mut any_prefill, whole) = (0, false, self.budget);
        while index < self.running.len() && self.budget > extra {
            let affordable = if decode_tokens > threshold {
                0
            } else {
                self.budget / (decode_tokens + extra)
            };
            let end = self.running.len().min(index + affordable as usize);
            index += step.schedule_decodes_or(&self.running[index..end], wanted);
            let batch = step.batch();
            self.budget =
                whole - batch.total_num_scheduled_tokens - extra * batch.requests() as u32;
            let Some(&slot) = self.running.get(index).filter(|_| self.budget > extra) else {
                break;
            };
            let tokens = wanted(step, slot).min(self.budget - extra);
            let is_prefill = step[slot].status == Status::Prefilling;
            if tokens > 0 {
                if step.schedule(slot, tokens).is_err()
                    && !self.preempt_for(step, &mut index, tokens)
                {
                    continue;
                }
                self.budget -= tokens + extra;
                any_prefill |= is_prefill;
            }
            index += 1;
        }
        any_prefill
    }

    /// Preempts until the request at `index` gets its tokens. Returns `false` if it was itself a victim.
    #[cold]
    fn preempt_for(&mut self, step: &mut Step<'_>, index: &mut usize, tokens: u32) -> bool {
        let slot = self.running[*index];
        loop {
            let urgency = |&at: &usize| {
                (
                    step[self.running[at]].priority,
                    step[self.running[at]].order,
                )
            };
            let least_urgent = || (0..self.running.len()).max_by_key(urgency);
            let at = self
                .rules
                .by_priority
                .then(least_urgent)
                .flatten()
                .unwrap_or(self.running.len() - 1);
            let victim = self.running.remove(at);
            *index -= usize::from(at < *index);
            if let refund @ 1.. = step.unschedule(victim) {
                self.budget += refund + self.rules.drafter_tokens;
            }
            step.preempt(victim);
            self.requeue(&step[victim]);
            if victim == slot || step.schedule(slot, tokens).is_ok() {
                return victim != slot;
            }
        }
    }

    /// Admits from the head of the queue. A waiting request never preempts.
    fn waiting_pass(&mut self, step: &mut Step<'_>, threshold: u32, any_prefill: bool) {
        let rules = self.rules;
        let any_running = step.batch().requests() > 0;
        let mut skipped = Vec::new();
        while self.budget > rules.drafter_tokens && self.running.len() < rules.max_num_seqs {
            let front = self
                .returned
                .last()
                .copied()
                .or_else(|| self.waiting.first());
            let Some(slot) = front.filter(|_| skipped.len() < MOST_SKIPPED) else {
                break;
            };
            let (room, mut tokens) = (
                self.budget - rules.drafter_tokens,
                step.runnable_tokens(slot),
            );
            let hit = step[slot].tokens() - tokens;
            let uniform = !any_prefill && (any_running || hit > 0);
            if tokens == 1 && uniform && hit + rules.padding_drafts + 2 <= rules.max_model_len {
                tokens += rules.padding_drafts;
                if tokens > room {
                    break;
                }
            }
            tokens = tokens.min(threshold);
            let alone = step.batch().requests() == 0;
            let runs = tokens <= room
                || match rules.oversized {
                    Oversized::Cut => true,
                    Oversized::Stop | Oversized::Skip => false,
                    Oversized::SkipUnlessAlone => tokens > rules.token_budget && alone,
                    Oversized::SkipUnlessWhole => tokens >= rules.token_budget || alone,
                };
            if !runs && rules.oversized != Oversized::Stop {
                skipped.push(slot);
            } else if runs && step.schedule(slot, tokens.min(room)).is_ok() {
                self.budget -= tokens.min(room) + rules.drafter_tokens;
                self.running.push(slot);
            } else {
                // Free pages only dwindle from here, but a shorter hit may mean a cheaper first chunk.
                let (sequence, cache) = step.with_cache(slot);
                self.settled &= hit == 0 && !cache.hit_may_grow(sequence, &self.running);
                break;
            }
            if self.returned.pop().is_none() {
                self.waiting.remove(slot);
            }
        }
        self.settled &= skipped.is_empty();
        // eSurge puts them back one by one, which reverses them.
        if rules.oversized == Oversized::Skip {
            skipped.reverse();
        }
        skipped
            .into_iter()
            .for_each(|slot| self.requeue(&step[slot]));
    }

    /// Puts a request back: at the front, unless its priority gives it a place.
    fn requeue(&mut self, sequence: &Sequence) {
        if self.rules.by_priority {
            self.add(sequence);
        } else {
            self.returned.push(sequence.slot);
        }
    }

    /// The budget that leaves `margin` free slots for each running request.
    fn budget_within(&self, margin: u32, cache: &BlockCache) -> u32 {
        let free = u64::from(cache.free_pages()) * u64::from(cache.config().page_size);
        let spare = free.saturating_sub(self.running.len() as u64 * u64::from(margin));
        spare.min(self.rules.token_budget.into()) as u32
    }
}
