//! Holding a recorded stream to the invariants.

use std::collections::{HashMap, VecDeque};
use std::path::PathBuf;

use dryserve_policies::{EngineOptions, PolicySpec, Registry};
use dryserve_sim::check::{Checker, Contract, Evidence, Promise};
use dryserve_sim::{
    Arrival, Clock, Emitted, Fault, Invariant, Launch, Nanos, Observer, Outcome, Record, RequestId,
    RunError, StepTime, Update, Workload,
};

use super::report::{LAST_STEPS, Report, Violation};
use super::stream::{Entry, Stream};
use crate::Error;
use crate::case::{Case, Line, Replay};

/// The passes that are read first, to see what a stream has in it.
const PREVIEW: usize = 200;

/// An audit of the steps that an engine recorded.
#[derive(Debug, Clone, Default)]
pub struct Audit {
    /// JSON lines, as `replay` prints them or in eSurge's shape.
    pub steps: PathBuf,
    /// The case that they were recorded from. It gives the limits, the requests and their text.
    pub case: Option<Case>,
    /// The policy whose promises apply, and which reads the case's settings.
    pub policy: Option<PolicySpec>,
    /// The engine's limits, where no case gives them.
    pub flags: EngineOptions,
    /// The sliding window of each KV group, where no case gives them.
    pub kv_groups: Vec<Option<u32>>,
    /// Further promises to hold it to.
    pub promises: Vec<Promise>,
}

impl Audit {
    /// Reads the stream up to its first violation.
    pub fn run(&self, registry: &Registry) -> Result<Report, Error> {
        let mut stream = Stream::new(&self.steps, crate::input::open(&self.steps)?);
        let preview: Vec<_> = std::iter::from_fn(|| stream.next_pass().transpose())
            .take(PREVIEW)
            .collect::<Result<_, _>>()?;
        let entries = || preview.iter().flatten();
        if self.case.is_none() && entries().all(|entry| entry.line.scheduled.is_empty()) {
            return Err(Error::file(
                &self.steps,
                "no step at its start schedules anything, so there is nothing to audit",
            ));
        }
        let derived = entries().any(|entry| entry.derived.is_some());
        let replay = self.replay(derived, registry)?;
        let evidence = Evidence {
            requests: replay.is_some(),
            outputs: !derived,
            page_ids: entries()
                .flat_map(|entry| &entry.line.new)
                .any(|(_, _, pages)| pages.as_ref().is_some_and(|groups| !groups.is_empty())),
            free_pages: replay.is_some() && entries().any(|entry| entry.line.free.is_some()),
            derived,
        };
        let contract = self.contract(replay.as_ref(), &preview);
        let mut report = Report {
            cases: 1,
            ..Report::new(self.steps.display().to_string())
        };
        for &invariant in Invariant::ALL {
            contract
                .blind_spot(invariant, evidence)
                .into_iter()
                .for_each(|reason| report.unchecked.entry(reason).or_default().push(invariant));
        }
        let no_requests = Workload::default();
        let workload = replay
            .as_ref()
            .map_or(&no_requests, |replay| &replay.workload);
        let mut player = Player::new(
            Checker::new(contract, &workload.corpus, evidence),
            workload,
            replay.as_ref(),
        );
        let (mut preview, mut outcome) = (preview.into_iter(), Ok(()));
        while outcome.is_ok() && player.checker.violation().is_none() {
            let Some(pass) = preview
                .next()
                .map_or_else(|| stream.next_pass(), |pass| Ok(Some(pass)))?
            else {
                break;
            };
            outcome = player.play(pass);
        }
        player.deliver(Nanos::NEVER);
        report.count(&player.checker.coverage());
        report.violation = player.checker.conclude(outcome).err().map(|mut error| {
            error.fault.explanation = with_names(&error.fault.explanation, stream.names());
            Violation::new(error, None, player.recent.into())
        });
        Ok(report)
    }

    fn replay(&self, is_esurge: bool, registry: &Registry) -> Result<Option<Replay>, Error> {
        let Some(case) = &self.case else {
            let advice = "--policy reads a case's settings; give --case too, or the limits as flags such as --max-num-seqs";
            return if self.policy.is_some() {
                Err(Error::Input(advice.to_owned()))
            } else {
                Ok(None)
            };
        };
        if is_esurge {
            return Err(Error::file(
                &self.steps,
                "eSurge's JSON has no step numbers to match a case's; leave out --case",
            ));
        }
        let policy = self
            .policy
            .clone()
            .map_or_else(|| Replay::policy_of(case), Ok)?;
        Replay::new(case, &policy, &self.flags, registry).map(Some)
    }

