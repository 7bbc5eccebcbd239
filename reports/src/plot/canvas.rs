//! The drawing surface, and the parts that all plots share.

use plotters::coord::Shift;
use plotters::element::{Circle, DashedPathElement, PathElement, Polygon, Rectangle};
use plotters::prelude::{DrawingArea, IntoDrawingArea, SVGBackend};
use plotters::style::text_anchor::{HPos, Pos, VPos};
use plotters::style::{Color, FontDesc, FontFamily, FontStyle, RGBAColor, RGBColor};
use unicode_width::UnicodeWidthChar;

use super::Figure;
use super::axis::Scale;
use crate::text::printable;

/// A position in the units of the layout, from the top left.
pub(super) type Point = (f64, f64);

pub(super) const WIDTH: f64 = 540.0;
pub(super) const MARGIN: f64 = 14.0;
/// The size of all text but titles.
pub(super) const FONT: f64 = 13.0;
/// The height of a line of that text.
pub(super) const LINE: f64 = 19.0;
/// The height that the ticks and the label of a horizontal axis take, with the bottom margin.
pub(super) const FOOT: f64 = 54.0;
const TITLE_FONT: f64 = 15.0;
const LEGEND_TOP: f64 = 46.0;
const SWATCH: f64 = 24.0;
const MOST_KEYS: usize = 24;
/// Plotters draws on whole pixels, so curves are smooth only if a unit is several.
const PIXELS: f64 = 2.0;

pub(super) const INK: RGBColor = RGBColor(0x1c, 0x24, 0x30);
pub(super) const MUTED: RGBColor = RGBColor(0x59, 0x63, 0x70);
pub(super) const GRID: RGBColor = RGBColor(0xe4, 0xe7, 0xeb);
const PAPER: RGBColor = RGBColor(0xff, 0xff, 0xff);

/// Okabe and Ito's colour-blind-safe palette, with Tol's wine for the yellow that white hides.
const PALETTE: [RGBColor; 8] = [
    RGBColor(0x00, 0x72, 0xb2),
    RGBColor(0xe6, 0x9f, 0x00),
    RGBColor(0x00, 0x9e, 0x73),
    RGBColor(0xcc, 0x79, 0xa7),
    RGBColor(0x56, 0xb4, 0xe9),
    RGBColor(0xd5, 0x5e, 0x00),
    RGBColor(0x33, 0x33, 0x33),
    RGBColor(0x88, 0x22, 0x55),
];

/// The colour with this number. They repeat after [`COLOURS`].
pub(super) fn colour(index: usize) -> RGBColor {
    PALETTE[index % COLOURS]
}

pub(super) const COLOURS: usize = PALETTE.len();

/// The shape that marks a point.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Marker {
    /// A disc.
    Circle,
    /// A cross, which can be drawn over another marker to strike it out.
    Cross,
    /// A square on its corner.
    Diamond,
    /// A square.
    Square,
    /// A small, faint disc, for clouds of points.
    Dot,
}

/// An entry of a legend.
#[derive(Debug, Clone)]
pub(super) struct Key {
    pub label: String,
    pub colour: RGBColor,
    /// Whether a line is shown, and if so whether it is dashed.
    pub dashed: Option<bool>,
    pub marker: Option<Marker>,
}

/// A title and a legend, laid out in as many rows as they need.
pub(super) struct Header {
    title: String,
    keys: Vec<(Point, Key)>,
    /// Where the plot may start.
    pub bottom: f64,
}

