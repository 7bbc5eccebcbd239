//! Percentiles of more durations than are worth keeping.

use crate::Nanos;

/// A bucket spans at most 2^-10 of its values, so its middle is within 0.05% of them.
const PRECISION_BITS: u32 = 10;

const BUCKETS_PER_OCTAVE: usize = 1 << PRECISION_BITS;
/// The first octave holds the values below 2^10 exactly, and each later one a power of two.
const OCTAVES: usize = (u64::BITS - PRECISION_BITS + 1) as usize;

/// Durations in logarithmic buckets. The mean and the extremes are exact.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Histogram {
    /// Counts by octave, then by bucket. An octave that never occurs takes no memory.
    octaves: [Option<Box<[u64; BUCKETS_PER_OCTAVE]>>; OCTAVES],
    count: u64,
    sum_nanos: u128,
    least: Nanos,
    most: Nanos,
}

impl Default for Histogram {
    fn default() -> Self {
        Self {
            octaves: [const { None }; OCTAVES],
            count: 0,
            sum_nanos: 0,
            least: Nanos::NEVER,
            most: Nanos::ZERO,
        }
    }
}

/// Adds values that all count equally often, and leaves the histogram's totals until the end.
#[must_use = "the totals are added by `finish`"]
pub(crate) struct HistogramAdder<'a> {
    histogram: &'a mut Histogram,
    times: u64,
    values: u64,
    sum_nanos: u64,
}

impl HistogramAdder<'_> {
    /// The sum of all the values must be less than [`Nanos::NEVER`].
    #[inline(always)]
    pub(crate) fn add(&mut self, value: Nanos) {
        let histogram = &mut *self.histogram;
        let octave = u64::BITS - (value.0 >> PRECISION_BITS).leading_zeros();
        let bucket = (value.0 >> octave.saturating_sub(1)) as usize % BUCKETS_PER_OCTAVE;
        histogram.counts_of(octave as usize)[bucket] += self.times;
        histogram.least = histogram.least.min(value);
        histogram.most = histogram.most.max(value);
        self.values += 1;
        self.sum_nanos += value.0;
    }

    #[inline(always)]
    pub(crate) fn finish(self) {
        self.histogram.count += self.values * self.times;
        self.histogram.sum_nanos += u128::from(self.sum_nanos) * u128::from(self.times);
    }
}

impl Histogram {
    /// Counts `value`, `times` times, which must not be 0.
    #[inline(always)]
    pub fn add(&mut self, value: Nanos, times: u64) {
        let mut adder = self.add_many(times);
        adder.add(value);
        adder.finish();
    }

    /// Starts to count values, each of them `times` times.
    #[inline(always)]
    pub(crate) fn add_many(&mut self, times: u64) -> HistogramAdder<'_> {
        HistogramAdder {
            histogram: self,
            times,
            values: 0,
            sum_nanos: 0,
        }
    }

    #[inline(always)]
    fn counts_of(&mut self, octave: usize) -> &mut [u64; BUCKETS_PER_OCTAVE] {
        self.octaves[octave].get_or_insert_with(|| Box::new([0; BUCKETS_PER_OCTAVE]))
    }

    /// Counts all the values of `other` too.
    pub fn merge(&mut self, other: &Self) {
        for (octave, theirs) in other.octaves.iter().enumerate() {
            let Some(theirs) = theirs else { continue };
            let ours = self.counts_of(octave);
            for (count, more) in ours.iter_mut().zip(theirs.iter()) {
                *count += more;
            }
        }
        self.count += other.count;
        self.sum_nanos += other.sum_nanos;
        self.least = self.least.min(other.least);
        self.most = self.most.max(other.most);
    }

    /// How many values it holds.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// Their mean, in milliseconds.
    pub fn mean_ms(&self) -> Option<f64> {
        (self.count > 0).then(|| self.sum_nanos as f64 / self.count as f64 / 1e6)
    }

    /// The value at `percent` (0 to 100) in milliseconds, interpolated between ranks as NumPy does.
    pub fn percentile_ms(&self, percent: f64) -> Option<f64> {
        let position = self.count.checked_sub(1)? as f64 * percent / 100.0;
        let below = self.at_rank(position.floor() as u64)?;
        let above = self.at_rank(position.ceil() as u64)?;
        Some(below.as_millis() + (above - below).as_millis() * position.fract())
    }

    /// The middle of each bucket that is not empty, with its count, in ascending order.
    pub fn buckets(&self) -> impl Iterator<Item = (Nanos, u64)> + '_ {
        (0..OCTAVES).flat_map(|octave| self.buckets_of(octave))
    }

    fn buckets_of(&self, octave: usize) -> impl Iterator<Item = (Nanos, u64)> + '_ {
        let counts: &[u64] = match &self.octaves[octave] {
            Some(counts) => &counts[..],
            None => &[],
        };
        let width: u64 = 1 << octave.saturating_sub(1);
        let start = if octave == 0 {
            0
        } else {
            width << PRECISION_BITS
        };
        let filled = (0..).zip(counts).filter(|(_, count)| **count > 0);
        filled.map(move |(bucket, &count)| {
            let middle = Nanos(start + bucket * width + width / 2);
            (middle.clamp(self.least, self.most), count)
        })
    }

    /// The value that has `rank` values below it.
    fn at_rank(&self, rank: u64) -> Option<Nanos> {
        let mut seen = 0;
        for (value, count) in self.buckets() {
            seen += count;
            if seen > rank {
                return Some(value);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_within_a_thousandth() {
        let values: Vec<u64> = (0..2001).map(|i| (1.012f64.powi(i)) as u64).collect();
        let mut histogram = Histogram::default();
        for &value in &values {
            histogram.add(Nanos(value), 1);
        }
        for percent in 0..=100 {
            let exact = Nanos(values[percent * 20]).as_millis();
            let error = histogram.percentile_ms(percent as f64).unwrap() / exact - 1.0;
            assert!(error.abs() < 1e-3, "p{percent} is off by {error}");
        }
    }

    #[test]
    fn one_repeated_value_is_exact_and_none_is_undefined() {
        let mut histogram = Histogram::default();
        assert_eq!(histogram.mean_ms(), None);
        assert_eq!(histogram.percentile_ms(50.0), None);
        histogram.add(Nanos(7_000_123), 9);
        assert_eq!(histogram.percentile_ms(99.0), Some(7.000123));
    }
}
