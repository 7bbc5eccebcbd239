//! How requests join a replica and leave it.

use std::cmp::Reverse;

use super::handoff::Role;
use super::replica::Replica;
use super::sampler::Client;
use super::{Clock, Run};
use crate::acceptance::Draws;
use crate::scheduler::Fate;
use crate::{
    Arrival, CatchUp, FrontEnd, Nanos, NewRequest, Outcome, PagesAside, Rejection, Request,
    RequestId, Slot,
};

/// A request on its way to a replica's scheduler.
#[derive(Debug, Clone, Copy)]
pub struct Incoming {
    pub at: Nanos,
    pub id: RequestId,
    /// The pages that its KV is being sent to.
    pub pages: Option<PagesAside>,
}

/// How long a request's output is, and may be.
pub(super) struct OutputLimits {
    /// The tokens that it will really get.
    output_len: u32,
    /// The most that its scheduler can give it.
    room: u32,
}

impl Replica<'_> {
    /// Passes a request that was sent at `now` through the front end.
    pub fn receive(&mut self, id: RequestId, request: &Request, now: Nanos) {
        self.front_end_free = self.front_end_free.max(now) + self.front_end(request).intake;
        self.inbox.push_back(Incoming {
            at: self.front_end_free,
            id,
            pages: None,
        });
        self.load.requests += 1;
    }

    /// When the next arrival, abort or other news is due.
    #[inline]
    pub(super) fn next_input(&self) -> Nanos {
        let next = self
            .inbox
            .front()
            .map_or(Nanos::NEVER, |incoming| incoming.at)
            .min(self.news);
        self.deadlines
            .peek()
            .map_or(next, |Reverse((time, ..))| next.min(*time))
    }

    /// Applies the arrivals that are due, then the aborts.
    pub(super) fn take_inputs(&mut self, run: &mut Run<'_>) {
        while let Some(&Incoming { id, pages, .. }) = self
            .inbox
            .front()
            .filter(|incoming| incoming.at <= self.now)
        {
            self.inbox.pop_front();
            pages
                .into_iter()
                .for_each(|pages| self.engine.scheduler.give_back(pages));
            if let Err(reason) = self.add(id, run) {
                self.record_end(id, Outcome::Rejected(reason), run);
            }
        }
        while let Some(&Reverse((_, id, slot))) = self
            .deadlines
            .peek()
            .filter(|Reverse((time, ..))| *time <= self.now)
        {
            self.deadlines.pop();
            let client = &self.clients[slot.index()];
            if client.id == id && client.open {
                self.take_credit(slot);
                self.engine.scheduler.abort(slot);
                self.close(slot, Outcome::Abort, run);
            }
        }
    }

    /// Brings a client up to date with what its request has had while it was grouped.
    #[inline]
    pub(super) fn credit(&mut self, credit: CatchUp) {
        let client = &mut self.clients[credit.slot.index()];
        let left = client.output_len - credit.generated;
        if let Some(speculation) = self.engine.facts.speculation {
            let rounds = credit.verified - client.verified;
            self.totals.drafts += u64::from(rounds) * u64::from(speculation.tokens);
            self.totals.accepted_drafts += u64::from(client.left - left - rounds);
        }
        (client.left, client.verified) = (left, credit.verified);
        client.last_token = credit.last_token.unwrap_or(self.last_tokens);
    }

    /// The same for a request that is about to go, if it is grouped.
    pub(super) fn take_credit(&mut self, slot: Slot) {
        if let Some(credit) = self
            .engine
            .scheduler
            .fast_forward()
            .and_then(|scheduler| scheduler.ungroup(slot))
        {
            self.credit(credit);
        }
    }

    /// Gives a request its outcome.
    pub(super) fn close(&mut self, slot: Slot, outcome: Outcome, run: &mut Run<'_>) {
        let client = &mut self.clients[slot.index()];
        client.open = false;
        let (id, late) = (client.id, client.deadline < self.now);
        let output_tokens = client.output_len - client.left;
        let is_cut_short = client.left > 0;
        self.closed_slots.push_back((self.passes, slot));
        self.handoffs.admitted(id);
        let outcome = match outcome {
            _ if late => Outcome::Abort,
            // A scheduler that ends an output early has not completed it.
            Outcome::Stop | Outcome::Length if is_cut_short => Outcome::Dropped,
            _ => outcome,
        };
        match self.role {
            Role::Prefill if outcome.is_completed() => return self.hand_off(id, run),
            Role::Prefill => {}
            _ => run.result.records[id as usize].output_tokens = output_tokens,
        }
        self.record_end(id, outcome, run);
    }

    /// The requests that it was given and has not finished.
    pub(super) fn open_requests(&self) -> Vec<RequestId> {
        let taken_in = self
            .clients
            .iter()
            .filter(|client| client.open)
            .map(|client| client.id);
        taken_in
            .chain(self.inbox.iter().map(|incoming| incoming.id))
            .chain(self.handoffs.offered())
            .collect()
    }

    fn add(&mut self, id: RequestId, run: &mut Run<'_>) -> Result<(), Rejection> {
        let (workload, sent) = (run.workload, run.result.records[id as usize].sent);
        let mut request = &workload.requests[id as usize];
        let first_token_only = Request {
            output_len: 1,
            max_tokens: 1,
            max_tokens_is_assumed: false,
            ..*request
        };
        if self.role == Role::Prefill {
            request = &first_token_only;
        }
        let OutputLimits { output_len, room } = self.output_limits(request)?;
        let output_limit = request.max_tokens.clamp(1, room);
        let is_hidden =
            request.max_tokens_is_assumed && !self.engine.contract.sees_assumed_max_tokens;
        let max_tokens = if is_hidden {
            run.longest_assumed_max_tokens.clamp(1, room)
        } else {
            output_limit
        };
        let class = &workload.classes[usize::from(request.class)];
        let scripted = workload.scripts.get(&id).and_then(|script| script.abort_at);
        let deadline = scripted
            .or(class.timeout.map(|timeout| sent + timeout))
            .unwrap_or(Nanos::NEVER);
        let client = Client {
            id,
            output_len,
            left: output_len,
            verified: 0,
            last_token: Nanos::NEVER,
            deadline,
            open: true,
        };
        let slot = self.place(client);
        if deadline != Nanos::NEVER {
            self.deadlines.push(Reverse((deadline, id, slot)));
        }
        self.path.trace(&workload.corpus, request.answer);
        let (prompt_len, path) = (request.prompt_len, &self.path);
        // A decode replica computes the prompt's last token again, for its logits.
        let received_tokens = if self.role == Role::Decode {
            prompt_len - 1
        } else {
            0
        };
        self.handoffs
            .unadmitted
            .extend((self.role == Role::Decode).then_some(id));
        let is_scripted =
            self.engine.facts.speculation.is_some() && workload.scripted_acceptance(id).is_some();
        let fate = Fate {
            tokens: if is_scripted {
                0
            } else {
                prompt_len + output_len
            },
            // A request comes back to the prefill pool if its decode replica is lost.
            shared_tokens: if self.role == Role::Prefill {
                u32::MAX
            } else {
                run.sharing.shared_tokens(path)
            },
            draws: Draws::new(run.seed, id),
        };
        self.engine.scheduler.add(&NewRequest {
            id,
            slot,
            sent,
            prompt_len,
            max_tokens,
            received_tokens,
            path,
            class,
            output_limit,
            fate,
        });
        run.observe(|observer| {
            observer.on_arrival(&Arrival {
                replica: self.load.replica,
                at: self.now,
                id,
                request,
            })
        });
        Ok(())
    }

    /// The limits of a request's output, or why it cannot be served.
    pub(super) fn output_limits(&self, request: &Request) -> Result<OutputLimits, Rejection> {
        if request.prompt_len == 0 {
            return Err(Rejection::EmptyPrompt);
        }
        let context_room = self
            .engine
            .facts
            .max_model_len
            .saturating_sub(request.prompt_len);
        if context_room == 0 {
            return Err(Rejection::ContextLimit);
        }
        let output_len = request
            .output_len
            .min(request.max_tokens)
            .min(context_room)
            .max(1);
        match self.engine.scheduler.output_room(request.prompt_len) {
            Ok(room) if output_len <= room => Ok(OutputLimits { output_len, room }),
            Err(reason @ (Rejection::TokenBudget | Rejection::QueueFull | Rejection::Policy)) => {
                Err(reason)
            }
            _ => {
                // Engines round a prompt up to whole pages, and keep a page and a token spare.
                let spare_tokens = 2 * self.engine.facts.page_size + 1;
                let cache_room = self.engine.scheduler.cache_room(request.prompt_len);
                let fits = output_len + spare_tokens <= cache_room;
                Err(if fits {
                    Rejection::Policy
                } else {
                    Rejection::KvPool
                })
            }
        }
    }

    /// Finds a slot that no batch in flight refers to.
    fn place(&mut self, client: Client) -> Slot {
        let applied = self.passes - self.in_flight.len() as u64;
        if let Some(&(_, slot)) = self
            .closed_slots
            .front()
            .filter(|(passes, _)| *passes <= applied)
        {
            self.closed_slots.pop_front();
            self.clients[slot.index()] = client;
            return slot;
        }
        self.clients.push(client);
        Slot(self.clients.len() as u32 - 1)
    }

    pub(super) fn record_end(&mut self, id: RequestId, outcome: Outcome, run: &mut Run<'_>) {
        let delivery = self.front_end(&run.workload.requests[id as usize]).delivery;
        let record = &mut run.result.records[id as usize];
        (record.end, record.outcome) = (self.now + delivery, outcome);
        if record.output_tokens > 0 {
            record.first_token += delivery;
        }
        let record = *record;
        (self.load.requests, self.last_end) = (self.load.requests - 1, record.end);
        run.senders.ended(id, record.end);
        run.observe(|observer| observer.on_finish(id, &record));
        run.must_yield |= run.has_feedback
            || run
                .observers
                .iter()
                .any(|observer| observer.wants_to_stop());
    }

    fn front_end(&self, request: &Request) -> FrontEnd {
        match self.engine.clock {
            Clock::Priced(cost) => cost.front_end(request.prompt_len),
            Clock::Steps => FrontEnd::default(),
        }
    }
}
