//! Saving outcomes as they come, so that an interrupted study resumes.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use dryserve_reports::OutError;

use crate::Error;
use crate::jobs::{Executor, Job, Outcome};

/// A journal's first line. Each other one is `[stamp, job, outcome]`.
const HEADER: &str = "{\"dryserve_journal\":1}\n";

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

    /// The outcomes in the file, by stamp and job. A line that an interruption cut short is skipped.
    fn read(&self) -> Result<BTreeMap<(u64, String), Outcome>, Error> {
        let text = match fs::read(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            text => text.map_err(|error| Error::file(&self.path, error))?,
        };
        if !text.is_empty() && !text.starts_with(HEADER.as_bytes()) {
            return Err(OutError::Foreign(self.path.clone()).into());
        }
        let lines = text.split(|&byte| byte == b'\n');
        let entries =
            lines.filter_map(|line| serde_json::from_slice::<(u64, Job, Outcome)>(line).ok());
        Ok(entries
            .map(|(stamp, job, outcome)| ((stamp, format!("{job:?}")), outcome))
            .collect())
    }

    fn append(&self, file: &mut Option<File>, line: &str) -> io::Result<()> {
        let file = match file {
            Some(file) => file,
            None => {
                fs::create_dir_all(self.path.parent().unwrap_or(Path::new("")))?;
                let mut opened = OpenOptions::new()
                    .create(true)
                    .append(true)
                    .open(&self.path)?;
                let start = if opened.metadata()?.len() == 0 {
                    HEADER
                } else {
                    "\n"
                };
                opened.write_all(start.as_bytes())?;
                file.insert(opened)
            }
        };
        file.write_all(line.as_bytes())
    }
}

impl Executor for Journal<'_> {
    fn run(
        &self,
        jobs: &[Job],
        done: &(dyn Fn(usize, &Outcome) + Sync),
    ) -> Result<Vec<Outcome>, Error> {
        let (saved, mut digests) = (self.read()?, BTreeMap::new());
        let stamps = jobs
            .iter()
            .map(|job| stamp(job, &self.code, &mut digests))
            .collect::<Result<Vec<_>, _>>()?;
        let look_up =
            |(job, &stamp): (&Job, &u64)| saved.get(&(stamp, format!("{job:?}"))).cloned();
        let known: Vec<_> = jobs.iter().zip(&stamps).map(look_up).collect();
        let mut missing = Vec::new();
        for (index, outcome) in known.iter().enumerate() {
            outcome
                .as_ref()
                .map_or_else(|| missing.push(index), |outcome| done(index, outcome));
        }
        self.resumed
            .fetch_add(jobs.len() - missing.len(), Ordering::Relaxed);

        let writer = Mutex::new((None, Ok(())));
        let save = |position: usize, outcome: &Outcome| {
            let index = missing[position];
            let line = format!(
                "{}\n",
                serde_json::json!([stamps[index], jobs[index], outcome])
            );
            let (file, written) = &mut *writer.lock().unwrap_or_else(PoisonError::into_inner);
            if written.is_ok() {
                *written = self.append(file, &line);
            }
            done(index, outcome);
        };
        let left: Vec<_> = missing.iter().map(|&index| jobs[index].clone()).collect();
        let mut fresh = self.executor.run(&left, &save)?.into_iter();
        let (_, written) = writer.into_inner().unwrap_or_else(PoisonError::into_inner);
        written.map_err(|error| OutError::Io(self.path.clone(), error))?;
        Ok(known
            .into_iter()
            .filter_map(|outcome| outcome.or_else(|| fresh.next()))
            .collect())
    }
}

/// A digest of what a job's outcome depends on, beside its arguments.
fn stamp(job: &Job, code: &str, digests: &mut BTreeMap<PathBuf, u64>) -> Result<u64, Error> {
    let mut hasher = DefaultHasher::new();
    hasher.write(env!("CARGO_PKG_VERSION").as_bytes());
    hasher.write(code.as_bytes());
    for input in job.scenario.inputs() {
        // A model or a profile may be named by its folder, or without its extension.
        let files = [
            input.join("config.json"),
            input.join("profile.toml"),
            input.with_extension("toml"),
            input,
        ];
        for path in files {
            hasher.write_u64(
                *digests
                    .entry(path)
                    .or_insert_with_key(|path| digest(path).unwrap_or(0)),
            );
        }
    }
    Ok(hasher.finish())
}

fn digest(path: &Path) -> Option<u64> {
    let mut reader = BufReader::new(File::open(Some(path).filter(|path| path.is_file())?).ok()?);
    let mut hasher = DefaultHasher::new();
    while let bytes @ [_, ..] = reader.fill_buf().ok()? {
        hasher.write(bytes);
        let length = bytes.len();
        reader.consume(length);
    }
    Some(hasher.finish())
}
