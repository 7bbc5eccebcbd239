//! The names that users' own files give their columns and keys.

use super::format::TraceField::{self, *};
use crate::csv_table::normalise;
use crate::number::TimeUnit;

/// The roles of `--trace-column`.
pub(super) const ROLES: [(&str, TraceField); 9] = [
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

pub(super) const USUAL_TIMES: &str =
    "timestamp time ts t arrival arrivaltime arrivedat starttime createdat datetime";

/// The usual names of each field, for a file that does not use its format's name for it.
pub(super) const USUAL_NAMES: [(TraceField, &str); 9] = [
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
pub(super) const BUCKET_NAMES: [(TraceField, &str); 2] = [
    (
        Time,
        "start startingat bucket bucketstart windowstart periodstart minute hour",
    ),
    (End, "endtime end endingat bucketend windowend periodend"),
];

/// Whether a name, as [`normalise`] leaves it, is that of a count of requests. `request_number` is not.
pub(super) fn is_count_name(name: &str) -> bool {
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

/// `name`, normalised and without the time unit that it ends in, as in `delay_ms`, `Time (s)` or
/// `arrivalMs`, and that unit.
pub(super) fn split_unit(name: &str) -> (String, Option<TimeUnit>) {
    let name = name.trim_end_matches(|c: char| !c.is_alphanumeric());
    let (stem, last_word) = name.split_at(last_word_start(name));
    match TimeUnit::named(&last_word.to_lowercase()) {
        Some(unit) => (normalise(stem), Some(unit)),
        None => (normalise(name), None),
    }
}

/// Where the last word starts, after punctuation or in camel case. With one word, it is the end.
fn last_word_start(name: &str) -> usize {
    let mut start = name.len();
    for (before, (index, this)) in name.chars().zip(name.char_indices().skip(1)) {
        if !before.is_alphanumeric() || (before.is_lowercase() && this.is_uppercase()) {
            start = index;
        }
    }
    start
}
