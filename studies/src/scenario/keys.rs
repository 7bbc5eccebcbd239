//! Options from keys and values, as another language's keyword arguments give them.

use std::path::Path;

use dryserve_settings::{GivenValue, Settings, from_values};
use serde_json::{Map, Value};

use super::file;
use crate::Error;

/// Reads any settings from a scenario file and from `keys`, which are spelled like that file's
/// and replace them.
///
/// ```
/// let keys = serde_json::json!({"num_prompts": 10, "slo": {"p99_ttft_ms": 500}});
/// let scenario: dryserve_studies::Scenario = dryserve_studies::from_keys(None, keys.as_object().unwrap())?;
/// assert_eq!(scenario.slo[0].limit_ms, 500.0);
/// # Ok::<(), dryserve_studies::Error>(())
/// ```
pub fn from_keys<T: Settings>(path: Option<&Path>, keys: &Map<String, Value>) -> Result<T, Error> {
    let from_file = match path {
        Some(path) => file::read(path)?,
        None => Vec::new(),
    };
    let overrides: Vec<_> = keys
        .iter()
        .map(|(key, value)| GivenValue::new(key, value.clone()))
        .collect();
    Ok(from_values(&from_file, &overrides)?)
}
