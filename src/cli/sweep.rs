//! `dryserve sweep`.

use dryserve_policies::Registry;
use dryserve_reports::{OutFile, PAGE_FILE};
use dryserve_settings::Flags;

use super::Answer;
use super::output::{Common, JSON_FILE, say};
use super::progress::WithProgress;
use crate::jobs::{Executor, Local};
use crate::sweep::{Journal, Options, Point, Sweep};
use crate::{Error, Scenario};

pub const EXAMPLES: &str = "Examples:
  dryserve sweep --vary request_rate=5:30:5 --policy vllm --policy sglang --repeats 5
  dryserve sweep --trace trace.csv --vary replicas=1:4 --vary max_num_batched_tokens=512:8192:x2";

const JOURNAL_FILE: &str = "unfinished-sweep.jsonl";

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Flags<Options>,
    #[command(flatten, next_help_heading = "Options")]
    scenario: Flags<Scenario>,
    #[command(flatten)]
    common: Common,
}

pub fn sweep(
    Args {
        options,
        scenario,
        common,
    }: &Args,
    registry: &Registry,
) -> Result<Answer, Error> {
    let varied = options
        .vary
        .iter()
        .flat_map(|axis| &axis.values)
        .map(Into::into);
    let out = common.out_dir(scenario.inputs().into_iter().chain(varied));
    let local = WithProgress(Local::new(registry));
    let journal = Journal::new(out.path(JOURNAL_FILE), &local);
    let mut executor: &dyn Executor = &local;
    if common.writes_files() {
        out.check(
            Sweep::file_names()
                .into_iter()
                .chain([JSON_FILE.to_owned()]),
        )?;
        executor = &journal;
    }
    let sweep = common.with_jobs(|| crate::sweep::sweep(scenario, options, executor))?;
    let document = sweep.to_json();
    if journal.resumed() > 0 {
        say(&format!(
            "Resumed: {} runs were done already.",
            journal.resumed()
        ));
    }
    if common.writes_files() {
        let mut files = sweep.files();
        files.push(OutFile::new(JSON_FILE, format!("{document:#}\n")));
        files.push(super::output::resolved_file(sweep.scenario_toml(options)));
        out.commit(&files, Vec::new())?;
        journal.discard();
    }
    common.print(
        || &document,
        || format!("{}Report: {}", sweep.text(), out.path(PAGE_FILE).display()),
    )?;
    Ok(sweep.points.iter().any(Point::meets_targets).into())
}
