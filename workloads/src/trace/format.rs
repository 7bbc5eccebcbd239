//! The trace formats, and which of a file's columns or keys holds what.

use dryserve_sim::UnknownName;

use self::Field::*;
use super::buckets::Tokens;
use crate::error::{quote, quote_all};
use crate::table::key;
use crate::{Error, TimeUnit, WorkloadOptions};

/// What a column or key holds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Field {
    Time,
    /// The think time before this turn.
    Delay,
    /// The think time after this turn.
    WaitAfter,
    Input,
    /// Tokens of the conversation so far, which come before `Input` and are not counted in it.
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
    /// What sort of record this is. See [`Format::request_kind`].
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

impl Field {
    /// Whether its value says all there is to it, whatever else the record holds.
    pub(super) fn is_plain(self) -> bool {
        !matches!(self, Failure | Nested | Turns | IdScope | Buckets)
    }
}

/// The roles of `--trace-column`.
const ROLES: [(&str, Field); 9] = [
    ("time", Time),
    ("input", Input),
    ("output", Output),
    ("session", Session),
    ("delay", Delay),
    ("max_tokens", MaxTokens),
    ("hash_ids", HashIds),
    ("requests", Requests),
    ("end", End),
];

const USUAL_TIMES: &str =
    "timestamp time ts t arrival arrivaltime arrivedat starttime createdat datetime";

/// The usual names of each field, for a file that does not use its format's name for it.
const USUAL_NAMES: [(Field, &str); 9] = [
    (Time, USUAL_TIMES),
    (
        Input,
        "inputlength inputlen inputtokens input prompttokens promptlength promptlen isl",
    ),
    (
        Output,
        "outputlength outputlen outputtokens output completiontokens generatedtokens \
         responsetokens osl",
    ),
    (Session, "sessionid session conversationid"),
    (Delay, "delay thinktime"),
    (MaxTokens, "maxtokens maxcompletiontokens maxoutputtokens"),
    (HashIds, "hashids"),
    (BlockSize, "blocksize"),
    (Turn, "turn turnindex"),
];

/// The usual names of a bucket's start and end, in a file that counts requests.
const BUCKET_NAMES: [(Field, &str); 2] = [
    (
        Time,
        "start startingat bucket bucketstart windowstart periodstart minute hour",
    ),
    (End, "endtime end endingat bucketend windowend periodend"),
];

/// Whether a name, as [`key`] leaves it, is that of a count of requests. `request_number` is not.
fn is_count_name(name: &str) -> bool {
    fn strip_start<'a>(name: &'a str, words: &[&str]) -> &'a str {
        words
            .iter()
            .find_map(|word| name.strip_prefix(word))
            .unwrap_or(name)
    }
    let rest = strip_start(
        name,
        &[
            "numberof", "countof", "count", "total", "sum", "num", "nb", "n",
        ],
    );
    let rest = strip_start(rest, &["model", "api", "llm", "inference", "successful"]);
    let counted = ["count", "cnt", "total", "sum"]
        .iter()
        .find_map(|word| rest.strip_suffix(word));
    let singular = ["request", "req", "call", "invocation", "query"];
    let plural = ["requests", "reqs", "calls", "invocations", "queries"];
    ["count", "cnt", "rpm"].contains(&name)
        || plural.contains(&counted.unwrap_or(rest))
        || counted.is_some_and(|noun| singular.contains(&noun))
}

/// A way to write a trace. Names are spelled as [`key`] leaves them.
#[derive(Debug)]
pub(super) struct Format {
    pub(super) name: &'static str,
    /// The names that give it away.
    signature: &'static [&'static str],
    /// Whether the signature is only telling in JSON.
    json_only: bool,
    fields: &'static [(&'static str, Field)],
    /// The unit of the times among `fields`.
    unit: Option<TimeUnit>,
    /// The tokens per hash id that its publisher uses.
    pub(super) block_tokens: Option<u32>,
    /// In a log of several sorts of record, the [`Kind`] of those that are requests.
    pub(super) request_kind: Option<&'static str>,
}

/// A user's own columns.
const CUSTOM: Format = Format {
    name: "custom",
    signature: &[],
    json_only: false,
    fields: &[],
    unit: None,
    block_tokens: None,
    request_kind: None,
};

