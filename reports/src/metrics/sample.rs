//! Exact statistics of a sample, without sorting it.

use dryserve_sim::Histogram;

use super::latency::Statistic;
use super::ratio::ratio;

/// The four statistics that a summary gives of each latency. An empty sample has none.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Stats {
    /// The mean.
    pub mean: Option<f64>,
    /// The 50th percentile.
    pub median: Option<f64>,
    /// The 90th percentile.
    pub p90: Option<f64>,
    /// The 99th percentile.
    pub p99: Option<f64>,
}

impl Stats {
    /// The statistics that `value_of` gives, asked for in ascending order.
    pub fn from_fn(mut value_of: impl FnMut(Statistic) -> Option<f64>) -> Self {
        Self {
            mean: value_of(Statistic::Mean),
            median: value_of(Statistic::Percentile(50.0)),
            p90: value_of(Statistic::Percentile(90.0)),
            p99: value_of(Statistic::Percentile(99.0)),
        }
    }

    /// The statistics of `histogram`, in milliseconds.
    pub fn of_histogram(histogram: &Histogram) -> Self {
        Self::from_fn(|statistic| match statistic {
            Statistic::Mean => histogram.mean_ms(),
            Statistic::Percentile(percent) => histogram.percentile_ms(percent),
        })
    }

    /// The value of `statistic`, if it is one of the four.
    pub fn get(&self, statistic: Statistic) -> Option<f64> {
        match statistic {
            Statistic::Mean => self.mean,
            Statistic::Percentile(50.0) => self.median,
            Statistic::Percentile(90.0) => self.p90,
            Statistic::Percentile(99.0) => self.p99,
            Statistic::Percentile(_) => None,
        }
    }
}

/// Values that are not negative, in a buffer that can be filled again.
///
/// ```
/// let mut sample = dryserve_reports::Sample::default();
/// assert_eq!(sample.fill([4.0, 1.0, 3.0, 2.0]).percentile(50.0), Some(2.5));
/// ```
#[derive(Debug, Clone, Default)]
pub struct Sample {
    /// Such floats are ordered as their bits are, and integers are quicker to compare.
    bits: Vec<u64>,
    sum: f64,
    /// The values before this index are the smallest, so a later percentile need not visit them.
    settled: usize,
}

impl Sample {
    /// An empty sample with room for `values`.
    pub fn with_capacity(values: usize) -> Self {
        Self {
            bits: Vec::with_capacity(values),
            ..Self::default()
        }
    }

    /// Replaces the values.
    pub fn fill(&mut self, values: impl IntoIterator<Item = f64>) -> &mut Self {
        let mut sum = 0.0;
        self.bits.clear();
        for value in values {
            sum += value;
            self.bits.push(value.abs().to_bits());
        }
        self.sum = sum;
        self.settled = 0;
        self
    }

    /// The mean. Like the other statistics, it is `None` for an empty sample.
    pub fn mean(&self) -> Option<f64> {
        ratio(self.sum, self.bits.len() as f64)
    }

    /// The standard deviation, dividing by the number of values.
    pub fn std(&self) -> Option<f64> {
        let mean = self.mean()?;
        let squares = self
            .bits
            .iter()
            .map(|&bits| (f64::from_bits(bits) - mean).powi(2));
        Some((squares.sum::<f64>() / self.bits.len() as f64).sqrt())
    }

    /// The value at `percent` (0 to 100), interpolated between ranks as NumPy does.
    pub fn percentile(&mut self, percent: f64) -> Option<f64> {
        let last_rank = self.bits.len().checked_sub(1)?;
        let position = last_rank as f64 * percent.clamp(0.0, 100.0) / 100.0;
        let rank = position as usize;
        let skipped = if rank < self.settled { 0 } else { self.settled };
        let (_, below, higher) = self.bits[skipped..].select_nth_unstable(rank - skipped);
        self.settled = rank;
        let above = f64::from_bits(*higher.iter().min().unwrap_or(below));
        let below = f64::from_bits(*below);
        // Infinite values must not meet in the arithmetic.
        if position.fract() == 0.0 || above == below {
            return Some(below);
        }
        Some(below + (above - below) * position.fract())
    }

    /// The value of `statistic`.
    pub fn statistic(&mut self, statistic: Statistic) -> Option<f64> {
        match statistic {
            Statistic::Mean => self.mean(),
            Statistic::Percentile(percent) => self.percentile(percent),
        }
    }

    /// The mean, median, p90 and p99.
    pub fn stats(&mut self) -> Stats {
        Stats::from_fn(|statistic| self.statistic(statistic))
    }
}
