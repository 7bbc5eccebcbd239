//! What a trace, an engine's log, metrics scrapes or a benchmark's result hold.

mod poll;
mod trace;

use std::io::{BufRead, BufReader, Cursor, Read};
use std::path::{Path, PathBuf};

use dryserve_formats::read::{
    self, Format, LogOptions, ReadError, Round, Scrape, Scrapes, rounds_page, rounds_text,
};
use dryserve_reports::Page;
use dryserve_reports::text::printable;
use dryserve_settings::{any_path, heading};
use dryserve_workloads::{TimeUnit, TraceFacts, WorkloadOptions, is_trace, open_text};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::require;
use crate::{Error, Scenario};

/// The longest time between two scrapes: a year.
const LONGEST_INTERVAL_S: f64 = 366.0 * 86_400.0;

/// How to read what [`inspect`] is given. One that applies to none of it is an error.
#[derive(Debug, Clone, Default, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(transform = heading("Traces"))]
pub struct InspectOptions {
    /// Read this file as a trace, even if it is also a benchmark's result
    #[schemars(extend("value_name" = "FILE", "path" = true))]
    #[schemars(with = "Option<PathBuf>")]
    #[serde(with = "any_path")]
    pub trace: Option<PathBuf>,
    /// Which column or key holds what, such as `input=prompt_size`; may repeat
    #[schemars(extend("value_name" = "ROLE=NAME"))]
    pub trace_column: Vec<String>,
    /// The unit of the trace's arrival times, where its format does not settle it
    #[schemars(extend("value_name" = "UNIT"))]
    pub trace_time_unit: Option<TimeUnit>,
    /// Take the trace's times as they are: spread no coarse timestamps, and leave out no strays
    pub trace_exact_times: bool,
    /// The tokens that one of the trace's hash ids stands for, where the trace does not settle it
    #[schemars(extend("value_name" = "TOKENS"))]
    pub trace_block_size: Option<u32>,
    /// The seconds from each scrape file to the next [default: by their timestamps, if any]
    #[schemars(extend("value_name" = "SECONDS", "heading" = "Prometheus"))]
    pub elapsed: Option<f64>,
    /// The seconds between scrapes of a URL [default: 10]
    #[schemars(extend("value_name" = "SECONDS", "heading" = "Prometheus"))]
    pub interval: Option<f64>,
    /// How many times to scrape a URL [default: 2]
    #[schemars(extend("value_name" = "N", "heading" = "Prometheus"))]
    pub scrapes: Option<u32>,
    /// How to read a TensorRT-LLM log.
    #[serde(flatten)]
    pub log: LogOptions,
}

/// What [`inspect`] found. It serialises as the command's JSON.
#[derive(Debug, Clone, Serialize)]
#[serde(untagged)]
pub enum Inspection {
    /// Requests that no server has seen yet.
    Trace {
        /// Their counts and statistics.
        trace: Box<TraceFacts>,
    },
    /// Measurements of a server.
    Rounds {
        /// Each benchmark round, result, or interval from one scrape to the next.
        rounds: Vec<Round>,
        /// With more than two scrapes, all their intervals together.
        #[serde(skip_serializing_if = "Option::is_none")]
        overall: Option<Box<Round>>,
    },
}

impl Inspection {
    /// What a terminal shows.
    pub fn text(&self) -> String {
        match self {
            Self::Trace { trace } => trace::text(trace),
            Self::Rounds { .. } => rounds_text(&self.columns()),
        }
    }

    /// The report, with its plots.
    pub fn page(&self, title: &str) -> Page {
        match self {
            Self::Trace { trace } => trace::page(title, trace),
            Self::Rounds { .. } => rounds_page(title, &self.columns()),
        }
    }

    /// Its rounds. A trace has none.
    pub fn rounds(&self) -> &[Round] {
        match self {
            Self::Trace { .. } => &[],
            Self::Rounds { rounds, .. } => rounds,
        }
    }

    fn columns(&self) -> Vec<Round> {
        match self {
            Self::Trace { .. } => Vec::new(),
            Self::Rounds { rounds, overall } => overall
                .as_deref()
                .into_iter()
                .chain(rounds)
                .cloned()
                .collect(),
        }
    }
}

/// Like [`inspect`], but a scenario file stands for its trace. Also returns all that was read.
pub fn inspect_any(
    sources: &[PathBuf],
    options: &InspectOptions,
) -> Result<(Inspection, Vec<PathBuf>), Error> {
    let (found, trace) = match sources {
        [path]
            if path
                .extension()
                .is_some_and(|extension| extension == "toml") =>
        {
            let options = options.for_scenario(&Scenario::from_file(path)?)?;
            (inspect(&[], &options)?, options.trace)
        }
        _ => (inspect(sources, options)?, options.trace.clone()),
    };
    Ok((found, sources.iter().cloned().chain(trace).collect()))
}

