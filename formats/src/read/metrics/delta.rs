//! What counters did between two scrapes, by the rules of 1Panel's vLLM monitor.
//!
//! A counter's delta is unknown, and never zero, if the metric is absent, if the two scrapes have
//! different series of it, or if any series went down.

use std::collections::BTreeMap;

use super::scrape::{Labels, Scrape, label};
use dryserve_reports::ratio;
use dryserve_reports::{Latency, Statistic};

/// The counters that are read: a key, and its metric's names from the newest.
const COUNTERS: [(&str, &[&str]); 9] = [
    ("input", &["prompt_tokens_total"]),
    ("output", &["generation_tokens_total"]),
    ("finished", &["request_success_total"]),
    ("preemptions", &["num_preemptions_total"]),
    ("steps", &["iteration_tokens_total_count"]),
    (
        "queries",
        &[
            "prefix_cache_queries_total",
            "gpu_prefix_cache_queries_total",
        ],
    ),
    (
        "hits",
        &["prefix_cache_hits_total", "gpu_prefix_cache_hits_total"],
    ),
    ("drafts", &["spec_decode_num_draft_tokens_total"]),
    ("accepted", &["spec_decode_num_accepted_tokens_total"]),
];

/// The names of a latency's histogram, from the newest.
fn histogram_names(latency: Latency) -> &'static [&'static str] {
    match latency {
        Latency::Ttft => &["time_to_first_token_seconds"],
        Latency::Tpot => &["request_time_per_output_token_seconds"],
        Latency::Itl => &[
            "inter_token_latency_seconds",
            "time_per_output_token_seconds",
        ],
        Latency::E2el => &["e2e_request_latency_seconds"],
    }
}

/// Whether `name` is one of those counters, or a part of one of those histograms.
pub(super) fn is_counter(name: &str) -> bool {
    let family = ["_bucket", "_count", "_sum"]
        .into_iter()
        .find_map(|part| name.strip_suffix(part));
    COUNTERS.iter().any(|(_, names)| names.contains(&name))
        || family.is_some_and(|family| {
            Latency::ALL
                .iter()
                .any(|&l| histogram_names(l).contains(&family))
        })
}

/// The changes over an interval. Those of successive intervals can be added.
#[derive(Debug, Clone, Default)]
pub(super) struct Delta {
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
    pub latencies: [Option<Histogram>; 4],
}

/// Seconds that were observed in an interval.
#[derive(Debug, Clone, Default)]
pub(super) struct Histogram {
    sum: f64,
    count: f64,
    /// Upper bounds and the counts up to them. It is empty if the buckets are inconsistent.
    buckets: Vec<(f64, f64)>,
}

/// Two scrapes, while their delta is taken. With none before, every series starts from zero.
struct Pair<'a> {
    before: Option<&'a Scrape>,
    after: &'a Scrape,
    delta: Delta,
}

