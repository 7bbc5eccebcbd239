//! Logs of TensorRT-LLM, vLLM and SGLang, with or without a benchmark client's output in them.

mod block;
mod cursor;
mod iteration;
mod script;
mod sglang;
mod steps;
mod timing;

use std::io::BufRead;
use std::ops::Range;

use cursor::{Cursor, Flaw};
use dryserve_settings::heading;
use memchr::memmem::{self, Finder};
use schemars::JsonSchema;
pub(super) use script::ScriptRow;
pub use script::{script_csv, script_text};
use serde::{Deserialize, Serialize};
use steps::{Iterations, Reading, Totals};

use super::lines::{Block, for_each_block};
use super::{ReadError, Round};
use dryserve_reports::text::count;

/// What a client prints when a round starts.
pub(crate) const ROUND_MARK: &str = "Starting main benchmark run";
/// The title of its block of figures.
pub(crate) const SUMMARY_MARK: &str = "Serving Benchmark Result";
/// What a simulated log says of itself. A real engine's times include its sleep.
pub(crate) const NO_SLEEP_MARK: &str = "Simulated benchmark: no step time includes sleep";

/// Text that only a log has.
pub(super) const SIGNS: [&str; 6] = [
    ", global_rank = ",
    " context requests, ",
    "Prefill batch",
    "Decode batch",
    ROUND_MARK,
    SUMMARY_MARK,
];

/// An iteration's fields are within this many bytes, however long its line goes on.
const LONGEST_MESSAGE: usize = 2048;
/// The most rounds in a log.
const MOST_ROUNDS: usize = 10_000;

/// How to read a TensorRT-LLM log.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(transform = heading("TensorRT-LLM logs"))]
pub struct LogOptions {
    /// The ranks that the log should have; a note says if it has more or fewer [default: those found]
    #[schemars(range(min = 1), extend("value_name" = "N"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub total_rank: Option<u32>,
    /// Which line has a batch's time [default: as the log's times show]
    #[schemars(extend("value_name" = "LINE"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step_time: Option<StepTimeLine>,
    /// Count the sleep in the first step after a quiet spell, rather than estimate and leave it out
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub keep_idle: bool,
}

/// The line of a TensorRT-LLM log that has a batch's time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum StepTimeLine {
    /// Its own, as without the overlap scheduler
    SameLine,
    /// The next one, as with the overlap scheduler
    NextLine,
}

/// The rounds of a log. One with no client's output in it is a single round.
///
/// ```
/// use dryserve_formats::read::{LogOptions, read_log};
///
/// let log = "Iteration(0): 1 context requests, 900 context tokens, 0 generation requests, \
///            0 generation tokens, iteration elapsed time: 30.00 ms";
/// let rounds = read_log(log.as_bytes(), &LogOptions::default())?;
/// assert_eq!(rounds[0].get("ctx_time_ms"), Some(30.0));
/// # Ok::<(), dryserve_formats::read::ReadError>(())
/// ```
pub fn read_log(input: impl BufRead, options: &LogOptions) -> Result<Vec<Round>, ReadError> {
    let mut log = Log::new();
    for_each_block(input, |block| log.add_block(block))?;
    log.rounds(options)
}

/// The part of a log between two of a client's marks.
#[derive(Default)]
struct Section {
    /// Whether it begins with the start of a round.
    started: bool,
    /// The client's figures, if it ends with them.
    summary: Option<Vec<(String, f64)>>,
    sglang: sglang::Batches,
}

struct Log {
    /// Every line that matters has one of these texts, but for the rows of a summary.
    finders: [Finder<'static>; 5],
    trtllm: Iterations,
    vllm: Iterations,
    /// Those before the current one.
    sections: Vec<Section>,
    current: Section,
    /// Whether the last section's block of figures is still open.
    in_summary: bool,
    sleeps: bool,
    damaged_lines: u64,
    first_damaged_line: Option<u64>,
}

impl Log {
    fn new() -> Self {
        Self {
            finders: [
                "iter = ",
                "enchmark",
                "Iteration(",
                " batch",
                "#retracted_reqs: ",
            ]
            .map(Finder::new),
            trtllm: Iterations::default(),
            vllm: Iterations::default(),
            sections: Vec::new(),
            current: Section::default(),
            in_summary: false,
            sleeps: true,
            damaged_lines: 0,
            first_damaged_line: None,
        }
    }

