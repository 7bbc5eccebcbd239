//! From a typed struct back to what users write.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::flag_for;

/// The settings that are set, in the order of the fields. Unset fields must skip serialising.
///
/// # Panics
///
/// If `settings` does not serialise as a struct.
pub fn to_map(settings: &impl Serialize) -> Map<String, Value> {
    match serde_json::to_value(settings) {
        Ok(Value::Object(map)) => map,
        other => panic!("settings are a struct of text and numbers, not {other:?}"),
    }
}

/// The command-line arguments that give these settings.
pub fn to_args(settings: &Map<String, Value>) -> Vec<String> {
    let mut args = Vec::new();
    for (key, value) in settings {
        let items = match value {
            Value::Array(items) => items.as_slice(),
            single => std::slice::from_ref(single),
        };
        for item in items {
            let flag = flag_for(key);
            let text = scalar_text(item);
            if item == true {
                args.push(flag);
            } else if text == "false" || text.starts_with('-') {
                // Standing alone, such a value would be taken for another argument.
                args.push(format!("{flag}={text}"));
            } else {
                args.extend([flag, text]);
            }
        }
    }
    args
}

/// A single value as a user would type it: text has no quotes, and a whole number no `.0`.
pub fn scalar_text(value: &Value) -> String {
    if let Value::String(text) = value {
        return text.clone();
    }
    if value.is_object()
        && let Ok(path) = OsString::deserialize(value)
    {
        return path.to_string_lossy().into_owned();
    }
    value.to_string().trim_end_matches(".0").to_owned()
}
