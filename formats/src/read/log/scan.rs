//! Finding the lines that matter in a log, and handing each to its parser.

use std::ops::Range;

use dryserve_reports::text::count;
use memchr::memmem::{self, Finder};

use super::cursor::{LineCursor, LineFlaw};
use super::steps::Iterations;
use super::{iteration_line, sglang, summary_block};
use crate::marks::{NO_SLEEP_MARK, ROUND_MARK, SUMMARY_MARK};
use crate::read::error::ReadError;
use crate::read::lines::LineBlock;

/// An iteration's fields are within this many bytes, however long its line goes on.
const LONGEST_MESSAGE: usize = 2048;
/// The most rounds in a log.
const MAX_ROUNDS: usize = 10_000;

/// The part of a log between two of a client's marks.
#[derive(Default)]
pub(super) struct LogSection {
    /// Whether it begins with the start of a round.
    pub started: bool,
    /// The client's figures, if it ends with them.
    pub summary: Option<Vec<(String, f64)>>,
    pub sglang: sglang::SglangBatches,
}

/// Every line that matters has one of these texts, but for the rows of a summary. The second is in
/// all of a client's marks, which differ in the case of its `b`.
const NEEDLES: [&str; 5] = [
    "iter = ",
    "enchmark",
    "Iteration(",
    " batch",
    "#retracted_reqs: ",
];
// Indices into `NEEDLES`.
const TRTLLM_ITERATION: usize = 0;
const CLIENT_MARK: usize = 1;
const VLLM_ITERATION: usize = 2;
const SGLANG_BATCH: usize = 3;
const SGLANG_RETRACTION: usize = 4;

/// What has been read of a log so far.
pub(super) struct ScannedLog {
    finders: [Finder<'static>; NEEDLES.len()],
    pub trtllm: Iterations,
    pub vllm: Iterations,
    /// Those before the current one.
    pub sections: Vec<LogSection>,
    pub current: LogSection,
    /// Whether the last section's block of figures is still open.
    pub in_summary: bool,
    /// Whether a step's time can include sleep, as a real engine's does.
    pub sleeps: bool,
    pub damaged_lines: u64,
    pub first_damaged_line: Option<u64>,
}

impl ScannedLog {
    pub fn new() -> Self {
        Self {
            finders: NEEDLES.map(Finder::new),
            trtllm: Iterations::default(),
            vllm: Iterations::default(),
            sections: Vec::new(),
            current: LogSection::default(),
            in_summary: false,
            sleeps: true,
            damaged_lines: 0,
            first_damaged_line: None,
        }
    }

    /// Where a needle next is in `text`, at or after `from`. If nowhere, that is `usize::MAX`.
    #[inline]
    fn find(&self, needle: usize, text: &[u8], from: usize) -> usize {
        self.finders[needle]
            .find(&text[from..])
            .map_or(usize::MAX, |at| from + at)
    }

    /// What comes before a needle in `line`, and what follows it.
    fn split_at<'a>(&self, needle: usize, line: &'a [u8]) -> Option<(&'a [u8], LineCursor<'a>)> {
        let at = self.finders[needle].find(line)?;
        Some((&line[..at], LineCursor(&line[at + NEEDLES[needle].len()..])))
    }

    /// Searching a whole block for each text is much quicker than looking at each of its lines.
    pub fn add_block(&mut self, block: LineBlock<'_>) -> Result<(), ReadError> {
        let mut found: [usize; NEEDLES.len()] =
            std::array::from_fn(|needle| self.find(needle, block.text, 0));
        let mut next_line = 0;
        loop {
            let at = if self.in_summary {
                next_line
            } else {
                found.into_iter().min().unwrap_or(usize::MAX)
            };
            if at >= block.text.len() {
                return Ok(());
            }
            let Range { start, end } = block.line_at(at);
            let iter_at = found[TRTLLM_ITERATION] - start;
            let marked = found[CLIENT_MARK] < end;
            self.add_line(&block.text[start..end], iter_at, marked)
                .map_err(|cause| ReadError::Line(block.number_at(at), cause))?;
            if self.damaged_lines > 0 && self.first_damaged_line.is_none() {
                self.first_damaged_line = Some(block.number_at(at));
            }
            for (needle, position) in found.iter_mut().enumerate() {
                if *position < end {
                    *position = self.find(needle, block.text, end);
                }
            }
            next_line = end + 1;
        }
    }

    /// Processes that share a file can put several messages on one line. `iter_at` is where
    /// `iter = ` first is, perhaps past the end, and `marked` is whether a client's mark may be there.
    #[inline]
    fn add_line(&mut self, line: &[u8], mut iter_at: usize, marked: bool) -> Result<(), String> {
        // Where the text after the last iteration starts.
        let mut other = 0;
        while iter_at < line.len() {
            let mut searched = iter_at + NEEDLES[TRTLLM_ITERATION].len();
            let end = line.len().min(searched + LONGEST_MESSAGE);
            let mut rest = LineCursor(&line[searched..end]);
            if let Some(parsed) = iteration_line::trtllm(&mut rest) {
                self.add_client_output(&line[other..iter_at], marked)?;
                if let Some(parsed) = self.usable(parsed)? {
                    self.trtllm.add(parsed, self.sections.len() as u32)?;
                    searched = end - rest.0.len();
                }
                other = searched;
            }
            iter_at = self.find(TRTLLM_ITERATION, line, searched);
        }
        if other == 0 {
            self.add_other_engines(line)?;
        }
        self.add_client_output(&line[other..], marked)
    }

    fn add_other_engines(&mut self, line: &[u8]) -> Result<(), String> {
        if let Some((prefix, mut rest)) = self.split_at(VLLM_ITERATION, line) {
            if let Some(parsed) = iteration_line::vllm(prefix, &mut rest)
                && let Some(parsed) = self.usable(parsed)?
            {
                self.vllm.add(parsed, self.sections.len() as u32)?;
            }
        } else if let Some((prefix, rest)) = self.split_at(SGLANG_BATCH, line) {
            if let Some(added) = self.current.sglang.add(prefix, rest.0) {
                self.usable(added)?;
            }
        } else if let Some((_, mut rest)) = self.split_at(SGLANG_RETRACTION, line) {
            let added = self.current.sglang.add_retraction(&mut rest);
            self.usable(added)?;
        }
        Ok(())
    }

    /// Counts a damaged line and goes on, but fails at an absurd one.
    #[inline]
    fn usable<T>(&mut self, parsed: Result<T, LineFlaw>) -> Result<Option<T>, String> {
        match parsed {
            Ok(parsed) => Ok(Some(parsed)),
            Err(LineFlaw::Absurd(cause)) => Err(cause),
            Err(LineFlaw::Damaged) => {
                self.damaged_lines += 1;
                Ok(None)
            }
        }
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
            if let Some((key, value)) = summary_block::row(text)?
                && let Some(section) = self.sections.last_mut()
                && let Some(summary) = &mut section.summary
            {
                summary.retain(|(known, _)| *known != key);
                summary.push((key, value));
            }
        }
        Ok(())
    }

    fn end_section(&mut self, with_summary: bool) -> Result<(), String> {
        if self.sections.len() >= 2 * MAX_ROUNDS {
            return Err(format!(
                "a log may have {} rounds; split it",
                count(MAX_ROUNDS as u64)
            ));
        }
        self.current.summary = with_summary.then(Vec::new);
        let next = LogSection {
            started: !with_summary,
            ..LogSection::default()
        };
        self.sections
            .push(std::mem::replace(&mut self.current, next));
        self.in_summary = with_summary;
        Ok(())
    }
}
