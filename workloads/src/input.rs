//! A window of text that moves through a file, so that no trace is in memory whole.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::error::Error;

/// How much is read at a time, and so how much of a file's start is there to recognise it by.
const CHUNK_BYTES: usize = 64 << 10;

/// Opens any text file as a trace is opened. Gives its start, and a reader of all that follows.
pub fn open_text(path: &Path) -> Result<(Vec<u8>, Box<dyn Read>), Error> {
    let Input {
        mut buffer, rest, ..
    } = Input::open(path)?;
    if rest.is_none() {
        // The last line end is not the file's own.
        buffer.pop();
    }
    Ok((buffer, rest.unwrap_or_else(|| Box::new(io::empty()))))
}

/// A window that moves through a file, which may be a pipe. The text always ends in a line end.
pub(crate) struct Input {
    pub(crate) path: PathBuf,
    /// The line on which the unread text starts, counted from 1.
    pub(crate) line: u64,
    buffer: Vec<u8>,
    /// Where the unread text starts in `buffer`.
    start: usize,
    /// What is not yet in `buffer`, until the file has ended.
    rest: Option<Box<dyn Read>>,
}

impl Input {
    pub(crate) fn open(path: &Path) -> Result<Self, Error> {
        let file = dryserve_files::open(path).map_err(|error| Error::file(path, error))?;
        let mut input = Self {
            path: path.to_owned(),
            line: 1,
            buffer: Vec::new(),
            start: 0,
            rest: Some(file),
        };
        input.read_more(CHUNK_BYTES, "")?;
        if looks_binary(&input.buffer) {
            let cure = "this is a binary file: save it as CSV or JSON in UTF-8, plain or gzipped";
            return Err(Error::file(path, cure));
        }
        if input.rest.is_none() && input.buffer.trim_ascii().is_empty() {
            return Err(Error::file(path, "the file is empty"));
        }
        Ok(input)
    }

    /// What is in memory of the rest of the file.
    #[inline]
    pub(crate) fn unread(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    /// Moves past `bytes` of the unread text, which hold `lines` line ends.
    #[inline]
    pub(crate) fn advance(&mut self, bytes: usize, lines: u64) {
        self.start += bytes;
        self.line += lines;
    }

    /// Adds to the unread text, and says whether there was more. It is an error for that text, which
    /// is the start of `what`, to have reached `limit` bytes.
    pub(crate) fn read_more(&mut self, limit: usize, what: &str) -> Result<bool, Error> {
        self.buffer.drain(..self.start);
        self.start = 0;
        let held = self.buffer.len();
        if held >= limit {
            return Err(self.error(format!("{what} runs past the limit of {} MiB", limit >> 20)));
        }
        let Some(rest) = &mut self.rest else {
            return Ok(false);
        };
        let wanted = (3 * held).max(CHUNK_BYTES).min(limit - held);
        let mut read_wanted = || -> io::Result<usize> {
            self.buffer.try_reserve_exact(wanted + 1)?;
            rest.take(wanted as u64).read_to_end(&mut self.buffer)
        };
        let count = read_wanted().map_err(|error| Error::file(&self.path, error))?;
        if count < wanted {
            self.rest = None;
            self.buffer.push(b'\n');
        }
        Ok(true)
    }

    /// An error that names the file and the current line.
    pub(crate) fn error(&self, message: impl ToString) -> Error {
        Error::at(&self.path, self.line, message)
    }
}

/// Whether more than a twentieth of the first kilobyte is control characters.
fn looks_binary(text: &[u8]) -> bool {
    let start = &text[..text.len().min(1024)];
    let controls = start
        .iter()
        .filter(|byte| byte.is_ascii_control() && !byte.is_ascii_whitespace());
    controls.count() * 20 > start.len()
}