    /// Searching a whole block for each text is much quicker than looking at each of its lines.
    fn add_block(&mut self, block: Block<'_>) -> Result<(), ReadError> {
        let find = |finder: &Finder<'_>, from: usize| {
            finder
                .find(&block.text[from..])
                .map_or(usize::MAX, |at| from + at)
        };
        let (mut found, mut from) = (self.finders.each_ref().map(|finder| find(finder, 0)), 0);
        loop {
            let at = if self.in_summary {
                from
            } else {
                found.into_iter().fold(usize::MAX, usize::min)
            };
            if at >= block.text.len() {
                return Ok(());
            }
            let Range { start, end } = block.line_at(at);
            let added = self.add_line(&block.text[start..end], found[0] - start, found[1] < end);
            added.map_err(|cause| ReadError::Line(block.number_at(at), cause))?;
            if self.damaged_lines > 0 {
                self.first_damaged_line
                    .get_or_insert_with(|| block.number_at(at));
            }
            for (at, finder) in found
                .iter_mut()
                .zip(&self.finders)
                .filter(|(at, _)| **at < end)
            {
                *at = find(finder, end);
            }
            from = end + 1;
        }
    }

    /// Processes that share a file can put several messages on one line. `iter_at` is where
    /// `iter = ` first is, perhaps past the end, and `marked` is whether a client's mark may be there.
    #[inline]
    fn add_line(&mut self, line: &[u8], mut iter_at: usize, marked: bool) -> Result<(), String> {
        let mut other = 0;
        while iter_at < line.len() {
            let mut searched = iter_at + self.finders[0].needle().len();
            let end = line.len().min(searched + LONGEST_MESSAGE);
            let mut rest = Cursor(&line[searched..end]);
            if let Some(parsed) = iteration::trtllm(&mut rest) {
                self.add_client_output(&line[other..iter_at], marked)?;
                if let Some(parsed) = self.usable(parsed)? {
                    self.trtllm.add(parsed, self.sections.len() as u32)?;
                    searched = end - rest.0.len();
                }
                other = searched;
            }
            iter_at = self.finders[0]
                .find(&line[searched..])
                .map_or(usize::MAX, |at| searched + at);
        }
        if other == 0 {
            self.add_other_engines(line)?;
        }
        self.add_client_output(&line[other..], marked)
    }

