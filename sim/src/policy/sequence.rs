//! One request's progress.

use super::step::Rules;
use crate::kv::{Due, KvCache, NoRoom};
use crate::{Nanos, NewRequest, Phase, RequestId, Scheduled, Slot};

/// Where a request is in its life.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    /// It has not run yet.
    New,
    /// It lost its pages, and must compute its prompt and output again.
    Preempted,
    /// It holds pages, and part of its context is not yet scheduled.
    Prefilling,
    /// All its context is scheduled.
    Decoding,
    /// It has ended.
    Finished,
}

impl Status {
    /// Whether the request holds pages.
    #[inline]
    pub fn is_running(self) -> bool {
        matches!(self, Self::Prefilling | Self::Decoding)
    }
}

/// All that a policy may know of a request. Its true output length is not here.
#[derive(Debug, Clone, Copy)]
pub struct Sequence {
    /// Its id.
    pub id: RequestId,
    /// Its handle.
    pub slot: Slot,
    /// Its prompt's tokens.
    pub prompt_len: u32,
    /// The output limit that it declared, or the load's longest if its own was only
    /// [assumed](crate::Request::max_tokens_is_assumed).
    pub max_tokens: u32,
    /// Output tokens delivered so far.
    pub generated: u32,
    /// Tokens that are in the KV cache or scheduled to be.
    pub computed: u32,
    /// The part of `computed` that is in batches whose results are not yet applied.
    pub in_flight: u32,
    /// Output tokens expected from those batches (vLLM's placeholders). Without overlap it is 0.
    pub promised: u32,
    /// Draft tokens that wait for verification.
    pub drafts: u8,
    /// Where it is in its life.
    pub status: Status,
    /// Who pays for it.
    pub tenant: u16,
    /// Lower is more urgent.
    pub priority: i32,
    /// Its place in the order of arrival at this replica.
    pub order: u32,
    /// When its client sent it.
    pub sent: Nanos,
    /// When its first token came, or [`Nanos::NEVER`].
    pub first_token: Nanos,
    /// The time to first token that it should meet, or [`Nanos::NEVER`].
    pub ttft_target: Nanos,
    /// The time per output token that it should meet, or [`Nanos::NEVER`].
    pub tpot_target: Nanos,
    pub(crate) epoch: u8,
    /// Its rank, once it has one.
    pub(crate) rank: Option<u16>,
    /// The pass that last scheduled it.
    pub(crate) pass: u32,
    pub(crate) due: Due,
    /// The output tokens at which it ends by length, context limit aside.
    output_limit: u32,
    /// The tokens at which it ends by length.
    pub(crate) limit: u32,
    /// The leading tokens whose KV a prefill replica has sent, until it is admitted.
    pub(crate) received: u32,
    /// How often its drafts have been verified, or 0 if not since its admission.
    pub(crate) verified: u32,
}

impl Sequence {
    pub(crate) fn new(request: &NewRequest<'_>, order: u32, max_model_len: u32) -> Self {
        Self {
            id: request.id,
            slot: request.slot,
            prompt_len: request.prompt_len,
            max_tokens: request.max_tokens,
            generated: 0,
            computed: 0,
            in_flight: 0,
            promised: 0,
            drafts: 0,
            status: Status::New,
            tenant: request.class.tenant,
            priority: request.class.priority,
            order,
            sent: request.sent,
            first_token: Nanos::NEVER,
            ttft_target: request.class.ttft_target.unwrap_or(Nanos::NEVER),
            tpot_target: request.class.tpot_target.unwrap_or(Nanos::NEVER),
            epoch: 0,
            rank: None,
            pass: 0,
            due: Due::default(),
            output_limit: request.output_limit,
            limit: (request.prompt_len + request.output_limit).min(max_model_len),
            received: request.received_tokens,
            verified: 0,
        }
    }

    /// Its prompt and its output so far.
    #[inline]
    pub fn tokens(&self) -> u32 {
        self.prompt_len + self.generated
    }

    /// Tokens that are known, promised or drafted, and not yet scheduled.
    #[inline]
    pub fn pending(&self) -> u32 {
        (self.tokens() + self.promised + u32::from(self.drafts)).saturating_sub(self.computed)
    }

