//! From rows to requests: their text, their sessions, and the rows that are left out.

use std::path::Path;

use dryserve_sim::{Corpus, Nanos, Request, Text, Workload};
use rustc_hash::FxHashMap;

use super::prefixes::PrefixTree;
use super::row::{RowStatus, TraceRow};
use crate::{Error, edit};

/// About what a request takes in the prefix tree and the sessions while a trace is read.
const INDEX_BYTES: usize = 160;

/// A conversation so far.
#[derive(Clone, Copy, Default)]
struct SessionState {
    /// Its last request that was kept.
    last: Option<Request>,
    /// The time of its last row that had one.
    time: Option<Nanos>,
    wait_after: Option<Nanos>,
    turn: Option<u32>,
}

/// The time of a request, and the line that gives it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct TimeOnLine {
    time: Nanos,
    line: u64,
}

/// All the rows of a file, as requests.
pub(super) struct Assembled {
    /// In order of start.
    pub(super) workload: Workload,
    /// Whether the file has arrival times.
    pub(super) timed: bool,
    /// Whether any of them is a number, rather than a date.
    pub(super) has_numeric_times: bool,
    pub(super) earliest_line: u64,
    pub(super) latest_line: u64,
    /// What was left out.
    pub(super) notes: Vec<String>,
}

/// Builds a workload a row at a time.
pub(super) struct Assembler<'a> {
    pub(super) path: &'a Path,
    /// Whether a turn may quote the output before it where only hash ids describe its text.
    quote_outputs: bool,
    workload: Workload,
    prefixes: PrefixTree,
    /// SessionState `n` is at index `n - 1`.
    sessions: Vec<SessionState>,
    session_numbers: FxHashMap<Box<[u8]>, u32>,
    timed: bool,
    has_numeric_times: bool,
    earliest: TimeOnLine,
    latest: TimeOnLine,
    /// Whether any row says what its prompt shares.
    describes_text: bool,
    /// The first line that needs a time and has none.
    untimed_line: Option<u64>,
    /// Counts of the rows that were left out.
    failed: u64,
    empty: u64,
    others: u64,
}

impl<'a> Assembler<'a> {
    pub(super) fn new(path: &'a Path, quote_outputs: bool) -> Self {
        Self {
            path,
            quote_outputs,
            workload: Workload::default(),
            prefixes: PrefixTree::default(),
            sessions: Vec::new(),
            session_numbers: FxHashMap::default(),
            timed: false,
            has_numeric_times: false,
            earliest: TimeOnLine {
                time: Nanos::NEVER,
                line: 0,
            },
            latest: TimeOnLine {
                time: Nanos::ZERO,
                line: 0,
            },
            describes_text: false,
            untimed_line: None,
            failed: 0,
            empty: 0,
            others: 0,
        }
    }

    #[inline]
    pub(super) fn add(&mut self, row: &TraceRow) -> Result<(), Error> {
        if row.status == RowStatus::Other {
            self.others += 1;
            return Ok(());
        }
        if row.session.is_empty() {
            self.add_request(row, 0, &SessionState::default())?;
            return Ok(());
        }
        let number = self.session_number(row);
        let before = self.sessions[number as usize - 1];
        let request = self.add_request(row, number, &before)?;
        self.sessions[number as usize - 1] = SessionState {
            last: request.or(before.last),
            time: row.time.or(before.time),
            wait_after: row.wait_after,
            turn: row.turn,
        };
        Ok(())
    }

    fn session_number(&mut self, row: &TraceRow) -> u32 {
        if let Some(&number) = self.session_numbers.get(&row.session[..]) {
            return number;
        }
        let number = match self.session_numbers.get(&row.parent[..]) {
            Some(&of_parent) => of_parent,
            None => {
                self.sessions.push(SessionState::default());
                self.sessions.len() as u32
            }
        };
        self.session_numbers.insert(row.session[..].into(), number);
        number
    }

    /// Adds the request in `row`, unless it is one to leave out.
    #[inline]
    fn add_request(
        &mut self,
        row: &TraceRow,
        number: u32,
        session: &SessionState,
    ) -> Result<Option<Request>, Error> {
        if row.status == RowStatus::Failed {
            self.failed += 1;
            return Ok(None);
        }
        if row.prompt_len() == 0 || row.output_len() == 0 {
            self.empty += 1;
            return Ok(None);
        }
        let fault = |message| Error::at(self.path, row.line, message);
        let is_bare = row.ids.is_empty() && number == 0;
        let other_bytes = edit::TEXT_BYTES + if is_bare { 0 } else { INDEX_BYTES };
        edit::reserve_with(&mut self.workload, 1, other_bytes).map_err(fault)?;
        let (arrival, follow_up) = self.arrival(row, session)?;
        let prompt = self.prompt(row, session.last.as_ref());
        let request = self.workload.push(arrival, prompt, row.output_len());
        request.session = number;
        request.follow_up = follow_up;
        // Zero stands for a limit that is assumed once the trace has been cut.
        request.max_tokens = row
            .max_tokens
            .map_or(0, |limit| limit.max(request.output_len));
        request.max_tokens_is_assumed = row.max_tokens.is_none();
        Ok(Some(*request))
    }

