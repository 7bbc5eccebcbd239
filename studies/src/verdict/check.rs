//! How a run did against one condition.

use dryserve_reports::text::{millis, percent};
use dryserve_reports::{Latency, Slo};
use serde::{Deserialize, Deserializer, Serialize};

use super::targets::Goodput;

/// How a run did against one target, or against a condition that all targets rest on.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Check {
    /// What is measured, such as `TTFT p99`.
    pub name: String,
    /// The target, in words.
    pub target: String,
    /// The result, in words.
    pub result: String,
    /// Whether the target is met.
    pub met: bool,
    /// How much of its allowance the run uses: 1 is all. It is infinite, or `null` in JSON, if
    /// unserved requests decide it.
    #[serde(rename = "strain", deserialize_with = "infinite_if_null")]
    pub share_of_limit: f64,
    /// The result in milliseconds, or as a share of requests, if it is a number.
    pub value: Option<f64>,
    /// The window or the longer run that gave the result, unless it is of the whole run.
    pub scope: Option<String>,
    /// What it is about.
    pub subject: CheckSubject,
}

/// What a [`Check`] is about.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckSubject {
    /// A target on this latency. For a class with two limits, it is the one that more requests miss.
    Latency(Latency),
    /// The fleet keeps up with the rate.
    Queue,
    /// The client's concurrency cap holds no requests back.
    ConcurrencyCap,
    /// No request is cut short or rejected for its length.
    RequestLength,
}

fn infinite_if_null<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
    Ok(Option::deserialize(deserializer)?.unwrap_or(f64::INFINITY))
}

impl Check {
    /// A target on a latency. `value_ms` is infinite if unserved requests decide it, and `None` if
    /// no request has this latency.
    pub(crate) fn of_latency(slo: &Slo, value_ms: Option<f64>) -> Self {
        let result = match value_ms {
            None => "no such latency".to_owned(),
            Some(f64::INFINITY) => "unbounded".to_owned(),
            Some(value_ms) => millis(value_ms),
        };
        Self {
            name: slo.key.title(),
            target: format!("at most {}", millis(slo.limit_ms)),
            result,
            met: value_ms.is_none_or(|value_ms| value_ms <= slo.limit_ms),
            share_of_limit: value_ms.unwrap_or(0.0) / slo.limit_ms,
            value: value_ms.filter(|value_ms| value_ms.is_finite()),
            scope: None,
            subject: CheckSubject::Latency(slo.key.latency),
        }
    }

    /// A class's target, of whose requests the share `attained` met its limits.
    pub(crate) fn of_goodput(goodput: &Goodput, attained: f64, latency: Latency) -> Self {
        Self {
            name: goodput.name(),
            target: format!("at least {}", percent(goodput.share)),
            result: percent(attained),
            met: attained >= goodput.share - 1e-12,
            share_of_limit: (1.0 - attained) / (1.0 - goodput.share).max(1e-9),
            value: Some(attained),
            scope: None,
            subject: CheckSubject::Latency(latency),
        }
    }

    /// Whether the backlog drains.
    pub(crate) fn of_queue(is_overloaded: bool) -> Self {
        let result = if is_overloaded {
            "keeps growing"
        } else {
            "drains"
        };
        Self::of_condition(
            CheckSubject::Queue,
            "Queue",
            "drains",
            result,
            !is_overloaded,
        )
    }

    /// A condition that either holds or does not.
    pub(crate) fn of_condition(
        subject: CheckSubject,
        name: &str,
        target: &str,
        result: &str,
        met: bool,
    ) -> Self {
        Self {
            name: name.to_owned(),
            target: target.to_owned(),
            result: result.to_owned(),
            met,
            share_of_limit: if met { 0.0 } else { f64::INFINITY },
            value: None,
            scope: None,
            subject,
        }
    }

    /// The latency that it is about, if it is one of the user's targets.
    pub fn latency(&self) -> Option<Latency> {
        match self.subject {
            CheckSubject::Latency(latency) => Some(latency),
            _ => None,
        }
    }

    /// Whether `other` judges the same thing.
    pub(crate) fn has_same_target(&self, other: &Self) -> bool {
        self.name == other.name && self.target == other.target
    }

    /// The result with its scope, such as `1.2 s from 2 h to 3 h`.
    pub(crate) fn scoped_result(&self) -> String {
        match &self.scope {
            Some(scope) => format!("{} {scope}", self.result),
            None => self.result.clone(),
        }
    }

    /// The result as a clause.
    pub(crate) fn clause(&self) -> String {
        let result = self.scoped_result();
        match self.subject {
            CheckSubject::Latency(_) if self.share_of_limit.is_finite() => {
                format!("{} is {result}", self.name)
            }
            CheckSubject::Latency(_) => format!(
                "{} is {result}, since too many requests were not served as they asked",
                self.name
            ),
            CheckSubject::Queue => format!("the queue {result}"),
            CheckSubject::ConcurrencyCap => format!("--max-concurrency {result}"),
            CheckSubject::RequestLength => format!("requests are too long ({result})"),
        }
    }
}

/// Whether every check is met.
pub(crate) fn all_met(checks: &[Check]) -> bool {
    checks.iter().all(|check| check.met)
}

/// The checks that are missed, as clauses in a list.
pub(crate) fn faults(checks: &[Check]) -> String {
    let mut clauses: Vec<_> = checks
        .iter()
        .filter(|check| !check.met)
        .map(Check::clause)
        .collect();
    let last = clauses.pop().unwrap_or_default();
    if clauses.is_empty() {
        last
    } else {
        format!("{} and {last}", clauses.join(", "))
    }
}

/// The check that is furthest over its target, or else closest to it. The user's targets come
/// before the conditions that they rest on.
pub(crate) fn tightest(checks: &[Check]) -> Option<&Check> {
    let key = |check: &Check| (!check.met, check.latency().is_some(), check.share_of_limit);
    checks
        .iter()
        .reduce(|most, check| if key(check) > key(most) { check } else { most })
}

/// Replaces each of `checks` by its like in `others` if that is worse, and adds those without one.
pub(crate) fn keep_worst(checks: &mut Vec<Check>, others: impl IntoIterator<Item = Check>) {
    for other in others {
        match checks
            .iter_mut()
            .find(|check| check.has_same_target(&other))
        {
            Some(check) if other.share_of_limit > check.share_of_limit => *check = other,
            Some(_) => {}
            None => checks.push(other),
        }
    }
}
