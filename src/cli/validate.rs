//! `dryserve validate`.

use std::path::PathBuf;

use dryserve_reports::{OutFile, PAGE_FILE};

use super::Answer;
use super::output::Common;
use crate::{Error, validate};

const JSON_FILE: &str = "results.json";
const FIT_FILE: &str = "engines.toml";

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A table with a row for each measured run; docs/accuracy.md lists its columns
    #[arg(value_name = "POINTS.csv")]
    points: PathBuf,
    /// Refit the engines' parameters to the points, write them to engines.toml in --out, and score
    /// each GPU and model with a fit that leaves it out. This takes minutes
    #[arg(long)]
    refit: bool,
    /// A folder of runs whose every step was recorded, to score too
    #[arg(long, value_name = "DIR", requires = "steps_gpu")]
    steps: Option<PathBuf>,
    /// The GPU that they ran on
    #[arg(long, value_name = "GPU", requires = "steps")]
    steps_gpu: Option<String>,
    #[command(flatten)]
    common: Common,
}

pub fn validate(args: &Args) -> Result<Answer, Error> {
    let (common, out) = (&args.common, args.common.out_dir([&args.points]));
    if common.writes_files() {
        out.check(
            [PAGE_FILE, JSON_FILE]
                .into_iter()
                .chain(args.refit.then_some(FIT_FILE)),
        )?;
    }
    let steps = args.steps.as_ref().zip(args.steps_gpu.as_ref());
    let recordings = steps.map_or(Ok(Vec::new()), |(folder, gpu)| {
        validate::Recording::read_all(folder, gpu)
    })?;
    let (validation, fit) = common.with_jobs(|| match args.refit {
        true => validate::refit(&args.points, &recordings)
            .map(|refit| (refit.held_out, Some(refit.fitted))),
        false => Ok((validate::validate(&args.points, &recordings)?, None)),
    })?;
    let mut text = validate::text(&validation);
    if common.writes_files() {
        let json = serde_json::to_vec_pretty(&validation)
            .map_err(|error| Error::Input(error.to_string()))?;
        let mut files = validate::page(&validation).files();
        files.push(OutFile::new(JSON_FILE, json));
        files.extend(fit.map(|fit| OutFile::new(FIT_FILE, fit.to_toml())));
        out.commit(&files, Vec::new())?;
        text += &format!("\nReport: {}", out.path(PAGE_FILE).display());
    }
    common.print(|| &validation, || text).map(|()| Answer::Yes)
}
