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

/// An argument of the class's `__init__`, with its default or with the value that it settled on.
#[derive(Clone)]
pub struct ClassOption {
    pub key: &'static str,
    pub value: OptionValue,
}

/// The registry's text lives for ever, so a call leaks a few names.
pub fn leak(text: &str) -> &'static str {
    text.to_owned().leak()
}

/// Reads a list of names with their defaults.
pub fn defaults(pairs: &Bound<'_, PyAny>) -> PyResult<Vec<ClassOption>> {
    let mut options = Vec::new();
    for (key, value) in pairs.extract::<Vec<(String, OptionValue)>>()? {
        let key = leak(&key);
        options.push(ClassOption { key, value });
    }
    Ok(options)
}

/// Declares each option, and returns the values that they settle on.
pub fn declare(
    defaults: &[ClassOption],
    setup: &mut Setup<'_>,
) -> Result<Vec<ClassOption>, SetupError> {
    let mut settled = Vec::new();
    for ClassOption { key, value } in defaults {
        // The default also stands for the option's type.
        let value = setup.get(
            key,
            value.clone(),
            value.clone(),
            "An argument of the class",
        )?;
        settled.push(ClassOption { key, value });
    }
    Ok(settled)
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
