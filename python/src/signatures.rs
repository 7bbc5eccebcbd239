//! What `dryserve._generate` needs to write a setting as a typed keyword.

use dryserve::settings::{SettingSpec, SettingType};
use serde_json::{Value, json};

/// The fields of `dryserve._generate.keywords.Setting`.
pub fn describe(setting: &SettingSpec) -> Value {
    let mut choices = Vec::new();
    let kind = match &setting.value_type {
        SettingType::Switch | SettingType::OptionalSwitch => "bool",
        SettingType::Integer { .. } => "int",
        SettingType::Number => "float",
        SettingType::Text => "str",
        SettingType::Path => "File",
        SettingType::Choice(values) => {
            choices.extend(values.iter().map(|value| &value.name));
            "str"
        }
    };
    json!({
        "key": setting.key,
        "aliases": setting.aliases,
        "help": setting.help,
        "value_name": setting.value_name.as_deref().unwrap_or_default(),
        "kind": kind,
        "choices": choices,
        "is_list": setting.is_list,
        "takes_text": setting.parses_text || setting.is_comma_separated,
    })
}
