//! The types of value that an option can take.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

/// Reads and writes the values of an option: a range of numbers, a [`Switch`], or named choices.
pub trait ValueType {
    /// What the policy's code receives.
    type Value;

    /// The value that `text` spells, if it is allowed.
    fn parse(&self, text: &str) -> Option<Self::Value>;

    /// The text that `parse` reads back as `value`.
    fn show(&self, value: &Self::Value) -> String;

    /// The allowed values, in words that follow "must be".
    fn expected(&self) -> String;
}

/// A number, which may be written with underscores.
impl<T: FromStr + Display + PartialOrd> ValueType for RangeInclusive<T> {
    type Value = T;

    fn parse(&self, text: &str) -> Option<T> {
        let value = text.replace('_', "").parse().ok()?;
        self.contains(&value).then_some(value)
    }

    fn show(&self, value: &T) -> String {
        value.to_string()
    }

    fn expected(&self) -> String {
        format!("from {} to {}", self.start(), self.end())
    }
}

/// True or false, which may also be written as 1 or 0, and on or off.
#[derive(Debug, Clone, Copy)]
pub struct Switch;

impl ValueType for Switch {
    type Value = bool;

    fn parse(&self, text: &str) -> Option<bool> {
        match text.to_lowercase().as_str() {
            "true" | "1" | "on" => Some(true),
            "false" | "0" | "off" => Some(false),
            _ => None,
        }
    }

    fn show(&self, value: &bool) -> String {
        value.to_string()
    }

    fn expected(&self) -> String {
        "true or false".to_owned()
    }
}

/// Named choices. Letter case does not matter, and `-` is the same as `_`.
impl<T: Copy + PartialEq, const N: usize> ValueType for [(&str, T); N] {
    type Value = T;

    fn parse(&self, text: &str) -> Option<T> {
        let normalize = |text: &str| text.to_lowercase().replace('-', "_");
        let wanted = normalize(text);
        let (_, value) = self.iter().find(|(name, _)| normalize(name) == wanted)?;
        Some(*value)
    }

    fn show(&self, value: &T) -> String {
        let choice = self.iter().find(|(_, other)| other == value);
        choice.map_or("", |(name, _)| name).to_owned()
    }

    fn expected(&self) -> String {
        let names: Vec<_> = self.iter().map(|(name, _)| *name).collect();
        format!("one of {}", names.join(", "))
    }
}

/// A value of the inner type, or `none`.
impl<T: ValueType> ValueType for Option<T> {
    type Value = Option<T::Value>;

    fn parse(&self, text: &str) -> Option<Self::Value> {
        if text.eq_ignore_ascii_case("none") || text.eq_ignore_ascii_case("null") {
            return Some(None);
        }
        self.as_ref()?.parse(text).map(Some)
    }

    fn show(&self, value: &Self::Value) -> String {
        match (self, value) {
            (Some(inner), Some(value)) => inner.show(value),
            _ => "none".to_owned(),
        }
    }

    fn expected(&self) -> String {
        match self {
            Some(inner) => format!("{}, or none", inner.expected()),
            None => "none".to_owned(),
        }
    }
}
