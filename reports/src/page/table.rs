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
    rows: Vec<Row>,
    left_aligned: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Row {
    Heading(String),
    /// Cells, and the columns of those that stand out.
    Cells(Vec<String>, Vec<usize>),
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
        self.rows.push(Row::Cells(cells, Vec::new()));
        self
    }

    /// Makes a cell of the last row stand out on a page.
    pub fn highlight(&mut self, column: usize) -> &mut Self {
        if let Some(Row::Cells(_, highlighted)) = self.rows.last_mut() {
            highlighted.push(column);
        }
        self
    }

    /// Starts a group of rows. A heading with no rows under it is not shown.
    pub fn heading(&mut self, text: impl Into<String>) -> &mut Self {
        self.rows.pop_if(|last| matches!(last, Row::Heading(_)));
        self.rows.push(Row::Heading(text.into()));
        self
    }

    /// Whether it has no rows.
    pub fn is_empty(&self) -> bool {
        self.cells().next().is_none()
    }

    fn rows(&self) -> &[Row] {
        match &self.rows[..] {
            [rows @ .., Row::Heading(_)] | rows => rows,
        }
    }

    fn cells(&self) -> impl Iterator<Item = &Vec<String>> {
        self.rows.iter().filter_map(|row| match row {
            Row::Cells(cells, _) => Some(cells),
            Row::Heading(_) => None,
        })
    }

    /// Aligned columns for a terminal.
    pub fn text(&self) -> String {
        let grouped = self.rows().iter().any(|row| matches!(row, Row::Heading(_)));
        let indent = if grouped { "  " } else { "" };
        let mut widths = vec![0; self.header.len()];
        for cells in self.cells().chain([&self.header]) {
            for (width, cell) in widths.iter_mut().zip(cells) {
                *width = printable(cell).width().max(*width);
            }
        }
        let line = |cells: &[String]| {
            let padded = cells
                .iter()
                .zip(&widths)
                .enumerate()
                .map(|(column, (cell, width))| {
                    let cell = printable(cell);
                    let padding = " ".repeat(width - cell.width());
                    if column == 0 || self.left_aligned {
                        cell + &padding
                    } else {
                        padding + &cell
                    }
                });
            format!("{indent}{}", padded.collect::<Vec<_>>().join("  "))
                .trim_end()
                .to_owned()
                + "\n"
        };
        let rows = self.rows().iter().map(|row| match row {
            Row::Heading(text) => printable(text) + "\n",
            Row::Cells(cells, _) => line(cells),
        });
        [line(&self.header)].into_iter().chain(rows).collect()
    }

    /// Comma-separated values, without the headings. No cell runs as a formula.
    pub fn csv(&self) -> Vec<u8> {
        let mut writer = csv::Writer::from_writer(Vec::new());
        for cells in [&self.header].into_iter().chain(self.cells()) {
            // Rows of one length cannot fail to go into memory.
            _ = writer.write_record(cells.iter().map(|cell| spreadsheet_text(cell).into_owned()));
        }
        writer.into_inner().unwrap_or_default()
    }

    /// A table in GitHub's Markdown.
    pub fn markdown(&self) -> String {
        let line = |cells: Vec<String>| format!("| {} |\n", cells.join(" | "));
        let escaped = |cells: &[String]| cells.iter().map(|cell| markdown_text(cell)).collect();
        let rule = |column| {
            if column == 0 || self.left_aligned {
                "---"
            } else {
                "--:"
            }
            .to_owned()
        };
        let rows = self.rows().iter().map(|row| match row {
            Row::Heading(text) => line(vec![format!("**{}**", markdown_text(text))]),
            Row::Cells(cells, _) => line(escaped(cells)),
        });
        let head = [
            escaped(&self.header),
            (0..self.header.len()).map(rule).collect(),
        ]
        .map(line);
        head.into_iter().chain(rows).collect()
    }

    pub(super) fn html(&self) -> Markup {
        html! {
            div.scroll { table.words[self.left_aligned] {
                thead { tr { @for name in &self.header { th scope="col" { (breakable(name)) } } } }
                tbody { @for row in self.rows() { @match row {
                    Row::Heading(text) => tr.group { th colspan=(self.header.len()) { (text) } },
                    Row::Cells(cells, highlighted) => tr {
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
    let escape = |c: char| match c {
        '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '|' | '&' | '#' | '~' | '$' => {
            format!("\\{c}")
        }
        _ => c.to_string(),
    };
    printable(text).chars().map(escape).collect()
}
