//! What goes to and comes from `dryserve._vllm.Driver`.

use dryserve::sim::{NewRequest, PageId, RequestId};
use pyo3::prelude::*;

/// The arguments of `Driver._request`.
#[derive(IntoPyObject)]
pub struct DriverArrival {
    id: RequestId,
    /// In seconds.
    sent: f64,
    prompt_len: u32,
    max_tokens: u32,
    priority: i32,
    /// The number and the end of each segment of its tokens. The last is its output.
    segments: Vec<(u32, u32)>,
}

impl DriverArrival {
    pub fn new(request: &NewRequest<'_>) -> Self {
        let mut segments = Vec::new();
        let mut end = 0;
        while end <= request.prompt_len {
            let part = request.path.part_at(end);
            end = part.tokens();
            segments.push((part.segment().number(), end));
        }
        Self {
            id: request.id,
            sent: request.sent.as_secs(),
            prompt_len: request.prompt_len,
            max_tokens: request.max_tokens,
            priority: request.class.priority,
            segments,
        }
    }
}

/// A `SchedulerOutput`, with the state that it leaves.
#[derive(FromPyObject)]
pub struct DriverBatch {
    pub entries: Vec<DriverEntry>,
    pub total_tokens: u32,
    pub finished: Vec<RequestId>,
    pub preempted: Vec<RequestId>,
    pub running: u32,
    pub waiting: u32,
    pub state: DriverState,
}

/// One request's part in a batch.
#[derive(FromPyObject)]
pub struct DriverEntry {
    pub id: RequestId,
    pub computed_tokens: u32,
    pub tokens: u32,
    pub draft_tokens: u8,
    /// Whether it was waiting before this batch.
    pub is_admitted: bool,
    /// For each KV cache group.
    pub new_pages: Vec<Vec<PageId>>,
}

#[derive(Clone, Copy, FromPyObject)]
pub struct DriverState {
    pub has_work: bool,
    pub free_pages: u32,
}

/// The tokens that one request got from a batch.
#[derive(IntoPyObject)]
pub struct DriverSample {
    pub id: RequestId,
    pub tokens: u32,
    /// Whether the last of them is a stop token.
    pub stops: bool,
}