    fn contract(&self, replay: Option<&Replay>, preview: &[Vec<Entry>]) -> Contract {
        let mut contract = replay
            .map(|replay| replay.configured.blueprint.contract.clone())
            .unwrap_or_else(|| Contract {
                token_budget: self.flags.max_num_batched_tokens,
                max_num_seqs: self.flags.max_num_seqs,
                max_model_len: self.flags.max_model_len,
                page_size: self
                    .flags
                    .block_size
                    .map(|size| size.max(1))
                    .or_else(|| infer_page_size(preview, self.kv_groups.len())),
                kv_groups: self.kv_groups.clone(),
                recomputes: preview
                    .iter()
                    .flatten()
                    .flat_map(|entry| &entry.line.cached)
                    .find(|cached| !cached.3)
                    .is_some_and(|cached| cached.1 == 0),
                ..Contract::default()
            });
        if let (None, Some(seqs)) = (replay, self.flags.max_num_seqs) {
            contract.row_buckets = dryserve_policies::esurge_buckets(seqs);
        }
        contract.promises.retain(|_| self.policy.is_some());
        contract.promises.extend(&self.promises);
        contract
    }
}

/// The power of two that explains the tables of most admissions in an eSurge stream, if one alone
/// does. With several groups, their windows must be known too.
fn infer_page_size(preview: &[Vec<Entry>], known_groups: usize) -> Option<u32> {
    let mut tables = Vec::new();
    for line in preview
        .iter()
        .flatten()
        .filter(|entry| entry.derived.is_some())
        .map(|entry| &entry.line)
    {
        for (id, computed, groups) in &line.new {
            let groups = groups
                .as_ref()
                .filter(|groups| groups.len() == known_groups.max(1))?;
            let (_, tokens) = line.scheduled.iter().find(|(other, _)| other == id)?;
            tables.push((computed.saturating_add(*tokens), groups[0].len() as u32));
        }
    }
    let fits = |size: &u32| {
        2 * tables
            .iter()
            .filter(|(end, pages)| end.div_ceil(*size) == *pages)
            .count()
            > tables.len()
    };
    let sizes: Vec<_> = (0..=16).map(|bits| 1 << bits).filter(fits).collect();
    sizes.first().copied().filter(|_| sizes.len() == 1)
}

/// Puts a stream's own name after each request's number, where the two differ.
fn with_names(explanation: &str, names: &[String]) -> String {
    let mut parts = explanation.split("request ");
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |text, part| {
        let (number, rest) = part.split_at(
            part.find(|c: char| !c.is_ascii_digit())
                .unwrap_or(part.len()),
        );
        match number
            .parse()
            .ok()
            .and_then(|index: usize| names.get(index))
            .filter(|name| *name != number)
        {
            Some(name) => format!("{text}request {number} ({name:?}){rest}"),
            None => format!("{text}request {part}"),
        }
    })
}

/// Shows a checker the events that a stream implies.
struct Player<'a> {
    checker: Checker<'a>,
    workload: &'a Workload,
    /// Arrivals (`false`) and aborts (`true`) still to come, the latest first.
    inputs: Vec<(Nanos, bool, RequestId)>,
    /// Requests that the policy itself turns away, so that a stream need not serve them, and
    /// whether the stream has shown each yet.
    refused: HashMap<RequestId, bool>,
    pool: u32,
    depth: usize,
    in_flight: usize,
    next_step: u64,
    /// From eSurge's JSON: the prompt of each request that is still in its first prefill.
    prompts: HashMap<RequestId, u32>,
    recent: VecDeque<Line>,
}

impl<'a> Player<'a> {
    fn new(checker: Checker<'a>, workload: &'a Workload, replay: Option<&Replay>) -> Self {
        let records = replay
            .and_then(|replay| replay.run(&mut []).ok())
            .map_or(Vec::new(), |result| result.records);
        let abort_at = |id: RequestId| workload.scripts.get(&id).and_then(|script| script.abort_at);
        let refused = (0..).zip(records).filter(|(id, record)| {
            !record.outcome.is_completed()
                && abort_at(*id)
                    .is_none_or(|at| at > record.end || record.outcome != Outcome::Abort)
        });
        let refused: HashMap<_, _> = refused.map(|(id, _)| (id, false)).collect();
        let served = (0..)
            .zip(&workload.requests)
            .filter(|(id, _)| !refused.contains_key(id));
        let mut inputs: Vec<_> = served
            .flat_map(|(id, request)| {
                [
                    Some((request.arrival, false, id)),
                    abort_at(id).map(|at| (at.max(request.arrival), true, id)),
                ]
            })
            .flatten()
            .collect();
        inputs.sort_unstable_by(|a, b| b.cmp(a));
        let depth = replay.map_or(1, |replay| {
            replay.configured.blueprint.facts.batches_in_flight()
        });
        let pool = replay.map_or(0, Replay::usable_pages);
        Self {
            checker,
            workload,
            inputs,
            refused,
            pool,
            depth: depth as usize,
            in_flight: 0,
            next_step: 0,
            prompts: HashMap::new(),
            recent: VecDeque::new(),
        }
    }

