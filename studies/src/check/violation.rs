//! A broken invariant, with the case and the steps that show it.

use std::fmt;

use dryserve_reports::Table;
use dryserve_sim::{Invariant, RunError};
use serde_json::Value;

use super::cause::find_cause;
use crate::case::{Case, RecordedStep, TokenCount, step_at};

/// The steps that a failure shows.
pub(super) const LAST_STEPS: usize = 8;
/// The items of a list, and the requests of a case, that a failure shows.
const MAX_SHOWN: usize = 12;

const PROMPT_LEGEND: &str = "A prompt is a list of segment:tokens. Prompts that start with the same \
    segments share a prefix.";
const QUOTE_LEGEND: &str =
    "Segment -1 is the output of request 0, segment -2 that of request 1, and so on.";
const BATCH_LEGEND: &str =
    "In a batch, `2: 4..7` means that request 2 computes its tokens 4, 5 and 6.";
const BLOCK_LEGEND: &str = "The numbers in brackets are the KV cache blocks that it is given.";

/// A broken invariant.
#[derive(Debug, Clone, PartialEq)]
pub struct Violation {
    /// The rule that was broken.
    pub invariant: Invariant,
    /// The step at which it shows.
    pub step: u64,
    /// What happened, as a clause that names the requests.
    pub explanation: String,
    /// The earlier event that led to it, if one stands out.
    pub cause: Option<String>,
    /// A case that shows it, unless it is in a recorded stream.
    pub case: Option<Case>,
    /// The step of the cause, and the last steps. Of several empty steps only the first is kept.
    pub last_steps: Vec<RecordedStep>,
}

impl Violation {
    pub(super) fn new(error: RunError, case: Option<Case>, mut lines: Vec<RecordedStep>) -> Self {
        let mut step = step_at(error.at);
        // A deadlock shows at the first of the empty steps that it ends in.
        if error.fault.invariant == Invariant::NoDeadlock {
            let last_busy = lines.iter().rposition(|line| !line.scheduled.is_empty());
            let first_empty = last_busy.map_or(0, |index| index + 1);
            if let Some(line) = lines.get(first_empty) {
                step = line.step;
            }
        }
        lines.retain(|line| line.step <= step);
        let cause = case
            .as_ref()
            .and_then(|case| find_cause(&error.fault, case, &lines, step));
        let cause_step = cause.as_ref().map(|cause| cause.step);
        Self {
            invariant: error.fault.invariant,
            step,
            explanation: error.fault.explanation,
            cause: cause.map(|cause| cause.description),
            case,
            last_steps: steps_to_show(lines, step, cause_step),
        }
    }
}

/// The lines of the cause's step, and the last lines up to `step` that say anything new.
fn steps_to_show(
    lines: Vec<RecordedStep>,
    step: u64,
    cause_step: Option<u64>,
) -> Vec<RecordedStep> {
    let mut shown = Vec::new();
    let mut previous_was_empty = false;
    for line in lines {
        let is_empty = line.has_no_requests() && line.emitted.is_empty();
        let is_repeat = is_empty && previous_was_empty;
        if !is_repeat || line.step == step || Some(line.step) == cause_step {
            shown.push(line);
        }
        previous_was_empty = is_empty;
    }
    let last = shown.split_off(shown.len().saturating_sub(LAST_STEPS));
    shown.retain(|line| Some(line.step) == cause_step);
    shown.extend(last);
    shown
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "breaks `{}` at step {}: {}.",
            self.invariant, self.step, self.explanation
        )?;
        if let Some(cause) = &self.cause {
            writeln!(f, "The cause: {cause}.")?;
        }
        writeln!(f, "The rule: {}", self.invariant.rule())?;
        if let Some(case) = &self.case {
            write_case(f, case)?;
        }
        if !self.last_steps.is_empty() {
            write_steps(f, &self.last_steps)?;
        }
        Ok(())
    }
}

/// A setting of a case, as `--policy` would take it.
pub(super) fn setting_text(key: &str, value: &Value) -> String {
    format!("{key}={value}").replace('"', "")
}

