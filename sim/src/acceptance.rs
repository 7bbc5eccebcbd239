//! How many draft tokens a verification accepts.

use crate::random::mix;
use crate::{RequestId, Speculation};

/// A draw is a whole number below 2 to this power, which a float holds exactly.
const DRAW_BITS: u32 = f64::MANTISSA_DIGITS;

/// One request's draws. They depend only on the seed, the request and its count of verifications,
/// so they are the same under every policy.
#[derive(Debug, Clone, Copy, Default)]
pub struct Draws(u64);

impl Draws {
    pub fn new(seed: u64, id: RequestId) -> Self {
        Self(mix(seed, id.into()))
    }
}

/// For each draft in turn, the bound under which a draw accepts it and all before it. They are in
/// fours, filled up with zeros, so that the usual few are compared with no loop.
#[derive(Debug, Clone, Default)]
pub struct Acceptance(Vec<[u64; 4]>);

impl Acceptance {
    pub fn new(speculation: Option<Speculation>) -> Self {
        let Some(Speculation {
            tokens,
            acceptance_rate: rate,
            ..
        }) = speculation
        else {
            return Self::default();
        };
        let chances = std::iter::successors(Some(rate), |chance| Some(chance * rate));
        let bound = |chance: f64| (chance * (1u64 << DRAW_BITS) as f64).ceil() as u64;
        let count = tokens.min(u8::MAX.into()) as usize;
        let mut bounds = chances.take(count).map(bound);
        Self(
            (0..count.div_ceil(4))
                .map(|_| std::array::from_fn(|_| bounds.next().unwrap_or(0)))
                .collect(),
        )
    }

    /// The drafts that a request's verification number `round` accepts, if it is offered them all.
    #[inline]
    pub fn accepted(&self, draws: Draws, round: u32) -> u32 {
        let draw = mix(draws.0, round.into()) >> (u64::BITS - DRAW_BITS);
        let mut accepted = 0;
        for bounds in &self.0 {
            accepted += bounds
                .iter()
                .map(|&bound| u32::from(draw < bound))
                .sum::<u32>();
            if draw >= bounds[3] {
                break;
            }
        }
        accepted
    }
}
