//! The grid of scenarios that several `--vary` make.

use std::collections::BTreeSet;

use dryserve_policies::{PolicySpec, SetupError};
use dryserve_settings::find_setting;
use dryserve_sim::UnknownName;
use serde_json::Value;

use crate::scenario::MAX_POINTS;
pub use crate::scenario::Vary;
use crate::{Error, Scenario};

/// One point of a grid.
#[derive(Debug, Clone)]
pub(crate) struct GridPoint {
    /// The policy, without the options that vary.
    pub policy: String,
    /// Its value on each axis, unless that axis is another policy's.
    pub values: Vec<Option<String>>,
    /// It has exactly one policy.
    pub scenario: Scenario,
}

/// What an axis changes.
enum AxisTarget<'a> {
    /// A setting of the scenario, with each of the axis's values read and checked.
    Setting { key: &'a str, values: Vec<Value> },
    /// An option of the policy with this name, or of every policy.
    PolicyOption {
        policy: Option<&'a str>,
        key: &'a str,
    },
}

impl<'a> AxisTarget<'a> {
    fn of(axis: &'a Vary) -> Result<Self, Error> {
        if let Some((policy, key)) = axis.key.split_once('.') {
            let policy = Some(policy);
            return Ok(Self::PolicyOption { policy, key });
        }
        let Ok(setting) = find_setting::<Scenario>(&axis.key) else {
            let key = &axis.key;
            return Ok(Self::PolicyOption { policy: None, key });
        };
        let mut values = Vec::new();
        for text in &axis.values {
            let value = setting
                .read::<Scenario>(&text.as_str().into())
                .map_err(|problem| Error::Input(format!("--vary {}: {problem}", axis.key)))?;
            values.push(value);
        }
        let key = &setting.key;
        Ok(Self::Setting { key, values })
    }

    /// `scenario` at each of the axis's values, or `None` if the axis is another policy's.
    fn apply(&self, axis: &Vary, scenario: &Scenario) -> Result<Option<Vec<Scenario>>, Error> {
        let own_policy = &scenario.policy[0];
        let mut varied = Vec::new();
        match self {
            Self::Setting { key, values } => {
                if own_policy.option(&axis.key).is_some() {
                    return Err(Error::Input(format!(
                        "`{own_policy}` sets {} itself, so varying it would do nothing; leave it out there",
                        axis.key
                    )));
                }
                for value in values {
                    varied.push(scenario.with_checked(key, value.clone())?);
                }
            }
            Self::PolicyOption { policy, key } => {
                if policy.is_some_and(|name| !own_policy.name.eq_ignore_ascii_case(name)) {
                    return Ok(None);
                }
                for value in &axis.values {
                    varied.push(with_policy(scenario, own_policy.clone().with(key, value)));
                }
            }
        }
        Ok(Some(varied))
    }
}

/// Takes a `--vary policy=...` out of `axes`, and gives the policies to try.
pub(crate) fn policies(
    scenario: &Scenario,
    axes: &mut Vec<Vary>,
    default: &[&str],
) -> Result<Vec<PolicySpec>, Error> {
    let mut policies = scenario.policy.clone();
    for axis in axes.extract_if(.., |axis| axis.key == "policy") {
        for name in axis.values {
            policies.push(name.parse().map_err(Error::Input)?);
        }
    }
    if policies.is_empty() {
        policies.extend(default.iter().map(|name| PolicySpec::new(name)));
    }
    Ok(policies)
}

/// Every combination of the scenario's policies and the values of `axes`. The last axis moves fastest.
pub(crate) fn grid(scenario: &Scenario, axes: &[Vary]) -> Result<Vec<GridPoint>, Error> {
    let mut size = scenario.policy.len();
    for axis in axes {
        size = size.saturating_mul(axis.values.len());
    }
    if size > MAX_POINTS {
        return Err(Error::Input(format!(
            "the grid has over {MAX_POINTS} points; vary less at once"
        )));
    }

    let mut points = Vec::new();
    for policy in &scenario.policy {
        points.push(GridPoint {
            policy: policy.to_string(),
            values: Vec::new(),
            scenario: with_policy(scenario, policy.clone()),
        });
    }
    for (index, axis) in axes.iter().enumerate() {
        if axes[..index].iter().any(|earlier| earlier.key == axis.key) {
            return Err(Error::Input(format!(
                "--vary {} is given twice; join its values",
                axis.key
            )));
        }
        points = add_axis(points, axis)?;
    }
    Ok(points)
}

/// Replaces each point by one for each value of `axis`.
fn add_axis(points: Vec<GridPoint>, axis: &Vary) -> Result<Vec<GridPoint>, Error> {
    let target = AxisTarget::of(axis)?;
    let mut grid = Vec::new();
    let mut applies_to_any = false;
    for mut point in points {
        let Some(scenarios) = target.apply(axis, &point.scenario)? else {
            point.values.push(None);
            grid.push(point);
            continue;
        };
        for (value, scenario) in axis.values.iter().zip(scenarios) {
            applies_to_any = true;
            let mut values = point.values.clone();
            values.push(Some(value.clone()));
            grid.push(GridPoint {
                policy: point.policy.clone(),
                values,
                scenario,
            });
        }
    }
    if !applies_to_any {
        return Err(Error::Input(format!(
            "--vary {} names no --policy that is given",
            axis.key
        )));
    }
    Ok(grid)
}

fn with_policy(scenario: &Scenario, policy: PolicySpec) -> Scenario {
    Scenario {
        policy: vec![policy],
        ..scenario.clone()
    }
}

/// A key that is no flag is taken for a policy's option. If it is not that either, this makes the
/// error list both.
pub(crate) fn with_flags(error: Error, axes: &[Vary]) -> Error {
    let Error::Policy(SetupError::Unknown(option)) = &error else {
        return error;
    };
    match find_setting::<Scenario>(&option.name) {
        Err(flag) if axes.iter().any(|axis| axis.key == option.name) => {
            let known: BTreeSet<_> = flag.known.iter().chain(&option.known).collect();
            UnknownName::new(&format!("flag or {}", option.kind), &option.name, known).into()
        }
        _ => error,
    }
}
