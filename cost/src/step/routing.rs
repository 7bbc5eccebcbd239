//! How a batch's tokens fall on the experts.

use crate::Experts;
use crate::shard::LocalExperts;

/// The middles of eight equal slices of a standard normal distribution.
const OCTILES: [f64; 8] = [-1.534, -0.887, -0.489, -0.157, 0.157, 0.489, 0.887, 1.534];

/// Tokens choose experts independently, and the experts' popularity is log-normal.
pub(super) struct Routing {
    experts: Experts,
    local: LocalExperts,
    /// For each octile of experts, the logarithm of the chance that a token passes one by.
    log_miss: [f64; 8],
    /// The variance of popularity over its squared mean.
    dispersion: f64,
}

impl Routing {
    pub fn new(experts: Experts, local: LocalExperts, skew: f64) -> Self {
        let mean_chance = f64::from(experts.top_k) / f64::from(experts.count);
        // The more experts there are, the more they specialise.
        let skew = skew * libm::log2(experts.count.into()) / 7.0;
        // Scaling the odds, not the chances, keeps the most popular expert's chance below 1.
        let odds = OCTILES.map(|z| libm::exp(skew.min(10.0) * z));
        let chances = |scale: f64| odds.map(|odds| scale * odds / (1.0 + scale * odds));
        let mut scale = mean_chance;
        for _ in 0..40 {
            scale *= 8.0 * mean_chance / chances(scale).iter().sum::<f64>();
        }
        let squares = chances(scale).map(|chance| chance * chance / (mean_chance * mean_chance));
        Self {
            experts,
            local,
            log_miss: chances(scale).map(|chance| libm::log1p(-chance)),
            dispersion: (squares.iter().sum::<f64>() / 8.0 - 1.0).max(0.0),
        }
    }

    /// The visits to all GPUs' experts.
    pub fn visits(&self, tokens: f64) -> f64 {
        tokens * f64::from(self.experts.top_k)
    }

    /// The visits to the busiest GPU's experts, and how many of them are touched.
    pub fn busiest(&self, tokens: f64) -> (f64, f64) {
        let LocalExperts { count, groups, .. } = self.local;
        let missed = self
            .log_miss
            .iter()
            .map(|log| libm::exp(log * tokens))
            .sum::<f64>()
            / 8.0;
        // The expected greatest of `groups` shares of a fixed total, in standard deviations.
        let lead = if groups > 1.0 {
            (2.0 * libm::log(groups)).sqrt() - 0.61
        } else {
            0.0
        };
        let touched = count * (1.0 - missed);
        let touched = (touched + lead * (touched * missed).sqrt()).clamp(1.0, count);
        let visits = self.visits(tokens) / groups;
        let variance = visits + visits * visits * self.dispersion / count;
        ((visits + lead * variance.sqrt()).max(touched), touched)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn routing(groups: f64, skew: f64) -> Routing {
        let experts = Experts {
            layers: 1,
            count: 128,
            top_k: 8,
            width: 1,
            shared_width: 0,
            fp32_router: false,
        };
        Routing::new(
            experts,
            LocalExperts {
                count: 128.0 / groups,
                width: 1.0,
                groups,
            },
            skew,
        )
    }

    #[test]
    fn one_token_touches_top_k_experts_and_many_touch_all() {
        assert!((routing(1.0, 1.0).busiest(1.0).1 - 8.0).abs() < 1e-6);
        assert!(routing(1.0, 1.0).busiest(1e5).1 > 127.99);
    }

    #[test]
    fn even_routing_follows_the_occupancy_formula_and_skew_touches_fewer() {
        let even = routing(1.0, 0.0).busiest(16.0).1;
        assert!((even - 128.0 * (1.0 - (15.0f64 / 16.0).powi(16))).abs() < 1e-6);
        assert!(routing(1.0, 1.0).busiest(16.0).1 < 0.9 * even);
    }

    #[test]
    fn the_busiest_gpu_has_more_than_its_share() {
        let (visits, _) = routing(8.0, 1.0).busiest(1000.0);
        assert!(visits > 1100.0 && visits < 2000.0, "{visits}");
    }
}
