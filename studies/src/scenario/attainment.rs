//! The share of a class's requests that must meet its targets.

use std::fmt;
use std::str::FromStr;

use dryserve_sim::{Class, UnknownName};

use crate::Error;
use crate::error::require;

/// The value of `--attainment`.
#[derive(Debug, Clone, PartialEq)]
pub struct Attainment {
    /// The class, or `None` for all.
    pub class: Option<String>,
    /// The share of its requests, from 0 to 1. With 0, goodput is only measured.
    pub share: f64,
}

impl Attainment {
    /// Refuses a class that does not exist, or that has no limits to attain.
    pub(crate) fn check(&self, classes: &[Class]) -> Result<(), Error> {
        let is_named = |class: &&Class| self.class.as_ref().is_none_or(|name| *name == class.name);
        let named: Vec<&Class> = classes.iter().filter(is_named).collect();
        if let (Some(name), []) = (&self.class, &named[..]) {
            let known = classes.iter().map(|class| &class.name);
            return Err(UnknownName::new("class", name, known).into());
        }
        require(
            named.iter().any(|class| class.has_targets()),
            "--attainment needs a class with targets, such as --class name=chat,ttft_ms=500,tpot_ms=50",
        )
    }
}

/// Reads a share from 0 to 1, written as `0.95` or `95%`.
pub(crate) fn parse_share(text: &str) -> Result<f64, String> {
    let text = text.trim();
    let share = match text.strip_suffix('%') {
        Some(percent) => percent.trim().parse::<f64>().map(|percent| percent / 100.0),
        None => text.parse(),
    };
    match share {
        Ok(share) if (0.0..=1.0).contains(&share) => Ok(share),
        _ => Err(format!(
            "`{text}` is not a share from 0 to 1; write it as 0.95 or 95%"
        )),
    }
}

impl FromStr for Attainment {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(match text.rsplit_once('=') {
            Some((class, share)) => Self {
                class: Some(class.trim().to_owned()),
                share: parse_share(share)?,
            },
            None => Self {
                class: None,
                share: parse_share(text)?,
            },
        })
    }
}

impl fmt::Display for Attainment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(class) = &self.class {
            write!(f, "{class}=")?;
        }
        write!(f, "{}", self.share)
    }
}

dryserve_settings::text_setting!(Attainment);
