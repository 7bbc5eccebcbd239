//! Keeps each measurement as it is made, so that an interrupted calibration can go on.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use dryserve_files::journal::{JournalReader, JournalWriter};
use serde::{Deserialize, Serialize};

use crate::{Card, Error, Measurement, Result, TimingJob};

const VERSION: u32 = 1;

/// The first line of the file.
#[derive(Debug, Serialize, Deserialize)]
struct MeasurementsHeader {
    /// The version of the format.
    dryserve_measurements: u32,
    date: String,
    card: Card,
}

/// The measurements of one GPU. On disk they are JSON lines, which are only ever appended to.
#[derive(Debug)]
pub struct MeasurementJournal {
    header: MeasurementsHeader,
    measurements: BTreeMap<TimingJob, Measurement>,
    /// Where new measurements are saved, if anywhere.
    file: Option<OpenJournalFile>,
}

#[derive(Debug)]
struct OpenJournalFile {
    path: PathBuf,
    writer: JournalWriter,
}

impl MeasurementJournal {
    /// A journal without a file.
    pub fn new(card: &Card) -> Self {
        let now = SystemTime::UNIX_EPOCH
            .elapsed()
            .unwrap_or_default()
            .as_secs();
        let date = chrono::DateTime::from_timestamp(now as i64, 0)
            .unwrap_or_default()
            .date_naive();
        let header = MeasurementsHeader {
            dryserve_measurements: VERSION,
            date: date.to_string(),
            card: card.clone(),
        };
        Self {
            header,
            measurements: BTreeMap::new(),
            file: None,
        }
    }

    /// The journal at `path`, whichever machine wrote it. What is added to it is not saved.
    pub fn read(path: &Path) -> Result<Self> {
        let advice = "give the measurements.jsonl that a calibration wrote";
        let reader = JournalReader::open(path).map_err(|error| read_error(path, error, advice))?;
        Self::parse(path, reader, advice)
    }

    /// Starts the journal at `path`, or goes on with it if it is of the same card and software.
    pub fn open(path: &Path, card: &Card) -> Result<Self> {
        let advice = "move it away, or give another --out";
        let mut journal = match JournalReader::open_if_started(path) {
            Ok(Some(reader)) => Self::parse(path, reader, advice)?,
            Ok(None) => Self::new(card),
            Err(error) => return Err(read_error(path, error, advice)),
        };
        if journal.card() != card {
            let Card { name, software, .. } = journal.card();
            let problem = format!(
                "was measured with another GPU or other software ({name}, {software:?}); {advice}"
            );
            return Err(journal_error(path, problem));
        }
        let writer = JournalWriter::open(path, &journal.header)
            .map_err(|error| journal_error(path, error))?;
        journal.file = Some(OpenJournalFile {
            path: path.into(),
            writer,
        });
        Ok(journal)
    }

    /// `advice` says what to do if `path` is some other file.
    fn parse(path: &Path, mut reader: JournalReader, advice: &str) -> Result<Self> {
        let unreadable = |error| read_error(path, error, advice);
        let header: Option<MeasurementsHeader> = reader.read_header().map_err(unreadable)?;
        let header = match header {
            Some(header) if header.dryserve_measurements == VERSION => header,
            _ => {
                let problem = format!("is not a version {VERSION} journal; {advice}");
                return Err(journal_error(path, problem));
            }
        };
        let mut measurements = BTreeMap::new();
        while let Some(record) = reader.next_record().map_err(unreadable)? {
            let Some(measurement) = record.value.filter(is_plausible) else {
                let problem = format!("line {} is no measurement; delete it", record.line_number);
                return Err(journal_error(path, problem));
            };
            measurements.insert(measurement.job, measurement);
        }
        Ok(Self {
            header,
            measurements,
            file: None,
        })
    }

    /// Keeps a measurement, and saves it if the journal has a file.
    pub(crate) fn add(&mut self, measurement: Measurement) -> Result<()> {
        if let Some(file) = &mut self.file {
            let written = file.writer.append(&measurement);
            written.map_err(|error| journal_error(&file.path, error))?;
        }
        self.measurements.insert(measurement.job, measurement);
        Ok(())
    }

    /// The measurement of `job`, if it has been made.
    pub fn get(&self, job: &TimingJob) -> Option<&Measurement> {
        self.measurements.get(job)
    }

    /// How many of `jobs` have no measurement.
    pub fn lacking(&self, jobs: &[TimingJob]) -> usize {
        jobs.iter().filter(|job| self.get(job).is_none()).count()
    }

    /// All measurements, in an order that does not depend on when they were made.
    pub fn measurements(&self) -> impl Iterator<Item = &Measurement> {
        self.measurements.values()
    }

    /// The GPU that was measured.
    pub fn card(&self) -> &Card {
        &self.header.card
    }

    /// The day of the first measurement, in UTC.
    pub fn date(&self) -> &str {
        &self.header.date
    }
}

fn is_plausible(measurement: &Measurement) -> bool {
    measurement.time_us > 0.0 && measurement.job.work.could_run()
}

fn journal_error(path: &Path, problem: impl Display) -> Error {
    Error::Journal(path.into(), problem.to_string())
}

fn read_error(path: &Path, error: io::Error, advice: &str) -> Error {
    if error.kind() == io::ErrorKind::InvalidData {
        journal_error(path, format!("{error}; {advice}"))
    } else {
        journal_error(path, error)
    }
}
