//! Sets up the operands of each kind of work, and says how to launch one call of it.

use dryserve_cost::Precision;

use super::blas::PlannedGemm;
use super::common::Address;
use super::gpu::Gpu;
use super::layout::BatchLayout;
use super::memory::bf16_bytes;
use super::small::LayerKv;
use crate::device::Launcher;
use crate::{DenseModel, Error, HeadShape, Library, Result, TimedBatch, Work};

type PreparedWork<'a> = Result<(Library, Launcher<'a>)>;

fn ready<'a>(library: Library, launch: impl Fn() -> Result<()> + 'a) -> PreparedWork<'a> {
    Ok((library, Box::new(launch)))
}

impl Gpu {
    /// Each launch reads other weights and another KV cache, but the same activations.
    pub(super) fn prepare(&self, work: Work) -> PreparedWork<'_> {
        let memory = &self.memory;
        let small = &self.small;

        match work {
            Work::Gemm {
                dtype,
                tokens,
                n,
                k,
            } => {
                let gemm = self.blas.plan(dtype, 1, [tokens, n, k])?;
                let pool = if dtype == Precision::Fp8 {
                    &memory.fp8
                } else {
                    &memory.weights
                };
                let input = pool.cycle(bf16_bytes(tokens, k))?;
                let out = memory.matrix(tokens, n)?;
                ready(Library::Cublaslt, move || {
                    gemm.run(out, input, pool.cycle(gemm.weight_bytes)?)
                })
            }
            Work::Experts {
                experts,
                each,
                top_k,
                width,
                hidden,
            } => self.experts(experts, each, top_k, width, hidden),
            Work::Attention { heads, batch } => {
                let kernels = self.attention(heads)?;
                let layout = BatchLayout::new(batch);
                let qkv = memory
                    .weights
                    .cycle(bf16_bytes(batch.tokens(), heads.qkv_width()))?;
                let out = memory.matrix(batch.tokens(), heads.query_width())?;
                let planned = self.plan_attention(&kernels, &layout, [qkv, out])?;
                ready(planned.library(), move || {
                    planned.run(self.cache(&layout, heads)?)
                })
            }
            Work::Norm { tokens, width } => {
                let hidden_states = memory.matrix(tokens, width)?;
                let residual = memory.matrix(tokens, width)?;
                ready(Library::Dryserve, move || {
                    self.norm(hidden_states, residual, tokens, width)
                })
            }
            Work::Rope { tokens, heads } => {
                let layout = BatchLayout::new(TimedBatch::prefill(1, tokens, 0));
                let qkv = memory.matrix(tokens, heads.qkv_width())?;
                let places = memory.table(layout.places().as_flattened())?;
                ready(Library::Dryserve, move || {
                    small.rope([qkv, places], tokens, heads)
                })
            }
            Work::Activation { tokens, width } => {
                let operands = [
                    memory.matrix(tokens, width)?,
                    memory.weights.cycle(2 * bf16_bytes(tokens, width))?,
                ];
                ready(Library::Dryserve, move || {
                    small.activation(operands, tokens, width)
                })
            }
            Work::Sample { tokens, vocab } => {
                let sampled_ids = memory.tables.take(4 * u64::from(tokens))?;
                let logits = memory.weights.cycle(bf16_bytes(tokens, vocab))?;
                ready(Library::Dryserve, move || {
                    small.sample([sampled_ids, logits], tokens, vocab)
                })
            }
            Work::GraphNode | Work::Launch | Work::GraphReplay => {
                ready(Library::Dryserve, || small.nothing())
            }
            Work::Read { bytes } => ready(Library::Dryserve, move || {
                self.read((memory.weights.cycle(bytes.into())?, bytes.into()))
            }),
            Work::Upload { bytes } | Work::Download { bytes } => {
                let device = memory.tables.take(bytes.into())?;
                let to_device = matches!(work, Work::Upload { .. });
                ready(Library::Driver, move || {
                    memory.copy(device, bytes, to_device)
                })
            }
            Work::Step { model, batch } => self.step(model, batch),
            Work::AllReduce { .. } | Work::AllGather { .. } => Err(Error::Unsupported(
                "collectives are not captured in graphs".into(),
            )),
        }
    }

    fn cache(&self, layout: &BatchLayout, heads: HeadShape) -> Result<LayerKv> {
        let bytes = bf16_bytes(layout.slots(), heads.kv_width());
        let keys = self.memory.cache.cycle(2 * bytes)?;
        Ok(LayerKv {
            keys,
            values: keys + bytes,
        })
    }

    fn linear(&self, gemm: &PlannedGemm, out: Address, input: Address) -> Result<()> {
        gemm.run(out, input, self.memory.weights.cycle(gemm.weight_bytes)?)
    }

    fn norm(&self, hidden_states: Address, residual: Address, rows: u32, width: u32) -> Result<()> {
        let gains = self.memory.weights.cycle(bf16_bytes(1, width))?;
        self.small
            .norm([hidden_states, residual, gains], rows, width)
    }

    /// Evenly routed experts: the dispatch, a batched GEMM, the activation, another, and the sum.
    fn experts(
        &self,
        experts: u32,
        each: u32,
        top_k: u32,
        width: u32,
        hidden: u32,
    ) -> PreparedWork<'_> {
        let memory = &self.memory;
        let small = &self.small;
        // A visit is one token at one expert.
        let visits = experts * each;
        let tokens = visits.div_ceil(top_k);
        let up = self
            .blas
            .plan(Precision::Bf16, experts, [each, 2 * width, hidden])?;
        let down = self
            .blas
            .plan(Precision::Bf16, experts, [each, hidden, width])?;
        let table = |pick: &dyn Fn(u32) -> u32, count| {
            memory.table(
                &(0..count)
                    .map(|index| pick(index) as i32)
                    .collect::<Vec<_>>(),
            )
        };
        let senders = table(&|visit| visit % tokens, visits)?;
        let visited = table(
            &|at| (at % top_k * tokens + at / top_k) % visits,
            tokens * top_k,
        )?;
        let input = memory.weights.cycle(bf16_bytes(tokens, hidden))?;
        let out = memory.matrix(tokens, hidden)?;
        let sent = memory.matrix(visits, hidden)?;
        let gate_and_up = memory.matrix(visits, 2 * width)?;
        let activated = memory.matrix(visits, width)?;
        ready(Library::Cublaslt, move || {
            small.gather([sent, input, senders], 1, visits, hidden)?;
            self.linear(&up, gate_and_up, sent)?;
            small.activation([activated, gate_and_up], visits, width)?;
            self.linear(&down, sent, activated)?;
            small.gather([out, sent, visited], top_k, tokens, hidden)
        })
    }

    /// A forward pass with random weights, in which each request samples a token.
    fn step(&self, model: DenseModel, batch: TimedBatch) -> PreparedWork<'_> {
        let DenseModel {
            layers,
            hidden,
            intermediate,
            vocab,
            heads,
        } = model;
        let kernels = self.attention(heads)?;
        let layout = BatchLayout::new(batch);
        let memory = &self.memory;
        let small = &self.small;
        let tokens = batch.tokens();
        let requests = layout.sequences.len() as u32;
        let plan = |rows, n, k| self.blas.plan(Precision::Bf16, 1, [rows, n, k]);
        let to_qkv = plan(tokens, heads.qkv_width(), hidden)?;
        let to_out = plan(tokens, hidden, heads.query_width())?;
        let up = plan(tokens, 2 * intermediate, hidden)?;
        let down = plan(tokens, hidden, intermediate)?;
        let head = plan(requests, vocab, hidden)?;

        let rows = |width| memory.matrix(tokens, width);
        let hidden_states = rows(hidden)?;
        let residual = rows(hidden)?;
        let qkv = rows(heads.qkv_width())?;
        let attended = rows(heads.query_width())?;
        let gate_and_up = rows(2 * intermediate)?;
        let activated = rows(intermediate)?;
        let last = memory.matrix(requests, hidden)?;
        let logits = memory.matrix(requests, vocab)?;
        let sampled_ids = memory.tables.take(4 * u64::from(requests))?;
        let token_ids: Vec<_> = (0..tokens)
            .map(|token| (token.wrapping_mul(7919) % vocab) as i32)
            .collect();
        let last_tokens: Vec<_> = layout
            .sequences
            .iter()
            .map(|sequence| (sequence.token + sequence.tokens - 1) as i32)
            .collect();
        let token_ids = memory.table(&token_ids)?;
        let last_tokens = memory.table(&last_tokens)?;
        let attention = self.plan_attention(&kernels, &layout, [qkv, attended])?;

        ready(attention.library(), move || {
            let embeddings = memory.weights.cycle(bf16_bytes(vocab, hidden))?;
            small.gather([hidden_states, embeddings, token_ids], 1, tokens, hidden)?;
            small.gather([residual, embeddings, token_ids], 1, tokens, hidden)?;
            for _ in 0..layers {
                self.norm(hidden_states, residual, tokens, hidden)?;
                self.linear(&to_qkv, qkv, hidden_states)?;
                small.rope([qkv, attention.places], tokens, heads)?;
                attention.run(self.cache(&layout, heads)?)?;
                self.linear(&to_out, hidden_states, attended)?;
                self.norm(hidden_states, residual, tokens, hidden)?;
                self.linear(&up, gate_and_up, hidden_states)?;
                small.activation([activated, gate_and_up], tokens, intermediate)?;
                self.linear(&down, hidden_states, activated)?;
            }
            self.norm(hidden_states, residual, tokens, hidden)?;
            small.gather([last, hidden_states, last_tokens], 1, requests, hidden)?;
            self.linear(&head, logits, last)?;
            small.sample([sampled_ids, logits], requests, vocab)
        })
    }
}