impl Header {
    pub fn new(title: &str, keys: impl IntoIterator<Item = Key>) -> Self {
        let mut keys: Vec<Key> = keys
            .into_iter()
            .filter(|key| !key.label.is_empty())
            .collect();
        if keys.len() > MOST_KEYS {
            let label = format!("and {} more", keys.len() + 1 - MOST_KEYS);
            keys.truncate(MOST_KEYS - 1);
            keys.push(Key {
                label,
                colour: MUTED,
                dashed: None,
                marker: None,
            });
        }
        let (mut x, mut y) = (MARGIN, LEGEND_TOP);
        let place = |key: Key| {
            let label = fit(&key.label, WIDTH - 2.0 * MARGIN - SWATCH, FONT);
            let width = SWATCH + text_width(&label);
            if x > MARGIN && x + width > WIDTH - MARGIN {
                (x, y) = (MARGIN, y + LINE);
            }
            let at = (x, y);
            x += width + 14.0;
            (at, Key { label, ..key })
        };
        let keys: Vec<_> = keys.into_iter().map(place).collect();
        let bottom = if keys.is_empty() {
            LEGEND_TOP
        } else {
            y + LINE + 2.0
        };
        Self {
            title: title.to_owned(),
            keys,
            bottom,
        }
    }

    /// Draws the header on a canvas of `height`, and then whatever `draw` does.
    pub fn figure(&self, name: &str, height: f64, draw: impl FnOnce(&Canvas<'_>)) -> Figure {
        let mut svg = String::new();
        let size = ((WIDTH * PIXELS) as u32, (height * PIXELS) as u32);
        let canvas = Canvas(SVGBackend::with_string(&mut svg, size).into_drawing_area());
        canvas.rectangle((0.0, 0.0), (WIDTH, height), PAPER.into());
        // Bold letters are up to a tenth wider.
        let title = fit(&self.title, WIDTH - 2.0 * MARGIN, TITLE_FONT * 1.1);
        canvas.write(
            &title,
            (MARGIN, 21.0),
            HPos::Left,
            INK,
            font(TITLE_FONT, FontStyle::Bold),
        );
        for &((x, y), ref key) in &self.keys {
            if let Some(dashed) = key.dashed {
                canvas.line(
                    &[(x, y), (x + SWATCH - 6.0, y)],
                    key.colour.into(),
                    2.0,
                    dashed,
                );
            }
            if let Some(marker) = key.marker {
                canvas.marker((x + SWATCH / 2.0 - 3.0, y), marker, key.colour);
            }
            canvas.text(&key.label, (x + SWATCH, y), HPos::Left, INK);
        }
        draw(&canvas);
        drop(canvas);
        Figure {
            name: name.to_owned(),
            title: self.title.clone(),
            caption: String::new(),
            svg,
        }
    }
}

/// Drawing into a string cannot fail, so these methods return nothing.
pub(super) struct Canvas<'a>(DrawingArea<SVGBackend<'a>, Shift>);

