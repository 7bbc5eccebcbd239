//! How many tokens a hash id stands for, which most traces do not say.

use std::path::Path;

use super::format::Format;
use super::row::{Row, Status};
use crate::{Error, WorkloadOptions};

/// How many rows, and how many ids, are held back to work the size out from.
const SAMPLE_ROWS: usize = 256;
const SAMPLE_IDS: usize = 1 << 14;

/// Passes rows on with their block size set, and refuses a row whose ids do not fit it.
pub(super) struct BlockSizer<'a, Sink> {
    path: &'a Path,
    /// The size that the format's publisher uses.
    usual: Option<u32>,
    tokens: Option<u32>,
    any_ids: bool,
    held: Vec<Row>,
    held_ids: usize,
    sink: Sink,
}

impl<'a, Sink: FnMut(&mut Row) -> Result<(), Error>> BlockSizer<'a, Sink> {
    pub(super) fn new(
        path: &'a Path,
        options: &WorkloadOptions,
        format: &Format,
        sink: Sink,
    ) -> Self {
        let (usual, tokens) = (format.block_tokens, options.trace_block_size);
        Self {
            path,
            usual,
            tokens,
            any_ids: false,
            held: Vec::new(),
            held_ids: 0,
            sink,
        }
    }

    #[inline]
    pub(super) fn add(&mut self, row: &mut Row) -> Result<(), Error> {
        if self.tokens.is_some() || (self.held.is_empty() && !has_ids(row)) {
            return self.pass(row);
        }
        self.held.push(row.clone());
        self.held_ids += row.ids.len();
        if self.held.len() == SAMPLE_ROWS || self.held_ids > SAMPLE_IDS {
            self.release()?;
        }
        Ok(())
    }

    /// Passes on what is held, and returns the size if there were ids.
    pub(super) fn finish(mut self) -> Result<Option<u32>, Error> {
        if !self.held.is_empty() {
            self.release()?;
        }
        if self.tokens.is_some() && !self.any_ids {
            return Err(Error::file(
                self.path,
                "--trace-block-size is given, but there are no hash ids",
            ));
        }
        Ok(self.tokens)
    }

    fn release(&mut self) -> Result<(), Error> {
        let stated = self.held.iter().find_map(|row| row.block_tokens);
        self.tokens = Some(stated.or_else(|| self.infer()).ok_or_else(|| {
            let cure = "the block size is ambiguous, as no one size gives the first requests their \
                        numbers of hash ids: give --trace-block-size";
            Error::at(self.path, self.held[0].line, cure)
        })?);
        std::mem::take(&mut self.held)
            .iter_mut()
            .try_for_each(|row| self.pass(row))
    }

    /// The format's usual size if it fits the held rows, or else the only size or power of two that
    /// does. A partial last block has an id in all of them, or in none.
    fn infer(&self) -> Option<u32> {
        let rows = self.held.iter().filter(|row| has_ids(row));
        let shapes = rows.map(|row| (row.prompt_len(), row.ids.len() as u32));
        let with_partial = shapes.clone().map(|(tokens, ids)| {
            (
                tokens.div_ceil(ids),
                (tokens - 1).checked_div(ids - 1).unwrap_or(u32::MAX),
            )
        });
        let without = shapes.map(|(tokens, ids)| (tokens / (ids + 1) + 1, tokens / ids));
        let overlap = |a: (u32, u32), b: (u32, u32)| (a.0.max(b.0), a.1.min(b.1));
        let ranges = [with_partial.reduce(overlap)?, without.reduce(overlap)?];
        let (least, most) = ranges.into_iter().find(|(least, most)| least <= most)?;
        let fits = |size: &u32| (least..=most).contains(size);
        let power = Some(least.next_power_of_two()).filter(|size| fits(size) && !fits(&(2 * size)));
        self.usual
            .filter(fits)
            .or(power)
            .or((least == most).then_some(least))
    }

    #[inline]
    fn pass(&mut self, row: &mut Row) -> Result<(), Error> {
        if let (Some(size), true) = (self.tokens, has_ids(row)) {
            let (tokens, ids) = (u64::from(row.prompt_len()), row.ids.len() as u64);
            let fits = tokens.abs_diff(ids * u64::from(size)) < size.into();
            if !fits || row.block_tokens.is_some_and(|stated| stated != size) {
                return Err(self.misfit(row, size));
            }
            (row.block_tokens, self.any_ids) = (Some(size), true);
        }
        (self.sink)(row)
    }

    fn misfit(&self, row: &Row, size: u32) -> Error {
        let message = match row.block_tokens {
            Some(stated) if stated != size => format!(
                "this states a block size of {stated}, but --trace-block-size or an earlier \
                 request gives {size}"
            ),
            _ => format!(
                "{} hash ids do not fit {} tokens at a block size of {size}: correct the request, \
                 or give the right --trace-block-size",
                row.ids.len(),
                row.prompt_len()
            ),
        };
        Error::at(self.path, row.line, message)
    }
}

#[inline]
fn has_ids(row: &Row) -> bool {
    !row.ids.is_empty() && row.prompt_len() > 0 && row.status == Status::Served
}
