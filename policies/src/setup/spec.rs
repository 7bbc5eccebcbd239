//! A policy's name with its options, as `--policy` takes them.

use std::fmt;
use std::str::FromStr;

/// `NAME` or `NAME:key=value,key=value`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PolicySpec {
    /// The policy.
    pub name: String,
    /// Its options. Keys are in lower case, with underscores.
    pub options: Vec<(String, String)>,
}

impl PolicySpec {
    /// The policy with its defaults.
    pub fn new(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            options: Vec::new(),
        }
    }

    /// Sets an option, in place of any earlier value.
    pub fn with(mut self, key: &str, value: impl ToString) -> Self {
        let key = key
            .trim()
            .trim_start_matches("--")
            .to_lowercase()
            .replace('-', "_");
        self.options.retain(|(other, _)| *other != key);
        self.options.push((key, value.to_string()));
        self
    }

    /// The value given for an option.
    pub fn option(&self, key: &str) -> Option<&str> {
        self.options
            .iter()
            .find(|(other, _)| other == key)
            .map(|(_, value)| value.as_str())
    }
}

impl FromStr for PolicySpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, options) = text.split_once(':').unwrap_or((text, ""));
        let mut options = options
            .split(',')
            .filter(|option| !option.trim().is_empty());
        options.try_fold(Self::new(name.trim()), |spec, option| {
            let (key, value) = option
                .split_once('=')
                .ok_or(format!("write the option `{option}` as key=value"))?;
            let count = spec.options.len();
            Some(spec.with(key, value.trim()))
                .filter(|spec| spec.options.len() > count)
                .ok_or(format!("the option `{key}` is given twice"))
        })
    }
}

impl fmt::Display for PolicySpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        let separators = std::iter::once(':').chain(std::iter::repeat(','));
        self.options
            .iter()
            .zip(separators)
            .try_for_each(|((key, value), separator)| write!(f, "{separator}{key}={value}"))
    }
}

dryserve_settings::text_setting!(PolicySpec);
