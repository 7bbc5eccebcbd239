//! The list of a type's settings, taken from its JSON Schema.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use dryserve_sim::UnknownName;
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, Schema};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// A struct whose fields are settings. Every field must have a default.
pub trait Settings: DeserializeOwned + JsonSchema + 'static {}

impl<T: DeserializeOwned + JsonSchema + 'static> Settings for T {}

/// One field of a struct of settings.
#[derive(Debug, Clone, PartialEq)]
pub struct SettingSpec {
    /// In lower case with underscores, as files and Python spell it.
    pub key: String,
    /// Other keys that mean the same, the best known first.
    pub aliases: Vec<String>,
    /// The letter of its short flag.
    pub short: Option<char>,
    /// The field's doc comment on one line, with no final period.
    pub help: String,
    /// What stands for its value in help, such as `SECONDS`.
    pub value_name: Option<String>,
    /// The section of the help that it belongs in.
    pub heading: Option<String>,
    /// The type of its value, or of each item if it is a list.
    pub value_type: SettingType,
    /// Whether it takes several values, so that its flag may repeat.
    pub is_list: bool,
    /// Whether `1,2` is two items of the list.
    pub is_comma_separated: bool,
    /// Whether `--flag a b` is two items of the list.
    pub is_space_separated: bool,
    /// Whether a number may also be text in a notation of its own, such as `8K`, `10%` or `inf`.
    pub parses_text: bool,
    /// The key and then the aliases, with dashes. Clap borrows them.
    pub(crate) flag_names: Vec<String>,
}

/// What a setting's value may be.
#[derive(Debug, Clone, PartialEq)]
pub enum SettingType {
    /// Off unless it is given.
    Switch,
    /// On, off or unset.
    OptionalSwitch,
    /// A whole number.
    Integer {
        /// The least that is allowed.
        min: i128,
        /// The most that is allowed.
        max: i128,
    },
    /// A finite number.
    Number,
    /// Any text. The field's type may have a syntax of its own.
    Text,
    /// A file or a folder.
    Path,
    /// One of these names, in any letter case.
    Choice(Vec<NamedValue>),
}

/// One of the values of a [`SettingType::Choice`].
#[derive(Debug, Clone, PartialEq)]
pub struct NamedValue {
    /// As users write it.
    pub name: String,
    /// The variant's doc comment on one line.
    pub help: String,
}

impl SettingSpec {
    /// Its long flag, with the two dashes.
    pub fn flag(&self) -> String {
        format!("--{}", self.flag_names[0])
    }

    fn new(key: &str, schema: &Value) -> Self {
        let text = |name: &str| schema[name].as_str().map(str::to_owned);
        let is_list = has_type(schema, "array");
        let item = if is_list { &schema["items"] } else { schema };
        let value_type = if schema["path"] == true {
            SettingType::Path
        } else {
            SettingType::of(item)
        };
        let aliases = items(&schema["aliases"]).iter().filter_map(Value::as_str);
        let names = std::iter::once(key).chain(aliases.clone());
        Self {
            key: key.to_owned(),
            aliases: aliases.map(str::to_owned).collect(),
            flag_names: names.map(|name| name.replace('_', "-")).collect(),
            short: text("short").and_then(|letter| letter.chars().next()),
            help: help(schema),
            value_name: text("value_name"),
            heading: text("heading"),
            value_type,
            is_list,
            is_comma_separated: schema["comma_separated"] == true,
            is_space_separated: schema["space_separated"] == true,
            parses_text: schema["parses_text"] == true,
        }
    }
}

impl SettingType {
    fn of(schema: &Value) -> Self {
        let choices = choices(schema);
        if !choices.is_empty() {
            Self::Choice(choices)
        } else if has_type(schema, "boolean") && has_type(schema, "null") {
            Self::OptionalSwitch
        } else if has_type(schema, "boolean") {
            Self::Switch
        } else if has_type(schema, "integer") {
            Self::integer(schema)
        } else if has_type(schema, "number") {
            Self::Number
        } else {
            Self::Text
        }
    }

