//! Reading each source by what it turns out to be.

use std::io::{BufRead, BufReader, Cursor, Read};
use std::path::Path;

use dryserve_formats::read::{
    self, LogOptions, MeasurementFormat, ReadError, Round, Scrape, Scrapes,
};
use dryserve_workloads::{TraceFacts, is_trace, open_text};

use super::inspection::Inspection;
use super::options::{InspectOptions, LONGEST_INTERVAL_S};
use super::source::{short_name, unreadable};
use crate::Error;
use crate::error::require;

/// What the sources have given so far.
#[derive(Default)]
pub(super) struct SourceFindings {
    pub trace: Option<TraceFacts>,
    pub rounds: Vec<Round>,
    /// By source.
    pub scrapes: Vec<Vec<Scrape>>,
    has_log: bool,
    /// A note on all the rounds.
    pub note: Option<String>,
}

impl SourceFindings {
    /// Reads one file. `alone` says that it is the only source.
    pub fn add(&mut self, path: &Path, alone: bool, options: &InspectOptions) -> Result<(), Error> {
        let (head, rest) = open_text(path)?;
        let format = MeasurementFormat::recognise(&head);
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
        let rounds = match self.read(input, format, options) {
            Ok(rounds) => rounds,
            Err(ReadError::NotALog) if format.is_none() && path.is_file() => {
                return Err(unrecognised(path, options));
            }
            Err(error) => return Err(unreadable(path, error)),
        };
        let has_several = rounds.len() > 1;
        for mut round in rounds {
            if !alone && has_several {
                round.label = format!("{} {}", short_name(path), round.label);
            } else if !alone {
                round.label = short_name(path);
            }
            self.rounds.push(round);
        }
        Ok(())
    }

    fn read(
        &mut self,
        input: impl BufRead,
        format: Option<MeasurementFormat>,
        options: &InspectOptions,
    ) -> Result<Vec<Round>, ReadError> {
        match format.unwrap_or(MeasurementFormat::Log) {
            MeasurementFormat::Results => read::read_results(input),
            MeasurementFormat::AiperfCsv => read::read_aiperf_csv(input).map(|round| vec![round]),
            MeasurementFormat::Log => {
                self.has_log = true;
                read::read_log(input, &options.log)
            }
            MeasurementFormat::Scrape => {
                self.scrapes.push(read::read_scrapes(input)?);
                Ok(Vec::new())
            }
        }
    }

    /// Takes the scrapes out, with their times.
    pub fn series(&mut self, elapsed: Option<f64>) -> Result<Scrapes, Error> {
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
            for (index, scrape) in scrapes.0.iter_mut().enumerate() {
                scrape.at = Some(elapsed * index as f64);
            }
        }
        Ok(scrapes)
    }

    pub fn finish(mut self, options: &InspectOptions) -> Result<Inspection, Error> {
        require(
            self.has_log || options.log == LogOptions::default(),
            "--total-rank, --step-time and --keep-idle are for a TensorRT-LLM log, and there is none",
        )?;
        require(
            self.trace.is_some() || !options.is_for_a_trace(),
            "the --trace- options need a trace",
        )?;
        let sources = self.scrapes.len();
        let scrapes = self.series(options.elapsed)?;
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
                if scrapes.0.len() > 2 {
                    overall = scrapes.overall();
                }
            }
        }
        for round in self.rounds.iter_mut().chain(&mut overall) {
            round.notes.extend(self.note.clone());
        }
        Ok(Inspection::Rounds {
            rounds: self.rounds,
            overall: overall.map(Box::new),
        })
    }
}

/// The error for a file in no known format. It was most likely meant as a trace.
fn unrecognised(path: &Path, options: &InspectOptions) -> Error {
    match options.facts(path) {
        Err(not_a_trace) => Error::Input(format!(
            "{not_a_trace}\nNor is it a log with iteration or batch lines, a vLLM scrape or a \
             benchmark's result."
        )),
        Ok(_) => unreadable(path, ReadError::NotALog),
    }
}
