//! Finding a request that waits for as long as others keep coming.

use std::fmt;

use dryserve_reports::text::count;
use dryserve_sim::{Launch, Observer, RequestId};

use super::violation::setting_text;
use crate::case::{Case, is_shared, step_at};

/// Fewer overtakers than this may be only the reordering of a short queue.
const MIN_OVERTAKERS: usize = 50;
/// Arrivals over fewer steps than this are a burst, in which any order is fair.
const MIN_STREAM_STEPS: u64 = 100;

/// A request that waited from the first quarter of a case's arrivals until after the last, while
/// most of the later arrivals were admitted.
#[derive(Debug, Clone, PartialEq, serde::Serialize)]
pub struct Starvation {
    /// Its id in `case`.
    pub request: RequestId,
    /// The steps for which it was not scheduled.
    pub waited_steps: u64,
    /// The later arrivals that were admitted meanwhile.
    pub overtaken_by: u64,
    /// The case that shows it.
    pub case: Case,
}

impl fmt::Display for Starvation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "request {} waited for {} steps, until arrivals stopped, while {} later arrivals were \
             admitted",
            self.request,
            count(self.waited_steps),
            count(self.overtaken_by)
        )?;
        let mut options = Vec::new();
        for (key, value) in &self.case.config {
            if !is_shared(key) {
                options.push(setting_text(key, value));
            }
        }
        if !options.is_empty() {
            write!(f, " (with {})", options.join(", "))?;
        }
        Ok(())
    }
}

/// Watches one case for [`Starvation`].
pub(super) struct StarvationWatch<'a> {
    case: &'a Case,
    first_arrival: u64,
    last_arrival: u64,
    /// By request: the step of its arrival or of its latest batch.
    waits_since: Vec<u64>,
    /// By request: whether it has been in a batch.
    admitted: Vec<bool>,
    /// The longest starvation so far.
    pub worst: Option<Starvation>,
}

impl<'a> StarvationWatch<'a> {
    pub fn new(case: &'a Case) -> Self {
        let arrivals: Vec<u64> = case
            .requests
            .iter()
            .map(|request| request.arrival_step.into())
            .collect();
        Self {
            case,
            first_arrival: arrivals.iter().copied().min().unwrap_or(0),
            last_arrival: arrivals.iter().copied().max().unwrap_or(0),
            admitted: vec![false; arrivals.len()],
            waits_since: arrivals,
            worst: None,
        }
    }

    /// Judges the wait of a request that runs at `step`.
    fn end_wait(&mut self, id: RequestId, step: u64) {
        let since = std::mem::replace(&mut self.waits_since[id as usize], step);
        let stream_steps = self.last_arrival - self.first_arrival;
        let spans_the_stream =
            since <= self.first_arrival + stream_steps / 4 && step >= self.last_arrival;
        let waited_steps = step - since;
        let is_longest = self
            .worst
            .as_ref()
            .is_none_or(|worst| waited_steps > worst.waited_steps);
        if stream_steps < MIN_STREAM_STEPS || !spans_the_stream || !is_longest {
            return;
        }
        let mut later_arrivals = 0;
        let mut overtakers = 0;
        for other in &self.case.requests {
            if u64::from(other.arrival_step) > since {
                later_arrivals += 1;
                if self.admitted[other.id as usize] {
                    overtakers += 1;
                }
            }
        }
        if overtakers >= MIN_OVERTAKERS.max(later_arrivals / 2) {
            self.worst = Some(Starvation {
                request: id,
                waited_steps,
                overtaken_by: overtakers as u64,
                case: self.case.clone(),
            });
        }
    }
}

impl Observer for StarvationWatch<'_> {
    fn on_schedule(&mut self, launch: &Launch<'_>) {
        // Ranks overtake each other under any policy.
        let [output] = launch.outputs else { return };
        let step = step_at(launch.at);
        for entry in &output.scheduled {
            self.end_wait(entry.id, step);
        }
        for entry in &output.scheduled {
            self.admitted[entry.id as usize] = true;
        }
    }
}
