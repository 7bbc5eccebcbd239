//! One record of a trace, in any format.

use std::hash::BuildHasher;

use dryserve_sim::{MAX_TOKENS, Nanos};
use rustc_hash::FxBuildHasher;

use super::calendar::DateReader;
use super::format::{TraceField, TraceFormat};
use super::layout::{TraceColumn, TraceLayout};
use crate::error::quote;
use crate::limits::{MAX_HASH_IDS, MAX_SPAN};
use crate::number::{Notation, digits, scaled};

/// What a record is, if it is not a request that was served.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum RowStatus {
    #[default]
    Served,
    Failed,
    /// A tool event, a warm-up request or the like.
    Other,
}

/// The fields of one record, each as [`TraceField`] describes it.
///
/// Readers refill one `TraceRow`, so that its buffers are reused.
#[derive(Debug, Clone, Default)]
pub(super) struct TraceRow {
    pub(super) line: u64,
    pub(super) status: RowStatus,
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
    pub(super) usage: UsageCounts,
}

/// The fields that only a row with a count of requests has. Its sums may pass any request's limit.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct UsageCounts {
    pub(super) requests: Option<u64>,
    pub(super) input_tokens: Option<u64>,
    pub(super) output_tokens: Option<u64>,
    pub(super) end: Option<Nanos>,
}

impl TraceRow {
    /// Empties the fields that readers set.
    #[inline]
    pub(super) fn clear(&mut self) {
        self.status = RowStatus::Served;
        self.time = None;
        self.delay = None;
        self.wait_after = None;
        self.input = None;
        self.history = None;
        self.output = None;
        self.max_tokens = None;
        self.cached = None;
        self.turn = None;
        self.block_tokens = None;
        self.is_dated = false;
        self.usage = UsageCounts::default();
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
        let id = digits(text).unwrap_or_else(|| match scaled(text, 0) {
            Some((id, true)) => id,
            _ => FxBuildHasher.hash_one(text),
        });
        self.ids.push(id);
        Ok(())
    }
}

/// Reads the values of one file into [`TraceRow`]s.
pub(super) struct CellReader {
    format: &'static TraceFormat,
    has_counts: bool,
    notation: Notation,
    calendar: DateReader,
}

impl CellReader {
    pub(super) fn new(layout: &TraceLayout, notation: Notation) -> Self {
        let has_counts = layout.bucket_tokens().is_some();
        Self {
            format: layout.format,
            has_counts,
            notation,
            calendar: DateReader::default(),
        }
    }

    /// Stores `cell` in its field of `row`. An empty cell leaves the field unset.
    #[inline(always)]
    pub(super) fn set(
        &mut self,
        row: &mut TraceRow,
        column: TraceColumn,
        cell: &[u8],
    ) -> Result<(), String> {
        if cell.is_empty() {
            return Ok(());
        }
        match column.field {
            TraceField::Time => {
                row.is_dated = DateReader::is_date(cell);
                row.time = Some(self.time(column, cell, row.is_dated)?);
            }
            TraceField::Input if !self.has_counts => row.input = Some(self.notation.tokens(cell)?),
            TraceField::Output if !self.has_counts => {
                row.output = Some(self.notation.tokens(cell)?)
            }
            TraceField::End => {
                row.usage.end = Some(self.time(column, cell, DateReader::is_date(cell))?)
            }
            _ => self.set_rare(row, column, cell)?,
        }
        Ok(())
    }

    #[inline(always)]
    fn time(&mut self, column: TraceColumn, cell: &[u8], is_date: bool) -> Result<Nanos, String> {
        if is_date {
            self.calendar.read(cell)
        } else {
            self.nanos(column, cell)
        }
    }

    fn set_rare(&self, row: &mut TraceRow, column: TraceColumn, cell: &[u8]) -> Result<(), String> {
        let count = || self.notation.tokens(cell).map(Some);
        let pause = || match self.nanos(column, cell)? {
            pause if pause <= MAX_SPAN => Ok(Some(pause)),
            _ => Err(format!("{} is more than ten years", quote(cell))),
        };
        match column.field {
            TraceField::Requests if !self.has_counts => {
                let cure = "this counts requests, and the first record does not: give every \
                            record a count, or leave it out with --trace-column requests=";
                return Err(cure.to_owned());
            }
            TraceField::Requests => row.usage.requests = Some(self.notation.sum(cell)?),
            TraceField::Input => row.usage.input_tokens = Some(self.notation.sum(cell)?),
            TraceField::Output => row.usage.output_tokens = Some(self.notation.sum(cell)?),
            TraceField::Delay => row.delay = pause()?,
            TraceField::WaitAfter => row.wait_after = pause()?,
            TraceField::History => row.history = count()?,
            TraceField::Cached => row.cached = count()?,
            TraceField::MaxTokens => row.max_tokens = count()?,
            TraceField::Turn => row.turn = count()?,
            TraceField::BlockSize => row.block_tokens = count()?,
            TraceField::Session => set_name(&mut row.session, cell),
            TraceField::Parent => set_name(&mut row.parent, cell),
            TraceField::HashIds => {
                let ids = cell.split(|byte| b"[]()\"', ;|".contains(byte));
                for id in ids.filter(|id| !id.is_empty()) {
                    row.push_id(id)?;
                }
            }
            TraceField::Kind => {
                if let Some(kind) = self.format.request_kind
                    && !kind.as_bytes().eq_ignore_ascii_case(cell)
                {
                    row.status = RowStatus::Other;
                }
            }
            _ => {}
        }
        Ok(())
    }

    #[inline]
    fn nanos(&self, column: TraceColumn, cell: &[u8]) -> Result<Nanos, String> {
        match column.unit {
            Some(unit) => self.notation.nanos(cell, unit),
            None => {
                // If the cell is not even a number, that is the thing to say.
                self.notation.plain(cell, false)?;
                Err(format!(
                    "the unit of {} is ambiguous: give --trace-time-unit s, ms, us or ns",
                    quote(cell)
                ))
            }
        }
    }

    /// Checks that `row` has what a request needs.
    #[inline]
    pub(super) fn complete(&self, row: &mut TraceRow) -> Result<(), String> {
        let lacks_length = row.input.is_none() || row.output.is_none();
        if lacks_length && row.status == RowStatus::Served && !self.has_counts {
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
            row.status = RowStatus::Failed;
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
