//! Tables for terminals, pages, Markdown and spreadsheets.

use maud::{Markup, html};
use unicode_width::UnicodeWidthStr;

use crate::text::{printable, spreadsheet_text};

/// Rows of text under a header. The first column names the row, and the rest are right-aligned.
///
/// ```
/// let mut table = dryserve_reports::Table::new(["", "vllm"]);
/// table.row(["Completed", "1,000"]);
/// assert_eq!(table.text(), "            vllm\nCompleted  1,000\n");
/// ```
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Table {
    pub(crate) header: Vec<String>,
    rows: Vec<RowContent>,
    left_aligned: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum RowContent {
    Heading(String),
    Cells {
        cells: Vec<String>,
        /// The columns of the cells that stand out.
        highlighted: Vec<usize>,
    },
}

impl Table {
    /// A table with these column names.
    pub fn new(header: impl IntoIterator<Item: Into<String>>) -> Self {
        Self {
            header: header.into_iter().map(Into::into).collect(),
            ..Self::default()
        }
    }

    /// With every column aligned to the left, for words rather than numbers.
    pub fn left_aligned(self) -> Self {
        Self {
            left_aligned: true,
            ..self
        }
    }

    /// Adds a row. Missing cells are empty.
    pub fn row(&mut self, cells: impl IntoIterator<Item: Into<String>>) -> &mut Self {
        let mut cells: Vec<String> = cells.into_iter().map(Into::into).collect();
        cells.resize(self.header.len(), String::new());
        self.rows.push(RowContent::Cells {
            cells,
            highlighted: Vec::new(),
        });
        self
    }

    /// Makes a cell of the last row stand out on a page.
    pub fn highlight(&mut self, column: usize) -> &mut Self {
        if let Some(RowContent::Cells { highlighted, .. }) = self.rows.last_mut() {
            highlighted.push(column);
        }
        self
    }

    /// Starts a group of rows. A heading with no rows under it is not shown.
    pub fn heading(&mut self, text: impl Into<String>) -> &mut Self {
        self.rows
            .pop_if(|last| matches!(last, RowContent::Heading(_)));
        self.rows.push(RowContent::Heading(text.into()));
        self
    }

    /// Whether it has no rows.
    pub fn is_empty(&self) -> bool {
        self.cells().next().is_none()
    }

    /// The rows to show, which are all but a heading at the end.
    fn rows(&self) -> &[RowContent] {
        match &self.rows[..] {
            [rows @ .., RowContent::Heading(_)] => rows,
            rows => rows,
        }
    }

    fn cells(&self) -> impl Iterator<Item = &Vec<String>> {
        self.rows.iter().filter_map(|row| match row {
            RowContent::Cells { cells, .. } => Some(cells),
            RowContent::Heading(_) => None,
        })
    }

    /// Aligned columns for a terminal.
    pub fn text(&self) -> String {
        let grouped = self
            .rows()
            .iter()
            .any(|row| matches!(row, RowContent::Heading(_)));
        let indent = if grouped { "  " } else { "" };
        let mut widths = vec![0; self.header.len()];
        for cells in self.cells().chain([&self.header]) {
            for (width, cell) in widths.iter_mut().zip(cells) {
                *width = printable(cell).width().max(*width);
            }
        }
        let mut text = self.text_line(&self.header, &widths, indent);
        for row in self.rows() {
            text += &match row {
                RowContent::Heading(heading) => printable(heading) + "\n",
                RowContent::Cells { cells, .. } => self.text_line(cells, &widths, indent),
            };
        }
        text
    }

    fn text_line(&self, cells: &[String], widths: &[usize], indent: &str) -> String {
        let mut padded = Vec::new();
        for (column, cell) in cells.iter().enumerate() {
            let cell = printable(cell);
            let padding = " ".repeat(widths[column] - cell.width());
            padded.push(if self.is_left_aligned(column) {
                cell + &padding
            } else {
                padding + &cell
            });
        }
        let line = format!("{indent}{}", padded.join("  "));
        format!("{}\n", line.trim_end())
    }

    fn is_left_aligned(&self, column: usize) -> bool {
        column == 0 || self.left_aligned
    }

    /// Comma-separated values, without the headings. No cell runs as a formula.
    pub fn csv(&self) -> Vec<u8> {
        let mut writer = csv::Writer::from_writer(Vec::new());
        for cells in [&self.header].into_iter().chain(self.cells()) {
            let record = cells.iter().map(|cell| spreadsheet_text(cell).into_owned());
            writer
                .write_record(record)
                .expect("all rows are as long as the header");
        }
        writer.into_inner().unwrap_or_default()
    }

    /// A table in GitHub's Markdown.
    pub fn markdown(&self) -> String {
        let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
        let escaped = |cells: &[String]| cells.iter().map(|cell| markdown_text(cell)).collect();
        let mut alignments = Vec::new();
        for column in 0..self.header.len() {
            let alignment = if self.is_left_aligned(column) {
                "---"
            } else {
                "--:"
            };
            alignments.push(alignment.to_owned());
        }
        let mut text = line(escaped(&self.header)) + &line(alignments);
        for row in self.rows() {
            text += &match row {
                RowContent::Heading(heading) => {
                    line(vec![format!("**{}**", markdown_text(heading))])
                }
                RowContent::Cells { cells, .. } => line(escaped(cells)),
            };
        }
        text
    }

    pub(super) fn html(&self) -> Markup {
        html! {
            div.scroll { table.words[self.left_aligned] {
                thead { tr { @for name in &self.header { th scope="col" { (breakable(name)) } } } }
                tbody { @for row in self.rows() { @match row {
                    RowContent::Heading(text) => tr.group { th colspan=(self.header.len()) { (text) } },
                    RowContent::Cells { cells, highlighted } => tr {
                        @for (column, cell) in cells.iter().enumerate() {
                            @if column == 0 { th scope="row" { (cell) } }
                            @else { td.best[highlighted.contains(&column)] { (cell) } }
                        }
                    },
                } } }
            } }
        }
    }
}

/// A name such as `policy:key=value,key=value`, which may wrap after its punctuation.
fn breakable(name: &str) -> Markup {
    html! {
        @for (index, piece) in name.split_inclusive([':', ',', '_']).enumerate() {
            @if index > 0 { wbr; }
            (piece)
        }
    }
}

/// `text` with everything escaped that Markdown would act on within a line.
pub(super) fn markdown_text(text: &str) -> String {
    let mut escaped = String::new();
    for c in printable(text).chars() {
        if r"\`*_[]<>|&#~$".contains(c) {
            escaped.push('\\');
        }
        escaped.push(c);
    }
    escaped
}
