//! The steps from a trace file to its requests.

use std::path::{Path, PathBuf};

use dryserve_sim::{Nanos, Workload};

use super::assemble::{Assembled, Assembler};
use super::block_size::BlockSizer;
use super::buckets::{self, Buckets};
use super::client::RecordedClient;
use super::format::{TraceField, VLLM_BENCH};
use super::json_stream::{self, JsonStream};
use super::layout::TraceLayout;
use super::row::TraceRow;
use super::{delimited, json, outliers, ticks, vllm_bench};
use crate::csv_table::CsvTable;
use crate::edit;
use crate::error::Error;
use crate::input::Input;
use crate::limits::MAX_SPAN;
use crate::options::WorkloadOptions;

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
    pub(crate) has_adjusted_times: bool,
    pub(crate) format: &'static str,
    pub(crate) block_tokens: Option<u32>,
    pub(crate) client: RecordedClient,
    pub(crate) notes: Vec<String>,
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

enum OpenTrace {
    Csv(Box<CsvTable>),
    Json(JsonStream),
}

fn open(path: &Path, options: &WorkloadOptions) -> Result<(OpenTrace, TraceLayout), Error> {
    let layout = TraceLayout::new(options)?;
    let input = Input::open(path)?;
    if json_stream::is_json(input.unread()) {
        let mut stream = JsonStream::new(input);
        let keys = json::first_keys(&mut stream)?;
        let found = layout.recognise(&keys, true);
        let layout = found.ok_or_else(|| Error::file(path, layout.mismatch(&keys)))?;
        return Ok((OpenTrace::Json(stream), layout));
    }
    let table = CsvTable::find(
        input,
        |header| layout.recognise(&header.names, false).is_some(),
        |closest| layout.mismatch(&closest.names),
    )?;
    let layout = layout
        .recognise(&table.header().names, false)
        .unwrap_or(layout);
    Ok((OpenTrace::Csv(Box::new(table)), layout))
}

/// Reads the trace at `path`.
pub(crate) fn read(path: &Path, options: &WorkloadOptions) -> Result<Trace, Error> {
    read_with(Assembler::new(path, true), options, |_| {})
}

/// Reads a trace with `assembler`, after `visit` has seen, and perhaps changed, each row.
pub(super) fn read_with(
    mut assembler: Assembler,
    options: &WorkloadOptions,
    mut visit: impl FnMut(&mut TraceRow),
) -> Result<Trace, Error> {
    let path = assembler.path;
    let (source, layout) = open(path, options)?;
    layout.check().map_err(|fault| Error::file(path, fault))?;
    let mut sizer = BlockSizer::new(path, options, layout.format, |row: &mut TraceRow| {
        visit(row);
        assembler.add(row)
    });
    let mut buckets = layout
        .bucket_tokens()
        .map(|tokens| Buckets::new(path, tokens));
    let sink = |row: &mut TraceRow| match &mut buckets {
        Some(buckets) => buckets.add(row, |row| sizer.add(row)),
        None => sizer.add(row),
    };
    let client = match source {
        OpenTrace::Csv(table) => {
            delimited::read(*table, &layout, sink)?;
            RecordedClient::default()
        }
        OpenTrace::Json(stream) if layout.format.name == VLLM_BENCH => {
            vllm_bench::read(stream, sink)?
        }
        OpenTrace::Json(stream) => {
            json::read(stream, &layout, sink)?;
            RecordedClient::default()
        }
    };
    let buckets_note = match buckets {
        Some(buckets) => buckets.finish(|row| sizer.add(row))?,
        None => None,
    };
    let block_tokens = sizer.finish()?;
    let mut assembled = assembler.finish()?;
    check_reading(&assembled, &layout, options).map_err(|fault| Error::file(path, fault))?;
    let mut adjustments = settle_times(&mut assembled, &layout, block_tokens, options)
        .map_err(|fault| Error::file(path, fault))?;
    let has_adjusted_times = !adjustments.is_empty();
    let Assembled {
        workload,
        timed,
        mut notes,
        ..
    } = assembled;
    notes.extend(buckets_note);
    notes.append(&mut adjustments);
    if let Some(names) = layout.unused_names() {
        notes.push(format!("not used: {names}"));
    }
    let is_one_instant =
        edit::last_start(&workload) == Nanos::ZERO && edit::start_count(&workload) > 1;
    let has_own_pace = options.request_rate.is_some() || options.max_concurrency.is_some();
    if timed && is_one_instant && !has_own_pace && !options.is_ramp() {
        let note = "all its requests have the same time, so they are sent at once; --request-rate spreads them";
        notes.push(note.to_owned());
    }
    Ok(Trace {
        path: path.to_owned(),
        workload,
        timed,
        has_adjusted_times,
        format: layout.format.name,
        block_tokens,
        client,
        notes: notes
            .iter()
            .map(|note| format!("{}: {note}", path.display()))
            .collect(),
    })
}

/// Moves the first arrival to zero and, unless exact times were asked for, leaves out strays and
/// spreads coarse times. Returns a note for each such adjustment.
fn settle_times(
    read: &mut Assembled,
    layout: &TraceLayout,
    block_tokens: Option<u32>,
    options: &WorkloadOptions,
) -> Result<Vec<String>, String> {
    let mut notes = Vec::new();
    if !options.trace_exact_times {
        notes = leave_out_strays(read);
    }
    if layout.assumes_milliseconds() && may_be_seconds(&read.workload, block_tokens) {
        let cure = "the time unit is ambiguous: `timestamp` is in milliseconds in Mooncake's \
                    format, but these look like seconds; give --trace-time-unit s or ms";
        return Err(cure.to_owned());
    }
    edit::rewind(&mut read.workload);
    if edit::last_start(&read.workload) > MAX_SPAN {
        return Err(format!(
            "the arrivals span more than ten years, from line {} to line {}: correct a wrong \
             time, or give --trace-time-unit",
            read.earliest_line, read.latest_line
        ));
    }
    if !options.trace_exact_times
        && let Some(tick) = ticks::spread(&mut read.workload)
    {
        notes.push(format!(
            "its times come in ticks of {} s, so arrivals are spread at random within each tick; \
             --trace-exact-times keeps them together",
            tick.as_secs()
        ));
    }
    Ok(notes)
}

/// Refuses a flag that had no effect on the reading, and rows that may have been misread.
fn check_reading(
    read: &Assembled,
    layout: &TraceLayout,
    options: &WorkloadOptions,
) -> Result<(), String> {
    if options.trace_time_unit.is_some()
        && !read.has_numeric_times
        && !(edit::has_follow_ups(&read.workload) && layout.may_have_bare_pauses())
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
        && !layout.is_chosen(TraceField::Requests)
        && buckets::look_like_buckets(&read.workload)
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
    let first = workload.requests[0].arrival;
    if (1e9..4e9).contains(&first.as_millis()) {
        return true;
    }
    let span = edit::last_start(workload) - first;
    let is_dense = span < Nanos::from_millis(10.0) * edit::start_count(workload) as u64;
    let has_fraction = |time: Nanos| !time.0.is_multiple_of(1_000_000);
    (is_dense || block_tokens == Some(16)) && edit::start_times(workload).any(has_fraction)
}
