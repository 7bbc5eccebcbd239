//! Keeping a user's policy from changing a result by fast-forwarding.
//!
//! Fast-forwarding takes a policy at its word, and observers of every step turn it off. A policy
//! whose word is false would so give each command another answer. It is therefore tried both ways
//! on the start of the load, and takes every step if that shows a difference.

use dryserve_policies::FastForwarding;
use dryserve_sim::check::compare_fast_forwarded;
use dryserve_sim::{Detail, Observer, Record, RequestId, RunError, RunResult, Workload};

use super::Fleet;

/// A trial lasts until this many requests have ended, or a hundredth of the load if that is more.
const TRIAL_REQUESTS: usize = 64;

/// Asks for a level of detail, and stops the run once so many requests have ended.
struct TrialWatch {
    detail: Detail,
    requests_left: usize,
}

impl Observer for TrialWatch {
    fn detail(&self) -> Detail {
        self.detail
    }

    fn on_finish(&mut self, _: RequestId, _: &Record) {
        self.requests_left = self.requests_left.saturating_sub(1);
    }

    fn wants_to_stop(&self) -> bool {
        self.requests_left == 0
    }
}

impl Fleet {
    /// Serves `workload`. The result does not depend on the observers.
    pub fn simulate(
        &self,
        workload: &Workload,
        seed: u64,
        observers: &mut [&mut dyn Observer],
    ) -> Result<RunResult, RunError> {
        if !self.has_untested_fast_forwarding() {
            return self.simulate_once(workload, seed, observers);
        }
        if self.try_fast_forwarding(workload, seed).is_err() {
            let mut every_step = TrialWatch {
                detail: Detail::Steps,
                requests_left: usize::MAX,
            };
            let mut all: Vec<&mut dyn Observer> = vec![&mut every_step];
            for observer in observers {
                all.push(&mut **observer);
            }
            return self.simulate_once(workload, seed, &mut all);
        }
        let takes_every_step = observers
            .iter()
            .any(|observer| observer.detail() >= Detail::Steps);
        let result = self.simulate_once(workload, seed, observers)?;
        if takes_every_step && !result.stopped_early {
            // A difference after the trial is an error, rather than a second answer.
            compare_fast_forwarded(&result, &self.simulate_once(workload, seed, &mut []))?;
        }
        Ok(result)
    }

    /// Serves the start of `workload` with and without fast-forwarding, and fails if they differ.
    pub(crate) fn try_fast_forwarding(
        &self,
        workload: &Workload,
        seed: u64,
    ) -> Result<(), RunError> {
        if !self.has_untested_fast_forwarding() {
            return Ok(());
        }
        let requests_left = TRIAL_REQUESTS.max(workload.requests.len() / 100);
        let run = |detail| {
            let mut watch = TrialWatch {
                detail,
                requests_left,
            };
            self.simulate_once(workload, seed, &mut [&mut watch])
        };
        compare_fast_forwarded(&run(Detail::Steps)?, &run(Detail::Requests))
    }

    fn has_untested_fast_forwarding(&self) -> bool {
        self.configured.blueprint.fast_forwarding == FastForwarding::Untested
            || self
                .prefill
                .as_deref()
                .is_some_and(Self::has_untested_fast_forwarding)
    }
}
