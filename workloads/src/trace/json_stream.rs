//! A stream of JSON objects: one a line, in a list, or a single document.

use jiter::{Jiter, JiterError, Peek};

use crate::error::{Error, quote};
use crate::input::Input;
use crate::limits::MAX_JSON_BYTES;

/// Why an object could not be read.
pub(super) enum JsonFault {
    Syntax(JiterError),
    Value(String),
}

impl From<JiterError> for JsonFault {
    fn from(error: JiterError) -> Self {
        Self::Syntax(error)
    }
}

impl From<String> for JsonFault {
    fn from(message: String) -> Self {
        Self::Value(message)
    }
}

/// Whether a file that begins with `head` is JSON.
pub(super) fn is_json(head: &[u8]) -> bool {
    let mut rest = head.trim_ascii_start();
    while is_remark(rest) {
        let line_end = memchr::memchr2(b'\n', b'\r', rest).unwrap_or(rest.len());
        rest = rest[line_end..].trim_ascii_start();
    }
    let inside_list = rest.strip_prefix(b"[").unwrap_or(rest).trim_ascii_start();
    matches!(inside_list, [b'{' | b']', ..])
}

/// Whether `text` starts with a comment or a code fence.
fn is_remark(text: &[u8]) -> bool {
    matches!(text, [b'#' | b'`', ..] | [b'/', b'/', ..])
}

/// Holds one object at a time in memory.
pub(super) struct JsonStream {
    pub(super) input: Input,
    in_list: bool,
}

impl JsonStream {
    pub(super) fn new(input: Input) -> Self {
        Self {
            input,
            in_list: false,
        }
    }

    /// Runs `parse` on the object at hand without moving past it, and returns its length in bytes.
    ///
    /// If the object runs past the buffer, `parse` is run again on more of the file.
    #[inline]
    pub(super) fn peek(
        &mut self,
        mut parse: impl FnMut(&mut Jiter) -> Result<(), JsonFault>,
    ) -> Result<usize, Error> {
        loop {
            let unread = self.input.unread();
            let mut json = Jiter::new(unread).with_allow_inf_nan();
            let (index, message) = match parse(&mut json) {
                Ok(()) => return Ok(json.current_index()),
                Err(JsonFault::Value(message)) => (json.current_index(), message),
                Err(JsonFault::Syntax(error)) => (
                    error.index.min(unread.len()),
                    format!("the JSON is truncated or malformed: {}", error.error_type),
                ),
            };
            let line = self.input.line + line_ends(unread[..index].trim_ascii_end());
            // Near the buffer's end, any fault may be a token that is cut in two.
            if index + 16 < unread.len() || !self.read_more()? {
                return Err(Error::at(&self.input.path, line, message));
            }
        }
    }

    /// Moves past an object of `bytes` bytes.
    pub(super) fn advance(&mut self, bytes: usize) {
        self.input
            .advance(bytes, line_ends(&self.input.unread()[..bytes]));
    }

    /// Passes what may stand between objects, and says whether anything follows.
    #[inline]
    pub(super) fn skip_to_object(&mut self) -> Result<bool, Error> {
        let mut in_remark = false;
        loop {
            if self.input.unread().len() < 2 {
                self.read_more()?;
            }
            let mut lines = 0;
            match self.input.unread() {
                [] if self.in_list => {
                    return Err(Error::file(
                        &self.input.path,
                        "the JSON is truncated: its list is never closed",
                    ));
                }
                [] => return Ok(false),
                [b'\r', b'\n', ..] => {}
                [b'\n' | b'\r', ..] => {
                    lines = 1;
                    in_remark = false;
                }
                _ if in_remark => {}
                [b'{', ..] => return Ok(true),
                [b' ' | b'\t' | b',', ..] => {}
                [b'[', ..] if !self.in_list => self.in_list = true,
                [b']', ..] if self.in_list => self.in_list = false,
                text if is_remark(text) => in_remark = true,
                _ => {
                    return Err(self
                        .input
                        .error("expected a JSON object, starting with `{`"));
                }
            }
            self.input.advance(1, lines);
        }
    }

    fn read_more(&mut self) -> Result<bool, Error> {
        self.input.read_more(MAX_JSON_BYTES, "this JSON object")
    }
}

fn line_ends(text: &[u8]) -> u64 {
    memchr::memchr_iter(b'\n', text).count() as u64
}

/// Says which key a faulty value is under.
pub(super) fn under_key(key: &[u8], fault: JsonFault) -> JsonFault {
    match fault {
        JsonFault::Value(message) => JsonFault::Value(format!("key {}: {message}", quote(key))),
        syntax => syntax,
    }
}

/// The text of a number or a string.
#[inline]
pub(super) fn scalar<'a>(json: &'a mut Jiter, peek: Peek) -> Result<&'a [u8], JsonFault> {
    match peek {
        Peek::String => Ok(json.known_bytes()?.trim_ascii()),
        _ if peek.is_num() => Ok(json.known_number_bytes(peek)?),
        _ => Err("expected a number".to_owned().into()),
    }
}

#[inline]
pub(super) fn each_item(
    json: &mut Jiter,
    mut visit: impl FnMut(&mut Jiter, Peek) -> Result<(), JsonFault>,
) -> Result<(), JsonFault> {
    let mut next = json.next_array()?;
    while let Some(peek) = next {
        visit(json, peek)?;
        next = json.array_step()?;
    }
    Ok(())
}

pub(super) fn each_key(
    json: &mut Jiter,
    mut visit: impl FnMut(&mut Jiter, &str) -> Result<(), JsonFault>,
) -> Result<(), JsonFault> {
    let owned = |key: &[u8]| String::from_utf8_lossy(key).into_owned();
    let mut next = json.next_object_bytes()?.map(owned);
    while let Some(key) = next {
        visit(json, &key)?;
        next = json.next_key_bytes()?.map(owned);
    }
    Ok(())
}
