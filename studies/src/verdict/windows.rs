//! The windows of a run, in each of which the targets must hold.

use std::ops::Range;

use dryserve_reports::text::number;
use dryserve_sim::{Nanos, Record, RequestId};

/// A window with fewer requests has no percentiles to speak of, and is joined to its neighbour.
const MIN_REQUESTS: usize = 30;

/// The requests that were sent in one stretch of a run.
pub(super) struct SloWindow {
    /// Its place in the run, in window lengths. It spans several if quiet windows were joined.
    pub places: Range<u64>,
    pub requests: Vec<RequestId>,
}

/// Cuts a run into windows of `length`. A run that makes only one window gives none.
pub(super) fn windows(records: &[Record], length: Nanos) -> Vec<SloWindow> {
    if records.iter().all(|record| record.sent < length) {
        return Vec::new();
    }
    let place_of = |id: RequestId| records[id as usize].sent.0 / length.0;
    let mut in_order: Vec<RequestId> = (0..records.len() as RequestId).collect();
    in_order.sort_by_key(|&id| place_of(id));

    let mut windows: Vec<SloWindow> = Vec::new();
    for requests in in_order.chunk_by(|&a, &b| place_of(a) == place_of(b)) {
        let place = place_of(requests[0]);
        let window = SloWindow {
            places: place..place + 1,
            requests: requests.to_vec(),
        };
        match windows.last_mut() {
            Some(last) if last.requests.len() < MIN_REQUESTS => last.join(window),
            _ => windows.push(window),
        }
    }
    if let Some(quiet) = windows.pop_if(|last| last.requests.len() < MIN_REQUESTS)
        && let Some(before) = windows.last_mut()
    {
        before.join(quiet);
    }
    if windows.len() < 2 {
        Vec::new()
    } else {
        windows
    }
}

impl SloWindow {
    fn join(&mut self, next: Self) {
        self.places.end = next.places.end;
        self.requests.extend(next.requests);
    }

    /// Such as `from 2 h to 3 h`.
    pub fn scope(&self, length: Nanos) -> String {
        let length_s = length.as_secs();
        let (unit, unit_s) = if length_s % 3600.0 == 0.0 {
            ("h", 3600.0)
        } else {
            ("s", 1.0)
        };
        let time = |place: u64| {
            let time = place as f64 * length_s / unit_s;
            if time.fract() == 0.0 {
                time.to_string()
            } else {
                number(time)
            }
        };
        format!(
            "from {} {unit} to {} {unit}",
            time(self.places.start),
            time(self.places.end)
        )
    }
}
