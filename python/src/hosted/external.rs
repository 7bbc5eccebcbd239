//! vLLM's own scheduler behind the library's trait. `dryserve._vllm.Driver` is the other half.

use std::collections::BTreeMap;
use std::mem::take;

use dryserve::policies::{Blueprint, Setup, SetupError};
use dryserve::sim::{
    EngineFacts, Fault, Invariant, Load, NewRequest, Outcome, PageId, Pass, Phase, Rejection,
    RequestId, Sampler, Scheduled, Scheduler, SchedulerOutput, Slot, Text,
};
use pyo3::prelude::*;

use super::Host;

const CUT_DRAFTS: &str =
    "with long_prefill_token_threshold at most num_speculative_tokens, vLLM fails an assertion";

/// A new request, as the driver takes it.
#[derive(IntoPyObject)]
struct Arrival {
    id: RequestId,
    sent: f64,
    prompt_len: u32,
    max_tokens: u32,
    priority: i32,
    /// The number and the end of each segment of its text. The last is its answer.
    segments: Vec<(u32, u32)>,
}

/// A `SchedulerOutput`, as the driver gives it.
#[derive(FromPyObject)]
struct Batch {
    entries: Vec<Entry>,
    total_tokens: u32,
    finished: Vec<RequestId>,
    preempted: Vec<RequestId>,
    running: u32,
    waiting: u32,
    free_pages: u32,
}

/// A request's id, its computed tokens, its tokens and drafts, whether it is admitted, its new pages.
#[derive(FromPyObject)]
struct Entry(RequestId, u32, u32, u8, bool, Vec<Vec<PageId>>);

/// A request that has not ended, as a worker would know it.
struct Open {
    slot: Slot,
    rank: usize,
    /// Its prompt and its output so far.
    known: u32,
    /// The tokens at which it ends by length.
    limit: u32,
    /// Its phase if it is admitted, and if it goes on.
    admission: Phase,
    sequel: Phase,
}

#[derive(Default)]
struct Rank {
    driver: Option<Py<PyAny>>,
    /// What its scheduler hears of at the start of the next pass, when the time is known.
    arrivals: Vec<Arrival>,
    aborts: Vec<RequestId>,
    requests: u32,
    has_work: bool,
    free_pages: u32,
}

pub struct External {
    host: Host,
    /// The `vllm` policy with the same settings, which says what can never fit.
    model: Box<dyn Scheduler>,
    max_model_len: u32,
    overlap: bool,
    total_pages: u32,
    ranks: Vec<Rank>,
    open: BTreeMap<RequestId, Open>,
    reports_pages: bool,
    /// The words of the first exception, which the next pass reports.
    failure: Option<String>,
}

impl External {
    /// Puts the class in the place of `model`, the `vllm` policy, whose options are in `setup`.
    pub(super) fn blueprint(
        host: Host,
        model: Blueprint,
        setup: &mut Setup<'_>,
    ) -> Result<Blueprint, SetupError> {
        let EngineFacts {
            pipeline_stages,
            overlap,
            ..
        } = model.facts;
        setup.require(
            pipeline_stages == 1,
            "a real scheduler is not driven in a pipeline",
        )?;
        setup.require(
            model.facts.max_num_batched_tokens >= model.facts.max_num_seqs,
            "vLLM needs max_num_batched_tokens to be at least max_num_seqs",
        )?;
        setup.require(
            !setup.is_given("version"),
            "its version is that of the installed vLLM",
        )?;
        setup.require(
            overlap || !host.definition().needs_overlap,
            "a subclass of AsyncScheduler needs async scheduling",
        )?;
        let settings: BTreeMap<_, _> = setup
            .settings()
            .iter()
            .map(|setting| (setting.key, setting.value.clone()))
            .collect();
        let drafts = model
            .facts
            .speculation
            .map_or(0, |speculation| speculation.tokens);
        let threshold = settings
            .get("long_prefill_token_threshold")
            .and_then(|n| n.parse().ok());
        let cuts_drafts = threshold.is_some_and(|tokens| (1..=drafts).contains(&tokens));
        let known_fault = model.known_fault.or(cuts_drafts.then_some(CUT_DRAFTS));
        let mut blueprint = Blueprint::new(model.facts.clone(), move |facts, resources| {
            let (total_pages, mut failure) = (resources.pages.saturating_sub(1), None);
            let mut rank = |_| {
                let arguments = (&settings, resources.pages, &facts.kv_groups);
                let driver = host.call(|py| host.definition().factory.call1(py, arguments));
                let driver = driver.map_err(|words| failure = Some(words)).ok();
                Rank {
                    driver,
                    free_pages: total_pages,
                    ..Rank::default()
                }
            };
            Self {
                ranks: (0..resources.ranks).map(&mut rank).collect(),
                host: host.clone(),
                model: model.build(resources),
                max_model_len: facts.max_model_len,
                overlap,
                total_pages,
                open: BTreeMap::new(),
                reports_pages: false,
                failure,
            }
        });
        blueprint.known_fault = known_fault;
        Ok(blueprint)
    }

