//! Scenario files. Their keys are flags, so a file is read by turning it into arguments.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Read;
use std::path::Path;

use clap::{Arg, ArgAction, Command};
use dryserve_sim::UnknownName;
use serde_json::{Map, Value};
use toml::Spanned;

use crate::Error;

/// The version of the format that is written, and the newest that is read.
const FORMAT: i64 = 1;
const MAX_BYTES: u64 = 1 << 20;

/// A flag, and its value unless it is a bare switch.
pub type Flag = (String, Option<String>);

/// The arguments of `command` that a file stands for, leaving out the flags that `wanted` refuses.
pub fn read(
    path: &Path,
    command: &Command,
    wanted: impl Fn(&Arg) -> bool,
) -> Result<Vec<String>, Error> {
    let text = read_text(path)?;
    let line = |offset: usize| {
        text[..offset.min(text.len())].lines().count()
            + usize::from(offset == 0 || text[..offset].ends_with('\n'))
    };
    let table: BTreeMap<Spanned<String>, toml::Value> = toml::from_str(&text).map_err(|error| {
        let problem = format!(
            "{}; a scenario is TOML, with lines such as model = \"llama-3.1-8b\"",
            error.message()
        );
        Error::at(
            path,
            line(error.span().map_or(0, |span| span.start)),
            problem,
        )
    })?;
    let (mut args, mut seen) = (Vec::new(), Vec::new());
    for (key, value) in &table {
        let error = |problem: String| Error::at(path, line(key.span().start), problem);
        if key.get_ref().eq_ignore_ascii_case("format") {
            value
                .as_integer()
                .filter(|format| (1..=FORMAT).contains(format))
                .ok_or_else(|| error(format!("format {value} needs a newer dryserve")))?;
            continue;
        }
        let arg = find(command, key.get_ref()).map_err(|unknown| error(format!("{unknown}")))?;
        if seen.contains(&arg.get_id()) {
            return Err(error(format!(
                "`{}` is set twice; remove one",
                arg.get_id()
            )));
        }
        seen.push(arg.get_id());
        let folder = path.parent().unwrap_or(Path::new(""));
        let value = relocate(arg.get_id().as_str(), json(value), |file| {
            Some(folder.join(file))
        });
        let own = arguments(arg, &value).map_err(error)?;
        args.extend(own.into_iter().filter(|_| wanted(arg)));
    }
    Ok(args)
}

/// The arguments that give `arg` this value, if it can take it.
pub fn arguments(arg: &Arg, value: &Value) -> Result<Vec<String>, String> {
    let own: Vec<_> = flags(arg.get_long().unwrap_or_default(), value)
        .into_iter()
        .filter(|(_, value)| arg.get_action().takes_values() || value.as_deref() != Some("false"))
        .map(joined)
        .collect();
    if own.len() > 1 && !matches!(arg.get_action(), ArgAction::Append) {
        return Err(format!("`{}` takes one value", arg.get_id()));
    }
    let alone = Command::new("dryserve")
        .no_binary_name(true)
        .arg(arg.clone());
    alone
        .try_get_matches_from(&own)
        .map_err(|problem| message(&problem))?;
    Ok(own)
}

/// The text of a scenario file.
pub fn read_text(path: &Path) -> Result<String, Error> {
    let mut text = String::new();
    crate::input::open(path)?
        .take(MAX_BYTES + 1)
        .read_to_string(&mut text)
        .map_err(|error| Error::file(path, error))?;
    if text.len() as u64 > MAX_BYTES {
        return Err(Error::file(
            path,
            "a scenario has at most 1 MiB; a trace goes after --trace",
        ));
    }
    Ok(text)
}

/// A file with these settings, and with absolute paths.
pub fn write(table: Map<String, Value>) -> String {
    let mut file = toml::Table::from_iter([("format".to_owned(), FORMAT.into())]);
    for (key, value) in table {
        let value = relocate(&key, value, |file| std::path::absolute(file).ok());
        // TOML has no room for the largest seeds.
        let value = toml::Value::try_from(&value).unwrap_or_else(|_| value.to_string().into());
        file.insert(key, value);
    }
    file.to_string()
}

