//! Reading the fields of a log line, quickly.

use crate::read::excerpt;

/// No step takes longer than this, even with the sleep before it: about four months.
const LONGEST_MS: f64 = 1e10;

/// Why a line that began as an engine's cannot be used.
pub(super) enum Flaw {
    /// It stops short, or other output broke into it. That happens in real logs.
    Damaged,
    /// It has a value that no engine writes.
    Absurd(String),
}

/// The rest of a line.
pub(super) struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    /// Passes `text` if that comes next.
    #[inline(always)]
    pub fn eat(&mut self, text: &str) -> bool {
        self.0
            .strip_prefix(text.as_bytes())
            .map(|rest| self.0 = rest)
            .is_some()
    }

    #[inline(always)]
    pub fn expect(&mut self, text: &str) -> Result<(), Flaw> {
        if self.eat(text) {
            Ok(())
        } else {
            Err(Flaw::Damaged)
        }
    }

    /// Passes the next `text`, wherever it is.
    pub fn skip_past(&mut self, text: &str) -> bool {
        let found = memchr::memmem::find(self.0, text.as_bytes());
        found
            .map(|at| self.0 = &self.0[at + text.len()..])
            .is_some()
    }

    /// Moves to the next comma or closing brace.
    #[inline]
    pub fn skip_field(&mut self) -> Result<(), Flaw> {
        self.0 = &self.0[memchr::memchr2(b',', b'}', self.0).ok_or(Flaw::Damaged)?..];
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
    pub fn whole(&mut self, name: &str) -> Result<u64, Flaw> {
        let start = self.0;
        match self.take_while(|byte| byte.is_ascii_digit()) {
            digits if (1..=14).contains(&digits.len()) => Ok(digits
                .iter()
                .fold(0, |sum, digit| sum * 10 + u64::from(digit - b'0'))),
            _ => Err(flaw(name, start)),
        }
    }

    /// A count of requests, tokens or ranks.
    #[inline(always)]
    pub fn count(&mut self, name: &str) -> Result<u32, Flaw> {
        let start = self.0;
        u32::try_from(self.whole(name)?).map_err(|_| flaw(name, start))
    }

    /// A time, a rate or a share.
    #[inline(always)]
    pub fn decimal(&mut self, name: &str) -> Result<f64, Flaw> {
        match fast_float2::parse_partial(self.0) {
            Ok((value, length)) if (0.0..LONGEST_MS).contains(&value) => {
                self.0 = &self.0[length..];
                Ok(value)
            }
            _ => Err(flaw(name, self.0)),
        }
    }
}

/// What is wrong with `text`, which is not a value that the field `name` can have.
#[cold]
fn flaw(name: &str, text: &[u8]) -> Flaw {
    match fast_float2::parse_partial::<f64, _>(text) {
        Ok((_, length)) => Flaw::Absurd(format!(
            "`{name}` is {}, which no engine logs; correct or remove the line",
            excerpt(&text[..length])
        )),
        Err(_) => Flaw::Damaged,
    }
}
