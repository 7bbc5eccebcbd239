//! One layer's attention: cuDNN's for the prompts if it serves, and otherwise `attention.cu`.
//!
//! As in the engines and their published timings, it starts by caching the new keys and values.

use std::rc::Rc;

use super::compile::{Kernel, Module};
use super::cudnn::Sdpa;
use super::layout::{Layout, PAGE, Tile};
use super::small::{Cache, Small};
use super::{Address, Gpu};
use crate::{Error, HeadShape, Library, Result};

pub(super) const HEAD_DIMS: [u32; 3] = [64, 128, 256];

/// The template arguments of `attend`.
#[derive(Debug, Clone, Copy)]
struct Tiling {
    warps: u32,
    rows: u32,
    keys: u32,
    stages: u32,
}

impl Tiling {
    /// As large as registers allow, so that each key that is read serves many rows.
    fn prefill(dim: u32) -> Self {
        Self {
            warps: 4,
            rows: if dim > 128 { 64 } else { 128 },
            keys: if dim > 128 { 32 } else { 64 },
            stages: 2,
        }
    }

    /// Lone warps with many reads in flight, since decoding is bound by memory.
    fn decode(dim: u32) -> Self {
        Self {
            warps: 1,
            rows: 16,
            keys: if dim > 128 { 16 } else { 32 },
            stages: 4,
        }
    }

    fn defines(self, name: &str) -> String {
        let Self {
            warps,
            rows,
            keys,
            stages,
        } = self;
        let all = [
            ("WARPS", warps),
            ("ROWS", rows),
            ("KEYS", keys),
            ("STAGES", stages),
        ];
        all.map(|(key, value)| format!("#define {name}_{key} {value}\n"))
            .concat()
    }

    fn shared_bytes(self, dim: u32) -> u32 {
        2 * dim * (self.rows + self.stages * self.keys)
    }
}

pub(super) fn source(dim: u32) -> String {
    let prefill = Tiling::prefill(dim).defines("PREFILL");
    let decode = Tiling::decode(dim).defines("DECODE");
    let text = include_str!("../../kernels/attention.cu");
    format!("#define HEAD_DIM {dim}\n#define PAGE {PAGE}\n{prefill}{decode}{text}")
}

/// Our kernels for one shape of heads.
pub(super) struct Attention {
    pub heads: HeadShape,
    prefill: Kernel<10>,
    decode: Kernel<10>,
    merge: Kernel<5>,
    /// Whether cuDNN runs the prompts where it can.
    pub uses_cudnn: bool,
}

/// The attention of one batch, ready for any layer's cache.
pub(super) struct Planned<'a> {
    small: &'a Small,
    kernels: Rc<Attention>,
    sdpa: Option<Sdpa>,
    /// The address and the count of each kernel's tiles or splits.
    lists: [(Address, u32); 3],
    tokens: u32,
    /// The position and the slot of each.
    pub places: Address,
    pages: Address,
    qkv: Address,
    out: Address,
    parts: Address,
    weights: Address,
}

impl Gpu {
    /// The kernels for `heads`, once they have passed their check. That clears the scratch memory.
    pub(super) fn attention(&self, heads: HeadShape) -> Result<Rc<Attention>> {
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
        let module = Module::new(&self.stream, &source(dim), self.card.capability)?;
        let load = |uses_cudnn| -> Result<_> {
            let prefill = module.kernel("prefill", Tiling::prefill(dim).shared_bytes(dim))?;
            let decode = module.kernel("decode", Tiling::decode(dim).shared_bytes(dim))?;
            let merge = module.kernel("merge", 0)?;
            let kernels = Rc::new(Attention {
                heads,
                prefill,
                decode,
                merge,
                uses_cudnn,
            });
            self.check_attention(&kernels).map(|()| kernels)
        };
        let own = load(false)?;
        let kernels = load(true).unwrap_or_else(|error| {
            self.note(format!("cuDNN's attention is not used: {error}."));
            own
        });
        self.memory.clear();
        self.attention.borrow_mut().insert(heads, kernels.clone());
        Ok(kernels)
    }

    /// Plans the attention of `layout`, from the queries in `qkv` into `out`.
    pub(super) fn plan_attention(
        &self,
        kernels: &Rc<Attention>,
        layout: &Layout,
        [qkv, out]: [Address; 2],
    ) -> Result<Planned<'_>> {
        let heads = kernels.heads;
        let memory = &self.memory;
        let group = heads.query / heads.kv;
        let tiling = Tiling::decode(heads.dim);
        let sdpa = (kernels.uses_cudnn && layout.batch.prompts > 0).then(|| {
            let planned = self.cudnn.plan(heads, layout.batch);
            planned
                .map_err(|error| self.note(format!("cuDNN refused some attention: {error}.")))
                .ok()
        });
        let wave = self.card.sm_count * kernels.decode.blocks_per_sm(32 * tiling.warps)?;
        let (decodes, splits) = layout.decode_tiles(group, tiling.rows, wave / heads.kv);
        let prefills = layout.prefill_tiles(group, Tiling::prefill(heads.dim).rows);
        let list = |tiles: &[Tile]| {
            memory
                .table(tiles.as_flattened())
                .map(|at| (at, tiles.len() as u32))
        };
        let parts = splits.iter().map(|&[.., parts]| parts as u64).sum::<u64>();
        let splits = (memory.table(splits.as_flattened())?, splits.len() as u32);
        Ok(Planned {
            small: &self.small,
            kernels: kernels.clone(),
            sdpa: sdpa.flatten(),
            lists: [list(&prefills)?, list(&decodes)?, splits],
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

impl Planned<'_> {
    pub fn library(&self) -> Library {
        if self.sdpa.is_some() {
            Library::Cudnn
        } else {
            Library::Dryserve
        }
    }

    pub fn run(&self, cache: Cache) -> Result<()> {
        let Self {
            pages,
            qkv,
            out,
            parts,
            weights,
            ..
        } = *self;
        let kernels = &self.kernels;
        let [prefills, decodes, splits] = self.lists;
        let HeadShape { query, kv, dim } = kernels.heads;
        let attend = |kernel: &Kernel<10>, tiling: Tiling, (tiles, count): (Address, u32)| {
            let Cache { keys, values } = cache;
            let all = [
                tiles,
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
            if count == 0 {
                Ok(())
            } else {
                kernel.launch(count * kv, 32 * tiling.warps, all)
            }
        };
        self.small
            .store([qkv, self.places], cache, self.tokens, kernels.heads)?;
        match &self.sdpa {
            Some(sdpa) => sdpa.run([qkv, cache.keys, cache.values, out])?,
            None => attend(&kernels.prefill, Tiling::prefill(dim), prefills)?,
        }
        attend(&kernels.decode, Tiling::decode(dim), decodes)?;
        match splits {
            (_, 0) => Ok(()),
            (at, count) => {
                kernels
                    .merge
                    .launch(count * query, 32, [at, parts, weights, out, query.into()])
            }
        }
    }
}
