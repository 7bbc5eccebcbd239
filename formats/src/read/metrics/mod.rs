//! Scrapes of vLLM's `/metrics`.

mod delta;
mod names;
mod scrape;

use delta::ScrapeDelta;
use dryserve_reports::{Latency, ratio};
pub use scrape::{Scrape, read_scrapes};
use serde_json::{Map, Value};

use super::round::{FigureCurve, Round};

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
        let mut rounds = Vec::new();
        for (index, delta) in self.deltas().iter().enumerate() {
            rounds.push(round(
                format!("interval {index}"),
                delta,
                &self.0[index + 1],
            ));
        }
        rounds
    }

    fn deltas(&self) -> Vec<ScrapeDelta> {
        let pairs = self.0.windows(2);
        pairs
            .map(|pair| ScrapeDelta::new(Some(&pair[0]), &pair[1]))
            .collect()
    }

    /// One round for them all, without the intervals in which a counter was reset. A single scrape
    /// gives what its counters hold since the server started.
    pub fn overall(&self) -> Option<Round> {
        let last = self.0.last()?;
        let deltas = self.deltas();
        let Some(last_delta) = deltas.last() else {
            return Some(since_start(last));
        };
        let mut total: Option<ScrapeDelta> = None;
        for delta in deltas.iter().filter(|delta| !delta.reset) {
            total = Some(match total {
                Some(total) => total.plus(delta),
                None => delta.clone(),
            });
        }
        let mut overall = round("overall".into(), total.as_ref().unwrap_or(last_delta), last);
        let resets = deltas.iter().filter(|delta| delta.reset).count();
        if total.is_some() && resets > 0 {
            overall.note(format!(
                "Intervals in which a counter was reset are left out: {resets}."
            ));
        }
        if deltas.len() > 1 {
            overall.plotted.curves = self.curves(&deltas);
        }
        Some(overall)
    }

    /// Each of [`CURVES`], with a point at the end of each interval whose time is known.
    fn curves(&self, deltas: &[ScrapeDelta]) -> Vec<FigureCurve> {
        let mut curves = CURVES.map(|key| FigureCurve {
            key,
            label: String::new(),
            points: Vec::new(),
        });
        for (delta, after) in deltas.iter().zip(&self.0[1..]) {
            if let Some(start_s) = self.0[0].at
                && let Some(end_s) = after.at
            {
                let interval = round(String::new(), delta, after);
                for curve in &mut curves {
                    let value = interval.get(curve.key).unwrap_or(f64::NAN);
                    curve.points.push((end_s - start_s, value));
                }
            }
        }
        curves.into()
    }
}

fn since_start(scrape: &Scrape) -> Round {
    let mut round = round(
        "since start".into(),
        &ScrapeDelta::new(None, scrape),
        scrape,
    );
    round.notes.retain(|note| note != NO_TIME);
    round.note("One scrape gives totals since the server started. Rates need a second one.");
    round
}

const NO_TIME: &str =
    "The time between the scrapes is unknown, so there are no rates; give --elapsed.";

fn round(label: String, delta: &ScrapeDelta, after: &Scrape) -> Round {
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

fn describe_counters(delta: &ScrapeDelta, round: &mut Round) {
    let rate = |change: Option<f64>| ratio(change?, delta.seconds?);
    let share = |part, whole| ratio(delta.get(part)?, delta.get(whole)?);
    let completed = completed_requests(delta);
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
    for (key, counter) in counts {
        round.set_count(key, delta.get(counter));
    }
    let mut by_reason = Map::new();
    let mut rates_by_reason = Map::new();
    for (reason, &change) in &delta.finish_reasons {
        let requests = change.map(|requests| requests.round() as u64);
        by_reason.insert(reason.clone(), Value::from(requests));
        rates_by_reason.insert(reason.clone(), Value::from(rate(change)));
    }
    round.set("finish_reasons", by_reason);
    round.set("finish_reasons_per_second", rates_by_reason);
    for (latency, histogram) in Latency::ALL.into_iter().zip(&delta.latencies) {
        round.set_latency(latency, |statistic| {
            histogram.as_ref()?.statistic_ms(statistic)
        });
    }

    note_limits(delta, round);
}

/// vLLM counts aborts and errors among its "successes".
fn completed_requests(delta: &ScrapeDelta) -> Option<f64> {
    let with_reason = |name| delta.finish_reasons.get(name).copied().unwrap_or(Some(0.0));
    Some(delta.get("finished")? - with_reason("abort")? - with_reason("error")?)
}

/// Says why figures are unknown or rough.
fn note_limits(delta: &ScrapeDelta, round: &mut Round) {
    if delta.reset {
        round.note(
            "A counter went down, so its change is unknown: the server restarted, or the scrapes \
             are in reverse order.",
        );
    }
    if delta.series_changed {
        round.note(
            "The scrapes do not have the same series, so the change of some counters is unknown.",
        );
    }
    if delta.hits_exceed_queries {
        round.note("There are more prefix-cache hits than queries, so the hit rate is unknown.");
    }
    if delta.seconds.is_none() {
        round.note(NO_TIME);
    }
    if round.get("p99_ttft_ms").is_some() {
        round.note(
            "Percentiles are interpolated within wide buckets, and are rough. Means are exact.",
        );
    }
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
    if !has_counters
        && let Some(rate) = mean("gpu_prefix_cache_hit_rate")
        && rate <= 1.0
    {
        round.set("prefix_cache_hit_rate", rate);
        round.note("The V0 engine reports its hit rate since it started, not over the interval.");
    }
}
