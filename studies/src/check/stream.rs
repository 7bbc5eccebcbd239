//! Reading a recorded stream, in either format, as the passes of a loop.

use std::io::{BufRead, Read};
use std::path::Path;

use dryserve_sim::{
    Fault, Invariant, KvCopy, Load, Phase, Remap, Scheduled, SchedulerOutput, Slot,
};
use serde::Deserialize;
use serde_json::Value;

use super::esurge::Translator;
use crate::Error;
use crate::case::Line;

const MAX_LINE_BYTES: u64 = 256 << 20;
const MAX_RANKS: u32 = 1024;

/// One line of a stream: a recording's line, and what only eSurge's shape has.
#[derive(Debug, Default)]
pub struct Entry {
    pub line: Line,
    pub replica: u32,
    pub derived: Option<Derived>,
}

#[derive(Debug, Default)]
pub struct Derived {
    pub total: u32,
    pub common_prefix_pages: Vec<u32>,
    pub bucket: Option<u32>,
    pub remapped: Vec<Remap>,
    pub copies: Vec<KvCopy>,
    /// The prompt length of each new request.
    pub prompts: Vec<(u32, u32)>,
}

/// The passes of a stream: for each, its lines by rank.
pub struct Stream<'a, R> {
    path: &'a Path,
    reader: R,
    text: String,
    line_number: usize,
    translator: Translator,
    ahead: Option<Entry>,
}

impl<'a, R: BufRead> Stream<'a, R> {
    pub fn new(path: &'a Path, reader: R) -> Self {
        Self {
            path,
            reader,
            text: String::new(),
            line_number: 0,
            translator: Translator::default(),
            ahead: None,
        }
    }

    /// The names that an eSurge stream gave its requests, by the numbers that they have here.
    pub fn names(&self) -> &[String] {
        self.translator.names()
    }

    pub fn next_pass(&mut self) -> Result<Option<Vec<Entry>>, Error> {
        let mut pass: Vec<Entry> = self.ahead.take().into_iter().collect();
        while let Some(entry) = self.next_entry()? {
            match pass
                .last()
                .map(|last| (last.line.step, entry.line.rank > last.line.rank))
            {
                None => pass.push(entry),
                Some((step, true)) if step == entry.line.step => pass.push(entry),
                Some((step, _)) if step < entry.line.step => {
                    self.ahead = Some(entry);
                    break;
                }
                Some((step, _)) => {
                    return Err(self.error(format!(
                        "step {} comes after step {step}; put the lines in order",
                        entry.line.step
                    )));
                }
            }
        }
        Ok(Some(pass).filter(|pass| !pass.is_empty()))
    }

    fn next_entry(&mut self) -> Result<Option<Entry>, Error> {
        self.text.clear();
        while self.text.trim().is_empty() {
            self.text.clear();
            self.line_number += 1;
            match self
                .reader
                .by_ref()
                .take(MAX_LINE_BYTES)
                .read_line(&mut self.text)
            {
                Ok(0) => return Ok(None),
                Ok(_) => {}
                Err(error) => return Err(self.error(error.to_string())),
            }
        }
        let entry = serde_json::from_str::<Value>(&self.text).and_then(|value| {
            match value.get("num_scheduled_tokens") {
                Some(_) => self.translator.translate(&value),
                None => Line::deserialize(&value).map(|line| Entry {
                    line,
                    ..Entry::default()
                }),
            }
        });
        let entry = entry.map_err(|error| {
            self.error(format!(
                "this is neither a recorded step nor eSurge's JSON ({error}); each line is one step"
            ))
        })?;
        if entry.line.rank >= Some(MAX_RANKS)
            || entry.replica >= dryserve_sim::MAX_REPLICAS
            || entry.line.step > u32::MAX.into()
        {
            return Err(self.error("the step, the rank or the replica is out of range".to_owned()));
        }
        Ok(Some(entry))
    }

    fn error(&self, problem: String) -> Error {
        Error::at(self.path, self.line_number, problem)
    }
}

impl Entry {
    /// Whether the scheduler ran, or the step only applied a result.
    pub fn is_scheduling(&self) -> bool {
        let line = &self.line;
        line.free.is_some()
            || line.free_end.is_none()
            || line.scheduled.len() + line.finished.len() + line.preempted.len() > 0
    }

    /// The output that the line describes, in a pool of `total_pages`.
    pub fn output(&self, total_pages: u32) -> Result<SchedulerOutput, Fault> {
        let line = &self.line;
        let new = line
            .new
            .iter()
            .map(|(id, computed, pages)| (*id, (*computed, pages, Phase::New)));
        let cached = line.cached.iter().map(|(id, computed, pages, resumed)| {
            (
                *id,
                (
                    *computed,
                    pages,
                    if *resumed {
                        Phase::Resumed
                    } else {
                        Phase::Decode
                    },
                ),
            )
        });
        let fault = |invariant, id: u32, what: &str| Fault {
            invariant,
            explanation: format!("request {id} {what}"),
        };
        let mut details = std::collections::BTreeMap::new();
        for (id, detail) in new.chain(cached) {
            details.insert(id, detail).map_or(Ok(()), |_| {
                Err(fault(
                    Invariant::OneEntry,
                    id,
                    "is described twice in one batch",
                ))
            })?;
        }
        let mut output = SchedulerOutput {
            finished_req_ids: line.finished.clone(),
            preempted_req_ids: line.preempted.clone(),
            dummy: line.dummy,
            load: Load {
                free_pages: line.free.unwrap_or(0),
                total_pages,
                ..Load::default()
            },
            ..SchedulerOutput::default()
        };
        let drafts: std::collections::BTreeMap<_, _> = line.spec.iter().copied().collect();
        for &(id, tokens) in &line.scheduled {
            let &(num_computed_tokens, pages, phase) = details.get(&id).ok_or_else(|| {
                fault(
                    Invariant::NewOnce,
                    id,
                    "is scheduled, but is neither new nor cached",
                )
            })?;
            let drafts = drafts.get(&id).copied().unwrap_or(0);
            let phase = if phase == Phase::Decode && tokens > 1 + u32::from(drafts) {
                Phase::Chunk
            } else {
                phase
            };
            output.scheduled.push(Scheduled {
                id,
                slot: Slot(0),
                num_computed_tokens,
                tokens,
                drafts,
                phase,
                samples: false,
                epoch: 0,
            });
            output.page_ids.push(pages.clone().unwrap_or_default());
            output.total_num_scheduled_tokens =
                output.total_num_scheduled_tokens.saturating_add(tokens);
        }
        let scheduled: std::collections::BTreeSet<_> =
            line.scheduled.iter().map(|&(id, _)| id).collect();
        if let Some(&id) = details.keys().find(|id| !scheduled.contains(id)) {
            return Err(fault(
                Invariant::NoZeroTokens,
                id,
                "is in the batch, but is given no tokens",
            ));
        }
        if let Some(&id) = drafts.keys().find(|id| !scheduled.contains(id)) {
            return Err(fault(
                Invariant::Drafts,
                id,
                "has drafts, but is not in the batch",
            ));
        }
        if let Some(derived) = &self.derived {
            output.copies.clone_from(&derived.copies);
            (output.total_num_scheduled_tokens, output.suggested_bucket) =
                (derived.total, derived.bucket);
            (output.num_common_prefix_pages, output.remapped) = (
                derived.common_prefix_pages.clone(),
                derived.remapped.clone(),
            );
        }
        Ok(output)
    }
}
