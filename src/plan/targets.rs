//! What a fleet must do to pass.

use dryserve_reports::text::{millis, percent};
use dryserve_reports::{Latency, Slo, Verdict};
use dryserve_sim::{Class, Nanos, UnknownName};
use serde::Serialize;

use super::Attainment;
use crate::jobs::Figures;
use crate::{Error, Load};

/// The name of the check that the backlog does not grow.
pub(super) const QUEUE: &str = "Queue";
const DEFAULT_ATTAINMENT: f64 = 0.99;

/// How a run did against one target.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Check {
    /// What is measured, such as `TTFT p99`.
    pub name: String,
    /// The target, in words.
    pub target: String,
    /// The result, in words.
    pub result: String,
    /// Whether the target is met.
    pub met: bool,
    /// How much of its allowance the run uses: 1 is all. It is infinite if unserved requests decide it.
    pub strain: f64,
    /// The latency that it is about or, of a class's two, the one whose p99 is nearer its limit.
    #[serde(skip)]
    pub latency: Option<Latency>,
}

impl Check {
    /// The check of a target on a latency.
    pub(super) fn of(verdict: &Verdict) -> Self {
        let Verdict { slo, met, value_ms } = *verdict;
        let (words, strain) =
            if met { ("no such latency", 0.0) } else { ("too many unserved", f64::INFINITY) };
        Self {
            name: slo.key.title(),
            latency: Some(slo.key.latency),
            target: format!("at most {}", millis(slo.limit_ms)),
            result: value_ms.map_or(words.to_owned(), millis),
            met,
            strain: value_ms.map_or(strain, |value| value / slo.limit_ms),
        }
    }

    pub(super) fn is_queue(&self) -> bool {
        self.name == QUEUE
    }

    /// The result as a clause.
    pub(super) fn clause(&self) -> String {
        match self.strain.is_finite() {
            _ if self.is_queue() => format!("the queue {}", self.result),
            true => format!("{} is {}", self.name, self.result),
            false => format!("{} has {}", self.name, self.result),
        }
    }
}

/// The targets of a plan.
#[derive(Debug, Clone)]
pub(super) struct Targets {
    pub slos: Vec<Slo>,
    pub classes: Vec<Class>,
    /// The share of each class that must meet its targets, or 0 if it has none.
    pub attainment: Vec<f64>,
}

impl Targets {
    pub fn new(load: &Load, wanted: &[Attainment]) -> Result<Self, Error> {
        let classes = load.workload.classes.clone();
        let has_targets = |class: &Class| class.ttft_target.or(class.tpot_target).is_some();
        for Attainment { class: name, .. } in wanted {
            let mut named = classes
                .iter()
                .filter(|class| name.as_ref().is_none_or(|name| *name == class.name))
                .peekable();
            if let (Some(name), None) = (name, named.peek()) {
                return Err(UnknownName::new(
                    "class",
                    name,
                    classes.iter().map(|class| &class.name),
                )
                .into());
            }
            if !named.any(has_targets) {
                let cure = "--attainment needs a class with targets, such as --class name=chat,ttft_ms=500,tpot_ms=50";
                return Err(Error::Input(cure.to_owned()));
            }
        }
        let share = |class: &Class| {
            let last = |name| wanted.iter().rfind(|wanted| wanted.class.as_ref() == name);
            let given = last(Some(&class.name)).or(last(None)).map(|wanted| wanted.share);
            if has_targets(class) { given.unwrap_or(DEFAULT_ATTAINMENT) } else { 0.0 }
        };
        Ok(Self {
            slos: load.slos.clone(),
            attainment: classes.iter().map(share).collect(),
            classes,
        })
    }

    /// The index, the class and the share of each class that has targets.
    pub fn goodputs(&self) -> impl Iterator<Item = (usize, &Class, f64)> {
        let all = self.classes.iter().zip(&self.attainment).enumerate();
        all.filter(|(_, (_, share))| **share > 0.0)
            .map(|(index, (class, &share))| (index, class, share))
    }

    /// Whether any target is on the time between tokens.
    pub fn limit_decoding(&self) -> bool {
        self.slos.iter().any(|slo| matches!(slo.key.latency, Latency::Tpot | Latency::Itl))
            || self.classes.iter().any(|class| class.tpot_target.is_some())
    }

    /// Each target in words.
    pub fn words(&self) -> Vec<String> {
        let slos = self
            .slos
            .iter()
            .map(|slo| format!("{} at most {}", slo.key.title(), millis(slo.limit_ms)));
        let classes = self.goodputs().map(|(_, class, share)| {
            format!("{} of {} within {}", percent(share), class.name, limits(class))
        });
        slos.chain(classes).collect()
    }

    /// How a run did against each target, and last whether its queue drained.
    pub fn checks(&self, run: &Figures) -> Vec<Check> {
        let summary = &run.summary;
        let classes = self.goodputs().map(|(index, class, share)| {
            let (attained, ttft_ms, tpot_ms) = match summary.classes.get(index) {
                Some(own) => (own.attainment, own.p99_ttft_ms, own.p99_tpot_ms),
                None => (summary.attainment, summary.p99_ttft_ms, summary.p99_tpot_ms),
            };
            let attained = attained.unwrap_or(1.0);
            let used = |ms: Option<f64>, limit: Option<Nanos>| Some(ms? / limit?.as_millis());
            let is_tpot = used(tpot_ms, class.tpot_target) > used(ttft_ms, class.ttft_target);
            Check {
                name: format!("{} within {}", class.name, limits(class)),
                target: format!("at least {}", percent(share)),
                result: percent(attained),
                latency: Some(if is_tpot { Latency::Tpot } else { Latency::Ttft }),
                met: attained >= share - 1e-12,
                strain: (1.0 - attained) / (1.0 - share).max(1e-9),
            }
        });
        let queue = summary.overloaded.map(|overloaded| Check {
            name: QUEUE.to_owned(),
            latency: None,
            target: "drains".to_owned(),
            result: if overloaded { "keeps growing" } else { "drains" }.to_owned(),
            met: !overloaded,
            strain: if overloaded { f64::INFINITY } else { 0.0 },
        });
        run.verdicts.iter().map(Check::of).chain(classes).chain(queue).collect()
    }

    pub fn are_met(&self, run: &Figures) -> bool {
        self.checks(run).iter().all(|check| check.met)
    }
}

/// The check that is furthest over its target, or else closest to it. The queue comes last.
pub(super) fn tightest(checks: &[Check]) -> Option<&Check> {
    let key = |check: &Check| (!check.met, !check.is_queue(), check.strain);
    checks.iter().reduce(|most, check| if key(check) > key(most) { check } else { most })
}

fn limits(class: &Class) -> String {
    let limits = [("TTFT", class.ttft_target), ("TPOT", class.tpot_target)].into_iter();
    let words =
        limits.filter_map(|(name, limit)| Some(format!("{name} {}", millis(limit?.as_millis()))));
    words.collect::<Vec<_>>().join(" and ")
}
