//! The folders in which the published tables lie.

use std::path::{Path, PathBuf};

use dryserve_sim::Runtime;

use crate::error::Error;

/// The engine and release that a folder such as `vllm-0.25.0` is named for.
pub(super) struct TimedRelease {
    pub engine: Runtime,
    pub version: String,
}

impl TimedRelease {
    /// `None` for a library that is no engine, such as NCCL.
    pub fn of(folder: &Path) -> Option<Self> {
        let name = file_name(folder);
        let (engine, version) = name.split_once('-')?;
        Some(Self {
            engine: serde_json::from_value(engine.into()).ok()?,
            version: version.to_owned(),
        })
    }
}

/// What a folder holds, in order of name.
pub(super) fn entries(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let unreadable = |error| Error::file(folder, error);
    let mut paths = Vec::new();
    for entry in folder.read_dir().map_err(unreadable)? {
        paths.push(entry.map_err(unreadable)?.path());
    }
    paths.sort();
    Ok(paths)
}

pub(super) fn file_name(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}
