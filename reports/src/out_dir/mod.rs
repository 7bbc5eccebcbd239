//! Writing files without harming any.
//!
//! A file is written under no name, and takes its own by a rename once it is whole. Each folder has
//! a ledger of the sizes and checksums of what dryserve put there. Only a file that still matches
//! its entry is ever replaced or removed, so one that a person has edited since is safe too.

mod ledger;

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufWriter, Seek, Write};
use std::path::{Component, Path, PathBuf};

pub use ledger::SavedResult;
use tempfile::NamedTempFile;

const DRAFT_BUFFER_BYTES: usize = 1 << 16;

/// A file's name within a folder, and its bytes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OutFile {
    /// A plain name, with no folder.
    pub name: String,
    /// All of the file.
    pub contents: Vec<u8>,
}

impl OutFile {
    /// A file with this name and these bytes.
    pub fn new(name: impl Into<String>, contents: impl Into<Vec<u8>>) -> Self {
        Self {
            name: name.into(),
            contents: contents.into(),
        }
    }
}

/// Why nothing was written.
#[derive(Debug, thiserror::Error)]
pub enum OutError {
    /// The path is one of the command's inputs.
    #[error("{0} is an input of this command; write the output somewhere else")]
    Input(PathBuf),
    /// The path holds something that is not dryserve's to replace.
    #[error(
        "{0} exists, and dryserve did not write it or it has changed since; \
         move it, or write the output somewhere else"
    )]
    Foreign(PathBuf),
    /// Two outputs have the same path.
    #[error("two outputs would both go to {0}; give one of them another name")]
    Twice(PathBuf),
    /// The system refused.
    #[error("cannot write {0}: {1}")]
    Io(PathBuf, io::Error),
}

/// Where a command's files go. Nothing appears on disk before [`commit`](Self::commit).
///
/// ```
/// use std::io::Write;
/// use dryserve_reports::{OutDir, OutFile};
///
/// # let folder = tempfile::tempdir()?;
/// let mut out = OutDir::new(folder.path().join("out"), ["trace.csv"]);
/// out.check(["report.html"])?;
/// let mut log = out.stream("steps.log")?;
/// writeln!(log, "the run goes here")?;
/// out.commit(&[OutFile::new("report.html", "<p>Done")], vec![log])?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug, Clone)]
pub struct OutDir {
    folder: PathBuf,
    /// Canonical paths, which are never replaced or removed.
    inputs: Vec<PathBuf>,
    /// The resolved paths of the drafts that were started.
    streams: Vec<PathBuf>,
}

/// A file that is being written. Dropping it leaves nothing behind.
#[derive(Debug)]
pub struct Draft {
    path: PathBuf,
    file: BufWriter<File>,
    /// Whether `file` is the pipe or device at `path` itself.
    is_direct: bool,
}

/// Contents that may be written to `target`.
struct PendingFile<'a> {
    target: PathBuf,
    contents: Box<dyn io::Read + 'a>,
}

impl OutDir {
    /// Output into `folder`, by a command that reads `inputs`.
    pub fn new(folder: impl Into<PathBuf>, inputs: impl IntoIterator<Item: AsRef<Path>>) -> Self {
        let inputs = inputs
            .into_iter()
            .filter_map(|path| fs::canonicalize(path).ok())
            .collect();
        Self {
            folder: folder.into(),
            inputs,
            streams: Vec::new(),
        }
    }

    /// The path of the file `name` in the folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// Whether the file `name` in the folder is one of the command's inputs.
    pub fn is_input(&self, name: &str) -> bool {
        fs::canonicalize(self.path(name)).is_ok_and(|path| self.inputs.contains(&path))
    }

    /// The result that was last committed here, with those of its files that still exist.
    pub fn saved_result(&self) -> Option<SavedResult> {
        let mut result = ledger::last_result(&self.folder)?;
        result.files.retain(|name| self.path(name).is_file());
        (!result.files.is_empty()).then_some(result)
    }

    /// Fails now, rather than after a long run, if any of `names` could not be written.
    pub fn check(&self, names: impl IntoIterator<Item: AsRef<str>>) -> Result<(), OutError> {
        tempfile::tempfile_in(existing_ancestor(&self.folder)).map_err(failed(&self.folder))?;
        for name in names {
            self.writable_target(&self.path(name.as_ref()))?;
        }
        Ok(())
    }

    /// Starts the file `name` in the folder.
    pub fn stream(&mut self, name: &str) -> Result<Draft, OutError> {
        self.stream_to(&self.path(name))
    }

    /// Starts a file at any path. A pipe or a device is written to directly.
    pub fn stream_to(&mut self, path: &Path) -> Result<Draft, OutError> {
        let is_direct = fs::metadata(path).is_ok_and(|found| !found.is_file() && !found.is_dir());
        let file = if is_direct {
            OpenOptions::new().write(true).open(path)
        } else {
            let target = self.writable_target(path)?;
            if self.streams.contains(&target) {
                return Err(OutError::Twice(path.to_owned()));
            }
            let file = tempfile::tempfile_in(existing_ancestor(folder_of(&target)));
            self.streams.push(target);
            file
        };
        Ok(Draft {
            path: path.to_owned(),
            file: BufWriter::with_capacity(DRAFT_BUFFER_BYTES, file.map_err(failed(path))?),
            is_direct,
        })
    }

