//! Extra streams from a run.

mod scheduler_output;

use std::io::{self, Write};
use std::path::PathBuf;
use std::str::FromStr;

use clap::ValueEnum;
use dryserve_sim::{Observer, UnknownName};
pub use scheduler_output::SchedulerOutputs;

use crate::{Fleet, Load, Run};

/// An observer that writes a stream.
pub trait Emitter: Observer {
    /// Writes what needs the whole run, and returns the first error of all its writing.
    fn finish(&mut self, run: &Run) -> io::Result<()>;
}

/// The streams that `--emit` can write.
#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum EmitKind {
    /// Each step in eSurge's shape, as JSON lines, with prompt lengths.
    SchedulerOutput,
    /// The same with made-up token ids, which are equal where prompts are.
    SchedulerOutputTokens,
}

impl EmitKind {
    /// The name of its file in `--out`.
    pub fn file_name(self) -> &'static str {
        match self {
            Self::SchedulerOutput => "scheduler-output.jsonl",
            Self::SchedulerOutputTokens => "scheduler-output-tokens.jsonl",
        }
    }

    /// An observer that writes this stream of a run to `out`.
    pub fn emitter<'a>(
        self,
        out: impl Write + 'a,
        fleet: &'a Fleet,
        load: &'a Load,
    ) -> Box<dyn Emitter + 'a> {
        match self {
            Self::SchedulerOutput | Self::SchedulerOutputTokens => {
                let token_ids = self == Self::SchedulerOutputTokens;
                Box::new(SchedulerOutputs::new(out, &load.workload, fleet.replicas > 1, token_ids))
            }
        }
    }
}

/// `KIND` or `KIND=FILE`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct EmitSpec {
    /// The stream.
    pub kind: EmitKind,
    /// Where it goes, if not into `--out`.
    pub file: Option<PathBuf>,
}

impl FromStr for EmitSpec {
    type Err = UnknownName;

    fn from_str(text: &str) -> Result<Self, UnknownName> {
        let (name, file) = text.split_once('=').unwrap_or((text, ""));
        let known = EmitKind::value_variants()
            .iter()
            .filter_map(|kind| Some(kind.to_possible_value()?.get_name().to_owned()));
        let kind = EmitKind::from_str(&name.replace('_', "-"), true)
            .map_err(|_| UnknownName::new("stream", name, known))?;
        Ok(Self { kind, file: (!file.is_empty()).then(|| file.into()) })
    }
}
