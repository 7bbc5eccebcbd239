//! Lines of bytes, without copying them. A carriage return ends one too, as in a progress bar.

use std::io::BufRead;
use std::ops::Range;

use memchr::{memchr_iter, memchr2, memmem, memrchr2};

use super::error::ReadError;

/// Text that was copied from a web page or a chat has these for spaces.
pub(super) const NO_BREAK_SPACE: &str = "\u{a0}";

/// A server may log a whole prompt on one line.
const LONGEST_LINE_MIB: usize = 64;

/// Some whole lines of a file.
#[derive(Clone, Copy)]
pub(super) struct LineBlock<'a> {
    pub text: &'a [u8],
    first_line: u64,
}

impl LineBlock<'_> {
    /// The line that holds the byte at `at`, without its ending.
    #[inline]
    pub fn line_at(&self, at: usize) -> Range<usize> {
        let start = memrchr2(b'\n', b'\r', &self.text[..at]).map_or(0, |end| end + 1);
        let end = memchr2(b'\n', b'\r', &self.text[at..]).map_or(self.text.len(), |end| at + end);
        start..end
    }

    /// The number of that line in the file.
    pub fn number_at(&self, at: usize) -> u64 {
        self.first_line + memchr_iter(b'\n', &self.text[..at]).count() as u64
    }
}

/// Calls `visit` with all of `input`, a block at a time.
pub(super) fn for_each_block(
    mut input: impl BufRead,
    mut visit: impl FnMut(LineBlock<'_>) -> Result<(), ReadError>,
) -> Result<(), ReadError> {
    // Returns the number of the line after `text`.
    let mut visit = |text: &[u8], first_line| -> Result<u64, ReadError> {
        let respaced;
        let mut block = LineBlock { text, first_line };
        if memmem::find(text, NO_BREAK_SPACE.as_bytes()).is_some() {
            respaced = String::from_utf8_lossy(text).replace(NO_BREAK_SPACE, " ");
            block.text = respaced.as_bytes();
        }
        visit(block)?;
        Ok(block.number_at(block.text.len()))
    };
    let mut number = 1;
    // The start of a line that the last chunk did not finish.
    let mut partial = Vec::new();
    loop {
        let mut chunk = input.fill_buf()?;
        let length = chunk.len();
        if length == 0 {
            visit(&partial, number)?;
            return Ok(());
        }
        if let Some(first) = memchr2(b'\n', b'\r', chunk)
            && let Some(last) = memrchr2(b'\n', b'\r', chunk)
        {
            partial.extend_from_slice(&chunk[..=first]);
            number = visit(&partial, number)?;
            number = visit(&chunk[first + 1..last + 1], number)?;
            partial.clear();
            chunk = &chunk[last + 1..];
        }
        if partial.len() + chunk.len() > LONGEST_LINE_MIB << 20 {
            let cause = format!("it is over {LONGEST_LINE_MIB} MiB long; is this a text file?");
            return Err(ReadError::Line(number, cause));
        }
        partial.extend_from_slice(chunk);
        input.consume(length);
    }
}

/// Calls `visit` with each line and whether it has an ending, and makes its complaint an error at
/// that line.
pub(super) fn for_each_line(
    input: impl BufRead,
    mut visit: impl FnMut(&[u8], bool) -> Result<(), String>,
) -> Result<(), ReadError> {
    for_each_block(input, |block| {
        let mut at = 0;
        while at < block.text.len() {
            let line = block.line_at(at);
            visit(&block.text[line.clone()], line.end < block.text.len())
                .map_err(|cause| ReadError::Line(block.number_at(at), cause))?;
            at = line.end + 1;
        }
        Ok(())
    })
}
