//! The model's side of a step: which tokens come out, and what clients see of them.

use crate::acceptance::{Acceptance, Draws};
use crate::{Emitted, Nanos, Outcome, RequestId, RunResult, Scheduled, Slot, Totals, Workload};

/// What only the simulator knows of an open request.
#[derive(Debug, Clone, Copy)]
pub(super) struct Client {
    pub id: RequestId,
    /// The tokens that it will have received when it ends by itself.
    pub output_len: u32,
    /// Those still to come.
    pub left: u32,
    /// How often its drafts were verified.
    pub verified: u32,
    /// When it last got a token, or `NEVER`.
    pub last_token: Nanos,
    /// When it gives up, or `NEVER`.
    pub deadline: Nanos,
    pub open: bool,
}

/// The tokens that one request got from a step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sample {
    /// One, and the accepted drafts, cut where the answer ends.
    pub tokens: u32,
    /// Whether the last of them ends the answer: it is a stop token, or reaches a limit.
    pub ends: bool,
}

/// Stands for the model in [`Scheduler::update`](crate::Scheduler::update), and streams what it
/// samples to the clients. A scheduler learns where an answer ends only by reaching it.
#[derive(Debug)]
pub struct Sampler<'a> {
    pub(super) clients: &'a mut [Client],
    pub(super) workload: &'a Workload,
    pub(super) result: &'a mut RunResult,
    pub(super) totals: &'a mut Totals,
    pub(super) ended: &'a mut Vec<(Slot, Outcome)>,
    pub(super) emitted: Option<&'a mut Vec<Emitted>>,
    pub(super) now: Nanos,
    /// The time of the previous update that had tokens.
    pub(super) previous: Nanos,
    /// The clients whose previous token came then. Their equal gaps are counted once.
    pub(super) in_step: u64,
    pub(super) any: bool,
    pub(super) rank: u32,
    pub(super) seed: u64,
    pub(super) acceptance: &'a Acceptance,
}

impl Sampler<'_> {
    /// The time.
    #[inline]
    pub fn now(&self) -> Nanos {
        self.now
    }

    /// Names the rank whose results follow.
    pub fn set_rank(&mut self, rank: u32) {
        self.rank = rank;
    }

    /// Samples for an entry that reached its last known token, and sends the tokens.
    #[inline(always)]
    pub fn sample(&mut self, entry: &Scheduled) -> Sample {
        let tokens = if entry.drafts > 0 {
            self.verify(entry)
        } else {
            1
        };
        let client = &mut self.clients[entry.slot.index()];
        client.left -= tokens;
        let ends = client.left == 0;
        let last_token = std::mem::replace(&mut client.last_token, self.now);
        if last_token == self.previous {
            self.in_step += 1;
        } else {
            self.note_gap(entry.id, last_token);
        }
        if let Some(emitted) = &mut self.emitted {
            let gap = (last_token != Nanos::NEVER).then(|| self.now - last_token);
            emitted.push(Emitted {
                id: entry.id,
                rank: self.rank,
                tokens,
                gap,
            });
        }
        Sample { tokens, ends }
    }

    /// Sends tokens to so many [grouped](crate::fast_forward::GroupedDecodes) requests. Their previous ones came at
    /// `last_token`, or else in the latest result that had any.
    #[inline]
    pub(crate) fn sample_unlisted(&mut self, requests: u32, last_token: Option<Nanos>) {
        match last_token {
            Some(time) if requests > 0 => {
                self.any = true;
                self.result
                    .gaps_from(time)
                    .add(self.now - time, requests.into());
            }
            _ => self.in_step += u64::from(requests),
        }
    }

    /// The time of the latest result that had any tokens.
    pub(crate) fn previous(&self) -> Nanos {
        self.previous
    }

    /// How often a request's drafts have been verified.
    pub(crate) fn verified(&self, slot: Slot) -> u32 {
        self.clients[slot.index()].verified
    }

    /// Reports that a request has ended.
    pub fn finish(&mut self, slot: Slot, outcome: Outcome) {
        self.ended.push((slot, outcome));
    }

    #[inline(never)]
    fn note_gap(&mut self, id: RequestId, last_token: Nanos) {
        self.any = true;
        if last_token == Nanos::NEVER {
            self.result.records[id as usize].first_token = self.now;
        } else {
            self.result
                .gaps_from(last_token)
                .add(self.now - last_token, 1);
        }
    }

    /// The tokens that an entry with drafts yields.
    fn verify(&mut self, entry: &Scheduled) -> u32 {
        if entry.phase.is_admission() {
            return 1;
        }
        let client = &mut self.clients[entry.slot.index()];
        let (round, drafts) = (client.verified, u32::from(entry.drafts));
        client.verified += 1;
        let accepted = match self.workload.scripted_acceptance(entry.id) {
            Some(cycle) => cycle[round as usize % cycle.len()],
            None => self
                .acceptance
                .accepted(Draws::new(self.seed, entry.id), round),
        };
        let accepted = accepted.min(drafts);
        self.totals.drafts += u64::from(drafts);
        self.totals.accepted_drafts += u64::from(accepted);
        (1 + accepted).min(client.left)
    }
}
