//! Coarse timestamps.
//!
//! A log that is stamped by the second or the minute shows all the requests of a tick at one
//! instant. Replayed so, they would queue behind a burst that never happened.

use dryserve_sim::random::{Rng, stream};
use dryserve_sim::{Nanos, Workload};
use rand::Rng as _;

use crate::edit;

/// With fewer requests than this at the time of the one before, the ties are left alone.
const FEWEST_TIES: usize = 16;
/// A finer clock is taken as exact, since an engine's step is about this long.
const SHORTEST_TICK: Nanos = Nanos(10_000_000);
/// A second, a minute and an hour, which are ticks on little evidence.
const CLOCK_TICKS_S: [f64; 3] = [1.0, 60.0, 3600.0];
/// How far a gap may be from a whole number of ticks, as a share of a tick. Pollers drift.
const JITTER: f64 = 0.01;
/// The share of gaps that must be a whole number of ticks.
const ON_GRID_SHARE: f64 = 0.95;
/// If this share of the requests repeat the time before, those that do not are taken as exact.
const MOSTLY_COARSE_SHARE: f64 = 0.8;
/// So many gaps on one grid are no coincidence.
const CONVINCING_GAPS: usize = 20;
/// About the most gaps that are looked at.
const SAMPLE_GAPS: usize = 10_000;

/// Spreads the requests of each tick over that tick, if the times of a sorted workload are coarse.
/// Returns the tick. The order of arrivals stays, and the first is at time zero.
pub(super) fn spread(workload: &mut Workload) -> Option<Nanos> {
    let mut stamps: Vec<Nanos> = Vec::new();
    let tick = match find_tick(edit::start_times(workload), edit::start_count(workload)) {
        Some(tick) => tick,
        None => {
            stamps = shared_stamps(workload)?;
            find_tick(stamps.iter().copied(), stamps.len())?
        }
    };
    let mut random_times = RandomTimes::default();
    let mut starts: Vec<_> = edit::starts_mut(workload).collect();
    if !stamps.is_empty() {
        starts.retain(|request| stamps.binary_search(&request.arrival).is_ok());
    }
    let mut groups = starts
        .chunk_by_mut(|a, b| a.arrival == b.arrival)
        .peekable();
    let mut count_before = None;
    while let Some(group) = groups.next() {
        let mut start = group[0].arrival;
        let mut length = tick;
        match (count_before, groups.peek()) {
            // The last tick.
            (Some(count), None) => length = logged_part(tick, group.len(), count),
            (Some(_), Some(next)) => length = tick.min(next[0].arrival - start),
            // The first tick.
            (None, Some(next)) => {
                let whole = tick.min(next[0].arrival - start);
                length = logged_part(whole, group.len(), next.len());
                start += whole - length;
            }
            (None, None) => {}
        }
        let times = random_times.within(start, length, group.len());
        for (request, &time) in group.iter_mut().zip(times) {
            request.arrival = time;
        }
        count_before = Some(group.len());
    }
    // Turns with think times follow their sessions' new starts.
    edit::sort(workload);
    edit::rewind(workload);
    Some(tick)
}

/// How much of its first or last tick a log covers. If that tick has under half the requests of
/// the one beside it, the log began or ended partway through it, at about the same rate.
fn logged_part(tick: Nanos, requests: usize, requests_beside: usize) -> Nanos {
    if requests_beside < FEWEST_TIES || 2 * requests >= requests_beside {
        return tick;
    }
    Nanos((tick.0 / requests_beside as u64 * requests as u64).max(1))
}

/// Random times within intervals, as a Poisson process gives them. They depend on no `--seed`, so
/// that a trace is always the same run.
pub(super) struct RandomTimes {
    rng: Rng,
    times: Vec<Nanos>,
}

impl Default for RandomTimes {
    fn default() -> Self {
        Self {
            rng: stream(0, "times within ticks"),
            times: Vec::new(),
        }
    }
}

impl RandomTimes {
    /// `count` sorted times in the `length` from `start`. The very first is `start` itself, so that
    /// `--trace-start` and `--trace-end` count from that interval's edge.
    pub(super) fn within(&mut self, start: Nanos, length: Nanos, count: usize) -> &[Nanos] {
        let is_first = self.times.is_empty();
        self.times.clear();
        for index in 0..count {
            let offset = if is_first && index == 0 {
                0
            } else {
                self.rng.random_range(0..length.0)
            };
            self.times.push(start + Nanos(offset));
        }
        self.times.sort_unstable();
        &self.times
    }
}

/// The times of the requests that share theirs with another, if nearly all do. The few others come
/// from a finer clock, and would hide the coarse one's grid.
fn shared_stamps(workload: &Workload) -> Option<Vec<Nanos>> {
    let ties = edit::start_gaps(workload)
        .filter(|&gap| gap == Nanos::ZERO)
        .count();
    if (ties as f64) < MOSTLY_COARSE_SHARE * edit::start_count(workload) as f64 {
        return None;
    }
    let times: Vec<Nanos> = edit::start_times(workload).collect();
    let shared = times
        .chunk_by(|a, b| a == b)
        .filter(|group| group.len() > 1);
    Some(shared.flatten().copied().collect())
}

/// The step of the clock that gave `count` sorted `times`, if many of them are the same.
fn find_tick(times: impl Iterator<Item = Nanos> + Clone, count: usize) -> Option<Nanos> {
    let pairs = times.clone().zip(times.skip(1));
    let all_gaps = pairs.map(|(earlier, later)| later - earlier);
    let ties = all_gaps.clone().filter(|&gap| gap == Nanos::ZERO).count();
    if ties < FEWEST_TIES {
        return None;
    }
    let stride = ((count - ties) / SAMPLE_GAPS).max(1);
    let mut gaps: Vec<_> = all_gaps
        .filter(|&gap| gap > Nanos::ZERO)
        .step_by(stride)
        .collect();
    gaps.sort_unstable();
    // In a busy trace most gaps are one tick. In a quiet one, only the shortest are.
    let median = *gaps.get(gaps.len().checked_sub(1)? / 2)?;
    [median, gaps[0]]
        .into_iter()
        .find(|&tick| is_tick(tick, &gaps))
}

/// Whether `gaps` come from a clock with this tick, rather than from bursts that really happened.
fn is_tick(tick: Nanos, gaps: &[Nanos]) -> bool {
    let mut on_grid = 0;
    let mut single_ticks = 0;
    for gap in gaps {
        let ticks = gap.as_secs() / tick.as_secs();
        if ticks > 0.5 && (ticks - ticks.round()).abs() <= JITTER {
            on_grid += 1;
            single_ticks += usize::from(ticks < 1.5);
        }
    }
    let is_steady = single_ticks >= 3 && 2 * single_ticks > gaps.len();
    let is_convincing =
        is_steady || gaps.len() >= CONVINCING_GAPS || CLOCK_TICKS_S.contains(&tick.as_secs());
    tick >= SHORTEST_TICK && on_grid as f64 >= ON_GRID_SHARE * gaps.len() as f64 && is_convincing
}
