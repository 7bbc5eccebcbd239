//! A case's steps, in the format of the real engines' recordings.

use dryserve_sim::{
    Detail, EngineFacts, KvRule, Launch, Observer, PageId, Phase, RequestId, Runtime,
    SchedulerOutput, Update,
};
use serde::{Deserialize, Serialize};

use super::step_at;

/// One list of page ids for each KV group, or `None` if none was added or they are not recorded.
type Blocks = Option<Vec<Vec<PageId>>>;

/// What one rank did in one step. `docs/cases.md` has the meaning of each key.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Line {
    /// The pass of the loop.
    pub step: u64,
    /// The rank, if there are several.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rank: Option<u32>,
    /// (id, tokens), in batch order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub scheduled: Vec<(RequestId, u32)>,
    /// First admissions: (id, computed tokens, the whole table).
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub new: Vec<(RequestId, u32, Blocks)>,
    /// The others: (id, computed tokens, added pages or the whole table, resumed).
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub cached: Vec<(RequestId, u32, Blocks, bool)>,
    /// (id, drafts).
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub spec: Vec<(RequestId, u8)>,
    /// Preempted in this step.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub preempted: Vec<RequestId>,
    /// Ended since the previous step.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub finished: Vec<RequestId>,
    /// Whether the rank ran a dummy request.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub dummy: bool,
    /// Free pages after scheduling. A step that only applies a result has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub free: Option<u32>,
    /// Running requests after scheduling.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub running: Option<u32>,
    /// Waiting requests after scheduling.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waiting: Option<u32>,
    /// (id, tokens) delivered by this step's update.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub emitted: Vec<(RequestId, u32)>,
    /// Free pages after that update.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub free_end: Option<u32>,
}

/// An observer that gives each [`Line`] to a sink, the last ones when it is dropped.
pub struct Recorder<F: FnMut(Line)> {
    sink: F,
    /// Only vLLM's recordings have page ids, and lines for steps that schedule nothing at all.
    as_vllm: bool,
    /// The lines of the latest step, by rank.
    open: Vec<Line>,
}

impl<F: FnMut(Line)> Recorder<F> {
    /// A recorder in the manner of the engine that `facts` describe.
    pub fn new(facts: &EngineFacts, sink: F) -> Self {
        Self {
            sink,
            as_vllm: facts.runtime == Runtime::Vllm && facts.kv_rule != KvRule::NoCache,
            open: Vec::new(),
        }
    }

    fn start(&mut self, step: u64, ranks: usize) {
        self.open.drain(..).for_each(&mut self.sink);
        self.open.extend((0..ranks as u32).map(|rank| Line {
            step,
            rank: (ranks > 1).then_some(rank),
            ..Line::default()
        }));
    }
}

impl<F: FnMut(Line)> Drop for Recorder<F> {
    fn drop(&mut self) {
        self.start(0, 0);
    }
}

impl<F: FnMut(Line)> Observer for Recorder<F> {
    fn detail(&self) -> Detail {
        if self.as_vllm {
            Detail::Pages
        } else {
            Detail::Steps
        }
    }

    fn on_schedule(&mut self, launch: &Launch<'_>) {
        self.start(step_at(launch.at), launch.outputs.len());
        self.open
            .iter_mut()
            .zip(launch.outputs)
            .for_each(|(line, output)| line.fill(output, self.as_vllm));
    }

    fn on_update(&mut self, update: &Update<'_>) {
        let step = step_at(update.at);
        if self.open.first().is_none_or(|line| line.step != step) {
            self.start(
                step,
                if self.as_vllm {
                    update.free_pages.len()
                } else {
                    0
                },
            );
        }
        for (rank, (line, &free)) in (0..).zip(self.open.iter_mut().zip(update.free_pages)) {
            let emitted = update.emitted.iter().filter(|emitted| emitted.rank == rank);
            line.emitted
                .extend(emitted.map(|emitted| (emitted.id, emitted.tokens)));
            line.free_end = Some(free);
        }
    }
}

impl Line {
    fn fill(&mut self, output: &SchedulerOutput, with_pages: bool) {
        for (index, entry) in output.scheduled.iter().enumerate() {
            let added = output
                .page_ids
                .get(index)
                .filter(|groups| with_pages && groups.iter().any(|pages| !pages.is_empty()));
            self.scheduled.push((entry.id, entry.tokens));
            self.spec
                .extend((entry.drafts > 0).then_some((entry.id, entry.drafts)));
            match entry.phase {
                Phase::New => self
                    .new
                    .push((entry.id, entry.num_computed_tokens, added.cloned())),
                phase => self.cached.push((
                    entry.id,
                    entry.num_computed_tokens,
                    added.cloned(),
                    phase == Phase::Resumed,
                )),
            }
        }
        (self.preempted, self.finished) = (
            output.preempted_req_ids.clone(),
            output.finished_req_ids.clone(),
        );
        self.preempted.sort_unstable();
        self.finished.sort_unstable();
        (self.free, self.free_end) = (Some(output.load.free_pages), Some(output.load.free_pages));
        (self.running, self.waiting, self.dummy) = (
            Some(output.load.running),
            Some(output.load.waiting),
            output.dummy,
        );
    }
}
