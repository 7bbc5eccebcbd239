//! Saving outcomes as they come, so that an interrupted study resumes.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::hash::Hasher;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use dryserve_files::journal::{JournalReader, JournalWriter};
use dryserve_reports::OutError;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use twox_hash::XxHash64;

use crate::Error;
use crate::jobs::{Executor, Job, Outcome};

/// A journal's first line. Each other one is `[stamp, job, outcome]`, where the job is only for
/// people to read.
fn header() -> Value {
    json!({"dryserve_journal": 1})
}

/// An executor that keeps each outcome in a file, and runs no job whose outcome is there.
///
/// An outcome counts only for the release that made it, and while its job's input files stay the same.
pub struct Journal<'a> {
    path: PathBuf,
    executor: &'a dyn Executor,
    resumed: AtomicUsize,
    /// A fingerprint of the policies that are not part of the release.
    code: String,
}

impl<'a> Journal<'a> {
    /// A journal at `path`, in front of `executor`. The file appears with the first outcome.
    pub fn new(path: PathBuf, executor: &'a dyn Executor) -> Self {
        Self {
            path,
            executor,
            resumed: AtomicUsize::new(0),
            code: String::new(),
        }
    }

    /// Makes outcomes count only while `code`, the fingerprint of any plug-ins, stays the same.
    pub fn for_code(self, code: String) -> Self {
        Self { code, ..self }
    }

    /// How many outcomes came from the file.
    pub fn resumed(&self) -> usize {
        self.resumed.load(Ordering::Relaxed)
    }

    /// Removes the file, once the results are safe elsewhere.
    pub fn discard(self) {
        _ = fs::remove_file(self.path);
    }

    /// The outcomes in the file, by stamp. A line that an interruption cut short is skipped.
    fn read(&self) -> Result<BTreeMap<u64, Outcome>, Error> {
        let unreadable = |error| Error::file(&self.path, error);
        let mut outcomes = BTreeMap::new();
        let Some(mut reader) = JournalReader::open_if_started(&self.path).map_err(unreadable)?
        else {
            return Ok(outcomes);
        };
        if reader.read_header().map_err(unreadable)? != Some(header()) {
            return Err(OutError::Foreign(self.path.clone()).into());
        }
        while let Some(record) = reader.next_record().map_err(unreadable)? {
            if let Some((stamp, IgnoredAny, outcome)) = record.value {
                outcomes.insert(stamp, outcome);
            }
        }
        Ok(outcomes)
    }

    /// For each job, a hash of all that its outcome depends on.
    fn stamps(&self, jobs: &[Job]) -> Vec<u64> {
        let mut file_hashes = BTreeMap::new();
        let mut stamps = Vec::new();
        for job in jobs {
            let mut hasher = XxHash64::with_seed(0);
            hasher.write(env!("CARGO_PKG_VERSION").as_bytes());
            hasher.write(self.code.as_bytes());
            hasher.write(json!(job).to_string().as_bytes());
            for path in job.scenario.inputs().into_iter().flat_map(possible_files) {
                let hash = file_hashes
                    .entry(path)
                    .or_insert_with_key(|path| hash_file(path).unwrap_or(0));
                hasher.write(&hash.to_le_bytes());
            }
            stamps.push(hasher.finish());
        }
        stamps
    }
}

impl Executor for Journal<'_> {
    fn run(
        &self,
        jobs: &[Job],
        done: &(dyn Fn(usize, &Outcome) + Sync),
    ) -> Result<Vec<Outcome>, Error> {
        let saved = self.read()?;
        let stamps = self.stamps(jobs);
        let mut outcomes = Vec::new();
        let mut missing = Vec::new();
        for (index, stamp) in stamps.iter().enumerate() {
            let outcome = saved.get(stamp).cloned();
            match &outcome {
                Some(outcome) => done(index, outcome),
                None => missing.push(index),
            }
            outcomes.push(outcome);
        }
        drop(saved);
        let resumed = jobs.len() - missing.len();
        self.resumed.fetch_add(resumed, Ordering::Relaxed);

        let appender = Mutex::new(Appender::new(&self.path));
        let save = |position: usize, outcome: &Outcome| {
            let index = missing[position];
            let line = json!([stamps[index], jobs[index], outcome]);
            let mut appender = appender.lock().unwrap_or_else(PoisonError::into_inner);
            appender.append(&line);
            done(index, outcome);
        };
        let left: Vec<_> = missing.iter().map(|&index| jobs[index].clone()).collect();
        let fresh = self.executor.run(&left, &save)?;
        let appender = appender
            .into_inner()
            .unwrap_or_else(PoisonError::into_inner);
        if let Some(error) = appender.error {
            return Err(OutError::Io(self.path.clone(), error).into());
        }
        for (index, outcome) in missing.into_iter().zip(fresh) {
            outcomes[index] = Some(outcome);
        }
        Ok(outcomes.into_iter().flatten().collect())
    }
}

/// Adds lines to a journal, which it opens at the first. After an error it writes no more.
struct Appender<'a> {
    path: &'a Path,
    writer: Option<JournalWriter>,
    error: Option<io::Error>,
}

impl<'a> Appender<'a> {
    fn new(path: &'a Path) -> Self {
        Self {
            path,
            writer: None,
            error: None,
        }
    }

    fn append(&mut self, line: &Value) {
        if self.error.is_none() {
            self.error = self.try_append(line).err();
        }
    }

    fn try_append(&mut self, line: &Value) -> io::Result<()> {
        let writer = match &mut self.writer {
            Some(writer) => writer,
            None => self
                .writer
                .insert(JournalWriter::open(self.path, &header())?),
        };
        writer.append(line)
    }
}

/// A model or a profile may be named by its folder, or without its extension.
fn possible_files(input: PathBuf) -> [PathBuf; 4] {
    let mut with_extension = input.clone().into_os_string();
    with_extension.push(".toml");
    [
        input.join("config.json"),
        input.join("profile.toml"),
        with_extension.into(),
        input,
    ]
}

/// `None` for anything but a regular file that can be read.
fn hash_file(path: &Path) -> Option<u64> {
    if !path.is_file() {
        return None;
    }
    let mut reader = BufReader::new(File::open(path).ok()?);
    let mut hasher = XxHash64::with_seed(0);
    loop {
        let bytes = reader.fill_buf().ok()?;
        if bytes.is_empty() {
            return Some(hasher.finish());
        }
        hasher.write(bytes);
        let length = bytes.len();
        reader.consume(length);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_files_hash_is_xxh64_whatever_built_the_program() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "abc").unwrap();
        assert_eq!(hash_file(file.path()), Some(0x44bc_2cf5_ad77_0999));
    }
}
