//! What a check found, in words and as JSON.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use dryserve_reports::Table;
use dryserve_reports::text::{count, percent};
use dryserve_sim::check::Coverage;
use dryserve_sim::{Invariant, RunError};
use serde_json::{Value, json};

use super::cause::find_cause;
use super::starvation::Starvation;
use crate::case::{Case, Line, step_at};

/// The steps that a failure shows.
pub(super) const LAST_STEPS: usize = 8;
/// The items of a list, and the requests of a case, that a failure shows.
const SHOWN: usize = 12;

/// The outcome of a [`Search`](super::Search) or an [`Audit`](super::Audit).
#[derive(Debug, Clone, PartialEq)]
pub struct Report {
    /// The policy or the file that was checked.
    pub subject: String,
    /// The cases that were tried, up to and including the one whose failure is reported.
    pub cases: u64,
    /// For each kind of event: how often it occurred, and in how many cases.
    pub events: Vec<(&'static str, u64, u64)>,
    /// Known faults of the engine, whose settings were not drawn.
    pub avoided: BTreeSet<&'static str>,
    /// Known faults of the engine that the named options allow.
    pub possible: BTreeSet<&'static str>,
    /// The invariants that a stream cannot show, by what it lacks.
    pub unchecked: BTreeMap<&'static str, Vec<Invariant>>,
    /// How many cases starved a request. That alone breaks no invariant.
    pub starved_cases: u64,
    /// The longest of those waits.
    pub starvation: Option<Starvation>,
    /// What was broken, if anything.
    pub violation: Option<Violation>,
}

/// A broken invariant.
#[derive(Debug, Clone, PartialEq)]
pub struct Violation {
    /// Which one.
    pub invariant: Invariant,
    /// The step at which it shows.
    pub step: u64,
    /// What happened.
    pub explanation: String,
    /// The earlier event that led to it, if one stands out.
    pub cause: Option<String>,
    /// A case that shows it, unless it is in a recorded stream.
    pub case: Option<Case>,
    /// The step of the cause, and the last steps. Of several empty steps only the first is kept.
    pub last_steps: Vec<Line>,
}

impl Violation {
    pub(super) fn new(error: RunError, case: Option<Case>, mut lines: Vec<Line>) -> Self {
        let mut step = step_at(error.at);
        if error.fault.invariant == Invariant::NoDeadlock {
            // It shows at the first of the empty steps that it ends in.
            let last_busy = lines.iter().rposition(|line| !line.scheduled.is_empty());
            step = lines
                .get(last_busy.map_or(0, |index| index + 1))
                .map_or(step, |line| line.step);
        }
        lines.retain(|line| line.step <= step);
        let cause = case
            .as_ref()
            .and_then(|case| find_cause(&error.fault, case, &lines, step));
        let last_steps = telling_steps(lines, step, cause.as_ref().map(|cause| cause.step));
        Self {
            invariant: error.fault.invariant,
            step,
            explanation: error.fault.explanation,
            cause: cause.map(|cause| cause.words),
            case,
            last_steps,
        }
    }
}

/// The lines of the cause's step, and the last lines up to `step` that say anything new.
fn telling_steps(lines: Vec<Line>, step: u64, cause_step: Option<u64>) -> Vec<Line> {
    let mut telling = Vec::new();
    let mut follows_empty = false;
    for line in lines {
        let is_empty = line.scheduled.is_empty()
            && line.preempted.is_empty()
            && line.finished.is_empty()
            && line.emitted.is_empty();
        if !(is_empty && follows_empty) || line.step == step || Some(line.step) == cause_step {
            telling.push(line);
        }
        follows_empty = is_empty;
    }
    let last = telling.split_off(telling.len().saturating_sub(LAST_STEPS));
    telling.retain(|line| Some(line.step) == cause_step);
    telling.extend(last);
    telling
}

impl Report {
    pub(super) fn new(subject: String) -> Self {
        let events = Coverage::default()
            .counts()
            .map(|(name, _)| (name, 0, 0))
            .to_vec();
        Self {
            subject,
            cases: 0,
            events,
            avoided: BTreeSet::new(),
            possible: BTreeSet::new(),
            unchecked: BTreeMap::new(),
            starved_cases: 0,
            starvation: None,
            violation: None,
        }
    }

    pub(super) fn count(&mut self, coverage: &Coverage) {
        for ((_, times, cases), (_, count)) in self.events.iter_mut().zip(coverage.counts()) {
            (*times, *cases) = (*times + count, *cases + u64::from(count > 0));
        }
    }

    pub(super) fn note_starvation(&mut self, found: Option<&Starvation>) {
        let Some(found) = found else { return };
        self.starved_cases += 1;
        if self
            .starvation
            .as_ref()
            .is_none_or(|worst| found.waited_steps > worst.waited_steps)
        {
            self.starvation = Some(found.clone());
        }
    }

