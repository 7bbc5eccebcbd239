//! Reading a recorded stream, in either format, one step at a time.

use std::io::{BufRead, Read};
use std::path::Path;

use dryserve_sim::MAX_REPLICAS;
use serde::Deserialize;
use serde_json::Value;

use super::esurge::EsurgeTranslator;
use super::stream_line::StreamLine;
use crate::Error;
use crate::case::RecordedStep;

const MAX_LINE_BYTES: u64 = 256 << 20;
const MAX_RANKS: u32 = 1024;

/// Groups the lines of a stream by step.
pub(super) struct StepReader<'a, R> {
    path: &'a Path,
    reader: R,
    /// The latest line that was read.
    text: String,
    line_number: usize,
    translator: EsurgeTranslator,
    /// The first line of the next step, which showed that the step before it had ended.
    read_ahead: Option<StreamLine>,
}

impl<'a, R: BufRead> StepReader<'a, R> {
    pub fn new(path: &'a Path, reader: R) -> Self {
        Self {
            path,
            reader,
            text: String::new(),
            line_number: 0,
            translator: EsurgeTranslator::default(),
            read_ahead: None,
        }
    }

    /// The names that an eSurge stream gave its requests, by the ids that they have here.
    pub fn request_names(&self) -> &[String] {
        self.translator.request_names()
    }

    /// The lines of the next step, by rank. There is at least one.
    pub fn next_step(&mut self) -> Result<Option<Vec<StreamLine>>, Error> {
        let mut lines = Vec::from_iter(self.read_ahead.take());
        while let Some(line) = self.next_line()? {
            if let Some(previous) = lines.last() {
                let step = line.recorded.step;
                let previous_step = previous.recorded.step;
                if step > previous_step {
                    self.read_ahead = Some(line);
                    break;
                }
                if step < previous_step || line.recorded.rank <= previous.recorded.rank {
                    return Err(self.error(format!(
                        "step {step} comes after step {previous_step}; put the lines in order"
                    )));
                }
            }
            lines.push(line);
        }
        Ok((!lines.is_empty()).then_some(lines))
    }

    fn next_line(&mut self) -> Result<Option<StreamLine>, Error> {
        if !self.read_text()? {
            return Ok(None);
        }
        let line = self.parse_text().map_err(|error| {
            self.error(format!(
                "this is neither a recorded step nor eSurge's JSON ({error}); each line is one step"
            ))
        })?;
        if line.recorded.rank >= Some(MAX_RANKS)
            || line.replica >= MAX_REPLICAS
            || line.recorded.step > u32::MAX.into()
        {
            return Err(self.error("the step, the rank or the replica is out of range".to_owned()));
        }
        Ok(Some(line))
    }

    /// Reads the next line that is not blank into `self.text`, and returns whether there was one.
    fn read_text(&mut self) -> Result<bool, Error> {
        loop {
            self.text.clear();
            self.line_number += 1;
            let mut bounded = self.reader.by_ref().take(MAX_LINE_BYTES);
            match bounded.read_line(&mut self.text) {
                Ok(0) => return Ok(false),
                Ok(_) if self.text.trim().is_empty() => {}
                Ok(_) => return Ok(true),
                Err(error) => return Err(self.error(error.to_string())),
            }
        }
    }

    fn parse_text(&mut self) -> Result<StreamLine, serde_json::Error> {
        let value: Value = serde_json::from_str(&self.text)?;
        if value.get("num_scheduled_tokens").is_some() {
            return self.translator.translate(&value);
        }
        Ok(StreamLine {
            recorded: RecordedStep::deserialize(&value)?,
            ..StreamLine::default()
        })
    }

    fn error(&self, problem: String) -> Error {
        Error::at(self.path, self.line_number, problem)
    }
}
