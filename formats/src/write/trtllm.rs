//! TensorRT-LLM's iteration log, in its spelling of late 2025, with a client's summary.
//!
//! A step's time is on its own line, as if overlap were off, and no time includes sleep. So
//! upstream's `iteration_log_parser.py` gives the run's ctx-phase ratio too.

use std::io::{self, Write};

use chrono::{DateTime, Datelike, Timelike};
use dryserve_reports::{Latency, Summary};
use dryserve_sim::{Launch, Nanos, Observer, Phase};

use super::export::{Export, FallibleSink, Finished, entry};
use crate::marks::{NO_SLEEP_MARK, ROUND_MARK, SUMMARY_MARK};

/// Writes a line for each step of each rank. `global_rank` tells replicas apart.
#[derive(Debug)]
pub struct TrtllmLog<W> {
    sink: FallibleSink<W>,
    replicas: Vec<ReplicaLog>,
}

#[derive(Debug, Default)]
struct ReplicaLog {
    steps: u64,
    last_step: Option<Nanos>,
    /// The requests that each rank has started, if there are several.
    started: Vec<u64>,
    /// The latest line's, which the next lines mostly share.
    timestamp: Option<LogTimestamp>,
}

impl<W: Write> TrtllmLog<W> {
    /// Starts a log in `out`.
    pub fn new(out: W) -> Self {
        let mut sink = FallibleSink::new(out);
        sink.write(|out| writeln!(out, "[dryserve] {NO_SLEEP_MARK}.\n{ROUND_MARK}..."));
        Self {
            sink,
            replicas: Vec::new(),
        }
    }
}

impl ReplicaLog {
    fn write(&mut self, out: &mut impl Write, launch: &Launch<'_>) -> io::Result<()> {
        let ranks = launch.outputs.len();
        self.started.resize(ranks, 0);
        if ranks > 1 {
            for (started, output) in self.started.iter_mut().zip(launch.outputs) {
                let new = output
                    .scheduled
                    .iter()
                    .filter(|entry| entry.phase == Phase::New);
                *started += new.count() as u64;
            }
        }
        self.steps += 1;
        let second = launch.end.as_secs() as u64;
        self.timestamp.take_if(|last| last.second != second);
        let LogTimestamp {
            prefix,
            field: timestamp,
            ..
        } = self
            .timestamp
            .get_or_insert_with(|| LogTimestamp::new(second));
        let previous = self.last_step.replace(launch.duration);
        let previous =
            previous.map_or("N/A".to_owned(), |time| format!("{:?}ms", time.as_millis()));
        let activated: u64 = self.started.iter().sum();
        for (rank, shape) in launch.shapes.iter().enumerate() {
            let ctx_requests = shape.chunks.len();
            let ctx_tokens = shape.context_tokens();
            writeln!(
                out,
                "[{prefix}] [TRT-LLM] [RANK {rank}] [I] iter = {}, global_rank = {}, rank = {rank}, \
                 currank_total_requests = {}/{activated}, host_step_time = {:?}ms, \
                 prev_device_step_time = {previous}, timestamp = {timestamp}, \
                 num_scheduled_requests: {}, states = {{'num_ctx_requests': {ctx_requests}, \
                 'num_ctx_tokens': {ctx_tokens}, 'num_generation_tokens': {}}}",
                self.steps,
                launch.replica as usize * ranks + rank,
                self.started[rank],
                launch.duration.as_millis(),
                ctx_requests + shape.decodes as usize,
                shape.tokens.saturating_sub(ctx_tokens),
            )?;
        }
        Ok(())
    }
}

/// A second of simulated time, which starts with 1970, in the log's two spellings.
#[derive(Debug)]
struct LogTimestamp {
    second: u64,
    /// As at the start of a line.
    prefix: String,
    /// As after `timestamp = `.
    field: String,
}

impl LogTimestamp {
    fn new(second: u64) -> Self {
        let at = DateTime::from_timestamp(second as i64, 0).unwrap_or_default();
        let time = format!("{:02}:{:02}:{:02}", at.hour(), at.minute(), at.second());
        Self {
            second,
            prefix: format!("{:02}/{:02}/{}-{time}", at.month(), at.day(), at.year()),
            field: format!("{}-{:02}-{:02} {time}", at.year(), at.month(), at.day()),
        }
    }
}

impl<W: Write> Observer for TrtllmLog<W> {
    fn on_schedule(&mut self, launch: &Launch<'_>) {
        if !launch.is_empty() {
            let replica = entry(&mut self.replicas, launch.replica as usize);
            self.sink.write(|out| replica.write(out, launch));
        }
    }

    fn wants_to_stop(&self) -> bool {
        self.sink.has_failed()
    }
}

impl<W: Write> Export for TrtllmLog<W> {
    fn finish(mut self: Box<Self>, run: Finished<'_>) -> io::Result<()> {
        self.sink.write(|out| write_summary(out, run.summary));
        self.sink.finish()
    }
}

fn write_summary(out: &mut impl Write, summary: &Summary) -> io::Result<()> {
    writeln!(out, "{:=^50}", format!(" {SUMMARY_MARK} "))?;
    write_count(out, "Successful requests:", summary.completed)?;
    write_count(out, "Failed requests:", summary.not_served())?;
    write_figure(out, "Benchmark duration (s):", Some(summary.duration))?;
    write_count(out, "Total input tokens:", summary.total_input_tokens)?;
    write_count(out, "Total generated tokens:", summary.total_output_tokens)?;
    write_figure(
        out,
        "Request throughput (req/s):",
        summary.request_throughput,
    )?;
    write_figure(
        out,
        "Output token throughput (tok/s):",
        summary.output_throughput,
    )?;
    let titles = [
        "Time to First Token",
        "Time per Output Token (excl. 1st token)",
        "Inter-token Latency",
        "End-to-end Latency",
    ];
    for (latency, title) in Latency::ALL.into_iter().zip(titles) {
        writeln!(out, "{title:-^50}")?;
        let name = latency.name().to_uppercase();
        let stats = summary.stats(latency);
        let rows = [
            ("Mean", stats.mean),
            ("Median", stats.median),
            ("P90", stats.p90),
            ("P99", stats.p99),
        ];
        for (statistic, ms) in rows {
            write_figure(out, &format!("{statistic} {name} (ms):"), ms)?;
        }
    }
    writeln!(out, "{:=^50}", "")
}

fn write_count(out: &mut impl Write, label: &str, count: u64) -> io::Result<()> {
    writeln!(out, "{label:<40} {count:<10}")
}

/// An undefined figure has no row.
fn write_figure(out: &mut impl Write, label: &str, value: Option<f64>) -> io::Result<()> {
    match value {
        Some(value) => writeln!(out, "{label:<40} {value:<10.2}"),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::LogTimestamp;

    #[test]
    fn the_clock_follows_the_calendar() {
        let early = LogTimestamp::new(3_723);
        assert_eq!(early.prefix, "01/01/1970-01:02:03");
        assert_eq!(early.field, "1970-01-01 01:02:03");
        assert_eq!(LogTimestamp::new(68_255_999).field, "1972-02-29 23:59:59");
    }
}
