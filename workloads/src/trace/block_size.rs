//! How many tokens a hash id stands for, which most traces do not say.

use std::ops::RangeInclusive;
use std::path::Path;

use super::format::TraceFormat;
use super::row::{RowStatus, TraceRow};
use crate::{Error, WorkloadOptions};

/// How many rows, and how many ids, are held back to work the size out from.
const SAMPLE_ROWS: usize = 256;
const SAMPLE_IDS: usize = 1 << 14;

/// Passes rows on with their block size set, and refuses a row whose ids do not fit it.
pub(super) struct BlockSizer<'a, Sink> {
    path: &'a Path,
    /// The size that the format's publisher uses.
    usual: Option<u32>,
    /// The size, once it is known.
    tokens: Option<u32>,
    any_ids: bool,
    /// The rows that wait for the size to be known.
    held: Vec<TraceRow>,
    held_ids: usize,
    sink: Sink,
}

impl<'a, Sink: FnMut(&mut TraceRow) -> Result<(), Error>> BlockSizer<'a, Sink> {
    pub(super) fn new(
        path: &'a Path,
        options: &WorkloadOptions,
        format: &TraceFormat,
        sink: Sink,
    ) -> Self {
        Self {
            path,
            usual: format.block_tokens,
            tokens: options.trace_block_size,
            any_ids: false,
            held: Vec::new(),
            held_ids: 0,
            sink,
        }
    }

    #[inline]
    pub(super) fn add(&mut self, row: &mut TraceRow) -> Result<(), Error> {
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
        self.tokens = stated.or_else(|| self.infer());
        if self.tokens.is_none() {
            let cure = "the block size is ambiguous, as no one size gives the first requests their \
                        numbers of hash ids: give --trace-block-size";
            return Err(Error::at(self.path, self.held[0].line, cure));
        }
        for mut row in std::mem::take(&mut self.held) {
            self.pass(&mut row)?;
        }
        Ok(())
    }

    /// The format's usual size if it fits the held rows, or else the only size or power of two that
    /// does. A partial last block has an id in all of them, or in none.
    fn infer(&self) -> Option<u32> {
        // The sizes that fit if a partial last block has an id, and those that fit if it has none.
        let mut with_partial = 0..=u32::MAX;
        let mut without_partial = 0..=u32::MAX;
        for row in self.held.iter().filter(|row| has_ids(row)) {
            let tokens = row.prompt_len();
            let ids = row.ids.len() as u32;
            let largest = (tokens - 1).checked_div(ids - 1).unwrap_or(u32::MAX);
            with_partial = intersect(with_partial, tokens.div_ceil(ids)..=largest);
            without_partial = intersect(without_partial, tokens / (ids + 1) + 1..=tokens / ids);
        }
        let sizes = if with_partial.is_empty() {
            without_partial
        } else {
            with_partial
        };
        if let Some(usual) = self.usual
            && sizes.contains(&usual)
        {
            return Some(usual);
        }
        let power = sizes.start().next_power_of_two();
        if sizes.contains(&power) && !sizes.contains(&(2 * power)) {
            return Some(power);
        }
        (sizes.start() == sizes.end()).then_some(*sizes.start())
    }

    #[inline]
    fn pass(&mut self, row: &mut TraceRow) -> Result<(), Error> {
        if let Some(size) = self.tokens
            && has_ids(row)
        {
            let tokens = u64::from(row.prompt_len());
            let ids = row.ids.len() as u64;
            let fits = tokens.abs_diff(ids * u64::from(size)) < size.into();
            if !fits || row.block_tokens.is_some_and(|stated| stated != size) {
                return Err(self.misfit(row, size));
            }
            row.block_tokens = Some(size);
            self.any_ids = true;
        }
        (self.sink)(row)
    }

    fn misfit(&self, row: &TraceRow, size: u32) -> Error {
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

fn intersect(a: RangeInclusive<u32>, b: RangeInclusive<u32>) -> RangeInclusive<u32> {
    *a.start().max(b.start())..=*a.end().min(b.end())
}

#[inline]
fn has_ids(row: &TraceRow) -> bool {
    !row.ids.is_empty() && row.prompt_len() > 0 && row.status == RowStatus::Served
}
