//! Numbers as programs and spreadsheets write them, read exactly.

use std::borrow::Cow;

use dryserve_sim::{MAX_TOKENS, Nanos};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::error::quote;

/// The unit of a time in a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
// Each discriminant is the power of ten that turns the unit into nanoseconds.
pub enum TimeUnit {
    /// Seconds.
    #[serde(alias = "seconds")]
    S = 9,
    /// Milliseconds.
    Ms = 6,
    /// Microseconds.
    Us = 3,
    /// Nanoseconds.
    Ns = 0,
}

impl TimeUnit {
    /// The unit that a lower-case word stands for.
    pub(crate) fn named(word: &str) -> Option<Self> {
        match word {
            "s" | "sec" | "secs" | "seconds" => Some(Self::S),
            "ms" | "msec" | "millis" | "milliseconds" => Some(Self::Ms),
            "us" | "µs" | "usec" | "micros" | "microseconds" => Some(Self::Us),
            "ns" | "nsec" | "nanos" | "nanoseconds" => Some(Self::Ns),
            _ => None,
        }
    }
}

/// The value of the 1 to 19 digits that `text` starts with, and what follows them.
#[inline]
pub(crate) fn leading_digits(text: &[u8]) -> Option<(u64, &[u8])> {
    let mut value = 0u64;
    let mut rest = text;
    while let [digit @ b'0'..=b'9', after @ ..] = rest {
        value = value.wrapping_mul(10).wrapping_add(u64::from(digit - b'0'));
        rest = after;
    }
    let count = text.len() - rest.len();
    (1..=19).contains(&count).then_some((value, rest))
}

/// The value of up to 19 digits, and of nothing else.
#[inline]
pub(crate) fn digits(text: &[u8]) -> Option<u64> {
    leading_digits(text)
        .filter(|(_, rest)| rest.is_empty())
        .map(|(value, _)| value)
}

/// Up to 19 digits with an optional fraction, times 10 to the `shift` (at most 9) and rounded, and
/// their length. Any of `marks` may start the fraction.
#[inline]
pub(crate) fn leading_decimal(text: &[u8], marks: &[u8], shift: usize) -> Option<(u64, usize)> {
    const POWERS: [u64; 10] = [
        1,
        10,
        100,
        1000,
        10_000,
        100_000,
        1_000_000,
        10_000_000,
        100_000_000,
        1_000_000_000,
    ];
    let (whole, rest) = leading_digits(text)?;
    let value = whole.checked_mul(POWERS[shift])?;
    let rest = match rest {
        [first, after @ ..] if marks.iter().any(|mark| mark == first) => after,
        _ => return Some((value, text.len() - rest.len())),
    };
    let (kept, dropped) = rest.split_at(shift.min(rest.len()));
    let (fraction, unused) = leading_digits(kept).unwrap_or((0, kept));
    let places = kept.len() - unused.len();
    let dropped_digits = if unused.is_empty() {
        dropped.iter().take_while(|b| b.is_ascii_digit()).count()
    } else {
        0
    };
    let round_up = dropped_digits > 0 && dropped[0] >= b'5';
    let value = value.checked_add(fraction * POWERS[shift - places] + u64::from(round_up))?;
    Some((value, text.len() - rest.len() + places + dropped_digits))
}

/// Any plain decimal number times 10 to the `shift`, rounded, and whether that lost nothing.
///
/// Epoch nanoseconds and 64-bit hashes do not survive an `f64`.
pub(crate) fn scaled(text: &[u8], shift: i32) -> Option<(u64, bool)> {
    // The number is `value` times 10 to the `exponent`.
    let mut value = 0u128;
    let mut exponent = i64::from(shift);
    let mut in_fraction = false;
    let mut has_digits = false;
    for (index, &byte) in text.iter().enumerate() {
        match byte {
            b'0'..=b'9' if value < 10u128.pow(30) => {
                value = value * 10 + u128::from(byte - b'0');
                has_digits = true;
                exponent -= i64::from(in_fraction);
            }
            // Further digits are too small to matter.
            b'0'..=b'9' => exponent += i64::from(!in_fraction),
            b'.' if !in_fraction => in_fraction = true,
            b'+' if index == 0 => {}
            b'e' | b'E' => {
                let written = str::from_utf8(&text[index + 1..]).ok()?;
                exponent += i64::from(written.parse::<i16>().ok()?);
                break;
            }
            _ => return None,
        }
    }
    if !has_digits {
        return None;
    }
    let power = 10u128.pow(exponent.unsigned_abs().min(38) as u32);
    let rounded = if exponent >= 0 {
        value.checked_mul(power)?
    } else {
        (value + power / 2) / power
    };
    let is_exact = exponent >= 0 || value.is_multiple_of(power);
    Some((rounded.try_into().ok()?, is_exact))
}

