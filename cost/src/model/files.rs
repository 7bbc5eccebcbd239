//! Reads a checkpoint's folder: its `config.json`, and the quantization files beside it.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use serde_json::Value;

use super::{Model, config};
use crate::Error;
use crate::error::read_text;

const LIMIT_MIB: u64 = 16;

/// A file of quantization settings that a tool writes beside `config.json`.
struct SettingsFile {
    name: &'static str,
    /// The `quant_method`, where the file does not state it.
    method: &'static str,
}

const SETTINGS_FILES: [SettingsFile; 3] = [
    SettingsFile {
        name: "hf_quant_config.json",
        method: "modelopt",
    },
    SettingsFile {
        name: "quantize_config.json",
        method: "gptq",
    },
    SettingsFile {
        name: "quant_config.json",
        method: "awq",
    },
];

/// The text of a checkpoint's files.
#[derive(PartialEq)]
struct Checkpoint {
    path: PathBuf,
    config: String,
    /// That of each of [`SETTINGS_FILES`] that it has.
    settings: Vec<Option<String>>,
}

/// A plan reads one checkpoint thousands of times, and matching its lists of modules is slow.
static LAST_READ: Mutex<Option<(Checkpoint, Model)>> = Mutex::new(None);

/// Reads a `config.json`, or the one in a folder.
pub(super) fn read(path: &Path) -> Result<Model, Error> {
    let file = if path.is_dir() {
        path.join("config.json")
    } else {
        path.to_owned()
    };
    let config = read_text(&file, LIMIT_MIB)?;
    let mut settings = Vec::new();
    for SettingsFile { name, .. } in SETTINGS_FILES {
        let beside = file.with_file_name(name);
        settings.push(if beside.is_file() {
            Some(read_text(&beside, LIMIT_MIB)?)
        } else {
            None
        });
    }
    let checkpoint = Checkpoint {
        path: path.to_owned(),
        config,
        settings,
    };

    let mut last_read = LAST_READ.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((last, model)) = &*last_read
        && *last == checkpoint
    {
        return Ok(model.clone());
    }
    let model = checkpoint.parse(&file)?;
    *last_read = Some((checkpoint, model.clone()));
    Ok(model)
}

impl Checkpoint {
    fn parse(&self, config_file: &Path) -> Result<Model, Error> {
        let mut beside = Vec::new();
        for (SettingsFile { name, method }, text) in SETTINGS_FILES.into_iter().zip(&self.settings)
        {
            let Some(text) = text else { continue };
            let file = config_file.with_file_name(name);
            let json = parse_python_json(text).map_err(|problem| Error::file(&file, problem))?;
            let Some(settings) = json.get("quantization").unwrap_or(&json).as_object() else {
                return Err(Error::file(&file, "holds no quantization settings"));
            };
            let mut settings = settings.clone();
            settings.entry("quant_method").or_insert(method.into());
            beside.push(settings.into());
        }
        parse_python_json(&self.config)
            .and_then(|json| config::parse(&self.path.to_string_lossy(), &json, &beside))
            .map_err(|problem| Error::file(config_file, problem))
    }
}

/// Parses JSON as Python writes it. A bare `Infinity`, `-Infinity` or `NaN` becomes `null`.
fn parse_python_json(text: &str) -> Result<Value, String> {
    let mut strict = String::with_capacity(text.len());
    let mut is_in_string = false;
    let mut is_escaped = false;
    let mut rest = text;
    while let Some(next) = rest.chars().next() {
        let mut words = ["Infinity", "-Infinity", "NaN"].into_iter();
        if !is_in_string && let Some(after) = words.find_map(|word| rest.strip_prefix(word)) {
            strict.push_str("null");
            rest = after;
            continue;
        }
        if next == '"' && !is_escaped {
            is_in_string = !is_in_string;
        }
        is_escaped = next == '\\' && !is_escaped;
        strict.push(next);
        rest = &rest[next.len_utf8()..];
    }
    serde_json::from_str(&strict).map_err(|error| format!("not JSON: {error}"))
}
