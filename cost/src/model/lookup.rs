//! Finds the model that `--model` names.

use std::path::Path;
use std::sync::{Mutex, PoisonError};

use dryserve_sim::UnknownName;

use super::built_in::{BUILT_IN, BuiltInModel};
use super::definition::Model;
use crate::checkpoint::CheckpointFiles;
use crate::error::Error;

struct ReadCheckpoint {
    files: CheckpointFiles,
    model: Model,
}

/// A plan reads one checkpoint thousands of times, and matching its lists of modules is slow.
static LAST_READ: Mutex<Option<ReadCheckpoint>> = Mutex::new(None);

impl Model {
    /// The names of the built-in models.
    pub fn names() -> impl Iterator<Item = &'static str> {
        BUILT_IN.iter().map(|row| row.name)
    }

    /// The Hugging Face id of the built-in model called `name`.
    pub fn hub_id(name: &str) -> Option<&'static str> {
        BUILT_IN
            .iter()
            .find(|row| row.name.eq_ignore_ascii_case(name))
            .map(|row| row.ids[0])
    }

    /// The built-in model with exactly this name or Hugging Face id, in any case.
    pub fn named(name: &str) -> Option<Self> {
        BuiltInModel::find(name).map(|row| row.model().clone())
    }

    /// Finds a model by its built-in name, its exact Hugging Face id, or the path of its
    /// `config.json`.
    ///
    /// A similar name is never enough: checkpoints differ in context length and precision.
    pub fn find(name: &str) -> Result<Self, Error> {
        let path = Path::new(name);
        if path.is_file() || path.join("config.json").is_file() {
            return read_checkpoint(name);
        }
        if let Some(model) = Self::named(name) {
            return Ok(model);
        }
        let is_hub_id = name.matches('/').count() == 1 && !name.starts_with(['/', '.', '~']);
        let is_path =
            path.is_dir() || name.ends_with(".json") || (name.contains('/') && !is_hub_id);
        if is_path {
            // This fails, and says why the path cannot be read.
            read_checkpoint(name)
        } else if is_hub_id {
            Err(Error::UnknownCheckpoint(name.to_owned()))
        } else {
            let unknown = UnknownName::new("model", name, Self::names());
            Err(Error::UnknownModel(unknown))
        }
    }
}

fn read_checkpoint(path: &str) -> Result<Model, Error> {
    let files = CheckpointFiles::read(Path::new(path))?;
    let mut last_read = LAST_READ.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(last) = last_read.as_ref()
        && last.model.name == path
        && last.files == files
    {
        return Ok(last.model.clone());
    }
    let settings = files.quantization_settings()?;
    let model = Model::from_config(path, &files.config()?, &settings)
        .map_err(|problem| Error::file(&files.config_path, problem))?;
    *last_read = Some(ReadCheckpoint {
        files,
        model: model.clone(),
    });
    Ok(model)
}
