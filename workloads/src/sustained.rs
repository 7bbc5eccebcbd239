//! A load as sustained traffic.
//!
//! A request rate describes traffic that goes on. A short sample of it ends before batches and
//! queues have filled, so a fleet can ride it out at a rate that it could never keep up.

use dryserve_sim::quantile::{RankRule, select_by};
use dryserve_sim::{Nanos, Request, Workload};
use rustc_hash::FxHashMap;

use crate::{Error, WorkloadOptions, edit};

/// The time of an output token on a busy server. It only sizes a run, and prices nothing.
const NOMINAL_TPOT_S: f64 = 0.05;
/// A steady state needs a run this many times as long as its longest requests or sessions.
const STEADY_LIFETIMES: f64 = 10.0;
/// A load is never lengthened past a day, or past this many requests.
const MAX_STEADY_S: f64 = 86_400.0;
const MAX_STEADY_REQUESTS: f64 = 500_000.0;
/// A load that lasts this share of the wanted time is long enough.
const LONG_ENOUGH: f64 = 0.9;
/// A recorded trace with both fewer starts and fewer seconds than these is one burst, and has no rate.
const MIN_TRACE_STARTS: usize = 100;
const MIN_TRACE_S: f64 = 10.0;
/// A trace has no one rate if a single gap is more than this share of its span.
const MAX_GAP_SHARE: f64 = 0.8;

/// How fast the requests of a workload arrive. Those that are sent all at once do not count.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Pace {
    /// Requests a second, counting every turn of a session.
    pub rate: f64,
    /// When the last request or session starts.
    pub span_s: f64,
    /// About how long the longest requests or sessions stay open.
    pub lifetime_s: f64,
    /// What the load stands for.
    pub course: Course,
}

/// What a load whose requests arrive over time stands for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Course {
    /// Traffic that goes on: any rate that was asked for, and most traces.
    Sustained,
    /// A rate that moves from one value to another, once.
    Ramp,
    /// A recorded trace that is too small to have a rate, or is shorter than its sessions.
    Burst,
}

impl Pace {
    /// How long the load must last to reach a steady state and to hold `requests`.
    pub fn steady_s(&self, requests: u32) -> f64 {
        let for_requests = f64::from(requests) / self.rate;
        let for_lifetimes = STEADY_LIFETIMES * self.lifetime_s;
        let longest = MAX_STEADY_S.min(MAX_STEADY_REQUESTS / self.rate);
        for_requests.max(for_lifetimes).min(longest)
    }
}

/// The requests that come from one set of flags: the common load, or a class's own.
struct LoadPart<'a> {
    options: &'a WorkloadOptions,
    /// The class, if this is its own load.
    class: Option<usize>,
    requests: usize,
    /// The requests that do not wait for an earlier turn.
    starts: usize,
    span_s: f64,
}

impl LoadPart<'_> {
    fn is_paced(&self) -> bool {
        self.span_s > 0.0
    }

    fn is_synthetic(&self) -> bool {
        self.options.trace.is_none()
    }

    fn is_sustained(&self, lifetime_s: f64) -> bool {
        if self.is_synthetic()
            || self
                .options
                .request_rate
                .or(self.options.rate_scale)
                .is_some()
        {
            return true;
        }
        let has_sessions = self.starts < self.requests;
        let sessions_outlast_it = has_sessions && lifetime_s > self.span_s;
        let is_tiny = self.starts < MIN_TRACE_STARTS && self.span_s < MIN_TRACE_S;
        !is_tiny && !sessions_outlast_it
    }

    /// Whether it must be made longer to last `seconds`.
    fn is_short(&self, seconds: f64) -> bool {
        self.is_paced() && !self.options.is_ramp() && self.span_s < LONG_ENOUGH * seconds
    }
}

impl WorkloadOptions {
    /// The pace of `workload`, which these options built. It is `None` if the requests are sent
    /// all at once or in a closed loop.
    pub fn pace(&self, workload: &Workload) -> Option<Pace> {
        let mut parts = self.parts(workload);
        parts.retain(LoadPart::is_paced);
        if parts.is_empty() {
            return None;
        }
        let lifetime_s = lifetime_s(workload);
        let course = if parts.iter().any(|part| part.options.is_ramp()) {
            Course::Ramp
        } else if self.rate_scale.is_some()
            || parts.iter().any(|part| part.is_sustained(lifetime_s))
        {
            Course::Sustained
        } else {
            Course::Burst
        };
        let mut rate = 0.0;
        let mut span_s: f64 = 0.0;
        for part in &parts {
            rate += part.requests as f64 / part.span_s;
            span_s = span_s.max(part.span_s);
        }
        Some(Pace {
            rate,
            span_s,
            lifetime_s,
            course,
        })
    }

