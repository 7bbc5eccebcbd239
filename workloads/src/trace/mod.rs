//! Reading traces.
//!
//! The first columns or keys choose a [`format`]. The [`delimited`] or [`json`] reader then streams
//! [`Row`]s, which [`block_size`] completes and [`assemble`] turns into requests.

mod assemble;
mod block_size;
mod calendar;
mod delimited;
mod facts;
mod format;
mod json;
mod prefixes;
mod row;
mod stencil;
mod values;

use std::path::{Path, PathBuf};

use dryserve_sim::{Nanos, Workload};

use self::assemble::Assembler;
use self::block_size::BlockSizer;
pub use self::facts::{Spread, TraceFacts};
use self::format::Layout;
use self::row::Row;
use self::values::Values;
use crate::input::Input;
use crate::limits::MAX_SPAN;
use crate::{Error, Table, WorkloadOptions, edit};

/// A trace as it was recorded.
#[derive(Clone)]
pub(crate) struct Trace {
    pub(crate) path: PathBuf,
    /// At least one request, in order of start, the first at time zero.
    pub(crate) workload: Workload,
    /// Whether the file has arrival times.
    pub(crate) timed: bool,
    pub(crate) format: &'static str,
    pub(crate) block_tokens: Option<u32>,
    pub(crate) client: Client,
    pub(crate) notes: Vec<String>,
}

/// The load settings that a benchmark's result records.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Client {
    pub(crate) request_rate: Option<f64>,
    pub(crate) burstiness: Option<f64>,
    pub(crate) max_concurrency: Option<u32>,
}

/// The name of the trace format that the file's columns or keys show, if any.
///
/// `"vllm-bench"` and `"aiperf"` files are also benchmark results. This reads the file's start, so
/// it uses up a pipe.
pub fn trace_format(path: &Path) -> Option<&'static str> {
    open(path, &WorkloadOptions::default()).ok().map(|(_, layout)| layout.format.name)
}

/// Whether the file's columns or keys are those of a trace. See [`trace_format`].
pub fn is_trace(path: &Path) -> bool {
    trace_format(path).is_some()
}

enum Source {
    Table(Box<Table>),
    Json(Values),
}

fn open(path: &Path, options: &WorkloadOptions) -> Result<(Source, Layout), Error> {
    let layout = Layout::new(options)?;
    let input = Input::open(path)?;
    if values::is_json(input.unread()) {
        let mut values = Values::new(input);
        let keys = json::first_keys(&mut values)?;
        let found = layout.recognise(&keys, true);
        let layout = found.ok_or_else(|| Error::file(path, layout.mismatch(&keys)))?;
        return Ok((Source::Json(values), layout));
    }
    let table = Table::find(
        input,
        |header| layout.recognise(&header.names, false).is_some(),
        |closest| layout.mismatch(&closest.names),
    )?;
    let layout = layout.recognise(&table.header().names, false).unwrap_or(layout);
    Ok((Source::Table(Box::new(table)), layout))
}

/// Reads the trace at `path`.
pub(crate) fn read(path: &Path, options: &WorkloadOptions) -> Result<Trace, Error> {
    read_with(Assembler::new(path, true), options, |_| {})
}

/// Reads a trace with `assembler`, after `visit` has seen, and perhaps changed, each row.
fn read_with(
    mut assembler: Assembler,
    options: &WorkloadOptions,
    mut visit: impl FnMut(&mut Row),
) -> Result<Trace, Error> {
    let path = assembler.path;
    let (source, layout) = open(path, options)?;
    layout.check().map_err(|fault| Error::file(path, fault))?;
    let mut sizer = BlockSizer::new(path, options, layout.format, |row: &mut Row| {
        visit(row);
        assembler.add(row)
    });
    let client = match source {
        Source::Table(table) => {
            delimited::read(*table, &layout, |row| sizer.add(row)).map(|()| Client::default())
        }
        Source::Json(values) => json::read(values, &layout, |row| sizer.add(row)),
    }?;
    let block_tokens = sizer.finish()?;
    let (mut workload, timed, mut notes) = assembler.finish()?;
    let has_times = || timed || workload.requests.iter().any(|request| request.follow_up);
    if options.trace_time_unit.is_some() && !has_times() {
        return Err(Error::file(path, "--trace-time-unit is given, but there are no times"));
    }
    if layout.assumes_milliseconds() && may_be_seconds(&workload, block_tokens) {
        let cure = "the time unit is ambiguous: `timestamp` is in milliseconds in Mooncake's \
                    format, but these look like seconds; give --trace-time-unit s or ms";
        return Err(Error::file(path, cure));
    }
    edit::rewind(&mut workload);
    if edit::last_start(&workload) > MAX_SPAN {
        let cure = "the arrivals span more than ten years: look for a wrong time, or give \
                    --trace-time-unit";
        return Err(Error::file(path, cure));
    }
    notes.extend(layout.unused_note());
    let notes = notes.iter().map(|note| format!("{}: {note}", path.display())).collect();
    Ok(Trace {
        path: path.to_owned(),
        workload,
        timed,
        format: layout.format.name,
        block_tokens,
        client,
        notes,
    })
}

/// Whether sorted times that were read as milliseconds look like seconds.
///
/// They do if they are Unix times of this century. They also do if they have fractions, as
/// Qwen-Bailian's have, and come with its blocks or at an unlikely rate.
fn may_be_seconds(workload: &Workload, block_tokens: Option<u32>) -> bool {
    let starts = || workload.requests.iter().filter(|request| !request.follow_up);
    let first = workload.requests[0].arrival;
    let span = edit::last_start(workload) - first;
    let dense = span < Nanos::from_millis(10.0) * starts().count() as u64;
    let fractional = || starts().any(|request| request.arrival.0 % 1_000_000 != 0);
    (1e9..4e9).contains(&first.as_millis()) || ((dense || block_tokens == Some(16)) && fractional())
}
