//! The two passes of vLLM's `Scheduler.schedule()`, which eSurge shares.
//!
//! Running requests go first, and preempt others if they run out of KV blocks. Then, unless any was
//! preempted, waiting requests are admitted with what is left of the token budget.

use dryserve_sim::fast_forward::{FastForwardStep, OptIn};
use dryserve_sim::kv::{BlockCache, KvCache};
use dryserve_sim::{Policy, Sequence, Slot, Status, Step, remove_slot};

use super::rules::{OversizedPrompt, VllmRules};
use crate::Queue;

/// The engines that pass requests over walk their whole queue in every step, which would make a
/// long queue take quadratic time. A pass ends after this many instead.
const MOST_SKIPPED: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct QueuePlace {
    /// Always 0 under first come, first served.
    priority: i32,
    arrival: u32,
}

#[derive(Debug)]
pub struct VllmScheduler {
    rules: VllmRules,
    /// In order of admission.
    running: Vec<Slot>,
    waiting: Queue<QueuePlace>,
    /// Preempted and skipped requests, which go ahead of `waiting`. The last is at the front.
    put_back: Vec<Slot>,
    /// What is left of this step's token budget.
    budget: u32,
    /// Whether the next step will be scheduled as the last was, so that it can be fast-forwarded.
    will_repeat: bool,
}

impl Policy for VllmScheduler {
    fn add(&mut self, sequence: &Sequence) {
        let priority = if self.rules.by_priority {
            sequence.priority
        } else {
            0
        };
        let place = QueuePlace {
            priority,
            arrival: sequence.order,
        };
        self.waiting.insert(sequence.slot, place);
    }

    fn remove(&mut self, sequence: &Sequence, _: &mut BlockCache) {
        if sequence.status.is_running() {
            remove_slot(&mut self.running, sequence.slot);
        } else if !self.waiting.remove(sequence.slot) {
            remove_slot(&mut self.put_back, sequence.slot);
        }
    }

    fn schedule(&mut self, step: &mut Step<'_>) {
        let threshold = self.long_prefill_threshold(step);
        self.budget = self.full_budget(step.cache());
        // A safety margin makes the budget depend on the free blocks, which change in every step.
        self.will_repeat = self.rules.safety_margin.is_none();

        let any_prefill = self.schedule_running(step, threshold);
        self.will_repeat &= step.batch().requests() == self.running.len();

        let any_waiting = !self.waiting.is_empty() || !self.put_back.is_empty();
        if any_waiting && step.batch().preempted_req_ids.is_empty() {
            self.schedule_waiting(step, threshold, any_prefill);
        }
    }

    fn repeats(&self, _: &BlockCache) -> u32 {
        if self.will_repeat { u32::MAX } else { 0 }
    }

    fn fast_forward(&self) -> Option<OptIn> {
        Some(OptIn {
            repeats_past_ends: true,
            groups_decodes: true,
        })
    }
}

impl VllmScheduler {
    pub fn new(rules: VllmRules) -> Self {
        Self {
            rules,
            running: Vec::new(),
            waiting: Queue::default(),
            put_back: Vec::new(),
            budget: 0,
            will_repeat: false,
        }
    }

    /// The most tokens of one request in this step.
    fn long_prefill_threshold(&self, step: &Step<'_>) -> u32 {
        if self.rules.lifts_threshold_when_alone && step.load().requests <= 1 {
            return u32::MAX;
        }
        self.rules.long_prefill_threshold.unwrap_or(u32::MAX)
    }

    /// The token budget, cut so that it leaves any safety margin free.
    fn full_budget(&self, cache: &BlockCache) -> u32 {
        let Some(margin) = self.rules.safety_margin else {
            return self.rules.token_budget;
        };
        let free_tokens = u64::from(cache.free_pages()) * u64::from(cache.config().page_size);
        let kept_tokens = self.running.len() as u64 * u64::from(margin);
        let spare_tokens = free_tokens.saturating_sub(kept_tokens);
        spare_tokens.min(self.rules.token_budget.into()) as u32
    }

