//! Which of a TensorRT-LLM log's times belongs to a batch.
//!
//! Without overlap it is `host_step_time` on the batch's own line. With overlap, a pass launches
//! its batch and waits for the one before, so the batch's time is on the next line. A log does not
//! say which applies, but every change between short and long steps shows it.

use super::iteration::Pass;

/// Two times that differ by less than this share of their sum show nothing.
const CLEAR_CONTRAST: f64 = 0.15;

/// A waking step is taken to include sleep if it is this many times as long as its tokens explain,
const SLEEP_FACTOR: f64 = 3.0;
/// and longer than that by this much.
const LEAST_SLEEP_MS: f64 = 250.0;

/// All the passes of one rank, in order.
#[derive(Clone, Copy)]
pub(super) struct Passes<'a>(pub &'a [Pass]);

impl<'a> Passes<'a> {
    /// The indices of the passes in one section of the log.
    pub fn section(self, section: u32) -> std::ops::Range<usize> {
        let end_of = |last: Option<u32>| self.0.partition_point(|pass| Some(pass.section) <= last);
        end_of(section.checked_sub(1))..end_of(Some(section))
    }

    /// The pass after the one at `index`, unless lines are missing or the engine restarted.
    fn next(self, index: usize) -> Option<&'a Pass> {
        self.0
            .get(index + 1)
            .filter(|next| next.iteration <= self.0[index].iteration + 1)
    }

    fn follows_context(self, index: usize) -> bool {
        index > 0 && self.0[index - 1].has_context() && self.next(index - 1).is_some()
    }

    /// Whether the engine may have had no requests, and so slept, at the start of this pass.
    pub fn is_waking(self, index: usize) -> bool {
        self.0[index].gen_tokens == 0 && !self.follows_context(index)
    }

    /// The time of the batch at `index`, if the log has it.
    pub fn time_ms(self, index: usize, overlap: bool) -> Option<f64> {
        if !overlap {
            return Some(self.0[index].host_ms);
        }
        let next = self.next(index)?;
        match next.previous_device_ms {
            // An empty pass still has this batch to wait for, and so does not sleep.
            ms if ms.is_nan() => {
                (next.is_empty() || !self.is_waking(index + 1)).then_some(next.host_ms)
            }
            ms => Some(ms),
        }
    }

    /// Whether the overlap scheduler was on. A log that does not show it reads alike either way.
    pub fn overlaps(self, section: u32) -> bool {
        let signs = self
            .section(section)
            .filter_map(|index| self.sign_of_overlap(index));
        signs
            .filter(|sign| sign.abs() > CLEAR_CONTRAST)
            .sum::<f64>()
            > 0.0
    }

    /// From -1 to 1: how much better the next line's host time fits this batch than its own does.
    fn sign_of_overlap(self, index: usize) -> Option<f64> {
        let contrast = |a: f64, b: f64| (a - b) / (a + b).max(f64::MIN_POSITIVE);
        let (pass, next) = (&self.0[index], self.next(index)?);
        if pass.is_empty() || next.is_empty() || self.is_waking(index) || self.is_waking(index + 1)
        {
            return None;
        }
        match next.previous_device_ms {
            ms if !ms.is_nan() => {
                Some(contrast(pass.host_ms, ms).abs() - contrast(next.host_ms, ms).abs())
            }
            // An old line has no device time. What is left is that context steps are the long ones.
            _ if next.has_context() => None,
            _ if pass.has_context() => Some(contrast(next.host_ms, pass.host_ms)),
            _ => self
                .follows_context(index)
                .then(|| contrast(pass.host_ms, next.host_ms)),
        }
    }

    /// A typical context step: the median of those that cannot have slept or, if there are none,
    /// one of the quicker ones.
    pub fn typical_context(self, section: u32, overlap: bool) -> Option<Typical> {
        let pick = |waking: bool, divisor: usize| {
            let indices = self
                .section(section)
                .filter(|&index| self.0[index].has_context());
            let step = |index: usize| {
                Some(Typical {
                    ms: self.time_ms(index, overlap)?,
                    tokens: self.0[index].ctx_tokens,
                })
            };
            let mut steps: Vec<_> = indices
                .filter(|&index| self.is_waking(index) == waking)
                .filter_map(step)
                .collect();
            let rank = steps.len().checked_sub(1)? / divisor;
            Some(
                *steps
                    .select_nth_unstable_by(rank, |a, b| a.ms.total_cmp(&b.ms))
                    .1,
            )
        };
        pick(false, 2).or_else(|| pick(true, 4))
    }
}

/// The time and the tokens of a context step.
#[derive(Debug, Clone, Copy)]
pub(super) struct Typical {
    ms: f64,
    tokens: u32,
}

impl Typical {
    /// How much of a waking step of `ms` and `tokens` was sleep. It is 0 unless that is beyond doubt.
    pub fn sleep_ms(self, ms: f64, tokens: u32) -> f64 {
        let expected = self.ms * (f64::from(tokens) / f64::from(self.tokens)).max(1.0);
        let slept = ms > expected * SLEEP_FACTOR && ms > expected + LEAST_SLEEP_MS;
        if slept { ms - expected } else { 0.0 }
    }
}