    /// Whether any paced part of `workload` has only the default number of synthetic requests.
    pub fn has_default_length(&self, workload: &Workload) -> bool {
        let parts = self.parts(workload);
        parts.iter().any(|part| self.is_of_default_length(part))
    }

    /// Whether that is so for every part of it, so that one `--duration` can set them all.
    pub fn has_only_default_lengths(&self, workload: &Workload) -> bool {
        let parts = self.parts(workload);
        parts.iter().all(|part| self.is_of_default_length(part))
    }

    /// Whether [`lengthened`](Self::lengthened) would add requests to `workload`.
    pub fn is_short(&self, workload: &Workload, seconds: f64) -> bool {
        let parts = self.parts(workload);
        let seconds = common_length_s(&parts, seconds);
        parts.iter().any(|part| part.is_short(seconds))
    }

    /// The highest rate over the mean, of a `--rate-pattern` with no period. If the load has no
    /// length either, such a pattern stands for a day, in which the peak lasts for hours.
    pub fn daily_peak(&self) -> Option<f64> {
        if self.rate_pattern.is_empty() || self.rate_period.is_some() {
            return None;
        }
        let mean = self.rate_pattern.iter().sum::<f64>() / self.rate_pattern.len() as f64;
        Some(self.rate_pattern.iter().copied().fold(0.0, f64::max) / mean)
    }

    /// These options at the steady rate of their [daily peak](Self::daily_peak), if they have one.
    pub fn at_daily_peak(&self) -> Option<Self> {
        let rate_scale = Some(self.rate_scale.unwrap_or(1.0) * self.daily_peak()?);
        Some(Self {
            rate_scale,
            rate_pattern: Vec::new(),
            ..self.clone()
        })
    }

    /// Refuses a trace that is mostly one gap, such as two captures in one file. Its mean rate says
    /// nothing about its traffic, so that rate can be neither set nor searched.
    pub fn require_one_rate(&self, workload: &Workload) -> Result<(), Error> {
        for part in self.parts(workload) {
            let keeps_gaps = part.options.burstiness.is_none() && part.starts >= MIN_TRACE_STARTS;
            let Some(path) = part.options.trace.as_ref().filter(|_| keeps_gaps) else {
                continue;
            };
            let starts = workload
                .requests
                .iter()
                .filter(|request| !request.follow_up && self.own_load_of(request) == part.class);
            let mut previous = Nanos::ZERO;
            for (earlier, request) in starts.enumerate() {
                if (request.arrival - previous).as_secs() > MAX_GAP_SHARE * part.span_s {
                    let problem = format!(
                        "most of its span is one gap, after its first {earlier} requests, so it has \
                         no one rate; keep one side of the gap with --trace-start or --trace-end"
                    );
                    return Err(Error::file(path, problem));
                }
                previous = request.arrival;
            }
        }
        Ok(())
    }