    fn play(&mut self, pass: Vec<Entry>) -> Result<(), RunError> {
        let (step, replica) = (pass[0].line.step, pass[0].replica);
        if step > self.next_step && self.pool > 0 {
            // Steps with no line are idle, and nothing may be waiting in them.
            let idle = |entry: &Entry| Line {
                step: step - 1,
                rank: entry.line.rank,
                free: Some(self.pool),
                ..Line::default()
            };
            let idle: Vec<_> = pass
                .iter()
                .map(|entry| Entry {
                    line: idle(entry),
                    ..Entry::default()
                })
                .collect();
            self.next_step = step - 1;
            self.play(idle)?;
        }
        let at = Clock::STEP * step;
        self.deliver(at);
        self.recent
            .extend(pass.iter().map(|entry| entry.line.clone()));
        self.recent
            .drain(..self.recent.len().saturating_sub(LAST_STEPS));
        let schedules = pass.iter().any(Entry::is_scheduling);
        if schedules {
            let outputs = pass
                .iter()
                .map(|entry| self.read(entry, at))
                .collect::<Result<Vec<_>, _>>();
            let outputs = &outputs.map_err(|fault| RunError { replica, at, fault })?;
            self.checker.on_schedule(&Launch {
                replica,
                at,
                end: at,
                duration: Nanos::ZERO,
                time: StepTime::default(),
                outputs,
                shapes: &[],
            });
            self.in_flight += 1;
        }
        let applies = !schedules || self.in_flight >= self.depth;
        let emitted = (0..).zip(&pass).flat_map(|(rank, entry)| {
            entry.line.emitted.iter().map(move |&(id, tokens)| Emitted {
                id,
                rank,
                tokens,
                gap: None,
            })
        });
        let emitted: Vec<_> = emitted
            .filter(|_| !self.workload.requests.is_empty())
            .collect();
        if applies || !emitted.is_empty() {
            let free_pages: Vec<_> = pass
                .iter()
                .filter_map(|entry| entry.line.free_end)
                .collect();
            self.checker.on_update(&Update {
                replica,
                at,
                emitted: &emitted,
                free_pages: &free_pages,
            });
            self.in_flight = self.in_flight.saturating_sub(1);
        }
        self.next_step = step + 1;
        Ok(())
    }

    /// A line's output, after the checks and events that only a stream needs.
    fn read(&mut self, entry: &Entry, at: Nanos) -> Result<dryserve_sim::SchedulerOutput, Fault> {
        let output = entry.output(self.pool)?;
        for &id in entry
            .line
            .new
            .iter()
            .map(|(id, ..)| id)
            .chain(&entry.line.finished)
        {
            if let Some(arrived) = self.refused.get_mut(&id) {
                if !std::mem::replace(arrived, true) {
                    self.input(at, false, id);
                }
                if entry.line.finished.contains(&id) {
                    self.input(at, true, id);
                }
            }
        }
        self.prompts.extend(
            entry
                .derived
                .iter()
                .flat_map(|derived| derived.prompts.iter().copied()),
        );
        for scheduled in &output.scheduled {
            let end = scheduled
                .num_computed_tokens
                .saturating_add(scheduled.tokens)
                .saturating_sub(scheduled.drafts.into());
            let Some(prompt) = self.prompts.remove(&scheduled.id) else {
                continue;
            };
            if end > prompt {
                let explanation = format!(
                    "request {} runs to token {end}, but its prompt has {prompt}",
                    scheduled.id
                );
                return Err(Fault {
                    invariant: Invariant::KnownTokens,
                    explanation,
                });
            }
            self.prompts
                .extend((end < prompt).then_some((scheduled.id, prompt)));
        }
        Ok(output)
    }

    /// Applies the case's arrivals and aborts up to `at`.
    fn deliver(&mut self, at: Nanos) {
        while let Some((time, aborts, id)) = self.inputs.pop_if(|(time, ..)| *time <= at) {
            self.input(time, aborts, id);
        }
    }

    fn input(&mut self, at: Nanos, aborts: bool, id: RequestId) {
        if aborts {
            self.checker.on_finish(
                id,
                &Record {
                    end: at,
                    outcome: Outcome::Abort,
                    ..Record::default()
                },
            );
        } else {
            self.checker.on_arrival(&Arrival {
                replica: 0,
                at,
                id,
                request: &self.workload.requests[id as usize],
            });
        }
    }
}
