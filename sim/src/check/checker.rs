//! The observer that keeps a ledger for each replica.

use std::ops::Range;

use super::contract::{Contract, Evidence};
use super::coverage::Coverage;
use super::ledger::Ledger;
use super::terms::Terms;
use crate::{
    Arrival, Corpus, Detail, Fault, Launch, Nanos, Observer, Record, RequestId, RunError, Update,
};

/// An observer that stops a run at the first broken invariant.
#[derive(Debug)]
pub struct Checker<'a> {
    terms: Terms<'a>,
    exception: Option<OtherTerms<'a>>,
    /// By replica.
    ledgers: Vec<Ledger>,
    coverage: Coverage,
    violation: Option<RunError>,
}

/// The terms of the replicas that have a contract of their own.
#[derive(Debug)]
struct OtherTerms<'a> {
    replicas: Range<u32>,
    terms: Terms<'a>,
}

impl<'a> Checker<'a> {
    /// A checker for requests whose text is in `corpus`.
    pub fn new(contract: Contract, corpus: &'a Corpus, evidence: Evidence) -> Self {
        Self {
            terms: Terms::new(contract, corpus, evidence),
            exception: None,
            ledgers: Vec::new(),
            coverage: Coverage::default(),
            violation: None,
        }
    }

    /// Holds some `replicas`, such as a prefill pool's, to another contract.
    pub fn except(mut self, replicas: Range<u32>, contract: Contract) -> Self {
        let terms = Terms::new(contract, self.terms.corpus, self.terms.evidence);
        self.exception = Some(OtherTerms { replicas, terms });
        self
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
        if self.violation.is_none() {
            self.violation = outcome.err();
        }
        for replica in 0..self.ledgers.len() {
            let at = self.ledgers[replica].last_pass_at;
            self.apply(replica as u32, at, |ledger, terms, _| ledger.finish(terms));
        }
        match &self.violation {
            Some(violation) => Err(violation.clone()),
            None => Ok(()),
        }
    }

    /// Enters an event in a replica's ledger, unless there has been a violation already.
    fn apply(
        &mut self,
        replica: u32,
        at: Nanos,
        event: impl FnOnce(&mut Ledger, &Terms<'_>, &mut Coverage) -> Result<(), Fault>,
    ) {
        if self.violation.is_some() {
            return;
        }
        let index = replica as usize;
        if index >= self.ledgers.len() {
            self.ledgers.resize_with(index + 1, Ledger::default);
        }
        let terms = match &self.exception {
            Some(other) if other.replicas.contains(&replica) => &other.terms,
            _ => &self.terms,
        };
        if let Err(fault) = event(&mut self.ledgers[index], terms, &mut self.coverage) {
            self.violation = Some(RunError { replica, at, fault });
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
