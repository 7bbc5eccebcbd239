//! Sorting, cutting, repeating and joining workloads.
//!
//! A request's *start* is its arrival or, for a follow-up, the start of the turn before it. All
//! but [`sort`] and [`append`] expect requests in order of start.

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
    let room = requests.try_reserve(more).and_then(|()| {
        // The other lists would abort if they could not grow, so see first that their room is there.
        let bytes = requests.capacity().saturating_mul(other_bytes);
        let mut trial = Vec::<u8>::new();
        trial.try_reserve(if bytes > LARGE_BYTES { bytes } else { 0 })?;
        std::hint::black_box(trial);
        Ok(())
    });
    room.map_err(|_| format!("there is not enough memory for {total} requests: use a part"))
}

/// Changes the arrival of every request that is not a follow-up, in order.
pub(crate) fn retime(workload: &mut Workload, mut change: impl FnMut(Nanos) -> Nanos) {
    for request in workload
        .requests
        .iter_mut()
        .filter(|request| !request.follow_up)
    {
        request.arrival = change(request.arrival);
    }
}

/// The latest start.
pub(crate) fn last_start(workload: &Workload) -> Nanos {
    let last = workload.requests.iter().rfind(|request| !request.follow_up);
    last.map_or(Nanos::ZERO, |request| request.arrival)
}

/// How many requests have an arrival time of their own.
pub(crate) fn start_count(workload: &Workload) -> usize {
    workload
        .requests
        .iter()
        .filter(|request| !request.follow_up)
        .count()
}

/// Moves the first start to time zero.
pub(crate) fn rewind(workload: &mut Workload) {
    let first = workload
        .requests
        .first()
        .map_or(Nanos::ZERO, |request| request.arrival);
    retime(workload, |time| time - first);
}

fn session_count(workload: &Workload) -> u32 {
    workload
        .requests
        .iter()
        .map(|request| request.session)
        .max()
        .unwrap_or(0)
}

/// Puts requests in order of start. Ties keep their order.
pub(crate) fn sort(workload: &mut Workload) {
    if workload.requests.iter().any(|request| request.follow_up) {
        let mut starts = vec![Nanos::ZERO; session_count(workload) as usize + 1];
        let with_start = |request: &Request| {
            let start = &mut starts[request.session as usize];
            *start = if request.follow_up {
                *start
            } else {
                request.arrival
            };
            (*start, *request)
        };
        let mut keyed: Vec<_> = workload.requests.iter().map(with_start).collect();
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
    let gaps = workload
        .requests
        .iter()
        .skip(1)
        .filter(|request| !request.follow_up)
        .count();
    let span = last_start(workload);
    span + Nanos(span.0 / gaps.max(1) as u64)
}

/// A workload of `requests` alone, with only the text and the session numbers that they use.
pub(crate) fn extract(requests: &[Request], corpus: &Corpus) -> Workload {
    let mut part = Workload {
        requests: requests.to_vec(),
        ..Workload::default()
    };
    let mut moved = FxHashMap::from_iter([(SegmentId::ROOT, SegmentId::ROOT)]);
    let mut sessions = FxHashMap::from_iter([(0, 0)]);
    let mut missing = Vec::new();
    for request in &mut part.requests {
        let next = sessions.len() as u32;
        request.session = *sessions.entry(request.session).or_insert(next);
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
    let copies = std::iter::repeat_n(&workload, count / length).chain([&rest]);
    let (period, mut sessions) = (period(&workload), 0);
    for (index, copy) in copies.enumerate() {
        append(&mut whole, copy, period * index as u64, &mut sessions);
    }
    Ok(whole)
}

/// Adds `part` to `whole`, `delay` later, with its own text. `sessions` counts those in `whole`.
pub(crate) fn append(whole: &mut Workload, part: &Workload, delay: Nanos, sessions: &mut u32) {
    let moved = whole.corpus.graft(&part.corpus);
    whole
        .requests
        .extend(part.requests.iter().map(|request| Request {
            arrival: if request.follow_up {
                request.arrival
            } else {
                request.arrival + delay
            },
            answer: moved(request.answer),
            session: if request.session == 0 {
                0
            } else {
                request.session + *sessions
            },
            ..*request
        }));
    *sessions += session_count(part);
}
