//! The operations from which a policy builds a batch.

use std::ops::Index;

use super::{RankLoad, Sequence, Status};
use crate::fast_forward::group::Cruise;
use crate::kv::{BlockCache, Due, HostTier, KvCache, NoRoom, RadixCache};
use crate::{
    EngineFacts, Fault, Invariant, KvCopy, Nanos, Outcome, Pass, Path, Phase, Scheduled,
    SchedulerOutput, Slot,
};

/// The facts of an engine that progress depends on.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Rules {
    pub overlap: bool,
    pub max_model_len: u32,
    pub drafts: u8,
}

impl Rules {
    pub fn new(facts: &EngineFacts) -> Self {
        let drafts = facts.drafts().min(u8::MAX.into()) as u8;
        Self {
            overlap: facts.overlap,
            max_model_len: facts.max_model_len,
            drafts,
        }
    }

    /// The tokens of a plain decode: the last that was sampled, and all the drafts.
    #[inline]
    pub fn decode_tokens(self) -> u32 {
        1 + u32::from(self.drafts)
    }
}

/// The leading tokens that a waiting request need not compute.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Hit {
    /// Those in the rank's prefix cache.
    pub cached: u32,
    /// Those after them that are copied in from host memory or a prefill replica. They need pages.
    pub copied: u32,
}

/// One rank's batch, while it is being built. Each operation succeeds whole or changes nothing.
///
/// Index it with a [`Slot`] to read a request's [`Sequence`].
#[derive(Debug)]
pub struct Step<'a, C = BlockCache> {
    pub(crate) sequences: &'a mut [Sequence],
    pub(crate) cache: &'a mut C,
    pub(crate) host: Option<&'a mut HostTier>,
    pub(crate) paths: &'a [Path],
    pub(crate) cruise: &'a mut Cruise,
    pub(crate) load: &'a mut RankLoad,
    pub(crate) output: &'a mut SchedulerOutput,
    pub(crate) pass: &'a mut Pass,
    pub(crate) rules: Rules,

    pub(crate) number: u32,
    pub(crate) context_allowed: bool,
}

impl<C> Index<Slot> for Step<'_, C> {
    type Output = Sequence;

    #[inline]
    fn index(&self, slot: Slot) -> &Sequence {
        &self.sequences[slot.index()]
    }
}

