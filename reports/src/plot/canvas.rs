//! The drawing surface, which collects a plot's elements in the order that they are painted.

use std::ops::Range;

use super::axis::AxisScale;
use super::figure::Figure;
use super::style::{
    Align, Colour, Element, FONT_SIZE, Font, GRID, INK, LineStyle, MARGIN, MUTED, Marker, PAPER,
    Position, TITLE_FONT_SIZE, WIDTH, X_AXIS_HEIGHT,
};
#[cfg(feature = "plots")]
use super::svg::render;
use super::text_width::shorten;
use crate::text::printable;

#[cfg(not(feature = "plots"))]
fn render(_elements: &[Element], _height: f64) -> String {
    String::new()
}

pub(super) struct Canvas {
    title: String,
    height: f64,
    elements: Vec<Element>,
}

impl Canvas {
    /// A sheet with only a title, and room for a horizontal axis below `plot_bottom`.
    pub fn new(title: &str, plot_bottom: f64) -> Self {
        let height = plot_bottom + X_AXIS_HEIGHT;
        let mut canvas = Self {
            title: title.to_owned(),
            height,
            elements: Vec::new(),
        };
        canvas.rectangle((0.0, 0.0), (WIDTH, height), PAPER);
        // Bold letters are up to a tenth wider.
        let title = shorten(title, WIDTH - 2.0 * MARGIN, TITLE_FONT_SIZE * 1.1);
        canvas.text_in_font(&title, (MARGIN, 21.0), Align::Left, INK, Font::Title);
        canvas
    }

    pub fn into_figure(self, name: &str) -> Figure {
        Figure {
            name: name.to_owned(),
            title: self.title,
            caption: String::new(),
            svg: render(&self.elements, self.height),
        }
    }

    pub fn text(&mut self, text: &str, at: Position, align: Align, colour: Colour) {
        self.text_in_font(text, at, align, colour, Font::Normal);
    }

    pub fn vertical_text(&mut self, text: &str, centre: Position) {
        self.text_in_font(text, centre, Align::Centre, MUTED, Font::Vertical);
    }

    fn text_in_font(&mut self, text: &str, at: Position, align: Align, colour: Colour, font: Font) {
        let text = printable(text);
        self.elements.push(Element::Text {
            text,
            at,
            align,
            colour,
            font,
        });
    }

    pub fn line(&mut self, from: Position, to: Position, colour: Colour, width: f64) {
        self.path(vec![from, to], colour, width, LineStyle::Solid);
    }

    pub fn path(&mut self, points: Vec<Position>, colour: Colour, width: f64, style: LineStyle) {
        self.elements.push(Element::Line {
            points,
            colour,
            width,
            style,
        });
    }

    pub fn rectangle(&mut self, from: Position, to: Position, colour: Colour) {
        self.elements.push(Element::Rectangle { from, to, colour });
    }

    pub fn marker(&mut self, at: Position, marker: Marker, colour: Colour) {
        match marker {
            Marker::Dot => self.marker_shape(at, marker, 2.5, colour.with_opacity(0.35)),
            Marker::Cross => self.marker_shape(at, marker, 4.5, colour),
            _ => {
                // A white rim sets the marker off from what lies under it.
                self.marker_shape(at, marker, 5.5, PAPER);
                self.marker_shape(at, marker, 4.5, colour);
            }
        }
    }

    fn marker_shape(&mut self, centre: Position, marker: Marker, radius: f64, colour: Colour) {
        let (x, y) = centre;
        match marker {
            Marker::Circle | Marker::Dot => {
                self.elements.push(Element::Disc {
                    centre,
                    radius,
                    colour,
                });
            }
            Marker::Diamond => {
                let arm = radius * 1.3;
                let corners = vec![(x - arm, y), (x, y - arm), (x + arm, y), (x, y + arm)];
                self.elements.push(Element::Polygon { corners, colour });
            }
            Marker::Cross => {
                let arm = radius * 1.6;
                self.line((x - arm, y - arm), (x + arm, y + arm), colour, 2.0);
                self.line((x - arm, y + arm), (x + arm, y - arm), colour, 2.0);
            }
            Marker::Square => {
                self.rectangle((x - radius, y - radius), (x + radius, y + radius), colour);
            }
        }
    }

    /// Draws a horizontal axis along `bottom`, with grid lines across each of `rows`.
    pub fn x_axis(&mut self, scale: &AxisScale, label: &str, bottom: f64, rows: &[Range<f64>]) {
        for (x, text) in scale.ticks() {
            for row in rows {
                self.line((x, row.start), (x, row.end), GRID, 1.0);
            }
            self.line((x, bottom), (x, bottom + 4.0), GRID, 1.0);
            self.text(&text, (x, bottom + 14.0), Align::Centre, MUTED);
        }
        let (left, right) = scale.ends();
        self.line(
            (left, bottom),
            (right, bottom),
            MUTED.with_opacity(0.6),
            1.0,
        );
        let label = shorten(label, right - left, FONT_SIZE);
        let centre = ((left + right) / 2.0, bottom + 35.0);
        self.text(&label, centre, Align::Centre, MUTED);
    }
}
