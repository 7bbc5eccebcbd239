//! The value of `--vary`, and the grid that several make.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use dryserve_policies::{PolicySpec, SetupError};
use dryserve_sim::UnknownName;
use serde_json::Value;

use crate::{Error, Scenario};

/// The most points in a grid.
pub(crate) const MAX_POINTS: usize = 100_000;

/// A setting and the values to try, written `KEY=V1,V2,...`.
///
/// A value may be a range with both its ends: `1:4` counts, `0:1:0.25` steps, and `1:64:x2` doubles.
///
/// ```
/// let vary: dryserve::sweep::Vary = "max-num-seqs=8:32:x2,100".parse()?;
/// assert_eq!((&*vary.key, vary.values), ("max_num_seqs", ["8", "16", "32", "100"].map(String::from).into()));
/// # Ok::<(), String>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Vary {
    /// A flag of a scenario, an option of every policy, or `POLICY.OPTION` for that of one.
    pub key: String,
    /// Its values.
    pub values: Vec<String>,
}

impl FromStr for Vary {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let form = "write it as KEY=V1,V2,..., such as request_rate=2,4,8 or replicas=1:4";
        let (key, list) = text.split_once('=').ok_or(form)?;
        let key = key
            .trim()
            .trim_start_matches('-')
            .to_lowercase()
            .replace('-', "_");
        let items = list
            .trim()
            .trim_start_matches('[')
            .trim_end_matches(']')
            .split(',');
        let mut values = Vec::new();
        for item in items
            .map(|item| item.trim().trim_matches('"'))
            .filter(|item| !item.is_empty())
        {
            values.extend(range(item)?.unwrap_or_else(|| vec![item.to_owned()]));
            if values.len() > MAX_POINTS {
                return Err(format!("it has more than {MAX_POINTS} values"));
            }
        }
        let mut seen = BTreeSet::new();
        values.retain(|value| seen.insert(value.clone()));
        if key.is_empty() || values.is_empty() {
            Err(form.into())
        } else {
            Ok(Self { key, values })
        }
    }
}

/// The values of a range, or `None` if `item` is a plain value.
fn range(item: &str) -> Result<Option<Vec<String>>, String> {
    let number = |text: &str| {
        text.trim()
            .parse::<f64>()
            .ok()
            .filter(|number| number.is_finite())
    };
    let parts: Vec<_> = item.splitn(3, ':').collect();
    let (Some(first), Some(last)) = (number(parts[0]), parts.get(1).and_then(|end| number(end)))
    else {
        return Ok(None);
    };
    let step = parts.get(2).map_or("1", |step| step.trim());
    let next = match step.strip_prefix('x') {
        Some(factor) => number(factor)
            .filter(|&f| f > 1.0 && first > 0.0)
            .map(|f| (f, 0.0)),
        None => number(step)
            .filter(|&step| step > 0.0)
            .map(|step| (1.0, step)),
    };
    let Some((factor, step)) = next.filter(|_| first <= last) else {
        return Err(format!(
            "`{item}` is no range; write FIRST:LAST, FIRST:LAST:STEP or FIRST:LAST:xFACTOR, rising"
        ));
    };
    // Twelve digits hide the error that the steps gather.
    let values = std::iter::successors(Some(first), |value| Some(value * factor + step))
        .map(|value| format!("{value:.11e}").parse().unwrap_or(value));
    let values = values
        .take_while(|&value| value <= last)
        .take(MAX_POINTS + 1);
    Ok(Some(values.map(|value| value.to_string()).collect()))
}

impl fmt::Display for Vary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.key, self.values.join(","))
    }
}

dryserve_settings::text_setting!(Vary);

impl Vary {
    /// `scenario`, which has one policy, with this setting at `value`. `None` if the setting is
    /// another policy's.
    fn apply(&self, scenario: &Scenario, value: &str) -> Result<Option<Scenario>, Error> {
        let (key, policy) = (&*self.key, &scenario.policy[0]);
        let option = match key.split_once('.') {
            Some((name, option)) if policy.name.eq_ignore_ascii_case(name) => option,
            Some(_) => return Ok(None),
            None => match scenario.with(key, value) {
                Err(Error::Unknown(_)) => key,
                Err(error) => return Err(Error::Input(format!("--vary {key}: {error}"))),
                Ok(_) if policy.option(key).is_some() => {
                    return Err(Error::Input(format!(
                        "`{policy}` sets {key} itself, so varying it would do nothing; leave it out there"
                    )));
                }
                Ok(scenario) => return Ok(Some(scenario)),
            },
        };
        Ok(Some(Scenario {
            policy: vec![policy.clone().with(option, value)],
            ..scenario.clone()
        }))
    }
}

