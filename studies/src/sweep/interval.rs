//! Confidence intervals over repeats.

use serde::Serialize;

/// Student's t at 97.5%, for 1 to 10 degrees of freedom.
const T: [f64; 10] = [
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
    /// The mean.
    pub mean: f64,
    /// How far the interval reaches on each side. One value has none.
    pub ci95: Option<f64>,
}

impl Interval {
    /// The interval of `values`, if there are any and all are defined.
    pub fn of(values: impl IntoIterator<Item = Option<f64>>) -> Option<Self> {
        let values: Vec<f64> = values.into_iter().collect::<Option<_>>()?;
        let (count, freedom) = (values.len() as f64, values.len().checked_sub(1)?);
        let mean = values.iter().sum::<f64>() / count;
        let ci95 = freedom.checked_sub(1).map(|index| {
            let freedom = freedom as f64;
            // Past the table, Fisher's expansion is good to three digits.
            let t = T
                .get(index)
                .copied()
                .unwrap_or(1.96 + (2.372 + 3.05 / freedom) / freedom);
            let squares: f64 = values
                .iter()
                .map(|value| (value - mean) * (value - mean))
                .sum();
            t * (squares / freedom / count).sqrt()
        });
        Some(Self { mean, ci95 })
    }
}
