//! Quantiles that are one of the sample's own values.
//!
//! A run's latencies do not use these: they interpolate between ranks, as `vllm bench serve` does.

use std::cmp::Ordering;

/// Which of `n` sorted values, counted from 0, stands for the quantile `share`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RankRule {
    /// `share * (n - 1)`, rounded.
    Nearest,
    /// `share * (n - 1)`, rounded down.
    Lower,
    /// The first that, with those before it, makes up at least `share` of the values.
    AtLeast,
    /// The first that, with those before it, makes up more than `share` of the values.
    MoreThan,
}

/// The quantile `share` (0 to 1) of `values`, which it reorders. It is `None` if there are none.
pub fn select_by<T: Copy>(
    values: &mut [T],
    share: f64,
    rule: RankRule,
    compare: impl FnMut(&T, &T) -> Ordering,
) -> Option<T> {
    let count = values.len();
    let last = count.checked_sub(1)?;
    let rank = match rule {
        RankRule::Nearest => (share * last as f64).round(),
        RankRule::Lower => (share * last as f64).floor(),
        RankRule::AtLeast => (share * count as f64).ceil() - 1.0,
        RankRule::MoreThan => (share * count as f64).floor(),
    };
    let (_, value, _) = values.select_nth_unstable_by((rank as usize).min(last), compare);
    Some(*value)
}

/// The value that `share` (0 to 1) of `values` lie below, by [`RankRule::Nearest`].
pub fn quantile(values: &[f64], share: f64) -> Option<f64> {
    select_by(
        &mut values.to_vec(),
        share,
        RankRule::Nearest,
        f64::total_cmp,
    )
}

#[cfg(test)]
mod tests {
    use super::RankRule::*;
    use super::*;

    #[test]
    fn each_rule_picks_its_rank() {
        let of = |share| {
            [Nearest, Lower, AtLeast, MoreThan]
                .map(|rule| select_by(&mut [40, 10, 30, 20], share, rule, u32::cmp).unwrap())
        };
        assert_eq!(of(0.0), [10; 4]);
        assert_eq!(of(0.5), [30, 20, 20, 30]);
        assert_eq!(of(0.8), [30, 30, 40, 40]);
        assert_eq!(of(1.0), [40; 4]);
        assert_eq!(quantile(&[], 0.5), None);
    }
}