/// A heading that names `inputs`.
pub fn title(inputs: &[PathBuf]) -> String {
    let name = |path: &PathBuf| printable(&short_name(path));
    match inputs {
        [first, _, _, _, ..] => format!("{} and {} more", name(first), inputs.len() - 1),
        _ => inputs.iter().map(name).collect::<Vec<_>>().join(", "),
    }
}

/// Reads `sources`, each by what it turns out to be. They are one trace, or one `http://` URL to
/// scrape, or any number of logs, results and scrapes. Scrapes come in the order of their times.
pub fn inspect(sources: &[PathBuf], options: &InspectOptions) -> Result<Inspection, Error> {
    let mut found = Found::default();
    let (name, url) = (
        options.trace.as_deref(),
        sources.iter().find_map(|source| poll::url(source)),
    );
    if sources.is_empty() && name.is_none() {
        return Err(Error::Input(
            "give a trace, a log, scrapes, a result or a URL".into(),
        ));
    }
    let alone = sources.len() + usize::from(name.is_some()) == 1;
    require(
        alone || (name.is_none() && url.is_none()),
        "a trace or a URL is inspected on its own",
    )?;
    require(
        url.is_some() || (options.interval, options.scrapes) == (None, None),
        "--interval and --scrapes are for a URL; for scrape files give --elapsed",
    )?;
    if let Some(url) = url {
        require(
            options.elapsed.is_none(),
            "--elapsed is for scrape files; for a URL give --interval",
        )?;
        let (scrapes, note) = poll::poll(url, options)?;
        (found.scrapes, found.note) = (
            scrapes.into_iter().map(|scrape| vec![scrape]).collect(),
            note,
        );
    } else if let Some(path) = name {
        found.trace = Some(options.facts(path)?);
    } else {
        sources
            .iter()
            .try_for_each(|path| found.add(path, alone, options))?;
    }
    found.finish(options)
}

/// What logs, scrapes and results measured, to lay beside a simulation. Scrapes, which are
/// `elapsed` seconds apart, give one round together.
pub fn measurements(sources: &[PathBuf], elapsed: Option<f64>) -> Result<Vec<Round>, Error> {
    let (mut found, options) = (
        Found::default(),
        InspectOptions {
            elapsed,
            ..Default::default()
        },
    );
    for path in sources {
        found.add(path, false, &options)?;
    }
    if let Some(mut overall) = found.series(elapsed)?.overall() {
        overall.label = "scrapes".to_owned();
        found.rounds.push(overall);
    }
    Ok(found.rounds)
}

/// A source's name in titles and tables: a file's without its folder, or a whole URL.
fn short_name(source: &Path) -> String {
    let name = source.file_name().filter(|_| poll::url(source).is_none());
    name.unwrap_or(source.as_os_str()).display().to_string()
}

fn unreadable(path: &Path, error: ReadError) -> Error {
    match error {
        ReadError::Line(line, cause) => Error::at(path, line as usize, cause),
        _ => Error::file(path, error),
    }
}

impl InspectOptions {
    /// These options for the trace of `scenario`, read as it says unless they say otherwise.
    pub fn for_scenario(&self, scenario: &Scenario) -> Result<Self, Error> {
        let (mut options, load) = (self.clone(), &scenario.workload);
        options.trace = options.trace.or(load.trace.clone());
        require(
            options.trace.is_some(),
            "the scenario names no trace to inspect",
        )?;
        options.trace_time_unit = options.trace_time_unit.or(load.trace_time_unit);
        options.trace_exact_times |= load.trace_exact_times;
        options.trace_block_size = options.trace_block_size.or(load.trace_block_size);
        if options.trace_column.is_empty() {
            options.trace_column.clone_from(&load.trace_column);
        }
        Ok(options)
    }

    fn facts(&self, path: &Path) -> Result<TraceFacts, dryserve_workloads::Error> {
        let options = WorkloadOptions {
            trace: Some(path.to_owned()),
            trace_column: self.trace_column.clone(),
            trace_time_unit: self.trace_time_unit,
            trace_exact_times: self.trace_exact_times,
            trace_block_size: self.trace_block_size,
            ..WorkloadOptions::default()
        };
        options.facts()
    }

