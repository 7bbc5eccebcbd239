//! The result files of `vllm bench serve`, AIPerf and GuideLLM, each by its own definitions.

mod aiperf;
mod aiperf_summary;
mod guidellm;
mod object;
mod vllm;

use std::io::BufRead;

pub use aiperf_summary::read_aiperf_csv;
use object::for_each_object;
pub use vllm::BenchResult;

use super::error::ReadError;
use super::round::Round;

/// The most results in one file, not counting AIPerf's records.
const MAX_RESULTS: usize = 10_000;

/// The rounds of a result file: one for each result of vLLM's or load level of GuideLLM's, and one
/// for AIPerf's summary or all its records.
pub fn read_results(input: impl BufRead) -> Result<Vec<Round>, ReadError> {
    let mut rounds = Vec::new();
    let mut records = aiperf::AiperfRecords::default();
    for_each_object(input, |object| {
        if object.has("benchmarks") {
            rounds.extend(guidellm::rounds(object)?);
        } else if object.has("metadata") && object.has("metrics") {
            records.add(object)?;
        } else if object.has("completed") {
            rounds.push(BenchResult::new(object)?.round(format!("result {}", rounds.len())));
        } else {
            rounds.push(aiperf_summary::from_json(object)?);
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
    if results > MAX_RESULTS {
        Err(format!("a file may hold {MAX_RESULTS} results"))
    } else {
        Ok(())
    }
}
