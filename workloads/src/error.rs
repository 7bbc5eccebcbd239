//! What can be wrong with a workload's options or files.

use std::path::{Path, PathBuf};

use dryserve_sim::UnknownName;

/// Bad input. Its message names the place and the cure.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An option is out of range, or options do not go together.
    #[error("{0}")]
    Options(String),
    /// A name in an option matches nothing.
    #[error(transparent)]
    Unknown(#[from] UnknownName),
    /// A file cannot be read, or does not hold what it should.
    #[error("{}{}: {message}", path.display(), line.map_or(String::new(), |n| format!(", line {n}")))]
    File {
        /// The file.
        path: PathBuf,
        /// The line, counted from 1, if the fault has one.
        line: Option<u64>,
        /// The fault and its cure.
        message: String,
    },
}

impl Error {
    pub(crate) fn file(path: &Path, message: impl ToString) -> Self {
        Self::File {
            path: path.to_owned(),
            line: None,
            message: message.to_string(),
        }
    }

    pub(crate) fn at(path: &Path, line: u64, message: impl ToString) -> Self {
        Self::File {
            path: path.to_owned(),
            line: Some(line),
            message: message.to_string(),
        }
    }
}

/// Returns an [`Error::Options`] with the message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::Options(format!($($message)+)));
        }
    };
}
pub(crate) use require;

/// Text from a file as a message shows it: short, and with no control characters.
pub(crate) fn quote(text: impl AsRef<[u8]>) -> String {
    let text = text.as_ref();
    let shown = String::from_utf8_lossy(&text[..text.len().min(48)]);
    let more = if text.len() > 48 { "..." } else { "" };
    format!("`{}{more}`", shown.replace(char::is_control, "?"))
}

/// The first few of `names`, quoted.
pub(crate) fn quote_all(names: impl IntoIterator<Item: AsRef<[u8]>>) -> String {
    names
        .into_iter()
        .take(16)
        .map(quote)
        .collect::<Vec<_>>()
        .join(", ")
}
