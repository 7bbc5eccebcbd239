//! A progress bar, on a terminal and once a command has taken a while.

use std::io::IsTerminal;
use std::time::Duration;

use dryserve_sim::{Detail, Observer, Record, RequestId};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

use crate::Error;
use crate::jobs::{Executor, Job, Local, Outcome};

/// A command that is done sooner shows no bar.
const QUIET: Duration = Duration::from_millis(500);
/// Requests that a run counts by itself before it touches the shared bar.
const BATCH: u64 = 256;

/// Counts work that is done, on any thread. The bar goes when this is dropped.
pub struct Progress(Option<ProgressBar>);

impl Progress {
    /// Progress through `total` of some `unit`, such as "requests".
    pub fn new(total: u64, unit: &'static str) -> Self {
        let style =
            ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} {msg}, {eta} left")
                .ok();
        Self(
            style
                .filter(|_| std::io::stderr().is_terminal())
                .map(|style| {
                    let bar =
                        ProgressBar::with_draw_target(Some(total), ProgressDrawTarget::hidden());
                    bar.with_style(style)
                        .with_message(unit)
                        .with_finish(ProgressFinish::AndClear)
                }),
        )
    }

    pub fn add(&self, done: u64) {
        let Some(bar) = &self.0 else { return };
        if bar.is_hidden() && bar.elapsed() > QUIET {
            bar.set_draw_target(ProgressDrawTarget::stderr());
        }
        bar.inc(done);
    }

    /// An observer that counts a run's requests as they end.
    pub fn of_run(&self) -> impl Observer + '_ {
        Finishes {
            progress: self,
            count: 0,
        }
    }
}

struct Finishes<'a> {
    progress: &'a Progress,
    count: u64,
}

impl Observer for Finishes<'_> {
    fn detail(&self) -> Detail {
        Detail::Requests
    }

    fn on_finish(&mut self, _: RequestId, _: &Record) {
        self.count += 1;
        if self.count.is_multiple_of(BATCH) {
            self.progress.add(BATCH);
        }
    }
}

/// Shows the progress of each batch.
pub struct WithProgress(pub Local);

impl Executor for WithProgress {
    fn run(
        &self,
        jobs: &[Job],
        done: &(dyn Fn(usize, &Outcome) + Sync),
    ) -> Result<Vec<Outcome>, Error> {
        let progress = Progress::new(jobs.len() as u64, "runs");
        self.0.run(jobs, &|index, outcome| {
            done(index, outcome);
            progress.add(1);
        })
    }
}
