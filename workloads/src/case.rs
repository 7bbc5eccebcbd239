//! A case: scheduler settings and requests that arrive at numbered steps.

use std::path::Path;

use dryserve_sim::{Class, Clock, MAX_TOKENS, Nanos, Request, Script, Text, Workload};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Error;

/// The version of the case format that is written, and the newest that is read.
const FORMAT: u32 = 1;
const MAX_CASE_MIB: u64 = 256;

/// What `dryserve replay` runs, and what `dryserve check` saves. `docs/cases.md` has the format.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Case {
    /// The version of the format.
    #[serde(default = "first_format")]
    pub format: u32,
    /// What `replay` calls it. It may be empty.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
    /// The events that it is meant to show.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub exercises: Vec<String>,
    /// The policy that it was found with.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub policy: Option<String>,
    /// The scheduler's settings, as some engine spells them.
    pub config: Map<String, Value>,
    /// The requests, with ids 0, 1, 2 and so on.
    pub requests: Vec<CaseRequest>,
}

fn first_format() -> u32 {
    1
}

/// One request of a [`Case`].
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CaseRequest {
    /// Its place in the list.
    pub id: u32,
    /// The step at whose start it arrives.
    pub arrival_step: u32,
    /// The sum of the lengths in `prompt`.
    pub prompt_len: u32,
    /// Its prompt, as (segment, length). The output of request `i` is segment `-1 - i`.
    pub prompt: Vec<(i64, u32)>,
    /// The output tokens after which it stops.
    pub output_len: u32,
    /// The limit on output tokens that it declares, which is all that a policy sees.
    pub max_tokens: u32,
    /// Lower is more urgent.
    #[serde(default)]
    pub priority: i32,
    /// Who pays for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tenant: Option<u16>,
    /// The time to first token that it should meet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ttft_target_ms: Option<u32>,
    /// The time per output token that it should meet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tpot_target_ms: Option<u32>,
    /// The step at whose start it is aborted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub abort_step: Option<u32>,
    /// The speculative draft tokens that are accepted at each verification, as a cycle.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub accepted: Vec<u32>,
}

/// What the requests of one [`Class`] have in common.
#[derive(PartialEq, Eq, Hash)]
struct ClassKey {
    priority: i32,
    tenant: u16,
    ttft_target_ms: Option<u32>,
    tpot_target_ms: Option<u32>,
}

impl ClassKey {
    fn of(request: &CaseRequest) -> Self {
        Self {
            priority: request.priority,
            tenant: request.tenant.unwrap_or(0),
            ttft_target_ms: request.ttft_target_ms,
            tpot_target_ms: request.tpot_target_ms,
        }
    }

    fn class(&self) -> Class {
        let target = |ms: u32| Nanos::from_millis(ms.into());
        Class {
            priority: self.priority,
            tenant: self.tenant,
            ttft_target: self.ttft_target_ms.map(target),
            tpot_target: self.tpot_target_ms.map(target),
            ..Class::default()
        }
    }
}

impl Case {
    /// A case in the current format.
    pub fn new(config: Map<String, Value>, requests: Vec<CaseRequest>) -> Self {
        Self {
            format: FORMAT,
            name: String::new(),
            exercises: Vec::new(),
            policy: None,
            config,
            requests,
        }
    }

    /// Reads a case file, plain or gzipped.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let case: Self = dryserve_files::read_json(path, MAX_CASE_MIB).map_err(|error| {
            if error.raw_os_error().is_some() {
                Error::file(path, error)
            } else {
                Error::file(path, format!("this is not a case: {error}"))
            }
        })?;
        case.check().map_err(|problem| Error::file(path, problem))?;
        Ok(case)
    }

    /// Its requests, timed by [`Clock::Steps`].
    pub fn workload(&self) -> Workload {
        let mut workload = Workload {
            classes: Vec::new(),
            ..Workload::default()
        };
        // The same label after the same text is the same segment.
        let mut segments = FxHashMap::default();
        let mut classes = FxHashMap::default();
        for request in &self.requests {
            let mut segment_after = |text: Text, label: i64| {
                let entry = segments.entry((text, label));
                *entry.or_insert_with(|| workload.corpus.append(text, 1).segment())
            };
            let mut prompt = Text::EMPTY;
            for &(label, tokens) in &request.prompt {
                if tokens > 0 {
                    prompt = Text::new(segment_after(prompt, label), prompt.tokens() + tokens);
                }
            }
            let answer = segment_after(prompt, -1 - i64::from(request.id));
            let class = *classes
                .entry(ClassKey::of(request))
                .or_insert_with_key(|key| {
                    workload.classes.push(key.class());
                    (workload.classes.len() - 1) as u16
                });
            workload.requests.push(Request {
                arrival: Clock::STEP * request.arrival_step.into(),
                prompt_len: request.prompt_len,
                output_len: request.output_len,
                max_tokens: request.max_tokens,
                max_tokens_is_assumed: false,
                answer,
                session: 0,
                class,
                follow_up: false,
            });
            let abort_at = request.abort_step.map(|step| Clock::STEP * step.into());
            workload.scripts.insert(
                request.id,
                Script {
                    abort_at,
                    accepted: request.accepted.clone(),
                },
            );
        }
        if workload.classes.is_empty() {
            workload.classes.push(Class::default());
        }
        workload
    }

    fn check(&self) -> Result<(), String> {
        if self.format > FORMAT {
            return Err(format!(
                "it has format {}, which needs a newer dryserve",
                self.format
            ));
        }
        let classes: FxHashSet<_> = self.requests.iter().map(ClassKey::of).collect();
        if classes.len() > usize::from(u16::MAX) {
            return Err(format!(
                "it has more than {} combinations of priority, tenant and targets",
                u16::MAX
            ));
        }
        for (index, request) in self.requests.iter().enumerate() {
            request
                .check(index)
                .map_err(|problem| format!("request {index} {problem}"))?;
        }
        Ok(())
    }
}

impl CaseRequest {
    fn check(&self, index: usize) -> Result<(), String> {
        if self.id as usize != index {
            return Err(format!(
                "has id {}; number the requests 0, 1, 2 and so on",
                self.id
            ));
        }
        let length: u64 = self
            .prompt
            .iter()
            .map(|&(_, tokens)| u64::from(tokens))
            .sum();
        if length != u64::from(self.prompt_len) {
            return Err(format!(
                "has prompt_len {}, but its segments add up to {length}",
                self.prompt_len
            ));
        }
        if !(1..=self.max_tokens).contains(&self.output_len) {
            return Err("needs an output_len from 1 to its max_tokens".to_owned());
        }
        if self.prompt_len.max(self.max_tokens) > MAX_TOKENS {
            return Err(format!("is over the limit of {MAX_TOKENS} tokens"));
        }
        Ok(())
    }
}
