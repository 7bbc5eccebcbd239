//! The sizes, colours and shapes that all plots share. Sizes are in CSS pixels.

/// A position on the canvas: x to the right of its left edge, and y down from its top.
pub(super) type Position = (f64, f64);

pub(super) const WIDTH: f64 = 540.0;
pub(super) const MARGIN: f64 = 14.0;
/// The size of all text but titles.
pub(super) const FONT_SIZE: f64 = 13.0;
pub(super) const TITLE_FONT_SIZE: f64 = 15.0;
pub(super) const LINE_HEIGHT: f64 = 19.0;
/// The height of a horizontal axis's ticks and label, with the bottom margin.
pub(super) const X_AXIS_HEIGHT: f64 = 54.0;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Colour {
    pub rgb: [u8; 3],
    /// From 0 (invisible) to 1.
    pub opacity: f64,
}

impl Colour {
    const fn from_hex(hex: u32) -> Self {
        let [_, red, green, blue] = hex.to_be_bytes();
        Self {
            rgb: [red, green, blue],
            opacity: 1.0,
        }
    }

    pub fn with_opacity(self, opacity: f64) -> Self {
        Self { opacity, ..self }
    }
}

pub(super) const INK: Colour = Colour::from_hex(0x1c2430);
pub(super) const MUTED: Colour = Colour::from_hex(0x596370);
pub(super) const GRID: Colour = Colour::from_hex(0xe4e7eb);
pub(super) const PAPER: Colour = Colour::from_hex(0xffffff);

/// Okabe and Ito's colour-blind-safe palette. Its yellow is hard to see on white, so a dark red
/// from Paul Tol's palette replaces it.
pub(super) const PALETTE: [Colour; 8] = [
    Colour::from_hex(0x0072b2),
    Colour::from_hex(0xe69f00),
    Colour::from_hex(0x009e73),
    Colour::from_hex(0xcc79a7),
    Colour::from_hex(0x56b4e9),
    Colour::from_hex(0xd55e00),
    Colour::from_hex(0x333333),
    Colour::from_hex(0x882255),
];

/// Past the palette's end, the colours repeat.
pub(super) fn palette_colour(index: usize) -> Colour {
    PALETTE[index % PALETTE.len()]
}

/// The shape that marks a point.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Marker {
    /// A filled disc.
    Circle,
    /// A cross, which can be drawn over another marker to strike it out.
    Cross,
    /// A square on its corner.
    Diamond,
    /// A square on its side.
    Square,
    /// A small, faint disc, for clouds of points.
    Dot,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum LineStyle {
    Solid,
    Dashed,
}

/// Which part of a text lies at its position. Vertically, a text is always centred there.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Align {
    Left,
    Centre,
    Right,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Font {
    Normal,
    Title,
    /// Turned to read from the bottom up.
    Vertical,
}

/// One thing to draw.
#[derive(Debug, Clone, PartialEq)]
pub(super) enum Element {
    Text {
        text: String,
        at: Position,
        align: Align,
        colour: Colour,
        font: Font,
    },
    Line {
        points: Vec<Position>,
        colour: Colour,
        width: f64,
        style: LineStyle,
    },
    Polygon {
        corners: Vec<Position>,
        colour: Colour,
    },
    Rectangle {
        from: Position,
        to: Position,
        colour: Colour,
    },
    Disc {
        centre: Position,
        radius: f64,
        colour: Colour,
    },
}
