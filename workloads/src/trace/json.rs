//! Traces that are JSON.

use dryserve_sim::Nanos;
use jiter::{Jiter, Peek};

use super::Client;
use super::format::{Column, Field, Layout, VLLM_BENCH};
use super::row::{Cells, Row, Status};
use super::stencil::Stencil;
use super::values::{Fault, Values};
use crate::error::quote;
use crate::number::Notation;
use crate::{Error, TimeUnit};

/// How deep objects that are read may nest.
const MAX_DEPTH: u32 = 16;
/// How many different keys are remembered. Real formats have a few dozen.
const MAX_KEYS: usize = 256;

/// The keys of the first object, with those of the objects in which formats keep their signature.
pub(super) fn first_keys(values: &mut Values) -> Result<Vec<String>, Error> {
    fn collect(json: &mut Jiter, keys: &mut Vec<String>, outer: bool) -> Result<(), Fault> {
        each_key(json, |json, key| {
            if keys.len() < MAX_KEYS {
                keys.push(key.to_owned());
            }
            match json.peek()? {
                Peek::Object if outer && matches!(key, "event" | "metadata") => {
                    collect(json, keys, false)
                }
                Peek::Array if outer && key == "data" => each_item(json, |json, peek| {
                    let mut inner = Vec::new();
                    match peek {
                        Peek::Object => collect(json, &mut inner, false)?,
                        _ => json.known_skip(peek)?,
                    }
                    // Only a page of usage buckets has results inside its data.
                    inner.retain(|key| key == "results" && !keys.contains(key));
                    keys.append(&mut inner);
                    Ok(())
                }),
                peek => Ok(json.known_skip(peek)?),
            }
        })
    }
    let mut keys = Vec::new();
    if !values.skip_to_object()? {
        return Err(Error::file(&values.input.path, "there are no requests"));
    }
    values.peek(|json| {
        keys.clear();
        collect(json, &mut keys, true)
    })?;
    Ok(keys)
}

/// Hands each request in `values` to `sink`.
pub(super) fn read(
    mut values: Values,
    layout: &Layout,
    mut sink: impl FnMut(&mut Row) -> Result<(), Error>,
) -> Result<Client, Error> {
    if layout.format.name == VLLM_BENCH {
        return read_benchmark(values, sink);
    }
    let mut records = Records::new(layout);
    let mut row = Row::default();
    let (mut stencil, mut parsed) = (None::<Stencil>, 0u64);
    while values.skip_to_object()? {
        row.line = values.input.line;
        let fit = stencil
            .as_ref()
            .and_then(|s| s.read(values.input.unread(), &mut records.cells, &mut row));
        if let Some(bytes) = fit {
            sink(&mut row)?;
            values.input.advance(bytes, 0);
            continue;
        }
        let bytes = values.peek(|json| records.parse(json, &mut row))?;
        // Cutting a stencil is slow, so a file whose lines all differ gets ever fewer tries.
        parsed += 1;
        if parsed.is_power_of_two() {
            stencil = Stencil::cut(&values.input.unread()[..bytes], layout);
        }
        if records.is_conversation {
            records.conversations += 1;
            let id_scope = if records.global_ids {
                0
            } else {
                records.conversations
            };
            for turn in &mut records.turns {
                (turn.line, turn.id_scope, turn.block_tokens) =
                    (values.input.line, id_scope, row.block_tokens);
                sink(turn)?;
            }
        } else {
            sink(&mut row)?;
        }
        values.advance(bytes);
    }
    Ok(Client::default())
}

/// Reads objects that are a request each, or a conversation of them.
struct Records<'a> {
    layout: &'a Layout,
    cells: Cells,
    /// The keys seen so far. They mostly recur in order, so the search starts at `next_key`.
    keys: Vec<(Vec<u8>, Option<Column>)>,
    next_key: usize,
    /// Whether the last object had a list of turns or buckets, which are then in `turns`.
    is_conversation: bool,
    turns: Vec<Row>,
    global_ids: bool,
    conversations: u32,
    sessions: u64,
}

impl<'a> Records<'a> {
    fn new(layout: &'a Layout) -> Self {
        Self {
            layout,
            cells: Cells::new(layout, Notation::POINT),
            keys: Vec::new(),
            next_key: 0,
            is_conversation: false,
            turns: Vec::new(),
            global_ids: false,
            conversations: 0,
            sessions: 0,
        }
    }