    fn is_for_a_trace(&self) -> bool {
        !self.trace_column.is_empty()
            || self.trace_time_unit.is_some()
            || self.trace_exact_times
            || self.trace_block_size.is_some()
    }
}

/// What the sources have given so far.
#[derive(Default)]
struct Found {
    trace: Option<TraceFacts>,
    rounds: Vec<Round>,
    /// By source.
    scrapes: Vec<Vec<Scrape>>,
    has_log: bool,
    /// A note on all the rounds.
    note: Option<String>,
}

impl Found {
    fn add(&mut self, path: &Path, alone: bool, options: &InspectOptions) -> Result<(), Error> {
        let (head, rest) = open_text(path)?;
        let format = Format::recognise(&head);
        // A trace's reader opens the file again, which a pipe does not allow.
        if options.is_for_a_trace() || (format.is_none() && path.is_file() && is_trace(path)) {
            require(
                alone,
                &format!(
                    "{} is a trace; it can be inspected on its own, or run with --trace",
                    path.display()
                ),
            )?;
            require(
                path.is_file(),
                "give a trace that comes through a pipe as --trace FILE",
            )?;
            self.trace = Some(options.facts(path)?);
            return Ok(());
        }
        let input = BufReader::with_capacity(1 << 17, Cursor::new(head).chain(rest));
        let rounds = self.read(input, format, options).map_err(|error| {
            let is_unknown = matches!(error, ReadError::NotALog) && format.is_none() && path.is_file();
            match is_unknown.then(|| options.facts(path)) {
                Some(Err(not_a_trace)) => Error::Input(format!(
                    "{not_a_trace}\nNor is it a log with iteration or batch lines, a vLLM scrape or \
                     a benchmark's result."
                )),
                _ => unreadable(path, error),
            }
        })?;
        let several = rounds.len() > 1;
        self.rounds.extend(rounds.into_iter().map(|mut round| {
            match (alone, several) {
                (true, _) => {}
                (false, true) => round.label = format!("{} {}", short_name(path), round.label),
                (false, false) => round.label = short_name(path),
            }
            round
        }));
        Ok(())
    }

    fn read(
        &mut self,
        input: impl BufRead,
        format: Option<Format>,
        options: &InspectOptions,
    ) -> Result<Vec<Round>, ReadError> {
        match format.unwrap_or(Format::Log) {
            Format::Results => read::read_results(input),
            Format::AiperfCsv => read::read_aiperf_csv(input).map(|round| vec![round]),
            Format::Log => {
                self.has_log = true;
                read::read_log(input, &options.log)
            }
            Format::Scrape => {
                self.scrapes.push(read::read_scrapes(input)?);
                Ok(Vec::new())
            }
        }
    }

    /// Takes the scrapes out, with their times.
    fn series(&mut self, elapsed: Option<f64>) -> Result<Scrapes, Error> {
        let sources = self.scrapes.len();
        let mut scrapes = Scrapes(self.scrapes.drain(..).flatten().collect());
        if let Some(elapsed) = elapsed {
            require(
                sources >= 2 && sources == scrapes.0.len(),
                "--elapsed is the time between scrape files; give two or more, with one scrape in each",
            )?;
            require(
                (0.0..LONGEST_INTERVAL_S).contains(&elapsed),
                "--elapsed must be seconds, from 0 to a year",
            )?;
            (0..)
                .zip(&mut scrapes.0)
                .for_each(|(index, scrape)| scrape.at = Some(elapsed * f64::from(index)));
        }
        Ok(scrapes)
    }

    fn finish(mut self, options: &InspectOptions) -> Result<Inspection, Error> {
        require(
            self.has_log || options.log == LogOptions::default(),
            "--total-rank, --step-time and --keep-idle are for a TensorRT-LLM log, and there is none",
        )?;
        require(
            self.trace.is_some() || !options.is_for_a_trace(),
            "the --trace- options need a trace",
        )?;
        let (sources, scrapes) = (self.scrapes.len(), self.series(options.elapsed)?);
        if let Some(trace) = self.trace {
            return Ok(Inspection::Trace {
                trace: Box::new(trace),
            });
        }
        let mut overall = None;
        match sources {
            0 => {}
            1 => self.rounds.extend(scrapes.overall()),
            _ => {
                self.rounds.extend(scrapes.intervals());
                overall = (scrapes.0.len() > 2).then(|| scrapes.overall()).flatten();
            }
        }
        self.rounds
            .iter_mut()
            .chain(&mut overall)
            .for_each(|round| round.notes.extend(self.note.clone()));
        Ok(Inspection::Rounds {
            rounds: self.rounds,
            overall: overall.map(Box::new),
        })
    }
}
