//! The options of a Python policy, each of its default's type.

use dryserve::policies::{Setup, SetupError, Switch, ValueType};
use pyo3::prelude::*;

#[derive(Clone, FromPyObject, IntoPyObject)]
pub enum OptionValue {
    Switch(bool),
    Integer(i64),
    Number(f64),
    Text(String),
}

pub type Options = Vec<(&'static str, OptionValue)>;

pub fn defaults(pairs: &Bound<'_, PyAny>) -> PyResult<Options> {
    let pairs: Vec<(String, OptionValue)> = pairs.extract()?;
    Ok(pairs
        .into_iter()
        .map(|(key, default)| (super::leak(&key), default))
        .collect())
}

/// Declares each option, and returns the values that they settle on.
pub fn declare(defaults: &Options, setup: &mut Setup<'_>) -> Result<Options, SetupError> {
    let settle = |(key, default): &(&'static str, OptionValue)| {
        Ok((
            *key,
            setup.get(
                key,
                default.clone(),
                default.clone(),
                "An argument of the class",
            )?,
        ))
    };
    defaults.iter().map(settle).collect()
}

impl ValueType for OptionValue {
    type Value = Self;

    fn parse(&self, text: &str) -> Option<Self> {
        match self {
            Self::Switch(_) => Switch.parse(text).map(Self::Switch),
            Self::Integer(_) => (i64::MIN..=i64::MAX).parse(text).map(Self::Integer),
            Self::Number(_) => (f64::NEG_INFINITY..=f64::INFINITY)
                .parse(text)
                .map(Self::Number),
            Self::Text(_) => Some(Self::Text(text.to_owned())),
        }
    }

    fn show(&self, value: &Self) -> String {
        match value {
            Self::Switch(on) => on.to_string(),
            Self::Integer(number) => number.to_string(),
            Self::Number(number) => number.to_string(),
            Self::Text(text) => text.clone(),
        }
    }

    fn expected(&self) -> String {
        match self {
            Self::Switch(_) => Switch.expected(),
            Self::Integer(_) => "a whole number, like its default".to_owned(),
            Self::Number(_) => "a number".to_owned(),
            Self::Text(_) => "text".to_owned(),
        }
    }
}
