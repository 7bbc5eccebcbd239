//! The requests that a point's client sent.

use std::collections::BTreeMap;

use std::path::Path;

use dryserve_sim::{MAX_TOKENS, Nanos, Text, Workload, random};
use dryserve_workloads::{Table, WorkloadOptions};
use serde::Deserialize;

use super::case::Load;
use super::point::Row;
use super::{Error, Recipe};

/// A short run with drawn lengths is repeated with other draws until it has this many requests.
const ENOUGH_REQUESTS: u32 = 240;
const MOST_REPEATS: u32 = 6;
/// Requests for each client of a closed loop whose total is not given.
const ROUNDS: u32 = 10;
/// The prompt pool of inference-perf's shared-prefix load, where a point does not give it.
const POOL_GROUPS: u32 = 10;
const POOL_PROMPTS: u32 = 100;
/// inference-perf gives up on a request after this long.
const INFERENCE_PERF_TIMEOUT_S: f64 = 300.0;

fn need<T>(value: Option<T>, column: &str) -> Result<T, Error> {
    value.ok_or_else(|| Error::Input(format!("`{column}` is not given")))
}

fn tokens(length: f64) -> u32 {
    (length.round() as u32).clamp(1, MAX_TOKENS / 4)
}

impl Recipe {
    /// The runs whose mean is the prediction.
    pub(super) fn loads(&self) -> Result<Vec<Load>, Error> {
        if self.load == "trace" {
            return Ok(vec![self.recorded()?]);
        }
        let (concurrency, rate) = match self.load.as_str() {
            "closed" => (Some(need(self.concurrency, "concurrency")?), None),
            "open" => (None, Some(need(self.rate_rps, "rate_rps")?)),
            "burst" => (None, None),
            other => {
                let known = ["closed", "open", "burst", "trace"];
                return Err(dryserve_sim::UnknownName::new("load", other, known).into());
            }
        };
        let rounds = concurrency.map(|clients| clients.saturating_mul(ROUNDS));
        let count = need(self.num_requests.or(rounds), "num_requests")?;
        let pacing = WorkloadOptions {
            num_prompts: Some(count),
            request_rate: Some(rate.unwrap_or(f64::INFINITY)),
            max_concurrency: concurrency,
            random_input_len: Some(1),
            random_output_len: Some(1),
            ..WorkloadOptions::default()
        };
        let is_drawn = rate.is_some() || self.length_dist.starts_with("uniform");
        let repeats = if is_drawn {
            ENOUGH_REQUESTS.div_ceil(count).min(MOST_REPEATS)
        } else {
            1
        };
        let run = |seed: u32| {
            let paced = pacing.build(seed.into())?.workload.requests;
            let workload = self.requests(
                paced.iter().map(|request| request.arrival),
                None,
                seed.into(),
            )?;
            Ok(Load {
                workload: Workload {
                    max_concurrency: concurrency,
                    ..workload
                },
                warm_up: 0,
            })
        };
        (0..repeats).map(run).collect()
    }

    /// A request for each arrival, with lengths by `length_dist`.
    fn requests(
        &self,
        arrivals: impl Iterator<Item = Nanos>,
        recorded_input: Option<f64>,
        seed: u64,
    ) -> Result<Workload, Error> {
        let input = need(recorded_input.or(self.input_len), "input_len")?;
        let output = need(self.output_len, "output_len")?;
        let (low, high) = self.spread()?;
        let mut workload = Workload::default();
        let pool = self.pool(&mut workload, tokens(input));
        for (index, arrival) in arrivals.enumerate() {
            let draw = |nominal: f64, which: u64| {
                let share = random::share(seed, 2 * index as u64 + which);
                tokens(nominal * (low + (high - low) * share))
            };
            // The client takes the prompts of a pool in turn.
            let prompt = match index.checked_rem(pool.len()) {
                Some(turn) => pool[turn],
                None => workload.corpus.append(Text::EMPTY, draw(input, 0)),
            };
            workload.push(arrival, prompt, draw(output, 1));
        }
        Ok(workload)
    }

    /// The least and the greatest length, as shares of the nominal one.
    fn spread(&self) -> Result<(f64, f64), Error> {
        if ["", "fixed", "prompt_pool"].contains(&self.length_dist.as_str()) {
            return Ok((1.0, 1.0));
        }
        let ends = self
            .length_dist
            .strip_prefix("uniform_")
            .and_then(|ends| ends.split_once("_to_"));
        ends.and_then(|(low, high)| Some((low.parse().ok()?, high.parse().ok()?)))
            .ok_or_else(|| {
                let known = "fixed, prompt_pool, or such as uniform_0.8_to_1.0";
                Error::Input(format!(
                    "`length_dist` is `{}`; it can be {known}",
                    self.length_dist
                ))
            })
    }

