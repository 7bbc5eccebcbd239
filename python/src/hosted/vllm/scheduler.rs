//! One replica, with a real scheduler for each rank.

use std::collections::BTreeMap;
use std::mem::take;

use dryserve::policies::Resources;
use dryserve::sim::{
    EngineFacts, Fault, Invariant, NewRequest, Outcome, Pass, Phase, Rejection, RequestId, Sampler,
    Scheduled, Scheduler, SchedulerLoad, SchedulerOutput, Slot,
};
use pyo3::prelude::*;

use super::messages::{DriverArrival, DriverBatch, DriverEntry, DriverSample, DriverState};
use crate::hosted::class::HostedClass;

/// The options of the `vllm` policy, as text.
pub type DriverSettings = BTreeMap<&'static str, String>;

/// A request that has not ended, as one of vLLM's workers would know it.
struct WorkerRequest {
    slot: Slot,
    rank: usize,
    /// Its prompt and its output so far.
    known_tokens: u32,
    /// The tokens at which it ends by length.
    token_limit: u32,
    phase_if_admitted: Phase,
    phase_if_running: Phase,
}

struct DrivenRank {
    /// `None` if the constructor raised.
    driver: Option<Py<PyAny>>,
    /// What its scheduler hears of at the start of the next pass, when the time is known.
    arrivals: Vec<DriverArrival>,
    aborts: Vec<RequestId>,
    open_requests: u32,
    state: DriverState,
}

pub struct RealVllmScheduler {
    class: HostedClass,
    /// The `vllm` policy with the same settings, which says what can never fit.
    model: Box<dyn Scheduler>,
    max_model_len: u32,
    is_async: bool,
    total_pages: u32,
    ranks: Vec<DrivenRank>,
    open: BTreeMap<RequestId, WorkerRequest>,
    reports_pages: bool,
    /// The explanation of the first exception, which the next pass reports.
    failure: Option<String>,
}

impl RealVllmScheduler {
    pub fn new(
        class: &HostedClass,
        settings: &DriverSettings,
        model: Box<dyn Scheduler>,
        facts: &EngineFacts,
        resources: &Resources,
    ) -> Self {
        // vLLM keeps one null block.
        let total_pages = resources.pages.saturating_sub(1);
        let mut failure = None;
        let mut ranks = Vec::new();
        for _ in 0..resources.ranks {
            let arguments = (settings, resources.pages, &facts.kv_groups);
            let driver = class.call(|py| class.definition.factory.call1(py, arguments));
            if let Err(explanation) = &driver {
                failure = Some(explanation.clone());
            }
            ranks.push(DrivenRank {
                driver: driver.ok(),
                arrivals: Vec::new(),
                aborts: Vec::new(),
                open_requests: 0,
                state: DriverState {
                    has_work: false,
                    free_pages: total_pages,
                },
            });
        }
        Self {
            class: class.clone(),
            model,
            max_model_len: facts.max_model_len,
            is_async: facts.overlap,
            total_pages,
            ranks,
            open: BTreeMap::new(),
            reports_pages: false,
            failure,
        }
    }

    /// Does `call` on a rank's driver. It is `None` if that raises, or anything has before.
    fn call<T>(
        &mut self,
        rank: usize,
        call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>,
    ) -> Option<T> {
        if self.failure.is_some() {
            return None;
        }
        let driver = self.ranks[rank].driver.as_ref()?;
        match self.class.call(|py| call(driver.bind(py))) {
            Ok(value) => Some(value),
            Err(explanation) => {
                self.failure = Some(explanation);
                None
            }
        }
    }

    fn close(&mut self, id: RequestId) -> Option<WorkerRequest> {
        let request = self.open.remove(&id)?;
        self.ranks[request.rank].open_requests -= 1;
        Some(request)
    }

    /// Turns a rank's batch into its output.
    fn fill_output(&mut self, batch: DriverBatch, pass: &mut Pass, output: &mut SchedulerOutput) {
        for &id in &batch.finished {
            // It is still open only if the scheduler ended it of its own accord.
            if let Some(request) = self.close(id) {
                pass.dropped.push((request.slot, Outcome::Dropped));
            }
        }
        for entry in batch.entries {
            let Some(request) = self.open.get_mut(&entry.id) else {
                pass.fault.get_or_insert(Fault {
                    invariant: Invariant::LiveRequest,
                    explanation: format!("request {} is scheduled after it has ended", entry.id),
                });
                return;
            };
            output.scheduled.push(request.schedule(&entry));
            if self.reports_pages {
                output.page_ids.push(entry.new_pages);
            }
        }
        output.load = SchedulerLoad {
            running: batch.running,
            waiting: batch.waiting,
            free_pages: batch.state.free_pages,
            total_pages: self.total_pages,
            pages_aside: 0,
        };
        output.total_num_scheduled_tokens = batch.total_tokens;
        output.finished_req_ids = batch.finished;
        output.preempted_req_ids = batch.preempted;
        output.async_scheduling = self.is_async;
    }

