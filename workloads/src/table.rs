//! Tables as people and spreadsheets save them.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use csv::{ByteRecord, ReaderBuilder, Terminator};

use crate::Error;
use crate::error::{quote, quote_all};
use crate::input::{CHUNK_BYTES, Input};
use crate::limits::MAX_ROW_BYTES;
use crate::number::Notation;

const DELIMITERS: [u8; 4] = *b",;\t|";
/// How far down the header may be.
const TITLE_LINES: usize = 100;
/// How many rows are searched for a number that shows the decimal mark.
const SAMPLE_ROWS: usize = 200;

/// A name without its letter case, spaces and punctuation, which files vary freely.
pub(crate) fn key(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}

/// The column names of a [`Table`].
#[derive(Debug, Clone, Default)]
pub struct Header {
    /// The names as the file spells them.
    pub names: Vec<String>,
}

impl Header {
    /// The index of the column `name`, whatever its letter case, spaces and punctuation.
    pub fn column(&self, name: &str) -> Option<usize> {
        let wanted = key(name);
        self.names.iter().position(|name| key(name) == wanted)
    }

    fn parse(line: &[u8], delimiter: u8) -> Self {
        let cells = dialect(delimiter).from_reader(line).into_byte_records().flatten().next();
        let name = |cell| String::from_utf8_lossy(cell).trim().to_owned();
        let mut names: Vec<String> = cells.iter().flatten().map(name).collect();
        names.truncate(names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1));
        Self { names }
    }
}

/// A CSV file, plain or gzipped, read a row at a time.
///
/// The delimiter and the decimal mark are found from the content. Titles above the header, empty
/// rows and spaces around cells are passed over.
///
/// ```
/// # let file = tempfile::NamedTempFile::new().unwrap();
/// # let path = file.path();
/// std::fs::write(path, "Prices\n\nGPU;USD per hour\nh100; 2,5\n;\n").unwrap();
///
/// let mut table = dryserve_workloads::Table::open(path, &["gpu", "usd_per_hour"])?;
/// let price = table.header().column("usd_per_hour").unwrap();
/// assert!(table.next_row()?);
/// assert_eq!((&*table.text(0), table.number(price)?), ("h100", Some(2.5)));
/// assert!(!table.next_row()?);
/// # Ok::<(), dryserve_workloads::Error>(())
/// ```
pub struct Table {
    path: PathBuf,
    header: Header,
    header_line: u64,
    /// Whether lines end in a bare carriage return, which the reader does not count as lines.
    old_mac: bool,
    pub(crate) notation: Notation,
    reader: csv::Reader<RowLimit>,
    row: ByteRecord,
}

impl Table {
    /// Opens the table whose header is the first line that has all the `required` columns.
    pub fn open(path: &Path, required: &[&str]) -> Result<Self, Error> {
        let is_header = |header: &Header| required.iter().all(|name| header.column(name).is_some());
        Self::find(path, Input::open(path)?, is_header, |closest| {
            let missing = required.iter().filter(|name| closest.column(name).is_none());
            format!("found no column {} among {}", quote_all(missing), quote_all(&closest.names))
        })
    }

    /// Starts below the first line that `is_header`. Failing that, `fault` gets the widest line.
    pub(crate) fn find(
        path: &Path,
        input: Input,
        is_header: impl Fn(&Header) -> bool,
        fault: impl FnOnce(&Header) -> String,
    ) -> Result<Self, Error> {
        let old_mac = !input.head.trim_ascii_end().contains(&b'\n') && input.head.contains(&b'\r');
        let line_end = if old_mac { b'\r' } else { b'\n' };
        let (mut widest, mut start) = (Header::default(), 0);
        let lines = input.head.split_inclusive(|&byte| byte == line_end).take(TITLE_LINES);
        for (line, header_line) in lines.zip(1..) {
            start += line.len();
            for delimiter in DELIMITERS.into_iter().filter(|d| *d == b',' || line.contains(d)) {
                let header = Header::parse(line, delimiter);
                if is_header(&header) {
                    let notation = find_notation(&input.head[start..], delimiter);
                    // The final line end gives the last row a line number like any other's.
                    let rest = input.read_from(start).chain(io::repeat(line_end).take(1));
                    let reader = dialect(delimiter)
                        .terminator(Terminator::Any(line_end))
                        .buffer_capacity(CHUNK_BYTES)
                        .from_reader(RowLimit { inner: Box::new(rest), used: 0 });
                    let (path, row) = (path.to_owned(), ByteRecord::new());
                    return Ok(Self { path, header, header_line, old_mac, notation, reader, row });
                }
                if header.names.len() > widest.names.len() {
                    widest = header;
                }
            }
        }
        Err(Error::file(path, fault(&widest)))
    }

