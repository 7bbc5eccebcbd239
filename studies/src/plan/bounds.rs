//! What no scheduler could do, however many replicas it had.
//!
//! Each bound gives a fleet every benefit: a cache that forgets nothing, no host time and no
//! company in a batch. So a fleet that a bound rules out would also miss if it were simulated.

use dryserve_reports::text::{count, millis};
use dryserve_reports::{Latency, Statistic};
use dryserve_sim::{BatchShape, Chunk, CostModel, Nanos, Workload};

use crate::Fleet;
use crate::jobs::decisive_misses;
use crate::verdict::{Goodput, Targets, longest_request};

/// Fitted kernel times do not rise perfectly smoothly, so a bound counts at this share of itself.
const SLACK: f64 = 0.85;
/// The smallest chunk in which a prompt is priced, and one that may be quicker than larger ones.
const CHUNKS: (u32, u32) = (256, 8192);

/// What a workload asks of any fleet.
#[derive(Debug, Clone)]
pub(super) struct Demand {
    needs: Vec<Need>,
    /// The share of prompt tokens that a perfect cache would have.
    pub reusable: f64,
    /// When the last request is sent, unless that depends on the fleet.
    span: Option<Nanos>,
    longest_context: u32,
}

/// One target, and the request that decides it.
#[derive(Debug, Clone)]
struct Need {
    latency: Latency,
    limit_ms: f64,
    /// Which request that is, such as `p99`.
    rank: String,
    /// Its prompt tokens that no cache could have, and its output tokens.
    prompt: u32,
    output: u32,
    /// The fewest prompt tokens that must be computed in time.
    work: u64,
}

impl Demand {
    pub fn new(workload: &Workload, targets: &Targets) -> Self {
        let (requests, uncached) = (&workload.requests, uncached_tokens(workload));
        let sorted = |class: Option<usize>| {
            let members = requests.iter().zip(&uncached);
            let members = members.filter(|(request, _)| {
                class.is_none_or(|class| class == usize::from(request.class))
            });
            let (mut prompts, mut outputs): (Vec<_>, Vec<_>) = members
                .map(|(request, &prompt)| (prompt, request.output_len.min(request.max_tokens)))
                .unzip();
            prompts.sort_unstable();
            outputs.sort_unstable();
            [prompts, outputs]
        };
        let (all, mut needs) = (sorted(None), Vec::new());
        for slo in &targets.slos {
            let misses = match slo.key.statistic {
                Statistic::Percentile(percent) => Some(decisive_misses(requests.len(), percent)),
                Statistic::Mean => None,
            };
            needs.extend(Need::new(
                slo.key.latency,
                slo.limit_ms,
                slo.key.statistic.to_string(),
                misses,
                &all,
            ));
        }
        for Goodput {
            index,
            class,
            share,
        } in &targets.goodputs
        {
            let own = sorted(Some(usize::from(*index)));
            let misses = ((1.0 - share) * own[0].len() as f64 + 1e-6) as usize + 1;
            let rank = format!(
                "{} {}",
                class.name,
                Statistic::Percentile((share * 1e6).round() / 1e4)
            );
            for (latency, limit) in [
                (Latency::Ttft, class.ttft_target),
                (Latency::Tpot, class.tpot_target),
            ] {
                needs.extend(limit.and_then(|limit| {
                    Need::new(latency, limit.as_millis(), rank.clone(), Some(misses), &own)
                }));
            }
        }
        let is_paced =
            workload.max_concurrency.is_none() && requests.iter().all(|request| !request.follow_up);
        let prompt_tokens = total(requests.iter().map(|request| request.prompt_len));
        Self {
            needs,
            reusable: 1.0 - total(uncached) as f64 / prompt_tokens.max(1) as f64,
            span: requests
                .iter()
                .map(|request| request.arrival)
                .max()
                .filter(|_| is_paced),
            longest_context: longest_request(workload),
        }
    }

    /// The worst that any target fares when its deciding request has a replica to itself: the
    /// latency over the limit, and a clause that says so.
    ///
    /// No number of replicas passes if a request is over the fleet's `context_limit`.
    pub fn floor(&self, fleet: &Fleet, context_limit: u32) -> Floor {
        if context_limit < self.longest_context {
            let reason = format!(
                "the context limit of {} tokens is under the load's longest request, of {} tokens",
                count(context_limit.into()),
                count(self.longest_context.into())
            );
            return Floor {
                strain: f64::INFINITY,
                reason,
            };
        }
        let tokens_per_step = 1 + fleet.facts().drafts();
        let alone = BatchShape {
            tokens: 1,
            decodes: 1,
            sampled: 1,
            kv_tokens: 1,
            windowed_kv_tokens: 1,
            longest_kv: 1,
            ..BatchShape::default()
        };
        let token_ms = device_ms(fleet, alone) / f64::from(tokens_per_step);
        let floor = |need: &Need| {
            let (rank, prompt_ms) = (
                &need.rank,
                prompt_ms(fleet.prefill.as_deref().unwrap_or(fleet), need.prompt),
            );
            let answer_ms = token_ms * f64::from(need.output - 1);
            let (ms, what) = match need.latency {
                Latency::Tpot | Latency::Itl => (
                    token_ms * f64::from(need.output > 1),
                    "one token of one request".to_owned(),
                ),
                Latency::E2el if answer_ms > prompt_ms => (
                    answer_ms,
                    format!("the {rank} answer ({} tokens)", count(need.output.into())),
                ),
                Latency::Ttft | Latency::E2el => {
                    let cached = if self.reusable > 0.01 {
                        " that no cache could have"
                    } else {
                        ""
                    };
                    (
                        prompt_ms,
                        format!(
                            "the {rank} prompt ({} tokens{cached})",
                            count(need.prompt.into())
                        ),
                    )
                }
            };
            let name = need.latency.name().to_uppercase();
            let reason = format!(
                "{what} alone takes {} at this parallelism, against a {name} target of {}",
                millis(ms),
                millis(need.limit_ms)
            );
            Floor {
                strain: ms / need.limit_ms,
                reason,
            }
        };
        self.needs
            .iter()
            .map(floor)
            .max_by(|a, b| a.strain.total_cmp(&b.strain))
            .unwrap_or_default()
    }