    /// The report as `--json` prints it.
    pub fn to_json(&self) -> Value {
        let violation = self.violation.as_ref().map(|violation| {
            let Violation { invariant, step, explanation, cause, case, last_steps } = violation;
            json!({"invariant": invariant.name(), "step": step, "case": case, "explanation": explanation, "cause": cause, "last_steps": last_steps})
        });
        let events: Value = self
            .events
            .iter()
            .map(|(name, times, cases)| (*name, json!({"times": times, "cases": cases})))
            .collect();
        let unchecked = self.unchecked.iter().flat_map(|(reason, invariants)| {
            invariants
                .iter()
                .map(move |invariant| (invariant.name(), *reason))
        });
        json!({
            "cases": self.cases,
            "violation": violation,
            "starved_cases": self.starved_cases,
            "starvation": self.starvation,
            "events": events,
            "unchecked": unchecked.collect::<Value>(),
            "avoided": self.avoided,
            "possible": self.possible,
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let subject = dryserve_reports::text::printable(&self.subject);
        if let Some(violation) = &self.violation {
            return write!(f, "{subject} {violation}");
        }
        let plural = if self.cases == 1 { "" } else { "s" };
        write!(
            f,
            "{subject} breaks no invariant in {} case{plural}",
            count(self.cases)
        )?;
        match &self.starvation {
            Some(worst) => writeln!(
                f,
                ", but it STARVES requests in {} of them.\nAt worst, {worst}.\nTo fail it \
                 for overtaking, add --promise bounded-wait=N.\n",
                count(self.starved_cases)
            )?,
            None => writeln!(f, ".\n")?,
        }
        let mut table = Table::new(["Event", "Times", "Share of cases"]);
        for &(name, times, cases) in &self.events {
            table.row([
                name.replace('_', " "),
                count(times),
                percent(cases as f64 / self.cases.max(1) as f64),
            ]);
        }
        write!(f, "{}", table.text())?;
        for fault in &self.avoided {
            writeln!(
                f,
                "\nNot drawn, since the real engine is known to fail: {fault}. Name those options to see it."
            )?;
        }
        for fault in &self.possible {
            writeln!(
                f,
                "\nThese cases missed a known fault of these options: {fault}. More --cases may find it."
            )?;
        }
        if !self.unchecked.is_empty() {
            writeln!(f, "\nThis stream cannot show:")?;
        }
        self.unchecked.iter().try_for_each(|(reason, invariants)| {
            writeln!(f, "  {} ({reason})", list(invariants, Invariant::to_string))
        })
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "breaks `{}` at step {}: {}.",
            self.invariant, self.step, self.explanation,
        )?;
        if let Some(cause) = &self.cause {
            writeln!(f, "The cause: {cause}.")?;
        }
        writeln!(f, "The rule: {}", self.invariant.rule())?;
        if let Some(case) = &self.case {
            let settings: Vec<_> = case
                .config
                .iter()
                .map(|(key, value)| format!("{key}={value}").replace('"', ""))
                .collect();
            writeln!(
                f,
                "\nSettings: {}\n\n{}",
                settings.join(", "),
                requests_table(case).text().trim_end()
            )?;
            if case.requests.len() > SHOWN {
                writeln!(f, "and {} more requests", case.requests.len() - SHOWN)?;
            }
        }
        if self.last_steps.is_empty() {
            return Ok(());
        }
        write!(f, "\n{}", steps_table(&self.last_steps).text())
    }
}

fn list<T>(items: &[T], show: impl Fn(&T) -> String) -> String {
    let more = (items.len() > SHOWN).then(|| format!("and {} more", items.len() - SHOWN));
    items
        .iter()
        .take(SHOWN)
        .map(show)
        .chain(more)
        .collect::<Vec<_>>()
        .join(", ")
}

fn requests_table(case: &Case) -> Table {
    let mut table = Table::new([
        "Request",
        "Arrives",
        "Prompt (segment:tokens)",
        "Output",
        "Limit",
        "Priority",
        "Targets (ms)",
        "Aborted",
    ])
    .left_aligned();
    for request in case.requests.iter().take(SHOWN) {
        let ttft = request.ttft_target_ms.map(|ms| format!("TTFT {ms}"));
        let tpot = request.tpot_target_ms.map(|ms| format!("TPOT {ms}"));
        let targets: Vec<String> = ttft.into_iter().chain(tpot).collect();
        table.row([
            request.id.to_string(),
            request.arrival_step.to_string(),
            list(&request.prompt, |(segment, tokens)| {
                format!("{segment}:{tokens}")
            }),
            request.output_len.to_string(),
            request.max_tokens.to_string(),
            request.priority.to_string(),
            targets.join(", "),
            request
                .abort_step
                .map_or(String::new(), |step| step.to_string()),
        ]);
    }
    table
}

fn steps_table(lines: &[Line]) -> Table {
    let mut table = Table::new([
        "Step",
        "Batch (request: token range [new pages])",
        "Preempted",
        "Finished",
        "Free",
        "Emitted",
    ])
    .left_aligned();
    for line in lines {
        let entry = |&(id, tokens): &(u32, u32)| {
            let new = line
                .new
                .iter()
                .find(|entry| entry.0 == id)
                .map(|(_, start, pages)| (start, pages));
            let cached = || {
                line.cached
                    .iter()
                    .find(|entry| entry.0 == id)
                    .map(|(_, start, pages, _)| (start, pages))
            };
            let (&start, pages) = new.or_else(cached).unwrap_or((&0, &None));
            let pages = pages
                .iter()
                .flatten()
                .map(|group| format!(" [{}]", list(group, u32::to_string).replace(',', "")));
            format!(
                "{id}: {start}..{}{}",
                u64::from(start) + u64::from(tokens),
                pages.collect::<String>()
            )
        };
        table.row([
            line.rank.map_or(line.step.to_string(), |rank| {
                format!("{} rank {rank}", line.step)
            }),
            list(&line.scheduled, entry),
            list(&line.preempted, u32::to_string),
            list(&line.finished, u32::to_string),
            line.free.map_or(String::new(), |free| free.to_string()),
            list(&line.emitted, |(id, tokens)| format!("{id}: {tokens}")),
        ]);
    }
    table
}
