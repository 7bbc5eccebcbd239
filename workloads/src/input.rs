//! A file as a stream of UTF-8, whether or not it is gzipped or starts with a byte-order mark.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Take};
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

use crate::Error;
use crate::limits::{FREE_INFLATION_BYTES, MAX_INFLATION};

/// How much is read at a time, and so how much of a file's start is there to recognise it by.
const CHUNK_BYTES: usize = 64 << 10;

/// Opens any text file as a trace is opened. Gives its start, and a reader of all that follows.
pub fn open_text(path: &Path) -> Result<(Vec<u8>, Box<dyn Read>), Error> {
    let Input {
        mut buffer, rest, ..
    } = Input::open(path)?;
    if rest.is_none() {
        // The last line end is not the file's own.
        buffer.pop();
    }
    Ok((buffer, rest.unwrap_or_else(|| Box::new(io::empty()))))
}

/// A window that moves through a file, which may be a pipe. The text always ends in a line end.
pub(crate) struct Input {
    pub(crate) path: PathBuf,
    /// The line on which the unread text starts, counted from 1.
    pub(crate) line: u64,
    buffer: Vec<u8>,
    start: usize,
    rest: Option<Box<dyn Read>>,
}

impl Input {
    pub(crate) fn open(path: &Path) -> Result<Self, Error> {
        let rest = Some(decode(path).map_err(|error| Error::file(path, error))?);
        let mut input = Self {
            path: path.to_owned(),
            line: 1,
            buffer: Vec::new(),
            start: 0,
            rest,
        };
        input.read_more(CHUNK_BYTES, "")?;
        let start = &input.buffer[..input.buffer.len().min(1024)];
        let controls = start
            .iter()
            .filter(|b| b.is_ascii_control() && !b.is_ascii_whitespace());
        if controls.count() * 20 > start.len() {
            let cure = "this is a binary file: save it as CSV or JSON in UTF-8, plain or gzipped";
            return Err(Error::file(path, cure));
        }
        if input.rest.is_none() && input.buffer.trim_ascii().is_empty() {
            return Err(Error::file(path, "the file is empty"));
        }
        Ok(input)
    }

    /// What is in memory of the rest of the file.
    #[inline]
    pub(crate) fn unread(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    /// Moves past `bytes` of the unread text, which hold `lines` line ends.
    #[inline]
    pub(crate) fn advance(&mut self, bytes: usize, lines: u64) {
        self.start += bytes;
        self.line += lines;
    }

    /// Adds to the unread text, and says whether there was more. It is an error for that text, which
    /// is the start of `what`, to have reached `limit` bytes.
    pub(crate) fn read_more(&mut self, limit: usize, what: &str) -> Result<bool, Error> {
        self.buffer.drain(..self.start);
        self.start = 0;
        let held = self.buffer.len();
        if held >= limit {
            return Err(self.error(format!("{what} runs past the limit of {} MiB", limit >> 20)));
        }
        let Some(rest) = &mut self.rest else {
            return Ok(false);
        };
        let wanted = (3 * held).max(CHUNK_BYTES).min(limit - held);
        let room = self
            .buffer
            .try_reserve_exact(wanted + 1)
            .map_err(io::Error::from);
        let read = room.and_then(|()| rest.take(wanted as u64).read_to_end(&mut self.buffer));
        if read.map_err(|error| Error::file(&self.path, error))? < wanted {
            self.rest = None;
            self.buffer.push(b'\n');
        }
        Ok(true)
    }

    /// An error that names the file and the current line.
    pub(crate) fn error(&self, message: impl ToString) -> Error {
        Error::at(&self.path, self.line, message)
    }
}

fn decode(path: &Path) -> io::Result<Box<dyn Read>> {
    let mut file = BufReader::new(File::open(path)?.take(u64::MAX));
    let bytes: Box<dyn Read> = if file.fill_buf()?.starts_with(&[0x1f, 0x8b]) {
        Box::new(Inflater {
            gzip: MultiGzDecoder::new(file),
            inflated: 0,
        })
    } else {
        Box::new(file)
    };
    Ok(Box::new(
        DecodeReaderBytesBuilder::new()
            .utf8_passthru(true)
            .strip_bom(true)
            .build(bytes),
    ))
}

/// A gzip stream that fails once it has inflated further than any real trace does.
struct Inflater {
    /// The `Take` counts the compressed bytes.
    gzip: MultiGzDecoder<BufReader<Take<File>>>,
    inflated: u64,
}

impl Read for Inflater {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.gzip.read(buffer).map_err(|error| {
            io::Error::other(format!("the gzip data is truncated or damaged ({error})"))
        })?;
        self.inflated += count as u64;
        let compressed = u64::MAX - self.gzip.get_ref().get_ref().limit();
        if self.inflated > FREE_INFLATION_BYTES.max(compressed * MAX_INFLATION) {
            return Err(io::Error::other(format!(
                "the gzip data inflates past the limit of {MAX_INFLATION} times its size: if it \
                 is genuine, unpack it first"
            )));
        }
        Ok(count)
    }
}