    fn add_other_engines(&mut self, line: &[u8]) -> Result<(), String> {
        let split = |finder: &Finder<'_>| {
            finder
                .find(line)
                .map(|at| (&line[..at], Cursor(&line[at + finder.needle().len()..])))
        };
        let [_, _, iteration, batch, retraction] = &self.finders;
        let parsed = if let Some((prefix, mut rest)) = split(iteration) {
            let Some(parsed) = iteration::vllm(prefix, &mut rest) else {
                return Ok(());
            };
            let Some(parsed) = self.usable(parsed)? else {
                return Ok(());
            };
            return self.vllm.add(parsed, self.sections.len() as u32);
        } else if let Some((prefix, rest)) = split(batch) {
            self.current.sglang.add(prefix, rest.0)
        } else {
            split(retraction).map(|(_, mut rest)| self.current.sglang.add_retraction(&mut rest))
        };
        parsed.map_or(Ok(()), |parsed| self.usable(parsed).map(drop))
    }

    #[inline]
    fn usable<T>(&mut self, parsed: Result<T, Flaw>) -> Result<Option<T>, String> {
        match parsed {
            Ok(parsed) => return Ok(Some(parsed)),
            Err(Flaw::Absurd(cause)) => return Err(cause),
            Err(Flaw::Damaged) => self.damaged_lines += 1,
        }
        Ok(None)
    }

    #[inline]
    fn add_client_output(&mut self, text: &[u8], marked: bool) -> Result<(), String> {
        let has = |mark: &str| memmem::find(text, mark.as_bytes()).is_some();
        if marked {
            self.sleeps &= !has(NO_SLEEP_MARK);
            if has(ROUND_MARK) || has(SUMMARY_MARK) {
                return self.end_section(has(SUMMARY_MARK));
            }
        }
        if self.in_summary {
            self.in_summary = !has("====================");
            let summary = self
                .sections
                .last_mut()
                .and_then(|section| section.summary.as_mut());
            if let Some((summary, (key, value))) = summary.zip(block::row(text)?) {
                summary.retain(|(known, _)| *known != key);
                summary.push((key, value));
            }
        }
        Ok(())
    }

    fn end_section(&mut self, with_summary: bool) -> Result<(), String> {
        if self.sections.len() >= 2 * MOST_ROUNDS {
            return Err(format!(
                "a log may have {} rounds; split it",
                count(MOST_ROUNDS as u64)
            ));
        }
        self.current.summary = with_summary.then(Vec::new);
        let next = Section {
            started: !with_summary,
            ..Section::default()
        };
        self.sections
            .push(std::mem::replace(&mut self.current, next));
        self.in_summary = with_summary;
        Ok(())
    }

    fn rounds(mut self, options: &LogOptions) -> Result<Vec<Round>, ReadError> {
        if self.trtllm.is_empty() && *options != LogOptions::default() {
            return Err(ReadError::File(
                "--total-rank, --step-time and --keep-idle are for TensorRT-LLM's iteration lines, \
                 and it has none; they need `print_iter_log: true` and log level INFO"
                    .to_owned(),
            ));
        }
        let mut sections = std::mem::take(&mut self.sections);
        sections.push(std::mem::take(&mut self.current));
        let has_marks = sections.len() > 1;
        let (mut rounds, mut outside) = (Vec::new(), 0);
        for (index, section) in (0..).zip(sections) {
            if has_marks && !section.started && section.summary.is_none() {
                outside += self.trtllm.batches(index) + self.vllm.batches(index);
            } else {
                let label = format!("round {}", rounds.len());
                rounds.extend(self.round(label, index, section, options));
            }
        }
        if rounds.is_empty() {
            return Err(self.first_damaged_line.map_or(ReadError::NotALog, |first| {
                ReadError::Line(
                    first,
                    "it is cut short or broken, and no other line is whole".into(),
                )
            }));
        }
        let notes = self.notes(outside);
        rounds
            .iter_mut()
            .for_each(|round| round.notes.extend(notes.iter().cloned()));
        Ok(rounds)
    }

    /// What holds for the whole log, which has `outside` batches in no round.
    fn notes(&self, outside: usize) -> Vec<String> {
        let damaged = self.first_damaged_line.map(|first| {
            let lines = count(self.damaged_lines);
            format!("Lines that are cut short or broken are left out: {lines}, from line {first}.")
        });
        let outside = (outside > 0).then(|| {
            let lines = count(outside as u64);
            format!("Iteration lines outside the rounds, as in a warm-up, are left out: {lines}.")
        });
        let cut = self
            .in_summary
            .then(|| "The log ends inside its last summary block.".to_owned());
        [damaged, outside, cut].into_iter().flatten().collect()
    }

    fn round(
        &self,
        label: String,
        index: u32,
        section: Section,
        options: &LogOptions,
    ) -> Option<Round> {
        let mut round = Round::new("client-log", label);
        let finished = section.summary.is_some();
        if let Some(totals) = self
            .trtllm
            .totals(index, Reading::trtllm(options, self.sleeps))
        {
            round.source = "trtllm-log";
            self.describe_trtllm(&totals, options, &mut round);
            let Totals {
                ctx,
                generation,
                first_rank_requests: request_num,
                ..
            } = totals;
            let row = ScriptRow {
                ctx,
                generation,
                request_num,
                finished,
            };
            round.script = (ctx.iterations + generation.iterations > 0).then_some(row);
            totals.describe(&mut round);
        } else if let Some(totals) = self.vllm.totals(index, Reading::VLLM) {
            round.source = "vllm-log";
            round.note(
                "vLLM times only its wait for the model. So these times are lower bounds, and the \
                 ctx-phase ratio is approximate.",
            );
            totals.describe(&mut round);
        } else if !section.sglang.is_empty() {
            round.source = "sglang-log";
            section.sglang.describe(&mut round);
        } else if section
            .summary
            .as_ref()
            .is_some_and(|figures| !figures.is_empty())
        {
            round.note("It has the client's figures, but no iteration lines of the engine.");
        } else {
            return None;
        }
        if !finished {
            round.note("It has no summary from a benchmark client, so its latencies are unknown.");
        }
        for (key, value) in section.summary.into_iter().flatten() {
            match ["completed", "failed", "total_"]
                .iter()
                .any(|count| key.starts_with(count))
            {
                true => round.set_count(&key, Some(value)),
                false => round.set(&key, value),
            }
        }
        round.forget_latencies_of_no_request();
        Some(round)
    }

    fn describe_trtllm(&self, totals: &Totals, options: &LogOptions, round: &mut Round) {
        round.set("overlap", totals.overlap);
        if totals.overlap {
            round.note(
                "With the overlap scheduler on, each batch has the time on the line after it.",
            );
        }
        if let Some(expected) = options
            .total_rank
            .filter(|&ranks| ranks as usize != totals.ranks)
        {
            let found = totals.ranks;
            round.note(format!(
                "--total-rank is {expected}, but the log has {found}, which is used."
            ));
        }
        if self.trtllm.lacks_ranks(totals) {
            round.note(
                "Only one rank of an attention-DP engine logged, so other ranks' context steps \
                 count as gen phase. Set TLLM_PROFILE_LOG_RANKS=all.",
            );
        }
    }
}

/// The whole number that follows `name` in `text`.
fn number_after(text: &[u8], name: &str) -> Option<u32> {
    let mut rest = Cursor(text);
    rest.skip_past(name).then(|| rest.count(name).ok())?
}
