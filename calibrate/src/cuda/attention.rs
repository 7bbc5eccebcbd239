//! One layer's attention: cuDNN's for the prompts if it serves, and otherwise `attention.cu`.
//!
//! As in the engines and their published timings, it starts by caching the new keys and values.

use std::rc::Rc;

use super::attention_kernels::{AttentionKernels, HEAD_DIMS, Tiling, source};
use super::common::Address;
use super::compile::{CudaKernel, KernelModule};
use super::cudnn::Sdpa;
use super::gpu::Gpu;
use super::layout::{BatchLayout, Tile};
use super::small::{LayerKv, SmallKernels};
use crate::{Error, HeadShape, Library, Result};

/// A table of tiles or splits in device memory.
#[derive(Clone, Copy)]
struct DeviceList {
    start: Address,
    count: u32,
}

/// The attention of one batch, ready for any layer's cache.
pub(super) struct PlannedAttention<'a> {
    small: &'a SmallKernels,
    kernels: Rc<AttentionKernels>,
    sdpa: Option<Sdpa>,
    prefill_tiles: DeviceList,
    decode_tiles: DeviceList,
    /// The decodes that are split over several tiles, whose parts must be merged.
    splits: DeviceList,
    tokens: u32,
    /// Each new token's position in its request and slot in the KV cache.
    pub places: Address,
    pages: Address,
    qkv: Address,
    out: Address,
    /// The partial outputs of split decodes, and the softmax weight of each.
    parts: Address,
    weights: Address,
}

impl Gpu {
    /// The kernels for `heads`, once they have passed their check. That clears the scratch memory.
    pub(super) fn attention(&self, heads: HeadShape) -> Result<Rc<AttentionKernels>> {
        if let Some(known) = self.attention.borrow().get(&heads) {
            return Ok(known.clone());
        }
        let HeadShape { query, kv, dim } = heads;
        if !HEAD_DIMS.contains(&dim) || query == 0 || !query.is_multiple_of(kv) {
            let shape = format!("{query} heads of {dim} on {kv} KV heads");
            return Err(Error::Unsupported(format!(
                "no attention kernel has {shape}"
            )));
        }
        let module = KernelModule::new(&self.stream, &source(dim), self.card.capability)?;
        let load = |uses_cudnn| -> Result<_> {
            let prefill = module.kernel("prefill", Tiling::prefill(dim).shared_bytes(dim))?;
            let decode = module.kernel("decode", Tiling::decode(dim).shared_bytes(dim))?;
            let merge = module.kernel("merge", 0)?;
            let kernels = Rc::new(AttentionKernels {
                heads,
                prefill,
                decode,
                merge,
                uses_cudnn,
            });
            self.check_attention(&kernels)?;
            Ok(kernels)
        };
        let own = load(false)?;
        let kernels = match load(true) {
            Ok(with_cudnn) => with_cudnn,
            Err(error) => {
                self.note(format!("cuDNN's attention is not used: {error}."));
                own
            }
        };
        self.memory.clear();
        self.attention.borrow_mut().insert(heads, kernels.clone());
        Ok(kernels)
    }

    /// Plans the attention of `layout`, from the queries in `qkv` into `out`.
    pub(super) fn plan_attention(
        &self,
        kernels: &Rc<AttentionKernels>,
        layout: &BatchLayout,
        [qkv, out]: [Address; 2],
    ) -> Result<PlannedAttention<'_>> {
        let heads = kernels.heads;
        let memory = &self.memory;
        let group = heads.query / heads.kv;
        let tiling = Tiling::decode(heads.dim);
        let mut sdpa = None;
        if kernels.uses_cudnn && layout.batch.prompts > 0 {
            match self.cudnn.plan(heads, layout.batch) {
                Ok(planned) => sdpa = Some(planned),
                Err(error) => self.note(format!("cuDNN refused some attention: {error}.")),
            }
        }
        let wave = self.card.sm_count * kernels.decode.blocks_per_sm(32 * tiling.warps)?;
        let (decodes, splits) = layout.decode_tiles(group, tiling.rows, wave / heads.kv);
        let prefills = layout.prefill_tiles(group, Tiling::prefill(heads.dim).rows);
        let upload = |tiles: &[Tile]| -> Result<_> {
            Ok(DeviceList {
                start: memory.table(tiles.as_flattened())?,
                count: tiles.len() as u32,
            })
        };
        let parts = splits.iter().map(|&[.., parts]| parts as u64).sum::<u64>();
        let splits = DeviceList {
            start: memory.table(splits.as_flattened())?,
            count: splits.len() as u32,
        };
        Ok(PlannedAttention {
            small: &self.small,
            kernels: kernels.clone(),
            sdpa,
            prefill_tiles: upload(&prefills)?,
            decode_tiles: upload(&decodes)?,
            splits,
            tokens: layout.batch.tokens(),
            places: memory.table(layout.places().as_flattened())?,
            pages: memory.table(&layout.pages)?,
            parts: memory
                .tables
                .take(4 * parts * u64::from(heads.query_width()))?,
            weights: memory.tables.take(4 * parts * u64::from(heads.query))?,
            qkv,
            out,
        })
    }
}

impl PlannedAttention<'_> {
    pub fn library(&self) -> Library {
        if self.sdpa.is_some() {
            Library::Cudnn
        } else {
            Library::Dryserve
        }
    }

    pub fn run(&self, cache: LayerKv) -> Result<()> {
        let Self {
            pages,
            qkv,
            out,
            parts,
            weights,
            ..
        } = *self;
        let kernels = &self.kernels;

        let HeadShape { query, kv, dim } = kernels.heads;
        let attend = |kernel: &CudaKernel<10>, tiling: Tiling, tiles: DeviceList| {
            let LayerKv { keys, values } = cache;
            let arguments = [
                tiles.start,
                pages,
                qkv,
                keys,
                values,
                out,
                parts,
                weights,
                query.into(),
                kv.into(),
            ];
            if tiles.count == 0 {
                return Ok(());
            }
            kernel.launch(tiles.count * kv, 32 * tiling.warps, arguments)
        };
        self.small
            .store([qkv, self.places], cache, self.tokens, kernels.heads)?;
        match &self.sdpa {
            Some(sdpa) => sdpa.run([qkv, cache.keys, cache.values, out])?,
            None => attend(&kernels.prefill, Tiling::prefill(dim), self.prefill_tiles)?,
        }
        attend(&kernels.decode, Tiling::decode(dim), self.decode_tiles)?;
        if self.splits.count == 0 {
            return Ok(());
        }
        let arguments = [self.splits.start, parts, weights, out, query.into()];
        kernels
            .merge
            .launch(self.splits.count * query, 32, arguments)
    }
}
