//! Whether the backlog grew for as long as requests arrived.
//!
//! The span of arrivals is cut into quarters, and the *floor* of a backlog is the least that it
//! gets in one of them. Bursts raise a backlog's peaks, and only overload raises its floor. So the
//! last quarter's floor is compared with the second's; the first is left for warming up.

use std::ops::Range;

use dryserve_sim::{Nanos, Outcome, RunResult, Workload};

/// Backlogs are counted at this many instants.
const CELLS: usize = 1024;
const SECOND_QUARTER: Range<usize> = CELLS / 4..CELLS / 2;
const LAST_QUARTER: Range<usize> = CELLS * 3 / 4..CELLS;

/// Steady growth triples the floor, and a standing queue keeps it. This leaves room for noise.
const QUEUE_GROWTH: f64 = 1.25;
/// Exactly at capacity a running batch grows as the root of time, which is by √3.
const BATCH_GROWTH: f64 = 1.75;

/// The verdict, unless the load is closed or sent at once, or the run was cut short.
pub(super) fn is_overloaded(workload: &Workload, result: &RunResult) -> Option<bool> {
    if !workload.is_open_loop() || result.stopped_early {
        return None;
    }
    let flow = RequestFlow::new(workload, result);
    // Chance alone moves a backlog by about the root of the number of arrivals.
    let noise = flow.arrivals(0..CELLS).sqrt();

    let Floors { early, late } = flow.floors(&flow.started);
    let queue_grows = late > noise && late > early * QUEUE_GROWTH;

    // Continuous batching takes on more and more requests before it makes any wait. A batch also
    // grows while the first requests run their course, and in step with a rising rate.
    let Floors { early, late } = flow.floors(&flow.ended);
    let rise = flow.arrivals(LAST_QUARTER) / flow.arrivals(SECOND_QUARTER).max(1.0);
    let batch_grows = late > early + 2.0 * noise && late > early * rise.max(1.0) * BATCH_GROWTH;
    // Aborts and drops cap the backlog, so requests that leave unserved stand for its growth.
    let unserved = result.records.iter().filter(|record| {
        matches!(record.outcome, Outcome::Abort | Outcome::Dropped) && record.output_tokens == 0
    });
    let sheds = unserved.count() as f64 > noise.max(flow.arrivals(0..CELLS) / 4.0);
    Some(queue_grows || sheds || (flow.warms_up_early && batch_grows))
}

/// The least that a backlog gets in the second quarter, and in the last.
struct Floors {
    early: f64,
    late: f64,
}

/// How many requests were sent, were first scheduled and ended before the end of each cell.
struct RequestFlow {
    sent: Vec<u32>,
    started: Vec<u32>,
    ended: Vec<u32>,
    /// Whether most requests of the first sixteenth ended well within the first quarter.
    warms_up_early: bool,
}

impl RequestFlow {
    fn new(workload: &Workload, result: &RunResult) -> Self {
        let mut first = Nanos::NEVER;
        let mut last = Nanos::ZERO;
        for request in &workload.requests {
            if !request.follow_up {
                first = first.min(request.arrival);
                last = last.max(request.arrival);
            }
        }
        let cells_per_ns = CELLS as f64 / ((last - first).0 as f64 + 1.0);
        let cell = |at: Nanos| (((at - first).0 as f64 * cells_per_ns) as usize).min(CELLS);

        let mut sent = vec![0; CELLS + 1];
        let mut started = vec![0; CELLS + 1];
        let mut ended = vec![0; CELLS + 1];
        // Of the first requests, how many more ended early than did not.
        let mut early_lead = 0i64;
        for record in &result.records {
            let start = match record.output_tokens {
                0 => record.end,
                _ => record.sent + Nanos::from_millis(record.queued_ms.into()),
            };
            let sent_in = cell(record.sent);
            let ended_in = cell(record.end);
            sent[sent_in] += 1;
            started[cell(start)] += 1;
            ended[ended_in] += 1;
            if sent_in < CELLS / 16 {
                early_lead += if ended_in < CELLS * 3 / 16 { 1 } else { -1 };
            }
        }
        for counts in [&mut sent, &mut started, &mut ended] {
            for cell in 1..=CELLS {
                counts[cell] += counts[cell - 1];
            }
        }
        Self {
            sent,
            started,
            ended,
            warms_up_early: early_lead > 0,
        }
    }

    fn arrivals(&self, cells: Range<usize>) -> f64 {
        let before = cells.start.checked_sub(1).map_or(0, |cell| self.sent[cell]);
        f64::from(self.sent[cells.end - 1] - before)
    }

    /// The floors of the requests that are sent and not `gone`.
    fn floors(&self, gone: &[u32]) -> Floors {
        let floor = |cells: Range<usize>| {
            let backlogs = cells.map(|cell| self.sent[cell].saturating_sub(gone[cell]));
            f64::from(backlogs.min().unwrap_or(0))
        };
        Floors {
            early: floor(SECOND_QUARTER),
            late: floor(LAST_QUARTER),
        }
    }
}