    /// The declared range, or else that of the Rust type.
    fn integer(schema: &Value) -> Self {
        let bound = |name: &str| schema[name].as_number()?.as_i128();
        let type_max: i128 = match schema["format"].as_str() {
            Some("int32") => i32::MAX.into(),
            Some("uint32") => u32::MAX.into(),
            Some("int64") => i64::MAX.into(),
            _ => u64::MAX.into(),
        };
        Self::Integer {
            min: bound("minimum").unwrap_or(-type_max - 1),
            max: bound("maximum").unwrap_or(type_max),
        }
    }
}

/// The settings of `T`, in the order of its fields.
pub fn settings_of<T: Settings>() -> &'static [SettingSpec] {
    // A sweep reads settings for each of its points, so a type's schema is made only once.
    static KNOWN: Mutex<BTreeMap<TypeId, &[SettingSpec]>> = Mutex::new(BTreeMap::new());
    let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    known.entry(TypeId::of::<T>()).or_insert_with(|| {
        let schema = schema_of::<T>();
        let fields = schema["properties"].as_object().into_iter().flatten();
        let settings: Vec<_> = fields
            .map(|(key, field)| SettingSpec::new(key, field))
            .collect();
        settings.leak()
    })
}

/// The setting of `T` that `key` names, in any letter case and with dashes or underscores.
pub fn find_setting<T: Settings>(key: &str) -> Result<&'static SettingSpec, UnknownName> {
    let settings = settings_of::<T>();
    let wanted = key_for(key);
    settings
        .iter()
        .find(|setting| setting.key == wanted || setting.aliases.contains(&wanted))
        .ok_or_else(|| UnknownName::new("key", key, settings.iter().map(|setting| &setting.key)))
}

/// The key for any spelling of a name: `--Max-Tokens` gives `max_tokens`.
pub fn key_for(name: &str) -> String {
    let name = name.trim().trim_start_matches('-');
    name.to_lowercase().replace('-', "_")
}

/// The flag for a key: `max_tokens` gives `--max-tokens`.
pub fn flag_for(key: &str) -> String {
    format!("--{}", key.replace('_', "-"))
}

/// Puts a struct's settings in one section of the help: `#[schemars(transform = heading("Fleet"))]`.
pub fn heading(title: &'static str) -> impl FnMut(&mut Schema) {
    move |schema| {
        let Some(Value::Object(fields)) = schema.get_mut("properties") else {
            return;
        };
        for field in fields.values_mut().filter_map(Value::as_object_mut) {
            field.entry("heading").or_insert_with(|| title.into());
        }
    }
}

pub(crate) fn schema_of<T: JsonSchema>() -> Value {
    let mut settings = SchemaSettings::default();
    settings.inline_subschemas = true;
    T::json_schema(&mut settings.into_generator()).to_value()
}

/// The variants of an enum, or of an optional one. Any other type has none.
pub(crate) fn choices(schema: &Value) -> Vec<NamedValue> {
    let mut found = Vec::new();
    if let Some(name) = schema["const"].as_str() {
        found.push(NamedValue {
            name: name.to_owned(),
            help: help(schema),
        });
    }
    // Variants with no doc comment are listed together.
    for name in items(&schema["enum"]).iter().filter_map(Value::as_str) {
        found.push(NamedValue {
            name: name.to_owned(),
            help: String::new(),
        });
    }
    for alternative in items(&schema["oneOf"])
        .iter()
        .chain(items(&schema["anyOf"]))
    {
        found.extend(choices(alternative));
    }
    found
}

fn help(schema: &Value) -> String {
    let description = schema["description"].as_str().unwrap_or_default();
    let lines: Vec<_> = description.lines().map(str::trim).collect();
    lines.join(" ").trim_end_matches('.').to_owned()
}

/// An optional field has a list of types, of which one is `null`.
fn has_type(schema: &Value, name: &str) -> bool {
    let types = &schema["type"];
    types == name || items(types).iter().any(|one| one == name)
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}