const MOONCAKE: Format = Format {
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
static FORMATS: [Format; 12] = [
    Format {
        name: "azure",
        signature: &["contexttokens", "generatedtokens"],
        fields: &[
            ("timestamp", Time),
            ("contexttokens", Input),
            ("generatedtokens", Output),
        ],
        ..CUSTOM
    },
    Format {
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
    Format {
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
    Format {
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
    Format {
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
    Format {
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
    Format {
        name: VLLM_BENCH,
        signature: &["inputlens", "outputlens"],
        json_only: true,
        ..CUSTOM
    },
    Format {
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
    Format {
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
    Format {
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
    Format {
        signature: &["inputlength", "outputlength"],
        json_only: true,
        ..MOONCAKE
    },
];

/// A column or key that is read.
#[derive(Debug, Clone, Copy)]
pub(super) struct Column {
    pub(super) field: Field,
    pub(super) unit: Option<TimeUnit>,
}

/// A format, with the user's choices and the names that one file has.
#[derive(Debug, Clone)]
pub(super) struct Layout {
    pub(super) format: &'static Format,
    chosen: Vec<(Field, String)>,
    chosen_unit: Option<TimeUnit>,
    names: Vec<String>,
    /// The fields that go by the format's own names, and so by no usual one.
    own: Vec<Field>,
    /// Whether its rows count requests, rather than being one each.
    has_counts: bool,
}

impl Layout {
    /// The user's choices alone.
    pub(super) fn new(options: &WorkloadOptions) -> Result<Self, Error> {
        let choose = |choice: &String| {
            let fault = || format!("--trace-column takes ROLE=NAME, not {}", quote(choice));
            let (role, name) = choice
                .split_once('=')
                .ok_or_else(|| Error::Options(fault()))?;
            let known = ROLES.iter().find(|(known, _)| key(known) == key(role));
            let unknown = || UnknownName::new("column role", role, ROLES.map(|(role, _)| role));
            Ok((known.ok_or_else(unknown)?.1, name.trim().to_owned()))
        };
        let chosen = options
            .trace_column
            .iter()
            .map(choose)
            .collect::<Result<_, Error>>()?;
        let chosen_unit = options.trace_time_unit;
        Ok(Self {
            format: &CUSTOM,
            chosen,
            chosen_unit,
            names: Vec::new(),
            own: Vec::new(),
            has_counts: false,
        })
    }

    /// The layout of a file with these column names or keys, if it is a trace.
    pub(super) fn recognise(&self, names: &[String], json: bool) -> Option<Self> {
        let keys: Vec<String> = names.iter().map(|name| key(name)).collect();
        let has = |wanted: &&str| keys.iter().any(|key| key == wanted);
        let known = FORMATS
            .iter()
            .find(|f| (json || !f.json_only) && f.signature.iter().all(has));
        let format = known.unwrap_or(&CUSTOM);
        // A log's first record need not be a request, so it does not show what the log has.
        let is_used = |name| format.request_kind.is_some() || has(name);
        let own = format
            .fields
            .iter()
            .filter(|(name, _)| is_used(name))
            .map(|&(_, field)| field);
        let mut layout = Self {
            format,
            names: names.to_vec(),
            own: own.collect(),
            ..self.clone()
        };
        layout.has_counts =
            layout.names_of(Requests).next().is_some() || layout.own.contains(&Buckets);
        let found = |field| layout.names_of(field).next().is_some();
        (known.is_some() || (found(Input) && found(Output))).then_some(layout)
    }

    /// What the column or key `name` holds, if it is read.
    pub(super) fn column(&self, name: &str) -> Option<Column> {
        let (whole, (stem, named_unit)) = (key(name), split_unit(name));
        let matches = |known: &str| known == whole || known == stem;
        let is_free = |field| self.chosen.iter().all(|(chosen, _)| *chosen != field);
        let is_it = |&(name, field): &(&str, Field)| matches(name) && is_free(field);
        let chosen = self
            .chosen
            .iter()
            .find(|(_, name)| !name.is_empty() && key(name) == whole);
        let own = self
            .format
            .fields
            .iter()
            .copied()
            .find(is_it)
            .filter(|_| chosen.is_none());
        let of_buckets = BUCKET_NAMES.iter().filter(|_| self.has_counts);
        let usual = USUAL_NAMES
            .iter()
            .filter(|(field, _)| !self.own.contains(field));
        // A name such as `hour` is a bucket's start only if no other column is.
        let of_buckets = of_buckets.filter(|(field, _)| *field != Time || !self.has_usual_time());
        let mut usual = usual
            .chain(of_buckets)
            .flat_map(|(field, names)| names.split(' ').map(|name| (name, *field)));
        let may_count = !self.format.json_only || self.format.name == MOONCAKE.name;
        let count = (may_count && is_free(Requests) && is_count_name(&whole)).then_some(Requests);
        let found = own.or_else(|| usual.find(is_it)).map(|(_, field)| field);
        let field = chosen.map(|(field, _)| *field).or(found).or(count)?;
        let stated = match field {
            Time | End => self.chosen_unit.or(named_unit),
            _ => named_unit.or(self.chosen_unit),
        };
        let unit = stated.or(own.and(self.format.unit));
        Some(Column { field, unit })
    }

    fn has_usual_time(&self) -> bool {
        let is_time = |name: &String| {
            USUAL_TIMES
                .split(' ')
                .any(|time| time == split_unit(name).0)
        };
        self.names.iter().any(is_time)
    }

    /// What the token columns hold, if its rows count requests.
    pub(super) fn bucket_tokens(&self) -> Option<Tokens> {
        let is_of_each = |name: &String| {
            let name = key(name);
            ["len", "isl", "avg", "mean", "average", "perreq"]
                .iter()
                .any(|word| name.contains(word))
        };
        let tokens = if self.names_of(Input).any(is_of_each) {
            Tokens::OfEach
        } else {
            Tokens::Summed
        };
        self.has_counts.then_some(tokens)
    }

    /// Whether a think time takes its unit from `--trace-time-unit`.
    pub(super) fn may_have_bare_pauses(&self) -> bool {
        let mut pauses = self
            .names_of(Delay)
            .chain(self.names_of(WaitAfter))
            .peekable();
        // Only later turns have a delay, so the first JSON record need not show it.
        pauses.peek().is_none() || pauses.any(|name| split_unit(name).1.is_none())
    }

    fn names_of(&self, field: Field) -> impl Iterator<Item = &String> {
        self.names
            .iter()
            .filter(move |name| self.column(name).is_some_and(|c| c.field == field))
    }

    /// Refuses a chosen column that is missing, and two columns that could hold the same thing.
    pub(super) fn check(&self) -> Result<(), String> {
        if self.format.name == VLLM_BENCH && (!self.chosen.is_empty() || self.chosen_unit.is_some())
        {
            return Err(
                "--trace-column and --trace-time-unit do not apply to a benchmark result".into(),
            );
        }
        for (field, name) in self.chosen.iter().filter(|(_, name)| !name.is_empty()) {
            // Only later turns have a delay, so the first JSON record need not show it.
            if *field != Delay && self.names_of(*field).all(|known| key(known) != key(name)) {
                return Err(UnknownName::new("column", name, &self.names).to_string());
            }
        }
        if !self.has_counts && self.names_of(End).next().is_some() {
            return Err(
                "an `end` is for rows that count requests: give --trace-column requests=NAME"
                    .into(),
            );
        }
        for (role, field) in ROLES.iter().filter(|_| self.format.request_kind.is_none()) {
            let names: Vec<_> = self.names_of(*field).collect();
            if names.len() > 1 {
                return Err(format!(
                    "{} could each be the {role}: keep one, or choose with --trace-column \
                     {role}=NAME",
                    quote_all(names)
                ));
            }
        }
        Ok(())
    }

    /// Whether nothing but Mooncake's habit says that the times are in milliseconds.
    pub(super) fn assumes_milliseconds(&self) -> bool {
        self.format.name == MOONCAKE.name
            && self.chosen_unit.is_none()
            && self.names_of(Time).any(|name| split_unit(name).1.is_none())
    }

    /// Those of a user's own columns that play no part, quoted.
    pub(super) fn unused_names(&self) -> Option<String> {
        let unused = self
            .names
            .iter()
            .filter(|n| !n.is_empty() && self.column(n).is_none());
        let unused = quote_all(unused.filter(|_| self.format.name == CUSTOM.name));
        (!unused.is_empty()).then_some(unused)
    }

    /// Whether the user has said which column counts requests, or that none does.
    pub(super) fn is_count_chosen(&self) -> bool {
        self.chosen.iter().any(|(field, _)| *field == Requests)
    }

    /// Why a file with these names is not a trace.
    pub(super) fn mismatch(&self, names: &[String]) -> String {
        let layout = Self {
            names: names.to_vec(),
            ..self.clone()
        };
        if let Err(fault) = layout.check() {
            return fault;
        }
        let has = |wanted: &str| names.iter().any(|name| name == wanted);
        if has("total_input_tokens") && !names.iter().any(|name| is_count_name(&key(name))) {
            return "this benchmark result has no requests: save it with --save-detailed"
                .to_owned();
        }
        format!(
            "this is no known trace format: found no input and output lengths among {}; name \
             them with --trace-column input=NAME --trace-column output=NAME",
            if names.is_empty() {
                "its columns or keys".to_owned()
            } else {
                quote_all(names)
            }
        )
    }
}

/// The key of `name` without the time unit that it ends in, as in `delay_ms`, `Time (s)` or
/// `arrivalMs`, and that unit.
fn split_unit(name: &str) -> (String, Option<TimeUnit>) {
    let name = name.trim_end_matches(|c: char| !c.is_alphanumeric());
    let mut pairs = name.char_indices().rev().zip(name.chars().rev().skip(1));
    let last_word = pairs.find(|&((_, this), before)| {
        !before.is_alphanumeric() || (before.is_lowercase() && this.is_uppercase())
    });
    let (stem, word) = name.split_at(last_word.map_or(name.len(), |((start, _), _)| start));
    let unit = TimeUnit::named(&word.to_lowercase());
    (key(if unit.is_some() { stem } else { name }), unit)
}