    /// The first pass. Returns whether any request in it was in the middle of its prefill.
    fn schedule_running(&mut self, step: &mut Step<'_>, threshold: u32) -> bool {
        let VllmRules {
            drafter_tokens,
            skips_step_past_max_tokens,
            decode_tokens,
            ..
        } = self.rules;
        let wanted_tokens = |step: &Step<'_>, slot: Slot| {
            if skips_step_past_max_tokens && step[slot].is_ending() {
                0
            } else {
                step.pending_tokens(slot).min(threshold)
            }
        };
        let full_budget = self.budget;
        let mut any_prefill = false;
        let mut index = 0;
        while index < self.running.len() && self.budget > drafter_tokens {
            // For speed, a run of plain decodes is scheduled in one call.
            let affordable_decodes = if decode_tokens > threshold {
                0
            } else {
                self.budget / (decode_tokens + drafter_tokens)
            };
            let end = self.running.len().min(index + affordable_decodes as usize);
            index += step.schedule_decodes_or(&self.running[index..end], wanted_tokens);
            let batch = step.batch();
            self.budget = full_budget
                - batch.total_num_scheduled_tokens
                - drafter_tokens * batch.requests() as u32;
            if index >= self.running.len() || self.budget <= drafter_tokens {
                break;
            }

            // The request that ended that run takes the general path.
            let slot = self.running[index];
            let tokens = wanted_tokens(step, slot).min(self.budget - drafter_tokens);
            let is_prefill = step[slot].status == Status::Prefilling;
            if tokens > 0 {
                let is_scheduled = step.schedule(slot, tokens).is_ok()
                    || self.preempt_for(step, &mut index, tokens);
                if !is_scheduled {
                    // It was preempted itself, so the next request is now at `index`.
                    continue;
                }
                self.budget -= tokens + drafter_tokens;
                any_prefill |= is_prefill;
            }
            index += 1;
        }
        any_prefill
    }

    /// Preempts until the request at `index` is scheduled, and keeps `index` pointing at it.
    /// Returns `false` if it was preempted itself.
    #[cold]
    fn preempt_for(&mut self, step: &mut Step<'_>, index: &mut usize, tokens: u32) -> bool {
        let slot = self.running[*index];
        loop {
            let victim_index = self.victim_index(step);
            let victim = self.running.remove(victim_index);
            if victim_index < *index {
                *index -= 1;
            }
            let refunded_tokens = step.unschedule(victim);
            if refunded_tokens > 0 {
                self.budget += refunded_tokens + self.rules.drafter_tokens;
            }
            step.preempt(victim);
            self.requeue(&step[victim]);
            if victim == slot {
                return false;
            }
            if step.schedule(slot, tokens).is_ok() {
                return true;
            }
        }
    }

    /// The running request to preempt: the least urgent, or else the last admitted.
    fn victim_index(&self, step: &Step<'_>) -> usize {
        let last = self.running.len() - 1;
        if !self.rules.by_priority {
            return last;
        }
        let place = |&index: &usize| {
            let sequence = &step[self.running[index]];
            QueuePlace {
                priority: sequence.priority,
                arrival: sequence.order,
            }
        };
        (0..=last).max_by_key(place).unwrap_or(last)
    }

    /// The second pass, which admits from the front of the queue. A waiting request never preempts.
    fn schedule_waiting(&mut self, step: &mut Step<'_>, threshold: u32, any_prefill: bool) {
        let rules = self.rules;
        let any_running = step.batch().requests() > 0;
        let mut skipped = Vec::new();
        while self.budget > rules.drafter_tokens
            && self.running.len() < rules.max_num_seqs
            && skipped.len() < MOST_SKIPPED
        {
            let Some(slot) = self.first_waiting() else {
                break;
            };
            let room = self.budget - rules.drafter_tokens;
            let mut tokens = step.runnable_tokens(slot);
            let cached_tokens = step[slot].tokens() - tokens;

            // One token among decodes gets dummy drafts, so that the batch still fits a CUDA graph.
            let joins_decodes = tokens == 1 && !any_prefill && (any_running || cached_tokens > 0);
            if joins_decodes && cached_tokens + rules.padding_drafts + 2 <= rules.max_model_len {
                tokens += rules.padding_drafts;
                if tokens > room {
                    break;
                }
            }
            tokens = tokens.min(threshold);

            let may_run = tokens <= room || self.runs_oversized(tokens, step);
            let tokens = tokens.min(room);
            if may_run && step.schedule(slot, tokens).is_ok() {
                self.budget -= tokens + rules.drafter_tokens;
                self.running.push(slot);
            } else if !may_run && rules.oversized != OversizedPrompt::Stop {
                skipped.push(slot);
            } else {
                // Free blocks only dwindle from here, so it stays stuck unless its prefix hit changes.
                let (sequence, cache) = step.with_cache(slot);
                self.will_repeat &=
                    cached_tokens == 0 && !cache.hit_may_grow(sequence, &self.running);
                break;
            }
            if self.put_back.pop().is_none() {
                self.waiting.remove(slot);
            }
        }
        self.will_repeat &= skipped.is_empty();
        // vLLM keeps their order. eSurge puts them at the front one by one, which reverses them.
        if rules.oversized == OversizedPrompt::Skip {
            skipped.reverse();
        }
        for slot in skipped {
            self.requeue(&step[slot]);
        }
    }

    fn first_waiting(&self) -> Option<Slot> {
        match self.put_back.last() {
            Some(&slot) => Some(slot),
            None => self.waiting.first(),
        }
    }

    /// Whether a waiting request gets a first chunk, although its `tokens` exceed what is left.
    fn runs_oversized(&self, tokens: u32, step: &Step<'_>) -> bool {
        let is_alone = step.batch().requests() == 0;
        match self.rules.oversized {
            OversizedPrompt::Chunk => true,
            OversizedPrompt::Stop | OversizedPrompt::Skip => false,
            OversizedPrompt::SkipUnlessHugeAndAlone => tokens > self.rules.token_budget && is_alone,
            OversizedPrompt::SkipUnlessHugeOrAlone => tokens >= self.rules.token_budget || is_alone,
        }
    }

    /// Puts a request back in the queue: at the front, unless its priority gives it a place.
    fn requeue(&mut self, sequence: &Sequence) {
        if self.rules.by_priority {
            self.add(sequence);
        } else {
            self.put_back.push(sequence.slot);
        }
    }
}
