//! A stream of JSON objects: one a line, in a list, or a single document.

use std::io::Read;
use std::path::{Path, PathBuf};

use jiter::{Jiter, JiterError};

use crate::Error;
use crate::input::{CHUNK_BYTES, Input};
use crate::limits::MAX_JSON_BYTES;

/// Why an object could not be read.
pub(super) enum Fault {
    Syntax(JiterError),
    Value(String),
}

impl From<JiterError> for Fault {
    fn from(error: JiterError) -> Self {
        Self::Syntax(error)
    }
}

impl From<String> for Fault {
    fn from(message: String) -> Self {
        Self::Value(message)
    }
}

/// Where the JSON starts in a file that begins with `head`, if it is JSON.
pub(super) fn json_start(head: &[u8]) -> Option<usize> {
    let mut rest = head.trim_ascii_start();
    while is_remark(rest) {
        rest = rest[memchr::memchr2(b'\n', b'\r', rest)?..].trim_ascii_start();
    }
    let inside = rest.strip_prefix(b"[").unwrap_or(rest).trim_ascii_start();
    (inside.starts_with(b"{") || inside.starts_with(b"]")).then_some(head.len() - rest.len())
}

/// Whether `text` starts with a comment or a code fence.
fn is_remark(text: &[u8]) -> bool {
    matches!(text, [b'#' | b'`', ..] | [b'/', b'/', ..])
}

/// Holds one object at a time in memory.
pub(super) struct Values {
    pub(super) path: PathBuf,
    rest: Option<Box<dyn Read>>,
    buffer: Vec<u8>,
    /// Where the unread part of the buffer starts, and the line there.
    start: usize,
    pub(super) line: u64,
    in_list: bool,
}

impl Values {
    pub(super) fn new(path: &Path, input: Input, start: usize) -> Self {
        let line = 1 + line_ends(&input.head[..start]);
        let (path, rest) = (path.to_owned(), Some(input.rest));
        Self { path, rest, buffer: input.head, start, line, in_list: false }
    }

    /// Runs `parse` on the object at hand without moving past it, and returns its length in bytes.
    ///
    /// If the object runs past the buffer, `parse` is run again on more of the file.
    #[inline]
    pub(super) fn peek(
        &mut self,
        mut parse: impl FnMut(&mut Jiter) -> Result<(), Fault>,
    ) -> Result<usize, Error> {
        loop {
            let unread = self.unread();
            let mut json = Jiter::new(unread).with_allow_inf_nan();
            let (index, message) = match parse(&mut json) {
                Ok(()) => return Ok(json.current_index()),
                Err(Fault::Value(message)) => (json.current_index(), message),
                Err(Fault::Syntax(error)) => (
                    error.index.min(unread.len()),
                    format!("the JSON is truncated or malformed: {}", error.error_type),
                ),
            };
            let line = self.line + line_ends(unread[..index].trim_ascii_end());
            // Near the buffer's end, any fault may be a token that is cut in two.
            if index + 16 < unread.len() || !self.read_more()? {
                return Err(Error::at(&self.path, line, message));
            }
        }
    }

    /// What is in memory of the rest of the file.
    #[inline]
    pub(super) fn unread(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    /// Moves past `bytes` of the unread part.
    pub(super) fn advance(&mut self, bytes: usize) {
        self.line += line_ends(&self.unread()[..bytes]);
        self.advance_in_line(bytes);
    }

    /// Moves past `bytes` that hold no line end.
    #[inline]
    pub(super) fn advance_in_line(&mut self, bytes: usize) {
        self.start += bytes;
    }

    /// Passes what may stand between objects, and says whether anything follows.
    #[inline]
    pub(super) fn skip_to_object(&mut self) -> Result<bool, Error> {
        let mut in_remark = false;
        loop {
            if self.start + 2 > self.buffer.len() {
                self.read_more()?;
            }
            match self.unread() {
                [] if self.in_list => {
                    return Err(self.error("the JSON is truncated: its list is never closed"));
                }
                [] => return Ok(false),
                [b'\n', ..] => (self.line, in_remark) = (self.line + 1, false),
                [b'\r', ..] => in_remark = false,
                _ if in_remark => {}
                [b'{', ..] => return Ok(true),
                [b' ' | b'\t' | b',', ..] => {}
                [b'[', ..] if !self.in_list => self.in_list = true,
                [b']', ..] if self.in_list => self.in_list = false,
                text if is_remark(text) => in_remark = true,
                _ => return Err(self.error("expected a JSON object, starting with `{`")),
            }
            self.start += 1;
        }
    }

    /// Drops what has been read, reads on, and says whether there was more.
    fn read_more(&mut self) -> Result<bool, Error> {
        self.buffer.drain(..self.start);
        self.start = 0;
        let wanted =
            (3 * self.buffer.len()).max(CHUNK_BYTES).min(MAX_JSON_BYTES - self.buffer.len());
        if wanted == 0 {
            let limit = MAX_JSON_BYTES >> 20;
            return Err(self.error(format!("a JSON object runs past the limit of {limit} MiB")));
        }
        let Some(rest) = &mut self.rest else { return Ok(false) };
        let room = self.buffer.try_reserve_exact(wanted).map_err(std::io::Error::from);
        let read = room.and_then(|()| rest.take(wanted as u64).read_to_end(&mut self.buffer));
        let count = read.map_err(|error| Error::file(&self.path, error))?;
        if count < wanted {
            self.rest = None;
        }
        Ok(count > 0)
    }

    pub(super) fn error(&self, message: impl ToString) -> Error {
        Error::at(&self.path, self.line, message)
    }
}

#[inline]
fn line_ends(text: &[u8]) -> u64 {
    memchr::memchr_iter(b'\n', text).count() as u64
}