    /// The row's arrival or think time, and whether it is the latter.
    #[inline]
    fn arrival(&mut self, row: &TraceRow, session: &SessionState) -> Result<(Nanos, bool), Error> {
        let think = row.delay.or(session.wait_after);
        let waits_for_last = think.is_some() || row.time.is_none() || row.history.is_some();
        if session.last.is_some() && waits_for_last {
            if row.turn.is_some() && row.turn < session.turn {
                let cure = "this turn is listed after a later one of its session: sort by turn";
                return Err(Error::at(self.path, row.line, cure));
            }
            return Ok((think.unwrap_or_default(), true));
        }
        let time = row.time.or(session.time);
        if let Some(time) = time {
            self.timed = true;
            self.has_numeric_times |= row.time.is_some() && !row.is_dated;
            let this = TimeOnLine {
                time,
                line: row.line,
            };
            self.earliest = self.earliest.min(this);
            self.latest = self.latest.max(this);
        } else if row.delay.is_some() && row.session.is_empty() {
            let cure = "this has a delay but no turn to wait for: add a `session_id`";
            return Err(Error::at(self.path, row.line, cure));
        } else {
            self.untimed_line.get_or_insert(row.line);
        }
        match self.untimed_line {
            Some(line) if self.timed => {
                let cure = "the arrival time is missing, though other requests have one";
                Err(Error::at(self.path, line, cure))
            }
            _ => Ok((time.unwrap_or_default(), false)),
        }
    }

    /// The row's prompt: the text that it shares with earlier requests, then text of its own.
    #[inline]
    fn prompt(&mut self, row: &TraceRow, previous: Option<&Request>) -> Text {
        let corpus = &mut self.workload.corpus;
        let tokens = row.prompt_len();
        let transcript = previous.map_or(Text::EMPTY, Request::transcript);
        let Some(block) = row.block_tokens.filter(|_| !row.ids.is_empty()) else {
            self.describes_text |= row.history.is_some();
            let shared = row
                .history
                .map_or(Text::EMPTY, |history| corpus.prefix(transcript, history));
            return corpus.append(shared, tokens - shared.tokens());
        };
        self.describes_text = true;
        let found = self
            .prefixes
            .find(corpus, row.id_scope, &row.ids, block, tokens);
        // Ids cover prompts only. A turn that repeats all the full blocks of the one before, and
        // goes on with enough new text, is taken to quote the rest of it and its output.
        let continues = previous.is_some_and(|previous| {
            found.text == corpus.prefix(transcript, previous.prompt_len / block * block)
        });
        let quotes = continues && self.quote_outputs && transcript.tokens() <= tokens;
        // Where the server's own hits were recorded, they show how much of that was really quoted.
        let extent = row
            .cached
            .map_or(tokens, |cached| cached.max(found.text.tokens()));
        let shared = if quotes {
            corpus.prefix(transcript, extent)
        } else {
            found.text
        };
        let prompt = corpus.append(shared, tokens - shared.tokens());
        self.prefixes.insert(&found, &row.ids, prompt);
        prompt
    }

    pub(super) fn finish(mut self) -> Result<Assembled, Error> {
        let left_out = [
            (self.failed, "failed request", ""),
            (self.empty, "row", " with no input or no output tokens"),
            (
                self.others,
                "record",
                " of another kind (tool events or warm-up)",
            ),
        ];
        let mut notes = Vec::new();
        for (count, what, why) in left_out {
            match count {
                0 => {}
                1 => notes.push(format!("left out 1 {what}{why}")),
                _ => notes.push(format!("left out {count} {what}s{why}")),
            }
        }
        if self.workload.requests.is_empty() {
            let reasons: String = notes.iter().map(|note| format!("; {note}")).collect();
            return Err(Error::file(
                self.path,
                format!("there are no requests{reasons}"),
            ));
        }
        edit::sort(&mut self.workload);
        if !self.describes_text && !self.sessions.is_empty() {
            quote_earlier_turns(&mut self.workload, self.sessions.len());
        }
        Ok(Assembled {
            workload: self.workload,
            timed: self.timed,
            has_numeric_times: self.has_numeric_times,
            earliest_line: self.earliest.line,
            latest_line: self.latest.line,
            notes,
        })
    }
}

/// Writes the text of a sorted workload anew, from its sessions alone: a turn starts with the one
/// before it and its output, if it is long enough to.
fn quote_earlier_turns(workload: &mut Workload, sessions: usize) {
    let corpus = &mut workload.corpus;
    *corpus = Corpus::default();
    let mut transcripts = vec![Text::EMPTY; sessions + 1];
    for request in &mut workload.requests {
        let transcript = &mut transcripts[request.session as usize];
        if request.session == 0 || transcript.tokens() > request.prompt_len {
            *transcript = Text::EMPTY;
        }
        let prompt = corpus.append(*transcript, request.prompt_len - transcript.tokens());
        *transcript = corpus.append(prompt, request.output_len);
        request.answer = transcript.segment();
    }
}
