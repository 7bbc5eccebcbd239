//! Numbers and names as people read them.

use std::borrow::Cow;
use std::collections::BTreeSet;

/// What a table shows for a figure that is undefined.
pub const UNDEFINED: &str = "–";

/// `value` to three significant digits, or whole and in groups of thousands if it has more.
///
/// ```
/// use dryserve_reports::text::number;
///
/// assert_eq!([number(0.01234), number(12.34), number(12345.6)], ["0.0123", "12.3", "12,346"]);
/// ```
pub fn number(value: f64) -> String {
    match value.abs() {
        size if !size.is_finite() => UNDEFINED.to_owned(),
        0.0 => "0".to_owned(),
        size if !(1e-5..1e15).contains(&size) => format!("{value:.2e}"),
        // The factor keeps 99.96 from becoming 100.0.
        size => {
            let decimals = 2.0 - (size * 1.0005).log10().floor();
            fixed(value, decimals.max(0.0) as usize)
        }
    }
}

/// A count in groups of thousands.
pub fn count(value: u64) -> String {
    fixed(value as f64, 0)
}

/// A share from 0 to 1 as a percentage. Only exactly none and all read as 0.0% and 100.0%.
pub fn percent(share: f64) -> String {
    if !share.is_finite() {
        UNDEFINED.to_owned()
    } else if share > 0.0 && share < 0.0005 {
        "<0.1%".to_owned()
    } else if (0.9995..1.0).contains(&share) {
        ">99.9%".to_owned()
    } else {
        format!("{}%", fixed(share * 100.0, 1))
    }
}

/// Milliseconds with a unit that suits their size.
pub fn millis(ms: f64) -> String {
    if ms < 999.5 {
        format!("{} ms", number(ms))
    } else {
        format!("{} s", number(ms / 1e3))
    }
}

/// `value` as `show` writes it, or [`UNDEFINED`].
pub fn optional<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or_else(|| UNDEFINED.to_owned(), show)
}

/// `value` with so many decimals, in groups of thousands.
pub fn fixed(value: f64, decimals: usize) -> String {
    let mut text = format!("{:.decimals$}", value.abs());
    let whole_digits = text.find('.').unwrap_or(text.len());
    for group in 1..whole_digits.div_ceil(3) {
        text.insert(whole_digits - 3 * group, ',');
    }
    // What rounds to zero has no sign.
    if value < 0.0 && text.bytes().any(|digit| digit > b'0') {
        format!("-{text}")
    } else {
        text
    }
}

/// `text` on one line, without the characters that a terminal obeys or XML forbids.
pub fn printable(text: &str) -> String {
    text.replace(
        |c: char| c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}'),
        " ",
    )
}

/// `text` for a CSV cell, with a leading quote if a spreadsheet would run it as a formula.
pub fn spreadsheet_text(text: &str) -> Cow<'_, str> {
    let is_formula = text.trim_start().starts_with(['=', '+', '-', '@']);
    let is_number = || text.parse().is_ok_and(f64::is_finite);
    if is_formula && !is_number() {
        format!("'{text}").into()
    } else {
        text.into()
    }
}

/// One line for each sentence, after the word `kind`.
pub fn remarks(kind: &str, sentences: Vec<String>) -> String {
    sentences
        .iter()
        .map(|text| format!("{kind}: {}\n", printable(text)))
        .collect()
}

/// Each distinct sentence once. One that only some lists have comes after the labels of those.
pub fn attribute_to_labels<'a>(lists: impl Iterator<Item = (&'a str, Vec<String>)>) -> Vec<String> {
    let lists: Vec<_> = lists.collect();
    let mut seen = BTreeSet::new();
    let mut attributed = Vec::new();
    for sentence in lists.iter().flat_map(|(_, sentences)| sentences) {
        if !seen.insert(sentence) {
            continue;
        }
        let owners = lists.iter().filter(|(_, own)| own.contains(sentence));
        let labels: Vec<&str> = owners.map(|(label, _)| *label).collect();
        if labels.len() == lists.len() {
            attributed.push(sentence.clone());
        } else {
            attributed.push(format!("{}: {sentence}", labels.join(", ")));
        }
    }
    attributed
}