/// The first items, separated by commas, and how many more there are.
pub(super) fn short_list<T>(items: &[T], show: impl Fn(&T) -> String) -> String {
    let mut shown: Vec<_> = items.iter().take(MAX_SHOWN).map(show).collect();
    if items.len() > MAX_SHOWN {
        shown.push(format!("and {} more", items.len() - MAX_SHOWN));
    }
    shown.join(", ")
}

fn text_or_blank(value: Option<u32>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

fn write_case(f: &mut fmt::Formatter<'_>, case: &Case) -> fmt::Result {
    let settings: Vec<_> = case
        .config
        .iter()
        .map(|(key, value)| setting_text(key, value))
        .collect();
    writeln!(f, "\nSettings: {}\n", settings.join(", "))?;

    let header = [
        "Request",
        "Arrival step",
        "Prompt",
        "Output tokens",
        "max_tokens",
        "Priority",
        "SLO (ms)",
        "Abort step",
    ];
    let mut table = Table::new(header).left_aligned();
    let mut quotes_an_output = false;
    for request in case.requests.iter().take(MAX_SHOWN) {
        let mut targets = Vec::new();
        if let Some(ms) = request.ttft_target_ms {
            targets.push(format!("TTFT {ms}"));
        }
        if let Some(ms) = request.tpot_target_ms {
            targets.push(format!("TPOT {ms}"));
        }
        quotes_an_output |= request.prompt.iter().any(|&(segment, _)| segment < 0);
        table.row([
            request.id.to_string(),
            request.arrival_step.to_string(),
            short_list(&request.prompt, |(segment, tokens)| {
                format!("{segment}:{tokens}")
            }),
            request.output_len.to_string(),
            request.max_tokens.to_string(),
            request.priority.to_string(),
            targets.join(", "),
            text_or_blank(request.abort_step),
        ]);
    }
    writeln!(f, "{}", table.text().trim_end())?;
    if case.requests.len() > MAX_SHOWN {
        writeln!(f, "and {} more requests", case.requests.len() - MAX_SHOWN)?;
    }
    writeln!(f, "{PROMPT_LEGEND}")?;
    if quotes_an_output {
        writeln!(f, "{QUOTE_LEGEND}")?;
    }
    Ok(())
}

fn write_steps(f: &mut fmt::Formatter<'_>, lines: &[RecordedStep]) -> fmt::Result {
    let header = [
        "Step",
        "Batch",
        "Preempted",
        "Finished",
        "Free KV blocks",
        "Output (request: tokens)",
    ];
    let mut table = Table::new(header).left_aligned();
    for line in lines {
        let step = match line.rank {
            Some(rank) => format!("{} rank {rank}", line.step),
            None => line.step.to_string(),
        };
        table.row([
            step,
            short_list(&line.scheduled, |entry| batch_entry_text(line, entry)),
            short_list(&line.preempted, u32::to_string),
            short_list(&line.finished, u32::to_string),
            text_or_blank(line.free),
            short_list(&line.emitted, |output| {
                format!("{}: {}", output.id, output.tokens)
            }),
        ]);
    }
    write!(f, "\n{}", table.text())?;
    if lines.iter().any(|line| !line.scheduled.is_empty()) {
        writeln!(f, "{BATCH_LEGEND}")?;
    }
    let mut requests = lines.iter().flat_map(RecordedStep::described_requests);
    if requests.any(|request| request.block_ids.is_some()) {
        writeln!(f, "{BLOCK_LEGEND}")?;
    }
    Ok(())
}

/// Such as `2: 4..7 [5 6]`: the request, its range of tokens, and its new blocks in each group.
fn batch_entry_text(line: &RecordedStep, entry: &TokenCount) -> String {
    let request = line
        .described_requests()
        .find(|request| request.id == entry.id);
    let start = request.map_or(0, |request| u64::from(request.num_computed_tokens));
    let end = start + u64::from(entry.tokens);
    let mut text = format!("{}: {start}..{end}", entry.id);
    if let Some(request) = request
        && let Some(groups) = request.block_ids
    {
        for blocks in groups {
            text += &format!(" [{}]", short_list(blocks, u32::to_string).replace(',', ""));
        }
    }
    text
}
