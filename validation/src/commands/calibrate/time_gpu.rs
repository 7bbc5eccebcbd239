//! Timing this machine's GPU, or going over an earlier calibration's measurements again.

use std::path::Path;

use dryserve_calibrate::{
    Calibration, Card, DenseModel, Gpu, MeasurementJournal, TimedDevice, TimingPlan,
};
use dryserve_cost::fit::published;
use dryserve_cost::{DataSheet, Deployment};
use dryserve_studies::Error;
use dryserve_studies::commands::{CommandRuntime, ResultFolder};

use super::options::CalibrateCommand;
use super::timing_report::TimedProfile;
use crate::KernelFit;

/// Takes each measurement as it is made, so that an interrupted calibration resumes.
const JOURNAL_FILE: &str = "measurements.jsonl";

/// The measurements of one plan.
struct MeasuredPlan {
    plan: TimingPlan,
    calibration: Calibration,
    notes: Vec<String>,
}

pub(super) fn calibrate(
    command: &CalibrateCommand,
    deployment: &Deployment,
    folder: Option<&ResultFolder>,
    runtime: &CommandRuntime<'_>,
) -> Result<TimedProfile, Error> {
    // Bad input is found before the GPU is opened.
    if command.timing.check_steps {
        DenseModel::of(deployment)?;
    }
    let published_rows = match &command.timing.check_published {
        Some(folder) => Some(published::read_folder(folder)?),
        None => None,
    };
    let plan_for = |sheet: &DataSheet, gpus| -> Result<TimingPlan, Error> {
        let mut plan = TimingPlan::new(deployment, sheet, gpus);
        if command.timing.check_steps {
            plan.add_steps(deployment)?;
        }
        if let Some(rows) = &published_rows {
            plan.add_published(rows)?;
        }
        Ok(plan)
    };

    let measured = if let Some(path) = &command.timing.measurements {
        let journal = MeasurementJournal::read(path)?;
        let sheet = data_sheet(journal.card(), command, deployment)?;
        let plan = plan_for(&sheet, deployment.gpus())?;
        reuse(path, sheet, plan, journal)?
    } else {
        let gpu = Gpu::open(deployment.gpus())?;
        let sheet = data_sheet(gpu.card(), command, deployment)?;
        let plan = plan_for(&sheet, gpu.gpus())?;
        let journal = match folder {
            Some(folder) => MeasurementJournal::open(&folder.path(JOURNAL_FILE), gpu.card())?,
            None => MeasurementJournal::new(gpu.card()),
        };
        measure(&gpu, sheet, plan, journal, runtime)?
    };
    fit_and_check(measured, deployment)
}

/// The data sheet of `--gpu` if that is given, and otherwise the card's own.
fn data_sheet(
    card: &Card,
    command: &CalibrateCommand,
    deployment: &Deployment,
) -> Result<DataSheet, Error> {
    if command.deployment.gpu.is_none() {
        return Ok(card.data_sheet());
    }
    let given = &deployment.profile().gpu;
    if given.compute_capability != card.compute_capability() {
        return Err(Error::Input(format!(
            "--gpu describes {}, but the timed card is {}; leave it out",
            given.name, card.name
        )));
    }
    Ok(given.clone())
}

/// Takes the measurements from the journal at `path`.
fn reuse(
    path: &Path,
    sheet: DataSheet,
    plan: TimingPlan,
    journal: MeasurementJournal,
) -> Result<MeasuredPlan, Error> {
    let shapes = plan.jobs.len();
    let lacking = journal.lacking(&plan.jobs);
    if lacking == shapes {
        let problem = "has none of this model's shapes; calibrate for it on the GPU";
        return Err(Error::file(path, problem));
    }
    let mut notes = Vec::new();
    if lacking > 0 {
        notes.push(format!(
            "{lacking} of the {shapes} shapes were never timed."
        ));
    }
    Ok(MeasuredPlan {
        plan,
        calibration: Calibration::new(sheet, journal),
        notes,
    })
}

/// Measures with a progress bar, or else with a message for each tenth of the shapes.
fn measure(
    gpu: &Gpu,
    sheet: DataSheet,
    plan: TimingPlan,
    journal: MeasurementJournal,
    runtime: &CommandRuntime<'_>,
) -> Result<MeasuredPlan, Error> {
    let frontend = runtime.frontend;
    let shapes = plan.jobs.len();
    let known = shapes - journal.lacking(&plan.jobs);
    frontend.say(&format!(
        "Timing {shapes} shapes on {}; {known} are known from before.",
        gpu.card().name
    ));
    let progress = frontend.progress(shapes as u64, "shapes");
    let mut done = 0usize;
    let calibration = Calibration::measure(gpu, sheet, &plan, journal, |_| {
        done += 1;
        if let Some(add) = &progress {
            add(1);
        } else if known < shapes && done.is_multiple_of(shapes.div_ceil(10)) {
            frontend.say(&format!("{done} of {shapes}"));
        }
    })?;
    Ok(MeasuredPlan {
        plan,
        calibration,
        notes: gpu.notes(),
    })
}

fn fit_and_check(measured: MeasuredPlan, deployment: &Deployment) -> Result<TimedProfile, Error> {
    let MeasuredPlan {
        plan,
        calibration,
        notes,
    } = measured;
    let mut fit = KernelFit::new(&calibration.gpu, calibration.timings()?);
    fit.profile = calibration.profile()?;
    let mut checks = calibration.against_published(&plan);
    checks.extend(calibration.against_steps(&plan, deployment)?);
    Ok(TimedProfile {
        notes: [plan.notes, notes, calibration.notes()].concat(),
        calibration,
        fit,
        checks,
    })
}
