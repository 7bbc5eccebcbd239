//! The micro-batch scheduler: the token budget, and cutting chunks.

use dryserve_sim::{Slot, Status, Step};

use super::rank::Rules;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Chunking {
    /// Each prompt in turn takes all that it can.
    FirstCome,
    /// Prompts take one unit each, in rounds.
    EqualProgress,
}

/// A context request's part of the batch.
#[derive(Debug, Clone, Copy)]
pub struct ContextChunk {
    pub slot: Slot,
    /// The budget that the rest of its context would take.
    pub cost: u32,
    /// The budget that it gets.
    pub tokens: u32,
}

#[derive(Debug, Default)]
pub struct MicroBatch {
    pub contexts: Vec<ContextChunk>,
    pub generations: Vec<Slot>,
    /// A request that can never run, being over the whole budget with chunking off.
    pub too_long: Option<Slot>,
}

impl MicroBatch {
    pub fn run(&mut self, rules: &Rules, accepted: &[Slot], step: &mut Step<'_>) {
        self.contexts.clear();
        self.generations.clear();
        // Nearly all generate one token, and those come first.
        let takes_one = |slot: &&Slot| {
            step[**slot].status == Status::Decoding && rules.decode_tokens(&step[**slot]) == 1
        };
        let leading = accepted
            .iter()
            .take_while(takes_one)
            .count()
            .min(rules.max_num_tokens as usize);
        self.generations.extend_from_slice(&accepted[..leading]);
        let mut room = rules.max_num_tokens - leading as u32;
        for &slot in &accepted[leading..] {
            let sequence = &step[slot];
            if sequence.status == Status::Decoding {
                let tokens = rules.decode_tokens(sequence);
                let Some(left) = room.checked_sub(tokens) else {
                    break;
                };
                if tokens > 0 {
                    self.generations.push(slot);
                }
                room = left;
                continue;
            }
            // Before 2026 the whole prompt is budgeted, whatever is cached.
            let cost = if rules.is_2026 {
                step.runnable_tokens(slot)
            } else {
                sequence.pending()
            };
            if rules.chunking.is_none() {
                self.too_long = (cost > rules.max_num_tokens).then_some(slot);
                let Some(left) = room.checked_sub(cost) else {
                    break;
                };
                room = left;
            }
            self.contexts.push(ContextChunk {
                slot,
                cost,
                tokens: cost,
            });
        }
        let wanted: u64 = self
            .contexts
            .iter()
            .map(|context| u64::from(context.cost))
            .sum();
        match rules.chunking.filter(|_| wanted > room.into()) {
            Some(Chunking::FirstCome) => self.first_come(room, rules.chunk_unit),
            Some(Chunking::EqualProgress) => self.equal_progress(room, rules.chunk_unit),
            None => return,
        }
        self.contexts.retain(|context| context.tokens > 0);
    }

    fn first_come(&mut self, mut room: u32, unit: u32) {
        for context in &mut self.contexts {
            context.tokens = if context.cost <= room {
                context.cost
            } else {
                room / unit * unit
            };
            room -= context.tokens;
        }
    }

    fn equal_progress(&mut self, mut room: u32, unit: u32) {
        self.contexts
            .iter_mut()
            .for_each(|context| context.tokens = 0);
        loop {
            let before = room;
            for context in &mut self.contexts {
                let offer = unit.min(context.cost - context.tokens);
                if offer <= room {
                    (context.tokens, room) = (context.tokens + offer, room - offer);
                }
            }
            if room == 0 || room == before {
                return;
            }
        }
    }
}
