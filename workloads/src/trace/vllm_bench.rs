//! The detailed result of `vllm bench serve` as a trace. It has a list for each field.

use dryserve_sim::Nanos;
use jiter::{Jiter, Peek};

use super::client::RecordedClient;
use super::json_stream::{JsonFault, JsonStream, each_item, each_key, scalar, under_key};
use super::row::{RowStatus, TraceRow};
use crate::error::{Error, quote};
use crate::number::{Notation, TimeUnit};

/// The lists and settings in a detailed result of `vllm bench serve`.
#[derive(Default)]
struct BenchLists {
    inputs: Vec<u32>,
    outputs: Vec<u32>,
    starts: Vec<Nanos>,
    queued: Vec<Nanos>,
    failed: Vec<bool>,
    client: RecordedClient,
}

impl BenchLists {
    fn set(&mut self, json: &mut Jiter, key: &str) -> Result<(), JsonFault> {
        let tokens = |cell: &[u8]| Notation::POINT.tokens(cell);
        let seconds = |cell: &[u8]| Notation::POINT.nanos(cell, TimeUnit::S);
        let number = |cell: &[u8]| {
            let number = String::from_utf8_lossy(cell).parse::<f64>();
            number
                .map(Some)
                .map_err(|_| format!("{} is not a number", quote(cell)))
        };
        let peek = json.peek()?;
        match key {
            _ if peek == Peek::Null => json.known_null()?,
            "input_lens" => self.inputs = list(json, tokens)?,
            "output_lens" => self.outputs = list(json, tokens)?,
            "start_times" => self.starts = list(json, seconds)?,
            "queue_times" => self.queued = list(json, seconds)?,
            "errors" => self.failed = list(json, |text| Ok(!text.is_empty()))?,
            "request_rate" => self.client.request_rate = number(scalar(json, peek)?)?,
            "ramp_up_strategy" => {
                json.known_skip(peek)?;
                self.client.is_ramp = true;
            }
            "burstiness" => self.client.burstiness = number(scalar(json, peek)?)?,
            "max_concurrency" => self.client.max_concurrency = Some(tokens(scalar(json, peek)?)?),
            _ => json.known_skip(peek)?,
        }
        Ok(())
    }
}

/// Hands each request of the one result in `stream` to `sink`.
pub(super) fn read(
    mut stream: JsonStream,
    mut sink: impl FnMut(&mut TraceRow) -> Result<(), Error>,
) -> Result<RecordedClient, Error> {
    let mut run = BenchLists::default();
    let parse = |json: &mut Jiter| {
        each_key(json, |json, key| {
            run.set(json, key).map_err(|f| under_key(key.as_bytes(), f))
        })
    };
    let bytes = stream.peek(parse)?;
    let count = run.inputs.len();
    let optional = [run.starts.len(), run.queued.len(), run.failed.len()];
    if run.outputs.len() != count || optional.iter().any(|&len| len != 0 && len != count) {
        return Err(stream
            .input
            .error("the lists of per-request values differ in length"));
    }
    let mut row = TraceRow {
        line: stream.input.line,
        ..TraceRow::default()
    };
    for index in 0..count {
        // A request starts only after its wait for --max-concurrency.
        let queued = run.queued.get(index).copied().unwrap_or_default();
        row.time = run.starts.get(index).map(|&start| start - queued);
        row.input = Some(run.inputs[index]);
        row.output = Some(run.outputs[index]);
        row.status = if run.failed.get(index) == Some(&true) {
            RowStatus::Failed
        } else {
            RowStatus::Served
        };
        sink(&mut row)?;
    }
    stream.advance(bytes);
    if stream.skip_to_object()? {
        return Err(stream
            .input
            .error("a second result starts here: keep one result in the file"));
    }
    Ok(run.client)
}

fn list<T>(
    json: &mut Jiter,
    read: impl Fn(&[u8]) -> Result<T, String>,
) -> Result<Vec<T>, JsonFault> {
    let mut items = Vec::new();
    each_item(json, |json, peek| {
        items.push(read(scalar(json, peek)?)?);
        Ok(())
    })?;
    Ok(items)
}
