//! What can be wrong with a file.

use std::io;

use dryserve_reports::text::printable;

/// The most bytes of a file that a message quotes.
const EXCERPT_BYTES: usize = 60;

/// Why a file cannot be read. The caller adds the file's name.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// Its bytes could not be had.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// One of its lines is wrong.
    #[error("line {0}: {1}")]
    Line(u64, String),
    /// It is wrong as a whole.
    #[error("{0}")]
    File(String),
    /// It has no line that the reader knows.
    #[error("it has no iteration or batch line of an engine, and no benchmark summary")]
    NotALog,
}

/// The start of `text`, to quote in a message.
pub(super) fn excerpt(text: &[u8]) -> String {
    let start = &text[..text.len().min(EXCERPT_BYTES)];
    let more = if text.len() > EXCERPT_BYTES {
        "…"
    } else {
        ""
    };
    printable(&String::from_utf8_lossy(start)) + more
}

/// `value`, unless no measurement of `name` could be that.
pub(super) fn plausible(name: &str, value: f64) -> Result<f64, String> {
    if (0.0..1e15).contains(&value) {
        return Ok(value);
    }
    Err(format!(
        "`{name}` is {value:?}, which no measurement can be; correct or remove it"
    ))
}

/// Fails at the first of `values` that is not [`plausible`].
pub(super) fn all_plausible<'a>(
    name: &str,
    values: impl IntoIterator<Item = &'a f64>,
) -> Result<(), String> {
    for &value in values {
        plausible(name, value)?;
    }
    Ok(())
}
