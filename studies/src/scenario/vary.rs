//! The value of `--vary`.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use dryserve_settings::key_for;

/// The most values on an axis, points in a grid, and runs in a sweep.
pub(crate) const MAX_POINTS: usize = 100_000;

/// A setting and the values to try, written `KEY=V1,V2,...`.
///
/// A value may be a range with both its ends: `1:4` counts, `0:1:0.25` steps, and `1:64:x2` doubles.
/// A value with a comma goes in double quotes.
///
/// ```
/// let vary: dryserve_studies::sweep::Vary = "max-num-seqs=8:32:x2,100".parse()?;
/// assert_eq!((&*vary.key, vary.values), ("max_num_seqs", ["8", "16", "32", "100"].map(String::from).into()));
/// # Ok::<(), String>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Vary {
    /// A flag of a scenario, an option of every policy, or `POLICY.OPTION` for that of one.
    pub key: String,
    /// As they were written, with ranges spelled out. Tables and plots are labelled with them.
    pub values: Vec<String>,
}

impl FromStr for Vary {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let form = "write it as KEY=V1,V2,..., such as request_rate=2,4,8 or replicas=1:4";
        let (key, list) = text.split_once('=').ok_or(form)?;
        let key = key_for(key);
        let list = list.trim().trim_start_matches('[').trim_end_matches(']');
        let mut values = Vec::new();
        for item in split_items(list) {
            match range(item)? {
                Some(steps) => values.extend(steps),
                None => values.push(item.to_owned()),
            }
            if values.len() > MAX_POINTS {
                return Err(format!("it has more than {MAX_POINTS} values"));
            }
        }
        let mut seen = BTreeSet::new();
        values.retain(|value| seen.insert(value.clone()));
        if key.is_empty() || values.is_empty() {
            return Err(form.into());
        }
        Ok(Self { key, values })
    }
}

/// Splits at each comma that is not inside a pair of double quotes, and drops those quotes.
fn split_items(list: &str) -> Vec<&str> {
    let mut items = Vec::new();
    let mut rest = list.trim_start();
    while !rest.is_empty() {
        let quoted = rest.strip_prefix('"').and_then(|text| text.split_once('"'));
        let (item, after) = quoted.or(rest.split_once(',')).unwrap_or((rest, ""));
        if !item.trim().is_empty() {
            items.push(item.trim());
        }
        rest = after.trim_start();
    }
    items
}

/// The values of a range, or `None` if `item` is a plain value.
fn range(item: &str) -> Result<Option<Vec<String>>, String> {
    let mut parts = item.splitn(3, ':');
    let Some(first) = parts.next().and_then(finite_number) else {
        return Ok(None);
    };
    let Some(last) = parts.next().and_then(finite_number) else {
        return Ok(None);
    };
    let stride = parts.next().unwrap_or("1").trim();
    let no_range = || {
        format!(
            "`{item}` is no range; write FIRST:LAST, FIRST:LAST:STEP or FIRST:LAST:xFACTOR, rising"
        )
    };
    let mut factor = 1.0;
    let mut step = 0.0;
    match stride.strip_prefix('x') {
        Some(text) => factor = finite_number(text).ok_or_else(no_range)?,
        None => step = finite_number(stride).ok_or_else(no_range)?,
    }
    let rises = step > 0.0 || (factor > 1.0 && first > 0.0);
    if !rises || first > last {
        return Err(no_range());
    }

    let mut values = Vec::new();
    let mut exact = first;
    while values.len() <= MAX_POINTS {
        // Twelve digits hide the error that the steps gather.
        let rounded: f64 = format!("{exact:.11e}").parse().unwrap_or(exact);
        if rounded > last {
            break;
        }
        values.push(rounded.to_string());
        exact = exact * factor + step;
    }
    Ok(Some(values))
}

fn finite_number(text: &str) -> Option<f64> {
    let number: f64 = text.trim().parse().ok()?;
    number.is_finite().then_some(number)
}

impl fmt::Display for Vary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut items = Vec::new();
        for value in &self.values {
            if value.contains(',') {
                items.push(format!("\"{value}\""));
            } else {
                items.push(value.clone());
            }
        }
        write!(f, "{}={}", self.key, items.join(","))
    }
}

dryserve_settings::text_setting!(Vary);
