//! The legend under a plot's title, in as many rows as it needs.

use super::canvas::Canvas;
use super::style::{
    Align, Colour, FONT_SIZE, INK, LINE_HEIGHT, LineStyle, MARGIN, MUTED, Marker, Position, WIDTH,
};
use super::text_width::{shorten, text_width};

const TOP: f64 = 46.0;
/// The room for the line or marker before a label.
const SWATCH_WIDTH: f64 = 24.0;
const MAX_ENTRIES: usize = 24;

#[derive(Debug, Clone)]
pub(super) struct LegendEntry {
    pub label: String,
    pub colour: Colour,
    pub line: Option<LineStyle>,
    pub marker: Option<Marker>,
}

impl LegendEntry {
    pub fn of_marker(label: impl Into<String>, marker: Marker, colour: Colour) -> Self {
        Self {
            label: label.into(),
            colour,
            line: None,
            marker: Some(marker),
        }
    }
}

pub(super) struct Legend {
    entries: Vec<(Position, LegendEntry)>,
    /// Where the plot may start.
    pub bottom: f64,
}

impl Legend {
    /// Lays out the entries that have a label.
    pub fn new(mut entries: Vec<LegendEntry>) -> Self {
        entries.retain(|entry| !entry.label.is_empty());
        if entries.len() > MAX_ENTRIES {
            let label = format!("and {} more", entries.len() + 1 - MAX_ENTRIES);
            entries.truncate(MAX_ENTRIES - 1);
            entries.push(LegendEntry {
                label,
                colour: MUTED,
                line: None,
                marker: None,
            });
        }
        let mut x = MARGIN;
        let mut y = TOP;
        let mut placed = Vec::new();
        for mut entry in entries {
            entry.label = shorten(&entry.label, WIDTH - 2.0 * MARGIN - SWATCH_WIDTH, FONT_SIZE);
            let width = SWATCH_WIDTH + text_width(&entry.label);
            if x > MARGIN && x + width > WIDTH - MARGIN {
                x = MARGIN;
                y += LINE_HEIGHT;
            }
            placed.push(((x, y), entry));
            x += width + 14.0;
        }
        let bottom = if placed.is_empty() {
            TOP
        } else {
            y + LINE_HEIGHT + 2.0
        };
        Self {
            entries: placed,
            bottom,
        }
    }

    pub fn draw(&self, canvas: &mut Canvas) {
        for (position, entry) in &self.entries {
            let (x, y) = *position;
            if let Some(style) = entry.line {
                let ends = vec![(x, y), (x + SWATCH_WIDTH - 6.0, y)];
                canvas.path(ends, entry.colour, 2.0, style);
            }
            if let Some(marker) = entry.marker {
                canvas.marker((x + SWATCH_WIDTH / 2.0 - 3.0, y), marker, entry.colour);
            }
            canvas.text(&entry.label, (x + SWATCH_WIDTH, y), Align::Left, INK);
        }
    }
}
