//! The value of `--class`.

use std::fmt;
use std::str::FromStr;

use clap::{Args, Command, FromArgMatches};
use dryserve_sim::{Class, Nanos, UnknownName};
use serde::{Serialize, Serializer};

use crate::error::require;
use crate::options::flag;
use crate::{Error, WorkloadOptions};

const OWN_KEYS: [&str; 6] = ["name", "tenant", "priority", "ttft_ms", "tpot_ms", "share"];
/// The workload flags that take no value.
const SWITCHES: [&str; 2] = ["ignore_eos", "trace_exact_times"];

/// One class of a mix, parsed from text such as `name=chat,trace=a.csv,priority=0,ttft_ms=500`.
#[derive(Debug, Clone, PartialEq)]
pub struct ClassSpec {
    text: String,
    /// Everything but the tenant's number, which depends on the other classes.
    pub(crate) class: Class,
    pub(crate) tenant: Option<String>,
    pub(crate) share: Option<f64>,
    /// Its own load. Without one it takes a share of the common load.
    pub(crate) load: Option<Box<WorkloadOptions>>,
}

impl FromStr for ClassSpec {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let class = Class::default();
        let mut spec = Self {
            text: text.to_owned(),
            class,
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
    let key_of = |key: &str| key.trim().to_lowercase().replace('-', "_");
    let mut pairs: Vec<(String, String)> = Vec::new();
    for piece in text.split(',').filter(|piece| !piece.trim().is_empty()) {
        match (piece.split_once('='), pairs.last_mut()) {
            (Some((key, value)), _) => pairs.push((key_of(key), value.trim().to_owned())),
            (None, Some((key, value))) if key == "rate_pattern" || key == "trace" => {
                if SWITCHES.contains(&key_of(piece).as_str()) {
                    pairs.push((key_of(piece), String::new()));
                } else {
                    *value = format!("{value},{piece}");
                }
            }
            (None, _) => pairs.push((key_of(piece), String::new())),
        }
    }
    pairs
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
    let command = WorkloadOptions::augment_args(Command::new("class").no_binary_name(true));
    let flags = command.get_arguments().map(|arg| arg.get_id().as_str());
    let known: Vec<&str> = OWN_KEYS
        .into_iter()
        .chain(flags.filter(|&id| id != "class"))
        .collect();
    let mut arguments = Vec::new();
    for (key, value) in pairs {
        require!(
            key != "max_concurrency",
            "--max-concurrency limits the whole mix, not a class"
        );
        match (key.as_str(), value.as_str()) {
            (key, "" | "true") if SWITCHES.contains(&key) => arguments.push(flag(key)),
            (key, "false") if SWITCHES.contains(&key) => {}
            (key, value) if known.contains(&key) => {
                arguments.push(format!("{}={value}", flag(key)))
            }
            (key, _) => return Err(UnknownName::new("class key", key, known).into()),
        }
    }
    let matches = command.try_get_matches_from(arguments);
    let load = matches.and_then(|matches| WorkloadOptions::from_arg_matches(&matches));
    let load = load.map_err(|error| {
        let message = error.to_string();
        Error::Options(
            message
                .lines()
                .next()
                .unwrap_or_default()
                .replace("error: ", ""),
        )
    })?;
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

impl Serialize for ClassSpec {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.text)
    }
}