/// Which of `.` and `,` is a file's decimal mark. The other one, and spaces, group thousands.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Notation {
    /// `None` if the file does not show which.
    pub(crate) decimal_mark: Option<char>,
}

impl Notation {
    pub(crate) const POINT: Self = Self {
        decimal_mark: Some('.'),
    };

    /// The only decimal mark under which `cell` is a number, if there is just one.
    pub(crate) fn shown_by(cell: &str) -> Option<char> {
        match (respell(cell, '.'), respell(cell, ',')) {
            (Some(_), None) => Some('.'),
            (None, Some(_)) => Some(','),
            _ => None,
        }
    }

    /// `cell` with a decimal point and no grouping. `whole` says that it cannot have a fraction.
    pub(crate) fn plain(self, cell: &[u8], whole: bool) -> Result<Cow<'_, [u8]>, String> {
        let is_plain = |byte: &u8| byte.is_ascii_digit() || (*byte == b'.' && self == Self::POINT);
        if cell.iter().all(is_plain) {
            return Ok(cell.into());
        }
        let text = String::from_utf8_lossy(cell);
        let reading =
            |mark| respell(&text, mark).filter(|_| self.decimal_mark.is_none_or(|own| own == mark));
        match (reading('.'), reading(',')) {
            (Some(a), Some(b)) if a != b && !whole => Err(format!(
                "{} is ambiguous, as its mark may start decimals or group thousands: save the \
                 file with decimal points, commas between columns and no grouping",
                quote(cell)
            )),
            (Some(a), Some(b)) => {
                let without_fraction = if a.contains('.') { b } else { a };
                Ok(without_fraction.into_bytes().into())
            }
            (Some(only), None) | (None, Some(only)) => Ok(only.into_bytes().into()),
            (None, None) => Err(format!("{} is not a number", quote(cell))),
        }
    }

    /// A count of tokens.
    #[inline]
    pub(crate) fn tokens(self, cell: &[u8]) -> Result<u32, String> {
        match digits(cell) {
            Some(count) if count <= MAX_TOKENS.into() => Ok(count as u32),
            _ => self.unusual_tokens(cell),
        }
    }

    fn unusual_tokens(self, cell: &[u8]) -> Result<u32, String> {
        match scaled(&self.plain(cell, true)?, 0) {
            Some((count, true)) if count <= MAX_TOKENS.into() => Ok(count as u32),
            _ => Err(format!(
                "{} is not a whole number from 0 to {MAX_TOKENS}",
                quote(cell)
            )),
        }
    }

    /// A total over many requests.
    pub(crate) fn sum(self, cell: &[u8]) -> Result<u64, String> {
        match scaled(&self.plain(cell, true)?, 0) {
            Some((sum, true)) => Ok(sum),
            _ => Err(format!("{} is not a whole number from 0 up", quote(cell))),
        }
    }

    /// A time or a duration in `unit`.
    #[inline]
    pub(crate) fn nanos(self, cell: &[u8], unit: TimeUnit) -> Result<Nanos, String> {
        let marks: &[u8] = if self == Self::POINT { b"." } else { b"" };
        match leading_decimal(cell, marks, unit as usize) {
            Some((nanos, length)) if length == cell.len() => Ok(Nanos(nanos)),
            _ => self.unusual_nanos(cell, unit),
        }
    }

    fn unusual_nanos(self, cell: &[u8], unit: TimeUnit) -> Result<Nanos, String> {
        match scaled(&self.plain(cell, false)?, unit as i32) {
            Some((nanos, _)) => Ok(Nanos(nanos)),
            None if cell.starts_with(b"-") => Err(format!("{} is negative", quote(cell))),
            None => Err(format!(
                "{} is not a time that can be read: if it is in another unit, give \
                 --trace-time-unit",
                quote(cell)
            )),
        }
    }
}

/// `text` in plain spelling, if it is a number with the decimal mark `mark`.
fn respell(text: &str, mark: char) -> Option<String> {
    let (number, exponent) = text.split_at(text.find(['e', 'E']).unwrap_or(text.len()));
    let (whole, fraction) = number.split_once(mark).unwrap_or((number, ""));
    let (sign, whole) = whole.split_at(usize::from(whole.starts_with(['-', '+'])));
    let groups: Vec<&str> = whole
        .split(['.', ',', ' ', '\'', '’', '\u{a0}', '\u{202f}'])
        .collect();
    let grouped = (1..=3).contains(&groups[0].len())
        && !groups[0].starts_with('0')
        && groups[1..].iter().all(|group| group.len() == 3);
    let point = if fraction.is_empty() { "" } else { "." };
    let plain = format!("{sign}{}{point}{fraction}{exponent}", groups.concat());
    let is_digits = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
    let is_numeric = groups.iter().all(|group| is_digits(group)) && is_digits(fraction);
    let is_valid = (groups.len() == 1 || grouped) && is_numeric && plain.parse::<f64>().is_ok();
    is_valid.then_some(plain)
}
