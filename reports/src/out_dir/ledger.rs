//! A folder's record of what dryserve wrote there.
//!
//! A line is either `v1 CHECKSUM BYTES NAME` for a file, or `result COMMAND NAME...` for the files
//! of one result, with tabs between its parts. The ledger only grows, so that processes that share
//! a folder lose no entries.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::path::Path;

use flate2::CrcWriter;

const LEDGER_FILE: &str = ".dryserve-files";
const RESULT_PREFIX: &str = "result\t";
const COPY_BUFFER_BYTES: usize = 1 << 18;

/// The files that one command wrote into a folder.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SavedResult {
    /// Such as `plan`.
    pub command: String,
    /// Plain names, with no folder.
    pub files: Vec<String>,
}

/// The last result that was entered in the ledger of `folder`.
pub(super) fn last_result(folder: &Path) -> Option<SavedResult> {
    let ledger = fs::read_to_string(folder.join(LEDGER_FILE)).ok()?;
    let mut results = ledger
        .lines()
        .filter_map(|line| line.strip_prefix(RESULT_PREFIX));
    // A ledger may come from anywhere, and must not lead out of its folder.
    let mut parts = results
        .next_back()?
        .split('\t')
        .filter(|part| Path::new(part).file_name() == Some(part.as_ref()))
        .map(str::to_owned);
    Some(SavedResult {
        command: parts.next()?,
        files: parts.collect(),
    })
}

pub(super) fn enter_result(folder: &Path, result: &SavedResult) -> io::Result<()> {
    let files = result.files.join("\t");
    let line = format!("{RESULT_PREFIX}{}\t{files}\n", result.command);
    append(&folder.join(LEDGER_FILE), &line)
}

/// Whether dryserve wrote the file at `target`, and it has not changed since.
pub(super) fn knows(target: &Path) -> io::Result<bool> {
    let ledger = target.with_file_name(LEDGER_FILE);
    if !ledger.exists() {
        return Ok(false);
    }
    let line = copy_and_describe(target, File::open(target)?, io::sink())?;
    Ok(has_line(&ledger, &line))
}

/// Copies `contents` to `sink`, and enters them in the ledger as the file `target`.
pub(super) fn copy_and_enter(
    target: &Path,
    contents: impl io::Read,
    sink: impl Write,
) -> io::Result<()> {
    let ledger = target.with_file_name(LEDGER_FILE);
    let line = copy_and_describe(target, contents, sink)?;
    if !has_line(&ledger, &line) {
        append(&ledger, &line)?;
    }
    Ok(())
}

/// Copies `contents` to `sink`, and gives the ledger's line for them at `target`.
fn copy_and_describe(
    target: &Path,
    contents: impl io::Read,
    sink: impl Write,
) -> io::Result<String> {
    let mut source = io::BufReader::with_capacity(COPY_BUFFER_BYTES, contents);
    let mut sink = CrcWriter::new(sink);
    let bytes = io::copy(&mut source, &mut sink)?;
    let checksum = sink.crc().sum();
    let name = target.file_name().unwrap_or_default().to_string_lossy();
    let name = name.escape_default();
    Ok(format!("v1 {checksum:08x} {bytes} {name}\n"))
}

fn has_line(ledger: &Path, line: &str) -> bool {
    fs::read_to_string(ledger).is_ok_and(|text| text.contains(line))
}

fn append(ledger: &Path, line: &str) -> io::Result<()> {
    let mut file = OpenOptions::new().create(true).append(true).open(ledger)?;
    file.write_all(line.as_bytes())
}
