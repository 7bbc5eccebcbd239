//! One record of a trace, in any format.

use std::hash::BuildHasher;

use dryserve_sim::{MAX_TOKENS, Nanos};
use rustc_hash::FxBuildHasher;

use super::buckets::Usage;
use super::calendar::Calendar;
use super::format::{Column, Field, Format, Layout};
use crate::error::quote;
use crate::limits::{MAX_HASH_IDS, MAX_SPAN};
use crate::number::{Notation, digits, scaled};

/// What a record is, if it is not a request that was served.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Status {
    #[default]
    Served,
    Failed,
    /// A tool event, a warm-up request or the like.
    Other,
}

/// The fields of one record. Readers refill one `Row`, so that its buffers are reused.
#[derive(Debug, Clone, Default)]
pub(super) struct Row {
    pub(super) line: u64,
    pub(super) status: Status,
    pub(super) time: Option<Nanos>,
    /// Whether `time` was written as a date, which has no unit.
    pub(super) is_dated: bool,
    pub(super) delay: Option<Nanos>,
    pub(super) wait_after: Option<Nanos>,
    pub(super) input: Option<u32>,
    pub(super) history: Option<u32>,
    pub(super) cached: Option<u32>,
    pub(super) output: Option<u32>,
    pub(super) max_tokens: Option<u32>,
    pub(super) turn: Option<u32>,
    pub(super) block_tokens: Option<u32>,
    pub(super) ids: Vec<u64>,
    /// Equal ids are the same text only within one scope.
    pub(super) id_scope: u32,
    /// Empty for a request that stands alone.
    pub(super) session: Vec<u8>,
    pub(super) parent: Vec<u8>,
    /// Whether a sub-agent sent it.
    pub(super) nested: bool,
    /// In place of `input` and `output`, in a file whose rows count requests.
    pub(super) usage: Usage,
}

impl Row {
    /// Empties the fields that readers set.
    #[inline]
    pub(super) fn clear(&mut self) {
        self.status = Status::Served;
        (self.time, self.delay, self.wait_after) = (None, None, None);
        (self.input, self.history, self.output, self.max_tokens) = (None, None, None, None);
        (self.cached, self.turn, self.block_tokens) = (None, None, None);
        self.is_dated = false;
        self.usage = Usage::default();
        self.ids.clear();
        self.session.clear();
        self.parent.clear();
    }

    pub(super) fn prompt_len(&self) -> u32 {
        self.input.unwrap_or(0) + self.history.unwrap_or(0)
    }

    pub(super) fn output_len(&self) -> u32 {
        self.output.unwrap_or(0)
    }

    /// Adds a hash id. One that is not a whole number from 0 up is known by its spelling.
    #[inline]
    pub(super) fn push_id(&mut self, text: &[u8]) -> Result<(), String> {
        if self.ids.len() == MAX_HASH_IDS {
            return Err(format!(
                "a request may have at most {MAX_HASH_IDS} hash ids"
            ));
        }
        self.ids
            .push(digits(text).unwrap_or_else(|| match scaled(text, 0) {
                Some((id, true)) => id,
                _ => FxBuildHasher.hash_one(text),
            }));
        Ok(())
    }
}

/// Reads the values of one file into [`Row`]s.
pub(super) struct Cells {
    format: &'static Format,
    has_counts: bool,
    notation: Notation,
    calendar: Calendar,
}

impl Cells {
    pub(super) fn new(layout: &Layout, notation: Notation) -> Self {
        let has_counts = layout.bucket_tokens().is_some();
        Self {
            format: layout.format,
            has_counts,
            notation,
            calendar: Calendar::default(),
        }
    }

    /// Stores `cell` in its field of `row`. An empty cell leaves the field unset.
    #[inline(always)]
    pub(super) fn set(&mut self, row: &mut Row, column: Column, cell: &[u8]) -> Result<(), String> {
        if cell.is_empty() {
            return Ok(());
        }
        match column.field {
            Field::Time => {
                row.is_dated = Calendar::is_date(cell);
                row.time = Some(self.time(column, cell, row.is_dated)?);
            }
            Field::Input if !self.has_counts => row.input = Some(self.notation.tokens(cell)?),
            Field::Output if !self.has_counts => row.output = Some(self.notation.tokens(cell)?),
            Field::End => row.usage.end = Some(self.time(column, cell, Calendar::is_date(cell))?),
            _ => self.set_rare(row, column, cell)?,
        }
        Ok(())
    }

