//! Turns a canvas's elements into SVG. No other file uses plotters.

use plotters::coord::Shift;
use plotters::drawing::DrawingAreaErrorKind;
use plotters::element::{Circle, DashedPathElement, PathElement, Polygon, Rectangle};
use plotters::prelude::{DrawingArea, IntoDrawingArea, SVGBackend};
use plotters::style::text_anchor::{HPos, Pos, VPos};
use plotters::style::{Color, FontDesc, FontFamily, FontStyle, FontTransform, RGBAColor};

use super::style::{
    Align, Colour, Element, FONT_SIZE, Font, LineStyle, Position, TITLE_FONT_SIZE, WIDTH,
};

/// Plotters draws on whole pixels, so curves are smooth only if it has several for each of ours.
const OVERSAMPLING: f64 = 2.0;

pub(super) fn render(elements: &[Element], height: f64) -> String {
    let mut svg = String::new();
    let size = (
        (WIDTH * OVERSAMPLING) as u32,
        (height * OVERSAMPLING) as u32,
    );
    let area = SVGBackend::with_string(&mut svg, size).into_drawing_area();
    for element in elements {
        draw(&area, element).expect("writing to a string cannot fail");
    }
    // This closes the document.
    drop(area);
    svg
}

fn draw(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    element: &Element,
) -> Result<(), DrawingAreaErrorKind<std::io::Error>> {
    match element {
        Element::Text {
            text,
            at,
            align,
            colour,
            font,
        } => {
            let side = match align {
                Align::Left => HPos::Left,
                Align::Centre => HPos::Center,
                Align::Right => HPos::Right,
            };
            let style = describe_font(*font).color(&rgba(*colour));
            area.draw_text(text, &style.pos(Pos::new(side, VPos::Center)), pixel(*at))
        }
        Element::Line {
            points,
            colour,
            width,
            style,
        } => {
            let stroke = rgba(*colour).stroke_width((width * OVERSAMPLING) as u32);
            match style {
                LineStyle::Solid => area.draw(&PathElement::new(pixels(points), stroke)),
                LineStyle::Dashed => {
                    area.draw(&DashedPathElement::new(pixels(points), 10, 7, stroke))
                }
            }
        }
        Element::Polygon { corners, colour } => {
            area.draw(&Polygon::new(pixels(corners), rgba(*colour).filled()))
        }
        Element::Rectangle { from, to, colour } => area.draw(&Rectangle::new(
            [pixel(*from), pixel(*to)],
            rgba(*colour).filled(),
        )),
        Element::Disc {
            centre,
            radius,
            colour,
        } => {
            let radius = (radius * OVERSAMPLING) as u32;
            area.draw(&Circle::new(pixel(*centre), radius, rgba(*colour).filled()))
        }
    }
}

fn pixel((x, y): Position) -> (i32, i32) {
    (
        (x * OVERSAMPLING).round() as i32,
        (y * OVERSAMPLING).round() as i32,
    )
}

fn pixels(points: &[Position]) -> Vec<(i32, i32)> {
    points.iter().copied().map(pixel).collect()
}

fn rgba(colour: Colour) -> RGBAColor {
    let [red, green, blue] = colour.rgb;
    RGBAColor(red, green, blue, colour.opacity)
}

fn describe_font(font: Font) -> FontDesc<'static> {
    // The three named fonts have the same widths.
    let family = FontFamily::Name("Helvetica, Arial, Liberation Sans, sans-serif");
    // The SVG back end divides sizes by 1.24.
    let of_size = |size: f64, style| FontDesc::new(family, size * OVERSAMPLING * 1.24, style);
    match font {
        Font::Normal => of_size(FONT_SIZE, FontStyle::Normal),
        Font::Title => of_size(TITLE_FONT_SIZE, FontStyle::Bold),
        Font::Vertical => of_size(FONT_SIZE, FontStyle::Normal).transform(FontTransform::Rotate270),
    }
}
