//! The price of a step, from tables that are built once for a deployment.

mod attention;
mod in_model;
mod kernels;
mod layers;
mod routing;
mod table;
mod unsplit;

use dryserve_sim::{
    BatchShape, CostModel, DraftMethod, EngineFacts, FrontEnd, Graphs, Nanos, StepTime,
};
use serde::Serialize;

use self::attention::{Attention, Decodes};
pub(crate) use self::kernels::Kernels;
use self::layers::Layers;
use self::table::Curve;
use crate::Tuning;
use crate::memory::drafter_share;
use crate::shard::Shard;

/// An API server takes about as long over a request as over this many of its tokens.
const REQUEST_TOKENS: f64 = 500.0;
/// Decode batches up to this size have their price worked out ahead.
const MOST_PREPARED: u32 = 1024;

/// Where the time of a step goes. The parts add up to its host and device times.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Breakdown {
    /// Projections, dense MLPs, shared experts and the output head.
    pub gemm: Nanos,
    /// Attention.
    pub attention: Nanos,
    /// Routed experts.
    pub experts: Nanos,
    /// Traffic between GPUs.
    pub collectives: Nanos,
    /// Norms, activations, sampling and other small kernels.
    pub elementwise: Nanos,
    /// What tokens that belong to no request add.
    pub padding: Nanos,
    /// The passes of a speculative drafter.
    pub drafting: Nanos,
    /// The device's wait for kernels that the host launches one by one.
    pub launch: Nanos,
    /// Scheduling, preparing inputs and handling outputs. Overlap may hide it.
    pub host: Nanos,
}

impl Breakdown {
    /// Each part with its name.
    pub fn parts(&self) -> [(&'static str, Nanos); 9] {
        [
            ("gemm", self.gemm),
            ("attention", self.attention),
            ("experts", self.experts),
            ("collectives", self.collectives),
            ("elementwise", self.elementwise),
            ("padding", self.padding),
            ("drafting", self.drafting),
            ("launch", self.launch),
            ("host", self.host),
        ]
    }
}

/// The time of a step's kernels in microseconds, by kind.
#[derive(Debug, Clone, Copy, Default)]
struct Pass {
    gemm: f64,
    elementwise: f64,
    collectives: f64,
    experts: f64,
    attention: f64,
    drafting: f64,
    /// The part of `gemm` that the power limit adds, and what `attention` wins back of it.
    heat: f64,
    relief: f64,
}

impl Pass {
    /// Attention is added last, so that a sum without it can be prepared.
    fn total(&self) -> f64 {
        self.gemm
            + self.elementwise
            + self.collectives
            + self.experts
            + self.drafting
            + (self.attention - self.relief)
    }
}

/// The price of a step in microseconds, before its parts are joined.
#[derive(Debug, Clone, Copy)]
struct Price {
    kernels: f64,
    /// The least that the device's time can be, given how fast the host launches kernels.
    launching: f64,
    host: Nanos,
}

impl Price {
    #[inline]
    fn time(self) -> StepTime {
        let device = if self.kernels > self.launching {
            self.kernels
        } else {
            self.launching
        };
        // A signed count converts in one instruction, and no step is negative or takes centuries.
        StepTime {
            host: self.host,
            device: Nanos((device * 1e3 + 0.5) as i64 as u64),
        }
    }
}

/// One instruction, where `f64::min` takes several to handle NaN.
#[inline]
fn lesser(a: f64, b: f64) -> f64 {
    if a < b { a } else { b }
}

/// A drafter that runs on the device.
#[derive(Debug, Clone, Copy)]
struct Drafter {
    passes: f64,
    /// Its layers' cost as a share of the target model's.
    body: f64,
    /// The same for its output head.
    head: f64,
}

/// Prices the steps of one deployment under one engine.
#[derive(Debug, Clone)]
pub struct StepModel {
    /// GEMMs, small kernels and collectives of the layers, by a rank's tokens, and their heat.
    body: Curve<4>,
    /// The first three for the output head, by a rank's rows of logits.
    head: Curve<3>,
    /// The routed experts, by the tokens of all ranks.
    experts: Curve<1>,
    /// The traffic to and from them, by the tokens of the fullest rank.
    exchange: Curve<1>,
    attention: Attention,
    drafter: Option<Drafter>,
    graphs: Graphs,
    overlap: bool,
    /// The host's time to launch a pass without graphs.
    eager_us: f64,
    /// The same with piecewise graphs.
    piecewise_us: f64,
    /// The heat that a microsecond of decode attention takes away.
    relief: f64,
    tuning: Tuning,
    /// The price without attention of a lone rank's plain decode batch and its heat, by its size from 1.
    prepared: Vec<(Price, f64, Decodes)>,
}

impl StepModel {
    pub(crate) fn new(
        shard: &Shard,
        kernels: &Kernels,
        facts: &EngineFacts,
        tuning: Tuning,
    ) -> Self {
        let layers = Layers::new(shard, kernels, facts.runtime, tuning);
        let body = drafter_share(shard, facts);
        let drafter = facts
            .speculation
            .filter(|_| body > 0.0)
            .map(|speculation| Drafter {
                passes: speculation.tokens.into(),
                body,
                // A smaller model has the same vocabulary, and its width goes with the cube root.
                head: if speculation.method == DraftMethod::Eagle {
                    1.0
                } else {
                    libm::cbrt(body)
                },
            });
        let mut model = Self {
            body: Curve::new(|tokens| layers.body(tokens)),
            head: Curve::new(|rows| layers.head(rows)),
            experts: Curve::new(|tokens| [layers.experts(tokens)]),
            exchange: Curve::new(|tokens| [layers.exchange(tokens)]),
            attention: Attention::new(
                shard,
                &layers,
                kernels.gpu,
                facts.runtime,
                tuning.decode_skew,
            ),
            drafter,
            graphs: facts.graphs.clone(),
            overlap: facts.overlap,
            eager_us: layers.launches() * tuning.eager_layer_us,
            piecewise_us: layers.piecewise_launches() * tuning.eager_layer_us,
            relief: layers.relief(),
            tuning,
            prepared: Vec::new(),
        };
        if drafter.is_none() {
            let prepare = |n| {
                let ranks = [BatchShape {
                    tokens: n,
                    decodes: n,
                    sampled: n,
                    ..Default::default()
                }];
                let (pass, price) = model.work(&ranks);
                Some((
                    Price {
                        kernels: Pass {
                            attention: 0.0,
                            relief: 0.0,
                            ..pass
                        }
                        .total(),
                        ..price
                    },
                    pass.heat,
                    model.attention.prepare(n)?,
                ))
            };
            model.prepared = (1..=facts.max_num_seqs.min(MOST_PREPARED))
                .filter_map(prepare)
                .collect();
        }
        model
    }

