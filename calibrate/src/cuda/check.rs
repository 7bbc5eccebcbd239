//! Runs each kernel on the device, and compares what it wrote with a plain CPU reference.

use std::rc::Rc;

use dryserve_cost::Precision;

use super::attention_kernels::AttentionKernels;
use super::common::Address;
use super::gpu::Gpu;
use super::layout::BatchLayout;
use super::memory::bf16_bytes;
use super::reference::{agree, attend, dot, from_bf16, from_fp8, gumbel, mean_square, rotate};
use super::small::LayerKv;
use crate::{Error, HeadShape, Library, Result, TimedBatch};

/// Sizes that are no multiple of a tile or a block, so that every edge is met.
const ROWS: u32 = 5;
const WIDTH: u32 = 8 * 1100;
const MIXED: TimedBatch = TimedBatch {
    prompts: 2,
    chunk: 75,
    prefix: 40,
    decodes: 9,
    context: 150,
    skewed: true,
};

/// Activations on the device, and the values that they were given.
struct TestMatrix {
    at: Address,
    values: Vec<f32>,
}

impl Gpu {
    /// Checks every kernel but attention.
    pub(super) fn check_kernels(&self) -> Result<()> {
        self.check_memory()?;
        self.check_norm()?;
        self.check_rope()?;
        self.check_activation()?;
        self.check_gather()?;
        self.check_sample()?;
        self.check_gemms()
    }

    /// Outputs start random too, so that a kernel that writes nothing cannot pass.
    fn random(&self, rows: u32, width: u32) -> Result<TestMatrix> {
        let at = self.memory.matrix(rows, width)?;
        let count = (rows * width) as usize;
        let bits = self
            .memory
            .download::<u16>(self.memory.weights.cycle(bf16_bytes(rows, width))?, count)?;
        self.memory.upload(at, &bits)?;
        Ok(TestMatrix {
            at,
            values: bits.into_iter().map(from_bf16).collect(),
        })
    }

    fn expect(&self, kernel: &str, at: Address, wanted: &[f32]) -> Result<()> {
        let found = self.memory.download::<u16>(at, wanted.len())?;
        agree(kernel, found.into_iter().map(from_bf16), wanted)
    }

    fn check_memory(&self) -> Result<()> {
        let TestMatrix { at, values } = self.random(ROWS, WIDTH)?;
        agree(
            "the variance of fill",
            [mean_square(&values)].into_iter(),
            &[1.0],
        )?;
        self.read((at, bf16_bytes(ROWS, WIDTH)))?;
        let checksum = |at, words| -> Result<i32> {
            let mut sum = 0;
            for word in self.memory.download::<i32>(at, words)? {
                sum ^= word;
            }
            Ok(sum)
        };
        let found = checksum(self.memory.workspace, self.small.checksums())?;
        let wanted = checksum(at, values.len() / 2)?;
        if found != wanted {
            return Err(Error::Wrong(
                "scan's checksum differs from the CPU's".into(),
            ));
        }
        Ok(())
    }

    fn check_norm(&self) -> Result<()> {
        let stream = self.random(ROWS, WIDTH)?;
        let residual = self.random(ROWS, WIDTH)?;
        let gains = self.random(1, WIDTH)?;
        self.small
            .norm([stream.at, residual.at, gains.at], ROWS, WIDTH)?;
        let sums: Vec<_> = stream
            .values
            .iter()
            .zip(&residual.values)
            .map(|(a, b)| a + b)
            .collect();
        let normed = sums.chunks(WIDTH as usize).flat_map(|row| {
            let size = (mean_square(row) + 1e-5).sqrt();
            row.iter()
                .zip(&gains.values)
                .map(move |(value, gain)| value / size * gain)
        });
        self.expect("RMSNorm's residual", residual.at, &sums)?;
        self.expect("RMSNorm", stream.at, &normed.collect::<Vec<_>>())
    }

    fn check_rope(&self) -> Result<()> {
        let heads = HeadShape {
            query: 6,
            kv: 2,
            dim: 128,
        };
        let layout = BatchLayout::new(MIXED);
        let places = layout.places();
        let mut qkv = self.random(MIXED.tokens(), heads.qkv_width())?;
        let operands = [qkv.at, self.memory.table(places.as_flattened())?];
        self.small.rope(operands, MIXED.tokens(), heads)?;
        for (token, [position, _]) in qkv
            .values
            .chunks_mut(heads.qkv_width() as usize)
            .zip(places)
        {
            let rotated = token
                .chunks_mut(heads.dim as usize)
                .take((heads.query + heads.kv) as usize);
            for head in rotated {
                rotate(head, position as f32);
            }
        }
        self.expect("RoPE", qkv.at, &qkv.values)
    }

