//! vLLM's other spellings of flags.

use std::ffi::OsString;

use dryserve_policies::EngineOptions;
use dryserve_settings::{SettingType, find_setting};

/// Turns vLLM's other spellings of a flag into ours: underscores, `--no-X` and `-tp`.
pub fn respell(arg: OsString) -> OsString {
    let Some(text) = arg.to_str() else { return arg };
    let (flag, value) = text.split_at(text.find('=').unwrap_or(text.len()));
    let flag = flag.replace('_', "-");
    match flag.strip_prefix("--no-") {
        Some(name) if value.is_empty() && can_be_turned_off(name) => {
            format!("--{name}=false").into()
        }
        _ if ["-tp", "-pp", "-dp"].contains(&flag.as_str()) => format!("-{flag}{value}").into(),
        _ if text.starts_with("--") => format!("{flag}{value}").into(),
        _ => arg,
    }
}

fn can_be_turned_off(name: &str) -> bool {
    find_setting::<EngineOptions>(name)
        .is_ok_and(|setting| setting.value_type == SettingType::OptionalSwitch)
}
