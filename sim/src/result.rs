//! What a run leaves behind.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use crate::{Histogram, Nanos};

/// The raw results of a run.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct RunResult {
    /// One record for each request, by id.
    pub records: Vec<Record>,
    /// Inter-token latency: the gaps between successive tokens of each request, pooled.
    pub itl: Histogram,
    /// The length of the windows in which those gaps are also kept apart, if they are.
    pub itl_window: Option<Nanos>,
    /// The gaps that start in each such window, by the index of the window.
    pub itl_by_window: BTreeMap<u64, Histogram>,
    /// Counters summed over replicas.
    pub totals: Totals,
    /// For each replica but a prefill pool's: from when it was ordered until it was gone, or the run ended.
    pub rentals: Vec<Range<Nanos>>,
    /// Whether an observer ended the run early, leaving requests [`Outcome::Unfinished`].
    pub stopped_early: bool,
}

impl RunResult {
    /// The gaps that start in the windows with these indexes.
    pub fn itl_during(&self, windows: Range<u64>) -> Histogram {
        let mut gaps = Histogram::default();
        for (_, window) in self.itl_by_window.range(windows) {
            gaps.merge(window);
        }
        gaps
    }

    /// Where a gap that starts at `time` is counted while the run goes on.
    #[inline(always)]
    pub(crate) fn gaps_from(&mut self, time: Nanos) -> &mut Histogram {
        match self.itl_window {
            None => &mut self.itl,
            Some(length) => self.gaps_of_window(time.0 / length.0),
        }
    }

    #[cold]
    fn gaps_of_window(&mut self, index: u64) -> &mut Histogram {
        self.itl_by_window.entry(index).or_default()
    }

    /// The start of the window after the one that holds `time`, or `NEVER` if there are no windows.
    #[inline(always)]
    pub(crate) fn next_itl_window(&self, time: Nanos) -> Nanos {
        self.itl_window
            .map_or(Nanos::NEVER, |length| length * (time.0 / length.0 + 1))
    }

    /// The hours of all [`rentals`](Self::rentals) together.
    pub fn replica_hours(&self) -> f64 {
        let lengths = self.rentals.iter().map(|rental| rental.end - rental.start);
        let seconds: f64 = lengths.map(Nanos::as_secs).sum();
        seconds / 3600.0
    }

    /// How many replicas are rented, at each time when that changes.
    pub fn fleet_sizes(&self) -> Vec<(Nanos, u32)> {
        let mut changes = BTreeMap::<Nanos, i32>::new();
        for rental in &self.rentals {
            *changes.entry(rental.start).or_default() += 1;
            *changes.entry(rental.end).or_default() -= 1;
        }
        let mut sizes = Vec::new();
        let mut size = 0;
        for (time, change) in changes {
            size += change;
            sizes.push((time, size as u32));
        }
        sizes
    }
}

/// Counters over all the steps of a run.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Totals {
    /// Forward passes. Ranks in lockstep make one.
    pub steps: u64,
    /// Those in which any rank computed prefill tokens.
    pub context_steps: u64,
    /// The time of all steps. See [`Launch::duration`](crate::Launch::duration).
    pub step_time: Nanos,
    /// The time of the steps that computed prefill tokens.
    pub context_time: Nanos,
    /// A request counts each time that it is preempted.
    pub preemptions: u64,
    /// Prompt tokens of requests at their first admission.
    pub prefix_queries: u64,
    /// Those that the prefix cache had, in GPU or CPU memory.
    pub prefix_hits: u64,
    /// Tokens whose KV was copied in from CPU memory.
    pub host_tokens: u64,
    /// Tokens whose KV went from a prefill replica to a decode replica.
    pub transferred_tokens: u64,
    /// Requests that started again because their replica was lost.
    pub retries: u64,
    /// Tokens that passed through the model, padding included.
    pub tokens: u64,
    /// Those that belonged to no request: padded rows, padding to a CUDA graph, and dummies.
    pub padding_tokens: u64,
    /// Draft tokens that were verified.
    pub drafts: u64,
    /// Those that were accepted.
    pub accepted_drafts: u64,
    /// With several ranks, the sum over steps of the ranks' mean tokens over their most.
    pub balance_sum: f64,
}

