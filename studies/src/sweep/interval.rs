//! Confidence intervals over repeats.

use serde::Serialize;

/// Student's t at 97.5%, for 1 to 10 degrees of freedom.
const STUDENTS_T: [f64; 10] = [
    12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228,
];

/// The mean of some values, and the 95% confidence interval of that mean.
///
/// ```
/// let interval = dryserve_studies::sweep::Interval::of([9.0, 10.0, 11.0].map(Some)).unwrap();
/// assert_eq!((interval.mean, (interval.ci95.unwrap() * 100.0).round()), (10.0, 248.0));
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Interval {
    /// In the unit of the values.
    pub mean: f64,
    /// How far the interval reaches on each side. One value has none.
    pub ci95: Option<f64>,
}

impl Interval {
    /// The interval of `values`, if there are any and all are defined.
    pub fn of(values: impl IntoIterator<Item = Option<f64>>) -> Option<Self> {
        let values: Vec<f64> = values.into_iter().collect::<Option<_>>()?;
        if values.is_empty() {
            return None;
        }
        let count = values.len() as f64;
        let mean = values.iter().sum::<f64>() / count;
        if values.len() == 1 {
            return Some(Self { mean, ci95: None });
        }
        let squared_deviations = values.iter().map(|value| (value - mean) * (value - mean));
        let variance = squared_deviations.sum::<f64>() / (count - 1.0);
        let ci95 = students_t(values.len() - 1) * (variance / count).sqrt();
        Some(Self {
            mean,
            ci95: Some(ci95),
        })
    }
}

/// The 97.5% quantile, for at least one degree of freedom.
fn students_t(degrees_of_freedom: usize) -> f64 {
    if let Some(&t) = STUDENTS_T.get(degrees_of_freedom - 1) {
        return t;
    }
    // Past the table, Fisher's expansion is good to three digits.
    let degrees = degrees_of_freedom as f64;
    1.96 + (2.372 + 3.05 / degrees) / degrees
}
