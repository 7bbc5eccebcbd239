//! Which shapes are timed.

use dryserve_cost::fit::Row;
use dryserve_cost::{DataSheet, Deployment, Precision};
use dryserve_sim::Runtime;

use crate::{Batch, Dense, Error, HeadShape, Job, Method, Result, Work};

const MOST_TOKENS: u32 = 16_384;
/// The output head sees a row for each request, not for each token.
const MOST_SAMPLED: u32 = 1024;
/// The most tokens in the KV cache of one decode batch.
const MOST_CACHED: u64 = 1 << 21;
/// Enough for a GEMM to be bound by arithmetic, and so by power.
const SUSTAINED_TOKENS: u32 = 4096;
/// How many published timings are repeated: of GEMMs, and of each kind of attention.
const PUBLISHED_GEMMS: usize = 120;
const PUBLISHED_ATTENTION: usize = 24;

/// The jobs of one calibration.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Plan {
    /// The jobs, in the order in which they run.
    pub jobs: Vec<Job>,
    /// What the deployment needs that is not timed, a sentence each.
    pub notes: Vec<String>,
    /// The published times of the jobs that repeat them.
    pub(crate) published: Vec<(Work, f64)>,
}

impl Plan {
    /// The kernels of `deployment`, on a machine that has `gpus` of `gpu` to offer it.
    pub fn new(deployment: &Deployment, gpu: &DataSheet, gpus: u32) -> Self {
        let (model, shapes) = (deployment.model(), deployment.shapes());
        let (heads, hidden) = (HeadShape::from(shapes.heads), model.hidden);
        let mut plan = Self::default();
        plan.add(Method::Burst, overheads());
        for tokens in [1, 16, 256, 4096, MOST_TOKENS] {
            let small = [
                Work::Norm {
                    tokens,
                    width: hidden,
                },
                Work::Rope { tokens, heads },
                Work::Activation {
                    tokens,
                    width: shapes.intermediate,
                },
                Work::Sample {
                    tokens: tokens.min(MOST_SAMPLED),
                    vocab: model.vocab,
                },
            ];
            plan.add(Method::Burst, small);
        }
        let gemms = |dtype, (n, k), most| {
            let counts = token_counts()
                .into_iter()
                .filter(move |&tokens| tokens <= most);
            counts.map(move |tokens| Work::Gemm {
                dtype,
                tokens,
                n,
                k,
            })
        };
        for dtype in [Precision::Bf16, Precision::Fp8]
            .into_iter()
            .filter(|&d| gpu.computes_in(d))
        {
            let linears = shapes.linears.iter();
            plan.add(
                Method::Burst,
                linears.flat_map(|&linear| gemms(dtype, linear, MOST_TOKENS)),
            );
        }
        plan.add(
            Method::Burst,
            gemms(Precision::Bf16, shapes.head, MOST_SAMPLED),
        );
        if let Some((local, all)) = shapes.experts.zip(model.experts) {
            plan.add(Method::Burst, experts(local, all.top_k, hidden));
        }
        if model.attention.latent.is_none() {
            let batches = prefills().into_iter().chain(decodes());
            plan.add(
                Method::Burst,
                batches.map(|batch| Work::Attention { heads, batch }),
            );
        }
        plan.add(Method::Burst, collectives(gpus.min(deployment.gpus())));
        if let Some(&(n, k)) = shapes
            .linears
            .iter()
            .max_by_key(|(n, k)| u64::from(*n) * u64::from(*k))
        {
            let work = Work::Gemm {
                dtype: Precision::Bf16,
                tokens: SUSTAINED_TOKENS,
                n,
                k,
            };
            plan.add(Method::Sustained, [work]);
        }
        Self {
            notes: untimed(deployment, gpus),
            ..plan
        }
    }

    /// Adds whole forward steps, which check the profile and take no part in its fit.
    pub fn add_steps(&mut self, deployment: &Deployment) -> Result<()> {
        let model = Dense::of(deployment)?;
        self.add(
            Method::Sustained,
            steps().map(|batch| Work::Step { model, batch }),
        );
        Ok(())
    }

