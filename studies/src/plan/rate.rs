//! The highest rate that a fleet sustains.

use serde::Serialize;

use super::layout::SizedFleet;
use super::margins::{FleetTrial, Standard, backlog_throughput, passes};
use super::planner::Planner;
use super::question::rounded;
use crate::jobs::Job;
use crate::verdict::TAIL_REQUESTS;
use crate::{Error, LoadForm};

/// The search ends once it has the rate to within this factor.
const PRECISION: f64 = 1.01;
/// It looks no further than this factor from where it starts.
const RANGE: f64 = 1024.0;
/// The first step down from a rate that passes the screen and fails a later run. Each is larger.
const FIRST_RETREAT: f64 = 1.03;

/// The most that a fleet sustains.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct MaxRate {
    /// Requests a second.
    pub request_rate: f64,
    /// The same as a multiple of the workload's own rate.
    pub factor: f64,
    /// Whether it is the fleet's full throughput that sets it, rather than a target.
    pub saturated: bool,
    /// That throughput in requests a second, under a standing backlog, if it was measured.
    pub full_throughput: Option<f64>,
}

/// A search for the highest rate of one fleet.
pub(super) struct RateSearch<'a> {
    pub planner: &'a Planner<'a>,
    /// The fleet at the workload's own rate.
    pub fleet: SizedFleet<'a>,
    pub standard: Standard,
    /// Whether it is known to pass at that rate.
    pub is_known_to_pass: bool,
}

/// Multiples of the workload's rate: the highest that passes, and the lowest that does not.
struct Bracket {
    passes: Option<f64>,
    misses: Option<f64>,
    /// No lower one is tried.
    least: f64,
}

impl Bracket {
    /// The next multiple to try. Until one passes, each is the last miss over `retreat`.
    fn next(&self, retreat: f64) -> Option<f64> {
        let factor = match (self.passes, self.misses) {
            (Some(passes), Some(misses)) if misses <= passes * PRECISION => return None,
            (Some(passes), Some(misses)) => (passes * misses).sqrt().max(misses / retreat),
            (Some(passes), None) => Some(passes * 2.0).filter(|&factor| factor <= RANGE)?,
            (None, Some(misses)) => {
                Some(misses / retreat).filter(|&factor| factor >= self.least)?
            }
            (None, None) => 1.0,
        };
        Some(rounded(factor, 4))
    }

    fn record(&mut self, factor: f64, has_passed: bool) {
        if has_passed {
            self.passes = Some(factor);
        } else {
            self.misses = Some(factor);
        }
    }
}

impl RateSearch<'_> {
    /// The highest rate, or `None` if the load has no rate or none is low enough.
    pub fn highest(&self) -> Result<Option<MaxRate>, Error> {
        let question = self.planner.question;
        let Some(rate) = question.rate else {
            return Ok(None);
        };
        let full_throughput = self.full_throughput()?;
        let full = match (full_throughput, question.sustained_rate) {
            (Some(throughput), Some(sustained_rate)) => Some(throughput / sustained_rate),
            _ => None,
        };
        let known = self.is_known_to_pass.then_some(1.0);
        let least = question.least_factor().max(full.unwrap_or(1.0) / RANGE);
        let mut bracket = Bracket {
            passes: known,
            misses: full,
            least,
        };

        // The screen alone finds a rate that is nearly right, for one run a step.
        while let Some(factor) = bracket.next(2.0) {
            let screened = self.planner.run(vec![self.screen(factor)])?;
            bracket.record(factor, passes(&screened[0]));
        }
        if let Some(factor) = bracket.passes
            && bracket.passes != known
            && !self.passes(factor)?
        {
            bracket.passes = known;
            bracket.misses = Some(factor);
            let mut retreat = FIRST_RETREAT;
            while let Some(factor) = bracket.next(retreat) {
                bracket.record(factor, self.passes(factor)?);
                retreat = (retreat * retreat).min(2.0);
            }
        }
        Ok(bracket.passes.map(|factor| MaxRate {
            request_rate: rate * factor,
            factor,
            saturated: full.is_some() && bracket.misses == full,
            full_throughput,
        }))
    }

    /// Whether the fleet passes at this multiple of the workload's rate.
    pub fn passes(&self, factor: f64) -> Result<bool, Error> {
        let layout = self.fleet.layout.at_rate(self.planner.question, factor);
        Ok(FleetTrial::new(
            self.planner,
            layout.sized(self.fleet.replicas),
            self.standard,
        )
        .run()?
        .is_ok())
    }

    fn screen(&self, factor: f64) -> Job {
        let layout = self.fleet.layout.at_rate(self.planner.question, factor);
        let job = FleetTrial::new(
            self.planner,
            layout.sized(self.fleet.replicas),
            self.standard,
        )
        .screen();
        // With no backlog to cap the rate, only a long run can show that it is too high.
        match (self.standard, self.planner.question.sustained_rate) {
            (Standard::Bare, Some(_)) => Job {
                form: LoadForm::Sustained(TAIL_REQUESTS),
                ..job
            },
            _ => job,
        }
    }

    fn full_throughput(&self) -> Result<Option<f64>, Error> {
        let trial = FleetTrial::new(self.planner, self.fleet, self.standard);
        let job = trial
            .backlog_job()
            .filter(|_| self.standard == Standard::WithMargins);
        let outcomes = self.planner.run(Vec::from_iter(job))?;
        Ok(outcomes.first().and_then(backlog_throughput))
    }
}
