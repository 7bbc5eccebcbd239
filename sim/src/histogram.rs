//! Percentiles of more durations than are worth keeping.

use crate::Nanos;

/// A bucket spans at most 2^-10 of its values, so its middle is within 0.05% of them.
const PRECISION_BITS: u32 = 10;

/// Durations in logarithmic buckets. The mean and the extremes are exact.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Histogram {
    /// Counts by power of two, then by bucket. A power that never occurs takes no memory.
    octaves: [Option<Box<[u64; 1 << PRECISION_BITS]>>; (u64::BITS - PRECISION_BITS + 1) as usize],
    count: u64,
    sum: u128,
    least: Nanos,
    most: Nanos,
}

impl Default for Histogram {
    fn default() -> Self {
        let octaves = std::array::from_fn(|_| None);
        Self {
            octaves,
            count: 0,
            sum: 0,
            least: Nanos::NEVER,
            most: Nanos::ZERO,
        }
    }
}

impl Histogram {
    /// Counts `value`, `times` times, which must not be 0.
    #[inline(always)]
    pub fn add(&mut self, value: Nanos, times: u64) {
        self.add_each([value], times);
    }

    /// Counts each of `values` that often. Their sum must be less than [`Nanos::NEVER`].
    #[inline(always)]
    pub(crate) fn add_each(&mut self, values: impl IntoIterator<Item = Nanos>, times: u64) {
        let (mut count, mut sum) = (0, 0);
        for value in values {
            let octave = u64::BITS - (value.0 >> PRECISION_BITS).leading_zeros();
            let bucket = (value.0 >> octave.saturating_sub(1)) as usize % (1 << PRECISION_BITS);
            let counts = self.octaves[octave as usize]
                .get_or_insert_with(|| Box::new([0; 1 << PRECISION_BITS]));
            counts[bucket] += times;
            (count, sum) = (count + 1, sum + value.0);
            (self.least, self.most) = (self.least.min(value), self.most.max(value));
        }
        self.count += count * times;
        self.sum += u128::from(sum) * u128::from(times);
    }

    /// Counts all the values of `other` too.
    pub fn merge(&mut self, other: &Self) {
        for (ours, theirs) in self.octaves.iter_mut().zip(&other.octaves) {
            let Some(theirs) = theirs else { continue };
            let ours = ours.get_or_insert_with(|| Box::new([0; 1 << PRECISION_BITS]));
            for (count, more) in ours.iter_mut().zip(theirs.iter()) {
                *count += more;
            }
        }
        self.count += other.count;
        self.sum += other.sum;
        self.least = self.least.min(other.least);
        self.most = self.most.max(other.most);
    }

    /// How many values it holds.
    pub fn count(&self) -> u64 {
        self.count
    }

    /// Their mean, in milliseconds.
    pub fn mean_ms(&self) -> Option<f64> {
        (self.count > 0).then(|| self.sum as f64 / self.count as f64 / 1e6)
    }

    /// The value at `percent` (0 to 100) in milliseconds, interpolated between ranks as NumPy does.
    pub fn percentile_ms(&self, percent: f64) -> Option<f64> {
        let position = self.count.checked_sub(1)? as f64 * percent / 100.0;
        let (below, above) = (
            self.at_rank(position.floor() as u64)?,
            self.at_rank(position.ceil() as u64)?,
        );
        Some(below.as_millis() + (above - below).as_millis() * position.fract())
    }

    /// The middle of each bucket that is not empty, with its count, in ascending order.
    pub fn buckets(&self) -> impl Iterator<Item = (Nanos, u64)> + '_ {
        self.octaves
            .iter()
            .enumerate()
            .flat_map(move |(octave, counts)| {
                let (lead, shift) = (
                    u64::from(octave > 0) << PRECISION_BITS,
                    octave.saturating_sub(1),
                );
                (0..)
                    .zip(counts.iter().flat_map(|counts| counts.iter()))
                    .filter(|(_, count)| **count > 0)
                    .map(move |(bucket, &count)| {
                        let middle = ((lead + bucket) << shift) + (1 << shift >> 1);
                        (Nanos(middle).clamp(self.least, self.most), count)
                    })
            })
    }

    fn at_rank(&self, rank: u64) -> Option<Nanos> {
        let mut seen = 0;
        let mut buckets = self.buckets();
        buckets.find_map(|(value, count)| {
            seen += count;
            (seen > rank).then_some(value)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_within_a_thousandth() {
        let values: Vec<u64> = (0..2001).map(|i| (1.012f64.powi(i)) as u64).collect();
        let mut histogram = Histogram::default();
        values
            .iter()
            .for_each(|&value| histogram.add(Nanos(value), 1));
        for percent in 0..=100 {
            let exact = Nanos(values[percent * 20]).as_millis();
            let error = histogram.percentile_ms(percent as f64).unwrap() / exact - 1.0;
            assert!(error.abs() < 1e-3, "p{percent} is off by {error}");
        }
    }

    #[test]
    fn one_repeated_value_is_exact_and_none_is_undefined() {
        let mut histogram = Histogram::default();
        assert_eq!(
            (histogram.mean_ms(), histogram.percentile_ms(50.0)),
            (None, None)
        );
        histogram.add(Nanos(7_000_123), 9);
        assert_eq!(histogram.percentile_ms(99.0), Some(7.000123));
    }
}
