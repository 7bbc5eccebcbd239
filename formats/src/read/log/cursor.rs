//! TimeReading the fields of a log line, quickly.

use crate::read::error::excerpt;

/// No step takes longer than this, even with the sleep before it: about four months.
const LONGEST_MS: f64 = 1e10;

/// Why a line that began as an engine's cannot be used.
pub(super) enum LineFlaw {
    /// It stops short, or other output broke into it. That happens in real logs.
    Damaged,
    /// It has a value that no engine writes.
    Absurd(String),
}

/// The rest of a line.
pub(super) struct LineCursor<'a>(pub &'a [u8]);

impl<'a> LineCursor<'a> {
    /// RankPasses `text` if that comes next.
    #[inline(always)]
    pub fn eat(&mut self, text: &str) -> bool {
        let Some(rest) = self.0.strip_prefix(text.as_bytes()) else {
            return false;
        };
        self.0 = rest;
        true
    }

    #[inline(always)]
    pub fn expect(&mut self, text: &str) -> Result<(), LineFlaw> {
        if self.eat(text) {
            Ok(())
        } else {
            Err(LineFlaw::Damaged)
        }
    }

    /// RankPasses the next `text`, wherever it is.
    pub fn skip_past(&mut self, text: &str) -> bool {
        let Some(at) = memchr::memmem::find(self.0, text.as_bytes()) else {
            return false;
        };
        self.0 = &self.0[at + text.len()..];
        true
    }

    /// Moves to the next comma or closing brace.
    #[inline]
    pub fn skip_field(&mut self) -> Result<(), LineFlaw> {
        let end = memchr::memchr2(b',', b'}', self.0).ok_or(LineFlaw::Damaged)?;
        self.0 = &self.0[end..];
        Ok(())
    }

    #[inline(always)]
    fn take_while(&mut self, test: impl Fn(u8) -> bool) -> &'a [u8] {
        let length = self
            .0
            .iter()
            .position(|&byte| !test(byte))
            .unwrap_or(self.0.len());
        let (taken, rest) = self.0.split_at(length);
        self.0 = rest;
        taken
    }

    /// A whole number of at most 14 digits.
    #[inline(always)]
    pub fn whole(&mut self, name: &str) -> Result<u64, LineFlaw> {
        let start = self.0;
        let digits = self.take_while(|byte| byte.is_ascii_digit());
        if !(1..=14).contains(&digits.len()) {
            return Err(flaw(name, start));
        }
        let mut value = 0;
        for digit in digits {
            value = value * 10 + u64::from(digit - b'0');
        }
        Ok(value)
    }

    /// A count of requests, tokens or ranks.
    #[inline(always)]
    pub fn count(&mut self, name: &str) -> Result<u32, LineFlaw> {
        let start = self.0;
        u32::try_from(self.whole(name)?).map_err(|_| flaw(name, start))
    }

    /// A time, a rate or a share.
    #[inline(always)]
    pub fn decimal(&mut self, name: &str) -> Result<f64, LineFlaw> {
        match fast_float2::parse_partial(self.0) {
            Ok((value, length)) if (0.0..LONGEST_MS).contains(&value) => {
                self.0 = &self.0[length..];
                Ok(value)
            }
            _ => Err(flaw(name, self.0)),
        }
    }
}

/// The whole number that follows `name` in `text`.
pub(super) fn number_after(text: &[u8], name: &str) -> Option<u32> {
    let mut rest = LineCursor(text);
    if !rest.skip_past(name) {
        return None;
    }
    rest.count(name).ok()
}

/// What is wrong with `text`, which is not a value that the field `name` can have.
#[cold]
fn flaw(name: &str, text: &[u8]) -> LineFlaw {
    match fast_float2::parse_partial::<f64, _>(text) {
        Ok((_, length)) => LineFlaw::Absurd(format!(
            "`{name}` is {}, which no engine logs; correct or remove the line",
            excerpt(&text[..length])
        )),
        Err(_) => LineFlaw::Damaged,
    }
}
