//! What counters did between two scrapes, by the rules of 1Panel's vLLM monitor.
//!
//! A counter's delta is unknown, and never zero, if the metric is absent, if the two scrapes have
//! different series of it, or if any series went down.

use std::collections::{BTreeMap, BTreeSet};

use dryserve_reports::{Latency, Statistic, ratio};

use super::names::{COUNTERS, histogram_names};
use super::scrape::{Scrape, SeriesLabels, label};

/// A label with more values than this is not a bucket's bound or a finish reason.
const MAX_LABEL_VALUES: usize = 200;

/// The changes over an interval. Those of successive intervals can be added.
#[derive(Debug, Clone, Default)]
pub(super) struct ScrapeDelta {
    pub seconds: Option<f64>,
    /// Whether a series went down, as when a server restarts.
    pub reset: bool,
    /// Whether a series came or went.
    pub series_changed: bool,
    /// Whether there were more prefix hits than queries, so that neither is kept.
    pub hits_exceed_queries: bool,
    counters: BTreeMap<&'static str, f64>,
    pub finish_reasons: BTreeMap<String, Option<f64>>,
    /// In the order of [`Latency::ALL`].
    pub latencies: [Option<HistogramDelta>; 4],
}

/// Seconds that were observed in an interval.
#[derive(Debug, Clone, Default)]
pub(super) struct HistogramDelta {
    sum: f64,
    count: f64,
    /// In order of their bounds. It is empty if the buckets are inconsistent.
    buckets: Vec<CumulativeBucket>,
}

#[derive(Debug, Clone, Copy, Default)]
struct CumulativeBucket {
    bound_s: f64,
    /// The observations up to that bound.
    count: f64,
}

/// Two scrapes, while their delta is taken. With none before, every series starts from zero.
struct ScrapePair<'a> {
    before: Option<&'a Scrape>,
    after: &'a Scrape,
    delta: ScrapeDelta,
}

