//! Journals: files that keep results as they come, so that interrupted work can resume.
//!
//! A journal is JSON lines, which are only ever appended to. The first line is a header that says
//! whose journal it is. A last line without its newline was cut short, and does not count.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Far above any record. It bounds the memory that reading some other file can take.
const MAX_LINE_BYTES: u64 = 64 << 20;

/// Reads a journal one line at a time, since that of a long study is large.
#[derive(Debug)]
pub struct JournalReader {
    reader: BufReader<File>,
    /// The latest line, with its newline.
    line: Vec<u8>,
    line_number: usize,
}

/// A line after the header.
#[derive(Debug)]
pub struct JournalRecord<T> {
    /// Counted from 1, as editors do.
    pub line_number: usize,
    /// `None` if the line is not a `T`.
    pub value: Option<T>,
}

impl JournalReader {
    /// Opens a regular file.
    pub fn open(path: &Path) -> io::Result<Self> {
        // Opening a pipe could wait for ever.
        if !fs::metadata(path)?.is_file() {
            return Err(invalid_data("is not a regular file"));
        }
        Ok(Self {
            reader: BufReader::new(File::open(path)?),
            line: Vec::new(),
            line_number: 0,
        })
    }

    /// `None` if the file is missing or empty, so that a new journal may start there.
    pub fn open_if_started(path: &Path) -> io::Result<Option<Self>> {
        let mut journal = match Self::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            journal => journal?,
        };
        let is_empty = journal.reader.fill_buf()?.is_empty();
        Ok((!is_empty).then_some(journal))
    }

    /// Reads the first line. `None` if that is not an `H`.
    pub fn read_header<H: DeserializeOwned>(&mut self) -> io::Result<Option<H>> {
        if !self.read_whole_line()? {
            return Ok(None);
        }
        Ok(serde_json::from_slice(&self.line).ok())
    }

    /// The next line that is not blank, or `None` at the end. Read the header first.
    pub fn next_record<T: DeserializeOwned>(&mut self) -> io::Result<Option<JournalRecord<T>>> {
        while self.read_whole_line()? {
            if !self.line.trim_ascii().is_empty() {
                return Ok(Some(JournalRecord {
                    line_number: self.line_number,
                    value: serde_json::from_slice(&self.line).ok(),
                }));
            }
        }
        Ok(None)
    }

    /// Returns `false` at the end of the file, or at a last line that was cut short.
    fn read_whole_line(&mut self) -> io::Result<bool> {
        self.line.clear();
        self.line_number += 1;
        let mut bounded = self.reader.by_ref().take(MAX_LINE_BYTES);
        if bounded.read_until(b'\n', &mut self.line)? as u64 == MAX_LINE_BYTES {
            return Err(invalid_data("has a line that is too long for a journal"));
        }
        Ok(self.line.ends_with(b"\n"))
    }
}

fn invalid_data(problem: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, problem)
}

/// Appends to a journal.
#[derive(Debug)]
pub struct JournalWriter {
    file: File,
}

impl JournalWriter {
    /// Starts a journal with `header`, or goes on after the last whole line of the one at `path`.
    ///
    /// That removes a line that was cut short, so first check the file's [header] to be sure that
    /// it is yours.
    ///
    /// [header]: JournalReader::read_header
    pub fn open(path: &Path, header: &impl Serialize) -> io::Result<Self> {
        if let Some(folder) = path.parent() {
            fs::create_dir_all(folder)?;
        }
        let file = OpenOptions::new().append(true).create(true).open(path)?;
        let mut reader = JournalReader::open(path)?;
        let mut kept_bytes = 0;
        while reader.read_whole_line()? {
            kept_bytes += reader.line.len() as u64;
        }
        let is_cut_short = !reader.line.is_empty();
        if is_cut_short {
            file.set_len(kept_bytes)?;
        }
        let mut writer = Self { file };
        if kept_bytes == 0 {
            writer.append(header)?;
        }
        Ok(writer)
    }

    /// Writes one line, unbuffered, so that it outlives the process.
    pub fn append(&mut self, record: &impl Serialize) -> io::Result<()> {
        let mut line = serde_json::to_vec(record)?;
        line.push(b'\n');
        self.file.write_all(&line)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_that_was_cut_short_is_ignored_and_then_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("journal.jsonl");
        fs::write(&path, "\"header\"\n1\n\nnonsense\n23").unwrap();

        let mut reader = JournalReader::open(&path).unwrap();
        assert_eq!(reader.read_header().unwrap(), Some("header".to_owned()));
        let mut lines = Vec::new();
        while let Some(record) = reader.next_record::<u32>().unwrap() {
            lines.push((record.line_number, record.value));
        }
        assert_eq!(lines, [(2, Some(1)), (4, None)]);

        let mut writer = JournalWriter::open(&path, &"header").unwrap();
        writer.append(&234).unwrap();
        let text = fs::read_to_string(&path).unwrap();
        assert_eq!(text, "\"header\"\n1\n\nnonsense\n234\n");
    }

    #[test]
    fn a_missing_journal_is_empty_and_starts_with_its_header() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new/journal.jsonl");
        assert!(JournalReader::open(&path).is_err());
        assert!(JournalReader::open_if_started(&path).unwrap().is_none());
        JournalWriter::open(&path, &"header").unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), "\"header\"\n");
        assert!(JournalReader::open(folder.path()).is_err());
    }
}