    /// The column names.
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// Moves to the next row that is not empty, and says whether there was one.
    #[inline]
    pub fn next_row(&mut self) -> Result<bool, Error> {
        loop {
            self.reader.get_mut().used = 0;
            match self.reader.read_byte_record(&mut self.row) {
                Ok(true) => {}
                Ok(false) => return Ok(false),
                Err(error) => return Err(Error::file(&self.path, error)),
            }
            let (cells, columns) = (self.row.len(), self.header.names.len());
            let Some(last) = (0..cells).rfind(|&column| !self.cell(column).is_empty()) else {
                continue;
            };
            if is_total(self.cell(0)) {
                return Err(self.error("this is a row of totals: delete it"));
            }
            if last < columns && columns <= cells {
                return Ok(true);
            }
            let is_remark = self.cell(0).starts_with(b"# ") || self.cell(0).starts_with(b"```");
            if !is_remark {
                return Err(self.error(format!(
                    "the header has {columns} columns, but this row has {cells}: it is cut short, \
                     or a value lacks its quotes"
                )));
            }
        }
    }

    /// The line on which the current row ends, counted from 1.
    #[inline]
    pub fn line(&self) -> u64 {
        let position = self.reader.position();
        self.header_line + if self.old_mac { position.record() } else { position.line() - 1 }
    }

    #[inline]
    pub(crate) fn cell(&self, column: usize) -> &[u8] {
        self.row.get(column).unwrap_or_default().trim_ascii()
    }

    /// The text in a column of the current row.
    pub fn text(&self, column: usize) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(self.cell(column))
    }

    /// The finite number in a column of the current row, or `None` if the cell is empty.
    pub fn number(&self, column: usize) -> Result<Option<f64>, Error> {
        let cell = self.cell(column);
        if cell.is_empty() {
            return Ok(None);
        }
        let plain = self.notation.plain(cell, false).map_err(|e| self.cell_error(column, &e))?;
        let number = String::from_utf8_lossy(&plain).parse().ok().filter(|n: &f64| n.is_finite());
        let fault = || self.cell_error(column, &format!("{} is not a number", quote(cell)));
        number.map(Some).ok_or_else(fault)
    }

    /// An error that names the file and the current line.
    pub fn error(&self, message: impl ToString) -> Error {
        Error::at(&self.path, self.line(), message)
    }

    pub(crate) fn cell_error(&self, column: usize, message: &str) -> Error {
        self.error(format!("column {}: {message}", quote(&self.header.names[column])))
    }
}

#[inline]
fn is_total(cell: &[u8]) -> bool {
    let word = cell.strip_suffix(b":").unwrap_or(cell);
    let labels = ["total", "totals", "grand total", "subtotal", "sum"];
    word.len() <= 11 && labels.iter().any(|label| label.as_bytes().eq_ignore_ascii_case(word))
}

fn dialect(delimiter: u8) -> ReaderBuilder {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true);
    builder
}

/// The decimal mark that the first rows show, or else the point if commas separate them.
fn find_notation(rows: &[u8], delimiter: u8) -> Notation {
    // In a comma-separated file, only a quoted number can hold a comma.
    if delimiter == b',' && !rows.contains(&b'"') {
        return Notation::POINT;
    }
    let mut marks = Vec::new();
    for row in dialect(delimiter).from_reader(rows).byte_records().flatten().take(SAMPLE_ROWS) {
        let cells = row.iter().map(|cell| String::from_utf8_lossy(cell.trim_ascii()));
        marks.extend(cells.filter_map(|cell| Notation::shown_by(&cell)));
    }
    marks.dedup();
    match marks[..] {
        [] if delimiter == b',' => Notation::POINT,
        [mark] => Notation(Some(mark)),
        _ => Notation(None),
    }
}

/// A stream that fails when too much of it has been read for one row.
struct RowLimit {
    inner: Box<dyn Read>,
    used: usize,
}

impl Read for RowLimit {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.used > MAX_ROW_BYTES {
            return Err(io::Error::other(format!(
                "a row runs past the limit of {} MiB: look for a quote that is never closed",
                MAX_ROW_BYTES >> 20
            )));
        }
        let count = self.inner.read(buffer)?;
        self.used += count;
        Ok(count)
    }
}
