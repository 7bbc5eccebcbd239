//! A report as one HTML page that needs nothing else, or as Markdown.

mod table;

use maud::{DOCTYPE, Markup, PreEscaped, html};
pub use table::Table;
use table::markdown_text;

use crate::out_dir::OutFile;
use crate::plot::Figure;

/// The name of a report's page.
pub const PAGE_FILE: &str = "report.html";

/// A title and blocks, in reading order. All text stays text: none of it is taken as markup.
///
/// ```
/// let mut page = dryserve_reports::Page::new("A <small> study");
/// page.lead("Two replicas are enough.").section("Launch").code("vllm serve MODEL");
/// assert!(page.html().contains("A &lt;small&gt; study"));
/// ```
#[derive(Debug, Clone)]
pub struct Page {
    title: String,
    blocks: Vec<PageBlock>,
}

#[derive(Debug, Clone)]
enum PageBlock {
    Lead(String),
    Section(String),
    Paragraph(String),
    Warning(String),
    List(Vec<String>),
    Code(String),
    Tiles(Vec<(String, String)>),
    Table(Table),
    Figures(Vec<Figure>),
}

impl Page {
    /// An empty page.
    pub fn new(title: impl Into<String>) -> Self {
        Self {
            title: title.into(),
            blocks: Vec::new(),
        }
    }

    fn push(&mut self, block: PageBlock) -> &mut Self {
        self.blocks.push(block);
        self
    }

    /// Adds the answer, in larger type.
    pub fn lead(&mut self, text: impl Into<String>) -> &mut Self {
        self.push(PageBlock::Lead(text.into()))
    }

    /// Starts a section.
    pub fn section(&mut self, heading: impl Into<String>) -> &mut Self {
        self.push(PageBlock::Section(heading.into()))
    }

    /// Adds a paragraph.
    pub fn paragraph(&mut self, text: impl Into<String>) -> &mut Self {
        self.push(PageBlock::Paragraph(text.into()))
    }

    /// Adds a paragraph that must not be missed.
    pub fn warning(&mut self, text: impl Into<String>) -> &mut Self {
        self.push(PageBlock::Warning(text.into()))
    }

    /// Adds a bulleted list.
    pub fn list(&mut self, items: impl IntoIterator<Item: Into<String>>) -> &mut Self {
        self.push(PageBlock::List(items.into_iter().map(Into::into).collect()))
    }

    /// Adds a command or a file's text.
    pub fn code(&mut self, text: impl Into<String>) -> &mut Self {
        self.push(PageBlock::Code(text.into()))
    }

    /// Adds a row of headline figures, each a name and a value.
    pub fn tiles(&mut self, tiles: impl IntoIterator<Item = (String, String)>) -> &mut Self {
        self.push(PageBlock::Tiles(tiles.into_iter().collect()))
    }

    /// Adds a table.
    pub fn table(&mut self, table: Table) -> &mut Self {
        self.push(PageBlock::Table(table))
    }

    /// Adds plots, side by side where there is room. Without the `plots` feature, it says so instead.
    pub fn figures(&mut self, figures: impl IntoIterator<Item = Figure>) -> &mut Self {
        if !cfg!(feature = "plots") {
            return self.paragraph("This build of dryserve has no plots (Cargo feature `plots`).");
        }
        self.push(PageBlock::Figures(figures.into_iter().collect()))
    }

    /// The page as [`PAGE_FILE`], and then each of its plots as a file.
    pub fn files(&self) -> Vec<OutFile> {
        let mut files = vec![OutFile::new(PAGE_FILE, self.html())];
        for block in &self.blocks {
            if let PageBlock::Figures(figures) = block {
                files.extend(figures.iter().map(Figure::file));
            }
        }
        files
    }

    /// The page as HTML, with its style and plots inside. It has no script and loads nothing.
    pub fn html(&self) -> String {
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    // Without an icon of its own, a browser asks the server for one.
                    link rel="icon" href="data:,";
                    title { (self.title) }
                    style { (PreEscaped(include_str!("style.css"))) }
                }
                body { main {
                    header { p.brand { "dryserve" } h1 { (self.title) } }
                    @for block in &self.blocks { (block.html()) "\n" }
                    footer { "Written by dryserve " (env!("CARGO_PKG_VERSION")) }
                } }
            }
        };
        page.into_string()
    }

    /// The page as Markdown. Its plots are links to their [files](Self::files).
    pub fn markdown(&self) -> String {
        let mut parts = vec![format!("# {}\n", markdown_text(&self.title))];
        parts.extend(self.blocks.iter().map(PageBlock::markdown));
        parts.join("\n")
    }
}

impl PageBlock {
    fn html(&self) -> Markup {
        html! { @match self {
            Self::Lead(text) => p.lead { (text) },
            Self::Section(text) => h2 { (text) },
            Self::Paragraph(text) => p { (text) },
            Self::Warning(text) => p.warning { (text) },
            Self::List(items) => ul { @for item in items { li { (item) } } },
            Self::Code(text) => pre { code { (text) } },
            Self::Tiles(tiles) => dl.tiles {
                @for (name, value) in tiles { div { dt { (name) } dd { (value) } } }
            },
            Self::Table(table) => (table.html()),
            Self::Figures(figures) => div.figures { @for plot in figures {
                figure {
                    div role="img" aria-label=(plot.title) { (PreEscaped(plot.svg())) }
                    @if !plot.caption.is_empty() { figcaption { (plot.caption) } }
                }
            } },
        } }
    }

    fn markdown(&self) -> String {
        let item = |text: &str| format!("- {}\n", markdown_text(text));
        match self {
            Self::Lead(text) => format!("**{}**\n", markdown_text(text)),
            Self::Section(text) => format!("## {}\n", markdown_text(text)),
            Self::Paragraph(text) => markdown_text(text) + "\n",
            Self::Warning(text) => format!("> {}\n", markdown_text(text)),
            Self::List(items) => items.iter().map(|text| item(text)).collect(),
            Self::Code(text) => {
                // The fence must be longer than any run of backticks in the text.
                let backtick_runs = text.split(|c| c != '`').map(str::len);
                let longest_run = backtick_runs.max().unwrap_or(0);
                let fence = "`".repeat(longest_run.max(2) + 1);
                format!("{fence}\n{}\n{fence}\n", text.trim_end())
            }
            Self::Tiles(tiles) => tiles
                .iter()
                .map(|(name, value)| item(&format!("{name}: {value}")))
                .collect(),
            Self::Table(table) => table.markdown(),
            Self::Figures(figures) => {
                let link = |plot: &Figure| {
                    format!("![{}]({}.svg)\n", markdown_text(&plot.title), plot.name)
                };
                figures.iter().map(link).collect()
            }
        }
    }
}
