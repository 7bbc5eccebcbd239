//! How wide text will be, estimated without a font file.

use unicode_width::UnicodeWidthChar;

use super::style::FONT_SIZE;

/// A little more than the width of `c` in Helvetica.
fn width_ems(c: char) -> f64 {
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

/// The width of `text` at [`FONT_SIZE`].
pub(super) fn text_width(text: &str) -> f64 {
    text.chars().map(width_ems).sum::<f64>() * FONT_SIZE
}

/// `text`, with an ellipsis for as much of its middle as keeps it within `width`.
pub(super) fn shorten(text: &str, width: f64, font_size: f64) -> String {
    if text_width(text) * font_size / FONT_SIZE <= width {
        return text.to_owned();
    }
    let half_ems = (width / font_size - width_ems('…')) / 2.0;
    let start = take_fitting(text.chars(), half_ems);
    let reversed_end = take_fitting(text.chars().rev(), half_ems);
    let end: String = reversed_end.chars().rev().collect();
    format!("{start}…{end}")
}

fn take_fitting(letters: impl Iterator<Item = char>, mut room_ems: f64) -> String {
    let mut taken = String::new();
    for letter in letters {
        room_ems -= width_ems(letter);
        if room_ems < 0.0 {
            break;
        }
        taken.push(letter);
    }
    taken
}
