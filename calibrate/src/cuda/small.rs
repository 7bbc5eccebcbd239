//! Launches the kernels of `small.cu`, whose comments say what each does.

use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::common::Address;
use super::compile::{CudaKernel, KernelModule};
use crate::{Card, Error, HeadShape, Result};

pub(super) const SOURCE: &str = include_str!("../../kernels/small.cu");
const MAX_THREADS: u32 = 1024;
/// The widest head whose angles fit in `rope`.
const WIDEST_HEAD: u32 = 256;

/// The keys and values of one layer.
#[derive(Debug, Clone, Copy)]
pub(super) struct LayerKv {
    pub keys: Address,
    pub values: Address,
}

pub(super) struct SmallKernels {
    sm_count: u32,
    nothing: CudaKernel<0>,
    fill: CudaKernel<3>,
    scan: CudaKernel<3>,
    norm: CudaKernel<4>,
    rope: CudaKernel<5>,
    store: CudaKernel<6>,
    activation: CudaKernel<3>,
    gather: CudaKernel<5>,
    sample: CudaKernel<3>,
}

impl SmallKernels {
    pub fn new(stream: &Arc<CudaStream>, card: &Card) -> Result<Self> {
        let module = KernelModule::new(stream, SOURCE, card.capability)?;
        Ok(Self {
            sm_count: card.sm_count,
            nothing: module.kernel("nothing", 0)?,
            fill: module.kernel("fill", 0)?,
            scan: module.kernel("scan", 0)?,
            norm: module.kernel("add_rms_norm", 0)?,
            rope: module.kernel("rope", 0)?,
            store: module.kernel("store", 0)?,
            activation: module.kernel("silu_and_multiply", 0)?,
            gather: module.kernel("gather", 0)?,
            sample: module.kernel("sample", 0)?,
        })
    }

    pub fn nothing(&self) -> Result<()> {
        self.nothing.launch(1, 32, [])
    }

    pub fn fill(&self, (start, bytes): (Address, u64), fp8: bool) -> Result<()> {
        self.fill.launch(
            2 * self.sm_count,
            MAX_THREADS,
            [start, bytes / 4, fp8.into()],
        )
    }

    /// Writes [`checksums`](Self::checksums) words.
    pub fn scan(&self, start: Address, bytes: u64, checksums: Address) -> Result<()> {
        self.scan.launch(
            2 * self.sm_count,
            MAX_THREADS,
            [start, bytes / 16, checksums],
        )
    }

    pub fn checksums(&self) -> usize {
        (2 * self.sm_count * MAX_THREADS / 32) as usize
    }

    pub fn norm(
        &self,
        [stream, residual, gains]: [Address; 3],
        rows: u32,
        width: u32,
    ) -> Result<()> {
        let (vectors, threads) = self.vectors_and_threads(rows, width)?;
        self.norm
            .launch(rows, threads, [stream, residual, gains, vectors])
    }

    pub fn rope(&self, [qkv, places]: [Address; 2], rows: u32, heads: HeadShape) -> Result<()> {
        if heads.dim > WIDEST_HEAD || !heads.dim.is_multiple_of(16) {
            return Err(Error::Unsupported(format!(
                "no RoPE kernel has heads of {}",
                heads.dim
            )));
        }
        let (_, threads) =
            self.vectors_and_threads(rows, (heads.query_width() + heads.kv_width()) / 2)?;
        let [rotated, head, width] =
            [heads.query + heads.kv, heads.dim / 8, heads.qkv_width() / 8].map(u64::from);
        self.rope
            .launch(rows, threads, [qkv, places, rotated, head, width])
    }

    pub fn store(
        &self,
        [qkv, places]: [Address; 2],
        cache: LayerKv,
        rows: u32,
        heads: HeadShape,
    ) -> Result<()> {
        let (vectors, threads) = self.vectors_and_threads(rows, heads.kv_width())?;
        let width = (heads.qkv_width() / 8).into();
        self.store.launch(
            rows,
            threads,
            [qkv, places, cache.keys, cache.values, vectors, width],
        )
    }

    pub fn activation(
        &self,
        [out, gate_and_up]: [Address; 2],
        rows: u32,
        width: u32,
    ) -> Result<()> {
        let (vectors, threads) = self.vectors_and_threads(rows, width)?;
        self.activation
            .launch(rows, threads, [out, gate_and_up, vectors])
    }

    pub fn gather(
        &self,
        [out, from, picks]: [Address; 3],
        each: u32,
        rows: u32,
        width: u32,
    ) -> Result<()> {
        let (vectors, threads) = self.vectors_and_threads(rows, width)?;
        self.gather
            .launch(rows, threads, [out, from, picks, each.into(), vectors])
    }

    pub fn sample(&self, [tokens, logits]: [Address; 2], rows: u32, vocab: u32) -> Result<()> {
        let (vectors, threads) = self.vectors_and_threads(rows, vocab)?;
        self.sample.launch(rows, threads, [tokens, logits, vectors])
    }

    /// A row's vectors, and its threads. Few rows need many threads each, to have loads in flight.
    fn vectors_and_threads(&self, rows: u32, width: u32) -> Result<(u64, u32)> {
        if width == 0 || !width.is_multiple_of(8) {
            return Err(Error::Unsupported(format!(
                "rows of {width} are not a multiple of 8 wide"
            )));
        }
        let max_threads = if rows < 4 * self.sm_count {
            MAX_THREADS
        } else {
            256
        };
        let vectors = width / 8;
        let threads = vectors.next_multiple_of(32).min(max_threads);
        Ok((vectors.into(), threads))
    }
}
