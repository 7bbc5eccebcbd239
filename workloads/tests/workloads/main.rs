//! Tests of the crate through its flags.

mod bad_input;
mod buckets;
mod formats;
mod load;
mod properties;
mod published;
mod spellings;
mod times;

use std::io::Write;

use dryserve_sim::Workload;
use dryserve_workloads::{BuiltWorkload, Error, WorkloadOptions};
use tempfile::NamedTempFile;

fn options(flags: &str) -> WorkloadOptions {
    dryserve_settings::from_args(flags.split_whitespace()).unwrap()
}

fn file(content: impl AsRef<[u8]>) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(content.as_ref()).unwrap();
    file
}

fn gzip(content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(content.as_ref()).unwrap();
    encoder.finish().unwrap()
}

/// Builds the workload of a trace that holds `content`.
fn try_read(content: impl AsRef<[u8]>, flags: &str) -> Result<BuiltWorkload, Error> {
    let file = file(content);
    WorkloadOptions {
        trace: Some(file.path().to_owned()),
        ..options(flags)
    }
    .build(0)
}

#[track_caller]
fn read(content: impl AsRef<[u8]>, flags: &str) -> Workload {
    try_read(content, flags).unwrap().workload
}

#[track_caller]
fn assert_refused(result: Result<BuiltWorkload, Error>, cause: &str) {
    let message = result.map(|built| built.settings).unwrap_err().to_string();
    assert!(message.contains(cause), "`{cause}` is not in: {message}");
}

/// Each request's arrival or think time in milliseconds, prompt length and answer length.
fn shapes(workload: &Workload) -> Vec<(f64, u32, u32)> {
    workload
        .requests
        .iter()
        .map(|r| (r.arrival.as_millis(), r.prompt_len, r.output_len))
        .collect()
}

/// The session of each request.
fn sessions(workload: &Workload) -> Vec<u32> {
    workload
        .requests
        .iter()
        .map(|request| request.session)
        .collect()
}

/// How many tokens the prompt of request `later` shares with the prompt and answer of `earlier`.
fn shared(workload: &Workload, earlier: usize, later: usize) -> u32 {
    let earlier = &workload.requests[earlier];
    let later = &workload.requests[later];
    workload
        .corpus
        .common_prefix(earlier.transcript(), workload.prompt(later))
}

/// A line in Mooncake's format.
fn mooncake(time_ms: impl ToString, input: u32, ids: &[u64]) -> String {
    let time = time_ms.to_string();
    format!(
        "{{\"timestamp\": {time}, \"input_length\": {input}, \"output_length\": 9, \
         \"hash_ids\": {ids:?}}}\n"
    )
}
