//! When clients send their requests.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use rustc_hash::FxHashMap;

use crate::{Nanos, RequestId, Workload};

/// Releases a workload's requests in order of time, then of id.
#[derive(Debug)]
pub struct Senders<'a> {
    workload: &'a Workload,
    /// The requests with a time of their own, in order. `None` if that is all of them, as listed.
    order: Option<Vec<RequestId>>,
    next: usize,
    /// The follow-up that waits for each request.
    follow_ups: FxHashMap<RequestId, RequestId>,
    released: BinaryHeap<Reverse<(Nanos, RequestId)>>,
    /// In a closed loop: clients that have sent nothing yet, and when each idle one became so.
    fresh_clients: u32,
    idle_since: BinaryHeap<Reverse<Nanos>>,
}

impl<'a> Senders<'a> {
    pub fn new(workload: &'a Workload) -> Self {
        let requests = &workload.requests;
        let (mut follow_ups, mut order) = (FxHashMap::default(), None);
        if requests.iter().any(|request| request.follow_up)
            || !requests.is_sorted_by_key(|request| request.arrival)
        {
            let (mut latest, mut timed) = (FxHashMap::default(), Vec::new());
            for (id, request) in (0..).zip(requests) {
                let previous = if request.session > 0 {
                    latest.insert(request.session, id)
                } else {
                    None
                };
                match previous.filter(|_| request.follow_up) {
                    Some(previous) => _ = follow_ups.insert(previous, id),
                    None => timed.push(id),
                }
            }
            timed.sort_by_key(|&id| requests[id as usize].arrival);
            order = Some(timed);
        }
        let fresh_clients = workload
            .max_concurrency
            .map_or(u32::MAX, |limit| limit.max(1));
        Self {
            workload,
            order,
            next: 0,
            follow_ups,
            released: BinaryHeap::new(),
            fresh_clients,
            idle_since: BinaryHeap::new(),
        }
    }

    /// Whether the end of one request can decide when another is sent.
    pub fn has_feedback(&self) -> bool {
        self.workload.max_concurrency.is_some() || !self.follow_ups.is_empty()
    }

    /// When the next request is sent, as far as is known yet.
    pub fn next_time(&self) -> Nanos {
        let idle = self.idle_since.peek().map_or(Nanos::NEVER, |since| since.0);
        let client_free = if self.fresh_clients > 0 {
            Nanos::ZERO
        } else {
            idle
        };
        self.earliest()
            .map_or(Nanos::NEVER, |(time, _)| time.max(client_free))
    }

    /// Sends that request.
    pub fn send(&mut self) -> Option<RequestId> {
        let earliest = self.earliest()?;
        if Some(earliest) == self.next_timed() {
            self.next += 1;
        } else {
            self.released.pop();
        }
        if self.fresh_clients > 0 {
            self.fresh_clients -= 1;
        } else {
            self.idle_since.pop();
        }
        Some(earliest.1)
    }

    /// A request ended at `time`.
    pub fn ended(&mut self, id: RequestId, time: Nanos) {
        if self.workload.max_concurrency.is_some() {
            self.idle_since.push(Reverse(time));
        }
        if let Some(next) = self.follow_ups.get(&id) {
            self.released.push(Reverse((
                time + self.workload.requests[*next as usize].arrival,
                *next,
            )));
        }
    }

    fn next_timed(&self) -> Option<(Nanos, RequestId)> {
        let id = match &self.order {
            Some(order) => *order.get(self.next)?,
            None => self.next as RequestId,
        };
        self.workload
            .requests
            .get(id as usize)
            .map(|request| (request.arrival, id))
    }

    fn earliest(&self) -> Option<(Nanos, RequestId)> {
        self.next_timed()
            .into_iter()
            .chain(self.released.peek().map(|released| released.0))
            .min()
    }
}
