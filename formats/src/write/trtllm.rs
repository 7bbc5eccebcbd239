//! TensorRT-LLM's iteration log, in its spelling of late 2025, with a client's summary.
//!
//! A step's time is on its own line, as if overlap were off, and no time includes sleep. So
//! upstream's `iteration_log_parser.py` gives the run's ctx-phase ratio too.

use std::io::{self, Write};

use dryserve_sim::{Launch, Nanos, Observer, Phase};

use super::{Export, Finished, Sink, entry};
use crate::read::{NO_SLEEP_MARK, ROUND_MARK, SUMMARY_MARK};
use dryserve_reports::{Latency, Summary};

/// Writes a line for each step of each rank. `global_rank` tells replicas apart.
#[derive(Debug)]
pub struct TrtllmLog<W> {
    sink: Sink<W>,
    replicas: Vec<Replica>,
}

#[derive(Debug, Default)]
struct Replica {
    steps: u64,
    last_step: Option<Nanos>,
    /// The requests that each rank has started, if there are several.
    started: Vec<u64>,
    /// The latest line's second, and that second as a prefix and a field spell it.
    clock: Option<(u64, [String; 2])>,
}

impl<W: Write> TrtllmLog<W> {
    /// Starts a log in `out`.
    pub fn new(out: W) -> Self {
        let mut sink = Sink::new(out);
        sink.write(|out| writeln!(out, "[dryserve] {NO_SLEEP_MARK}.\n{ROUND_MARK}..."));
        Self {
            sink,
            replicas: Vec::new(),
        }
    }
}

impl Replica {
    fn write(&mut self, out: &mut impl Write, launch: &Launch<'_>) -> io::Result<()> {
        let ranks = launch.outputs.len();
        self.started.resize(ranks, 0);
        for (started, output) in self
            .started
            .iter_mut()
            .zip(launch.outputs)
            .filter(|_| ranks > 1)
        {
            *started += output
                .scheduled
                .iter()
                .filter(|s| s.phase == Phase::New)
                .count() as u64;
        }
        self.steps += 1;
        let second = launch.end.as_secs() as u64;
        self.clock.take_if(|(shown, _)| *shown != second);
        let (_, [prefix, timestamp]) = self.clock.get_or_insert_with(|| (second, clock(second)));
        let previous = self.last_step.replace(launch.duration);
        let previous =
            previous.map_or("N/A".to_owned(), |time| format!("{:?}ms", time.as_millis()));
        let activated: u64 = self.started.iter().sum();
        for (rank, shape) in launch.shapes.iter().enumerate() {
            let (ctx_requests, ctx_tokens) = (shape.chunks.len(), shape.context_tokens());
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
fn clock(second: u64) -> [String; 2] {
    let (mut day, mut month, mut year) = (second / 86_400, 0, 1970);
    loop {
        let days = [
            31,
            28 + u64::from(year % 4 == 0),
            31,
            30,
            31,
            30,
            31,
            31,
            30,
            31,
            30,
            31,
        ];
        let Some(rest) = day.checked_sub(days[month]) else {
            break;
        };
        (day, month, year) = (rest, (month + 1) % 12, year + (month + 1) / 12);
    }
    let (day, month) = (day + 1, month + 1);
    let time = format!(
        "{:02}:{:02}:{:02}",
        second / 3600 % 24,
        second / 60 % 60,
        second % 60
    );
    [
        format!("{month:02}/{day:02}/{year}-{time}"),
        format!("{year}-{month:02}-{day:02} {time}"),
    ]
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
    fn row(
        out: &mut impl Write,
        label: &str,
        value: Option<f64>,
        decimals: usize,
    ) -> io::Result<()> {
        value.map_or(Ok(()), |value| {
            writeln!(out, "{label:<40} {value:<10.decimals$}")
        })
    }
    writeln!(out, "{:=^50}", format!(" {SUMMARY_MARK} "))?;
    row(
        out,
        "Successful requests:",
        Some(summary.completed as f64),
        0,
    )?;
    row(
        out,
        "Failed requests:",
        Some(summary.not_served() as f64),
        0,
    )?;
    row(out, "Benchmark duration (s):", Some(summary.duration), 2)?;
    row(
        out,
        "Total input tokens:",
        Some(summary.total_input_tokens as f64),
        0,
    )?;
    row(
        out,
        "Total generated tokens:",
        Some(summary.total_output_tokens as f64),
        0,
    )?;
    row(
        out,
        "Request throughput (req/s):",
        summary.request_throughput,
        2,
    )?;
    row(
        out,
        "Output token throughput (tok/s):",
        summary.output_throughput,
        2,
    )?;
    let titles = [
        "Time to First Token",
        "Time per Output Token (excl. 1st token)",
        "Inter-token Latency",
        "End-to-end Latency",
    ];
    for (latency, title) in Latency::ALL.into_iter().zip(titles) {
        writeln!(out, "{title:-^50}")?;
        let (name, stats) = (latency.name().to_uppercase(), summary.stats(latency));
        let rows = [
            ("Mean", stats.mean),
            ("Median", stats.median),
            ("P90", stats.p90),
            ("P99", stats.p99),
        ];
        for (statistic, ms) in rows {
            row(out, &format!("{statistic} {name} (ms):"), ms, 2)?;
        }
    }
    writeln!(out, "{:=^50}", "")
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_clock_follows_the_calendar() {
        assert_eq!(
            super::clock(3_723),
            ["01/01/1970-01:02:03", "1970-01-01 01:02:03"]
        );
        assert_eq!(super::clock(68_255_999)[1], "1972-02-29 23:59:59");
    }
}
