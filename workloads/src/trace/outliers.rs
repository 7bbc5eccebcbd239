//! The few rows that are unlike the rest, and must not decide the load for all of them.

use dryserve_sim::{MAX_TOKENS, Nanos, Request, Workload};
use rustc_hash::FxHashMap;

use crate::edit;

/// A shorter silence never makes a request a stray.
const SHORTEST_SILENCE: Nanos = Nanos(60_000_000_000);
/// An output that is this many times the next longest is an outlier.
const OUTLIER_RATIO: f64 = 1.5;

/// How many of `count` requests are only a few: one in twenty up to ten, and then one in a thousand.
fn few_of(count: usize) -> usize {
    (count / 20).min(10).max(count / 1000)
}

/// Requests at one end of a trace that are far from all the others.
#[derive(Debug, Clone, Copy)]
pub(super) struct Strays {
    pub(super) requests: usize,
    pub(super) are_early: bool,
    /// The time between them and the others.
    pub(super) silence: Nanos,
}

/// Removes the strays from both ends of a sorted workload.
///
/// A lull is not taken for their silence: it has many requests on both sides, or it is short
/// beside the trace, or the trace has others like it.
pub(super) fn remove_strays(workload: &mut Workload) -> Vec<Strays> {
    let count = edit::start_count(workload);
    let few = few_of(count);
    if few == 0 {
        return Vec::new();
    }

    let earliest: Vec<Nanos> = edit::start_times(workload).take(few + 1).collect();
    let latest: Vec<Nanos> = edit::start_times(workload).rev().take(few + 1).collect();
    let span = latest[few] - earliest[few];
    let mut least_silence = SHORTEST_SILENCE.max(Nanos(span.0 / 2));
    let is_near =
        earliest[few] - earliest[0] <= least_silence && latest[0] - latest[few] <= least_silence;
    if is_near || span == Nanos::ZERO {
        return Vec::new();
    }
    let inner_gaps = edit::start_gaps(workload)
        .skip(few)
        .take(count - 2 * few - 1);
    let longest_lull = inner_gaps.max().unwrap_or_default();
    least_silence = least_silence
        .max(longest_lull * 2)
        .max(longest_thinking(workload));

    let mut found = Vec::new();
    if let Some(pair) = latest
        .windows(2)
        .rfind(|pair| pair[0] - pair[1] > least_silence)
    {
        let kept = edit::count_before(workload, pair[0]);
        let requests = workload.requests.len() - kept;
        workload.requests.truncate(kept);
        found.push(Strays {
            requests,
            are_early: false,
            silence: pair[0] - pair[1],
        });
    }
    if let Some(pair) = earliest
        .windows(2)
        .rfind(|pair| pair[1] - pair[0] > least_silence)
    {
        let requests = edit::count_before(workload, pair[1]);
        workload.requests.drain(..requests);
        found.push(Strays {
            requests,
            are_early: true,
            silence: pair[1] - pair[0],
        });
    }
    found
}

/// The most that one session's think times add up to. It is active for at least that long.
fn longest_thinking(workload: &Workload) -> Nanos {
    let mut sums: FxHashMap<u32, Nanos> = FxHashMap::default();
    for request in workload.requests.iter().filter(|request| request.follow_up) {
        *sums.entry(request.session).or_default() += request.arrival;
    }
    sums.into_values().max().unwrap_or_default()
}

/// The `max_tokens` that was assumed for requests whose rows declare none.
#[derive(Debug, Clone, Copy)]
pub(crate) struct AssumedLimit {
    pub(crate) max_tokens: u32,
    /// The requests that are longer, and so declare more.
    pub(crate) outliers: usize,
}

/// Gives the requests whose `max_tokens` is still zero one limit, so that it tells a policy nothing:
/// their longest output. An outlier would make every request reserve KV cache for its length, so it
/// alone declares more, rounded up to a power of two.
pub(crate) fn assume_max_tokens(requests: &mut [Request]) -> Option<AssumedLimit> {
    let undeclared = requests.iter().filter(|request| request.max_tokens == 0);
    let mut lengths: Vec<u32> = undeclared.map(|request| request.output_len).collect();
    let first_of_longest = lengths.len().checked_sub(few_of(lengths.len()) + 1)?;
    lengths.select_nth_unstable(first_of_longest);
    let longest = &mut lengths[first_of_longest..];
    longest.sort_unstable();
    let is_leap = |pair: &[u32]| f64::from(pair[1]) > OUTLIER_RATIO * f64::from(pair[0]);
    let last_usual = longest
        .windows(2)
        .position(is_leap)
        .unwrap_or(longest.len() - 1);
    let max_tokens = longest[last_usual];
    for request in requests
        .iter_mut()
        .filter(|request| request.max_tokens == 0)
    {
        request.max_tokens = if request.output_len <= max_tokens {
            max_tokens
        } else {
            (request.output_len + 1).next_power_of_two().min(MAX_TOKENS)
        };
    }
    Some(AssumedLimit {
        max_tokens,
        outliers: longest.len() - 1 - last_usual,
    })
}