impl<C: KvCache> Step<'_, C> {
    /// The time.
    pub fn now(&self) -> Nanos {
        self.pass.now
    }

    /// The batch so far.
    pub fn batch(&self) -> &SchedulerOutput {
        self.output
    }

    /// The rank's KV cache.
    pub fn cache(&self) -> &C {
        self.cache
    }

    /// A request and the cache together, for the operations of one kind of cache.
    pub fn with_cache(&mut self, slot: Slot) -> (&Sequence, &mut C) {
        (&self.sequences[slot.index()], self.cache)
    }

    /// The rank's unfinished requests.
    pub fn load(&self) -> RankLoad {
        *self.load
    }

    /// Whether the [`Coordinator`](crate::Coordinator) lets context requests run in this pass.
    pub fn context_allowed(&self) -> bool {
        self.context_allowed
    }

    /// Looks up the prefix of a waiting request. At least one token is left to compute.
    pub fn lookup(&mut self, slot: Slot) -> Hit {
        let sequence = &self.sequences[slot.index()];
        let cached = self.cache.lookup(sequence);
        let in_host = self.host.as_mut().map_or(0, |host| {
            host.lookup(&self.paths[slot.index()], sequence.tokens() - 1)
        });
        Hit {
            cached,
            copied: in_host.max(sequence.received).saturating_sub(cached),
        }
    }

    /// The most tokens that a request could run now.
    ///
    /// For a waiting request this looks up the prefix cache, and is at least 1. For a running one
    /// it is 0 if a batch in flight must return first, or is sure to finish it.
    #[inline]
    pub fn runnable_tokens(&mut self, slot: Slot) -> u32 {
        let sequence = &self.sequences[slot.index()];
        if !sequence.status.is_running() {
            let (tokens, hit) = (sequence.tokens(), self.lookup(slot));
            tokens - hit.cached - hit.copied
        } else if sequence.is_ending() {
            0
        } else {
            self.pending_tokens(slot)
        }
    }

    /// Like [`runnable_tokens`](Self::runnable_tokens) for a running request, in an engine that
    /// does not foresee an end by length.
    #[inline]
    pub fn pending_tokens(&self, slot: Slot) -> u32 {
        self[slot]
            .pending()
            .min((self.rules.max_model_len - 1).saturating_sub(self[slot].computed))
    }

    /// Puts a request's next `tokens` in the batch, and takes the pages that they need.
    ///
    /// A waiting request is admitted, and starts after its prefix-cache hit. Under speculation,
    /// tokens past its last known one are dummy drafts.
    #[inline]
    pub fn schedule(&mut self, slot: Slot, tokens: u32) -> Result<(), NoRoom> {
        self.land(slot);
        let sequence = &mut self.sequences[slot.index()];
        let phase = match sequence.status {
            Status::Decoding => Phase::Decode,
            Status::Prefilling => Phase::Chunk,
            _ => return self.admit(slot, tokens),
        };
        if tokens == 0 || tokens > sequence.pending() || sequence.pass == self.number {
            return self.refuse(slot, tokens);
        }
        sequence.grow(tokens, self.cache)?;
        let entry = sequence.run(tokens, phase, self.rules, self.number);
        self.push(entry);
        Ok(())
    }

    /// Takes a request back out of the batch, and returns its tokens (0 if it was not there).
    /// One that was admitted in this step waits again; any other keeps its pages.
    pub fn unschedule(&mut self, slot: Slot) -> u32 {
        self.land(slot);
        let sequence = &mut self.sequences[slot.index()];
        if sequence.pass != self.number {
            return 0;
        }
        let scheduled = &mut self.output.scheduled;
        let Some(index) = scheduled.iter().rposition(|entry| entry.slot == slot) else {
            return 0;
        };
        let entry = scheduled.remove(index);
        self.output.total_num_scheduled_tokens -= entry.tokens;
        sequence.computed -= entry.tokens;
        sequence.in_flight -= entry.tokens;
        if entry.samples && self.rules.overlap {
            sequence.promised -= 1 + u32::from(entry.drafts);
        }
        (sequence.drafts, sequence.pass, sequence.due) = (entry.drafts, 0, Due::default());
        self.output.copies.retain(|copy| copy.id != entry.id);
        self.cache.withdraw(sequence);
        match entry.phase {
            Phase::New => self.release(slot, Status::New),
            Phase::Resumed => self.release(slot, Status::Preempted),
            Phase::Chunk => sequence.status = Status::Prefilling,
            Phase::Decode => {}
        }
        entry.tokens
    }

    /// Takes away a running request's pages, and its place in the batch if it has one. It keeps
    /// its output, and computes everything again when it is next scheduled.
    pub fn preempt(&mut self, slot: Slot) {
        let id = self[slot].id;
        if !self[slot].status.is_running() {
            return self.fault(
                Invariant::PreemptRunning,
                format!("request {id} is preempted, but holds no pages"),
            );
        }
        self.unschedule(slot);
        if self[slot].status.is_running() {
            self.release(slot, Status::Preempted);
            self.output.preempted_req_ids.push(id);
        }
    }

    /// Gives up on a request, which the policy must drop from its own queues.
    ///
    /// The request ends as [`Outcome::Dropped`], unless `outcome` is a rejection for the token
    /// budget, a full queue or the policy's own rule.
    pub fn drop_request(&mut self, slot: Slot, outcome: Outcome) {
        self.unschedule(slot);
        let sequence = &mut self.sequences[slot.index()];
        if sequence.status != Status::Finished {
            self.load.end(sequence, self.cache);
            self.output.finished_req_ids.push(sequence.id);
            self.pass.dropped.push((slot, outcome));
            self.unpin_offloads(slot);
        }
    }

    /// For an engine with no KV cache: makes a running request compute all its tokens again.
    pub fn recompute(&mut self, slot: Slot) {
        let sequence = &mut self.sequences[slot.index()];
        if sequence.status.is_running() && sequence.in_flight == 0 {
            (sequence.computed, sequence.status) = (0, Status::Prefilling);
        }
    }

    /// Pads every context chunk of the batch to `width` tokens.
    pub fn pad_rows(&mut self, width: u32) {
        self.output.row_width = width;
    }

    /// Asks for another pass at `time`, should this batch be empty and nothing arrive before.
    pub fn wake_at(&mut self, time: Nanos) {
        self.pass.wake_at = Some(self.pass.wake_at.map_or(time, |other| other.min(time)));
    }

    fn admit(&mut self, slot: Slot, tokens: u32) -> Result<(), NoRoom> {
        let phase = match self[slot].status {
            Status::New => Phase::New,
            Status::Preempted => Phase::Resumed,
            _ => return self.refuse(slot, tokens),
        };
        let hit = self.lookup(slot);
        let (sequence, start) = (&mut self.sequences[slot.index()], hit.cached + hit.copied);
        if tokens == 0 || tokens > sequence.tokens() - start + u32::from(self.rules.drafts) {
            return self.refuse(slot, tokens);
        }
        sequence.due = self.cache.admit(sequence, start, tokens)?;
        let from_host = std::mem::take(&mut sequence.received) < start;
        self.output
            .copies
            .extend((hit.copied > 0).then_some(KvCopy {
                id: sequence.id,
                tokens: hit.copied,
                from_host,
            }));
        (sequence.computed, sequence.drafts) = (start, self.rules.drafts);
        self.load.running += 1;
        let entry = sequence.run(tokens, phase, self.rules, self.number);
        self.push(entry);
        Ok(())
    }

    #[inline]
    fn push(&mut self, entry: Scheduled) {
        let total = &mut self.output.total_num_scheduled_tokens;
        *total = total.saturating_add(entry.tokens);
        self.output.scheduled.push(entry);
    }

    fn release(&mut self, slot: Slot, status: Status) {
        let sequence = &mut self.sequences[slot.index()];
        self.cache.release(sequence);
        sequence.reset(status);
        self.load.running -= 1;
        self.unpin_offloads(slot);
    }

    /// Writes the pages that the finished batch fills to a host tier that pins them.
    #[inline]
    pub(crate) fn pin_offloads(&mut self) {
        if let Some(host) = self.host.as_mut().filter(|host| host.pins()) {
            let pin = |entry: &Scheduled| host.pin(entry, &self.paths[entry.slot.index()]);
            let scanned = self
                .output
                .scheduled
                .iter()
                .map(pin)
                .fold(0, u32::saturating_add);
            self.output.scanned_host_pages = scanned;
        }
    }

    fn unpin_offloads(&mut self, slot: Slot) {
        if let Some(host) = &mut self.host {
            host.unpin(slot, &self.paths[slot.index()]);
        }
    }

    /// Reports why a call to `schedule` was illegal.
    #[cold]
    fn refuse(&mut self, slot: Slot, tokens: u32) -> Result<(), NoRoom> {
        let sequence = self[slot];
        let (invariant, reason) = if sequence.status == Status::Finished {
            (Invariant::LiveRequest, "after it has ended".to_owned())
        } else if sequence.pass == self.number {
            (Invariant::OneEntry, "twice in one batch".to_owned())
        } else if tokens == 0 {
            (Invariant::NoZeroTokens, "with no tokens".to_owned())
        } else {
            let left = if sequence.status.is_running() {
                sequence.pending()
            } else {
                self.runnable_tokens(slot)
            };
            (
                Invariant::KnownTokens,
                format!("with {tokens} tokens, but has only {left} left to compute"),
            )
        };
        self.fault(
            invariant,
            format!("request {} is scheduled {reason}", sequence.id),
        );
        Ok(())
    }

    /// Ends the run with a violation, unless this pass has one already.
    #[cold]
    pub fn fault(&mut self, invariant: Invariant, explanation: String) {
        self.pass.fault.get_or_insert(Fault {
            invariant,
            explanation,
        });
    }
}

impl Step<'_, RadixCache> {
    /// See [`RadixCache::set_lock`].
    pub fn set_lock(&mut self, slot: Slot, locked: bool) {
        self.cache.set_lock(slot, locked);
    }

    /// See [`RadixCache::make_room`].
    #[inline]
    pub fn make_room(&mut self, tokens: u32) {
        self.cache.make_room(tokens);
    }
}

impl RankLoad {
    /// Ends one of the rank's requests, and releases its pages.
    pub(crate) fn end(&mut self, sequence: &mut Sequence, cache: &mut impl KvCache) {
        if sequence.status.is_running() {
            cache.retire(sequence);
            self.running -= 1;
        }
        self.requests -= 1;
        self.prompt_tokens -= u64::from(sequence.prompt_len);
        sequence.reset(Status::Finished);
    }
}