    /// Where the time of the step goes. The parts of a rank are those of the slowest.
    pub fn breakdown(&self, ranks: &[BatchShape]) -> Breakdown {
        let (padded, price) = self.work(ranks);
        let real = self.pass(ranks, |shape| {
            shape.tokens.saturating_sub(shape.padding_tokens)
        });
        let time = price.time();
        // Each part takes what is left at most, so that rounding never breaks the sum.
        let mut left = time.device;
        let mut take = |micros: f64| {
            let part = Nanos::from_micros(micros).min(left);
            left = left - part;
            part
        };
        Breakdown {
            attention: take(real.attention),
            experts: take(real.experts),
            collectives: take(real.collectives),
            elementwise: take(real.elementwise),
            padding: take(padded.total() - real.total()),
            drafting: take(real.drafting),
            launch: take(price.launching - price.kernels),
            gemm: take(f64::INFINITY),
            host: time.host,
        }
    }

    /// Kept out of line, so that a prepared price does not set up this one's frame.
    #[inline(never)]
    fn unprepared(&self, ranks: &[BatchShape]) -> StepTime {
        self.work(ranks).1.time()
    }

    fn work(&self, ranks: &[BatchShape]) -> (Pass, Price) {
        // Ranks in lockstep all run the graph that the fullest needs, or all run eagerly.
        let (mut widest, mut requests, mut scanned, mut has_context) = (0, 0, 0, false);
        for shape in ranks {
            widest = widest.max(shape.tokens);
            requests = requests.max(shape.decodes as usize + shape.chunks.len());
            scanned = scanned.max(shape.scanned_host_pages);
            has_context |= shape.has_context();
        }
        let graph = self.graphs.size_for(widest, has_context);
        let pass = self.pass(ranks, |shape| graph.unwrap_or(shape.tokens));
        let Tuning {
            host_step_us,
            host_request_us,
            offload_scan_ns,
            ..
        } = self.tuning;
        let host = host_step_us
            + host_request_us * requests as f64
            + offload_scan_ns * 1e-3 * f64::from(scanned);

        // A host that is busy launching cannot prepare the next step meanwhile.
        let unhidden = if self.overlap { host } else { 0.0 };
        let launching = match graph {
            None => self.eager_us + unhidden,
            Some(_) if self.graphs.are_piecewise(has_context) => self.piecewise_us + unhidden,
            Some(_) => 0.0,
        };
        (
            pass,
            Price {
                kernels: pass.total(),
                launching,
                host: Nanos::from_micros(host),
            },
        )
    }

