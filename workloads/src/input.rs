//! A file as a stream of UTF-8, whether or not it is gzipped or starts with a byte-order mark.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Chain, Cursor, Read, Take};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

use crate::Error;
use crate::limits::{FREE_INFLATION_BYTES, MAX_INFLATION};

/// How much is read at a time, and how much of a file's start is there to recognise it by.
pub(crate) const CHUNK_BYTES: usize = 64 << 10;

/// Opens any text file as a trace is opened. Gives its start, and a reader of all that follows.
pub fn open_text(path: &Path) -> Result<(Vec<u8>, Box<dyn Read>), Error> {
    Input::open(path).map(|input| (input.head, input.rest))
}

/// An open file whose start can be looked at before it is read. It may be a pipe.
pub(crate) struct Input {
    pub(crate) head: Vec<u8>,
    pub(crate) rest: Box<dyn Read>,
}

impl Input {
    pub(crate) fn open(path: &Path) -> Result<Self, Error> {
        let input = Self::decode(path).map_err(|error| Error::file(path, error))?;
        let start = &input.head[..input.head.len().min(1024)];
        let controls = start.iter().filter(|b| b.is_ascii_control() && !b.is_ascii_whitespace());
        if controls.count() * 20 > start.len() {
            let cure = "this is a binary file: save it as CSV or JSON in UTF-8, plain or gzipped";
            return Err(Error::file(path, cure));
        }
        if input.head.len() < CHUNK_BYTES && input.head.trim_ascii().is_empty() {
            return Err(Error::file(path, "the file is empty"));
        }
        Ok(input)
    }

    fn decode(path: &Path) -> io::Result<Self> {
        let mut file = BufReader::new(File::open(path)?.take(u64::MAX));
        let bytes: Box<dyn Read> = if file.fill_buf()?.starts_with(&[0x1f, 0x8b]) {
            Box::new(Inflater { gzip: MultiGzDecoder::new(file), inflated: 0 })
        } else {
            Box::new(file)
        };
        let mut text =
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes);
        let mut head = Vec::with_capacity(2 * CHUNK_BYTES);
        text.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut head)?;
        Ok(Self { head, rest: Box::new(text) })
    }

    /// Everything from byte `start` of the head on.
    pub(crate) fn read_from(self, start: usize) -> Chain<Cursor<Vec<u8>>, Box<dyn Read>> {
        let mut head = Cursor::new(self.head);
        head.set_position(start as u64);
        head.chain(self.rest)
    }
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