impl Canvas<'_> {
    /// Writes `text`, centred vertically on `at`.
    pub fn text(&self, text: &str, at: Point, side: HPos, colour: RGBColor) {
        self.write(text, at, side, colour, font(FONT, FontStyle::Normal));
    }

    /// Writes `text` upwards, centred on `at`.
    pub fn upright_text(&self, text: &str, at: Point) {
        let font =
            font(FONT, FontStyle::Normal).transform(plotters::style::FontTransform::Rotate270);
        self.write(text, at, HPos::Center, MUTED, font);
    }

    fn write(&self, text: &str, at: Point, side: HPos, colour: RGBColor, font: FontDesc<'_>) {
        let style = font.color(&colour).pos(Pos::new(side, VPos::Center));
        _ = self.0.draw_text(&printable(text), &style, pixel(at));
    }

    pub fn line(&self, points: &[Point], colour: RGBAColor, width: f64, dashed: bool) {
        let pixels: Vec<_> = points.iter().copied().map(pixel).collect();
        let style = colour.stroke_width((width * PIXELS) as u32);
        _ = match dashed {
            true => self.0.draw(&DashedPathElement::new(pixels, 10, 7, style)),
            false => self.0.draw(&PathElement::new(pixels, style)),
        };
    }

    pub fn polygon(&self, points: &[Point], colour: RGBAColor) {
        let pixels: Vec<_> = points.iter().copied().map(pixel).collect();
        _ = self.0.draw(&Polygon::new(pixels, colour.filled()));
    }

    pub fn rectangle(&self, from: Point, to: Point, colour: RGBAColor) {
        _ = self
            .0
            .draw(&Rectangle::new([pixel(from), pixel(to)], colour.filled()));
    }

    pub fn marker(&self, at: Point, marker: Marker, colour: RGBColor) {
        let (x, y) = at;
        let shape = |r: f64, colour: RGBAColor| match marker {
            Marker::Circle | Marker::Dot => {
                _ = self.0.draw(&Circle::new(
                    pixel(at),
                    (r * PIXELS) as u32,
                    colour.filled(),
                ));
            }
            Marker::Diamond => {
                let r = r * 1.3;
                self.polygon(&[(x - r, y), (x, y - r), (x + r, y), (x, y + r)], colour);
            }
            Marker::Cross => {
                let r = r * 1.6;
                self.line(&[(x - r, y - r), (x + r, y + r)], colour, 2.0, false);
                self.line(&[(x - r, y + r), (x + r, y - r)], colour, 2.0, false);
            }
            Marker::Square => self.rectangle((x - r, y - r), (x + r, y + r), colour),
        };
        if marker == Marker::Dot {
            return shape(2.5, colour.mix(0.35));
        }
        if marker != Marker::Cross {
            shape(5.5, PAPER.into());
        }
        shape(4.5, colour.into());
    }

    /// Draws a horizontal axis along `bottom`, with grid lines over each of `spans`.
    pub fn x_axis(&self, scale: &Scale, label: &str, bottom: f64, spans: &[(f64, f64)]) {
        for (x, text) in scale.ticks() {
            for &(from, to) in spans.iter().chain([&(bottom, bottom + 4.0)]) {
                self.line(&[(x, from), (x, to)], GRID.into(), 1.0, false);
            }
            self.text(&text, (x, bottom + 14.0), HPos::Center, MUTED);
        }
        let (left, right) = scale.ends();
        self.line(
            &[(left, bottom), (right, bottom)],
            MUTED.mix(0.6),
            1.0,
            false,
        );
        let label = fit(label, right - left, FONT);
        self.text(
            &label,
            ((left + right) / 2.0, bottom + 35.0),
            HPos::Center,
            MUTED,
        );
    }
}

fn pixel((x, y): Point) -> (i32, i32) {
    ((x * PIXELS).round() as i32, (y * PIXELS).round() as i32)
}

fn font(size: f64, style: FontStyle) -> FontDesc<'static> {
    // The SVG back end divides sizes by 1.24. The three named fonts have the same widths.
    let family = FontFamily::Name("Helvetica, Arial, Liberation Sans, sans-serif");
    FontDesc::new(family, size * PIXELS * 1.24, style)
}

/// A little more than the width of `c` in Helvetica, in ems.
fn advance(c: char) -> f64 {
    match c {
        'i' | 'j' | 'l' | 'f' | 't' | 'I' | ' ' | '.' | ',' | ':' | ';' | '/' | '!' | '\'' => 0.29,
        'r' | '(' | ')' | '-' | '[' | ']' | '"' => 0.36,
        'm' | 'M' | '%' => 0.9,
        'W' | '@' => 1.02,
        'A'..='Z' | 'w' | '&' => 0.78,
        _ if c.is_ascii() => 0.585,
        _ => 1.0 + 0.15 * c.width().unwrap_or(0).saturating_sub(1) as f64,
    }
}

/// The width of `text` in the usual font.
pub(super) fn text_width(text: &str) -> f64 {
    text.chars().map(advance).sum::<f64>() * FONT
}

/// `text`, without as much of its middle as keeps it within `width` at font `size`.
pub(super) fn fit(text: &str, width: f64, size: f64) -> String {
    if text_width(text) * size / FONT <= width {
        return text.to_owned();
    }
    let half = |letters: &mut dyn Iterator<Item = char>| -> Vec<char> {
        let mut room = (width / size - advance('…')) / 2.0;
        let fits = |&c: &char| {
            room -= advance(c);
            room >= 0.0
        };
        letters.take_while(fits).collect()
    };
    let tail = half(&mut text.chars().rev());
    half(&mut text.chars())
        .into_iter()
        .chain(['…'])
        .chain(tail.into_iter().rev())
        .collect()
}
