//! Plain CPU versions of the kernels, which the GPU's results are compared with.

use super::layout::BatchLayout;
use crate::{Error, HeadShape, Result};

/// Allows for a few roundings to bf16: of the value itself, and of the terms that sum to it.
pub(super) fn agree(kernel: &str, found: impl Iterator<Item = f32>, wanted: &[f32]) -> Result<()> {
    let slack = 0.03 * mean_square(wanted).sqrt();
    for (index, (found, wanted)) in found.zip(wanted).enumerate() {
        // A NaN is close to nothing.
        let is_close = (found - wanted).abs() <= slack + 0.02 * wanted.abs();
        if !is_close {
            return Err(Error::Wrong(format!(
                "{kernel} gave {found} at index {index}, where the CPU gives {wanted}"
            )));
        }
    }
    Ok(())
}

/// Causal attention of every new token of `layout`, over a KV cache that already has their keys.
pub(super) fn attend(
    layout: &BatchLayout,
    heads: HeadShape,
    qkv: &[f32],
    keys: &[f32],
    values: &[f32],
) -> Vec<f32> {
    let dim = heads.dim as usize;
    let mut out = Vec::new();
    let tokens = layout
        .sequences
        .iter()
        .flat_map(|&s| (s.cached..s.keys()).map(move |at| (s, at)));
    for ((sequence, position), token) in tokens.zip(qkv.chunks(heads.qkv_width() as usize)) {
        for (head, query) in (0..heads.query).zip(token.chunks(dim)) {
            let mut sums = vec![0.0; dim];
            let mut total = 0.0;
            for slot in (0..=position).map(|key| layout.slot(sequence, key)) {
                let start = (slot * heads.kv + head * heads.kv / heads.query) as usize * dim;
                let weight = (dot(query, &keys[start..][..dim]) / (dim as f32).sqrt()).exp();
                for (sum, value) in sums.iter_mut().zip(&values[start..]) {
                    *sum += weight * value;
                }
                total += weight;
            }
            out.extend(sums.into_iter().map(|sum| sum / total));
        }
    }
    out
}

/// The base of RoPE's frequencies, which must match the kernel's.
const ROPE_THETA: f32 = 10_000.0;

/// Rotary position embedding (RoPE) of one head.
pub(super) fn rotate(head: &mut [f32], position: f32) {
    let pairs = head.len() / 2;
    for i in 0..pairs {
        let positions_per_radian = ROPE_THETA.powf(i as f32 / pairs as f32);
        let angle = position / positions_per_radian;
        let (sin, cos) = angle.sin_cos();
        let x = head[i];
        let y = head[i + pairs];
        head[i] = x * cos - y * sin;
        head[i + pairs] = y * cos + x * sin;
    }
}

/// The noise that `sample` adds to the logit at `index`.
pub(super) fn gumbel(index: u32) -> f32 {
    let x = (index ^ index >> 16).wrapping_mul(0x85eb_ca6b);
    let x = (x ^ x >> 13).wrapping_mul(0xc2b2_ae35);
    -(-(((x >> 16) as f32 + 0.5) / 65_536.0).ln()).ln()
}

pub(super) fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

pub(super) fn mean_square(values: &[f32]) -> f32 {
    dot(values, values) / values.len() as f32
}

pub(super) fn from_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// A normal e4m3 number, which is all that `fill` makes.
pub(super) fn from_fp8(bits: u8) -> f32 {
    let size = (1.0 + f32::from(bits & 7) / 8.0) * 2f32.powi(i32::from(bits >> 3 & 15) - 7);
    if bits < 128 { size } else { -size }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::TimedBatch;

    #[test]
    fn rounding_agrees_but_a_wrong_value_or_a_nan_does_not() {
        let judge = |found: [f32; 3]| agree("it", found.into_iter(), &[1.0, -2.0, 0.0]);
        assert!(judge([1.004, -2.008, 0.004]).is_ok());
        assert!(
            judge([1.0, -2.0, 0.1])
                .unwrap_err()
                .to_string()
                .contains("0.1 at index 2")
        );
        assert!(judge([f32::NAN, -2.0, 0.0]).is_err());
    }

    #[test]
    fn with_equal_scores_attention_averages_the_values_that_a_token_may_see() {
        let heads = HeadShape {
            query: 2,
            kv: 1,
            dim: 1,
        };
        let layout = BatchLayout::new(TimedBatch::prefill(1, 2, 1));
        assert_eq!(
            attend(&layout, heads, &[0.0; 8], &[1.0; 3], &[2.0, 4.0, 9.0]),
            [3.0, 3.0, 5.0, 5.0]
        );
    }

    #[test]
    fn number_formats_are_read() {
        assert_eq!(
            [from_bf16(0xc040), from_fp8(0x38), from_fp8(0xbf)],
            [-3.0, 1.0, -1.875]
        );
    }
}
