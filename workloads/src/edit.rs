//! Sorting, cutting, repeating and joining workloads.
//!
//! A request's *start* is its arrival or, for a follow-up, the start of the turn before it. All
//! but [`sort`] and [`append`] expect requests in order of start.

use std::collections::TryReserveError;

use dryserve_sim::{Corpus, Nanos, Request, SegmentId, Text, Workload};
use rustc_hash::FxHashMap;

use crate::limits::MAX_REQUESTS;

/// The most that a request's two segments take, in a list that grows by doubling.
pub(crate) const TEXT_BYTES: usize = 32;
/// Room below this is taken for granted. Freeing a smaller block would also make glibc copy, not
/// remap, the lists that grow later.
const LARGE_BYTES: usize = 32 << 20;

/// Makes room for `more` requests and their text, or says why there is none.
pub(crate) fn reserve(workload: &mut Workload, more: usize) -> Result<(), String> {
    reserve_with(workload, more, TEXT_BYTES)
}

/// Makes room for `more` requests, each of which will take `other_bytes` elsewhere.
#[inline]
pub(crate) fn reserve_with(
    workload: &mut Workload,
    more: usize,
    other_bytes: usize,
) -> Result<(), String> {
    let requests = &mut workload.requests;
    let total = requests.len().saturating_add(more);
    if total > MAX_REQUESTS {
        return Err(format!(
            "a workload may have at most {MAX_REQUESTS} requests: use a part"
        ));
    }
    if total <= requests.capacity() {
        return Ok(());
    }
    try_grow(requests, more, other_bytes)
        .map_err(|_| format!("there is not enough memory for {total} requests: use a part"))
}

fn try_grow(
    requests: &mut Vec<Request>,
    more: usize,
    other_bytes: usize,
) -> Result<(), TryReserveError> {
    requests.try_reserve(more)?;
    // The other lists would abort if they could not grow, so see first that their room is there.
    let bytes = requests.capacity().saturating_mul(other_bytes);
    if bytes > LARGE_BYTES {
        let mut trial = Vec::<u8>::new();
        trial.try_reserve(bytes)?;
        std::hint::black_box(trial);
    }
    Ok(())
}

/// The arrivals of the requests that are not follow-ups, in order.
pub(crate) fn start_times(workload: &Workload) -> impl DoubleEndedIterator<Item = Nanos> + Clone {
    let starts = workload
        .requests
        .iter()
        .filter(|request| !request.follow_up);
    starts.map(|request| request.arrival)
}

/// The requests that are not follow-ups, in order.
pub(crate) fn starts_mut(workload: &mut Workload) -> impl Iterator<Item = &mut Request> {
    workload
        .requests
        .iter_mut()
        .filter(|request| !request.follow_up)
}

/// The time from each start to the next.
pub(crate) fn start_gaps(workload: &Workload) -> impl Iterator<Item = Nanos> {
    let pairs = start_times(workload).zip(start_times(workload).skip(1));
    pairs.map(|(earlier, later)| later - earlier)
}

/// Changes the arrival of every request that is not a follow-up.
pub(crate) fn retime(workload: &mut Workload, change: impl Fn(Nanos) -> Nanos) {
    for request in starts_mut(workload) {
        request.arrival = change(request.arrival);
    }
}

/// The latest start, or zero if there is no request.
pub(crate) fn last_start(workload: &Workload) -> Nanos {
    start_times(workload).next_back().unwrap_or(Nanos::ZERO)
}

/// How many requests have an arrival time of their own.
pub(crate) fn start_count(workload: &Workload) -> usize {
    start_times(workload).count()
}

pub(crate) fn has_follow_ups(workload: &Workload) -> bool {
    workload.requests.iter().any(|request| request.follow_up)
}

/// Moves the first start to time zero.
pub(crate) fn rewind(workload: &mut Workload) {
    let first = workload
        .requests
        .first()
        .map_or(Nanos::ZERO, |request| request.arrival);
    retime(workload, |time| time - first);
}