    #[inline(always)]
    fn time(&mut self, column: Column, cell: &[u8], is_date: bool) -> Result<Nanos, String> {
        if is_date {
            self.calendar.read(cell)
        } else {
            self.nanos(column, cell)
        }
    }

    fn set_rare(&self, row: &mut Row, column: Column, cell: &[u8]) -> Result<(), String> {
        let count = || self.notation.tokens(cell).map(Some);
        let pause = || match self.nanos(column, cell)? {
            pause if pause <= MAX_SPAN => Ok(Some(pause)),
            _ => Err(format!("{} is more than ten years", quote(cell))),
        };
        match column.field {
            Field::Requests if !self.has_counts => {
                let cure = "this counts requests, and the first record does not: give every \
                            record a count, or leave it out with --trace-column requests=";
                return Err(cure.to_owned());
            }
            Field::Requests => row.usage.requests = Some(self.notation.sum(cell)?),
            Field::Input => row.usage.input_tokens = Some(self.notation.sum(cell)?),
            Field::Output => row.usage.output_tokens = Some(self.notation.sum(cell)?),
            Field::Delay => row.delay = pause()?,
            Field::WaitAfter => row.wait_after = pause()?,
            Field::History => row.history = count()?,
            Field::Cached => row.cached = count()?,
            Field::MaxTokens => row.max_tokens = count()?,
            Field::Turn => row.turn = count()?,
            Field::BlockSize => row.block_tokens = count()?,
            Field::Session => set_name(&mut row.session, cell),
            Field::Parent => set_name(&mut row.parent, cell),
            Field::HashIds => {
                let ids = cell.split(|byte| b"[]()\"', ;|".contains(byte));
                ids.filter(|id| !id.is_empty())
                    .try_for_each(|id| row.push_id(id))?;
            }
            Field::Kind
                if self
                    .format
                    .request_kind
                    .is_some_and(|kind| !kind.as_bytes().eq_ignore_ascii_case(cell)) =>
            {
                row.status = Status::Other;
            }
            _ => {}
        }
        Ok(())
    }

    #[inline]
    fn nanos(&self, column: Column, cell: &[u8]) -> Result<Nanos, String> {
        match column.unit {
            Some(unit) => self.notation.nanos(cell, unit),
            None => self.notation.plain(cell, false).and(Err(format!(
                "the unit of {} is ambiguous: give --trace-time-unit s, ms, us or ns",
                quote(cell)
            ))),
        }
    }

    /// Checks that `row` has what a request needs.
    #[inline]
    pub(super) fn complete(&self, row: &mut Row) -> Result<(), String> {
        let lacks_length = row.input.is_none() || row.output.is_none();
        if lacks_length && row.status == Status::Served && !self.has_counts {
            // A server's own log leaves the lengths out when a request was cancelled.
            if self.format.request_kind.is_none() {
                let missing = if row.input.is_none() {
                    "input"
                } else {
                    "output"
                };
                return Err(format!(
                    "the {missing} length is missing: fill it in or drop the row"
                ));
            }
            row.status = Status::Failed;
        }
        if row.prompt_len() > MAX_TOKENS {
            return Err(format!("a prompt may have at most {MAX_TOKENS} tokens"));
        }
        Ok(())
    }
}

/// Stores a session's name. `7.0` is `7`, and the ways in which exports spell "none" are no name.
fn set_name(name: &mut Vec<u8>, cell: &[u8]) {
    let cell = cell.strip_suffix(b".0").unwrap_or(cell);
    let none = ["-1", "-", "nan", "null", "none", "na", "n/a", "#n/a"];
    name.clear();
    if !none
        .iter()
        .any(|word| word.as_bytes().eq_ignore_ascii_case(cell))
    {
        name.extend_from_slice(cell);
    }
}
