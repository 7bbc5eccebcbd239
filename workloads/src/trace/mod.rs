//! Reading traces.
//!
//! The first columns or keys choose a [`format`]. The [`delimited`] or [`json`] reader then streams
//! [`Row`]s, which [`block_size`] completes and [`assemble`] turns into requests. Rows that
//! count requests pass through [`buckets`] first. Last, [`outliers`] and [`ticks`] mend the times.

mod assemble;
mod block_size;
mod buckets;
mod calendar;
mod delimited;
mod facts;
mod format;
mod json;
mod outliers;
mod prefixes;
mod row;
mod stencil;
mod ticks;
mod values;

use std::path::{Path, PathBuf};

use dryserve_sim::{Nanos, Workload};

use self::assemble::{Assembled, Assembler};
use self::block_size::BlockSizer;
use self::buckets::Buckets;
pub use self::facts::{Spread, TraceFacts};
use self::format::Layout;
pub(crate) use self::outliers::assume_max_tokens;
use self::row::Row;
use self::values::Values;
use crate::input::Input;
use crate::limits::MAX_SPAN;
use crate::{Error, Table, WorkloadOptions, edit};

/// The requests of a trace file.
#[derive(Clone)]
pub(crate) struct Trace {
    pub(crate) path: PathBuf,
    /// At least one request, in order of start, the first at time zero. A `max_tokens` of zero
    /// is still to be assumed.
    pub(crate) workload: Workload,
    /// Whether the file has arrival times.
    pub(crate) timed: bool,
    /// Whether strays were left out, or coarse times were spread.
    pub(crate) is_mended: bool,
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
    /// Whether a ramp set the rate, whatever `request_rate` says.
    pub(crate) is_ramp: bool,
}

impl Client {
    /// Whether it sent each request as soon as one of its clients was free.
    pub(crate) fn is_closed_loop(self) -> bool {
        self.request_rate == Some(f64::INFINITY) && self.max_concurrency.is_some() && !self.is_ramp
    }
}

/// The name of the trace format that the file's columns or keys show, if any.
///
/// `"vllm-bench"` and `"aiperf"` files are also benchmark results. This reads the file's start, so
/// it uses up a pipe.
pub fn trace_format(path: &Path) -> Option<&'static str> {
    open(path, &WorkloadOptions::default())
        .ok()
        .map(|(_, layout)| layout.format.name)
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
    let layout = layout
        .recognise(&table.header().names, false)
        .unwrap_or(layout);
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
    let mut buckets = layout
        .bucket_tokens()
        .map(|tokens| Buckets::new(path, tokens));
    let sink = |row: &mut Row| match &mut buckets {
        Some(buckets) => buckets.add(row, |row| sizer.add(row)),
        None => sizer.add(row),
    };
    let client = match source {
        Source::Table(table) => delimited::read(*table, &layout, sink).map(|()| Client::default()),
        Source::Json(values) => json::read(values, &layout, sink),
    }?;
    let buckets_note = match buckets {
        Some(buckets) => buckets.finish(|row| sizer.add(row))?,
        None => None,
    };
    let block_tokens = sizer.finish()?;
    let mut assembled = assembler.finish()?;
    check_reading(&assembled, &layout, options).map_err(|fault| Error::file(path, fault))?;
    let mut mends = Vec::new();
    if !options.trace_exact_times {
        mends = leave_out_strays(&mut assembled);
    }
    let Assembled {
        mut workload,
        timed,
        mut notes,
        earliest_line,
        latest_line,
        ..
    } = assembled;
    if layout.assumes_milliseconds() && may_be_seconds(&workload, block_tokens) {
        let cure = "the time unit is ambiguous: `timestamp` is in milliseconds in Mooncake's \
                    format, but these look like seconds; give --trace-time-unit s or ms";
        return Err(Error::file(path, cure));
    }
    edit::rewind(&mut workload);
    if edit::last_start(&workload) > MAX_SPAN {
        let cure = format!(
            "the arrivals span more than ten years, from line {earliest_line} to line \
             {latest_line}: correct a wrong time, or give --trace-time-unit"
        );
        return Err(Error::file(path, cure));
    }
    if !options.trace_exact_times
        && let Some(tick) = ticks::spread(&mut workload)
    {
        mends.push(format!(
            "its times come in ticks of {} s, so arrivals are spread at random within each tick; \
             --trace-exact-times keeps them together",
            tick.as_secs()
        ));
    }
    let is_mended = !mends.is_empty();
    notes.extend(buckets_note);
    notes.append(&mut mends);
    notes.extend(
        layout
            .unused_names()
            .map(|names| format!("not used: {names}")),
    );
    Ok(Trace {
        path: path.to_owned(),
        workload,
        timed,
        is_mended,
        format: layout.format.name,
        block_tokens,
        client,
        notes: notes
            .iter()
            .map(|note| format!("{}: {note}", path.display()))
            .collect(),
    })
}

/// Refuses a flag that had no effect on the reading, and rows that may have been misread.
fn check_reading(
    read: &Assembled,
    layout: &Layout,
    options: &WorkloadOptions,
) -> Result<(), String> {
    let has_pauses = || {
        read.workload
            .requests
            .iter()
            .any(|request| request.follow_up)
    };
    if options.trace_time_unit.is_some()
        && !read.has_numeric_times
        && !(has_pauses() && layout.may_have_bare_pauses())
    {
        let reason = if read.timed {
            "the times are dates"
        } else {
            "there are no times"
        };
        return Err(format!(
            "--trace-time-unit is given, but {reason}: leave it out"
        ));
    }
    if options.trace_exact_times && !read.timed {
        return Err(
            "--trace-exact-times is given, but there are no times: leave it out".to_owned(),
        );
    }
    if let Some(names) = layout.unused_names()
        && !layout.is_count_chosen()
        && buckets::look_unread(&read.workload)
    {
        return Err(format!(
            "its rows look like totals for intervals: if one of {names} counts their requests, \
             give --trace-column requests=NAME; if each row is one request, give --trace-column \
             requests="
        ));
    }
    Ok(())
}

/// Leaves out the few requests that are far from the rest, and returns a note for each end.
fn leave_out_strays(read: &mut Assembled) -> Vec<String> {
    let mut notes = Vec::new();
    for strays in outliers::remove_strays(&mut read.workload) {
        let side = if strays.are_early { "before" } else { "after" };
        let line = if strays.are_early {
            read.earliest_line
        } else {
            read.latest_line
        };
        let what = match strays.requests {
            1 => format!("the request on line {line}, which is"),
            count => format!(
                "the request on line {line} and {} more, which are",
                count - 1
            ),
        };
        notes.push(format!(
            "left out {what} {:.0} s {side} all the others; --trace-exact-times keeps such strays",
            strays.silence.as_secs()
        ));
    }
    notes
}

/// Whether sorted times that were read as milliseconds look like seconds.
///
/// They do if they are Unix times of this century. They also do if they have fractions, as
/// Qwen-Bailian's have, and come with its blocks or at an unlikely rate.
fn may_be_seconds(workload: &Workload, block_tokens: Option<u32>) -> bool {
    let starts = || {
        workload
            .requests
            .iter()
            .filter(|request| !request.follow_up)
    };
    let first = workload.requests[0].arrival;
    let span = edit::last_start(workload) - first;
    let dense = span < Nanos::from_millis(10.0) * starts().count() as u64;
    let fractional = || starts().any(|request| request.arrival.0 % 1_000_000 != 0);
    (1e9..4e9).contains(&first.as_millis()) || ((dense || block_tokens == Some(16)) && fractional())
}
