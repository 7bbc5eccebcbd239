//! Tables as people and spreadsheets save them.

use std::borrow::Cow;
use std::path::Path;

use crate::Error;
use crate::csv_row::{CsvRow, RowExtent};
use crate::error::{quote, quote_all};
use crate::input::Input;
use crate::limits::MAX_ROW_BYTES;
use crate::number::Notation;

const DELIMITERS: [u8; 4] = *b",;\t|";
/// How far down the header may be.
const TITLE_LINES: u64 = 100;
/// How many rows are searched for a number that shows the decimal mark.
const SAMPLE_ROWS: usize = 200;

/// A name without its letter case, spaces and punctuation, which files vary freely.
pub(crate) fn normalise(name: &str) -> String {
    name.chars()
        .filter(|c| c.is_alphanumeric())
        .flat_map(char::to_lowercase)
        .collect()
}

/// The column names of a [`CsvTable`].
#[derive(Debug, Clone, Default)]
pub struct CsvHeader {
    /// The names as the file spells them.
    pub names: Vec<String>,
}

impl CsvHeader {
    /// The index of the column `name`, whatever its letter case, spaces and punctuation.
    pub fn column(&self, name: &str) -> Option<usize> {
        let wanted = normalise(name);
        self.names.iter().position(|name| normalise(name) == wanted)
    }

