//! The kinds of value that an option can take.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

/// Reads and writes the values of an option: a range of numbers, a [`Switch`], or named choices.
pub trait Kind {
    /// The value.
    type Value;

    /// The value that `text` spells, if it is allowed.
    fn parse(&self, text: &str) -> Option<Self::Value>;

    /// How `value` is spelled.
    fn show(&self, value: &Self::Value) -> String;

    /// The allowed values, in words.
    fn expected(&self) -> String;
}

impl<T: FromStr + Display + PartialOrd> Kind for RangeInclusive<T> {
    type Value = T;

    fn parse(&self, text: &str) -> Option<T> {
        text.replace('_', "")
            .parse()
            .ok()
            .filter(|value| self.contains(value))
    }

    fn show(&self, value: &T) -> String {
        value.to_string()
    }

    fn expected(&self) -> String {
        format!("from {} to {}", self.start(), self.end())
    }
}

/// True or false.
#[derive(Debug, Clone, Copy)]
pub struct Switch;

impl Kind for Switch {
    type Value = bool;

    fn parse(&self, text: &str) -> Option<bool> {
        [
            ("true", true),
            ("false", false),
            ("1", true),
            ("0", false),
            ("on", true),
            ("off", false),
        ]
        .parse(text)
    }

    fn show(&self, value: &bool) -> String {
        value.to_string()
    }

    fn expected(&self) -> String {
        "true or false".to_owned()
    }
}

impl<T: Copy + PartialEq, const N: usize> Kind for [(&str, T); N] {
    type Value = T;

    fn parse(&self, text: &str) -> Option<T> {
        let plain = |text: &str| text.to_lowercase().replace('-', "_");
        self.iter()
            .find(|(name, _)| plain(name) == plain(text))
            .map(|&(_, value)| value)
    }

    fn show(&self, value: &T) -> String {
        self.iter()
            .find(|(_, other)| other == value)
            .map_or("", |(name, _)| name)
            .to_owned()
    }

    fn expected(&self) -> String {
        let names: Vec<_> = self.iter().map(|(name, _)| *name).collect();
        format!("one of {}", names.join(", "))
    }
}

/// An option that may also be `none`.
impl<K: Kind> Kind for Option<K> {
    type Value = Option<K::Value>;

    fn parse(&self, text: &str) -> Option<Self::Value> {
        let is_none = text.eq_ignore_ascii_case("none") || text.eq_ignore_ascii_case("null");
        if is_none {
            Some(None)
        } else {
            self.as_ref()?.parse(text).map(Some)
        }
    }

    fn show(&self, value: &Self::Value) -> String {
        self.as_ref()
            .zip(value.as_ref())
            .map_or("none".to_owned(), |(kind, value)| kind.show(value))
    }

    fn expected(&self) -> String {
        self.as_ref().map_or("none".to_owned(), |kind| {
            format!("{}, or none", kind.expected())
        })
    }
}
