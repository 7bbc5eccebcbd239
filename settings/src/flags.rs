//! Settings on a command line. Clap splits the arguments and prints the help; the values go the
//! same way as those of a file.

use std::any::TypeId;
use std::convert::Infallible;
use std::ffi::{OsStr, OsString};
use std::ops::Deref;

use clap::builder::{PossibleValue, StringValueParser, TypedValueParser};
use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, ValueHint};
use dryserve_sim::UnknownName;
use serde_json::{Value, json};

use crate::any_path::PathForm;
use crate::{
    GivenValue, SettingError, SettingSpec, SettingType, Settings, find_setting, from_values,
    key_for, settings_of,
};

/// The id of the hidden argument that carries a file's values to every [`Flags`] of a command.
const FILE_VALUES: &str = "values-from-file";

/// The settings of `T` as flags, for a field with `#[command(flatten)]`.
#[derive(Debug, Clone)]
pub struct Flags<T>(pub T);

impl<T> Deref for Flags<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Settings> Args for Flags<T> {
    fn augment_args(command: Command) -> Command {
        command.args(settings_of::<T>().iter().map(argument))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<T: Settings> FromArgMatches for Flags<T> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        read(matches)
            .map(Self)
            .map_err(|error| clap::Error::raw(ErrorKind::ValueValidation, error))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

/// Reads `T` from arguments with no program name. Of a flag that is not a list, the last counts.
pub fn from_args<T: Settings>(
    args: impl IntoIterator<Item: Into<OsString> + Clone>,
) -> Result<T, SettingError> {
    let command = Command::new("dryserve")
        .no_binary_name(true)
        .args_override_self(true)
        .disable_help_flag(true);
    let matches = Flags::<T>::augment_args(command)
        .try_get_matches_from(args)
        .map_err(|error| SettingError::Invalid(parser_message(&error)))?;
    read(&matches)
}

/// Makes each [`Flags`] of `command` start from those of a file's `values` that are its own.
pub fn with_file_values(command: Command, values: Vec<GivenValue>) -> Command {
    let carrier = Arg::new(FILE_VALUES)
        .long(FILE_VALUES)
        .hide(true)
        .default_value("")
        .value_parser(move |_: &str| Ok::<_, Infallible>(values.clone()));
    command.arg(carrier)
}

/// Refuses a key of a file that is none of the flags of `command`, which must have been built.
pub fn check_keys(command: &Command, values: &[GivenValue]) -> Result<(), SettingError> {
    let mut keys = Vec::new();
    let mut aliases = Vec::new();
    for arg in command.get_arguments() {
        // Positional arguments and `--help` are not settings, and have other parsers.
        if arg.get_value_parser().type_id() == TypeId::of::<Value>() {
            keys.push(arg.get_id().to_string());
            aliases.extend(arg.get_all_aliases().into_iter().flatten().map(key_for));
        }
    }
    for given in values {
        let key = key_for(&given.key);
        if !keys.contains(&key) && !aliases.contains(&key) {
            return Err(given.error(UnknownName::new("key", &given.key, &keys)));
        }
    }
    Ok(())
}

/// What the argument parser has to say, on one line and without its advice on usage.
pub fn parser_message(error: &clap::Error) -> String {
    let text = error.render().to_string();
    let lines: Vec<_> = text
        .lines()
        .map(str::trim)
        .take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"))
        .filter(|line| !line.is_empty())
        .collect();
    lines.join("; ").trim_start_matches("error: ").to_owned()
}

fn read<T: Settings>(matches: &ArgMatches) -> Result<T, SettingError> {
    let mut from_file = Vec::new();
    if let Ok(Some(values)) = matches.try_get_one::<Vec<GivenValue>>(FILE_VALUES) {
        let is_own = |given: &&GivenValue| find_setting::<T>(&given.key).is_ok();
        from_file.extend(values.iter().filter(is_own).cloned());
    }
    let mut from_flags = Vec::new();
    for setting in settings_of::<T>() {
        if let Some(values) = matches.get_many::<Value>(&setting.key) {
            let values: Value = values.cloned().collect();
            from_flags.push(GivenValue::new(&setting.key, values));
        }
    }
    from_values(&from_file, &from_flags)
}

fn argument(setting: &'static SettingSpec) -> Arg {
    let mut arg = Arg::new(setting.key.as_str())
        .long(setting.flag_names[0].as_str())
        .short(setting.short)
        .help(setting.help.as_str())
        .value_parser(Unparsed(setting));
    if let Some(heading) = &setting.heading {
        arg = arg.help_heading(heading.as_str());
    }
    if let Some(name) = &setting.value_name {
        arg = arg.value_name(name.as_str());
    }
    if let [_, shown, hidden @ ..] = setting.flag_names.as_slice() {
        arg = arg
            .visible_alias(shown.as_str())
            .aliases(hidden.iter().map(String::as_str));
    }
    arg = arg.action(if setting.is_list {
        ArgAction::Append
    } else {
        ArgAction::Set
    });
    if setting.is_space_separated {
        arg = arg.num_args(1..);
    }
    match setting.value_type {
        SettingType::Switch => arg.num_args(0).default_missing_value("true"),
        SettingType::OptionalSwitch => arg
            .value_name("BOOL")
            .num_args(0..=1)
            .require_equals(true)
            .default_missing_value("true"),
        SettingType::Integer { .. } | SettingType::Number => arg.allow_negative_numbers(true),
        SettingType::Path => arg.value_hint(ValueHint::AnyPath),
        SettingType::Text | SettingType::Choice(_) => arg,
    }
}

/// Keeps a flag's value as it was typed, and lists its choices for help and completions.
#[derive(Clone)]
struct Unparsed(&'static SettingSpec);

impl TypedValueParser for Unparsed {
    type Value = Value;

    fn parse_ref(
        &self,
        command: &Command,
        arg: Option<&Arg>,
        value: &OsStr,
    ) -> Result<Value, clap::Error> {
        if self.0.value_type == SettingType::Path {
            return Ok(json!(PathForm::from(value.to_owned())));
        }
        let text = StringValueParser::new().parse_ref(command, arg, value)?;
        Ok(text.into())
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        match &self.0.value_type {
            SettingType::Choice(choices) => Some(Box::new(choices.iter().map(|choice| {
                PossibleValue::new(choice.name.as_str()).help(choice.help.as_str())
            }))),
            SettingType::OptionalSwitch => {
                let values = ["true", "false"].map(PossibleValue::new);
                Some(Box::new(values.into_iter()))
            }
            _ => None,
        }
    }
}
