//! The requests of a run, as their clients know them.

use std::collections::BTreeMap;

use crate::{Corpus, Nanos, Record, SegmentId, Text};

/// A request's position in its [`Workload`].
pub type RequestId = u32;

/// The most tokens that a prompt, an output or an output limit may have.
pub const MAX_TOKENS: u32 = 1 << 27;

/// One request, with the facts that only its client and the model know.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Request {
    /// When it is sent or, if it is a `follow_up`, the think time before that.
    pub arrival: Nanos,
    /// In tokens. A request with none is rejected.
    pub prompt_len: u32,
    /// Where the output really ends, at least 1. Policies never see this.
    pub output_len: u32,
    /// The output limit that it declares. If that is above `output_len`, it ends on a stop token.
    pub max_tokens: u32,
    /// Whether dryserve chose `max_tokens` from the true lengths, because neither the user nor a
    /// trace gave one. Only real engines are told such a limit. Other policies are told the longest.
    pub max_tokens_is_assumed: bool,
    /// The segment of its output. The parent of that segment is the prompt.
    pub answer: SegmentId,
    /// Requests of one conversation share a number above 0. Those with 0 stand alone.
    pub session: u32,
    /// Its index in [`Workload::classes`].
    pub class: u16,
    /// Whether it waits for the end of the previous request of its session, in workload order.
    pub follow_up: bool,
}

impl Request {
    /// The prompt followed by the output, as the next turn of a chat quotes them.
    pub fn transcript(&self) -> Text {
        Text::new(self.answer, self.prompt_len + self.output_len)
    }
}

/// What a group of requests has in common.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Class {
    /// The name that reports show.
    pub name: String,
    /// Who pays for these requests. Classes with the same number share a fair share.
    pub tenant: u16,
    /// Lower is more urgent.
    pub priority: i32,
    /// The time to first token that each request should meet.
    pub ttft_target: Option<Nanos>,
    /// The time per output token that each request should meet.
    pub tpot_target: Option<Nanos>,
    /// How long after sending a request its client gives up and aborts it.
    pub timeout: Option<Nanos>,
}

impl Class {
    /// Whether it sets a limit on either latency.
    pub fn has_targets(&self) -> bool {
        self.ttft_target.is_some() || self.tpot_target.is_some()
    }

    /// Whether a request's first token came in time.
    pub fn meets_ttft(&self, record: &Record) -> bool {
        self.ttft_target
            .is_none_or(|target| record.ttft().is_some_and(|ttft| ttft <= target))
    }

    /// Whether its later tokens did. A request with one token has none to be late.
    pub fn meets_tpot(&self, record: &Record) -> bool {
        self.tpot_target
            .is_none_or(|target| record.tpot_ms().is_none_or(|ms| ms <= target.as_millis()))
    }
}

/// Events that a recorded case fixes for one request.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Script {
    /// When its client aborts it.
    pub abort_at: Option<Nanos>,
    /// How many draft tokens are accepted at each verification, as a cycle. Empty means drawn.
    pub accepted: Vec<u32>,
}

/// Everything that clients send in one run.
///
/// ```
/// use dryserve_sim::{Nanos, Text, Workload};
///
/// let mut workload = Workload::default();
/// let question = workload.corpus.append(Text::EMPTY, 200);
/// let first = *workload.push(Nanos::ZERO, question, 50);
/// let next = workload.corpus.append(first.transcript(), 30);
/// assert_eq!(workload.push(Nanos::from_secs(5.0), next, 40).prompt_len, 280);
/// ```
#[derive(Debug, Clone)]
pub struct Workload {
    /// The requests. They need not be sorted: those that arrive together are taken in this order.
    pub requests: Vec<Request>,
    /// What their tokens are, for prefix caching.
    pub corpus: Corpus,
    /// Their classes. There is at least one.
    pub classes: Vec<Class>,
    /// The most requests that clients keep open. A request is sent, and its latency starts, once
    /// it has arrived and fewer than this are open.
    pub max_concurrency: Option<u32>,
    /// What a recorded case fixes.
    pub scripts: BTreeMap<RequestId, Script>,
}

impl Default for Workload {
    fn default() -> Self {
        Self {
            requests: Vec::new(),
            corpus: Corpus::default(),
            classes: vec![Class::default()],
            max_concurrency: None,
            scripts: BTreeMap::new(),
        }
    }
}

impl Workload {
    /// Adds a request of the first class that declares its exact length, and returns it for any
    /// further change. An `output_len` of 0 counts as 1.
    pub fn push(&mut self, arrival: Nanos, prompt: Text, output_len: u32) -> &mut Request {
        let output_len = output_len.max(1);
        let index = self.requests.len();
        self.requests.push(Request {
            arrival,
            prompt_len: prompt.tokens(),
            output_len,
            max_tokens: output_len,
            max_tokens_is_assumed: false,
            answer: self.corpus.append(prompt, output_len).segment(),
            session: 0,
            class: 0,
            follow_up: false,
        });
        &mut self.requests[index]
    }

    /// The longest `max_tokens` that was assumed for any request, or 0.
    pub(crate) fn longest_assumed_max_tokens(&self) -> u32 {
        let assumed = self
            .requests
            .iter()
            .filter(|request| request.max_tokens_is_assumed);
        assumed.map(|request| request.max_tokens).max().unwrap_or(0)
    }

    /// The cycle of accepted drafts that a recorded case fixes for a request, if any.
    pub(crate) fn scripted_acceptance(&self, id: RequestId) -> Option<&[u32]> {
        let cycle = &self.scripts.get(&id)?.accepted[..];
        (!cycle.is_empty()).then_some(cycle)
    }

    /// When the client of a request that was `sent` at this time gives up, or `NEVER`.
    pub(crate) fn client_deadline(&self, id: RequestId, sent: Nanos) -> Nanos {
        if let Some(script) = self.scripts.get(&id)
            && let Some(abort_at) = script.abort_at
        {
            return abort_at;
        }
        let class = &self.classes[usize::from(self.requests[id as usize].class)];
        class.timeout.map_or(Nanos::NEVER, |timeout| sent + timeout)
    }

    /// The prompt of `request`.
    pub fn prompt(&self, request: &Request) -> Text {
        self.corpus.parent(request.answer)
    }

    /// Whether requests arrive over time at their own pace, however slow the server is. That is not
    /// so for a closed loop or for load sent all at once.
    pub fn is_open_loop(&self) -> bool {
        let mut times = self
            .requests
            .iter()
            .filter(|request| !request.follow_up)
            .map(|request| request.arrival);
        let first = times.next();
        self.max_concurrency.is_none() && times.any(|time| Some(time) != first)
    }
}
