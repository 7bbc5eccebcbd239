//! Options from keys and values, as another language's keyword arguments give them.

use std::path::Path;

use clap::{Args, Command};
use serde_json::{Map, Value};

use super::file;
use crate::Error;

/// Reads any set of flags from a scenario file and from `keys`, which are spelled like that file's
/// and replace them.
///
/// ```
/// let keys = serde_json::json!({"num_prompts": 10, "slo": {"p99_ttft_ms": 500}});
/// let scenario: dryserve::Scenario = dryserve::from_keys(None, keys.as_object().unwrap())?;
/// assert_eq!(scenario.slo[0].limit_ms, 500.0);
/// # Ok::<(), dryserve::Error>(())
/// ```
pub fn from_keys<A: Args>(path: Option<&Path>, keys: &Map<String, Value>) -> Result<A, Error> {
    let command = A::augment_args(Command::new("dryserve").no_binary_name(true));
    let (mut args, mut given) = (Vec::new(), Vec::new());
    for (key, value) in keys {
        let arg = file::find(&command, key)?;
        args.extend(file::arguments(arg, value).map_err(Error::Input)?);
        given.push(arg.get_id());
    }
    if let Some(path) = path {
        args.extend(file::read(path, &command, |arg| {
            !given.contains(&arg.get_id())
        })?);
    }
    let matches = command.try_get_matches_from(args);
    matches
        .and_then(|matches| A::from_arg_matches(&matches))
        .map_err(|error| Error::Input(file::message(&error)))
}
