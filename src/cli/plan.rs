//! `dryserve plan`.

use dryserve_policies::Registry;
use dryserve_reports::{OutFile, PAGE_FILE};
use dryserve_settings::Flags;
use serde_json::json;

use super::Answer;
use super::output::{Common, JSON_FILE};
use super::progress::WithProgress;
use crate::Error;
use crate::jobs::Local;
use crate::plan::{Choices, Options, Plan};

pub const EXAMPLES: &str = "A flag that is given pins that choice; the others are searched.

Examples:
  dryserve plan --model llama-3.1-70b --trace trace.csv --price h100=2.5 --price h200=3.2 \\
      --slo p99_ttft_ms=1000 --slo p99_tpot_ms=50
  dryserve plan --max-rate --trace trace.csv --replicas 4 --slo p99_ttft_ms=1000";

#[derive(Debug, clap::Args)]
pub struct Args {
    #[command(flatten)]
    options: Flags<Options>,
    #[command(flatten, next_help_heading = "Options")]
    choices: Flags<Choices>,
    #[command(flatten)]
    common: Common,
}

pub fn plan(
    Args {
        options,
        choices,
        common,
    }: &Args,
    registry: &Registry,
) -> Result<Answer, Error> {
    let options = Options {
        gpus: choices.gpus.clone(),
        ..options.0.clone()
    };
    let out = common.out_dir(
        choices
            .scenario
            .inputs()
            .into_iter()
            .chain(options.gpus.iter().map(Into::into)),
    );
    if common.writes_files() {
        out.check(Plan::file_names().into_iter().chain([JSON_FILE.to_owned()]))?;
    }
    let executor = WithProgress(Local::new(registry));
    let plan =
        common.with_jobs(|| crate::plan::plan(&choices.scenario, &options, registry, &executor))?;
    if common.writes_files() {
        let mut files = plan.files();
        files.push(OutFile::new(JSON_FILE, format!("{:#}\n", json!(plan))));
        files.extend(
            plan.subject()
                .map(|fleet| super::output::resolved_file(fleet.scenario.resolved().to_toml())),
        );
        out.commit(&files, Vec::new())?;
    }
    common.print(
        || &plan,
        || format!("{}Report: {}", plan.text(), out.path(PAGE_FILE).display()),
    )?;
    Ok(plan.best.is_some().into())
}
