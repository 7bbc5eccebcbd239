//! eSurge's JSON, turned into the lines of a recording.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use dryserve_sim::{KvCopy, PageId, Remap, RequestId};
use serde::Deserialize;
use serde::de::{Error as _, IgnoredAny};
use serde_json::{Map, Value};

use super::stream::{Derived, Entry};
use crate::case::Line;

#[derive(Deserialize)]
struct NewRequestData {
    req_id: String,
    prompt_token_ids: Option<Vec<IgnoredAny>>,
    prompt_token_ids_len: Option<u32>,
    page_ids: Vec<Vec<PageId>>,
    num_computed_tokens: u32,
}

#[derive(Deserialize)]
struct CachedRequestData {
    req_ids: Vec<String>,
    resumed_from_preemption: Vec<bool>,
    new_page_ids: Vec<Option<Vec<Vec<PageId>>>>,
    num_computed_tokens: Vec<u32>,
}

#[derive(Deserialize)]
struct Output {
    #[serde(default)]
    replica: u32,
    rank: Option<u32>,
    scheduled_new_reqs: Vec<NewRequestData>,
    scheduled_cached_reqs: CachedRequestData,
    num_scheduled_tokens: Map<String, Value>,
    total_num_scheduled_tokens: u32,
    #[serde(default)]
    scheduled_spec_decode_tokens: Map<String, Value>,
    #[serde(default)]
    num_common_prefix_pages: Vec<u32>,
    finished_req_ids: Vec<String>,
    preempted_req_ids: Option<Vec<String>>,
    suggested_bucket: Option<u32>,
    #[serde(default)]
    num_copied_tokens: BTreeMap<String, u32>,
    #[serde(default)]
    remapped_page_ids: Vec<(String, u32, Vec<PageId>)>,
}

/// Numbers requests and steps, and works out the preemptions that eSurge 0.2 does not list.
#[derive(Debug, Default)]
pub struct Translator {
    numbers: HashMap<String, RequestId>,
    names: Vec<String>,
    /// The step of the previous line, and its rank.
    last: Option<(u64, Option<u32>)>,
    running: BTreeSet<RequestId>,
    /// The requests that each page has gone to since it was last written.
    holders: HashMap<(u32, Option<u32>, PageId), Vec<RequestId>>,
}

impl Translator {
    pub fn names(&self) -> &[String] {
        &self.names
    }

    pub fn translate(&mut self, value: &Value) -> Result<Entry, serde_json::Error> {
        let output = Output::deserialize(value)?;
        let step = self
            .last
            .map_or(0, |(step, rank)| step + u64::from(output.rank <= rank));
        self.last = Some((step, output.rank));
        let mut line = Line {
            step,
            rank: output.rank,
            ..Line::default()
        };
        let mut derived = Derived {
            total: output.total_num_scheduled_tokens,
            common_prefix_pages: output.num_common_prefix_pages,
            bucket: output.suggested_bucket,
            remapped: output
                .remapped_page_ids
                .into_iter()
                .map(|(name, first, pages)| Remap {
                    id: self.number(&name),
                    first,
                    pages,
                })
                .collect(),
            prompts: Vec::new(),
            copies: output
                .num_copied_tokens
                .iter()
                .map(|(name, &tokens)| KvCopy {
                    id: self.number(name),
                    tokens,
                    from_host: false,
                })
                .collect(),
        };
        for new in output.scheduled_new_reqs {
            let id = self.number(&new.req_id);
            derived.prompts.extend(
                new.prompt_token_ids
                    .map(|ids| ids.len() as u32)
                    .or(new.prompt_token_ids_len)
                    .map(|tokens| (id, tokens)),
            );
            line.new
                .push((id, new.num_computed_tokens, Some(new.page_ids)));
        }
        let cached = output.scheduled_cached_reqs;
        if [
            cached.resumed_from_preemption.len(),
            cached.new_page_ids.len(),
            cached.num_computed_tokens.len(),
        ] != [cached.req_ids.len(); 3]
        {
            return Err(serde_json::Error::custom(
                "the lists of scheduled_cached_reqs differ in length",
            ));
        }
        for (index, pages) in cached.new_page_ids.into_iter().enumerate() {
            line.cached.push((
                self.number(&cached.req_ids[index]),
                cached.num_computed_tokens[index],
                pages,
                cached.resumed_from_preemption[index],
            ));
        }
        for (name, tokens) in &output.num_scheduled_tokens {
            line.scheduled
                .push((self.number(name), u32::deserialize(tokens)?));
        }
        for (name, drafts) in &output.scheduled_spec_decode_tokens {
            line.spec.push((
                self.number(name),
                Vec::<IgnoredAny>::deserialize(drafts)?
                    .len()
                    .min(u8::MAX.into()) as u8,
            ));
        }
        line.finished = output
            .finished_req_ids
            .iter()
            .map(|name| self.number(name))
            .collect();
        line.preempted = match output.preempted_req_ids {
            Some(names) => names.iter().map(|name| self.number(name)).collect(),
            None => self.infer_preemptions(output.replica, &line),
        };
        Ok(Entry {
            line,
            replica: output.replica,
            derived: Some(derived),
        })
    }

    fn number(&mut self, name: &str) -> RequestId {
        *self.numbers.entry(name.to_owned()).or_insert_with(|| {
            self.names.push(name.to_owned());
            self.names.len() as RequestId - 1
        })
    }

    /// A running request has been preempted if it is resumed, or if it is absent from a batch in
    /// which one of its pages is added to a running request, or ends a newcomer's table.
    fn infer_preemptions(&mut self, replica: u32, line: &Line) -> Vec<RequestId> {
        line.finished
            .iter()
            .for_each(|id| _ = self.running.remove(id));
        let mut lost: BTreeSet<_> = line
            .cached
            .iter()
            .filter(|entry| entry.3)
            .map(|entry| entry.0)
            .collect();
        let new = line.new.iter().map(|(id, _, pages)| (*id, pages, true));
        for (id, groups, admitted) in line
            .cached
            .iter()
            .map(|(id, _, pages, resumed)| (*id, pages, *resumed))
            .chain(new)
        {
            for pages in groups.iter().flatten() {
                for (index, &page) in pages.iter().enumerate() {
                    let holders = self.holders.entry((replica, line.rank, page)).or_default();
                    if !admitted || index + 1 == pages.len() {
                        lost.extend(
                            holders.drain(..).filter(|holder| {
                                !line.scheduled.iter().any(|(id, _)| id == holder)
                            }),
                        );
                    }
                    holders.push(id);
                }
            }
        }
        let lost = lost
            .into_iter()
            .filter(|id| self.running.remove(id))
            .collect();
        self.running.extend(line.scheduled.iter().map(|(id, _)| id));
        lost
    }
}