impl ScrapePair<'_> {
    /// The first of `names` that the later scrape has with `suffix`.
    fn choose(&self, names: &[&'static str], suffix: &str) -> &'static str {
        let is_there = |name: &&&str| !self.after.series(&format!("{name}{suffix}")).is_empty();
        names.iter().find(is_there).unwrap_or(&names[0])
    }

    /// The delta of the series of `name` that `keep` accepts.
    fn counter(&mut self, name: &str, keep: impl Fn(&SeriesLabels) -> bool) -> Option<f64> {
        let kept = |(labels, _): &&(SeriesLabels, f64)| keep(labels);
        let after: Vec<_> = self.after.series(name).iter().filter(kept).collect();
        let Some(before) = self.before else {
            return after.iter().map(|(_, value)| *value).reduce(|a, b| a + b);
        };
        let before: Vec<_> = before.series(name).iter().filter(kept).collect();
        let labels_before = before.iter().map(|(labels, _)| labels);
        let labels_after = after.iter().map(|(labels, _)| labels);
        if labels_before.ne(labels_after) {
            self.delta.series_changed = true;
            return None;
        }
        let mut total = None;
        for ((_, old), (_, new)) in before.into_iter().zip(after) {
            if new < old {
                self.delta.reset = true;
                return None;
            }
            *total.get_or_insert(0.0) += new - old;
        }
        total
    }

    /// The values that the label `key` has in the metric `name` in either scrape, if they are few.
    fn values_of(&self, name: &str, key: &str) -> Vec<String> {
        let mut values = BTreeSet::new();
        for scrape in self.before.into_iter().chain([self.after]) {
            for (labels, _) in scrape.series(name) {
                values.extend(label(labels, key));
            }
        }
        values.remove("");
        if values.len() > MAX_LABEL_VALUES {
            return Vec::new();
        }
        values.into_iter().map(str::to_owned).collect()
    }

    fn histogram(&mut self, latency: Latency) -> Option<HistogramDelta> {
        let name = self.choose(histogram_names(latency), "_count");
        let count_name = format!("{name}_count");
        let count = self.counter(&count_name, |_| true)?;
        let sum = self.counter(&format!("{name}_sum"), |_| true)?;
        let histograms = self.after.series(&count_name).len();
        let buckets = self.buckets(&format!("{name}_bucket"), histograms);
        let buckets = buckets.filter(|buckets| are_consistent(buckets, count));
        Some(HistogramDelta {
            sum,
            count,
            buckets: buckets.unwrap_or_default(),
        })
    }

    /// The deltas of the buckets in `name`, if each of so many `histograms` has every bound.
    fn buckets(&mut self, name: &str, histograms: usize) -> Option<Vec<CumulativeBucket>> {
        let bounds = self.values_of(name, "le");
        if bounds.len() * histograms != self.after.series(name).len() {
            return None;
        }
        let mut buckets = Vec::new();
        for bound in &bounds {
            let count = self.counter(name, |labels| label(labels, "le") == Some(bound))?;
            let bound_s = bound.parse().ok().filter(|&bound: &f64| bound >= 0.0)?;
            buckets.push(CumulativeBucket { bound_s, count });
        }
        buckets.sort_by(|a, b| a.bound_s.total_cmp(&b.bound_s));
        Some(buckets)
    }
}

/// Whether the counts never fall, and end at infinity with the histogram's own `count`.
fn are_consistent(buckets: &[CumulativeBucket], count: f64) -> bool {
    let is_close = |a: f64, b: f64| (a - b).abs() <= 1e-12 * a.max(b);
    let never_fall = buckets.is_sorted_by(|a, b| a.count <= b.count || is_close(a.count, b.count));
    let holds_all =
        |last: &CumulativeBucket| last.bound_s == f64::INFINITY && is_close(last.count, count);
    never_fall && buckets.last().is_some_and(holds_all)
}

impl ScrapeDelta {
    /// The changes from `before`, or from the server's start, to `after`.
    pub fn new(before: Option<&Scrape>, after: &Scrape) -> Self {
        let seconds = before.and_then(|before| Some(after.at? - before.at?));
        let mut pair = ScrapePair {
            before,
            after,
            delta: Self {
                seconds,
                ..Self::default()
            },
        };
        for (key, names) in COUNTERS {
            if let Some(change) = pair.counter(pair.choose(names, ""), |_| true) {
                pair.delta.counters.insert(key, change);
            }
        }
        let finished = "request_success_total";
        for reason in pair.values_of(finished, "finished_reason") {
            let change = pair.counter(finished, |labels| {
                label(labels, "finished_reason") == Some(&reason)
            });
            pair.delta.finish_reasons.insert(reason, change);
        }
        pair.delta.latencies = Latency::ALL.map(|latency| pair.histogram(latency));

        let mut delta = pair.delta;
        let prefix = delta.get("hits").zip(delta.get("queries"));
        delta.hits_exceed_queries = prefix.is_some_and(|(hits, queries)| hits > queries);
        if prefix.is_none() || delta.hits_exceed_queries {
            delta
                .counters
                .retain(|&key, _| key != "hits" && key != "queries");
        }
        delta
    }

    /// The change of the counter with this key in [`COUNTERS`].
    pub fn get(&self, key: &str) -> Option<f64> {
        self.counters.get(key).copied()
    }

    /// The changes over this interval and `next`. What is unknown in either is unknown.
    pub fn plus(mut self, next: &Self) -> Self {
        let sum = |a: Option<f64>, b: Option<f64>| Some(a? + b?);
        self.seconds = sum(self.seconds, next.seconds);
        self.series_changed |= next.series_changed;
        self.hits_exceed_queries |= next.hits_exceed_queries;
        self.counters
            .retain(|key, _| next.counters.contains_key(key));
        for (key, total) in &mut self.counters {
            *total += next.counters[key];
        }
        for reason in next.finish_reasons.keys() {
            self.finish_reasons.entry(reason.clone()).or_insert(None);
        }
        for (reason, total) in &mut self.finish_reasons {
            *total = sum(*total, next.finish_reasons.get(reason).copied().flatten());
        }
        for (total, next) in self.latencies.iter_mut().zip(&next.latencies) {
            *total = match (total.take(), next) {
                (Some(total), Some(next)) => Some(total.plus(next)),
                _ => None,
            };
        }
        self
    }
}

impl HistogramDelta {
    fn plus(mut self, next: &Self) -> Self {
        self.sum += next.sum;
        self.count += next.count;
        let bound = |bucket: &CumulativeBucket| bucket.bound_s;
        if self
            .buckets
            .iter()
            .map(bound)
            .ne(next.buckets.iter().map(bound))
        {
            self.buckets.clear();
        }
        for (bucket, more) in self.buckets.iter_mut().zip(&next.buckets) {
            bucket.count += more.count;
        }
        self
    }

    /// The mean, or a percentile interpolated within its bucket, in milliseconds.
    pub fn statistic_ms(&self, statistic: Statistic) -> Option<f64> {
        let mean = ratio(self.sum, self.count)?;
        let Statistic::Percentile(percent) = statistic else {
            return Some(mean * 1e3);
        };
        let rank = percent / 100.0 * self.count;
        let index = self
            .buckets
            .iter()
            .position(|bucket| bucket.count >= rank)?;
        let upper = self.buckets[index];
        let lower = self.buckets[..index].last().copied();
        if upper.bound_s.is_infinite() {
            return Some(lower?.bound_s * 1e3);
        }
        let lower = lower.unwrap_or_default();
        let width_s = upper.bound_s - lower.bound_s;
        let seconds = lower.bound_s + width_s * (rank - lower.count) / (upper.count - lower.count);
        Some(seconds * 1e3)
    }
}
