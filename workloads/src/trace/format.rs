//! The published trace formats.

use self::TraceField::*;
use crate::number::TimeUnit;

/// What a column or key holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum TraceField {
    Time,
    /// The think time before this turn.
    Delay,
    /// The think time after this turn.
    WaitAfter,
    Input,
    /// BucketTokens of the conversation so far, which come before `Input` and are not counted in it.
    History,
    /// Prompt tokens that the recorded server found in its cache.
    Cached,
    Output,
    MaxTokens,
    HashIds,
    BlockSize,
    Session,
    /// The `Session` value of the turn before, where each turn has its own.
    Parent,
    Turn,
    /// What sort of record this is. See [`TraceFormat::request_kind`].
    Kind,
    /// Why the request failed, if it did.
    Failure,
    /// An object whose keys count as the record's own.
    Nested,
    /// A list of the records of one session.
    Turns,
    /// Whether hash ids mean the same in other documents.
    IdScope,
    /// How many requests a row of a usage export stands for.
    Requests,
    /// The end of that row's interval.
    End,
    /// A list of such rows, or of intervals that each have a list of them.
    Buckets,
}

impl TraceField {
    /// Whether its value says all there is to it, whatever else the record holds.
    pub(super) fn is_plain(self) -> bool {
        !matches!(self, Failure | Nested | Turns | IdScope | Buckets)
    }
}

/// A way to write a trace. Names are spelled in lower case, without punctuation.
#[derive(Debug)]
pub(super) struct TraceFormat {
    pub(super) name: &'static str,
    /// The names that give it away.
    pub(super) signature: &'static [&'static str],
    /// Whether the signature is only telling in JSON.
    pub(super) json_only: bool,
    pub(super) fields: &'static [(&'static str, TraceField)],
    /// The unit of the times among `fields`.
    pub(super) unit: Option<TimeUnit>,
    /// The tokens per hash id that its publisher uses.
    pub(super) block_tokens: Option<u32>,
    /// In a log of several sorts of record, the [`Kind`] of those that are requests.
    pub(super) request_kind: Option<&'static str>,
}

/// A user's own columns.
pub(super) const CUSTOM: TraceFormat = TraceFormat {
    name: "custom",
    signature: &[],
    json_only: false,
    fields: &[],
    unit: None,
    block_tokens: None,
    request_kind: None,
};

pub(super) const MOONCAKE: TraceFormat = TraceFormat {
    name: "mooncake",
    signature: &["inputlength", "outputlength", "hashids"],
    fields: &[
        ("timestamp", Time),
        ("delay", Delay),
        ("inputlength", Input),
        ("outputlength", Output),
    ],
    unit: Some(TimeUnit::Ms),
    block_tokens: Some(512),
    ..CUSTOM
};

/// The name of the one format that holds a list for each field, not a record for each request.
pub(super) const VLLM_BENCH: &str = "vllm-bench";

/// The first that matches is the one.
pub(super) static FORMATS: [TraceFormat; 12] = [
    TraceFormat {
        name: "azure",
        signature: &["contexttokens", "generatedtokens"],
        fields: &[
            ("timestamp", Time),
            ("contexttokens", Input),
            ("generatedtokens", Output),
        ],
        ..CUSTOM
    },
    TraceFormat {
        name: "burstgpt",
        signature: &["requesttokens", "responsetokens"],
        fields: &[
            ("timestamp", Time),
            ("requesttokens", Input),
            ("responsetokens", Output),
        ],
        unit: Some(TimeUnit::S),
        ..CUSTOM
    },
    TraceFormat {
        name: "vidur",
        signature: &["numprefilltokens", "numdecodetokens"],
        fields: &[
            ("arrivedat", Time),
            ("numprefilltokens", Input),
            ("numdecodetokens", Output),
        ],
        unit: Some(TimeUnit::S),
        ..CUSTOM
    },
    TraceFormat {
        name: "tracelab",
        signature: &["sessionid", "prefixlen", "inputlen", "outputlen"],
        fields: &[
            ("arrivaltime", Time),
            ("roundidx", Turn),
            ("prefixlen", History),
            ("inputlen", Input),
            ("outputlen", Output),
            ("toolwaitafter", WaitAfter),
        ],
        unit: Some(TimeUnit::Ms),
        ..CUSTOM
    },
    TraceFormat {
        name: "dynamo",
        signature: &["schema", "eventtype"],
        json_only: true,
        fields: &[
            ("event", Nested),
            ("agentcontext", Nested),
            ("request", Nested),
            ("replay", Nested),
            ("eventtype", Kind),
            ("requestreceived", Time),
            ("inputtokens", Input),
            ("cachedtokens", Cached),
            ("outputtokens", Output),
            ("traceblocksize", BlockSize),
            ("inputsequencehashes", HashIds),
        ],
        request_kind: Some("request_end"),
        ..CUSTOM
    },
    TraceFormat {
        name: "aiperf",
        signature: &["metadata", "requeststartns"],
        json_only: true,
        fields: &[
            ("metadata", Nested),
            ("metrics", Nested),
            ("benchmarkphase", Kind),
            ("requeststart", Time),
            ("xcorrelationid", Session),
            ("inputsequencelength", Input),
            ("outputsequencelength", Output),
            ("error", Failure),
        ],
        request_kind: Some("profiling"),
        ..CUSTOM
    },
    TraceFormat {
        name: VLLM_BENCH,
        signature: &["inputlens", "outputlens"],
        json_only: true,
        ..CUSTOM
    },
    TraceFormat {
        name: "weka",
        signature: &["blocksize", "requests"],
        json_only: true,
        fields: &[
            ("requests", Turns),
            ("hashidscope", IdScope),
            ("t", Time),
            ("thinktime", Delay),
            ("in", Input),
            ("out", Output),
        ],
        unit: Some(TimeUnit::S),
        ..CUSTOM
    },
    TraceFormat {
        name: "openai-usage",
        signature: &["data", "results"],
        json_only: true,
        fields: &[
            ("data", Buckets),
            ("results", Buckets),
            ("starttime", Time),
            ("endtime", End),
            ("nummodelrequests", Requests),
        ],
        unit: Some(TimeUnit::S),
        ..CUSTOM
    },
    TraceFormat {
        name: "qwen-bailian",
        signature: &["chatid", "parentchatid", "inputlength", "outputlength"],
        fields: &[
            ("timestamp", Time),
            ("chatid", Session),
            ("parentchatid", Parent),
        ],
        unit: Some(TimeUnit::S),
        block_tokens: Some(16),
        ..CUSTOM
    },
    MOONCAKE,
    TraceFormat {
        signature: &["inputlength", "outputlength"],
        json_only: true,
        ..MOONCAKE
    },
];
