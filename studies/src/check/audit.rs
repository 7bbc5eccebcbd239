//! Checks the steps that a real engine recorded against the invariants.

use std::path::PathBuf;

use dryserve_policies::{EngineOptions, PolicySpec, Registry};
use dryserve_sim::check::{Checker, Contract, Evidence, Promise};
use dryserve_sim::{Invariant, Nanos, Workload};

use super::player::StreamPlayer;
use super::report::CheckReport;
use super::stream::StepReader;
use super::stream_line::StreamLine;
use super::violation::Violation;
use crate::Error;
use crate::case::{Case, Replay};

/// The steps that are read first, to see what a stream has in it.
const PREVIEW_STEPS: usize = 200;

/// An audit of the steps that an engine recorded.
#[derive(Debug, Clone, Default)]
pub struct Audit {
    /// JSON lines, as `replay` prints them or in eSurge's shape.
    pub steps: PathBuf,
    /// The case that they were recorded from. It gives the limits, the requests and their prompts.
    pub case: Option<Case>,
    /// The policy whose promises apply, and which reads the case's settings.
    pub policy: Option<PolicySpec>,
    /// The engine's limits, where no case gives them.
    pub flags: EngineOptions,
    /// The sliding window of each KV cache group, where no case gives them.
    pub kv_groups: Vec<Option<u32>>,
    /// Further promises to hold it to.
    pub promises: Vec<Promise>,
}

impl Audit {
    /// Reads the stream up to its first violation.
    pub fn run(&self, registry: &Registry) -> Result<CheckReport, Error> {
        let mut reader = StepReader::new(&self.steps, crate::input::open(&self.steps)?);
        let mut preview_steps = Vec::new();
        while preview_steps.len() < PREVIEW_STEPS
            && let Some(lines) = reader.next_step()?
        {
            preview_steps.push(lines);
        }
        let preview: Vec<&StreamLine> = preview_steps.iter().flatten().collect();
        let schedules_nothing = preview
            .iter()
            .all(|line| line.recorded.scheduled.is_empty());
        if self.case.is_none() && schedules_nothing {
            let problem = "no step at its start schedules anything, so there is nothing to audit";
            return Err(Error::file(&self.steps, problem));
        }
        let is_esurge = preview.iter().any(|line| line.esurge.is_some());
        let replay = self.replay(is_esurge, registry)?;
        let evidence = Evidence {
            requests: replay.is_some(),
            outputs: !is_esurge,
            page_ids: has_block_ids(&preview),
            free_pages: replay.is_some() && preview.iter().any(|line| line.recorded.free.is_some()),
            derived: is_esurge,
        };
        let contract = self.contract(replay.as_ref(), &preview);

        let mut report = CheckReport::new(self.steps.display().to_string());
        report.cases = 1;
        for &invariant in Invariant::ALL {
            if let Some(reason) = contract.blind_spot(invariant, evidence) {
                report.unchecked.entry(reason).or_default().push(invariant);
            }
        }

        let no_requests = Workload::default();
        let workload = match &replay {
            Some(replay) => &replay.workload,
            None => &no_requests,
        };
        let checker = Checker::new(contract, &workload.corpus, evidence);
        let mut player = StreamPlayer::new(checker, workload, replay.as_ref());
        let mut preview_steps = preview_steps.into_iter();
        let mut outcome = Ok(());
        while outcome.is_ok() && player.checker.violation().is_none() {
            let next_step = match preview_steps.next() {
                Some(lines) => Some(lines),
                None => reader.next_step()?,
            };
            let Some(lines) = next_step else { break };
            outcome = player.play(&lines);
        }
        player.send_client_events_until(Nanos::NEVER);

        report.count_events(&player.checker.coverage());
        if let Err(mut error) = player.checker.conclude(outcome) {
            error.fault.explanation = with_names(&error.fault.explanation, reader.request_names());
            report.violation = Some(Violation::new(error, None, player.recent_lines.into()));
        }
        Ok(report)
    }

