//! Sets up the operands of each kind of work, and says how to launch one call of it.

use dryserve_cost::Precision;

use super::blas::Gemm;
use super::layout::Layout;
use super::memory::bf16;
use super::small::Cache;
use super::{Address, Gpu};
use crate::device::Launcher;
use crate::{DenseModel, Error, HeadShape, Library, Result, TimedBatch, Work};

type Prepared<'a> = Result<(Library, Launcher<'a>)>;

fn ready<'a>(library: Library, launch: impl Fn() -> Result<()> + 'a) -> Prepared<'a> {
    Ok((library, Box::new(launch)))
}

impl Gpu {
    /// Each launch reads other weights and another KV cache, but the same activations.
    pub(super) fn prepare(&self, work: Work) -> Prepared<'_> {
        let memory = &self.memory;
        let small = &self.small;
        let ours = Library::Dryserve;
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
                let input = pool.cycle(bf16(tokens, k))?;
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
                let layout = Layout::new(batch);
                let qkv = memory
                    .weights
                    .cycle(bf16(batch.tokens(), heads.qkv_width()))?;
                let out = memory.matrix(batch.tokens(), heads.query_width())?;
                let planned = self.plan_attention(&kernels, &layout, [qkv, out])?;
                ready(planned.library(), move || {
                    planned.run(self.cache(&layout, heads)?)
                })
            }
            Work::Norm { tokens, width } => {
                let stream = memory.matrix(tokens, width)?;
                let residual = memory.matrix(tokens, width)?;
                ready(ours, move || self.norm(stream, residual, tokens, width))
            }
            Work::Rope { tokens, heads } => {
                let layout = Layout::new(TimedBatch::prefill(1, tokens, 0));
                let qkv = memory.matrix(tokens, heads.qkv_width())?;
                let places = memory.table(layout.places().as_flattened())?;
                ready(ours, move || small.rope([qkv, places], tokens, heads))
            }
            Work::Activation { tokens, width } => {
                let operands = [
                    memory.matrix(tokens, width)?,
                    memory.weights.cycle(2 * bf16(tokens, width))?,
                ];
                ready(ours, move || small.activation(operands, tokens, width))
            }
            Work::Sample { tokens, vocab } => {
                let drawn = memory.tables.take(4 * u64::from(tokens))?;
                let logits = memory.weights.cycle(bf16(tokens, vocab))?;
                ready(ours, move || small.sample([drawn, logits], tokens, vocab))
            }
            Work::GraphNode | Work::Launch | Work::GraphReplay => ready(ours, || small.nothing()),
            Work::Read { bytes } => ready(ours, move || {
                self.read((memory.weights.cycle(bytes.into())?, bytes.into()))
            }),
            Work::Upload { bytes } | Work::Download { bytes } => {
                let device = memory.tables.take(bytes.into())?;
                let up = matches!(work, Work::Upload { .. });
                ready(Library::Driver, move || memory.copy(device, bytes, up))
            }
            Work::Step { model, batch } => self.step(model, batch),
            Work::AllReduce { .. } | Work::AllGather { .. } => Err(Error::Unsupported(
                "collectives are not captured in graphs".into(),
            )),
        }
    }

    fn cache(&self, layout: &Layout, heads: HeadShape) -> Result<Cache> {
        let bytes = bf16(layout.slots(), heads.kv_width());
        let keys = self.memory.cache.cycle(2 * bytes)?;
        Ok(Cache {
            keys,
            values: keys + bytes,
        })
    }

    fn linear(&self, gemm: &Gemm, out: Address, input: Address) -> Result<()> {
        gemm.run(out, input, self.memory.weights.cycle(gemm.weight_bytes)?)
    }

    fn norm(&self, stream: Address, residual: Address, rows: u32, width: u32) -> Result<()> {
        let gains = self.memory.weights.cycle(bf16(1, width))?;
        self.small.norm([stream, residual, gains], rows, width)
    }

    /// Evenly routed experts: the dispatch, a batched GEMM, the activation, another, and the sum.
    fn experts(
        &self,
        experts: u32,
        each: u32,
        top_k: u32,
        width: u32,
        hidden: u32,
    ) -> Prepared<'_> {
        let memory = &self.memory;
        let small = &self.small;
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
        let input = memory.weights.cycle(bf16(tokens, hidden))?;
        let out = memory.matrix(tokens, hidden)?;
        let sent = memory.matrix(visits, hidden)?;
        let both = memory.matrix(visits, 2 * width)?;
        let active = memory.matrix(visits, width)?;
        ready(Library::Cublaslt, move || {
            small.gather([sent, input, senders], 1, visits, hidden)?;
            self.linear(&up, both, sent)?;
            small.activation([active, both], visits, width)?;
            self.linear(&down, sent, active)?;
            small.gather([out, sent, visited], top_k, tokens, hidden)
        })
    }

    /// A forward pass with random weights, in which each request samples a token.
    fn step(&self, model: DenseModel, batch: TimedBatch) -> Prepared<'_> {
        let DenseModel {
            layers,
            hidden,
            intermediate,
            vocab,
            heads,
        } = model;
        let kernels = self.attention(heads)?;
        let layout = Layout::new(batch);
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
        let stream = rows(hidden)?;
        let residual = rows(hidden)?;
        let qkv = rows(heads.qkv_width())?;
        let attended = rows(heads.query_width())?;
        let both = rows(2 * intermediate)?;
        let active = rows(intermediate)?;
        let last = memory.matrix(requests, hidden)?;
        let logits = memory.matrix(requests, vocab)?;
        let drawn = memory.tables.take(4 * u64::from(requests))?;
        let ids: Vec<_> = (0..tokens)
            .map(|token| (token.wrapping_mul(7919) % vocab) as i32)
            .collect();
        let ends: Vec<_> = layout
            .sequences
            .iter()
            .map(|s| (s.token + s.tokens - 1) as i32)
            .collect();
        let ids = memory.table(&ids)?;
        let ends = memory.table(&ends)?;
        let attention = self.plan_attention(&kernels, &layout, [qkv, attended])?;

        ready(attention.library(), move || {
            let embeddings = memory.weights.cycle(bf16(vocab, hidden))?;
            small.gather([stream, embeddings, ids], 1, tokens, hidden)?;
            small.gather([residual, embeddings, ids], 1, tokens, hidden)?;
            for _ in 0..layers {
                self.norm(stream, residual, tokens, hidden)?;
                self.linear(&to_qkv, qkv, stream)?;
                small.rope([qkv, attention.places], tokens, heads)?;
                attention.run(self.cache(&layout, heads)?)?;
                self.linear(&to_out, stream, attended)?;
                self.norm(stream, residual, tokens, hidden)?;
                self.linear(&up, both, stream)?;
                small.activation([active, both], tokens, intermediate)?;
                self.linear(&down, stream, active)?;
            }
            self.norm(stream, residual, tokens, hidden)?;
            small.gather([last, stream, ends], 1, requests, hidden)?;
            self.linear(&head, logits, last)?;
            small.sample([drawn, logits], requests, vocab)
        })
    }
}