    /// Adds an even sample of vLLM's bf16 timings in `published`, at sizes that servers run.
    /// They go first, while the card is as cool as it was for those.
    pub fn add_published(&mut self, published: &[Row]) -> Result<()> {
        let rows = published
            .iter()
            .filter(|row| row.engine == Some(Runtime::Vllm));
        let mut usual: Vec<_> = rows
            .filter_map(|row| Work::of_row(row).zip(row.time_us))
            .collect();
        usual.sort_by_key(|&(work, _)| work);
        usual.dedup_by_key(|&mut (work, _)| work);
        for (kind, count) in [PUBLISHED_GEMMS, PUBLISHED_ATTENTION, PUBLISHED_ATTENTION]
            .into_iter()
            .enumerate()
        {
            let all: Vec<_> = usual
                .iter()
                .filter(|(work, _)| usual_kind(work) == Some(kind))
                .collect();
            // An odd stride, so that it does not fall in step with the grid's even sides.
            let stride = all.len().div_ceil(count) | 1;
            self.published.extend(all.into_iter().step_by(stride));
        }
        if self.published.is_empty() {
            let problem = "the published tables have no bf16 GEMM or attention timings of vLLM";
            return Err(Error::Unsupported(problem.into()));
        }
        let jobs = self.published.iter().map(|&(work, _)| Job {
            method: Method::Published,
            work,
        });
        self.jobs.splice(0..0, jobs);
        Ok(())
    }

    fn add(&mut self, method: Method, works: impl IntoIterator<Item = Work>) {
        for job in works.into_iter().map(|work| Job { method, work }) {
            if !self.jobs.contains(&job) {
                self.jobs.push(job);
            }
        }
    }
}

impl Dense {
    /// The model of `deployment`, if whole steps of it can be run.
    pub fn of(deployment: &Deployment) -> Result<Self> {
        let model = deployment.model();
        let attention = model.attention;
        let is_plain = (model.experts, model.window, attention.latent) == (None, None, None)
            && !(attention.qk_norm.is_some() || attention.sinks)
            && (model.precision, model.kv_precision) == (Precision::Bf16, Precision::Bf16);
        if !is_plain || deployment.gpus() > 1 {
            let problem = "whole steps are run only for a bf16 model like Llama on one GPU; \
                           leave out --check-steps, or try --model llama-3.1-8b";
            return Err(Error::Unsupported(problem.into()));
        }
        let (layers, hidden, vocab) = (model.layers, model.hidden, model.vocab);
        let heads = deployment.shapes().heads.into();
        Ok(Self {
            layers,
            hidden,
            intermediate: model.intermediate,
            vocab,
            heads,
        })
    }
}

fn untimed(deployment: &Deployment, gpus: u32) -> Vec<String> {
    let model = deployment.model();
    let (weights, kv) = (model.precision, model.kv_precision);
    let gaps = [
        (
            model.attention.latent.is_some(),
            "Latent attention is".into(),
        ),
        (
            kv != Precision::Bf16,
            format!("Attention on an {kv} KV cache is"),
        ),
        (weights > Precision::Fp8, format!("GEMMs in {weights} are")),
        (
            model.experts.is_some() && weights != Precision::Bf16,
            format!("Experts in {weights} are"),
        ),
        (
            deployment.gpus() > 1 && gpus < 2,
            "With one GPU visible, collectives are".into(),
        ),
    ];
    let note = |what: String| format!("{what} not timed, and priced from the nearest timings.");
    gaps.into_iter()
        .filter_map(|(applies, what)| applies.then(|| note(what)))
        .collect()
}

fn doubling(from: u32, to: u32) -> impl Iterator<Item = u32> {
    (from.ilog2()..=to.ilog2()).map(|power| 1 << power)
}

fn pairs<const A: usize, const B: usize>(
    a: [u32; A],
    b: [u32; B],
) -> impl Iterator<Item = (u32, u32)> {
    a.into_iter().flat_map(move |a| b.map(|b| (a, b)))
}

/// Close enough to show waves, and on both sides of the edges of tiles.
fn token_counts() -> Vec<u32> {
    let ranges = [
        (16, 256, 16),
        (256, 1024, 64),
        (1024, 4096, 256),
        (4096, MOST_TOKENS, 2048),
    ];
    let mut counts = vec![1, 2, 4, 8, 17, 33, 65, 129, 193, 257, 385, 513, 769, 1025];
    counts.extend(
        ranges
            .into_iter()
            .flat_map(|(from, to, step)| (from..=to).step_by(step)),
    );
    counts.sort_unstable();
    counts.dedup();
    counts
}

fn overheads() -> impl Iterator<Item = Work> {
    let copies = [4 << 10, 1 << 20, 64 << 20].into_iter();
    [Work::GraphNode, Work::Launch, Work::GraphReplay]
        .into_iter()
        .chain([16 << 20, 1 << 30].map(|bytes| Work::Read { bytes }))
        .chain(copies.flat_map(|bytes| [Work::Upload { bytes }, Work::Download { bytes }]))
}