    /// The case with its policy, if there is a case.
    fn replay(&self, is_esurge: bool, registry: &Registry) -> Result<Option<Replay>, Error> {
        let Some(case) = &self.case else {
            if self.policy.is_some() {
                let problem = "--policy reads a case's settings; give --case too, or the limits as \
                               flags such as --max-num-seqs";
                return Err(Error::Input(problem.to_owned()));
            }
            return Ok(None);
        };
        if is_esurge {
            let problem = "eSurge's JSON has no step numbers to match a case's; leave out --case";
            return Err(Error::file(&self.steps, problem));
        }
        let policy = match &self.policy {
            Some(policy) => policy.clone(),
            None => Replay::policy_of(case)?,
        };
        Ok(Some(Replay::new(case, &policy, &self.flags, registry)?))
    }

    /// The limits and the promises that the stream is held to.
    fn contract(&self, replay: Option<&Replay>, preview: &[&StreamLine]) -> Contract {
        let mut contract = match replay {
            Some(replay) => replay.configured.blueprint.contract.clone(),
            None => self.contract_from_flags(preview),
        };
        if self.policy.is_none() {
            contract.promises.clear();
        }
        contract.promises.extend(&self.promises);
        contract
    }

    fn contract_from_flags(&self, preview: &[&StreamLine]) -> Contract {
        let block_size = match self.flags.block_size {
            Some(size) => Some(size.max(1)),
            None => infer_block_size(preview, self.kv_groups.len()),
        };
        let mut contract = Contract {
            token_budget: self.flags.max_num_batched_tokens,
            max_num_seqs: self.flags.max_num_seqs,
            max_model_len: self.flags.max_model_len,
            page_size: block_size,
            kv_groups: self.kv_groups.clone(),
            recomputes: recomputes_every_step(preview),
            ..Contract::default()
        };
        if let Some(max_num_seqs) = self.flags.max_num_seqs {
            contract.row_buckets = dryserve_policies::esurge_buckets(max_num_seqs);
        }
        contract
    }
}

fn has_block_ids(preview: &[&StreamLine]) -> bool {
    let mut admitted = preview.iter().flat_map(|line| &line.recorded.new);
    admitted.any(|request| {
        request
            .block_ids
            .as_ref()
            .is_some_and(|groups| !groups.is_empty())
    })
}

/// Whether the engine keeps no KV cache: a running request starts from token 0 again.
fn recomputes_every_step(preview: &[&StreamLine]) -> bool {
    let mut known = preview.iter().flat_map(|line| &line.recorded.cached);
    let first_running = known.find(|request| !request.resumed);
    first_running.is_some_and(|request| request.num_computed_tokens == 0)
}

/// The power of two that explains the block tables of most admissions in an eSurge stream, if one
/// alone does. With several KV cache groups, their windows must be known too.
fn infer_block_size(preview: &[&StreamLine], known_groups: usize) -> Option<u32> {
    struct TableSize {
        tokens: u32,
        blocks: u32,
    }
    let mut tables = Vec::new();
    for line in preview.iter().filter(|line| line.esurge.is_some()) {
        for request in &line.recorded.new {
            let groups = request.block_ids.as_ref()?;
            if groups.len() != known_groups.max(1) {
                return None;
            }
            let new_tokens = line.recorded.scheduled_tokens(request.id)?;
            tables.push(TableSize {
                tokens: request.num_computed_tokens.saturating_add(new_tokens),
                blocks: groups[0].len() as u32,
            });
        }
    }
    let mut sizes = Vec::new();
    for power in 0..=16 {
        let size = 1 << power;
        let explained = tables
            .iter()
            .filter(|table| table.tokens.div_ceil(size) == table.blocks);
        if 2 * explained.count() > tables.len() {
            sizes.push(size);
        }
    }
    match sizes[..] {
        [size] => Some(size),
        _ => None,
    }
}

/// Puts a stream's own name after each request's id, where the two differ.
fn with_names(explanation: &str, names: &[String]) -> String {
    let mut parts = explanation.split("request ");
    let mut text = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let digits = part.bytes().take_while(u8::is_ascii_digit).count();
        let (id, rest) = part.split_at(digits);
        text += &format!("request {id}");
        if let Ok(index) = id.parse::<usize>()
            && let Some(name) = names.get(index)
            && name != id
        {
            text += &format!(" ({name:?})");
        }
        text += rest;
    }
    text
}
