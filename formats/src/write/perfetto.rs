//! A timeline in the Trace Event format, which <https://ui.perfetto.dev> opens.

use std::io::{self, Write};

use dryserve_reports::Gauges;
use dryserve_sim::{Launch, Nanos, Observer, Record, Request};
use serde_json::json;

use super::export::{Export, FallibleSink, Finished, entry};

/// Writes each replica as a process: a track of steps for each rank, counters, and its requests.
#[derive(Debug)]
pub struct Perfetto<W> {
    sink: FallibleSink<W>,
    /// The counters that each replica last showed, once it has been named.
    shown: Vec<Option<CounterValues>>,
}

const COUNTERS: [&str; 3] = ["Requests waiting", "Requests running", "KV use (%)"];

/// The value of each of [`COUNTERS`].
type CounterValues = [u32; COUNTERS.len()];

/// The format counts in microseconds.
struct Micros(Nanos);

impl std::fmt::Display for Micros {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self(Nanos(nanos)) = self;
        write!(f, "{}.{:03}", nanos / 1000, nanos % 1000)
    }
}

impl<W: Write> Perfetto<W> {
    /// Starts the timeline of the run called `label` in `out`.
    pub fn new(out: W, label: &str) -> Self {
        let mut sink = FallibleSink::new(out);
        // Every later event brings the comma before it.
        let first =
            json!({"ph": "M", "pid": 1, "name": "process_labels", "args": {"labels": label}});
        sink.write(|out| {
            write!(
                out,
                "{{\"displayTimeUnit\":\"ms\",\"traceEvents\":[\n{first}"
            )
        });
        Self {
            sink,
            shown: Vec::new(),
        }
    }
}

impl<W: Write> Observer for Perfetto<W> {
    fn on_schedule(&mut self, launch: &Launch<'_>) {
        let shown = entry(&mut self.shown, launch.replica as usize);
        self.sink.write(|out| write_launch(out, launch, shown));
    }

    fn wants_to_stop(&self) -> bool {
        self.sink.has_failed()
    }
}

impl<W: Write> Export for Perfetto<W> {
    fn finish(mut self: Box<Self>, run: Finished<'_>) -> io::Result<()> {
        self.sink.write(|out| {
            for (id, record) in run.result.records.iter().enumerate() {
                let request = &run.workload.requests[id];
                let class = &run.workload.classes[usize::from(request.class)].name;
                write_request(out, id, request, class, record)?;
            }
            writeln!(out, "\n]}}")
        });
        self.sink.finish()
    }
}

fn write_launch(
    out: &mut impl Write,
    launch: &Launch<'_>,
    shown: &mut Option<CounterValues>,
) -> io::Result<()> {
    if shown.is_none() {
        write_names(out, launch)?;
    }
    write_counters(out, launch, shown)?;
    write_steps(out, launch)
}

/// The viewer gives process and thread 0 a meaning of their own.
fn process_id(replica: u32) -> u32 {
    replica + 1
}

fn thread_id(replica: u32, rank: usize) -> usize {
    (process_id(replica) as usize) << 16 | rank
}

/// Names the replica's process, and a thread for each rank.
fn write_names(out: &mut impl Write, launch: &Launch<'_>) -> io::Result<()> {
    let pid = process_id(launch.replica);
    let mut write_name = |kind: &str, rank: usize, name: String| {
        let tid = thread_id(launch.replica, rank);
        let event =
            json!({"ph": "M", "pid": pid, "tid": tid, "name": kind, "args": {"name": name}});
        write!(out, ",\n{event}")
    };
    write_name("process_name", 0, format!("replica {}", launch.replica))?;
    for rank in 0..launch.shapes.len() {
        write_name("thread_name", rank, format!("rank {rank}"))?;
    }
    Ok(())
}

/// Writes the counters that have changed.
fn write_counters(
    out: &mut impl Write,
    launch: &Launch<'_>,
    shown: &mut Option<CounterValues>,
) -> io::Result<()> {
    let pid = process_id(launch.replica);
    let ts = Micros(launch.at);
    let gauges = Gauges::of(launch);
    let kv_use_percent = (gauges.kv_use * 100.0).round() as u32;
    let values = [gauges.waiting, gauges.running, kv_use_percent];
    let before = shown.replace(values);
    for (index, name) in COUNTERS.into_iter().enumerate() {
        let value = values[index];
        if before.is_none_or(|before| before[index] != value) {
            writeln!(out, ",")?;
            write!(
                out,
                r#"{{"ph":"C","pid":{pid},"ts":{ts},"name":"{name}","args":{{"value":{value}}}}}"#
            )?;
        }
    }
    Ok(())
}

/// Writes a slice for each rank that has tokens.
fn write_steps(out: &mut impl Write, launch: &Launch<'_>) -> io::Result<()> {
    let pid = process_id(launch.replica);
    let ts = Micros(launch.end - launch.duration);
    let dur = Micros(launch.duration);
    for (rank, (shape, output)) in launch.shapes.iter().zip(launch.outputs).enumerate() {
        if launch.is_empty() || shape.tokens == 0 {
            continue;
        }
        let name = if output.dummy {
            "dummy"
        } else if !shape.has_context() {
            "decode"
        } else if shape.decodes == 0 {
            "context"
        } else {
            "mixed"
        };
        let tid = thread_id(launch.replica, rank);
        let ctx_tokens = shape.context_tokens();
        let decodes = shape.decodes;
        writeln!(out, ",")?;
        write!(
            out,
            r#"{{"ph":"X","pid":{pid},"tid":{tid},"ts":{ts},"dur":{dur},"cat":"step","#
        )?;
        write!(
            out,
            r#""name":"{name}","args":{{"ctx_tokens":{ctx_tokens},"decodes":{decodes}}}}}"#
        )?;
    }
    Ok(())
}

/// A request is an asynchronous slice, with its queueing, prefill and decode nested in it.
fn write_request(
    out: &mut impl Write,
    id: usize,
    request: &Request,
    class: &str,
    record: &Record,
) -> io::Result<()> {
    let pid = process_id(record.replica.into());
    let mut mark = |phase: char, name: &str, at: Nanos, args: &str| {
        writeln!(out, ",")?;
        write!(
            out,
            r#"{{"ph":"{phase}","pid":{pid},"ts":{},"cat":"request","#,
            Micros(at)
        )?;
        write!(out, r#""id2":{{"local":{id}}},"name":"{name}"{args}}}"#)
    };
    let args = json!({
        "id": id,
        "class": class,
        "input_tokens": request.prompt_len,
        "cached_tokens": record.cached_tokens,
        "output_tokens": record.output_tokens,
        "preemptions": record.preemptions,
        "outcome": record.outcome.name(),
    });
    let end = record.end.max(record.sent);
    mark('b', "request", record.sent, &format!(r#","args":{args}"#))?;
    if record.output_tokens > 0 {
        let started =
            (record.sent + Nanos::from_millis(record.queued_ms.into())).min(record.first_token);
        let slices = [
            ("queue", record.sent..started),
            ("prefill", started..record.first_token),
            ("decode", record.first_token..end),
        ];
        for (name, span) in slices {
            if !span.is_empty() {
                mark('b', name, span.start, "")?;
                mark('e', name, span.end, "")?;
            }
        }
    }
    mark('e', "request", end, "")
}