    #[inline]
    fn parse(&mut self, json: &mut Jiter, row: &mut Row) -> Result<(), Fault> {
        row.clear();
        self.turns.clear();
        (self.is_conversation, self.global_ids) = (false, false);
        self.object(json, row, 0)?;
        if !self.is_conversation {
            self.cells.complete(row)?;
        }
        Ok(())
    }

    /// The index of `key` in `self.keys`.
    #[inline]
    fn find_key(&mut self, key: &[u8]) -> usize {
        let expected = self
            .keys
            .get(self.next_key)
            .is_some_and(|(known, _)| known == key);
        let index = if expected {
            self.next_key
        } else {
            self.search_key(key)
        };
        self.next_key = if index + 1 == self.keys.len() {
            0
        } else {
            index + 1
        };
        index
    }

    fn search_key(&mut self, key: &[u8]) -> usize {
        self.keys
            .iter()
            .position(|(known, _)| known == key)
            .unwrap_or_else(|| {
                self.keys.truncate(MAX_KEYS);
                self.keys.push((
                    key.to_vec(),
                    self.layout.column(&String::from_utf8_lossy(key)),
                ));
                self.keys.len() - 1
            })
    }

    fn object(&mut self, json: &mut Jiter, row: &mut Row, depth: u32) -> Result<(), Fault> {
        if depth > MAX_DEPTH {
            return Err(format!("objects may nest at most {MAX_DEPTH} deep").into());
        }
        let mut key = json.next_object_bytes()?.map(|key| self.find_key(key));
        while let Some(index) = key {
            let peek = json.peek()?;
            match (self.keys[index].1, peek) {
                (None, _) | (_, Peek::Null) => json.known_skip(peek)?,
                (Some(column), _) => {
                    self.value(json, peek, column, row, depth)
                        .map_err(|fault| match (fault, column.field) {
                            (fault, Field::Nested | Field::Turns | Field::Buckets) => fault,
                            (fault, _) => under_key(&self.keys[index].0, fault),
                        })?
                }
            }
            key = json.next_key_bytes()?.map(|key| self.find_key(key));
        }
        Ok(())
    }

    #[inline]
    fn value(
        &mut self,
        json: &mut Jiter,
        peek: Peek,
        column: Column,
        row: &mut Row,
        depth: u32,
    ) -> Result<(), Fault> {
        match (column.field, peek) {
            (Field::HashIds, Peek::Array) => {
                each_item(json, |json, peek| Ok(row.push_id(scalar(json, peek)?)?))?;
            }
            (Field::Nested, _) => self.object(json, row, depth + 1)?,
            (Field::Turns, _) => self.session(json, depth + 1)?,
            (Field::Buckets, _) => self.buckets(json, depth + 1)?,
            (Field::IdScope, _) => self.global_ids = scalar(json, peek)? == b"global",
            (Field::Failure, _) => {
                json.known_skip(peek)?;
                if row.status == Status::Served {
                    row.status = Status::Failed;
                }
            }
            // AIPerf writes each metric as a value and a unit.
            (_, Peek::Object) => each_key(json, |json, key| {
                let peek = json.peek()?;
                match key {
                    "value" => Ok(self.cells.set(row, column, scalar(json, peek)?)?),
                    _ => Ok(json.known_skip(peek)?),
                }
            })?,
            _ => self.cells.set(row, column, scalar(json, peek)?)?,
        }
        Ok(())
    }

    /// Reads a list of buckets. One with a list of its own gives its interval to each entry.
    fn buckets(&mut self, json: &mut Jiter, depth: u32) -> Result<(), Fault> {
        each_item(json, |json, _| {
            let mut row = Row::default();
            let first_entry = self.turns.len();
            self.object(json, &mut row, depth)?;
            if self.turns.len() == first_entry {
                self.turns.push(row);
                return Ok(());
            }
            for entry in &mut self.turns[first_entry..] {
                entry.time = row.time;
                entry.usage.end = row.usage.end;
            }
            Ok(())
        })?;
        self.is_conversation = true;
        Ok(())
    }