    /// Puts `files` and `drafts` in place, or none of them if any is refused.
    ///
    /// A file that already holds the right bytes is left alone, even if it is an input.
    pub fn commit(&self, files: &[OutFile], drafts: Vec<Draft>) -> Result<(), OutError> {
        let mut staged = Vec::new();
        for PendingFile { target, contents } in self.pending_files(files, drafts)? {
            let file = stage(&target, contents).map_err(failed(&target))?;
            staged.push((file, target));
        }
        for (file, target) in staged {
            file.persist(&target)
                .map_err(|error| failed(&target)(error.error))?;
        }
        Ok(())
    }

    /// Like [`commit`](Self::commit), and makes `result` the folder's only one: the other files of
    /// the result before it are removed, unless they are inputs or were edited.
    pub fn commit_result(
        &self,
        result: &SavedResult,
        files: &[OutFile],
        drafts: Vec<Draft>,
    ) -> Result<(), OutError> {
        let previous = ledger::last_result(&self.folder);
        self.commit(files, drafts)?;
        if previous.as_ref() == Some(result) {
            return Ok(());
        }
        for name in previous.iter().flat_map(|previous| &previous.files) {
            let is_rewritten = files.iter().any(|file| file.name == *name);
            if !is_rewritten {
                self.remove_stale(name)?;
            }
        }
        ledger::enter_result(&self.folder, result).map_err(failed(&self.folder))
    }

    fn remove_stale(&self, name: &str) -> Result<(), OutError> {
        let path = self.path(name);
        let Ok(target) = self.writable_target(&path) else {
            return Ok(());
        };
        if self.streams.contains(&target) {
            return Ok(());
        }
        match fs::remove_file(&path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(failed(&path)(error)),
            _ => Ok(()),
        }
    }

    /// What a commit must write. It fails before anything is written.
    fn pending_files<'a>(
        &self,
        files: &'a [OutFile],
        drafts: Vec<Draft>,
    ) -> Result<Vec<PendingFile<'a>>, OutError> {
        let mut pending = Vec::new();
        for file in files {
            let path = self.path(&file.name);
            let target = resolve(&path).map_err(failed(&path))?;
            if self.streams.contains(&target) {
                return Err(OutError::Twice(path));
            }
            if !holds(&path, &file.contents) {
                pending.push(PendingFile {
                    target: self.writable_target(&path)?,
                    contents: Box::new(&file.contents[..]),
                });
            }
        }
        for draft in drafts {
            let path = draft.path;
            let flushed = draft.file.into_inner();
            let mut file = flushed.map_err(|error| failed(&path)(error.into_error()))?;
            if !draft.is_direct {
                file.rewind().map_err(failed(&path))?;
                pending.push(PendingFile {
                    target: self.writable_target(&path)?,
                    contents: Box::new(file),
                });
            }
        }
        Ok(pending)
    }

    /// Where `path` really leads, if that may be written.
    fn writable_target(&self, path: &Path) -> Result<PathBuf, OutError> {
        let target = resolve(path).map_err(failed(path))?;
        if self.inputs.contains(&target) {
            return Err(OutError::Input(path.to_owned()));
        }
        match is_replaceable(&target) {
            Ok(true) => Ok(target),
            Ok(false) => Err(OutError::Foreign(path.to_owned())),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(target),
            Err(error) => Err(failed(path)(error)),
        }
    }
}

impl Draft {
    /// Where it will be.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Write for Draft {
    #[inline]
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.write(bytes)
    }

    #[inline]
    fn write_all(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

fn failed(path: &Path) -> impl Fn(io::Error) -> OutError + '_ {
    |error| OutError::Io(path.to_owned(), error)
}

fn folder_of(target: &Path) -> &Path {
    target.parent().unwrap_or(target)
}

fn existing_ancestor(path: &Path) -> &Path {
    path.ancestors()
        .find(|ancestor| ancestor.exists())
        .unwrap_or(Path::new("."))
}

/// `path` made absolute and free of links, though its last parts may not exist yet.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    let mut resolved = PathBuf::new();
    for part in std::path::absolute(path)?.components() {
        if part == Component::ParentDir {
            resolved.pop();
        } else {
            resolved.push(part);
        }
        resolved = fs::canonicalize(&resolved).unwrap_or(resolved);
    }
    Ok(resolved)
}

fn holds(path: &Path, contents: &[u8]) -> bool {
    fs::metadata(path).is_ok_and(|found| found.is_file() && found.len() == contents.len() as u64)
        && fs::read(path).is_ok_and(|found| found == contents)
}

fn is_replaceable(target: &Path) -> io::Result<bool> {
    let found = fs::symlink_metadata(target)?;
    Ok(found.is_file() && (found.len() == 0 || ledger::knows(target)?))
}

/// Writes `contents` beside `target` and enters them in the ledger, so that only a rename is left.
fn stage(target: &Path, contents: impl io::Read) -> io::Result<NamedTempFile> {
    fs::create_dir_all(folder_of(target))?;
    // Made this way, the file has the usual permissions rather than a temporary file's.
    let create = |path: &Path| File::create_new(path);
    let mut file = tempfile::Builder::new().make_in(folder_of(target), create)?;
    ledger::copy_and_enter(target, contents, &mut file)?;
    Ok(file)
}