/// The flag that `key` names, in any letter case and with dashes or underscores.
pub fn find<'a>(command: &'a Command, key: &str) -> Result<&'a Arg, UnknownName> {
    let name = key.trim_start_matches('-').to_lowercase().replace('_', "-");
    let flags = || {
        command
            .get_arguments()
            .filter(|arg| arg.get_long().is_some_and(|long| long != "help"))
    };
    let found = flags().find(|arg| {
        arg.get_long() == Some(&name)
            || arg
                .get_all_aliases()
                .is_some_and(|aliases| aliases.contains(&&*name))
    });
    found.ok_or_else(|| {
        UnknownName::new(
            "key",
            key,
            flags()
                .filter_map(Arg::get_long)
                .map(|long| long.replace('-', "_")),
        )
    })
}

/// The flags for one setting: one for each item of a list, and `KEY=VALUE` for each entry of a table.
pub fn flags(key: &str, value: &Value) -> Vec<Flag> {
    let flag = format!("--{}", key.replace('_', "-"));
    let text = |value: &Value| match value {
        Value::String(text) => text.clone(),
        other => other.to_string().trim_end_matches(".0").to_owned(),
    };
    match value {
        Value::Bool(true) => vec![(flag, None)],
        Value::Array(items) => items.iter().flat_map(|item| flags(key, item)).collect(),
        Value::Object(entries) => entries
            .iter()
            .map(|(name, value)| (flag.clone(), Some(format!("{name}={}", text(value)))))
            .collect(),
        scalar => vec![(flag, Some(text(scalar)))],
    }
}

/// A flag and its value as one argument.
pub fn joined((flag, value): Flag) -> String {
    value.map_or_else(|| flag.clone(), |value| format!("{flag}={value}"))
}

/// Turns vLLM's other spellings of a flag into ours: underscores, `--no-X` and `-tp`.
pub fn respell(arg: OsString) -> OsString {
    const NEGATABLE: [&str; 3] = [
        "enable-prefix-caching",
        "async-scheduling",
        "enable-chunked-prefill",
    ];
    let Some(text) = arg.to_str() else { return arg };
    let (flag, value) = text.split_at(text.find('=').unwrap_or(text.len()));
    let flag = flag.replace('_', "-");
    match flag.strip_prefix("--no-") {
        Some(name) if NEGATABLE.contains(&name) && value.is_empty() => {
            format!("--{name}=false").into()
        }
        _ if ["-tp", "-pp", "-dp"].contains(&&*flag) => format!("-{flag}{value}").into(),
        _ if text.starts_with("--") => format!("{flag}{value}").into(),
        _ => arg,
    }
}

/// What the argument parser has to say, without its advice on usage.
pub fn message(error: &clap::Error) -> String {
    let text = error.render().to_string();
    let lines = text
        .lines()
        .map(str::trim)
        .take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
    lines
        .filter(|line| !line.is_empty())
        .collect::<Vec<_>>()
        .join("; ")
        .trim_start_matches("error: ")
        .to_owned()
}

fn json(value: &toml::Value) -> Value {
    match value {
        toml::Value::Array(items) => items.iter().map(json).collect(),
        toml::Value::Table(entries) => entries
            .iter()
            .map(|(key, value)| (key.clone(), json(value)))
            .collect(),
        toml::Value::String(text) => text.clone().into(),
        toml::Value::Boolean(switch) => (*switch).into(),
        other => other.to_string().trim_end_matches(".0").into(),
    }
}

/// Replaces each input file in a setting by where `place` puts it, if a file is there.
fn relocate(
    key: &str,
    value: Value,
    place: impl Fn(&str) -> Option<std::path::PathBuf> + Copy,
) -> Value {
    let moved = |file: &str| {
        place(file)
            .filter(|path| path.exists())
            .map_or(file.to_owned(), |path| path.to_string_lossy().into_owned())
    };
    match (key, value) {
        (_, Value::Array(items)) => items
            .into_iter()
            .map(|item| relocate(key, item, place))
            .collect(),
        ("trace" | "model" | "gpu" | "prefill_gpu" | "against", Value::String(file)) => {
            moved(&file).into()
        }
        ("class", Value::String(spec)) => {
            let parts = spec.split(',').map(|part| {
                part.strip_prefix("trace=")
                    .map_or(part.to_owned(), |file| format!("trace={}", moved(file)))
            });
            parts.collect::<Vec<_>>().join(",").into()
        }
        (_, other) => other,
    }
}
