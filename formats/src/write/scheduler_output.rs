//! Each step with the field names and shapes of eSurge's `SchedulerOutput`.

use std::io::{self, Write};
use std::ops::Range;

use dryserve_sim::random::mix;
use dryserve_sim::{
    Detail, Launch, Observer, PageId, Path, Phase, RequestId, SchedulerOutput, Update, Workload,
};
use serde::{Serialize, Serializer};

use super::export::{Export, FallibleSink, Finished};

/// Writes one JSON line for each rank's batch. A pass with nothing at all to say is left out.
pub struct SchedulerOutputs<'a, W> {
    sink: FallibleSink<W>,
    workload: &'a Workload,
    names_replica: bool,
    token_ids: bool,
    /// The output tokens that each request is known to have.
    generated: Vec<u32>,
}

/// eSurge's request ids are strings.
#[derive(Clone, Copy)]
struct StringId(RequestId);

impl Serialize for StringId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

fn as_map<S: Serializer, V: Serialize>(
    entries: &[(StringId, V)],
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_map(entries.iter().map(|(id, value)| (id, value)))
}

#[derive(Serialize)]
struct SamplingParams {
    max_tokens: u32,
}

#[derive(Serialize)]
struct NewRequestJson<'a> {
    req_id: StringId,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids_len: Option<u32>,
    sampling_params: SamplingParams,
    page_ids: &'a [Vec<PageId>],
    num_computed_tokens: u32,
}

#[derive(Default, Serialize)]
struct CachedRequestsJson<'a> {
    req_ids: Vec<StringId>,
    resumed_from_preemption: Vec<bool>,
    new_token_ids: Vec<Vec<u32>>,
    new_page_ids: Vec<&'a [Vec<PageId>]>,
    num_computed_tokens: Vec<u32>,
}

#[derive(Default, Serialize)]
struct OutputLine<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    replica: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    rank: Option<usize>,
    scheduled_new_reqs: Vec<NewRequestJson<'a>>,
    scheduled_cached_reqs: CachedRequestsJson<'a>,
    #[serde(serialize_with = "as_map")]
    num_scheduled_tokens: Vec<(StringId, u32)>,
    total_num_scheduled_tokens: u32,
    #[serde(serialize_with = "as_map")]
    scheduled_spec_decode_tokens: Vec<(StringId, Vec<u32>)>,
    num_common_prefix_pages: &'a [u32],
    finished_req_ids: Vec<StringId>,
    preempted_req_ids: Vec<StringId>,
    suggested_bucket: Option<u32>,
    async_scheduling: bool,
    /// The tokens before each request's first that come from host memory or a prefill replica.
    #[serde(skip_serializing_if = "Vec::is_empty", serialize_with = "as_map")]
    num_copied_tokens: Vec<(StringId, u32)>,
    /// Only a radix cache does this, so eSurge has no such field.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    remapped_page_ids: Vec<(StringId, u32, &'a [PageId])>,
}

impl<'a, W: Write> SchedulerOutputs<'a, W> {
    /// A writer for a run of `workload`. Lines name their replica only if `names_replica`.
    pub fn new(out: W, workload: &'a Workload, names_replica: bool, token_ids: bool) -> Self {
        Self {
            sink: FallibleSink::new(out),
            workload,
            names_replica,
            token_ids,
            generated: vec![0; workload.requests.len()],
        }
    }

    /// Made-up ids for some of a request's tokens.
    fn tokens(&self, id: RequestId, positions: Range<u32>) -> Vec<u32> {
        let mut path = Path::default();
        path.trace(
            &self.workload.corpus,
            self.workload.requests[id as usize].answer,
        );
        let token_at = |position: u32| {
            let segment = path.segment_at(position).number();
            // The top 31 bits fit any signed 32-bit integer.
            (mix(segment.into(), position.into()) >> 33) as u32
        };
        positions.map(token_at).collect()
    }