impl Totals {
    /// Adds the counters of another replica.
    pub(crate) fn add(&mut self, other: &Self) {
        self.steps += other.steps;
        self.context_steps += other.context_steps;
        self.step_time += other.step_time;
        self.context_time += other.context_time;
        self.preemptions += other.preemptions;
        self.prefix_queries += other.prefix_queries;
        self.prefix_hits += other.prefix_hits;
        self.host_tokens += other.host_tokens;
        self.transferred_tokens += other.transferred_tokens;
        self.retries += other.retries;
        self.tokens += other.tokens;
        self.padding_tokens += other.padding_tokens;
        self.drafts += other.drafts;
        self.accepted_drafts += other.accepted_drafts;
        self.balance_sum += other.balance_sum;
    }
}

/// What happened to one request. Times are as its client saw them.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Record {
    /// When it was sent.
    pub sent: Nanos,
    /// When its first token came, if `output_tokens` is above 0.
    pub first_token: Nanos,
    /// When its last token came, or it was aborted, dropped or rejected.
    pub end: Nanos,
    /// Milliseconds from sending to the scheduling of its first batch, if it had one.
    pub queued_ms: f32,
    /// Prompt tokens that the prefix cache had at its first admission.
    pub cached_tokens: u32,
    /// Tokens that it received.
    pub output_tokens: u32,
    /// The replica that it was sent to.
    pub replica: u16,
    /// How often it was preempted, up to 255.
    pub preemptions: u8,
    /// How it ended.
    pub outcome: Outcome,
}

impl Record {
    /// Time to first token.
    pub fn ttft(&self) -> Option<Nanos> {
        (self.output_tokens > 0).then(|| self.first_token - self.sent)
    }

    /// Milliseconds per output token after the first. One token alone has none.
    pub fn tpot_ms(&self) -> Option<f64> {
        if self.output_tokens < 2 {
            return None;
        }
        let gaps = self.output_tokens - 1;
        Some((self.end - self.first_token).as_millis() / f64::from(gaps))
    }

    /// End-to-end latency.
    pub fn e2el(&self) -> Nanos {
        self.end - self.sent
    }
}

/// How a request ended.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    /// The run was stopped first.
    #[default]
    Unfinished,
    /// It produced a stop token.
    Stop,
    /// It reached `max_tokens` or the context limit.
    Length,
    /// Its client gave up.
    Abort,
    /// The policy gave up on it, while its client still waited.
    Dropped,
    /// It could never be served.
    Rejected(Rejection),
}

impl Outcome {
    /// Whether the client got a whole output.
    pub fn is_completed(self) -> bool {
        matches!(self, Self::Stop | Self::Length)
    }

    /// Its name in tables and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Unfinished => "unfinished",
            Self::Stop => "stop",
            Self::Length => "length",
            Self::Abort => "abort",
            Self::Dropped => "dropped",
            Self::Rejected(_) => "rejected",
        }
    }
}

/// Why a request can never be served.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rejection {
    /// Its prompt has no tokens.
    EmptyPrompt,
    /// Its prompt leaves no room for an output within the context limit.
    ContextLimit,
    /// It needs more pages than the KV cache has.
    KvPool,
    /// Its prompt is over the token budget, and the engine does not chunk.
    TokenBudget,
    /// The engine's queue was full.
    QueueFull,
    /// The KV cache could hold it, but the policy does not allow its length.
    Policy,
}

impl Rejection {
    /// Whether a scheduler may give this reason. The event loop establishes the others itself.
    pub(crate) fn is_up_to_the_scheduler(self) -> bool {
        matches!(self, Self::TokenBudget | Self::QueueFull | Self::Policy)
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::EmptyPrompt => "the prompt is empty",
            Self::ContextLimit => "the prompt fills the context limit",
            Self::KvPool => "the request is larger than the KV pool",
            Self::TokenBudget => "the prompt is over the token budget, and chunking is off",
            Self::QueueFull => "the queue is full",
            Self::Policy => "the policy refuses a request that fits the KV cache",
        })
    }
}
