//! Splitting one row of a table into cells.

use std::ops::Range;

use csv_core::{ReadFieldResult, Reader, ReaderBuilder};

/// The cells of the row that was split last, without the spaces around them.
///
/// Most rows have no quotes, and their cells are left where they are. The CSV parser does the rest.
pub(crate) struct CsvRow {
    delimiter: u8,
    cells: Vec<Range<usize>>,
    /// Whether the cells are in `unquoted`, not in the row's own text.
    quoted: bool,
    unquoted: Vec<u8>,
    parser: Option<Box<Reader>>,
}

/// How much of a file a row takes, with its line end.
#[derive(Clone, Copy, Default)]
pub(crate) struct RowExtent {
    pub(crate) bytes: usize,
    /// More than 1 if a quoted cell has line ends.
    pub(crate) lines: u64,
}

impl CsvRow {
    pub(crate) fn new(delimiter: u8) -> Self {
        Self {
            delimiter,
            cells: Vec::new(),
            quoted: false,
            unquoted: Vec::new(),
            parser: None,
        }
    }

    /// Splits the row that starts `text`. Returns `None` unless the row ends within `text`.
    #[inline]
    pub(crate) fn split(&mut self, text: &[u8]) -> Option<RowExtent> {
        let mut end = self.split_plain(text)?;
        let mut lines = 1;
        self.quoted = text[end] == b'"';
        if self.quoted {
            end = self.split_quoted(text)?;
            lines += memchr::memchr_iter(b'\n', &text[..end]).count() as u64;
        }
        let is_crlf = text[end] == b'\r' && *text.get(end + 1)? == b'\n';
        let bytes = end + 1 + usize::from(is_crlf);
        Some(RowExtent { bytes, lines })
    }

    /// Returns where the row's line end or its first quote is.
    #[inline]
    fn split_plain(&mut self, text: &[u8]) -> Option<usize> {
        self.cells.clear();
        let mut start = 0;
        let mut offset = 0;
        while offset < text.len() {
            let mut marks = candidates(&text[offset..], self.delimiter);
            while marks != 0 {
                let at = offset + marks.trailing_zeros() as usize / 8;
                // Clears the lowest bit that is set.
                marks &= marks - 1;
                let byte = *text.get(at)?;
                let is_last = matches!(byte, b'\n' | b'\r' | b'"');
                if is_last || byte == self.delimiter {
                    self.cells.push(trim(text, start..at));
                    start = at + 1;
                }
                if is_last {
                    return Some(at);
                }
            }
            offset += 8;
        }
        None
    }

    /// Returns where the row's line end is.
    fn split_quoted(&mut self, text: &[u8]) -> Option<usize> {
        self.cells.clear();
        let build = || Box::new(ReaderBuilder::new().delimiter(self.delimiter).build());
        let parser = self.parser.get_or_insert_with(build);
        parser.reset();
        self.unquoted.resize(self.unquoted.len().max(text.len()), 0);
        let mut read = 0;
        let mut written = 0;
        while read < text.len() {
            let (result, input, output) =
                parser.read_field(&text[read..], &mut self.unquoted[written..]);
            self.cells
                .push(trim(&self.unquoted, written..written + output));
            read += input;
            written += output;
            if result == (ReadFieldResult::Field { record_end: true }) {
                return Some(read - 1);
            }
        }
        None
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.cells.len()
    }

    /// The cells up to the last one that is not empty.
    #[inline]
    pub(crate) fn filled_len(&self) -> usize {
        self.cells
            .iter()
            .rposition(|cell| !cell.is_empty())
            .map_or(0, |last| last + 1)
    }

    /// A cell of the row that starts `text`. Past the row's end it is empty.
    #[inline]
    pub(crate) fn cell<'a>(&'a self, text: &'a [u8], column: usize) -> &'a [u8] {
        let text = if self.quoted { &self.unquoted } else { text };
        self.cells
            .get(column)
            .map_or(&[], |cell| &text[cell.clone()])
    }
}

/// Sets the top bit of each of the first eight bytes that is a delimiter, a quote or a line end,
/// and of a few that are not. Cells are too short for `memchr` to pay.
#[inline]
fn candidates(text: &[u8], delimiter: u8) -> u64 {
    let Some(&bytes) = text.first_chunk() else {
        return repeated(0x80);
    };
    let word = u64::from_le_bytes(bytes);
    // The top bit of each byte that is less than `bound`. A delimiter XORs to 0, which is below 1.
    let below = |word: u64, bound| word.wrapping_sub(repeated(bound)) & !word & repeated(0x80);
    below(word, b'"' + 1) | below(word ^ repeated(delimiter), 1)
}

const fn repeated(byte: u8) -> u64 {
    u64::from_le_bytes([byte; 8])
}

#[inline]
fn trim(text: &[u8], range: Range<usize>) -> Range<usize> {
    let cell = &text[range.clone()];
    if cell.first() > Some(&b' ') && cell.last() > Some(&b' ') {
        return range;
    }
    let start = range.end - cell.trim_ascii_start().len();
    start..start + cell.trim_ascii().len()
}