/// Sessions are numbered from 1. A request of session 0 stands alone.
pub(crate) fn session_count(workload: &Workload) -> u32 {
    workload
        .requests
        .iter()
        .map(|request| request.session)
        .max()
        .unwrap_or(0)
}

/// Puts requests in order of start. Ties keep their order.
pub(crate) fn sort(workload: &mut Workload) {
    if has_follow_ups(workload) {
        let mut session_starts = vec![Nanos::ZERO; session_count(workload) as usize + 1];
        let mut keyed = Vec::with_capacity(workload.requests.len());
        for request in &workload.requests {
            let start = &mut session_starts[request.session as usize];
            if !request.follow_up {
                *start = request.arrival;
            }
            keyed.push((*start, *request));
        }
        keyed.sort_by_key(|&(start, _)| start);
        workload.requests = keyed.into_iter().map(|(_, request)| request).collect();
    } else if !workload
        .requests
        .is_sorted_by_key(|request| request.arrival)
    {
        workload.requests.sort_by_key(|request| request.arrival);
    }
}

/// How many requests start before `time`.
pub(crate) fn count_before(workload: &Workload, time: Nanos) -> usize {
    let is_early = |request: &&Request| request.follow_up || request.arrival < time;
    workload.requests.iter().take_while(is_early).count()
}

/// The time from one copy's first start to the next copy's: its span and one mean gap.
pub(crate) fn period(workload: &Workload) -> Nanos {
    let gaps = start_count(workload).saturating_sub(1);
    let span = last_start(workload);
    span + Nanos(span.0 / gaps.max(1) as u64)
}

/// A workload of `requests` alone, with only the text and the session numbers that they use.
pub(crate) fn extract(requests: &[Request], corpus: &Corpus) -> Workload {
    let mut part = Workload {
        requests: requests.to_vec(),
        ..Workload::default()
    };
    // From the old segments and session numbers to the new.
    let mut moved = FxHashMap::from_iter([(SegmentId::ROOT, SegmentId::ROOT)]);
    let mut sessions = FxHashMap::from_iter([(0, 0)]);
    let mut missing = Vec::new();
    for request in &mut part.requests {
        let next = sessions.len() as u32;
        request.session = *sessions.entry(request.session).or_insert(next);
        // A segment's parents must be copied before it.
        let segments = corpus.ancestors(request.transcript()).map(Text::segment);
        missing.extend(segments.take_while(|segment| !moved.contains_key(segment)));
        while let Some(segment) = missing.pop() {
            let parent = corpus.parent(segment);
            let parent = Text::new(moved[&parent.segment()], parent.tokens());
            moved.insert(segment, part.corpus.append(parent, 1).segment());
        }
        request.answer = moved[&request.answer];
    }
    part
}

/// Cuts `workload` to `count` requests, or repeats it up to them with copies that share nothing.
pub(crate) fn resize(workload: Workload, count: usize) -> Result<Workload, String> {
    let length = workload.requests.len();
    if count == length {
        return Ok(workload);
    }
    let mut whole = Workload::default();
    reserve(&mut whole, count)?;
    let rest = extract(&workload.requests[..count % length], &workload.corpus);
    let period = period(&workload);
    let whole_copies = (count / length) as u64;
    let mut sessions = 0;
    for copy in 0..whole_copies {
        append(&mut whole, &workload, period * copy, &mut sessions);
    }
    append(&mut whole, &rest, period * whole_copies, &mut sessions);
    Ok(whole)
}

/// Adds `part` to `whole`, `delay` later, with its own text. `sessions` counts those in `whole`.
pub(crate) fn append(whole: &mut Workload, part: &Workload, delay: Nanos, sessions: &mut u32) {
    let moved = whole.corpus.graft(&part.corpus);
    whole.requests.reserve(part.requests.len());
    for mut request in part.requests.iter().copied() {
        request.answer = moved(request.answer);
        if !request.follow_up {
            request.arrival += delay;
        }
        if request.session != 0 {
            request.session += *sessions;
        }
        whole.requests.push(request);
    }
    *sessions += session_count(part);
}