    fn check_activation(&self) -> Result<()> {
        let out = self.random(ROWS, WIDTH)?;
        let both = self.random(ROWS, 2 * WIDTH)?;
        self.small.activation([out.at, both.at], ROWS, WIDTH)?;
        let wanted = both.values.chunks(2 * WIDTH as usize).flat_map(|row| {
            let (gates, ups) = row.split_at(WIDTH as usize);
            gates
                .iter()
                .zip(ups)
                .map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up)
        });
        self.expect("the activation", out.at, &wanted.collect::<Vec<_>>())
    }

    fn check_gather(&self) -> Result<()> {
        let out = self.random(3, WIDTH)?;
        let from = self.random(ROWS, WIDTH)?;
        let picks = [[4, 0], [2, 2], [1, 3]];
        self.small.gather(
            [out.at, from.at, self.memory.table(picks.as_flattened())?],
            2,
            3,
            WIDTH,
        )?;
        let rows: Vec<_> = from.values.chunks(WIDTH as usize).collect();
        let wanted = picks.into_iter().flat_map(|[a, b]| {
            rows[a as usize]
                .iter()
                .zip(rows[b as usize])
                .map(|(a, b)| (a + b) / 2.0)
        });
        self.expect("gather", out.at, &wanted.collect::<Vec<_>>())
    }

    /// Near ties may fall either way, so the drawn token's score is compared, not its number.
    fn check_sample(&self) -> Result<()> {
        let logits = self.random(ROWS, WIDTH)?;
        let drawn = self.memory.table(&[-1; ROWS as usize])?;
        self.small.sample([drawn, logits.at], ROWS, WIDTH)?;
        let scores: Vec<_> = (0..)
            .zip(&logits.values)
            .map(|(at, logit)| logit + gumbel(at))
            .collect();
        let rows = || scores.chunks(WIDTH as usize);
        let drawn = self.memory.download::<i32>(drawn, ROWS as usize)?;
        let found = rows()
            .zip(drawn)
            .map(|(row, token)| *row.get(token as usize).unwrap_or(&f32::NAN));
        let best: Vec<_> = rows()
            .map(|row| row.iter().copied().fold(f32::MIN, f32::max))
            .collect();
        agree("sampling", found, &best)
    }

    /// The kernels are NVIDIA's, but a wrong layout would have them time another shape.
    fn check_gemms(&self) -> Result<()> {
        let [tokens, n, k] = [19, 48, 272];
        for (dtype, groups) in [
            (Precision::Bf16, 1),
            (Precision::Bf16, 3),
            (Precision::Fp8, 1),
        ] {
            let is_fp8 = dtype == Precision::Fp8;
            if is_fp8 && self.card.capability < (8, 9) {
                continue;
            }
            let gemm = match self.blas.plan(dtype, groups, [tokens, n, k]) {
                Err(Error::Unsupported(_)) if is_fp8 => continue,
                planned => planned?,
            };
            let operand = |rows: u32| {
                if !is_fp8 {
                    return self.random(groups * rows, k);
                }
                let at = self.memory.fp8.cycle((rows * k).into())?;
                let bits = self.memory.download(at, (rows * k) as usize)?;
                Ok(TestMatrix {
                    at,
                    values: bits.into_iter().map(from_fp8).collect(),
                })
            };
            let input = operand(tokens)?;
            let weights = operand(n)?;
            let out = self.random(groups * tokens, n)?;
            gemm.run(out.at, input.at, weights.at)?;
            let [tokens, n, k] = [tokens, n, k].map(|size| size as usize);
            let wanted = input.values.chunks(k).enumerate().flat_map(|(index, row)| {
                let own = weights.values.chunks(k).skip(index / tokens * n).take(n);
                own.map(move |weights| dot(row, weights) / (k as f32).sqrt())
            });
            self.expect(
                &format!("the {dtype} GEMM"),
                out.at,
                &wanted.collect::<Vec<_>>(),
            )?;
        }
        Ok(())
    }

    /// Checks fresh prompts, chunks on a prefix, and decodes both split and whole.
    pub(super) fn check_attention(&self, kernels: &Rc<AttentionKernels>) -> Result<()> {
        let heads = kernels.heads;
        for batch in [MIXED, TimedBatch::prefill(1, 150, 0)] {
            self.memory.clear();
            let layout = BatchLayout::new(batch);
            let rows = |width| self.random(batch.tokens(), width);
            let keys_or_values = || self.random(layout.slots(), heads.kv_width());
            let qkv = rows(heads.qkv_width())?;
            let out = rows(heads.query_width())?;
            let mut keys = keys_or_values()?;
            let mut values = keys_or_values()?;
            let planned = self.plan_attention(kernels, &layout, [qkv.at, out.at])?;
            if kernels.uses_cudnn && planned.library() != Library::Cudnn {
                return Err(Error::Unsupported(
                    "it refused the shapes that check it".into(),
                ));
            }
            planned.run(LayerKv {
                keys: keys.at,
                values: values.at,
            })?;
            let width = heads.kv_width() as usize;
            for (cache, from) in [(&mut keys, 0), (&mut values, width)] {
                let tokens = qkv.values.chunks(heads.qkv_width() as usize);
                for (token, [_, slot]) in tokens.zip(layout.places()) {
                    let new = &token[heads.query_width() as usize + from..][..width];
                    cache.values[slot as usize * width..][..width].copy_from_slice(new);
                }
                self.expect("the write to the KV cache", cache.at, &cache.values)?;
            }
            let wanted = attend(&layout, heads, &qkv.values, &keys.values, &values.values);
            self.expect("attention", out.at, &wanted)?;
        }
        Ok(())
    }
}
