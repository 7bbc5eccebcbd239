//! Writing files without harming any.
//!
//! A file is written under no name, and takes its own by a rename once it is whole. Each folder has
//! a ledger of the sizes and checksums of what dryserve put there. Only a file that still matches
//! its entry is ever replaced, so one that a person has edited since is safe too.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufWriter, Seek, Write};
use std::path::{Path, PathBuf};

use flate2::CrcWriter;
use tempfile::NamedTempFile;

/// The ledger's name. It only grows, so that processes that share a folder lose no entries.
const LEDGER: &str = ".dryserve-files";

/// A file's name within a folder, and its bytes.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct OutFile {
    /// Its name.
    pub name: String,
    /// Its bytes.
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
    inputs: Vec<PathBuf>,
    streams: Vec<PathBuf>,
}

/// A file that is being written. Dropping it leaves nothing behind.
#[derive(Debug)]
pub struct Draft {
    path: PathBuf,
    file: BufWriter<File>,
    /// Whether `file` is the pipe or device at `path` itself.
    direct: bool,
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

    /// Fails now, rather than after a long run, if any of `names` could not be written.
    pub fn check(&self, names: impl IntoIterator<Item: AsRef<str>>) -> Result<(), OutError> {
        let probe = tempfile::tempfile_in(existing_ancestor(&self.folder));
        probe.map_err(failed(&self.folder))?;
        names
            .into_iter()
            .try_for_each(|name| self.vet(&self.path(name.as_ref())).map(drop))
    }

    /// Starts the file `name` in the folder.
    pub fn stream(&mut self, name: &str) -> Result<Draft, OutError> {
        self.stream_to(&self.path(name))
    }

    /// Starts a file at any path. A pipe or a device is written to directly.
    pub fn stream_to(&mut self, path: &Path) -> Result<Draft, OutError> {
        let direct = fs::metadata(path).is_ok_and(|found| !found.is_file() && !found.is_dir());
        let file = if direct {
            OpenOptions::new().write(true).open(path)
        } else {
            let target = self.vet(path)?;
            if self.streams.contains(&target) {
                return Err(OutError::Twice(path.to_owned()));
            }
            let file = tempfile::tempfile_in(existing_ancestor(folder_of(&target)));
            self.streams.push(target);
            file
        };
        let file = BufWriter::with_capacity(1 << 16, file.map_err(failed(path))?);
        Ok(Draft {
            path: path.to_owned(),
            file,
            direct,
        })
    }

    /// Puts `files` and `drafts` in place, or none of them if any is refused.
    ///
    /// A file that already holds the right bytes is left alone, even if it is an input.
    pub fn commit(&self, files: &[OutFile], drafts: Vec<Draft>) -> Result<(), OutError> {
        let mut pending: Vec<(PathBuf, Box<dyn io::Read + '_>)> = Vec::new();
        for file in files {
            let path = self.path(&file.name);
            if self
                .streams
                .contains(&resolve(&path).map_err(failed(&path))?)
            {
                return Err(OutError::Twice(path));
            }
            if !holds(&path, &file.contents) {
                pending.push((self.vet(&path)?, Box::new(&file.contents[..])));
            }
        }
        for Draft { path, file, direct } in drafts {
            let mut file = file
                .into_inner()
                .map_err(|error| failed(&path)(error.into_error()))?;
            if !direct {
                file.rewind().map_err(failed(&path))?;
                pending.push((self.vet(&path)?, Box::new(file)));
            }
        }
        let mut staged = Vec::new();
        for (target, contents) in pending {
            staged.push((stage(&target, contents).map_err(failed(&target))?, target));
        }
        for (file, target) in staged {
            file.persist(&target)
                .map_err(|error| failed(&target)(error.error))?;
        }
        Ok(())
    }

    /// Where `path` really leads, if that may be written.
    fn vet(&self, path: &Path) -> Result<PathBuf, OutError> {
        let target = resolve(path).map_err(failed(path))?;
        if self.inputs.contains(&target) {
            return Err(OutError::Input(path.to_owned()));
        }
        let replaceable = match fs::symlink_metadata(&target) {
            Ok(found) if found.is_file() => {
                found.len() == 0 || is_ours(&target).map_err(failed(path))?
            }
            Ok(_) => false,
            Err(error) if error.kind() == io::ErrorKind::NotFound => true,
            Err(error) => return Err(failed(path)(error)),
        };
        if replaceable {
            Ok(target)
        } else {
            Err(OutError::Foreign(path.to_owned()))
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
        match part {
            std::path::Component::ParentDir => _ = resolved.pop(),
            _ => resolved.push(part),
        }
        resolved = fs::canonicalize(&resolved).unwrap_or(resolved);
    }
    Ok(resolved)
}

fn holds(path: &Path, contents: &[u8]) -> bool {
    fs::metadata(path).is_ok_and(|found| found.is_file() && found.len() == contents.len() as u64)
        && fs::read(path).is_ok_and(|found| found == contents)
}

/// Copies `contents` to `sink`, and gives the ledger's line for them at `target`.
fn copy(target: &Path, contents: impl io::Read, sink: impl Write) -> io::Result<String> {
    let mut sink = CrcWriter::new(sink);
    let bytes = io::copy(
        &mut io::BufReader::with_capacity(1 << 18, contents),
        &mut sink,
    )?;
    let name = target.file_name().unwrap_or_default().to_string_lossy();
    Ok(format!(
        "v1 {:08x} {bytes} {}\n",
        sink.crc().sum(),
        name.escape_default()
    ))
}

fn ledger_has(target: &Path, line: &str) -> bool {
    fs::read_to_string(target.with_file_name(LEDGER)).is_ok_and(|ledger| ledger.contains(line))
}

fn is_ours(target: &Path) -> io::Result<bool> {
    Ok(target.with_file_name(LEDGER).exists()
        && ledger_has(target, &copy(target, File::open(target)?, io::sink())?))
}

/// Writes `contents` beside `target` and enters them in the ledger, so that only a rename is left.
fn stage(target: &Path, contents: impl io::Read) -> io::Result<NamedTempFile> {
    fs::create_dir_all(folder_of(target))?;
    // Made this way, the file has the usual permissions rather than a temporary file's.
    let create = |path: &Path| File::create_new(path);
    let mut file = tempfile::Builder::new().make_in(folder_of(target), create)?;
    let line = copy(target, contents, &mut file)?;
    if !ledger_has(target, &line) {
        let ledger = target.with_file_name(LEDGER);
        OpenOptions::new()
            .create(true)
            .append(true)
            .open(ledger)?
            .write_all(line.as_bytes())?;
    }
    Ok(file)
}