    fn of(record: &CsvRow, text: &[u8]) -> Self {
        let name = |column| {
            String::from_utf8_lossy(record.cell(text, column))
                .trim()
                .to_owned()
        };
        Self {
            names: (0..record.filled_len()).map(name).collect(),
        }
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
/// let mut table = dryserve_workloads::CsvTable::open(path, &["gpu", "usd_per_hour"])?;
/// let price = table.header().column("usd_per_hour").unwrap();
/// assert!(table.next_row()?);
/// assert_eq!((&*table.text(0), table.number(price)?), ("h100", Some(2.5)));
/// assert!(!table.next_row()?);
/// # Ok::<(), dryserve_workloads::Error>(())
/// ```
pub struct CsvTable {
    /// Its unread text starts with the current row.
    input: Input,
    header: CsvHeader,
    pub(crate) notation: Notation,
    row: CsvRow,
    extent: RowExtent,
}

impl CsvTable {
    /// Opens the table whose header is the first line that has all the `required` columns.
    pub fn open(path: &Path, required: &[&str]) -> Result<Self, Error> {
        let is_header =
            |header: &CsvHeader| required.iter().all(|name| header.column(name).is_some());
        Self::find(Input::open(path)?, is_header, |closest| {
            let missing = required
                .iter()
                .filter(|name| closest.column(name).is_none());
            format!(
                "found no column {} among {}",
                quote_all(missing),
                quote_all(&closest.names)
            )
        })
    }

    /// Starts below the first line that `is_header`. Failing that, `fault` gets the widest line.
    pub(crate) fn find(
        mut input: Input,
        is_header: impl Fn(&CsvHeader) -> bool,
        fault: impl FnOnce(&CsvHeader) -> String,
    ) -> Result<Self, Error> {
        let mut widest = CsvHeader::default();
        while input.line <= TITLE_LINES {
            let text = input.unread();
            let Some(end) = memchr::memchr2(b'\n', b'\r', text) else {
                break;
            };
            for delimiter in DELIMITERS {
                // A table of one column has no delimiter to show, so the comma is always tried.
                if delimiter != b',' && !text[..end].contains(&delimiter) {
                    continue;
                }
                let mut row = CsvRow::new(delimiter);
                let Some(extent) = row.split(text) else {
                    continue;
                };
                let header = CsvHeader::of(&row, text);
                if is_header(&header) {
                    let notation = find_notation(&text[extent.bytes..], delimiter);
                    return Ok(Self {
                        input,
                        header,
                        notation,
                        row,
                        extent,
                    });
                }
                if header.names.len() > widest.names.len() {
                    widest = header;
                }
            }
            // Of a CRLF, only the LF counts as a line end.
            let lines = u64::from(!text[end..].starts_with(b"\r\n"));
            input.advance(end + 1, lines);
        }
        Err(Error::file(&input.path, fault(&widest)))
    }

    /// The column names.
    pub fn header(&self) -> &CsvHeader {
        &self.header
    }

    /// Moves to the next row that is not empty, and says whether there was one.
    #[inline]
    pub fn next_row(&mut self) -> Result<bool, Error> {
        while self.next_record()? {
            let cells = self.row.len();
            let filled = self.row.filled_len();
            let columns = self.header.names.len();
            if filled == 0 {
                continue;
            }
            if is_total(self.cell(0)) {
                return Err(self.error("this is a row of totals: delete it"));
            }
            if filled <= columns && columns <= cells {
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
        Ok(false)
    }

    #[inline]
    fn next_record(&mut self) -> Result<bool, Error> {
        let RowExtent { bytes, lines } = std::mem::take(&mut self.extent);
        self.input.advance(bytes, lines);
        loop {
            if let Some(extent) = self.row.split(self.input.unread()) {
                self.extent = extent;
                return Ok(true);
            }
            let what = "this row, or a quote that is never closed,";
            if self.input.read_more(MAX_ROW_BYTES, what)? {
                continue;
            }
            if self.input.unread().is_empty() {
                return Ok(false);
            }
            return Err(self.error("a quote is never closed"));
        }
    }

    /// The line on which the current row starts, counted from 1.
    #[inline]
    pub fn line(&self) -> u64 {
        self.input.line
    }

    #[inline]
    pub(crate) fn cell(&self, column: usize) -> &[u8] {
        self.row.cell(self.input.unread(), column)
    }

    /// The text in a column of the current row.
    pub fn text(&self, column: usize) -> Cow<'_, str> {
        String::from_utf8_lossy(self.cell(column))
    }

    /// The finite number in a column of the current row, or `None` if the cell is empty.
    pub fn number(&self, column: usize) -> Result<Option<f64>, Error> {
        let cell = self.cell(column);
        if cell.is_empty() {
            return Ok(None);
        }
        let plain = self
            .notation
            .plain(cell, false)
            .map_err(|e| self.cell_error(column, &e))?;
        match String::from_utf8_lossy(&plain).parse::<f64>() {
            Ok(number) if number.is_finite() => Ok(Some(number)),
            _ => Err(self.cell_error(column, &format!("{} is not a number", quote(cell)))),
        }
    }

    /// An error that names the file and the current line.
    pub fn error(&self, message: impl ToString) -> Error {
        self.input.error(message)
    }

    pub(crate) fn cell_error(&self, column: usize, message: &str) -> Error {
        self.error(format!(
            "column {}: {message}",
            quote(&self.header.names[column])
        ))
    }
}

#[inline]
fn is_total(cell: &[u8]) -> bool {
    let word = cell.strip_suffix(b":").unwrap_or(cell);
    let labels = ["total", "totals", "grand total", "subtotal", "sum"];
    // The first test lets a number pass quickly.
    word.first() > Some(&b'9')
        && labels
            .iter()
            .any(|label| label.as_bytes().eq_ignore_ascii_case(word))
}

/// The decimal mark that the first rows show, or else the point if commas separate them.
fn find_notation(mut rows: &[u8], delimiter: u8) -> Notation {
    // In a comma-separated file, only a quoted number can hold a comma.
    if delimiter == b',' && !rows.contains(&b'"') {
        return Notation::POINT;
    }
    let mut marks = Vec::new();
    let mut row = CsvRow::new(delimiter);
    for _ in 0..SAMPLE_ROWS {
        let Some(extent) = row.split(rows) else {
            break;
        };
        let cells = (0..row.len()).map(|column| String::from_utf8_lossy(row.cell(rows, column)));
        marks.extend(cells.filter_map(|cell| Notation::shown_by(&cell)));
        rows = &rows[extent.bytes..];
    }
    marks.dedup();
    match marks[..] {
        [] if delimiter == b',' => Notation::POINT,
        [mark] => Notation {
            decimal_mark: Some(mark),
        },
        _ => Notation { decimal_mark: None },
    }
}
