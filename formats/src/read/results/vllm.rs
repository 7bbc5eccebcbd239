//! `vllm bench serve --save-result`, with or without `--save-detailed`.

use std::collections::BTreeMap;

use dryserve_reports::{Latency, LatencyKey, Sample, Statistic, ratio};
use dryserve_sim::Record;
use serde_json::Value;

use super::object::{JsonCount, LazyObject};
use crate::read::error::{all_plausible, plausible};
use crate::read::round::{Round, completed_record};

/// One run of `vllm bench serve`.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct BenchResult {
    /// The model, as the server named it.
    pub model_id: Option<String>,
    /// Requests that were sent.
    pub num_prompts: u64,
    /// Requests a second, or `None` if all were sent at once.
    pub request_rate: Option<f64>,
    /// The shape of the gamma distribution of gaps: 1 is Poisson, and lower is burstier.
    pub burstiness: Option<f64>,
    /// The most requests that the client kept open.
    pub max_concurrency: Option<u32>,
    /// Requests that succeeded.
    pub completed: u64,
    /// Seconds from the start to the last response.
    pub duration: f64,
    /// The prompt tokens of those that succeeded.
    pub total_input_tokens: Option<u64>,
    /// Their output tokens.
    pub total_output_tokens: Option<u64>,
    /// Requests a second that met the limits given to the client.
    pub request_goodput: Option<f64>,
    /// Each request's prompt length, if the file is detailed.
    pub input_lens: Vec<u32>,
    /// Each one's output length. It is 0 for one that failed.
    pub output_lens: Vec<u32>,
    /// Each one's start in seconds from the first, if the file is detailed and new enough.
    pub start_times: Vec<f64>,
    latencies: BTreeMap<String, f64>,
    records: Vec<Record>,
}

impl BenchResult {
    /// The latency named `key`, such as `mean_ttft_ms`: as stored, or else from the detailed arrays.
    pub fn latency(&self, key: &str) -> Option<f64> {
        let value = self
            .latencies
            .get(&key.parse::<LatencyKey>().ok()?.to_string());
        value.copied().filter(|_| self.completed > 0)
    }

    pub(super) fn new(file: &LazyObject) -> Result<Self, String> {
        let JsonCount(completed) = file.require("completed")?;
        let count = |key| {
            file.get(key)
                .map(|count| count.map(|JsonCount(count)| count))
        };
        let lengths = |key| -> Result<Vec<u32>, String> {
            let counts: Vec<JsonCount> = file.get(key)?.unwrap_or_default();
            let length =
                |JsonCount(n)| u32::try_from(n).map_err(|_| format!("`{key}`: {n} is too long"));
            counts.into_iter().map(length).collect()
        };
        let mut result = Self {
            model_id: file.get("model_id")?,
            num_prompts: count("num_prompts")?.unwrap_or(completed),
            request_rate: finite(file, "request_rate")?,
            burstiness: finite(file, "burstiness")?,
            max_concurrency: count("max_concurrency")?.and_then(|limit| limit.try_into().ok()),
            completed,
            duration: plausible("duration", file.require("duration")?)?,
            total_input_tokens: count("total_input_tokens")?,
            total_output_tokens: count("total_output_tokens")?,
            // Older files have the colon.
            request_goodput: file
                .figure("request_goodput")?
                .or(file.figure("request_goodput:")?),
            input_lens: lengths("input_lens")?,
            output_lens: lengths("output_lens")?,
            start_times: file.get("start_times")?.unwrap_or_default(),
            ..Self::default()
        };
        result.count_starts_from_zero();
        result.add_details(file)?;
        // What the file stores wins over what was worked out.
        for name in file.keys() {
            if name.ends_with("_ms")
                && let Ok(key) = name.parse::<LatencyKey>()
                && let Some(ms) = file.figure(name)?
            {
                result.latencies.insert(key.to_string(), ms);
            }
        }
        Ok(result)
    }

    fn count_starts_from_zero(&mut self) {
        // A request that failed may have no true start.
        let requests = self.start_times.iter().zip(&self.output_lens);
        let succeeded = requests.filter(|(_, output_len)| **output_len > 0);
        let first_s = succeeded
            .map(|(start_s, _)| *start_s)
            .reduce(f64::min)
            .unwrap_or(0.0);
        for start_s in &mut self.start_times {
            *start_s = (*start_s - first_s).max(0.0);
        }
    }

    /// Works out the usual latencies from the arrays, since a file stores only some of them.
    fn add_details(&mut self, file: &LazyObject) -> Result<(), String> {
        let ttfts: Vec<f64> = file.get("ttfts")?.unwrap_or_default();
        let itls: Vec<Vec<f64>> = file.get("itls")?.unwrap_or_default();
        let e2els: Vec<f64> = file.get("latencies")?.unwrap_or_default();
        let lengths = [
            ttfts.len(),
            itls.len(),
            e2els.len(),
            self.input_lens.len(),
            self.start_times.len(),
        ];
        if lengths
            .iter()
            .any(|&length| length > 0 && length != self.output_lens.len())
        {
            return Err("its arrays of requests differ in length; is the file edited?".to_owned());
        }
        all_plausible("ttfts", &ttfts)?;
        all_plausible("latencies", &e2els)?;
        all_plausible("itls", itls.iter().flatten())?;

        let succeeded: Vec<_> = (0..ttfts.len().min(itls.len()))
            .filter(|&i| self.output_lens[i] > 0)
            .collect();
        for &index in &succeeded {
            let e2el = e2els
                .get(index)
                .copied()
                .unwrap_or(ttfts[index] + itls[index].iter().sum::<f64>());
            let sent = self.start_times.get(index).copied().unwrap_or(0.0);
            self.records.push(completed_record(
                sent,
                ttfts[index],
                e2el,
                self.output_lens[index],
            ));
        }
        let mut sample = Sample::default();
        for latency in Latency::ALL {
            match latency {
                Latency::Itl => {
                    sample.fill(succeeded.iter().flat_map(|&i| &itls[i]).map(|s| s * 1e3))
                }
                _ => sample.fill(self.records.iter().filter_map(|record| latency.of(record))),
            };
            for statistic in Statistic::USUAL {
                let key = LatencyKey { statistic, latency }.to_string();
                if let Some(ms) = sample.statistic(statistic) {
                    self.latencies.insert(key, ms);
                }
            }
        }
        Ok(())
    }

    pub(super) fn round(self, label: String) -> Round {
        let mut round = Round::new("vllm-bench", label);
        round.set("completed", self.completed);
        round.set("total_input_tokens", self.total_input_tokens);
        round.set("total_output_tokens", self.total_output_tokens);
        round.set("duration", self.duration);
        let rate = |total: Option<u64>| ratio(total? as f64, self.duration);
        round.set("request_throughput", rate(Some(self.completed)));
        round.set("output_throughput", rate(self.total_output_tokens));
        round.set("failed", self.num_prompts.saturating_sub(self.completed));
        round.set("request_goodput", self.request_goodput);
        round.set("model", self.model_id);
        round.set("request_rate", self.request_rate);
        round.set("burstiness", self.burstiness);
        round.set("max_concurrency", self.max_concurrency);
        for (key, &ms) in &self.latencies {
            round.set(key, ms);
        }
        round.forget_latencies_of_no_request();
        round.plotted.records = self.records;
        round
    }
}

/// The number under `key`, which may also be the string `"inf"`.
fn finite(file: &LazyObject, key: &str) -> Result<Option<f64>, String> {
    match file.get(key)? {
        Some(Value::String(text)) if text.parse() == Ok(f64::INFINITY) => Ok(None),
        _ => file.figure(key),
    }
}
