//! Division for figures that may be undefined.

/// `part / whole`, which is undefined unless `whole` is positive.
pub fn ratio(part: f64, whole: f64) -> Option<f64> {
    (whole > 0.0).then(|| part / whole)
}