    /// The fewest replicas that could compute the prompts in time, at their best rate.
    pub fn fewest_replicas(&self, fleet: &Fleet) -> u32 {
        let Some(span) = self.span else { return 1 };
        let batches = [1024, 2048, 4096, 8192, 16_384]
            .into_iter()
            .flat_map(|tokens| [(tokens, 128), (tokens, 1024)]);
        let per_token = batches.map(|(tokens, chunk): (u32, u32)| {
            let chunks = vec![
                Chunk {
                    tokens: chunk,
                    prefix: 0
                };
                (tokens / chunk) as usize
            ];
            device_ms(
                fleet,
                BatchShape {
                    tokens,
                    chunks,
                    ..BatchShape::default()
                },
            ) / f64::from(tokens)
        });
        let lanes = fleet.facts().pipeline_stages * fleet.deployment.platform().data_parallel_size;
        let token_ms = SLACK * per_token.fold(f64::INFINITY, f64::min) / f64::from(lanes);
        let needs = self
            .needs
            .iter()
            .filter(|need| matches!(need.latency, Latency::Ttft | Latency::E2el));
        let replicas =
            needs.map(|need| need.work as f64 * token_ms / (span.as_millis() + need.limit_ms));
        replicas.fold(1.0, f64::max).ceil() as u32
    }
}

/// How a target fares at best.
#[derive(Debug, Clone, Default)]
pub(super) struct Floor {
    pub strain: f64,
    pub reason: String,
}

impl Floor {
    pub fn is_out_of_reach(&self) -> bool {
        self.strain * SLACK > 1.0
    }
}

impl Need {
    /// A target that so many `misses` of the `sorted` prompts and outputs break, or one on their mean.
    fn new(
        latency: Latency,
        limit_ms: f64,
        rank: String,
        misses: Option<usize>,
        sorted: &[Vec<u32>; 2],
    ) -> Option<Self> {
        let length = Some(sorted[0].len()).filter(|&length| length > 0)?;
        let ([prompt, output], work) = match misses {
            Some(misses) => {
                let index = length.checked_sub(misses)?;
                (
                    sorted.each_ref().map(|values| values[index]),
                    total(sorted[0][..=index].iter().copied()),
                )
            }
            None => (
                sorted
                    .each_ref()
                    .map(|values| (total(values.iter().copied()) / length as u64) as u32),
                0,
            ),
        };
        Some(Self {
            latency,
            limit_ms,
            rank,
            prompt,
            output: output.max(1),
            work,
        })
    }
}

fn total(tokens: impl IntoIterator<Item = u32>) -> u64 {
    tokens.into_iter().map(u64::from).sum()
}

fn device_ms(fleet: &Fleet, shape: BatchShape) -> f64 {
    fleet.step_model().price(&[shape]).device.as_millis()
}

/// The time of a prompt in the largest chunks that the budget allows, with every pipeline stage kept busy.
fn prompt_ms(fleet: &Fleet, tokens: u32) -> f64 {
    let chunk_ms = |prefix: u32, tokens: u32| {
        device_ms(
            fleet,
            BatchShape {
                tokens,
                chunks: vec![Chunk { tokens, prefix }],
                ..BatchShape::default()
            },
        )
    };
    let chunked = |chunk: u32| {
        let prefixes = (0..tokens).step_by(chunk as usize);
        prefixes
            .map(|prefix| chunk_ms(prefix, chunk.min(tokens - prefix)))
            .sum::<f64>()
    };
    let budget = fleet
        .contract()
        .token_budget
        .map(|_| fleet.facts().max_num_batched_tokens);
    let largest = budget.unwrap_or(u32::MAX).max(CHUNKS.0);
    chunked(largest).min(chunked(largest.min(CHUNKS.1))) / f64::from(fleet.facts().pipeline_stages)
}

/// The tokens of each prompt that no earlier request had. A follow-up is taken to have none, since
/// the order in which those are sent depends on the fleet.
fn uncached_tokens(workload: &Workload) -> Vec<u32> {
    let mut seen = Vec::new();
    let uncached = |request: &dryserve_sim::Request| {
        let mut hit = 0;
        for part in workload.corpus.ancestors(request.transcript()) {
            let index = part.segment().number() as usize;
            seen.resize(seen.len().max(index + 1), 0);
            hit = part.tokens().min(seen[index]);
            seen[index] = part.tokens().max(seen[index]);
            if hit > 0 {
                break;
            }
        }
        if request.follow_up {
            0
        } else {
            request.prompt_len.saturating_sub(hit)
        }
    };
    workload.requests.iter().map(uncached).collect()
}
