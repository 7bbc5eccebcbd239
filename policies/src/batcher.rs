//! The bookkeeping that most continuous-batching policies have in common.

use dryserve_sim::{EngineFacts, Slot, Status, Step, remove_slot};

/// The running requests and the limits of a batch. A policy built on it decides only who comes next.
#[derive(Debug, Clone)]
pub struct Batcher {
    token_budget: u32,
    max_num_seqs: usize,
    running: Vec<Slot>,
    preempted: Vec<Slot>,
}

impl Batcher {
    /// A batcher with an engine's token budget and sequence limit.
    pub fn new(facts: &EngineFacts) -> Self {
        let (token_budget, max_num_seqs) =
            (facts.max_num_batched_tokens, facts.max_num_seqs as usize);
        Self {
            token_budget,
            max_num_seqs,
            running: Vec::new(),
            preempted: Vec::new(),
        }
    }

    /// The running requests, in order of admission.
    pub fn running(&self) -> &[Slot] {
        &self.running
    }

    /// Forgets a request, and returns whether it was running.
    pub fn remove(&mut self, slot: Slot) -> bool {
        remove_slot(&mut self.running, slot)
    }

    /// The tokens that the batch still has room for.
    pub fn room(&self, step: &Step<'_>) -> u32 {
        self.token_budget
            .saturating_sub(step.batch().total_num_scheduled_tokens)
    }

    /// Schedules the running requests, oldest first, each with as many tokens as fit.
    pub fn continue_all(&mut self, step: &mut Step<'_>) {
        self.continue_where(step, |_| true);
    }

    /// Schedules only the running requests that are decoding.
    pub fn continue_decodes(&mut self, step: &mut Step<'_>) {
        self.continue_where(step, |status| status == Status::Decoding);
    }

    /// Schedules at most `most` tokens of one request, and returns how many it got.
    ///
    /// A waiting request is admitted if a place and pages are free and this step has preempted
    /// nobody. A running one that lacks pages preempts the newest, which may be itself.
    pub fn run(&mut self, step: &mut Step<'_>, slot: Slot, most: u32) -> u32 {
        let (most, is_running) = (most.min(self.room(step)), step[slot].status.is_running());
        let may_admit =
            self.running.len() < self.max_num_seqs && step.batch().preempted_req_ids.is_empty();
        let tokens = if most > 0 && (is_running || may_admit) {
            step.runnable_tokens(slot).min(most)
        } else {
            0
        };
        while tokens > 0 && step.schedule(slot, tokens).is_err() {
            let Some(victim) = self.running.pop_if(|_| is_running) else {
                return 0;
            };
            step.preempt(victim);
            self.preempted.push(victim);
            if victim == slot {
                return 0;
            }
        }
        self.running
            .extend((tokens > 0 && !is_running).then_some(slot));
        tokens
    }

    /// A request that it has preempted, which the policy must queue again.
    pub fn take_preempted(&mut self) -> Option<Slot> {
        self.preempted.pop()
    }

    fn continue_where(&mut self, step: &mut Step<'_>, wanted: impl Fn(Status) -> bool) {
        let mut index = 0;
        loop {
            let affordable = self.running.len().min(index + self.room(step) as usize);
            index += step.schedule_decodes(self.running.get(index..affordable).unwrap_or_default());
            let Some(&slot) = self.running.get(index) else {
                break;
            };
            if wanted(step[slot].status) {
                self.run(step, slot, u32::MAX);
            }
            index += 1;
        }
    }
}
