//! The block of figures that a benchmark client prints at the end of a round.

use dryserve_reports::LatencyKey;

use crate::read::error::{excerpt, plausible};

/// The labels of the rows that are not latencies, in lower case, and their keys.
const ROWS: [(&str, &str); 8] = [
    ("successful requests", "completed"),
    ("failed requests", "failed"),
    ("benchmark duration (s)", "duration"),
    ("total input tokens", "total_input_tokens"),
    ("total generated tokens", "total_output_tokens"),
    ("request throughput (req/s)", "request_throughput"),
    ("request goodput (req/s)", "request_goodput"),
    ("output token throughput (tok/s)", "output_throughput"),
];

/// A row is short, even after a launcher's prefix.
const LONGEST_ROW: usize = 400;

/// The key and the value of a row, if `line` is one.
pub(super) fn row(line: &[u8]) -> Result<Option<(String, f64)>, String> {
    let line = String::from_utf8_lossy(&line[..line.len().min(LONGEST_ROW)]).to_lowercase();
    let known = line
        .match_indices(':')
        .find_map(|(at, _)| Some((key(&line[..at])?, &line[at + 1..])));
    let Some((key, rest)) = known else {
        return Ok(None);
    };
    // Inside a JSON log's string, an escape follows the value.
    let text = rest
        .trim_start()
        .split([' ', '\t', '\\', '"', '['])
        .next()
        .unwrap_or_default();
    match text.parse() {
        Ok(value) => {
            plausible(&key, value)?;
            Ok(Some((key, value)))
        }
        Err(_) => Err(format!(
            "`{key}` is `{}`, which is not a number such as 1234.5; correct or remove the line",
            excerpt(text.as_bytes())
        )),
    }
}

/// The key of the label at the end of `text`.
fn key(text: &str) -> Option<String> {
    if let Some(label) = text.strip_suffix(" (ms)") {
        let mut words = label.rsplit([' ', ':', '"']);
        let name = words.next()?;
        let statistic = words.next()?;
        let key: LatencyKey = format!("{statistic}_{name}_ms").parse().ok()?;
        return (key.latency.name() == name).then(|| key.to_string());
    }
    let is_label = |label: &str| {
        text.strip_suffix(label)
            .is_some_and(|start| !start.ends_with("peak "))
    };
    ROWS.iter()
        .find(|(label, _)| is_label(label))
        .map(|(_, key)| (*key).to_owned())
}
