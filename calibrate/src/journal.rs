//! Keeps each measurement as it is made, so that an interrupted calibration can go on.

use std::collections::BTreeMap;
use std::fs::{self, File, OpenOptions};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::{Card, Error, Measurement, Result, TimingJob};

const VERSION: u32 = 1;
/// Hundreds of times what a calibration writes.
const MOST_BYTES: u64 = 64 << 20;

type Problem = Box<dyn std::error::Error>;

/// The first line.
#[derive(Debug, Serialize, Deserialize)]
struct MeasurementsHeader {
    dryserve_measurements: u32,
    date: String,
    card: Card,
}

/// The measurements of one GPU. On disk they are JSON lines, which are only ever appended to.
#[derive(Debug)]
pub struct MeasurementJournal {
    header: MeasurementsHeader,
    measurements: BTreeMap<TimingJob, Measurement>,
    file: Option<(PathBuf, File)>,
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
        let cure = "give the measurements.jsonl that a calibration wrote";
        let read = || parse(&whole_lines(&mut File::open(path)?, cure)?, cure);
        read().map_err(|error| Error::Journal(path.into(), error.to_string()))
    }

    /// Starts the journal at `path`, or goes on with it if it is of the same card and software.
    pub fn open(path: &Path, card: &Card) -> Result<Self> {
        Self::resume(path, card).map_err(|error| Error::Journal(path.into(), error.to_string()))
    }

    fn resume(path: &Path, card: &Card) -> Result<Self, Problem> {
        const CURE: &str = "move it away, or give another --out";
        path.parent().map(fs::create_dir_all).transpose()?;
        let mut file = OpenOptions::new()
            .read(true)
            .append(true)
            .create(true)
            .open(path)?;
        let lines = whole_lines(&mut file, CURE)?;
        let journal = if file.metadata()?.len() == 0 {
            let journal = Self::new(card);
            append(&mut file, &journal.header)?;
            journal
        } else {
            let journal = parse(&lines, CURE)?;
            if journal.card() != card {
                let Card { name, software, .. } = journal.card();
                let other = format!("another GPU or other software ({name}, {software:?})");
                return Err(format!("was measured with {other}; {CURE}").into());
            }
            file.set_len(lines.len() as u64)?;
            journal
        };
        Ok(Self {
            file: Some((path.into(), file)),
            ..journal
        })
    }

    /// Keeps a measurement.
    pub fn add(&mut self, measurement: Measurement) -> Result<()> {
        if let Some((path, file)) = &mut self.file {
            append(file, &measurement).map_err(|e| Error::Journal(path.clone(), e.to_string()))?;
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

/// A last line without its end was cut short by an interruption, and is left out.
fn whole_lines(file: &mut File, cure: &str) -> Result<Vec<u8>, Problem> {
    let found = file.metadata()?;
    if !found.is_file() || found.len() > MOST_BYTES {
        return Err(format!("is not a file of at most 64 MiB; {cure}").into());
    }
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    bytes.truncate(
        bytes
            .iter()
            .rposition(|&byte| byte == b'\n')
            .map_or(0, |end| end + 1),
    );
    Ok(bytes)
}

fn parse(bytes: &[u8], cure: &str) -> Result<MeasurementJournal, Problem> {
    let mut lines = bytes.split(|&byte| byte == b'\n');
    let header =
        serde_json::from_slice::<MeasurementsHeader>(lines.next().unwrap_or_default()).ok();
    let header = header.filter(|header| header.dryserve_measurements == VERSION);
    let header = header.ok_or(format!("is not a version {VERSION} journal; {cure}"))?;
    let mut measurements = BTreeMap::new();
    for (number, line) in (2..)
        .zip(lines)
        .filter(|(_, line)| !line.trim_ascii().is_empty())
    {
        let read = serde_json::from_slice::<Measurement>(line).ok();
        let read = read
            .filter(|measurement| measurement.time_us > 0.0 && measurement.job.work.could_run());
        let read = read.ok_or_else(|| format!("line {number} is no measurement; delete it"))?;
        measurements.insert(read.job, read);
    }
    Ok(MeasurementJournal {
        header,
        measurements,
        file: None,
    })
}

fn append(file: &mut File, line: &impl Serialize) -> std::io::Result<()> {
    file.write_all((serde_json::to_string(line)? + "\n").as_bytes())
}
