//! `dryserve inspect`, and the flags that lay a measurement beside a simulation.

use std::path::{Path, PathBuf};

use dryserve_formats::read::{Round, script_csv, script_text};
use dryserve_reports::text::remarks;
use dryserve_reports::{OutDir, OutFile, PAGE_FILE};
use dryserve_settings::Flags;

use super::Answer;
use super::output::{print, print_json, say};
use crate::Error;
use crate::inspect::{self, InspectOptions, Inspection, title};

pub const EXAMPLES: &str = "Examples:
  dryserve inspect trace.csv.gz
  dryserve inspect trtllm-serve.log
  dryserve inspect before.prom after.prom --elapsed 60
  dryserve inspect http://localhost:8000/metrics --interval 15 --scrapes 5";

/// It is not that of the other commands, so that looking at a file replaces no run's report.
const DEFAULT_FOLDER: &str = "dryserve-inspect";
const JSON_FILE: &str = "results.json";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A trace, or a scenario that names one; logs, scrapes and results; or a URL to scrape
    #[arg(value_name = "FILE", required_unless_present_any = ["trace", "filename"])]
    sources: Vec<PathBuf>,
    /// The folder for the report and its plots [default: dryserve-inspect; none with --json, --csv
    /// or --text-line]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Print one JSON document
    #[arg(long, group = "form")]
    json: bool,
    #[command(flatten)]
    options: Flags<InspectOptions>,
    /// The log, as iteration_log_parser.py takes it. The default output is then --text-line
    #[arg(long, value_name = "FILE")]
    filename: Option<PathBuf>,
    /// Print that script's line for each round
    #[arg(long, group = "form")]
    text_line: bool,
    /// Print that script's CSV row for each round
    #[arg(long, group = "form")]
    csv: bool,
}

pub fn inspect(args: &Args) -> Result<Answer, Error> {
    let sources: Vec<_> = args.filename.iter().chain(&args.sources).cloned().collect();
    let (found, inputs) = inspect::inspect_any(&sources, &args.options)?;
    let as_script = args.csv || args.text_line || (args.filename.is_some() && !args.json);
    let script = as_script
        .then(|| script_output(&found, args.csv, &inputs[0]))
        .transpose()?;

    let folder = args
        .out
        .clone()
        .or((!args.json && !as_script).then(|| DEFAULT_FOLDER.into()));
    let out = folder.map(|folder| OutDir::new(folder, &inputs));
    if let Some(out) = &out {
        let mut files = found.page(&title(&inputs)).files();
        files.push(OutFile::new(
            JSON_FILE,
            format!("{:#}\n", serde_json::json!(found)),
        ));
        out.commit(&files, Vec::new())?;
    }
    match (script, out) {
        (Some(script), _) => print(&script),
        (None, Some(out)) if !args.json => {
            let (title, report) = (title(&inputs), out.path(PAGE_FILE));
            print(&format!(
                "{title}\n\n{}\nReport: {}",
                found.text(),
                report.display()
            ))
        }
        _ => print_json(&found),
    }?;
    Ok(Answer::Yes)
}

/// The script's outputs have no room for notes, which go to standard error.
fn script_output(found: &Inspection, csv: bool, path: &Path) -> Result<String, Error> {
    let rounds = found.rounds();
    let output = if csv {
        script_csv(rounds)
    } else {
        script_text(rounds)
    };
    let output = output.map_err(|error| Error::file(path, error))?;
    let notes = rounds.iter().flat_map(|round| {
        round
            .notes
            .iter()
            .map(|note| format!("{}: {note}", round.label))
    });
    remarks("Note", notes.collect()).lines().for_each(say);
    Ok(output)
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Measurements")]
pub struct Against {
    /// A real log, scrape or result to lay beside the simulation, with the error of each figure;
    /// may repeat
    #[arg(long, value_name = "FILE")]
    pub against: Vec<PathBuf>,
    /// The seconds from each scrape in --against to the next
    #[arg(long, value_name = "SECONDS")]
    elapsed: Option<f64>,
}

impl Against {
    pub fn read(&self) -> Result<Vec<Round>, Error> {
        inspect::measurements(&self.against, self.elapsed)
    }
}