    /// `workload`, which these options built, with every paced part lasting at least `seconds` and
    /// as long as the longest. It is `None` if they all do already.
    ///
    /// Synthetic load is drawn afresh. Anything else is repeated, in copies that share no text.
    pub fn lengthened(
        &self,
        workload: &Workload,
        seed: u64,
        seconds: f64,
    ) -> Result<Option<Workload>, Error> {
        let parts = self.parts(workload);
        let seconds = common_length_s(&parts, seconds);
        if !parts.iter().any(|part| part.is_short(seconds)) {
            return Ok(None);
        }
        let can_redraw = |part: &LoadPart<'_>| {
            part.is_synthetic() && !part.options.is_ramp() && part.options.rate_pattern.is_empty()
        };
        if self.rate_pattern.is_empty() && parts.iter().all(can_redraw) {
            return Ok(Some(self.redrawn(&parts, seconds).build(seed)?.workload));
        }
        let mut whole = Workload {
            classes: workload.classes.clone(),
            max_concurrency: workload.max_concurrency,
            ..Workload::default()
        };
        let mut sessions = 0;
        for part in &parts {
            let requests = self.requests_of(part, workload);
            if part.is_short(seconds) {
                append_repeated(&mut whole, &requests, seconds, &mut sessions)?;
            } else {
                edit::append(&mut whole, &requests, Nanos::ZERO, &mut sessions);
            }
        }
        edit::sort(&mut whole);
        Ok(Some(whole))
    }

    /// The first `count` paced requests of `workload`, with nothing to wait for but the server.
    pub fn backlog(&self, workload: &Workload, count: usize) -> Workload {
        let parts = self.parts(workload);
        let is_paced = |request: &&Request| {
            let class = self.own_load_of(request);
            parts
                .iter()
                .any(|part| part.class == class && part.is_paced())
        };
        let requests: Vec<Request> = workload
            .requests
            .iter()
            .filter(is_paced)
            .take(count)
            .copied()
            .collect();
        let mut backlog = edit::extract(&requests, &workload.corpus);
        for request in &mut backlog.requests {
            request.arrival = Nanos::ZERO;
        }
        backlog.classes = workload.classes.clone();
        for class in &mut backlog.classes {
            class.timeout = None;
        }
        backlog
    }

    /// Whether any class has a load of its own.
    pub fn is_mix_of_loads(&self) -> bool {
        self.class.iter().any(|spec| spec.load.is_some())
    }

    /// The class of `request`, if that has a load of its own.
    fn own_load_of(&self, request: &Request) -> Option<usize> {
        let class = usize::from(request.class);
        self.class.get(class)?.load.as_ref().map(|_| class)
    }

    /// The parts that have any requests in `workload`.
    fn parts(&self, workload: &Workload) -> Vec<LoadPart<'_>> {
        let empty = |options, class| LoadPart {
            options,
            class,
            requests: 0,
            starts: 0,
            span_s: 0.0,
        };
        // The common load comes first, and then a place for each class.
        let mut parts = vec![empty(self, None)];
        for (class, spec) in self.class.iter().enumerate() {
            parts.push(empty(spec.load.as_deref().unwrap_or(self), Some(class)));
        }
        for request in &workload.requests {
            let part = &mut parts[self.own_load_of(request).map_or(0, |class| class + 1)];
            part.requests += 1;
            if !request.follow_up {
                part.starts += 1;
                part.span_s = part.span_s.max(request.arrival.as_secs());
            }
        }
        parts.retain(|part| part.requests > 0);
        parts
    }

    fn is_of_default_length(&self, part: &LoadPart<'_>) -> bool {
        let own = part.options;
        let has_length = own.num_prompts.is_some() || own.duration.or(self.duration).is_some();
        part.is_paced() && part.is_synthetic() && !own.is_ramp() && !has_length
    }

    /// These options with each paced part lasting `seconds`.
    fn redrawn(&self, parts: &[LoadPart<'_>], seconds: f64) -> Self {
        let mut options = self.clone();
        for part in parts {
            let own = match part.class {
                Some(class) => options.class[class].load.as_deref_mut(),
                None => Some(&mut options),
            };
            let Some(own) = own else { continue };
            if part.is_paced() {
                own.num_prompts = None;
                own.duration = Some(seconds);
            } else {
                // With a count of its own, a class does not take the common load's duration.
                own.num_prompts = Some(part.requests as u32);
            }
        }
        options
    }

    fn requests_of(&self, part: &LoadPart<'_>, workload: &Workload) -> Workload {
        let is_own = |request: &&Request| self.own_load_of(request) == part.class;
        let requests: Vec<Request> = workload.requests.iter().filter(is_own).copied().collect();
        edit::extract(&requests, &workload.corpus)
    }
}

/// How long every part must last: `seconds`, or as long as the longest part.
fn common_length_s(parts: &[LoadPart<'_>], seconds: f64) -> f64 {
    parts.iter().map(|part| part.span_s).fold(seconds, f64::max)
}

/// Adds copies of `part` to `whole`, end to end, until `seconds` are filled.
fn append_repeated(
    whole: &mut Workload,
    part: &Workload,
    seconds: f64,
    sessions: &mut u32,
) -> Result<(), Error> {
    let period = edit::last_start(part);
    let end = Nanos::from_secs(seconds);
    let whole_copies = end.0 / period.0;
    let rest = edit::count_before(part, Nanos(end.0 % period.0));
    let added = part
        .requests
        .len()
        .saturating_mul(whole_copies as usize)
        .saturating_add(rest);
    edit::reserve(whole, added).map_err(Error::Options)?;
    for copy in 0..whole_copies {
        edit::append(whole, part, period * copy, sessions);
    }
    let last_copy = edit::extract(&part.requests[..rest], &part.corpus);
    edit::append(whole, &last_copy, period * whole_copies, sessions);
    Ok(())
}

/// The p99 of how long a request, or a chain of turns with its think times, stays open.
fn lifetime_s(workload: &Workload) -> f64 {
    let mut lifetimes: Vec<f32> = Vec::new();
    let mut open_chains: FxHashMap<u32, usize> = FxHashMap::default();
    for request in &workload.requests {
        let output_s = f64::from(request.output_len) * NOMINAL_TPOT_S;
        if request.follow_up
            && let Some(&chain) = open_chains.get(&request.session)
        {
            lifetimes[chain] += (request.arrival.as_secs() + output_s) as f32;
            continue;
        }
        if request.session > 0 {
            open_chains.insert(request.session, lifetimes.len());
        }
        lifetimes.push(output_s as f32);
    }
    select_by(&mut lifetimes, 0.99, RankRule::MoreThan, f32::total_cmp).map_or(0.0, f64::from)
}
