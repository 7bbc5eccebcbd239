//! Simulated time.

use std::iter::Sum;
use std::ops::{Add, AddAssign, Mul, Sub};

use serde::{Deserialize, Serialize};

/// A duration, or an instant counted from the start of the run, in nanoseconds.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct Nanos(pub u64);

impl Nanos {
    /// No time, or the start of the run.
    pub const ZERO: Self = Self(0);
    /// Later than every event. Arithmetic saturates here.
    pub const NEVER: Self = Self(u64::MAX);

    /// Rounds to the nearest nanosecond. Negative values and NaN give zero.
    #[inline]
    pub fn from_nanos(nanos: f64) -> Self {
        Self((nanos + 0.5) as u64)
    }

    /// Like [`from_nanos`](Self::from_nanos), for microseconds.
    #[inline]
    pub fn from_micros(micros: f64) -> Self {
        Self::from_nanos(micros * 1e3)
    }

    /// Like [`from_nanos`](Self::from_nanos), for milliseconds.
    #[inline]
    pub fn from_millis(millis: f64) -> Self {
        Self::from_nanos(millis * 1e6)
    }

    /// Like [`from_nanos`](Self::from_nanos), for seconds.
    #[inline]
    pub fn from_secs(secs: f64) -> Self {
        Self::from_nanos(secs * 1e9)
    }

    /// In milliseconds.
    #[inline]
    pub fn as_millis(self) -> f64 {
        self.0 as f64 / 1e6
    }

    /// In seconds.
    #[inline]
    pub fn as_secs(self) -> f64 {
        self.0 as f64 / 1e9
    }
}

impl Add for Nanos {
    type Output = Self;
    #[inline]
    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl AddAssign for Nanos {
    #[inline]
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

/// Saturates at zero.
impl Sub for Nanos {
    type Output = Self;
    #[inline]
    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

impl Mul<u64> for Nanos {
    type Output = Self;
    #[inline]
    fn mul(self, times: u64) -> Self {
        Self(self.0.saturating_mul(times))
    }
}

impl Sum for Nanos {
    fn sum<I: Iterator<Item = Self>>(terms: I) -> Self {
        terms.fold(Self::ZERO, Add::add)
    }
}
