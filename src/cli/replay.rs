//! `dryserve replay`.

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;

use dryserve_policies::{EngineOptions, PolicySpec, Registry};

use super::Answer;
use super::output::{printed, say};
use crate::Error;
use crate::case::{Case, Replay};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A case file, plain or gzipped, such as one that `dryserve check` saved
    case: PathBuf,
    /// The policy, whose options override the case's [default: the case's own]
    #[arg(long, value_name = "NAME[:KEY=VALUE,...]")]
    policy: Option<PolicySpec>,
    #[command(flatten)]
    engine: dryserve_settings::Flags<EngineOptions>,
}

pub fn replay(args: &Args, registry: &Registry) -> Result<Answer, Error> {
    let case = Case::read(&args.case)?;
    let policy = args
        .policy
        .clone()
        .map_or_else(|| Replay::policy_of(&case), Ok)?;
    let replay =
        Replay::new(&case, &policy, &args.engine, registry).map_err(|error| match error {
            error if error.unknown_name().is_some() => error,
            error => Error::file(&args.case, error),
        })?;
    if !replay.unused_keys.is_empty() {
        say(&format!(
            "note: `{}` has no use for the case's {:?}",
            policy.name, replay.unused_keys
        ));
    }
    let (mut out, mut written) = (BufWriter::new(io::stdout().lock()), Ok(()));
    let outcome = replay.record(|line| {
        if written.is_ok() {
            written = serde_json::to_writer(&mut out, &line)
                .map_err(io::Error::from)
                .and_then(|()| out.write_all(b"\n"));
        }
    });
    printed(written.and_then(|()| out.flush()))?;
    outcome
        .map(|()| Answer::Yes)
        .map_err(|violation| Error::Violation {
            policy: policy.to_string(),
            violation,
        })
}