impl Pair<'_> {
    /// The first of `names` that the later scrape has with `suffix`.
    fn choose(&self, names: &[&'static str], suffix: &str) -> &'static str {
        let is_there = |name: &&&str| !self.after.series(&format!("{name}{suffix}")).is_empty();
        names.iter().find(is_there).unwrap_or(&names[0])
    }

    /// The delta of the series of `name` that `keep` accepts.
    fn counter(&mut self, name: &str, keep: impl Fn(&Labels) -> bool) -> Option<f64> {
        let kept = |scrape: &'_ Scrape| -> Vec<(Labels, f64)> {
            scrape
                .series(name)
                .iter()
                .filter(|(labels, _)| keep(labels))
                .cloned()
                .collect()
        };
        let after = kept(self.after);
        let Some(before) = self.before.map(kept) else {
            return after.iter().map(|(_, value)| *value).reduce(|a, b| a + b);
        };
        if !before
            .iter()
            .map(|series| &series.0)
            .eq(after.iter().map(|series| &series.0))
        {
            self.delta.series_changed = true;
            return None;
        }
        let changes = || {
            before
                .iter()
                .zip(&after)
                .map(|(before, after)| after.1 - before.1)
        };
        let reset = changes().any(|change| change < 0.0);
        self.delta.reset |= reset;
        changes().reduce(|a, b| a + b).filter(|_| !reset)
    }

    /// The values that the label `key` has in the metric `name` in either scrape, if they are few.
    fn values_of(&self, name: &str, key: &str) -> Vec<String> {
        const MOST_VALUES: usize = 200;
        let series = self
            .before
            .into_iter()
            .chain([self.after])
            .flat_map(|scrape| scrape.series(name));
        let values: std::collections::BTreeSet<_> = series
            .filter_map(|(labels, _)| label(labels, key))
            .filter(|v| !v.is_empty())
            .collect();
        if values.len() > MOST_VALUES {
            Vec::new()
        } else {
            values.into_iter().map(str::to_owned).collect()
        }
    }

    fn histogram(&mut self, latency: Latency) -> Option<Histogram> {
        let name = self.choose(histogram_names(latency), "_count");
        let count_name = format!("{name}_count");
        let count = self.counter(&count_name, |_| true)?;
        let sum = self.counter(&format!("{name}_sum"), |_| true)?;
        let buckets = self.buckets(
            &format!("{name}_bucket"),
            self.after.series(&count_name).len(),
        );
        let close = |a: f64, b: f64| (a - b).abs() <= 1e-12 * a.max(b);
        let consistent = |buckets: &Vec<(f64, f64)>| {
            buckets
                .windows(2)
                .all(|pair| pair[0].1 <= pair[1].1 || close(pair[0].1, pair[1].1))
                && buckets
                    .last()
                    .is_some_and(|&(bound, all)| bound == f64::INFINITY && close(all, count))
        };
        Some(Histogram {
            sum,
            count,
            buckets: buckets.filter(consistent).unwrap_or_default(),
        })
    }

    /// The deltas of the buckets in `name`, if each of so many `histograms` has every bound.
    fn buckets(&mut self, name: &str, histograms: usize) -> Option<Vec<(f64, f64)>> {
        let bounds = self.values_of(name, "le");
        if bounds.len() * histograms != self.after.series(name).len() {
            return None;
        }
        let bucket = |bound: &String| {
            let count = self.counter(name, |labels| label(labels, "le") == Some(bound))?;
            Some((
                bound.parse::<f64>().ok().filter(|bound| *bound >= 0.0)?,
                count,
            ))
        };
        let mut buckets: Vec<_> = bounds.iter().map(bucket).collect::<Option<_>>()?;
        buckets.sort_by(|a, b| a.0.total_cmp(&b.0));
        Some(buckets)
    }
}

impl Delta {
    /// The changes from `before`, or from the server's start, to `after`.
    pub fn new(before: Option<&Scrape>, after: &Scrape) -> Self {
        let seconds = before.and_then(|before| Some(after.at? - before.at?));
        let mut pair = Pair {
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
            .retain(|key, total| next.get(key).map(|change| *total += change).is_some());
        next.finish_reasons
            .keys()
            .for_each(|key| _ = self.finish_reasons.entry(key.clone()).or_default());
        for (reason, total) in &mut self.finish_reasons {
            *total = sum(*total, next.finish_reasons.get(reason).copied().flatten());
        }
        for (total, next) in self.latencies.iter_mut().zip(&next.latencies) {
            *total = total
                .take()
                .zip(next.as_ref())
                .map(|(total, next)| total.plus(next));
        }
        self
    }
}

impl Histogram {
    fn plus(self, next: &Self) -> Self {
        let bound = |bucket: &(f64, f64)| bucket.0;
        let same_bounds = self
            .buckets
            .iter()
            .map(bound)
            .eq(next.buckets.iter().map(bound));
        let pairs = self
            .buckets
            .iter()
            .zip(&next.buckets)
            .filter(|_| same_bounds);
        let buckets = pairs.map(|(a, b)| (a.0, a.1 + b.1)).collect();
        Self {
            sum: self.sum + next.sum,
            count: self.count + next.count,
            buckets,
        }
    }

    /// The mean, or a percentile interpolated within its bucket, in milliseconds.
    pub fn statistic_ms(&self, statistic: Statistic) -> Option<f64> {
        let mean = ratio(self.sum, self.count)?;
        let Statistic::Percentile(percent) = statistic else {
            return Some(mean * 1e3);
        };
        let rank = percent / 100.0 * self.count;
        let index = self.buckets.iter().position(|&(_, count)| count >= rank)?;
        let (bound, count) = self.buckets[index];
        let below = index.checked_sub(1).map(|index| self.buckets[index]);
        let seconds = match below.unwrap_or((0.0, 0.0)) {
            _ if bound.is_infinite() => below?.0,
            (lower, fewer) => lower + (bound - lower) * (rank - fewer) / (count - fewer),
        };
        Some(seconds * 1e3)
    }
}
