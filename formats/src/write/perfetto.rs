//! A timeline in the Trace Event format, which <https://ui.perfetto.dev> opens.

use std::io::{self, Write};

use dryserve_sim::{Launch, Nanos, Observer, Record, Request};
use serde_json::json;

use super::{Export, Finished, Sink, entry};
use dryserve_reports::Gauges;

/// Writes each replica as a process: a track of steps for each rank, counters, and its requests.
#[derive(Debug)]
pub struct Perfetto<W> {
    sink: Sink<W>,
    /// The counters that each replica last showed, once it has been named.
    shown: Vec<Option<[u32; 3]>>,
}

/// The format counts in microseconds.
struct Micros(Nanos);

impl std::fmt::Display for Micros {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{:03}", self.0.0 / 1000, self.0.0 % 1000)
    }
}

impl<W: Write> Perfetto<W> {
    /// Starts the timeline of the run called `label` in `out`.
    pub fn new(out: W, label: &str) -> Self {
        let mut sink = Sink::new(out);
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
            for (id, (request, record)) in run
                .workload
                .requests
                .iter()
                .zip(&run.result.records)
                .enumerate()
            {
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
    shown: &mut Option<[u32; 3]>,
) -> io::Result<()> {
    // The viewer gives process and thread 0 a meaning of their own.
    let pid = launch.replica + 1;
    let tid = |rank: usize| (pid as usize) << 16 | rank;
    if shown.is_none() {
        let mut name = |kind: &str, tid: usize, name: String| {
            let event =
                json!({"ph": "M", "pid": pid, "tid": tid, "name": kind, "args": {"name": name}});
            write!(out, ",\n{event}")
        };
        name(
            "process_name",
            tid(0),
            format!("replica {}", launch.replica),
        )?;
        (0..launch.shapes.len())
            .try_for_each(|rank| name("thread_name", tid(rank), format!("rank {rank}")))?;
    }
    let Gauges {
        waiting,
        running,
        kv_use,
        ..
    } = Gauges::of(launch);
    let counters = [waiting, running, (kv_use * 100.0).round() as u32];
    let before = shown.replace(counters);
    for (index, name) in ["Requests waiting", "Requests running", "KV use (%)"]
        .into_iter()
        .enumerate()
    {
        if before.is_none_or(|before| before[index] != counters[index]) {
            let (ts, value) = (Micros(launch.at), counters[index]);
            writeln!(out, ",")?;
            write!(
                out,
                r#"{{"ph":"C","pid":{pid},"ts":{ts},"name":"{name}","args":{{"value":{value}}}}}"#
            )?;
        }
    }
    let (ts, dur) = (
        Micros(launch.end - launch.duration),
        Micros(launch.duration),
    );
    for (rank, (shape, output)) in launch.shapes.iter().zip(launch.outputs).enumerate() {
        let name = match (shape.has_context(), shape.decodes) {
            _ if launch.is_empty() || shape.tokens == 0 => continue,
            _ if output.dummy => "dummy",
            (true, 0) => "context",
            (true, _) => "mixed",
            (false, _) => "decode",
        };
        let (tid, ctx_tokens, decodes) = (tid(rank), shape.context_tokens(), shape.decodes);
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
    let pid = u32::from(record.replica) + 1;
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
        let times = [record.sent, started, record.first_token, end];
        for (name, span) in ["queue", "prefill", "decode"]
            .into_iter()
            .zip(times.windows(2))
        {
            if span[0] < span[1] {
                mark('b', name, span[0], "")?;
                mark('e', name, span[1], "")?;
            }
        }
    }
    mark('e', "request", end, "")
}
