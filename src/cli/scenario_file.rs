//! The keys of a scenario file that only the command line knows, such as `out` and `json`.

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command};
use dryserve_settings::{
    GivenValue, SettingError, flag_for, is_setting, key_for, parser_message, scalar_text,
};
use dryserve_sim::UnknownName;
use serde_json::Value;

/// Checks that each key of a file is a flag of `command`, and returns as arguments those that no
/// struct of settings reads. Flags that are in `given` override the file, and are left out.
pub fn plain_flags(
    file: &[GivenValue],
    command: &Command,
    given: &ArgMatches,
) -> Result<Vec<String>, SettingError> {
    let mut args = Vec::new();
    let mut seen = Vec::new();
    for entry in file {
        let arg = find_flag(command, &entry.key).map_err(|unknown| entry.error(unknown))?;
        let id = arg.get_id().as_str();
        if seen.contains(&id) {
            return Err(entry.error(format!("`{id}` is set twice; remove one")));
        }
        seen.push(id);
        if !is_setting(arg) && given.value_source(id) != Some(ValueSource::CommandLine) {
            args.extend(arguments(arg, &entry.value).map_err(|problem| entry.error(problem))?);
        }
    }
    Ok(args)
}

/// The flag that `key` names, in any letter case and with dashes or underscores.
fn find_flag<'a>(command: &'a Command, key: &str) -> Result<&'a Arg, UnknownName> {
    let wanted = key_for(key);
    let mut known = Vec::new();
    for arg in command.get_arguments().filter(|arg| !arg.is_hide_set()) {
        let Some(long) = arg.get_long() else { continue };
        let aliases = arg.get_all_aliases().unwrap_or_default();
        if key_for(long) == wanted || aliases.iter().any(|alias| key_for(alias) == wanted) {
            return Ok(arg);
        }
        known.push(key_for(long));
    }
    Err(UnknownName::new("key", key, known))
}

/// The arguments that give `arg` this value, if it can take it.
fn arguments(arg: &Arg, value: &Value) -> Result<Vec<String>, String> {
    let flag = flag_for(arg.get_long().unwrap_or_default());
    let args = match value {
        Value::Bool(true) => vec![flag],
        Value::Bool(false) if !arg.get_action().takes_values() => Vec::new(),
        Value::Array(items) => items
            .iter()
            .map(|item| format!("{flag}={}", scalar_text(item)))
            .collect(),
        Value::Object(table) => table
            .iter()
            .map(|(name, item)| format!("{flag}={name}={}", scalar_text(item)))
            .collect(),
        single => vec![format!("{flag}={}", scalar_text(single))],
    };
    if args.len() > 1 && !matches!(arg.get_action(), ArgAction::Append) {
        return Err(format!("`{}` takes one value", arg.get_id()));
    }
    // The value is tried alone, so that an error can name its line.
    let alone = arg.clone().requires(clap::builder::Resettable::Reset);
    Command::new("dryserve")
        .no_binary_name(true)
        .arg(alone)
        .try_get_matches_from(&args)
        .map_err(|problem| parser_message(&problem))?;
    Ok(args)
}