    /// The prompts that are reused, if any are.
    fn pool(&self, workload: &mut Workload, length: u32) -> Vec<Text> {
        if self.length_dist != "prompt_pool" {
            return Vec::new();
        }
        let prompts = self.distinct_prompts.unwrap_or(POOL_PROMPTS).min(1 << 20);
        let shared = self.shared_prefix_len.unwrap_or(0).min(length);
        let groups = self.prefix_groups.unwrap_or(POOL_GROUPS).min(prompts) as usize;
        let corpus = &mut workload.corpus;
        let prefixes: Vec<_> = (0..groups)
            .map(|_| corpus.append(Text::EMPTY, shared))
            .collect();
        let prompt = |index| corpus.append(prefixes[index % groups], length - shared);
        (0..prompts as usize).map(prompt).collect()
    }

    fn recorded(&self) -> Result<Load, Error> {
        let folder = self.folder.join(&self.case_dir);
        let find = |names: [&str; 2]| {
            names
                .map(|name| folder.join(name))
                .into_iter()
                .find(|path| path.is_file())
        };
        if let Some(path) = find(["workload.jsonl.gz", "workload.jsonl"]) {
            return Ok(Load {
                workload: read_token_ids(&path)?,
                warm_up: 0,
            });
        }
        let path = find(["requests.csv.gz", "requests.csv"]);
        let missing = || {
            Error::file(
                &folder,
                "`case_dir` has no workload.jsonl.gz or requests.csv.gz",
            )
        };
        self.staged(&path.ok_or_else(missing)?)
    }

    /// The stage of an inference-perf run whose rate is this point's, after those before it.
    fn staged(&self, path: &Path) -> Result<Load, Error> {
        let mut table = Table::open(path, &["arrival_us", "stage", "input_tokens"])?;
        let (mut stages, mut inputs) = (BTreeMap::<u64, Vec<Nanos>>::new(), Vec::new());
        while table.next_row()? {
            let row = Row(&table);
            let arrival = Nanos::from_micros(row.need("arrival_us")?);
            stages
                .entry(row.need("stage")? as u64)
                .or_default()
                .push(arrival);
            inputs.extend(row.positive("input_tokens")?);
        }
        let stages: Vec<_> = stages.into_values().collect();
        let gap = |arrivals: &Vec<Nanos>| {
            let seconds = (arrivals[arrivals.len() - 1] - arrivals[0]).as_secs();
            (arrivals.len() as f64 / seconds - self.rate_rps.unwrap_or(0.0)).abs()
        };
        let stage = (0..stages.len()).min_by(|&a, &b| gap(&stages[a]).total_cmp(&gap(&stages[b])));
        let stage = stage.ok_or_else(|| Error::file(path, "has no requests"))?;
        let input = (!inputs.is_empty()).then(|| inputs.iter().sum::<f64>() / inputs.len() as f64);
        let mut workload = self.requests(stages[..=stage].iter().flatten().copied(), input, 0)?;
        workload.classes[0].timeout = Some(Nanos::from_secs(INFERENCE_PERF_TIMEOUT_S));
        Ok(Load {
            warm_up: workload.requests.len() - stages[stage].len(),
            workload,
        })
    }
}

/// Reads requests with their prompts' token ids, which say what the prompts share.
fn read_token_ids(path: &Path) -> Result<Workload, Error> {
    #[derive(Deserialize)]
    struct Line {
        arrival_time_ns: u64,
        output_toks: u32,
        input_tok_ids: Vec<u32>,
    }
    let mut workload = Workload::default();
    let mut prompts = BTreeMap::<Vec<u32>, Text>::new();
    for line in
        serde_json::Deserializer::from_reader(dryserve_studies::input::open(path)?).into_iter()
    {
        let Line {
            arrival_time_ns,
            output_toks,
            input_tok_ids: ids,
        } = line.map_err(|error| Error::file(path, error))?;
        // The longest shared prefix is with a neighbour in sorted order.
        let (before, after) = (
            prompts.range(..ids.clone()).next_back(),
            prompts.range(ids.clone()..).next(),
        );
        let shared = before.into_iter().chain(after).map(|(other, &text)| {
            let same = other.iter().zip(&ids).take_while(|(a, b)| a == b).count();
            workload.corpus.prefix(text, same as u32)
        });
        let shared = shared
            .max_by_key(|text| text.tokens())
            .unwrap_or(Text::EMPTY);
        let prompt = workload.corpus.append(
            shared,
            tokens(ids.len() as f64).saturating_sub(shared.tokens()),
        );
        workload.push(Nanos(arrival_time_ns), prompt, tokens(output_toks.into()));
        prompts.insert(ids, prompt);
    }
    Ok(workload)
}
