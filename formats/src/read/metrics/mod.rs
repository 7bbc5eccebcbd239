//! Scrapes of vLLM's `/metrics`.

mod delta;
mod scrape;

use delta::Delta;
pub use scrape::{Scrape, read_scrapes};
use serde_json::{Map, Value};

use super::Round;
use super::round::Curve;
use dryserve_reports::Latency;
use dryserve_reports::ratio;

/// The figures that are plotted over time.
pub(super) const CURVES: [&str; 7] = [
    "request_throughput",
    "output_throughput",
    "mean_ttft_ms",
    "prefix_cache_hit_rate",
    "waiting",
    "running",
    "kv_cache_usage",
];

/// Scrapes of one server, in the order in which they were taken.
#[derive(Debug, Clone, Default)]
pub struct Scrapes(pub Vec<Scrape>);

impl Scrapes {
    /// One round for each interval between two scrapes.
    pub fn intervals(&self) -> Vec<Round> {
        let interval = |(index, pair): (usize, &[Scrape])| {
            round(
                format!("interval {index}"),
                &Delta::new(Some(&pair[0]), &pair[1]),
                &pair[1],
            )
        };
        self.0.windows(2).enumerate().map(interval).collect()
    }

    /// One round for them all, without the intervals in which a counter was reset. A single scrape
    /// gives what its counters hold since the server started.
    pub fn overall(&self) -> Option<Round> {
        let last = self.0.last()?;
        let deltas: Vec<_> = self
            .0
            .windows(2)
            .map(|pair| Delta::new(Some(&pair[0]), &pair[1]))
            .collect();
        let mut kept = deltas.iter().filter(|delta| !delta.reset);
        let total = kept
            .next()
            .map(|first| kept.fold(first.clone(), Delta::plus));
        let mut overall = match (&total, deltas.last()) {
            (Some(delta), _) | (None, Some(delta)) => round("overall".into(), delta, last),
            (None, None) => return Some(since_start(last)),
        };
        let resets = deltas.iter().filter(|delta| delta.reset).count();
        if total.is_some() && resets > 0 {
            overall.note(format!(
                "Intervals in which a counter was reset are left out: {resets}."
            ));
        }
        if deltas.len() > 1 {
            let rounds = deltas
                .iter()
                .zip(&self.0[1..])
                .map(|(d, after)| (after.at, round(String::new(), d, after)));
            let points: Vec<_> = rounds
                .filter_map(|(at, round)| {
                    Some((at? - self.0[0].at?, CURVES.map(|key| round.get(key))))
                })
                .collect();
            for (index, key) in CURVES.into_iter().enumerate() {
                let points = points
                    .iter()
                    .map(|(at, values)| (*at, values[index].unwrap_or(f64::NAN)));
                overall.plotted.curves.push(Curve {
                    key,
                    label: String::new(),
                    points: points.collect(),
                });
            }
        }
        Some(overall)
    }
}

fn since_start(scrape: &Scrape) -> Round {
    let mut round = round("since start".into(), &Delta::new(None, scrape), scrape);
    round.notes.retain(|note| note != NO_TIME);
    round.note("One scrape gives totals since the server started. Rates need a second one.");
    round
}

const NO_TIME: &str =
    "The time between the scrapes is unknown, so there are no rates; give --elapsed.";

fn round(label: String, delta: &Delta, after: &Scrape) -> Round {
    let mut round = Round::new("prometheus", label);
    if delta.seconds.is_some_and(|seconds| seconds <= 0.0) {
        round.note("No time passed between the scrapes, so only the gauges are known.");
    } else {
        describe_counters(delta, &mut round);
    }
    describe_gauges(after, &mut round);
    if after.may_be_cut {
        round.note("The scrape's last line has no ending. If it is cut short, its value is wrong.");
    }
    round
}

fn describe_counters(delta: &Delta, round: &mut Round) {
    let rate = |change: Option<f64>| ratio(change?, delta.seconds?);
    let share = |part, whole| ratio(delta.get(part)?, delta.get(whole)?);
    let reason = |name| delta.finish_reasons.get(name).copied().unwrap_or(Some(0.0));
    let completed = (|| Some(delta.get("finished")? - reason("abort")? - reason("error")?))();
    round.set_count("completed", completed);
    round.set("duration", delta.seconds);
    round.set("request_throughput", rate(completed));
    round.set("input_throughput", rate(delta.get("input")));
    round.set("output_throughput", rate(delta.get("output")));
    round.set("prefix_cache_hit_rate", share("hits", "queries"));
    round.set("draft_acceptance_rate", share("accepted", "drafts"));
    let counts = [
        ("finished", "finished"),
        ("total_input_tokens", "input"),
        ("total_output_tokens", "output"),
        ("prefix_cache_hits", "hits"),
        ("prefix_cache_queries", "queries"),
        ("steps", "steps"),
        ("preemptions", "preemptions"),
    ];
    counts
        .into_iter()
        .for_each(|(key, counter)| round.set_count(key, delta.get(counter)));
    let by_reason = |value: &dyn Fn(Option<f64>) -> Value| -> Map<String, Value> {
        delta
            .finish_reasons
            .iter()
            .map(|(reason, &change)| (reason.clone(), value(change)))
            .collect()
    };
    round.set(
        "finish_reasons",
        by_reason(&|change| change.map(|n| n.round() as u64).into()),
    );
    round.set(
        "finish_reasons_per_second",
        by_reason(&|change| rate(change).into()),
    );
    for (latency, histogram) in Latency::ALL.into_iter().zip(&delta.latencies) {
        round.set_latency(latency, |statistic| {
            histogram.as_ref()?.statistic_ms(statistic)
        });
    }

    let notes = [
        (
            delta.reset,
            "A counter went down, so its change is unknown: the server restarted, or the scrapes are in reverse order.",
        ),
        (
            delta.series_changed,
            "The scrapes do not have the same series, so the change of some counters is unknown.",
        ),
        (
            delta.hits_exceed_queries,
            "There are more prefix-cache hits than queries, so the hit rate is unknown.",
        ),
        (delta.seconds.is_none(), NO_TIME),
        (
            round.get("p99_ttft_ms").is_some(),
            "Percentiles are interpolated within wide buckets, and are rough. Means are exact.",
        ),
    ];
    notes
        .into_iter()
        .filter(|(applies, _)| *applies)
        .for_each(|(_, note)| round.note(note));
}

fn describe_gauges(scrape: &Scrape, round: &mut Round) {
    let sum = |name| {
        scrape
            .series(name)
            .iter()
            .map(|(_, value)| *value)
            .reduce(|a, b| a + b)
    };
    let mean = |name| Some(sum(name)? / scrape.series(name).len() as f64);
    round.set_count("running", sum("num_requests_running"));
    round.set_count("waiting", sum("num_requests_waiting"));
    round.set(
        "kv_cache_usage",
        mean("kv_cache_usage_perc").or(mean("gpu_cache_usage_perc")),
    );
    if let Some((config, _)) = scrape.series("cache_config_info").first() {
        for name in ["block_size", "num_gpu_blocks"] {
            round.set(
                name,
                scrape::label(config, name).and_then(|text| text.parse::<u64>().ok()),
            );
        }
    }
    let has_counters = scrape
        .metrics
        .keys()
        .any(|name| name.ends_with("prefix_cache_queries_total"));
    if let Some(rate) =
        mean("gpu_prefix_cache_hit_rate").filter(|&rate| !has_counters && rate <= 1.0)
    {
        round.set("prefix_cache_hit_rate", rate);
        round.note("The V0 engine reports its hit rate since it started, not over the interval.");
    }
}
