//! A shortcut for JSON lines that differ from an earlier line only in their values.
//!
//! Programs write the same keys and spacing on every line, so comparing that text is several times
//! faster than parsing it. Any line that departs from it goes to the parser, which has the last word.

use jiter::{Jiter, Peek};

use super::format::TraceField;
use super::layout::{TraceColumn, TraceLayout};
use super::row::{CellReader, TraceRow};
use crate::limits::MAX_HASH_IDS;
use crate::number::leading_digits;

/// The longest text between two values that is worth keeping.
const MAX_LEAD_BYTES: usize = 256;

/// The fixed text of a flat object on one line.
pub(super) struct LineTemplate {
    /// The text before each value, and what that value holds.
    slots: Vec<(Vec<u8>, Option<TraceColumn>)>,
}

impl LineTemplate {
    /// The template of the valid object in `text`, if it is flat and on one line.
    pub(super) fn of(text: &[u8], layout: &TraceLayout) -> Option<Self> {
        let column = |key: &[u8]| layout.column(&String::from_utf8_lossy(key));
        let mut json = Jiter::new(text);
        let mut slots = Vec::new();
        let mut end = 0;
        let mut next = json.next_object_bytes().ok()?.map(column);
        while let Some(found) = next {
            let peek = json.peek().ok()?;
            let lead = json.slice_to_current(end);
            let is_flat = peek != Peek::Object && found.is_none_or(|c| c.field.is_plain());
            if !is_flat || lead.contains(&b'\n') || lead.len() > MAX_LEAD_BYTES {
                return None;
            }
            slots.push((lead.to_vec(), found));
            json.known_skip(peek).ok()?;
            end = json.current_index();
            next = json.next_key_bytes().ok()?.map(column);
        }
        Some(Self { slots })
    }

    /// Reads the object at the start of `text` into `row` and returns its length, if it fits.
    #[inline]
    pub(super) fn read(
        &self,
        text: &[u8],
        cells: &mut CellReader,
        row: &mut TraceRow,
    ) -> Option<usize> {
        row.clear();
        let mut rest = text;
        for (lead, column) in &self.slots {
            rest = rest.strip_prefix(&lead[..])?;
            let (cell, after) = match (rest.first()?, column.map(|column| column.field)) {
                (b'[', Some(TraceField::HashIds)) => (&[][..], ids(&rest[1..], &mut row.ids)?),
                (b'"', _) => string(&rest[1..])?,
                _ => number(rest)?,
            };
            if let Some(column) = column {
                cells.set(row, *column, cell).ok()?;
            }
            rest = after;
        }
        rest = rest.strip_prefix(b"}")?;
        cells.complete(row).ok()?;
        Some(text.len() - rest.len())
    }
}

/// A whole number as JSON spells it, and what follows it.
#[inline]
fn whole(text: &[u8]) -> Option<(u64, &[u8])> {
    let (value, rest) = leading_digits(text)?;
    let has_leading_zero = text[0] == b'0' && rest.len() + 1 != text.len();
    (!has_leading_zero).then_some((value, rest))
}

/// Splits off a number with no exponent.
#[inline]
fn number(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let (_, mut rest) = whole(text.strip_prefix(b"-").unwrap_or(text))?;
    if let [b'.', fraction @ ..] = rest {
        (_, rest) = leading_digits(fraction)?;
    }
    Some(text.split_at(text.len() - rest.len()))
}

/// Splits off the content of a string with no escapes, and its closing quote.
fn string(text: &[u8]) -> Option<(&[u8], &[u8])> {
    let end = text
        .iter()
        .position(|&byte| matches!(byte, b'"' | b'\\' | ..b' '))?;
    Some((text[..end].trim_ascii(), text[end..].strip_prefix(b"\"")?))
}

/// Reads whole numbers up to a closing bracket, and returns what follows that.
#[inline]
fn ids<'a>(mut text: &'a [u8], ids: &mut Vec<u64>) -> Option<&'a [u8]> {
    while ids.len() < MAX_HASH_IDS {
        let (id, rest) = whole(text)?;
        ids.push(id);
        match rest {
            [b',', b' ', rest @ ..] | [b',', rest @ ..] => text = rest,
            _ => return rest.strip_prefix(b"]"),
        }
    }
    None
}
