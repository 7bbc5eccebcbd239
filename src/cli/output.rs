//! Standard output and standard error.

use std::io::{self, Write};

use dryserve_reports::OutError;

use crate::Error;

/// Prints `text` and ends its last line.
pub fn print(text: &str) -> Result<(), Error> {
    printed(writeln!(io::stdout().lock(), "{}", text.trim_end()))
}

/// The outcome of writing to standard output. A reader that has had enough, such as `head`, is no fault.
pub fn printed(outcome: io::Result<()>) -> Result<(), Error> {
    match outcome {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(OutError::Io("standard output".into(), error).into())
        }
        _ => Ok(()),
    }
}

/// Writes a line to standard error, if anyone is listening.
pub fn say(text: &str) {
    _ = writeln!(io::stderr(), "{text}");
}