    /// Output tokens that its limit still allows.
    #[inline]
    pub fn remaining(&self) -> u32 {
        self.max_tokens - self.generated
    }

    /// Whether a batch in flight is sure to bring it to its limit.
    #[inline]
    pub fn is_ending(&self) -> bool {
        self.promised > 0 && self.generated + 1 >= self.output_limit
    }

    /// Asks the cache for what its next `tokens` need, if the cache wants to hear of them.
    #[inline(always)]
    pub(crate) fn grow(&mut self, tokens: u32, cache: &mut impl KvCache) -> Result<(), NoRoom> {
        let end = self.computed + tokens;
        if (end >= self.due.grow) | (end.min(self.tokens()) >= self.due.publish) {
            self.due = cache.grow(self, tokens)?;
        }
        Ok(())
    }

    /// Books its next `tokens` in pass `number`, and returns its entry in the batch.
    #[inline(always)]
    pub(crate) fn run(
        &mut self,
        tokens: u32,
        phase: Phase,
        rules: Rules,
        number: u32,
    ) -> Scheduled {
        let (end, known) = (self.computed + tokens, self.tokens() + self.promised);
        let drafts = end.checked_sub(known).map(|drafts| drafts as u8);
        self.book(tokens, drafts, phase, rules, number)
    }

    /// The same, given the `drafts` among the tokens, or `None` if they end short of the last known.
    #[inline(always)]
    pub(crate) fn book(
        &mut self,
        tokens: u32,
        drafts: Option<u8>,
        phase: Phase,
        rules: Rules,
        number: u32,
    ) -> Scheduled {
        let (start, samples, drafts) = (self.computed, drafts.is_some(), drafts.unwrap_or(0));
        self.computed += tokens;
        self.in_flight += tokens;
        self.status = if samples {
            Status::Decoding
        } else {
            Status::Prefilling
        };
        (self.drafts, self.pass) = (0, number);
        if samples && rules.overlap {
            self.promised += 1 + u32::from(drafts);
            self.drafts = rules.drafts;
        }
        let Self {
            id, slot, epoch, ..
        } = *self;
        Scheduled {
            id,
            slot,
            num_computed_tokens: start,
            tokens,
            drafts,
            phase,
            samples,
            epoch,
        }
    }

    /// Tells the cache of the tokens that a result has confirmed, if it wants to hear of them.
    #[inline(always)]
    pub(crate) fn confirm(&mut self, cache: &mut impl KvCache) {
        if self.computed - self.in_flight >= self.due.publish {
            self.due = cache.confirm(self);
        }
    }

    /// Whether all that it has to do is decode one token and its drafts, short of its limit.
    #[inline]
    pub(crate) fn is_plain_decode(&self, rules: Rules) -> bool {
        self.computed + 1 == self.tokens() + self.promised
            && self.computed + rules.decode_tokens() < self.limit
            && self.status == Status::Decoding
            && (rules.drafts == 0 || self.drafts == rules.drafts)
    }

    /// Makes it ready for a plain decode at `position`, with the one before perhaps `in_flight`.
    #[inline]
    pub(crate) fn move_to(&mut self, position: u32, in_flight: bool, rules: Rules) {
        let in_flight = u32::from(in_flight) * rules.decode_tokens();
        (self.computed, self.in_flight, self.promised) = (position, in_flight, in_flight);
        self.generated = position - in_flight + 1 - self.prompt_len;
    }

    /// Moves on by `passes` plain decodes and as many results. Their pages must be free.
    #[inline(always)]
    pub(crate) fn repeat(&mut self, passes: u32, cache: &mut impl KvCache) {
        // The cache sees the last one as it would have: with all the others applied.
        (self.computed, self.generated) = (self.computed + passes - 1, self.generated + passes - 1);
        self.grow(1, cache).expect("the pages were counted");
        (self.computed, self.generated) = (self.computed + 1, self.generated + 1);
    }

    /// Forgets its KV, so that results in flight are seen to be out of date.
    pub(crate) fn reset(&mut self, status: Status) {
        (self.computed, self.in_flight, self.promised, self.drafts) = (0, 0, 0, 0);
        (self.status, self.epoch, self.verified) = (status, self.epoch.wrapping_add(1), 0);
    }
}
