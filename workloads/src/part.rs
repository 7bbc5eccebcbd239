//! `--trace-part`: disjoint windows of a trace, which stand in for seeds where nothing is random.

use std::fmt;
use std::str::FromStr;

use dryserve_sim::Workload;
use rustc_hash::FxHashMap;

use crate::error::require;
use crate::{Error, edit};

/// A window with fewer requests than this says too little about latency to count as a repeat.
pub const MIN_WINDOW_REQUESTS: usize = 50;

/// One of several consecutive windows of a trace, written `K/N`. They start equal numbers of
/// requests, and a turn with a think time goes with the turn before it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TracePart {
    /// Counted from 0.
    index: u32,
    count: u32,
}

impl TracePart {
    /// The whole trace.
    pub const WHOLE: Self = Self { index: 0, count: 1 };

    /// Each of the `count` windows of a whole, in order.
    pub fn all(count: u32) -> impl Iterator<Item = Self> {
        (0..count).map(move |index| Self { index, count })
    }

    /// The window `inner` of this window.
    pub fn narrowed(self, inner: Self) -> Self {
        Self {
            index: self
                .index
                .saturating_mul(inner.count)
                .saturating_add(inner.index),
            count: self.count.saturating_mul(inner.count),
        }
    }

    /// Its requests of a sorted workload, the first at time zero.
    pub(crate) fn cut_from(self, workload: &Workload) -> Result<Workload, Error> {
        let starts = edit::start_count(workload) as u64;
        require!(
            starts >= self.count.into(),
            "--trace-part {self} needs a request for each part, and the trace starts only \
             {starts}: use fewer parts"
        );
        let mut kept = Vec::new();
        let mut is_session_kept = FxHashMap::default();
        let mut started = 0;
        for request in &workload.requests {
            let is_kept = if request.follow_up {
                is_session_kept.get(&request.session) == Some(&true)
            } else {
                let is_inside = started * u64::from(self.count) / starts == u64::from(self.index);
                started += 1;
                is_session_kept.insert(request.session, is_inside);
                is_inside
            };
            if is_kept {
                kept.push(*request);
            }
        }
        let mut part = edit::extract(&kept, &workload.corpus);
        edit::rewind(&mut part);
        Ok(part)
    }
}

/// How many windows of a useful size `workload` can be cut into.
pub(crate) fn max_windows(workload: &Workload) -> u32 {
    edit::start_count(workload).min(workload.requests.len() / MIN_WINDOW_REQUESTS) as u32
}

impl FromStr for TracePart {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let (number, count) = text.split_once('/').unwrap_or_default();
        match (number.trim().parse::<u32>(), count.trim().parse::<u32>()) {
            (Ok(number), Ok(count)) if (1..=count).contains(&number) => Ok(Self {
                index: number - 1,
                count,
            }),
            _ => Err(Error::Options(
                "a part is K/N with K from 1 to N, such as `2/5`".to_owned(),
            )),
        }
    }
}

impl fmt::Display for TracePart {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}/{}", u64::from(self.index) + 1, self.count)
    }
}

dryserve_settings::text_setting!(TracePart);