    /// Reads a list of turns. An entry with a list of its own is a sub-agent: another session,
    /// whose times count from the entry's.
    fn session(&mut self, json: &mut Jiter, depth: u32) -> Result<(), Fault> {
        self.sessions += 1;
        let session = self.sessions.to_le_bytes().to_vec();
        each_item(json, |json, _| {
            let mut row = Row {
                session: session.clone(),
                nested: depth > 1,
                ..Row::default()
            };
            let (first_nested, sessions) = (self.turns.len(), self.sessions);
            self.object(json, &mut row, depth)?;
            if self.sessions == sessions {
                self.cells.complete(&mut row)?;
                self.turns.push(row);
            } else {
                for turn in &mut self.turns[first_nested..] {
                    turn.time = turn.time.zip(row.time).map(|(own, entry)| own + entry);
                }
            }
            Ok(())
        })?;
        self.is_conversation = true;
        Ok(())
    }
}

/// The lists and settings in a detailed result of `vllm bench serve`.
#[derive(Default)]
struct Benchmark {
    inputs: Vec<u32>,
    outputs: Vec<u32>,
    starts: Vec<Nanos>,
    queued: Vec<Nanos>,
    failed: Vec<bool>,
    client: Client,
}

impl Benchmark {
    fn set(&mut self, json: &mut Jiter, key: &str) -> Result<(), Fault> {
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

fn read_benchmark(
    mut values: Values,
    mut sink: impl FnMut(&mut Row) -> Result<(), Error>,
) -> Result<Client, Error> {
    let mut run = Benchmark::default();
    let parse = |json: &mut Jiter| {
        each_key(json, |json, key| {
            run.set(json, key).map_err(|f| under_key(key.as_bytes(), f))
        })
    };
    let bytes = values.peek(parse)?;
    let count = run.inputs.len();
    let optional = [run.starts.len(), run.queued.len(), run.failed.len()];
    if run.outputs.len() != count || optional.iter().any(|&len| len != 0 && len != count) {
        return Err(values
            .input
            .error("the lists of per-request values differ in length"));
    }
    let mut row = Row {
        line: values.input.line,
        ..Row::default()
    };
    for index in 0..count {
        // A request starts only after its wait for --max-concurrency.
        let queued = run.queued.get(index).copied().unwrap_or_default();
        row.time = run.starts.get(index).map(|&start| start - queued);
        (row.input, row.output) = (Some(run.inputs[index]), Some(run.outputs[index]));
        row.status = if run.failed.get(index) == Some(&true) {
            Status::Failed
        } else {
            Status::Served
        };
        sink(&mut row)?;
    }
    values.advance(bytes);
    if values.skip_to_object()? {
        return Err(values
            .input
            .error("a second result starts here: keep one result in the file"));
    }
    Ok(run.client)
}

fn under_key(key: &[u8], fault: Fault) -> Fault {
    match fault {
        Fault::Value(message) => Fault::Value(format!("key {}: {message}", quote(key))),
        syntax => syntax,
    }
}

/// The text of a number or a string.
#[inline]
fn scalar<'a>(json: &'a mut Jiter, peek: Peek) -> Result<&'a [u8], Fault> {
    match peek {
        Peek::String => Ok(json.known_bytes()?.trim_ascii()),
        _ if peek.is_num() => Ok(json.known_number_bytes(peek)?),
        _ => Err("expected a number".to_owned().into()),
    }
}

fn list<T>(json: &mut Jiter, read: impl Fn(&[u8]) -> Result<T, String>) -> Result<Vec<T>, Fault> {
    let mut items = Vec::new();
    each_item(json, |json, peek| {
        items.push(read(scalar(json, peek)?)?);
        Ok(())
    })?;
    Ok(items)
}

#[inline]
fn each_item(
    json: &mut Jiter,
    mut visit: impl FnMut(&mut Jiter, Peek) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let mut next = json.next_array()?;
    while let Some(peek) = next {
        visit(json, peek)?;
        next = json.array_step()?;
    }
    Ok(())
}

fn each_key(
    json: &mut Jiter,
    mut visit: impl FnMut(&mut Jiter, &str) -> Result<(), Fault>,
) -> Result<(), Fault> {
    let owned = |key: &[u8]| String::from_utf8_lossy(key).into_owned();
    let mut next = json.next_object_bytes()?.map(owned);
    while let Some(key) = next {
        visit(json, &key)?;
        next = json.next_key_bytes()?.map(owned);
    }
    Ok(())
}
