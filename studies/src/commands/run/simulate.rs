//! Simulating each policy once, with the streams that it emits.

use dryserve_formats::write::Finished;
use dryserve_reports::{Draft, OutError};
use dryserve_sim::{Detail, Observer, Record, RequestId};

use crate::commands::finished_run::StepWatchers;
use crate::commands::runtime::{CommandRuntime, ProgressFn};
use crate::emit::EmitKind;
use crate::{Error, Fleet, Load, Run, in_parallel};

/// The requests that a run counts by itself before it touches the shared progress bar.
const PROGRESS_BATCH: u64 = 256;

/// A file that `--emit` writes while a run goes on.
pub(super) struct EmitStream {
    pub kind: EmitKind,
    pub draft: Draft,
}

/// A run that is ready to start.
pub(super) struct PlannedRun<'a> {
    pub fleet: &'a Fleet,
    /// Whether every batch is held to the invariants.
    pub is_checked: bool,
    pub streams: Vec<EmitStream>,
    pub watchers: StepWatchers,
}

/// What the planned runs gave, in their order.
#[derive(Default)]
pub(super) struct SimulatedRuns {
    pub runs: Vec<Run>,
    pub watched: Vec<StepWatchers>,
    pub drafts: Vec<Draft>,
}

/// Simulates `planned`. Unless they run in parallel, none starts after another has failed.
pub(super) fn all(
    mut planned: Vec<PlannedRun<'_>>,
    load: &Load,
    is_parallel: bool,
    runtime: &CommandRuntime<'_>,
) -> Result<SimulatedRuns, Error> {
    let requests = planned.len() * load.workload.requests.len();
    let progress = runtime.frontend.progress(requests as u64, "requests");
    let simulate = |run: &mut PlannedRun<'_>| run.simulate(load, progress.as_ref(), runtime);
    let runs = if is_parallel {
        in_parallel(planned.iter_mut().collect(), simulate)?
    } else {
        planned.iter_mut().map(simulate).collect::<Result<_, _>>()?
    };

    let mut simulated = SimulatedRuns {
        runs,
        ..SimulatedRuns::default()
    };
    for run in planned {
        simulated.watched.push(run.watchers);
        for stream in run.streams {
            simulated.drafts.push(stream.draft);
        }
    }
    Ok(simulated)
}

impl PlannedRun<'_> {
    fn simulate(
        &mut self,
        load: &Load,
        progress: Option<&ProgressFn>,
        runtime: &CommandRuntime<'_>,
    ) -> Result<Run, Error> {
        let mut paths = Vec::new();
        let mut emitters = Vec::new();
        for EmitStream { kind, draft } in &mut self.streams {
            paths.push(draft.path().to_owned());
            emitters.push(kind.emitter(draft, self.fleet, load));
        }
        let mut cancel = runtime.cancel.clone();
        let mut counter = progress.map(|add| FinishCounter { add, finished: 0 });

        let mut observers: Vec<&mut dyn Observer> = vec![&mut cancel];
        if let Some(counter) = &mut counter {
            observers.push(counter);
        }
        if let Some(timeline) = &mut self.watchers.timeline {
            observers.push(timeline);
        }
        if let Some(steps) = &mut self.watchers.steps {
            observers.push(steps);
        }
        for emitter in &mut emitters {
            observers.push(&mut **emitter);
        }
        let run = if self.is_checked {
            Run::checked(self.fleet, load, &mut observers)?
        } else {
            Run::new(self.fleet, load, &mut observers)?
        };
        if cancel.wants_to_stop() {
            return Err(Error::Cancelled);
        }

        let finished = Finished {
            workload: &load.workload,
            result: &run.result,
            summary: &run.summary,
        };
        for (emitter, path) in emitters.into_iter().zip(paths) {
            let written = emitter.finish(finished);
            written.map_err(|error| OutError::Io(path, error))?;
        }
        Ok(run)
    }
}

/// Moves the progress bar as a run's requests end.
struct FinishCounter<'a> {
    add: &'a ProgressFn,
    finished: u64,
}

impl Observer for FinishCounter<'_> {
    fn detail(&self) -> Detail {
        Detail::Requests
    }

    fn on_finish(&mut self, _: RequestId, _: &Record) {
        self.finished += 1;
        if self.finished.is_multiple_of(PROGRESS_BATCH) {
            (self.add)(PROGRESS_BATCH);
        }
    }
}