    fn line<'o>(&self, output: &'o SchedulerOutput) -> OutputLine<'o> {
        let ids = |ids: &[RequestId]| ids.iter().copied().map(StringId).collect();
        let mut line = OutputLine {
            total_num_scheduled_tokens: output.total_num_scheduled_tokens,
            num_common_prefix_pages: &output.num_common_prefix_pages,
            finished_req_ids: ids(&output.finished_req_ids),
            preempted_req_ids: ids(&output.preempted_req_ids),
            suggested_bucket: output.suggested_bucket,
            async_scheduling: output.async_scheduling,
            remapped_page_ids: output
                .remapped
                .iter()
                .map(|remap| (StringId(remap.id), remap.first, &remap.pages[..]))
                .collect(),
            num_scheduled_tokens: output
                .scheduled
                .iter()
                .map(|entry| (StringId(entry.id), entry.tokens))
                .collect(),
            num_copied_tokens: output
                .copies
                .iter()
                .map(|copy| (StringId(copy.id), copy.tokens))
                .collect(),
            ..OutputLine::default()
        };
        let mut entries: Vec<_> = output.scheduled.iter().enumerate().collect();
        entries.sort_by_key(|(_, entry)| entry.phase == Phase::Resumed);
        for (index, entry) in entries {
            let id = entry.id;
            let request = &self.workload.requests[id as usize];
            let start = entry.num_computed_tokens;
            let page_ids = output.page_ids.get(index).map_or(&[][..], Vec::as_slice);
            let drafts = start + entry.tokens - u32::from(entry.drafts)..start + entry.tokens;
            if entry.phase == Phase::New {
                line.scheduled_new_reqs.push(NewRequestJson {
                    req_id: StringId(id),
                    prompt_token_ids: self
                        .token_ids
                        .then(|| self.tokens(id, 0..request.prompt_len)),
                    prompt_token_ids_len: (!self.token_ids).then_some(request.prompt_len),
                    sampling_params: SamplingParams {
                        max_tokens: request.max_tokens,
                    },
                    page_ids,
                    num_computed_tokens: start,
                });
            } else {
                let known = request.prompt_len + self.generated[id as usize];
                let cached = &mut line.scheduled_cached_reqs;
                cached.req_ids.push(StringId(id));
                cached
                    .resumed_from_preemption
                    .push(entry.phase == Phase::Resumed);
                cached
                    .new_token_ids
                    .push(self.tokens(id, start..drafts.start.min(known)));
                cached.new_page_ids.push(page_ids);
                cached.num_computed_tokens.push(start);
            }
            if !drafts.is_empty() {
                line.scheduled_spec_decode_tokens
                    .push((StringId(id), self.tokens(id, drafts)));
            }
        }
        line
    }
}

impl<W: Write> Observer for SchedulerOutputs<'_, W> {
    fn detail(&self) -> Detail {
        Detail::Pages
    }

    fn on_schedule(&mut self, launch: &Launch<'_>) {
        let is_news = |output: &SchedulerOutput| {
            !output.finished_req_ids.is_empty()
                || !output.preempted_req_ids.is_empty()
                || !output.remapped.is_empty()
        };
        if self.sink.has_failed() || (launch.is_empty() && !launch.outputs.iter().any(is_news)) {
            return;
        }
        for (rank, output) in launch.outputs.iter().enumerate() {
            let mut line = self.line(output);
            line.replica = self.names_replica.then_some(launch.replica);
            line.rank = (launch.outputs.len() > 1).then_some(rank);
            self.sink.write(|out| {
                serde_json::to_writer(&mut *out, &line)?;
                out.write_all(b"\n")
            });
        }
    }

    fn on_update(&mut self, update: &Update<'_>) {
        for emitted in update.emitted {
            self.generated[emitted.id as usize] += emitted.tokens;
        }
    }
}

impl<W: Write> Export for SchedulerOutputs<'_, W> {
    fn finish(self: Box<Self>, _: Finished<'_>) -> io::Result<()> {
        self.sink.finish()
    }
}
