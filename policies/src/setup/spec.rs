//! A policy's name with its options, as `--policy` takes them.

use std::fmt;
use std::str::FromStr;

/// `NAME` or `NAME:key=value,key=value`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PolicySpec {
    /// As registered, in any letter case.
    pub name: String,
    /// Keys and values, in the order given. Keys are in lower case, with underscores.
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
        let key = normalize_key(key);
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
        let mut spec = Self::new(name.trim());
        for option in options.split(',') {
            if option.trim().is_empty() {
                continue;
            }
            let Some((key, value)) = option.split_once('=') else {
                return Err(format!("write the option `{option}` as key=value"));
            };
            if spec.option(&normalize_key(key)).is_some() {
                return Err(format!("the option `{key}` is given twice"));
            }
            spec = spec.with(key, value.trim());
        }
        Ok(spec)
    }
}

/// Lets a key be written as the engine's flag: `--max-num-seqs` is `max_num_seqs`.
fn normalize_key(key: &str) -> String {
    let name = key.trim().trim_start_matches("--");
    name.to_lowercase().replace('-', "_")
}

impl fmt::Display for PolicySpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        let mut separator = ':';
        for (key, value) in &self.options {
            write!(f, "{separator}{key}={value}")?;
            separator = ',';
        }
        Ok(())
    }
}

dryserve_settings::text_setting!(PolicySpec);
