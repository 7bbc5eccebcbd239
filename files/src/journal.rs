//! Journals: files that keep results as they come, so that interrupted work can resume.
//!
//! A journal is JSON lines, which are only ever appended to. The first line is a header that says
//! whose journal it is. A last line without its newline was cut short, and does not count.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// What a journal's file held when it was read.
#[derive(Debug, Default)]
pub struct JournalContents {
    bytes: Vec<u8>,
}

/// A line after the header.
#[derive(Debug)]
pub struct JournalRecord<T> {
    /// Counted from 1, as editors do.
    pub line_number: usize,
    /// `None` if the line is not a `T`.
    pub value: Option<T>,
}

impl JournalContents {
    /// Reads a regular file of at most `limit_mib`.
    pub fn read(path: &Path, limit_mib: u64) -> io::Result<Self> {
        // Opening a pipe could wait for ever.
        let metadata = fs::metadata(path)?;
        if !metadata.is_file() || metadata.len() > limit_mib << 20 {
            let problem = format!("is not a file of at most {limit_mib} MiB");
            return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
        }
        Ok(Self {
            bytes: fs::read(path)?,
        })
    }

    /// The same, but a file that does not exist reads as empty.
    pub fn read_or_empty(path: &Path, limit_mib: u64) -> io::Result<Self> {
        match Self::read(path, limit_mib) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            contents => contents,
        }
    }

    /// Whether the file has no bytes at all, so that a new journal may start in it.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// The first line, if it is an `H`.
    pub fn header<H: DeserializeOwned>(&self) -> Option<H> {
        serde_json::from_slice(self.lines().next()?).ok()
    }

    /// The lines after the header that are not blank.
    pub fn records<T: DeserializeOwned>(&self) -> Vec<JournalRecord<T>> {
        let mut records = Vec::new();
        for (index, line) in self.lines().enumerate().skip(1) {
            if !line.trim_ascii().is_empty() {
                records.push(JournalRecord {
                    line_number: index + 1,
                    value: serde_json::from_slice(line).ok(),
                });
            }
        }
        records
    }

    fn lines(&self) -> impl Iterator<Item = &[u8]> {
        whole_lines(&self.bytes).split(|&byte| byte == b'\n')
    }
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
    /// [header]: JournalContents::header
    pub fn open(path: &Path, header: &impl Serialize) -> io::Result<Self> {
        if let Some(folder) = path.parent() {
            fs::create_dir_all(folder)?;
        }
        let mut file = OpenOptions::new()
            .read(true)
            .append(true)
            .create(true)
            .open(path)?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        let kept_bytes = whole_lines(&bytes).len();
        if kept_bytes < bytes.len() {
            file.set_len(kept_bytes as u64)?;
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

/// The bytes up to the last newline, with it.
fn whole_lines(bytes: &[u8]) -> &[u8] {
    match bytes.iter().rposition(|&byte| byte == b'\n') {
        Some(last_newline) => &bytes[..=last_newline],
        None => &[],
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

        let contents = JournalContents::read(&path, 1).unwrap();
        assert_eq!(contents.header(), Some("header".to_owned()));
        let records = contents.records::<u32>();
        let lines: Vec<_> = records
            .iter()
            .map(|record| (record.line_number, record.value))
            .collect();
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
        assert!(JournalContents::read(&path, 1).is_err());
        assert!(JournalContents::read_or_empty(&path, 1).unwrap().is_empty());
        JournalWriter::open(&path, &"header").unwrap();
        assert_eq!(fs::read_to_string(&path).unwrap(), "\"header\"\n");
        assert!(JournalContents::read(folder.path(), 1).is_err());
    }
}
