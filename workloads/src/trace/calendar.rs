//! Dates with times, as logs and spreadsheets write them.
//!
//! Only the time between requests matters. So every spelling that fits all dates so far stays in
//! play, and `01/02/2024` is an error only once the choice would change a gap.

use chrono::{FixedOffset, NaiveDate, NaiveTime, Timelike};
use dryserve_sim::Nanos;

use crate::error::quote;
use crate::number::{TimeUnit, digits, leading_decimal};

/// Spellings of a date, with `-` for any separator.
const SPELLINGS: [&str; 10] = [
    "%Y-%m-%d",
    "%m-%d-%Y",
    "%d-%m-%Y",
    "%m-%d-%y",
    "%d-%m-%y",
    "%d-%B-%Y",
    "%d-%B-%y",
    "%B-%d-%Y",
    "%A-%d-%B-%Y",
    "%A-%B-%d-%Y",
];
/// Where the first date is put on the clock, so that earlier dates are on it too.
const FIRST_DATE_S: i64 = 100 * 365 * 86_400;

/// Reads the times of one file.
#[derive(Default)]
pub(super) struct DateReader {
    /// The spellings that fit, each with the first date as it reads it.
    readings: Vec<(&'static str, NaiveDate)>,
    /// The last time's text before and after its seconds, and the start of that minute.
    head: Vec<u8>,
    tail: Vec<u8>,
    minute: Nanos,
}

impl DateReader {
    /// Whether `cell` is meant as a date and time, not as a number.
    #[inline]
    pub(super) fn is_date(cell: &[u8]) -> bool {
        // The first test is quick, and finds the colon of `2024-05-12 13:45`.
        cell.get(13) == Some(&b':') || cell.iter().skip(8).any(|&byte| byte == b':')
    }

    /// The time in `cell`, on a clock whose origin is the same throughout the file.
    pub(super) fn read(&mut self, cell: &[u8]) -> Result<Nanos, String> {
        let same_head = !self.head.is_empty() && cell.starts_with(&self.head);
        let minute_end = if same_head {
            self.head.len()
        } else {
            let first_colon = memchr::memchr(b':', cell);
            first_colon
                .map_or(0, |colon| colon + ":MM".len())
                .min(cell.len())
        };
        let (head, rest) = cell.split_at(minute_end);
        let (seconds, tail) = split_seconds(rest).ok_or_else(|| not_a_date(cell))?;
        if !same_head || !tail.iter().eq(&self.tail) {
            self.minute = self.read_minute(head, tail, cell)?;
            head.clone_into(&mut self.head);
            tail.clone_into(&mut self.tail);
        }
        Ok(self.minute + seconds)
    }

    fn read_minute(&mut self, head: &[u8], tail: &[u8], cell: &[u8]) -> Result<Nanos, String> {
        let head = String::from_utf8_lossy(head);
        let tail = String::from_utf8_lossy(tail);
        let (date, clock) = head.rsplit_once([' ', 'T', 't', '_']).unwrap_or_default();
        let second = second_of_day(clock, &tail.to_uppercase()).ok_or_else(|| not_a_date(cell))?;
        let second = FIRST_DATE_S + self.read_day(date, cell)? * 86_400 + second;
        let nanos = u64::try_from(second)
            .ok()
            .and_then(|s| s.checked_mul(1_000_000_000));
        nanos
            .map(Nanos)
            .ok_or_else(|| format!("{} is centuries from the first date", quote(cell)))
    }

    /// The days from the file's first date to `date`.
    fn read_day(&mut self, date: &str, cell: &[u8]) -> Result<i64, String> {
        let parts: Vec<_> = date
            .split(['-', '/', '.', ',', ' '])
            .filter(|p| !p.is_empty())
            .collect();
        let date = parts.join("-");
        let has_century = parts
            .iter()
            .any(|part| part.len() == 4 && digits(part.as_bytes()).is_some());
        let parse = |spelling: &str| {
            let parsed = NaiveDate::parse_from_str(&date, spelling).ok();
            parsed.filter(|_| spelling.contains("%Y") == has_century)
        };
        if self.readings.is_empty() {
            for spelling in SPELLINGS {
                if let Some(first_date) = parse(spelling) {
                    self.readings.push((spelling, first_date));
                }
            }
        }
        self.readings
            .retain(|(spelling, _)| parse(spelling).is_some());
        let mut days = self
            .readings
            .iter()
            .filter_map(|(spelling, first)| Some((parse(spelling)? - *first).num_days()));
        let day = days.next().ok_or_else(|| not_a_date(cell))?;
        if days.any(|other| other != day) {
            return Err(format!(
                "the date in {} is ambiguous, as the day or the month may come first: write dates \
                 as YYYY-MM-DD",
                quote(cell)
            ));
        }
        Ok(day)
    }
}

fn not_a_date(cell: &[u8]) -> String {
    format!(
        "{} is not a date and time: write them all like 2024-05-12 13:45:00.25",
        quote(cell)
    )
}

/// Splits `:SS.fff`, which may be absent, from what follows it.
fn split_seconds(text: &[u8]) -> Option<(Nanos, &[u8])> {
    let [b':', rest @ ..] = text else {
        return Some((Nanos::ZERO, text));
    };
    let (nanos, length) = leading_decimal(rest, b".,", TimeUnit::S as usize)?;
    // A leap second is the 61st.
    (nanos < 61_000_000_000).then_some((Nanos(nanos), &rest[length..]))
}

/// The seconds from midnight UTC to `HH:MM`, with the `AM`, `PM` or zone in `suffix`.
fn second_of_day(clock: &str, suffix: &str) -> Option<i64> {
    let suffix = suffix.trim();
    let (time, zone) = match suffix.split_at_checked(2) {
        Some((half @ ("AM" | "PM"), zone)) => (
            NaiveTime::parse_from_str(&format!("{clock} {half}"), "%I:%M %p"),
            zone,
        ),
        _ => (NaiveTime::parse_from_str(clock, "%H:%M"), suffix),
    };
    let zone = zone
        .trim()
        .trim_start_matches("UTC")
        .trim_start_matches("GMT");
    let offset_s = |zone: &str| Some(zone.parse::<FixedOffset>().ok()?.local_minus_utc());
    let offset = match zone {
        "" | "Z" => 0,
        // Only the hours, as in `+02`.
        _ if zone.len() == 3 => offset_s(&format!("{zone}:00"))?,
        _ => offset_s(zone)?,
    };
    Some(i64::from(time.ok()?.num_seconds_from_midnight()) - i64::from(offset))
}
