//! The invariant checker.
//!
//! It keeps its own ledger of requests and pages from the [`SchedulerOutput`](crate::SchedulerOutput)s,
//! and shares no logic with the allocator. So it can audit a real engine's steps as well as ours.

/// Returns a [`Fault`](crate::Fault) for an invariant unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $invariant:ident, $($explanation:tt)+) => {
        if !$condition {
            return Err(crate::Fault { invariant: crate::Invariant::$invariant, explanation: format!($($explanation)+) });
        }
    };
}

mod contract;
mod entry;
mod fast_forwarding;
mod ledger;
mod pages;
mod progress;

use std::ops::Range;

pub use contract::{Contract, Evidence, Promise};
pub use fast_forwarding::{compare_fast_forwarded, fast_forwarding_error};
use ledger::Ledger;

use crate::{
    Arrival, Corpus, Detail, Fault, Invariant, Launch, Nanos, Observer, Record, RequestId,
    RunError, Update,
};

/// How often the events that stress a scheduler occurred, so that a pass means something.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Coverage {
    /// Batches with tokens.
    pub steps: u64,
    /// Context chunks after a request's first.
    pub chunks: u64,
    /// Admissions with a prefix-cache hit.
    pub hits: u64,
    /// Full pages that nobody held and that were handed out for other content.
    pub evictions: u64,
    /// Preemptions.
    pub preemptions: u64,
    /// Those of a request that was in a batch in flight.
    pub preemptions_in_flight: u64,
    /// Requests aborted by their clients or dropped by the scheduler.
    pub aborts: u64,
    /// Entries with draft tokens.
    pub drafts: u64,
    /// Pages that left a sliding window.
    pub window_frees: u64,
    /// Batches of a rank that ran only a dummy.
    pub dummies: u64,
}

impl Coverage {
    /// Each count with its name.
    pub fn counts(&self) -> [(&'static str, u64); 10] {
        [
            ("steps", self.steps),
            ("chunks", self.chunks),
            ("hits", self.hits),
            ("evictions", self.evictions),
            ("preemptions", self.preemptions),
            ("preemptions_in_flight", self.preemptions_in_flight),
            ("aborts", self.aborts),
            ("drafts", self.drafts),
            ("window_frees", self.window_frees),
            ("dummies", self.dummies),
        ]
    }
}

/// What every part of the ledger reads.
#[derive(Debug)]
struct Terms<'a> {
    contract: Contract,
    corpus: &'a Corpus,
    evidence: Evidence,
    /// One bit for each invariant that can be checked.
    checked: u64,
}

impl Terms<'_> {
    fn checks(&self, invariant: Invariant) -> bool {
        self.checked >> invariant as u32 & 1 == 1
    }
}

/// An observer that stops a run at the first broken invariant.
#[derive(Debug)]
pub struct Checker<'a> {
    terms: Terms<'a>,
    /// Replicas that have other terms.
    exception: Option<(Range<u32>, Terms<'a>)>,
    replicas: Vec<Ledger>,
    coverage: Coverage,
    violation: Option<RunError>,
}

impl<'a> Checker<'a> {
    /// A checker for requests whose text is in `corpus`.
    pub fn new(contract: Contract, corpus: &'a Corpus, mut evidence: Evidence) -> Self {
        evidence.page_ids &= !contract.recomputes;
        let visible = Invariant::ALL
            .iter()
            .filter(|&&invariant| contract.blind_spot(invariant, evidence).is_none());
        let checked = visible.fold(0, |bits, &invariant| bits | 1 << invariant as u32);
        let terms = Terms {
            contract,
            corpus,
            evidence,
            checked,
        };
        Self {
            terms,
            exception: None,
            replicas: Vec::new(),
            coverage: Coverage::default(),
            violation: None,
        }
    }

    /// Holds some `replicas`, such as a prefill pool's, to another contract.
    pub fn except(self, replicas: Range<u32>, contract: Contract) -> Self {
        Self {
            exception: Some((
                replicas,
                Self::new(contract, self.terms.corpus, self.terms.evidence).terms,
            )),
            ..self
        }
    }

    /// What has occurred so far.
    pub fn coverage(&self) -> Coverage {
        self.coverage
    }

    /// The first violation so far, without the checks that need the end of the run.
    pub fn violation(&self) -> Option<&RunError> {
        self.violation.as_ref()
    }

    /// The first violation of a run that has ended in `outcome`: one seen on the way, the one
    /// that ended it, or one that only its end shows.
    pub fn conclude(&mut self, outcome: Result<(), RunError>) -> Result<(), RunError> {
        self.violation = self.violation.take().or(outcome.err());
        for replica in 0..self.replicas.len() {
            let at = self.replicas[replica].last_pass;
            self.apply(replica as u32, at, |ledger, terms, _| ledger.finish(terms));
        }
        self.violation.clone().map_or(Ok(()), Err)
    }

    fn apply(
        &mut self,
        replica: u32,
        at: Nanos,
        event: impl FnOnce(&mut Ledger, &Terms<'_>, &mut Coverage) -> Result<(), Fault>,
    ) {
        if self.replicas.len() <= replica as usize {
            self.replicas
                .resize_with(replica as usize + 1, Ledger::default);
        }
        if self.violation.is_none() {
            let terms = self
                .exception
                .as_ref()
                .filter(|(replicas, _)| replicas.contains(&replica))
                .map_or(&self.terms, |(_, terms)| terms);
            let outcome = event(
                &mut self.replicas[replica as usize],
                terms,
                &mut self.coverage,
            );
            self.violation = outcome.err().map(|fault| RunError { replica, at, fault });
        }
    }
}

impl Observer for Checker<'_> {
    fn detail(&self) -> Detail {
        Detail::Pages
    }

    fn on_arrival(&mut self, arrival: &Arrival<'_>) {
        self.apply(arrival.replica, arrival.at, |ledger, terms, _| {
            ledger.arrive(arrival.id, arrival.request, terms)
        });
    }

    fn on_schedule(&mut self, launch: &Launch<'_>) {
        self.apply(launch.replica, launch.at, |ledger, terms, coverage| {
            ledger.schedule(launch, terms, coverage)
        });
    }

    fn on_update(&mut self, update: &Update<'_>) {
        self.apply(update.replica, update.at, |ledger, terms, coverage| {
            ledger.update(update, terms, coverage)
        });
    }

    fn on_finish(&mut self, id: RequestId, record: &Record) {
        if !record.outcome.is_completed() {
            self.apply(record.replica.into(), record.end, |ledger, _, coverage| {
                coverage.aborts += u64::from(ledger.abort(id));
                Ok(())
            });
        }
    }

    fn on_loss(&mut self, replica: u32, at: Nanos) {
        self.apply(replica, at, |ledger, _, _| {
            *ledger = Ledger::default();
            Ok(())
        });
    }

    fn wants_to_stop(&self) -> bool {
        self.violation.is_some()
    }
}