    fn call<T>(
        &mut self,
        rank: usize,
        call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>,
    ) -> Option<T> {
        let driver = self.ranks[rank]
            .driver
            .as_ref()
            .filter(|_| self.failure.is_none())?;
        let outcome = self.host.call(|py| call(driver.bind(py)));
        outcome.map_err(|words| self.failure = Some(words)).ok()
    }

    fn close(&mut self, id: RequestId) -> Option<Open> {
        self.open
            .remove(&id)
            .inspect(|open| self.ranks[open.rank].requests -= 1)
    }

    /// Turns a rank's batch into its output.
    fn book(&mut self, batch: Batch, pass: &mut Pass, output: &mut SchedulerOutput) {
        // A request that the scheduler ends of its own accord is given up on.
        let dropped = batch.finished.iter().filter_map(|&id| self.close(id));
        pass.dropped
            .extend(dropped.map(|open| (open.slot, Outcome::Dropped)));
        for Entry(id, start, tokens, drafts, admitted, pages) in batch.entries {
            let Some(open) = self.open.get_mut(&id) else {
                let explanation = format!("request {id} is scheduled after it has ended");
                pass.fault.get_or_insert(Fault {
                    invariant: Invariant::LiveRequest,
                    explanation,
                });
                return;
            };
            let samples = start.saturating_add(tokens) >= open.known;
            output.scheduled.push(Scheduled {
                id,
                slot: open.slot,
                num_computed_tokens: start,
                tokens,
                drafts,
                phase: if admitted {
                    open.admission
                } else {
                    open.sequel
                },
                samples,
                epoch: 0,
            });
            open.admission = Phase::Resumed;
            open.sequel = if samples { Phase::Decode } else { Phase::Chunk };
            output.page_ids.extend(self.reports_pages.then_some(pages));
        }
        let Batch {
            running,
            waiting,
            free_pages,
            ..
        } = batch;
        output.load = Load {
            running,
            waiting,
            free_pages,
            total_pages: self.total_pages,
            pages_aside: 0,
        };
        output.total_num_scheduled_tokens = batch.total_tokens;
        (output.finished_req_ids, output.preempted_req_ids) = (batch.finished, batch.preempted);
        output.async_scheduling = self.overlap;
    }
}

impl Scheduler for External {
    fn ranks(&self) -> usize {
        self.ranks.len()
    }

    fn report_pages(&mut self) {
        self.reports_pages = true;
    }

    fn output_room(&self, prompt_len: u32) -> Result<u32, Rejection> {
        self.model.output_room(prompt_len)
    }

