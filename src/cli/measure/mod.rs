//! `dryserve calibrate` with nothing to fit to: it times this machine's GPU.

mod report;

use std::io::IsTerminal;
use std::path::PathBuf;

use dryserve_calibrate::{
    Calibration, Card, DenseModel, Gpu, MeasurementJournal, TimedDevice, TimingPlan,
};
use dryserve_cost::fit::{published, write_table};
use dryserve_cost::{DataSheet, DeploymentOptions, Profile};
use dryserve_policies::EngineOptions;
use dryserve_reports::{OutError, OutFile, PAGE_FILE};
use serde_json::json;

use self::report::Report;
use super::Answer;
use super::calibrate::PROFILE_FILE;
use super::output::{Common, say};
use super::progress::Progress;
use crate::Error;
use crate::validate::KernelFit;

const JOURNAL_FILE: &str = "measurements.jsonl";
const TIMINGS_FILE: &str = "timings.csv";

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Timing this machine's GPU")]
#[group(id = "checks", conflicts_with_all = ["timings", "results"])]
pub struct Checks {
    /// Also time whole forward steps of the model, and compare the profile's predictions
    #[arg(long)]
    check_steps: bool,
    /// Also repeat some of NVIDIA's published timings, from this GPU's folder of operator tables
    #[arg(long, value_name = "DIR")]
    check_published: Option<PathBuf>,
    /// Time nothing, and fit and check the measurements.jsonl of an earlier calibration. It needs no GPU
    #[arg(long, value_name = "FILE")]
    measurements: Option<PathBuf>,
}

pub fn measure(
    checks: &Checks,
    options: &DeploymentOptions,
    engine: &EngineOptions,
    common: &Common,
) -> Result<Answer, Error> {
    refuse_idle_flags(options, engine)?;
    let deployment = options.resolve()?;
    checks
        .check_steps
        .then(|| DenseModel::of(&deployment))
        .transpose()?;
    let published = checks
        .check_published
        .as_deref()
        .map(published::read_folder)
        .transpose()?;
    let out = common.out_dir(deployment.profile().path.iter().chain(&checks.measurements));
    if common.writes_files() {
        out.check([PROFILE_FILE, TIMINGS_FILE, PAGE_FILE])?;
    }

    let plan_for = |card: &Card, gpus| -> Result<_, Error> {
        let sheet = data_sheet(card, options.gpu.is_some().then(|| deployment.profile()))?;
        let mut plan = TimingPlan::new(&deployment, &sheet, gpus);
        checks
            .check_steps
            .then(|| plan.add_steps(&deployment))
            .transpose()?;
        published
            .map(|rows| plan.add_published(&rows))
            .transpose()?;
        Ok((sheet, plan))
    };
    let (calibration, plan, notes) = match &checks.measurements {
        Some(path) => {
            let journal = MeasurementJournal::read(path)?;
            let (sheet, plan) = plan_for(journal.card(), deployment.gpus())?;
            let lacking = journal.lacking(&plan.jobs);
            if lacking == plan.jobs.len() {
                let problem = "has none of this model's shapes; calibrate for it on the GPU";
                return Err(Error::file(path, problem));
            }
            let note = format!(
                "{lacking} of the {} shapes were never timed.",
                plan.jobs.len()
            );
            (
                Calibration::new(sheet, journal),
                plan,
                Vec::from_iter((lacking > 0).then_some(note)),
            )
        }
        None => {
            let gpu = Gpu::open(deployment.gpus())?;
            let (sheet, plan) = plan_for(gpu.card(), gpu.gpus())?;
            let journal = match common.writes_files() {
                true => MeasurementJournal::open(&out.path(JOURNAL_FILE), gpu.card())?,
                false => MeasurementJournal::new(gpu.card()),
            };
            (run(&gpu, sheet, &plan, journal)?, plan, gpu.notes())
        }
    };

    let mut fit = KernelFit::new(&calibration.gpu, calibration.timings()?);
    fit.profile = calibration.profile()?;

    let mut comparisons = calibration.against_published(&plan);
    comparisons.extend(calibration.against_steps(&plan, &deployment)?);
    let notes = [plan.notes.clone(), notes, calibration.notes()].concat();
    let report = Report {
        calibration: &calibration,
        fit: &fit,
        comparisons: &comparisons,
        notes: &notes,
    };
    let mut text = report.text();
    if common.writes_files() {
        let mut table = Vec::new();
        write_table(&calibration.rows(), &mut table)
            .map_err(|error| OutError::Io(out.path(TIMINGS_FILE), error))?;
        let mut files = report.files()?;
        files.extend([
            OutFile::new(PROFILE_FILE, fit.profile.to_toml()),
            OutFile::new(TIMINGS_FILE, table),
        ]);
        out.commit(&files, Vec::new())?;
        let (page, profile) = (out.path(PAGE_FILE), out.path(PROFILE_FILE));
        text += &format!(
            "\nReport: {}\nUse it with: --gpu {}",
            page.display(),
            profile.display()
        );
    }
    let document = || json!({"profile": fit.profile, "checks": comparisons, "notes": notes});
    common.print(document, || text)?;
    Ok(comparisons
        .iter()
        .all(|comparison| comparison.passed)
        .into())
}

fn refuse_idle_flags(options: &DeploymentOptions, engine: &EngineOptions) -> Result<(), Error> {
    let problem = if options.quantization.is_some()
        || options.kv_cache_dtype.is_some()
        || options.moe_backend.is_some()
    {
        "GEMMs are always timed in both bf16 and fp8, and all else in bf16; leave out \
         --quantization, --kv-cache-dtype and --moe-backend"
    } else if options.prompt_content.is_some() {
        "--prompt-content describes the load of --results; leave it out, or give it"
    } else if !engine.given().is_empty() {
        "the scheduler flags describe the server of --results; leave them out, or give it"
    } else {
        return Ok(());
    };
    Err(Error::Input(problem.to_owned()))
}

fn data_sheet(card: &Card, given: Option<&Profile>) -> Result<DataSheet, Error> {
    match given {
        None => Ok(card.data_sheet()),
        Some(given) if given.gpu.compute_capability == card.compute_capability() => {
            Ok(given.gpu.clone())
        }
        Some(given) => Err(Error::Input(format!(
            "--gpu describes {}, but the timed card is {}; leave it out",
            given.gpu.name, card.name
        ))),
    }
}

/// Measures with a progress bar, or in a log with a line for each tenth of the jobs.
fn run(
    gpu: &Gpu,
    sheet: DataSheet,
    plan: &TimingPlan,
    journal: MeasurementJournal,
) -> Result<Calibration, Error> {
    let (all, name) = (plan.jobs.len(), &gpu.card().name);
    let known = all - journal.lacking(&plan.jobs);
    say(&format!(
        "Timing {all} shapes on {name}; {known} are known from before."
    ));
    let (progress, mut done) = (Progress::new(all as u64, "shapes"), 0usize);
    let is_log = !std::io::stderr().is_terminal();
    Ok(Calibration::measure(gpu, sheet, plan, journal, |_| {
        progress.add(1);
        done += 1;
        if is_log && known < all && done.is_multiple_of(all.div_ceil(10)) {
            say(&format!("{done} of {all}"));
        }
    })?)
}