    /// The slowest rank's own kernels, and the experts that all ranks share.
    fn pass(&self, ranks: &[BatchShape], tokens: impl Fn(&BatchShape) -> u32) -> Pass {
        let (mut slowest, mut pooled, mut widest) = (Pass::default(), 0.0, 0);
        for shape in ranks {
            let pass = self.rank(shape, tokens(shape).into());
            if pass.total() > slowest.total() {
                slowest = pass;
            }
            pooled += f64::from(tokens(shape));
            widest = widest.max(tokens(shape));
        }
        let ([experts], [exchange]) = (self.experts.at(pooled), self.exchange.at(widest.into()));
        Pass {
            experts,
            collectives: slowest.collectives + exchange,
            ..slowest
        }
    }

    fn rank(&self, shape: &BatchShape, tokens: f64) -> Pass {
        let body = self.body.at(tokens);
        let head = self
            .head
            .at(f64::from(shape.sampled) + f64::from(shape.drafts));
        let [gemm, elementwise, collectives] = std::array::from_fn(|part| body[part] + head[part]);
        let attention = self.attention.time(shape);
        let drafting = self
            .drafter
            .map_or(0.0, |drafter| self.drafting(drafter, shape, attention));
        let heat = body[3];
        let relief = if shape.has_context() {
            0.0
        } else {
            lesser(heat, self.relief * attention)
        };
        Pass {
            gemm,
            elementwise,
            collectives,
            experts: 0.0,
            attention,
            drafting,
            heat,
            relief,
        }
    }

    /// The drafter's first pass takes all the step's tokens, and each later one a token a request.
    fn drafting(&self, drafter: Drafter, shape: &BatchShape, attention: f64) -> f64 {
        let layers =
            |n: u32| self.body.at(n.into())[..3].iter().sum::<f64>() + self.experts.at(n.into())[0];
        let first = drafter.body * (layers(shape.tokens) + attention);
        if shape.sampled == 0 {
            return first;
        }
        let later = drafter.body * (layers(shape.sampled) + self.attention.decodes(shape));
        let head = drafter.head * self.head.at(shape.sampled.into()).iter().sum::<f64>();
        first + (drafter.passes - 1.0).max(0.0) * later + drafter.passes * head
    }
}

impl CostModel for StepModel {
    #[inline]
    fn price(&self, ranks: &[BatchShape]) -> StepTime {
        if let [shape] = ranks
            && !shape.has_context()
            && (shape.tokens, shape.sampled, shape.drafts) == (shape.decodes, shape.decodes, 0)
            && shape.scanned_host_pages == 0
            && let Some(&(price, heat, decodes)) =
                self.prepared.get((shape.decodes as usize).wrapping_sub(1))
        {
            let attention = self.attention.prepared(decodes, shape);
            let kernels = price.kernels + (attention - lesser(heat, self.relief * attention));
            return Price { kernels, ..price }.time();
        }
        self.unprepared(ranks)
    }

    fn sliding_window(&self) -> Option<u32> {
        self.attention.window()
    }

    fn front_end(&self, prompt_len: u32) -> FrontEnd {
        let Tuning {
            intake_token_us,
            delivery_us,
            ..
        } = self.tuning;
        FrontEnd {
            intake: Nanos::from_micros(intake_token_us * (REQUEST_TOKENS + f64::from(prompt_len))),
            delivery: Nanos::from_micros(delivery_us),
        }
    }
}
