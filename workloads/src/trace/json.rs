//! Traces that are JSON.

use jiter::{Jiter, Peek};

use super::format::TraceField;
use super::json_stream::{JsonFault, JsonStream, each_item, each_key, scalar, under_key};
use super::layout::{TraceColumn, TraceLayout};
use super::line_template::LineTemplate;
use super::row::{CellReader, RowStatus, TraceRow};
use crate::error::Error;
use crate::number::Notation;

/// How deep objects that are read may nest.
const MAX_DEPTH: u32 = 16;
/// How many different keys are remembered. Real formats have a few dozen.
const MAX_KEYS: usize = 256;

/// The keys of the first object, with those of the objects in which formats keep their signature.
pub(super) fn first_keys(stream: &mut JsonStream) -> Result<Vec<String>, Error> {
    let mut keys = Vec::new();
    if !stream.skip_to_object()? {
        return Err(Error::file(&stream.input.path, "there are no requests"));
    }
    stream.peek(|json| {
        keys.clear();
        collect_keys(json, &mut keys, true)
    })?;
    Ok(keys)
}

fn collect_keys(
    json: &mut Jiter,
    keys: &mut Vec<String>,
    is_outermost: bool,
) -> Result<(), JsonFault> {
    each_key(json, |json, key| {
        if keys.len() < MAX_KEYS {
            keys.push(key.to_owned());
        }
        match (key, json.peek()?) {
            ("event" | "metadata", Peek::Object) if is_outermost => collect_keys(json, keys, false),
            ("data", Peek::Array) if is_outermost => collect_results_key(json, keys),
            (_, peek) => Ok(json.known_skip(peek)?),
        }
    })
}

/// Adds `results` to `keys` if an object in the list has it, as only a page of usage buckets does.
fn collect_results_key(json: &mut Jiter, keys: &mut Vec<String>) -> Result<(), JsonFault> {
    let results = "results".to_owned();
    each_item(json, |json, peek| {
        let mut inner_keys = Vec::new();
        match peek {
            Peek::Object => collect_keys(json, &mut inner_keys, false)?,
            _ => json.known_skip(peek)?,
        }
        if inner_keys.contains(&results) && !keys.contains(&results) {
            keys.push(results.clone());
        }
        Ok(())
    })
}

/// Hands each request in `stream` to `sink`.
pub(super) fn read(
    mut stream: JsonStream,
    layout: &TraceLayout,
    mut sink: impl FnMut(&mut TraceRow) -> Result<(), Error>,
) -> Result<(), Error> {
    let mut records = RecordReader::new(layout);
    let mut row = TraceRow::default();
    let mut template: Option<LineTemplate> = None;
    let mut parsed = 0u64;
    while stream.skip_to_object()? {
        row.line = stream.input.line;
        if let Some(template) = &template
            && let Some(bytes) = template.read(stream.input.unread(), &mut records.cells, &mut row)
        {
            sink(&mut row)?;
            stream.input.advance(bytes, 0);
            continue;
        }
        let bytes = stream.peek(|json| records.parse(json, &mut row))?;
        // Making a template is slow, so a file whose lines all differ gets ever fewer tries.
        parsed += 1;
        if parsed.is_power_of_two() {
            template = LineTemplate::of(&stream.input.unread()[..bytes], layout);
        }
        if records.is_conversation {
            records.conversations += 1;
            let id_scope = if records.global_ids {
                0
            } else {
                records.conversations
            };
            for turn in &mut records.turns {
                turn.line = stream.input.line;
                turn.id_scope = id_scope;
                turn.block_tokens = row.block_tokens;
                sink(turn)?;
            }
        } else {
            sink(&mut row)?;
        }
        stream.advance(bytes);
    }
    Ok(())
}

/// Reads objects that are a request each, or a conversation of them.
struct RecordReader<'a> {
    layout: &'a TraceLayout,
    cells: CellReader,
    /// The keys seen so far. They mostly recur in order, so the search starts at `next_key`.
    keys: Vec<(Vec<u8>, Option<TraceColumn>)>,
    next_key: usize,
    /// Whether the last object had a list of turns or buckets, which are then in `turns`.
    is_conversation: bool,
    turns: Vec<TraceRow>,
    /// Whether the last object says that its hash ids mean the same in the others.
    global_ids: bool,
    conversations: u32,
    sessions: u64,
}

impl<'a> RecordReader<'a> {
    fn new(layout: &'a TraceLayout) -> Self {
        Self {
            layout,
            cells: CellReader::new(layout, Notation::POINT),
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
    fn parse(&mut self, json: &mut Jiter, row: &mut TraceRow) -> Result<(), JsonFault> {
        row.clear();
        self.turns.clear();
        self.is_conversation = false;
        self.global_ids = false;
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
        if let Some(index) = self.keys.iter().position(|(known, _)| known == key) {
            return index;
        }
        let column = self.layout.column(&String::from_utf8_lossy(key));
        self.keys.truncate(MAX_KEYS);
        self.keys.push((key.to_vec(), column));
        self.keys.len() - 1
    }

    fn object(
        &mut self,
        json: &mut Jiter,
        row: &mut TraceRow,
        depth: u32,
    ) -> Result<(), JsonFault> {
        if depth > MAX_DEPTH {
            return Err(format!("objects may nest at most {MAX_DEPTH} deep").into());
        }
        let mut key = json.next_object_bytes()?.map(|key| self.find_key(key));
        while let Some(index) = key {
            let peek = json.peek()?;
            let (_, column) = self.keys[index];
            if let Some(column) = column
                && peek != Peek::Null
            {
                if let Err(fault) = self.value(json, peek, column, row, depth) {
                    return Err(match column.field {
                        // The fault names a key inside these already.
                        TraceField::Nested | TraceField::Turns | TraceField::Buckets => fault,
                        _ => under_key(&self.keys[index].0, fault),
                    });
                }
            } else {
                json.known_skip(peek)?;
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
        column: TraceColumn,
        row: &mut TraceRow,
        depth: u32,
    ) -> Result<(), JsonFault> {
        match (column.field, peek) {
            (TraceField::HashIds, Peek::Array) => {
                each_item(json, |json, peek| Ok(row.push_id(scalar(json, peek)?)?))?;
            }
            (TraceField::Nested, _) => self.object(json, row, depth + 1)?,
            (TraceField::Turns, _) => self.session(json, depth + 1)?,
            (TraceField::Buckets, _) => self.buckets(json, depth + 1)?,
            (TraceField::IdScope, _) => self.global_ids = scalar(json, peek)? == b"global",
            (TraceField::Failure, _) => {
                json.known_skip(peek)?;
                if row.status == RowStatus::Served {
                    row.status = RowStatus::Failed;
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
    fn buckets(&mut self, json: &mut Jiter, depth: u32) -> Result<(), JsonFault> {
        each_item(json, |json, _| {
            let mut row = TraceRow::default();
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
    fn session(&mut self, json: &mut Jiter, depth: u32) -> Result<(), JsonFault> {
        self.sessions += 1;
        let session = self.sessions.to_le_bytes().to_vec();
        each_item(json, |json, _| {
            let mut row = TraceRow {
                session: session.clone(),
                nested: depth > 1,
                ..TraceRow::default()
            };
            let first_nested = self.turns.len();
            let sessions_before = self.sessions;
            self.object(json, &mut row, depth)?;
            if self.sessions == sessions_before {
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