/// From the few experts that one token touches to all of them, with ever more tokens each.
fn experts((held, width): (u32, u32), top_k: u32, hidden: u32) -> Vec<Work> {
    let mut works = Vec::new();
    for experts in doubling(1, held).chain([held]) {
        let most = if experts == held {
            (MOST_TOKENS * top_k / held).clamp(4, MOST_TOKENS)
        } else {
            4
        };
        let top_k = top_k.min(experts);
        works.extend(doubling(1, most).map(|each| Work::Experts {
            experts,
            each,
            top_k,
            width,
            hidden,
        }));
    }
    works
}

/// cuDNN compiles a kernel for each shape, so these are few.
fn prefills() -> Vec<Batch> {
    let lone = doubling(16, MOST_TOKENS).chain([384, 768, 1536, 3072, 6144]);
    let many = pairs([4, 16, 64], [32, 128, 512, 2048]).filter(|(a, b)| a * b <= MOST_TOKENS);
    let chunks = pairs([128, 512, 2048, 8192], [512, 2048, 8192, 32_768]);
    lone.map(|chunk| Batch::prefill(1, chunk, 0))
        .chain(many.map(|(prompts, chunk)| Batch::prefill(prompts, chunk, 0)))
        .chain(chunks.map(|(chunk, prefix)| Batch::prefill(1, chunk, prefix)))
        .collect()
}

/// Few enough sizes on each axis for the fit to make every one a knot.
fn decodes() -> impl Iterator<Item = Batch> {
    let contexts = [16, 128, 256, 512, 1024, 2048, 4096, 8192, 32_768];
    let even = pairs([1, 2, 4, 8, 16, 32, 64, 128, 256, 512], contexts);
    let skewed = pairs([8, 32, 128], [512, 2048, 8192]);
    even.map(|(decodes, context)| Batch::decode(decodes, context))
        .chain(skewed.map(|(n, context)| Batch {
            skewed: true,
            ..Batch::decode(n, context)
        }))
        .filter(|batch| u64::from(batch.decodes * batch.context) <= MOST_CACHED)
}

fn collectives(most_gpus: u32) -> impl Iterator<Item = Work> {
    [2, 4, 8]
        .into_iter()
        .filter(move |&gpus| gpus <= most_gpus)
        .flat_map(|gpus| {
            doubling(4 << 10, 256 << 20).flat_map(move |bytes| {
                [
                    Work::AllReduce { gpus, bytes },
                    Work::AllGather { gpus, bytes },
                ]
            })
        })
}

/// Twelve each of decode, prefill and mixed batches, at sizes that lie off the fitted grid.
fn steps() -> impl Iterator<Item = Batch> {
    let decode = pairs([1, 6, 24, 56, 120, 200], [700, 1900]).map(|(decodes, context)| Batch {
        skewed: decodes >= 8 && context > 1000,
        ..Batch::decode(decodes, context)
    });
    let prefill = [(1, 200), (1, 900), (3, 600), (1, 3000), (6, 750), (1, 7000)]
        .into_iter()
        .flat_map(|(prompts, chunk)| {
            [0, 3000].map(|prefix| Batch::prefill(prompts, chunk, prefix))
        });
    let mixed = pairs([12, 40, 104], [300, 700, 1900, 3900]).map(|(decodes, chunk)| Batch {
        decodes,
        context: 1300,
        ..Batch::prefill(1, chunk, if chunk > 1000 { 1500 } else { 0 })
    });
    decode.chain(prefill).chain(mixed)
}

/// 0 for a GEMM, 1 for prefill and 2 for decode, if its sizes are those of a usual dense model.
fn usual_kind(work: &Work) -> Option<usize> {
    match *work {
        Work::Gemm { tokens, n, k, .. } => {
            let is_usual = |size| (2048..=16_384).contains(&size);
            (is_usual(n) && is_usual(k) && (1..=MOST_TOKENS).contains(&tokens)).then_some(0)
        }
        Work::Attention {
            heads:
                HeadShape {
                    query: 32 | 64,
                    kv: 8,
                    dim: 128,
                },
            batch,
        } => {
            let new = u64::from(batch.prompts) * u64::from(batch.chunk);
            let cached = u64::from(batch.decodes) * u64::from(batch.context);
            if batch.chunk >= 128 && (1..=MOST_TOKENS.into()).contains(&new) {
                Some(1)
            } else {
                (batch.context >= 256 && (1..=MOST_CACHED / 2).contains(&cached)).then_some(2)
            }
        }
        _ => None,
    }
}