    fn add(&mut self, request: &NewRequest<'_>) {
        let &NewRequest {
            id,
            slot,
            prompt_len,
            max_tokens,
            ..
        } = request;
        if request.received_tokens > 0 {
            self.failure
                .get_or_insert("a real scheduler cannot take a prefill pool's KV".into());
        }
        let rank = (0..self.ranks.len())
            .min_by_key(|&rank| self.ranks[rank].requests)
            .unwrap_or(0);
        let limit = prompt_len
            .saturating_add(max_tokens)
            .min(self.max_model_len);
        let (admission, sequel) = (Phase::New, Phase::Chunk);
        self.open.insert(
            id,
            Open {
                slot,
                rank,
                known: prompt_len,
                limit,
                admission,
                sequel,
            },
        );
        let next = |part: &Text| {
            (part.tokens() <= prompt_len).then(|| request.path.part_at(part.tokens()))
        };
        let parts = std::iter::successors(Some(request.path.part_at(0)), next);
        let rank = &mut self.ranks[rank];
        (rank.requests, rank.has_work) = (rank.requests + 1, true);
        rank.arrivals.push(Arrival {
            id,
            sent: request.sent.as_secs(),
            prompt_len,
            max_tokens,
            priority: request.class.priority,
            segments: parts
                .map(|part| (part.segment().number(), part.tokens()))
                .collect(),
        });
    }

    fn abort(&mut self, slot: Slot) {
        let id = self
            .open
            .iter()
            .find(|(_, open)| open.slot == slot)
            .map(|(&id, _)| id);
        if let Some((id, open)) = id.and_then(|id| Some((id, self.close(id)?))) {
            self.ranks[open.rank].aborts.push(id);
            self.ranks[open.rank].has_work = true;
        }
    }

    fn has_work(&self) -> bool {
        self.failure.is_some() || self.ranks.iter().any(|rank| rank.has_work)
    }

    fn schedule(&mut self, pass: &mut Pass, outputs: &mut [SchedulerOutput]) {
        for (index, output) in outputs.iter_mut().enumerate() {
            let rank = &mut self.ranks[index];
            let inputs = (
                pass.now.as_secs(),
                take(&mut rank.arrivals),
                take(&mut rank.aborts),
            );
            let answer = self.call(index, |driver| {
                driver
                    .call_method1("schedule", inputs)?
                    .extract::<(Batch, bool)>()
            });
            let Some((batch, has_work)) = answer else {
                break;
            };
            let rank = &mut self.ranks[index];
            (rank.has_work, rank.free_pages) = (has_work, batch.free_pages);
            self.book(batch, pass, output);
        }
        if let Some(explanation) = self.failure.clone() {
            pass.fault = Some(Fault {
                invariant: Invariant::NoDeadlock,
                explanation,
            });
        }
        let any_runs = outputs.iter().any(|output| !output.scheduled.is_empty());
        outputs
            .iter_mut()
            .for_each(|out| out.dummy = any_runs && out.scheduled.is_empty());
    }

    fn update(&mut self, outputs: &[SchedulerOutput], sampler: &mut Sampler<'_>) {
        for (index, output) in outputs.iter().enumerate() {
            sampler.set_rank(index as u32);
            let mut samples = Vec::new();
            for entry in output.scheduled.iter().filter(|entry| entry.samples) {
                let Some(open) = self.open.get_mut(&entry.id) else {
                    continue;
                };
                let sample = sampler.sample(entry);
                open.known += sample.tokens;
                let outcome = if open.known == open.limit {
                    Outcome::Length
                } else {
                    Outcome::Stop
                };
                samples.push((
                    entry.id,
                    sample.tokens,
                    sample.ends && outcome == Outcome::Stop,
                ));
                if sample.ends {
                    self.close(entry.id);
                    sampler.finish(entry.slot, outcome);
                }
            }
            let results = (sampler.now().as_secs(), samples);
            if let Some(state) = self.call(index, |driver| {
                driver.call_method1("update", results)?.extract()
            }) {
                let rank = &mut self.ranks[index];
                (rank.has_work, rank.free_pages) = state;
            }
        }
    }

    fn free_pages(&self, rank: usize) -> u32 {
        self.ranks[rank].free_pages
    }
}
