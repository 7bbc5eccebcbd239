//! Prometheus's text format.

use std::collections::BTreeMap;
use std::io::BufRead;

use super::delta::is_counter;
use crate::read::lines::for_each_line;
use crate::read::round::plausible;
use crate::read::{ReadError, excerpt};
use dryserve_reports::text::count;

/// The most values of vLLM's metrics in one file, and the most distinct series and scrapes.
const MOST_VALUES: usize = 10_000_000;
const MOST_SERIES: usize = 100_000;
const MOST_SCRAPES: usize = 100_000;

/// The metrics that are read, other than counters and histograms.
const GAUGES: [&str; 6] = [
    "num_requests_running",
    "num_requests_waiting",
    "kv_cache_usage_perc",
    "gpu_cache_usage_perc",
    "gpu_prefix_cache_hit_rate",
    "cache_config_info",
];

/// A series's labels, sorted by name.
pub(super) type Labels = std::sync::Arc<[(String, String)]>;

/// The values of vLLM's metrics at one time.
#[derive(Debug, Clone, Default)]
pub struct Scrape {
    /// When it was taken, in seconds from any origin, if that is known.
    pub at: Option<f64>,
    /// Whether the file ends right after one of its values, which may then be incomplete.
    pub(super) may_be_cut: bool,
    /// By name without `vllm:`, the series in the order of their labels.
    pub(super) metrics: BTreeMap<String, Vec<(Labels, f64)>>,
}

impl Scrape {
    /// The series of a metric.
    pub(super) fn series(&self, name: &str) -> &[(Labels, f64)] {
        self.metrics.get(name).map_or(&[], Vec::as_slice)
    }
}

pub(super) fn label<'a>(labels: &'a Labels, name: &str) -> Option<&'a str> {
    labels
        .iter()
        .find(|(key, _)| key == name)
        .map(|(_, value)| value.as_str())
}

/// The scrapes in a file: one, or with timestamps on its lines, one for each time.
///
/// Values that are negative or not finite are dropped. One malformed line fails the whole file.
pub fn read_scrapes(input: impl BufRead) -> Result<Vec<Scrape>, ReadError> {
    let mut scrapes = BTreeMap::<Option<i64>, Scrape>::new();
    // Many values share their labels, which are kept once.
    let mut known = std::collections::BTreeSet::<Labels>::new();
    let mut values = 0;
    for_each_line(input, |line, has_ending| {
        let text = String::from_utf8_lossy(line.trim_ascii());
        if text.is_empty() || text.starts_with('#') {
            return Ok(());
        }
        let sample = Sample::parse(&text).ok_or_else(|| {
            format!(
                "`{}` is not `name{{labels}} value`; is the scrape cut short?",
                excerpt(line)
            )
        })?;
        let name = sample
            .name
            .strip_prefix("vllm:")
            .or(sample.name.strip_prefix("vllm_"));
        let name = name.filter(|name| GAUGES.contains(name) || is_counter(name));
        let Some(name) = name.filter(|_| (0.0..f64::INFINITY).contains(&sample.value)) else {
            return Ok(());
        };
        plausible(name, sample.value)?;
        values += 1;
        if values > MOST_VALUES || known.len() > MOST_SERIES || scrapes.len() > MOST_SCRAPES {
            let [values, series, times] =
                [MOST_VALUES, MOST_SERIES, MOST_SCRAPES].map(|n| count(n as u64));
            return Err(format!(
                "a file may have {values} values, {series} label sets and {times} times"
            ));
        }
        let labels = known
            .get(&sample.labels[..])
            .cloned()
            .unwrap_or_else(|| sample.labels.into());
        known.insert(labels.clone());
        let scrape = scrapes.entry(sample.millis).or_default();
        scrape.may_be_cut |= !has_ending && name != "cache_config_info";
        scrape.at = sample.millis.map(|millis| millis as f64 / 1e3);
        scrape
            .metrics
            .entry(name.to_owned())
            .or_default()
            .push((labels, sample.value));
        Ok(())
    })?;
    let fail = |cause: String| Err(ReadError::File(cause));
    if scrapes.is_empty() {
        return fail(
            "it has none of the `vllm:` metrics that are read; scrape a vLLM server's /metrics"
                .to_owned(),
        );
    } else if scrapes.len() > 1 && scrapes.contains_key(&None) {
        return fail("only some of its lines have timestamps; give one scrape a file".to_owned());
    }
    for (name, series) in scrapes.values_mut().flat_map(|scrape| &mut scrape.metrics) {
        series.sort_by(|a, b| a.0.cmp(&b.0));
        if series.windows(2).any(|pair| pair[0].0 == pair[1].0) {
            return fail(format!(
                "a series of `vllm:{name}` is in it twice; give one scrape a file"
            ));
        }
    }
    Ok(scrapes.into_values().collect())
}

/// One line with a value.
struct Sample<'a> {
    name: &'a str,
    labels: Vec<(String, String)>,
    value: f64,
    millis: Option<i64>,
}

impl<'a> Sample<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (name, mut rest) = identifier(line)?;
        let mut labels = Vec::new();
        if let Some(inside) = rest.strip_prefix('{') {
            rest = inside.trim_start();
            while !rest.starts_with('}') {
                let (key, after) = identifier(rest)?;
                let (value, after) = quoted(after.strip_prefix('=')?.trim_start())?;
                labels.push((key.to_owned(), value));
                rest = after.trim_start();
                rest = if rest.starts_with('}') {
                    rest
                } else {
                    rest.strip_prefix(',')?.trim_start()
                };
            }
            rest = &rest[1..];
        }
        labels.sort();
        // An exemplar may follow a `#`.
        let mut words = rest.split('#').next()?.split_ascii_whitespace();
        let value = words.next()?.parse().ok()?;
        let millis = words.next().map(str::parse).transpose().ok()?;
        words.next().is_none().then_some(Self {
            name,
            labels,
            value,
            millis,
        })
    }
}

/// The name at the start of `text`, and what follows it and any spaces.
fn identifier(text: &str) -> Option<(&str, &str)> {
    let length = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_' && c != ':')?;
    let (name, rest) = text.split_at(length);
    name.starts_with(|c: char| !c.is_ascii_digit())
        .then(|| (name, rest.trim_start()))
}

/// The string in quotes at the start of `text`, and what follows it.
fn quoted(text: &str) -> Option<(String, &str)> {
    let (mut letters, mut value) = (text.strip_prefix('"')?.chars(), String::new());
    loop {
        match letters.next()? {
            '"' => return Some((value, letters.as_str())),
            '\\' => value.push(letters.next().map(|c| if c == 'n' { '\n' } else { c })?),
            c => value.push(c),
        }
    }
}
