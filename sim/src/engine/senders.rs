//! When clients send their requests.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashMap;

use crate::{Nanos, Request, RequestId, Workload};

/// A request whose client is ready to send it. The next to go is the least.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct ReadyRequest {
    at: Nanos,
    id: RequestId,
}

/// Releases a workload's requests in order of time, then of id.
#[derive(Debug)]
pub(super) struct Senders<'a> {
    workload: &'a Workload,
    /// The requests with a time of their own, in order. `None` if that is all of them, as listed.
    timed: Option<Vec<RequestId>>,
    /// How many of those have been sent.
    timed_sent: usize,
    /// The follow-up that waits for each request.
    follow_ups: FxHashMap<RequestId, RequestId>,
    /// Follow-ups whose previous request has ended.
    released: BinaryHeap<Reverse<ReadyRequest>>,
    /// In a closed loop: the clients that have sent nothing yet.
    fresh_clients: u32,
    /// In a closed loop: when each of the other clients that is idle became so.
    idle_since: BinaryHeap<Reverse<Nanos>>,
}

impl<'a> Senders<'a> {
    pub(super) fn new(workload: &'a Workload) -> Self {
        let requests = &workload.requests;
        let mut senders = Self {
            workload,
            timed: None,
            timed_sent: 0,
            follow_ups: FxHashMap::default(),
            released: BinaryHeap::new(),
            fresh_clients: workload.max_concurrency.unwrap_or(u32::MAX).max(1),
            idle_since: BinaryHeap::new(),
        };
        let has_follow_ups = requests.iter().any(|request| request.follow_up);
        if has_follow_ups || !requests.is_sorted_by_key(|request| request.arrival) {
            senders.put_in_order(requests);
        }
        senders
    }

    /// Links each follow-up to the request before it in its session, and sorts the others by time.
    fn put_in_order(&mut self, requests: &[Request]) {
        let mut latest_of_session = FxHashMap::default();
        let mut timed = Vec::new();
        for (id, request) in (0..).zip(requests) {
            if request.session > 0
                && let Some(previous) = latest_of_session.insert(request.session, id)
                && request.follow_up
            {
                self.follow_ups.insert(previous, id);
            } else {
                timed.push(id);
            }
        }
        timed.sort_by_key(|&id| requests[id as usize].arrival);
        self.timed = Some(timed);
    }

    /// Whether the end of one request can decide when another is sent.
    pub(super) fn has_feedback(&self) -> bool {
        self.workload.max_concurrency.is_some() || !self.follow_ups.is_empty()
    }

    /// When the next request is sent, as far as is known yet, or `NEVER`.
    pub(super) fn next_time(&self) -> Nanos {
        let Some(next) = self.earliest() else {
            return Nanos::NEVER;
        };
        if self.fresh_clients > 0 {
            return next.at;
        }
        match self.idle_since.peek() {
            Some(&Reverse(idle_since)) => next.at.max(idle_since),
            None => Nanos::NEVER,
        }
    }

    /// Sends the request that [`next_time`](Self::next_time) is about.
    pub(super) fn send(&mut self) -> Option<RequestId> {
        let earliest = self.earliest()?;
        if Some(earliest) == self.next_timed() {
            self.timed_sent += 1;
        } else {
            self.released.pop();
        }
        if self.fresh_clients > 0 {
            self.fresh_clients -= 1;
        } else {
            self.idle_since.pop();
        }
        Some(earliest.id)
    }

    /// Frees a request's client, and releases its follow-up.
    pub(super) fn note_end(&mut self, id: RequestId, end: Nanos) {
        if self.workload.max_concurrency.is_some() {
            self.idle_since.push(Reverse(end));
        }
        if let Some(&follow_up) = self.follow_ups.get(&id) {
            let think_time = self.workload.requests[follow_up as usize].arrival;
            self.released.push(Reverse(ReadyRequest {
                at: end + think_time,
                id: follow_up,
            }));
        }
    }

    fn next_timed(&self) -> Option<ReadyRequest> {
        let id = match &self.timed {
            Some(timed) => *timed.get(self.timed_sent)?,
            None => self.timed_sent as RequestId,
        };
        let at = self.workload.requests.get(id as usize)?.arrival;
        Some(ReadyRequest { at, id })
    }

    fn earliest(&self) -> Option<ReadyRequest> {
        let timed = self.next_timed();
        let Some(&Reverse(released)) = self.released.peek() else {
            return timed;
        };
        Some(timed.map_or(released, |timed| timed.min(released)))
    }
}
