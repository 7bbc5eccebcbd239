//! The folder that a command's result goes into.
//!
//! A folder holds one result: a new one removes what is left of the one before. Two rules keep a
//! result from being lost that way. A command does not replace another command's result that it
//! reads. And in the default folder, which the user never chose, a slow result is first copied aside.

use std::fs;
use std::path::{Path, PathBuf};

use dryserve_reports::{Draft, OutDir, OutFile, PAGE_FILE, SavedResult};

use super::runtime::{CommandRuntime, Destination};
use crate::Error;

/// What `--json` prints.
pub(super) const JSON_FILE: &str = "results.json";
/// The scenario that gives the result again.
pub(super) const SCENARIO_FILE: &str = "scenario.toml";

/// The commands whose results may have taken a long time.
const SLOW_COMMANDS: [&str; 4] = ["plan", "sweep", "validate", "calibrate"];
/// How the names end of files that are made to be inputs later. A new result leaves them alone.
const LASTING_FILES: [&str; 4] = [".case.json", "profile.toml", "timings.csv", "engines.toml"];

/// A folder that is ready for one command's result. Nothing is on disk before that is committed.
pub struct ResultFolder {
    out: OutDir,
    command: &'static str,
    /// The names of the drafts that were started in the folder.
    streamed: Vec<String>,
    /// A result that is copied aside before it is replaced.
    backup: Option<Backup>,
}

struct Backup {
    result: SavedResult,
    folder: PathBuf,
}

impl ResultFolder {
    /// The runtime's destination, if it has one. `names` are the files that the command may write
    /// beside its page and `results.json`: a folder that cannot take them should not cost a long run.
    pub fn open(
        runtime: &CommandRuntime<'_>,
        command: &'static str,
        inputs: &[PathBuf],
        names: &[String],
    ) -> Result<Option<Self>, Error> {
        let folder = match &runtime.destination {
            Destination::Nowhere => return Ok(None),
            Destination::Folder(path) => Self::named(path, command, inputs)?,
            Destination::DefaultFolder => Self::by_default(command, inputs)?,
        };
        folder.out.check([PAGE_FILE, JSON_FILE])?;
        folder.out.check(names)?;
        Ok(Some(folder))
    }

    /// A folder that the user named.
    pub(super) fn named(
        path: &Path,
        command: &'static str,
        inputs: &[PathBuf],
    ) -> Result<Self, Error> {
        let folder = Self::at(path, command, inputs);
        match folder.other_result() {
            Some(other) if folder.reads(&other) => Err(Error::file(
                path,
                format!(
                    "it holds a result of `{}`, which this command reads and would replace; \
                     give another --out",
                    other.command
                ),
            )),
            _ => Ok(folder),
        }
    }

    fn by_default(command: &'static str, inputs: &[PathBuf]) -> Result<Self, Error> {
        let usual = default_folder(command);
        let beside = |command: &str| PathBuf::from(format!("{usual}-{command}"));
        let mut folder = Self::at(Path::new(usual), command, inputs);
        let Some(other) = folder.other_result() else {
            return Ok(folder);
        };
        if folder.reads(&other) {
            return Self::named(&beside(command), command, inputs);
        }
        if SLOW_COMMANDS.contains(&other.command.as_str()) {
            let path = beside(&other.command);
            OutDir::new(&path, NO_INPUTS).check(&other.files)?;
            folder.backup = Some(Backup {
                result: other,
                folder: path,
            });
        }
        Ok(folder)
    }

    fn at(path: &Path, command: &'static str, inputs: &[PathBuf]) -> Self {
        Self {
            out: OutDir::new(path, inputs),
            command,
            streamed: Vec::new(),
            backup: None,
        }
    }

    /// The result that is in the folder, if another command wrote it.
    fn other_result(&self) -> Option<SavedResult> {
        let result = self.out.saved_result()?;
        (result.command != self.command).then_some(result)
    }

    fn reads(&self, result: &SavedResult) -> bool {
        result.files.iter().any(|name| self.out.is_input(name))
    }

    /// The path of the file `name` in the folder.
    pub fn path(&self, name: &str) -> PathBuf {
        self.out.path(name)
    }

    /// Starts a file of the result.
    pub(super) fn stream(&mut self, name: &str) -> Result<Draft, Error> {
        self.streamed.push(name.to_owned());
        Ok(self.out.stream(name)?)
    }

    /// For files at paths of the user's choice, which are no part of the result.
    pub(super) fn out_dir(&mut self) -> &mut OutDir {
        &mut self.out
    }

    /// Replaces the folder's result. After Ctrl-C it holds the old one or the new one, whole.
    pub(super) fn commit(
        &self,
        files: &[OutFile],
        drafts: Vec<Draft>,
        runtime: &CommandRuntime<'_>,
    ) -> Result<(), Error> {
        let mut names = self.streamed.clone();
        names.extend(files.iter().map(|file| file.name.clone()));
        names.retain(|name| !LASTING_FILES.iter().any(|end| name.ends_with(end)));
        let result = SavedResult {
            command: self.command.to_owned(),
            files: names,
        };
        runtime.frontend.uninterrupted(Box::new(|| {
            if let Some(backup) = &self.backup {
                self.copy_aside(backup)?;
                runtime.frontend.say(&format!(
                    "note: the result of `{}` that was here is now in {}",
                    backup.result.command,
                    backup.folder.display()
                ));
            }
            Ok(self.out.commit_result(&result, files, drafts)?)
        }))
    }

    fn copy_aside(&self, backup: &Backup) -> Result<(), Error> {
        let mut files = Vec::new();
        for name in &backup.result.files {
            // Another process may have replaced the result meanwhile.
            if let Ok(contents) = fs::read(self.path(name)) {
                files.push(OutFile::new(name, contents));
            }
        }
        let out = OutDir::new(&backup.folder, NO_INPUTS);
        Ok(out.commit_result(&backup.result, &files, Vec::new())?)
    }
}

const NO_INPUTS: [&Path; 0] = [];

/// Where a command's files go if the user names no folder.
pub(super) fn default_folder(command: &str) -> &'static str {
    match command {
        // Looking at a file should replace no run's report.
        "inspect" => "dryserve-inspect",
        _ => "dryserve-report",
    }
}

/// Writes files that belong to no result, whole or not at all.
pub(super) fn commit_loose_files(
    out: &OutDir,
    files: &[OutFile],
    drafts: Vec<Draft>,
    runtime: &CommandRuntime<'_>,
) -> Result<(), Error> {
    let write = || Ok(out.commit(files, drafts)?);
    runtime.frontend.uninterrupted(Box::new(write))
}
