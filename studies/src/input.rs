//! Opening the files that the library reads itself.

use std::io::{BufRead, BufReader, Cursor, Read};
use std::path::Path;

use crate::Error;

/// A text file, plain or gzipped, with the checks and limits that traces get.
pub fn open(path: &Path) -> Result<impl BufRead + use<>, Error> {
    let (head, rest) = dryserve_workloads::open_text(path)?;
    Ok(BufReader::new(Cursor::new(head).chain(rest)))
}