/// One point of a grid.
#[derive(Debug, Clone)]
pub(crate) struct Point {
    /// The policy, without the options that vary.
    pub policy: String,
    /// Its value on each axis, unless that axis is another policy's.
    pub values: Vec<Option<String>>,
    pub scenario: Scenario,
}

/// Takes a `--vary policy=...` out of `axes`, and gives the policies to try.
pub(crate) fn policies(
    scenario: &Scenario,
    axes: &mut Vec<Vary>,
    default: &[&str],
) -> Result<Vec<PolicySpec>, Error> {
    let mut policies = scenario.policy.clone();
    let varied: Vec<_> = axes.extract_if(.., |axis| axis.key == "policy").collect();
    let mut names: Vec<_> = varied
        .iter()
        .flat_map(|axis| &axis.values)
        .map(|name| &**name)
        .collect();
    if names.is_empty() && policies.is_empty() {
        names = default.to_vec();
    }
    for name in names {
        policies.push(name.parse().map_err(Error::Input)?);
    }
    Ok(policies)
}

/// Every combination of the scenario's policies and the values of `axes`. The last axis moves fastest.
pub(crate) fn grid(scenario: &Scenario, axes: &[Vary]) -> Result<Vec<Point>, Error> {
    let size = axes.iter().fold(scenario.policy.len(), |n, axis| {
        n.saturating_mul(axis.values.len())
    });
    if size > MAX_POINTS {
        return Err(Error::Input(format!(
            "the grid has over {MAX_POINTS} points; vary less at once"
        )));
    }
    let start = |policy: &PolicySpec| Point {
        policy: policy.to_string(),
        values: Vec::new(),
        scenario: Scenario {
            policy: vec![policy.clone()],
            ..scenario.clone()
        },
    };
    let mut points: Vec<_> = scenario.policy.iter().map(start).collect();
    for (index, axis) in axes.iter().enumerate() {
        if axes[..index].iter().any(|earlier| earlier.key == axis.key) {
            return Err(Error::Input(format!(
                "--vary {} is given twice; join its values",
                axis.key
            )));
        }
        let mut next = Vec::new();
        for point in &points {
            for value in &axis.values {
                let varied = axis.apply(&point.scenario, value)?;
                let applies = varied.is_some();
                let values = [&point.values[..], &[applies.then(|| value.clone())]].concat();
                let scenario = varied.unwrap_or_else(|| point.scenario.clone());
                next.push(Point {
                    policy: point.policy.clone(),
                    values,
                    scenario,
                });
                if !applies {
                    break;
                }
            }
        }
        if next.iter().all(|point| point.values[index].is_none()) {
            return Err(Error::Input(format!(
                "--vary {} names no --policy that is given",
                axis.key
            )));
        }
        points = next;
    }
    Ok(points)
}

/// A value as JSON: a number or a switch where it reads as one.
pub(crate) fn typed(value: &str) -> Value {
    let parsed = serde_json::from_str::<Value>(value).ok();
    parsed
        .filter(|value| value.is_number() || value.is_boolean())
        .unwrap_or_else(|| value.into())
}

/// A key that is no flag is taken for a policy's option. If it is not that either, this makes the
/// error list both.
pub(crate) fn with_flags(error: Error, axes: &[Vary]) -> Error {
    let Error::Policy(SetupError::Unknown(option)) = &error else {
        return error;
    };
    match Scenario::default().with(&option.name, "") {
        Err(Error::Unknown(flag)) if axes.iter().any(|axis| axis.key == option.name) => {
            let known: BTreeSet<_> = flag.known.iter().chain(&option.known).collect();
            UnknownName::new(&format!("flag or {}", option.kind), &option.name, known).into()
        }
        _ => error,
    }
}
