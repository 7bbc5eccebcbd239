//! The result files of `vllm bench serve`, AIPerf and GuideLLM, each by its own definitions.

mod aiperf;
mod guidellm;
mod vllm;

use std::collections::BTreeMap;
use std::io::BufRead;

pub use aiperf::read_aiperf_csv;
use dryserve_sim::{Nanos, Outcome, Record};
use serde::de::{Deserialize, DeserializeOwned, Deserializer, MapAccess, Visitor};
use serde_json::error::Category;
use serde_json::value::RawValue;
pub use vllm::BenchResult;

use super::round::plausible;
use super::{ReadError, Round};

const LARGEST_FILE_GIB: u64 = 2;
/// The most results in one file, not counting AIPerf's records.
const MOST_RESULTS: usize = 10_000;
const MOST_KEYS: usize = 10_000;

/// The rounds of a result file: one for each result of vLLM's or load level of GuideLLM's, and one
/// for AIPerf's summary or all its records.
pub fn read_results(input: impl BufRead) -> Result<Vec<Round>, ReadError> {
    let (mut rounds, mut records) = (Vec::new(), aiperf::Records::default());
    for_each_object(input, |object| {
        if object.has("benchmarks") {
            rounds.extend(guidellm::rounds(object)?);
        } else if object.has("metadata") && object.has("metrics") {
            records.add(object)?;
        } else if object.has("completed") {
            rounds.push(BenchResult::new(object)?.round(format!("result {}", rounds.len())));
        } else {
            rounds.push(aiperf::summary(object)?);
        }
        check_count(rounds.len())
    })?;
    rounds.extend(records.round());
    if rounds.is_empty() {
        Err(ReadError::File("it holds no results".to_owned()))
    } else {
        Ok(rounds)
    }
}

/// The results in a file of `vllm bench serve --save-result`. With `--append-result` it has several.
///
/// ```
/// let file = r#"{"completed": 8, "duration": 2.0, "request_rate": "inf", "mean_ttft_ms": 41.5}"#;
/// let result = &dryserve_formats::read::read_bench_results(file.as_bytes())?[0];
/// assert_eq!((result.request_rate, result.latency("mean_ttft_ms")), (None, Some(41.5)));
/// # Ok::<(), dryserve_formats::read::ReadError>(())
/// ```
pub fn read_bench_results(input: impl BufRead) -> Result<Vec<BenchResult>, ReadError> {
    let mut results = Vec::new();
    for_each_object(input, |object| {
        results.push(BenchResult::new(object)?);
        check_count(results.len())
    })?;
    if results.is_empty() {
        Err(ReadError::File("it is empty".to_owned()))
    } else {
        Ok(results)
    }
}

fn check_count(results: usize) -> Result<(), String> {
    if results > MOST_RESULTS {
        Err(format!("a file may hold {MOST_RESULTS} results"))
    } else {
        Ok(())
    }
}

/// A JSON object whose values are parsed only when they are asked for.
#[derive(Default)]
struct Object(BTreeMap<String, Box<RawValue>>);

impl<'de> Deserialize<'de> for Object {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Object {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "an object of at most {MOST_KEYS} keys")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = entries.next_entry()? {
            self.0.insert(key, value);
            if self.0.len() > MOST_KEYS {
                return Err(serde::de::Error::invalid_length(self.0.len(), &self));
            }
        }
        Ok(self)
    }
}

impl Object {
    fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    /// The value of `key`, unless it is absent or null.
    fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, String> {
        let Some(raw) = self.0.get(key) else {
            return Ok(None);
        };
        serde_json::from_str(raw.get()).map_err(|error| {
            // The position would count from the start of the value.
            let cause = error.to_string();
            format!(
                "`{key}`: {}",
                cause
                    .rsplit_once(" at line ")
                    .map_or(&*cause, |(cause, _)| cause)
            )
        })
    }

    fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T, String> {
        self.get(key)?
            .ok_or_else(|| format!("`{key}` is missing; is this a benchmark's result?"))
    }

    /// The measurement under `key`.
    fn figure(&self, key: &str) -> Result<Option<f64>, String> {
        self.get(key)?
            .map(|value| plausible(key, value))
            .transpose()
    }
}

fn for_each_object(
    input: impl BufRead,
    mut visit: impl FnMut(&Object) -> Result<(), String>,
) -> Result<(), ReadError> {
    let mut input = std::io::BufReader::new(input.take(LARGEST_FILE_GIB << 30));
    let is_list = input.fill_buf()?.trim_ascii_start().starts_with(b"[");
    let json = serde_json::Deserializer::from_reader(&mut input);
    let mut number = 0;
    let mut visit = |object: Object| {
        number += 1;
        visit(&object).map_err(|cause| {
            if number > 1 {
                format!("record {number}: {cause}")
            } else {
                cause
            }
        })
    };
    let read = match is_list {
        true => json
            .into_iter::<Vec<Object>>()
            .try_for_each(|list| list.map_err(not_json)?.into_iter().try_for_each(&mut visit)),
        false => json
            .into_iter()
            .try_for_each(|object| visit(object.map_err(not_json)?)),
    };
    if input.get_ref().limit() == 0 {
        return Err(ReadError::File(format!(
            "a result file may have {LARGEST_FILE_GIB} GiB"
        )));
    }
    read.map_err(ReadError::File)
}

fn not_json(error: serde_json::Error) -> String {
    match error.classify() {
        Category::Io => std::io::Error::from(error).to_string(),
        Category::Eof => format!("{error}; is the file cut short?"),
        Category::Data => format!("it is not a benchmark's result: {error}"),
        Category::Syntax => format!(
            "it is not valid JSON: {error}. JSON has no comments, code fences, NaN or Infinity"
        ),
    }
}

/// A count, which some tools write as `19.0`.
#[derive(Clone, Copy, serde::Deserialize)]
#[serde(try_from = "f64")]
struct Count(u64);

impl TryFrom<f64> for Count {
    type Error = String;

    fn try_from(value: f64) -> Result<Self, String> {
        let is_count = (0.0..1e15).contains(&value) && value.fract() == 0.0;
        if is_count {
            Ok(Self(value as u64))
        } else {
            Err(format!("{value:?} is not a count"))
        }
    }
}

/// A request that completed, for the plots. Times are in seconds.
fn record(sent: f64, ttft: f64, e2el: f64, output_tokens: u32) -> Record {
    Record {
        sent: Nanos::from_secs(sent),
        first_token: Nanos::from_secs(sent + ttft),
        end: Nanos::from_secs(sent + e2el),
        output_tokens,
        outcome: Outcome::Length,
        ..Record::default()
    }
}
