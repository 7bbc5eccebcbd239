//! Requests and tokens, counted by outcome.

use std::collections::BTreeMap;

use dryserve_sim::{Class, Nanos, Outcome, Record, Rejection, Request};

/// Counts over some requests.
#[derive(Default)]
pub(super) struct RequestCounts {
    pub requests: u64,
    pub stopped: u64,
    pub at_length: u64,
    pub aborted: u64,
    pub dropped: u64,
    pub rejections: BTreeMap<Rejection, u64>,
    /// Those that completed within their class's targets.
    pub good: u64,
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub last_response: Nanos,
}

impl RequestCounts {
    pub fn new<'a>(
        rows: impl Iterator<Item = (&'a Request, &'a Record)>,
        classes: &[Class],
    ) -> Self {
        let mut counts = Self::default();
        for (request, record) in rows {
            counts.requests += 1;
            match record.outcome {
                Outcome::Unfinished => continue,
                Outcome::Stop => counts.stopped += 1,
                Outcome::Length => counts.at_length += 1,
                Outcome::Abort => counts.aborted += 1,
                Outcome::Dropped => counts.dropped += 1,
                Outcome::Rejected(reason) => *counts.rejections.entry(reason).or_default() += 1,
            }
            counts.last_response = counts.last_response.max(record.end);
            if record.outcome.is_completed() {
                counts.input_tokens += u64::from(request.prompt_len);
                counts.output_tokens += u64::from(record.output_tokens);
                let class = &classes[usize::from(request.class)];
                counts.good += u64::from(class.meets_ttft(record) && class.meets_tpot(record));
            }
        }
        counts
    }

    pub fn completed(&self) -> u64 {
        self.stopped + self.at_length
    }

    pub fn finish_reasons(&self) -> BTreeMap<String, u64> {
        BTreeMap::from([
            (Outcome::Stop.name().to_owned(), self.stopped),
            (Outcome::Length.name().to_owned(), self.at_length),
            (Outcome::Abort.name().to_owned(), self.aborted),
        ])
    }
}
