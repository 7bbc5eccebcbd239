//! Prometheus's text format.

use std::collections::{BTreeMap, BTreeSet};
use std::io::BufRead;

use dryserve_reports::text::count;

use super::names::is_read;
use crate::read::error::{ReadError, excerpt, plausible};
use crate::read::lines::for_each_line;

/// The most values of vLLM's metrics in one file, and the most distinct series and scrapes.
const MAX_VALUES: usize = 10_000_000;
const MAX_SERIES: usize = 100_000;
const MAX_SCRAPES: usize = 100_000;

/// A series's labels, sorted by name.
pub(super) type SeriesLabels = std::sync::Arc<[(String, String)]>;

/// The values of vLLM's metrics at one time.
#[derive(Debug, Clone, Default)]
pub struct Scrape {
    /// When it was taken, in seconds from any origin, if that is known.
    pub at: Option<f64>,
    /// Whether the file ends right after one of its values, which may then be incomplete.
    pub(super) may_be_cut: bool,
    /// By name without `vllm:`, the series in the order of their labels.
    pub(super) metrics: BTreeMap<String, Vec<(SeriesLabels, f64)>>,
}

impl Scrape {
    /// The series of a metric.
    pub(super) fn series(&self, name: &str) -> &[(SeriesLabels, f64)] {
        self.metrics.get(name).map_or(&[], Vec::as_slice)
    }
}

pub(super) fn label<'a>(labels: &'a SeriesLabels, name: &str) -> Option<&'a str> {
    labels
        .iter()
        .find(|(key, _)| key == name)
        .map(|(_, value)| value.as_str())
}

/// The scrapes in a file: one, or with timestamps on its lines, one for each time.
///
/// Values that are negative or not finite are dropped. One malformed line fails the whole file.
pub fn read_scrapes(input: impl BufRead) -> Result<Vec<Scrape>, ReadError> {
    let mut reader = ScrapeReader::default();
    for_each_line(input, |line, has_ending| reader.add_line(line, has_ending))?;
    reader.finish().map_err(ReadError::File)
}

#[derive(Default)]
struct ScrapeReader {
    /// By their timestamps, in milliseconds.
    scrapes: BTreeMap<Option<i64>, Scrape>,
    /// Many values share their labels, which are kept once.
    label_sets: BTreeSet<SeriesLabels>,
    values: usize,
}

impl ScrapeReader {
    fn add_line(&mut self, bytes: &[u8], has_ending: bool) -> Result<(), String> {
        let text = String::from_utf8_lossy(bytes.trim_ascii());
        if text.is_empty() || text.starts_with('#') {
            return Ok(());
        }
        let Some(line) = MetricLine::parse(&text) else {
            let shown = excerpt(bytes);
            return Err(format!(
                "`{shown}` is not `name{{labels}} value`; is the scrape cut short?"
            ));
        };
        let Some(name) = line
            .name
            .strip_prefix("vllm:")
            .or(line.name.strip_prefix("vllm_"))
        else {
            return Ok(());
        };
        if !is_read(name) || !(0.0..f64::INFINITY).contains(&line.value) {
            return Ok(());
        }
        plausible(name, line.value)?;
        self.values += 1;
        self.check_size()?;
        let labels = match self.label_sets.get(&line.labels[..]) {
            Some(known) => known.clone(),
            None => line.labels.into(),
        };
        self.label_sets.insert(labels.clone());
        let scrape = self.scrapes.entry(line.millis).or_default();
        // Only the labels of `cache_config_info` are used, and those are whole.
        scrape.may_be_cut |= !has_ending && name != "cache_config_info";
        scrape.at = line.millis.map(|millis| millis as f64 / 1e3);
        let series = scrape.metrics.entry(name.to_owned()).or_default();
        series.push((labels, line.value));
        Ok(())
    }

    fn check_size(&self) -> Result<(), String> {
        if self.values > MAX_VALUES
            || self.label_sets.len() > MAX_SERIES
            || self.scrapes.len() > MAX_SCRAPES
        {
            return Err(format!(
                "a file may have {} values, {} label sets and {} times",
                count(MAX_VALUES as u64),
                count(MAX_SERIES as u64),
                count(MAX_SCRAPES as u64)
            ));
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Vec<Scrape>, String> {
        if self.scrapes.is_empty() {
            let cause =
                "it has none of the `vllm:` metrics that are read; scrape a vLLM server's /metrics";
            return Err(cause.to_owned());
        }
        if self.scrapes.len() > 1 && self.scrapes.contains_key(&None) {
            return Err(
                "only some of its lines have timestamps; give one scrape a file".to_owned(),
            );
        }
        for scrape in self.scrapes.values_mut() {
            for (name, series) in &mut scrape.metrics {
                series.sort_by(|(a, _), (b, _)| a.cmp(b));
                if !series.is_sorted_by(|(a, _), (b, _)| a < b) {
                    return Err(format!(
                        "a series of `vllm:{name}` is in it twice; give one scrape a file"
                    ));
                }
            }
        }
        Ok(self.scrapes.into_values().collect())
    }
}

/// One line with a value.
struct MetricLine<'a> {
    name: &'a str,
    labels: Vec<(String, String)>,
    value: f64,
    millis: Option<i64>,
}

impl<'a> MetricLine<'a> {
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
                if !rest.starts_with('}') {
                    rest = rest.strip_prefix(',')?.trim_start();
                }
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
    let mut letters = text.strip_prefix('"')?.chars();
    let mut value = String::new();
    loop {
        match letters.next()? {
            '"' => return Some((value, letters.as_str())),
            '\\' => match letters.next()? {
                'n' => value.push('\n'),
                escaped => value.push(escaped),
            },
            c => value.push(c),
        }
    }
}
