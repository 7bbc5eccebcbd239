//! The value of `--class`.

use std::fmt;
use std::str::FromStr;

use dryserve_settings::{SettingType, find_setting, from_map, key_for, settings_of};
use dryserve_sim::{Class, Nanos, UnknownName};
use serde_json::{Map, Value};

use crate::error::require;
use crate::{Error, WorkloadOptions};

const OWN_KEYS: [&str; 6] = ["name", "tenant", "priority", "ttft_ms", "tpot_ms", "share"];

/// One class of a mix, parsed from text such as `name=chat,trace=a.csv,priority=0,ttft_ms=500`.
#[derive(Debug, Clone, PartialEq)]
pub struct ClassSpec {
    /// As it was written, which is how it is saved.
    text: String,
    /// Everything but the tenant's number, which depends on the other classes.
    pub(crate) class: Class,
    pub(crate) tenant: Option<String>,
    /// Its weight among the classes that divide the common load.
    pub(crate) share: Option<f64>,
    /// Its own load. Without one it takes a share of the common load.
    pub(crate) load: Option<Box<WorkloadOptions>>,
}

impl FromStr for ClassSpec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut spec = Self {
            text: text.to_owned(),
            class: Class::default(),
            tenant: None,
            share: None,
            load: None,
        };
        let mut load_keys = Vec::new();
        let mut seen = Vec::new();
        for (key, value) in pairs(text) {
            require!(
                key == "trace_column" || !seen.contains(&key),
                "`{key}` is given twice"
            );
            seen.push(key.clone());
            match key.as_str() {
                "name" => spec.class.name = value,
                "tenant" => spec.tenant = Some(value),
                "priority" => {
                    let fault = format!("`priority` must be a whole number, not `{value}`");
                    spec.class.priority = value.parse().map_err(|_| Error::Options(fault))?;
                }
                "ttft_ms" => {
                    spec.class.ttft_target = Some(Nanos::from_millis(positive(&key, &value)?))
                }
                "tpot_ms" => {
                    spec.class.tpot_target = Some(Nanos::from_millis(positive(&key, &value)?))
                }
                "client_timeout" => {
                    spec.class.timeout = Some(Nanos::from_secs(positive(&key, &value)?))
                }
                "share" => spec.share = Some(positive(&key, &value)?),
                _ => load_keys.push((key, value)),
            }
        }
        if !load_keys.is_empty() {
            spec.load = Some(Box::new(parse_load(&load_keys)?));
            require!(
                spec.share.is_none(),
                "a class has a `share` or a load of its own, not both"
            );
        }
        require!(
            !spec.class.name.is_empty(),
            "a class needs a name, such as `name=chat`"
        );
        Ok(spec)
    }
}

/// Splits `a=1,b=2,3` into `(a, 1)` and `(b, 2,3)`, so that lists and paths may hold commas.
fn pairs(text: &str) -> Vec<(String, String)> {
    let mut pairs: Vec<(String, String)> = Vec::new();
    for piece in text.split(',').filter(|piece| !piece.trim().is_empty()) {
        if let Some((key, value)) = piece.split_once('=') {
            pairs.push((key_for(key), value.trim().to_owned()));
        } else if let Some((key, value)) = pairs.last_mut()
            && matches!(key.as_str(), "rate_pattern" | "trace")
            && !is_switch(piece)
        {
            value.push(',');
            value.push_str(piece);
        } else {
            pairs.push((key_for(piece), String::new()));
        }
    }
    pairs
}

/// Whether `key` is a workload flag that takes no value.
fn is_switch(key: &str) -> bool {
    find_setting::<WorkloadOptions>(key)
        .is_ok_and(|setting| setting.value_type == SettingType::Switch)
}

fn positive(key: &str, value: &str) -> Result<f64, Error> {
    let number = value
        .parse()
        .ok()
        .filter(|number: &f64| number.is_finite() && *number > 0.0);
    number.ok_or_else(|| Error::Options(format!("`{key}` must be a number above 0, not `{value}`")))
}

/// Reads keys and values as the workload flags of the same names.
fn parse_load(pairs: &[(String, String)]) -> Result<WorkloadOptions, Error> {
    let load_keys = settings_of::<WorkloadOptions>()
        .iter()
        .map(|setting| setting.key.as_str());
    let known: Vec<&str> = OWN_KEYS
        .into_iter()
        .chain(load_keys.filter(|&key| key != "class"))
        .collect();
    let mut given = Map::new();
    for (key, value) in pairs {
        require!(
            key != "max_concurrency",
            "--max-concurrency limits the whole mix, not a class"
        );
        if !known.contains(&key.as_str()) {
            return Err(UnknownName::new("class key", key, known).into());
        }
        let is_bare_switch = value.is_empty() && is_switch(key);
        let value = if is_bare_switch { "true" } else { value };
        // `trace_column` may repeat, and nested lists are read as one.
        let earlier = given.remove(key).unwrap_or_default();
        given.insert(key.clone(), Value::Array(vec![earlier, value.into()]));
    }
    let load: WorkloadOptions =
        from_map(&given).map_err(|error| Error::Options(error.to_string()))?;
    require!(
        !load.source_flags().is_empty(),
        "`{}` needs the class to have a load of its own, such as `trace=FILE` or `request_rate=5`",
        pairs[0].0
    );
    Ok(load)
}

impl fmt::Display for ClassSpec {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.text)
    }
}

dryserve_settings::text_setting!(ClassSpec);