    /// Samples each request whose prefill `output` completes, or that decodes in it.
    fn sample(&mut self, output: &SchedulerOutput, sampler: &mut Sampler<'_>) -> Vec<DriverSample> {
        let mut samples = Vec::new();
        for entry in output.scheduled.iter().filter(|entry| entry.samples) {
            let Some(request) = self.open.get_mut(&entry.id) else {
                continue;
            };
            let sample = sampler.sample(entry);
            request.known_tokens += sample.tokens;
            let outcome = if request.known_tokens == request.token_limit {
                Outcome::Length
            } else {
                Outcome::Stop
            };
            samples.push(DriverSample {
                id: entry.id,
                tokens: sample.tokens,
                stops: sample.ends && outcome == Outcome::Stop,
            });
            if sample.ends {
                self.close(entry.id);
                sampler.finish(entry.slot, outcome);
            }
        }
        samples
    }
}

impl WorkerRequest {
    /// Its part in a batch. The phase of its next part follows from it.
    fn schedule(&mut self, entry: &DriverEntry) -> Scheduled {
        let samples = entry.computed_tokens.saturating_add(entry.tokens) >= self.known_tokens;
        let phase = if entry.is_admitted {
            self.phase_if_admitted
        } else {
            self.phase_if_running
        };
        self.phase_if_admitted = Phase::Resumed;
        self.phase_if_running = if samples { Phase::Decode } else { Phase::Chunk };
        Scheduled {
            id: entry.id,
            slot: self.slot,
            num_computed_tokens: entry.computed_tokens,
            tokens: entry.tokens,
            drafts: entry.draft_tokens,
            phase,
            samples,
            epoch: 0,
        }
    }
}

impl Scheduler for RealVllmScheduler {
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
        if request.received_tokens > 0 {
            let explanation = "a real scheduler cannot take KV cache from prefill replicas";
            self.failure.get_or_insert(explanation.to_owned());
        }
        let least_loaded = (0..self.ranks.len())
            .min_by_key(|&rank| self.ranks[rank].open_requests)
            .unwrap_or(0);
        let declared_tokens = request.prompt_len.saturating_add(request.max_tokens);
        let opened = WorkerRequest {
            slot: request.slot,
            rank: least_loaded,
            known_tokens: request.prompt_len,
            token_limit: declared_tokens.min(self.max_model_len),
            phase_if_admitted: Phase::New,
            phase_if_running: Phase::Chunk,
        };
        self.open.insert(request.id, opened);
        let rank = &mut self.ranks[least_loaded];
        rank.open_requests += 1;
        rank.state.has_work = true;
        rank.arrivals.push(DriverArrival::new(request));
    }

    fn abort(&mut self, slot: Slot) {
        let Some((&id, _)) = self.open.iter().find(|(_, request)| request.slot == slot) else {
            return;
        };
        if let Some(request) = self.close(id) {
            let rank = &mut self.ranks[request.rank];
            rank.aborts.push(id);
            rank.state.has_work = true;
        }
    }

    fn has_work(&self) -> bool {
        self.failure.is_some() || self.ranks.iter().any(|rank| rank.state.has_work)
    }

    fn schedule(&mut self, pass: &mut Pass, outputs: &mut [SchedulerOutput]) {
        for (index, output) in outputs.iter_mut().enumerate() {
            let arrivals = take(&mut self.ranks[index].arrivals);
            let aborts = take(&mut self.ranks[index].aborts);
            let arguments = (pass.now.as_secs(), arrivals, aborts);
            let batch = self.call(index, |driver| {
                let batch = driver.call_method1("schedule", arguments)?;
                batch.extract::<DriverBatch>()
            });
            let Some(batch) = batch else {
                break;
            };
            self.ranks[index].state = batch.state;
            self.fill_output(batch, pass, output);
        }
        if let Some(explanation) = self.failure.clone() {
            pass.fault = Some(Fault {
                invariant: Invariant::NoDeadlock,
                explanation,
            });
        }
        let any_rank_runs = outputs.iter().any(|output| !output.scheduled.is_empty());
        for output in outputs {
            output.dummy = any_rank_runs && output.scheduled.is_empty();
        }
    }

    fn update(&mut self, outputs: &[SchedulerOutput], sampler: &mut Sampler<'_>) {
        for (index, output) in outputs.iter().enumerate() {
            sampler.set_rank(index as u32);
            let samples = self.sample(output, sampler);
            let arguments = (sampler.now().as_secs(), samples);
            let state = self.call(index, |driver| {
                driver.call_method1("update", arguments)?.extract()
            });
            if let Some(state) = state {
                self.ranks[index].state = state;
            }
        }
    }

    fn free_pages(&self, rank: usize) -> u32 {
        self.ranks[rank].state.free_pages
    }
}
