//! The flags that commands share, and where their results go.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use dryserve_reports::{OutDir, OutError, OutFile};
use serde::Serialize;

use crate::Error;

/// The id of the argument that names a scenario file.
pub const SCENARIO_FILE: &str = "scenario_file";
/// The files with what `--json` prints, and with the resolved scenario.
pub const JSON_FILE: &str = "results.json";
const RESOLVED_FILE: &str = "scenario.toml";
/// Where files go if `--out` is not given.
const DEFAULT_FOLDER: &str = "dryserve-report";

#[derive(Debug, Clone, clap::Args)]
#[command(next_help_heading = "Output")]
pub struct Common {
    /// A TOML file whose keys are this command's flags. Flags override it
    #[arg(id = SCENARIO_FILE, value_name = "SCENARIO", help_heading = "Arguments")]
    pub scenario_file: Option<PathBuf>,
    /// The folder for the report and its files [default: dryserve-report; none with --json]
    #[arg(long, value_name = "DIR")]
    pub out: Option<PathBuf>,
    /// Print one JSON document, and write no files unless --out is given
    #[arg(long)]
    pub json: bool,
    /// Threads to use. Results do not depend on it [default: all cores]
    #[arg(long, short = 'j', value_name = "N", value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub jobs: Option<u16>,
}

impl Common {
    /// Whether the command writes its files.
    pub fn writes_files(&self) -> bool {
        self.out.is_some() || !self.json
    }

    /// The folder for those files, which may replace neither the scenario file nor `inputs`.
    pub fn out_dir(&self, inputs: impl IntoIterator<Item: AsRef<Path>>) -> OutDir {
        let inputs = inputs.into_iter().map(|path| path.as_ref().to_owned());
        OutDir::new(
            self.out.clone().unwrap_or(DEFAULT_FOLDER.into()),
            inputs.chain(self.scenario_file.clone()),
        )
    }

    /// Does `work` with as many threads as `--jobs` asks for.
    pub fn with_jobs<T: Send>(
        &self,
        work: impl FnOnce() -> Result<T, Error> + Send,
    ) -> Result<T, Error> {
        let Some(jobs) = self.jobs else { return work() };
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(jobs.into())
            .build();
        pool.map_err(|error| {
            Error::Input(format!(
                "cannot start {jobs} threads ({error}); lower --jobs"
            ))
        })?
        .install(work)
    }

    /// Prints the JSON document or the text, as `--json` says.
    pub fn print<T: Serialize>(
        &self,
        json: impl FnOnce() -> T,
        text: impl FnOnce() -> String,
    ) -> Result<(), Error> {
        if self.json {
            print_json(&json())
        } else {
            print(&text())
        }
    }
}

/// The resolved scenario as a file. If it is also the input, it is only accepted unchanged, so a
/// folder's scenario always reproduces its results.
pub fn resolved_file(text: String) -> OutFile {
    OutFile::new(RESOLVED_FILE, text)
}

pub fn print_json(document: &impl Serialize) -> Result<(), Error> {
    print(&serde_json::to_string_pretty(document).map_err(|error| Error::Input(error.to_string()))?)
}

/// Prints `text` and ends its last line.
pub fn print(text: &str) -> Result<(), Error> {
    printed(writeln!(io::stdout().lock(), "{}", text.trim_end()))
}

/// The outcome of writing to standard output. A reader that has had enough, such as `head`, is no fault.
pub fn printed(outcome: io::Result<()>) -> Result<(), Error> {
    match outcome {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(OutError::Io("standard output".into(), error).into())
        }
        _ => Ok(()),
    }
}

/// Writes a line to standard error, if anyone is listening.
pub fn say(text: &str) {
    _ = writeln!(io::stderr(), "{text}");
}
