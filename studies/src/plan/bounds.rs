//! What no scheduler could do, however many replicas it had.
//!
//! Each bound gives a fleet every benefit: a cache that forgets nothing, no host time and no
//! company in a batch. So a fleet that a bound rules out would also miss if it were simulated.

use dryserve_reports::text::{count, millis};
use dryserve_reports::{Latency, Statistic};
use dryserve_sim::{BatchShape, Chunk, CostModel, Nanos, Request, Workload};

use crate::Fleet;
use crate::jobs::decisive_misses;
use crate::verdict::{Goodput, Targets, longest_request};

/// Fitted kernel times do not rise perfectly smoothly, so a bound counts at this share of itself.
const SLACK: f64 = 0.85;
/// The smallest chunk in which a prompt is priced.
const MIN_CHUNK_TOKENS: u32 = 256;
/// A chunk that may be quicker, for each token, than larger ones.
const EFFICIENT_CHUNK_TOKENS: u32 = 8192;
/// The batches, and the prompts in them, among which a replica's best prefill rate is sought.
const BATCH_TOKENS: [u32; 5] = [1024, 2048, 4096, 8192, 16_384];
const PROMPT_TOKENS: [u32; 2] = [128, 1024];

/// What a workload asks of any fleet.
#[derive(Debug, Clone)]
pub(super) struct Demand {
    deciding: Vec<DecidingRequest>,
    /// The share of prompt tokens that a perfect cache would have.
    pub reusable_share: f64,
    /// When the last request is sent, unless that depends on the fleet.
    last_sent: Option<Nanos>,
    longest_request_tokens: u32,
}

/// The request that decides a target: if it is too slow, so are too many others.
#[derive(Debug, Clone)]
struct DecidingRequest {
    latency: Latency,
    limit_ms: f64,
    /// Which request it is, such as `p99`.
    rank: String,
    lengths: DecidingLengths,
}

#[derive(Debug, Clone, Copy)]
struct DecidingLengths {
    /// The prompt tokens that no cache could have.
    prompt_tokens: u32,
    output_tokens: u32,
    /// Those of all the prompts up to this one in length, which must be computed in time.
    prefill_tokens: u64,
}

/// The uncached prompt lengths and the output lengths of some requests, each in rising order.
struct SortedLengths {
    prompts: Vec<u32>,
    outputs: Vec<u32>,
}

/// How the tightest target fares if its deciding request has a replica to itself.
#[derive(Debug, Clone, Default)]
pub(super) struct BestCase {
    /// Its latency over its limit.
    pub share_of_limit: f64,
    /// A clause that says so.
    pub reason: String,
}

impl BestCase {
    pub fn is_out_of_reach(&self) -> bool {
        self.share_of_limit * SLACK > 1.0
    }
}

impl Demand {
    pub fn new(workload: &Workload, targets: &Targets) -> Self {
        let requests = &workload.requests;
        let uncached = uncached_tokens(workload);
        let mut deciding = Vec::new();

        let all = SortedLengths::of(requests, &uncached, None);
        for slo in &targets.slos {
            let lengths = match slo.key.statistic {
                Statistic::Mean => all.mean(),
                Statistic::Percentile(percent) => {
                    all.deciding(decisive_misses(requests.len(), percent))
                }
            };
            deciding.extend(lengths.map(|lengths| DecidingRequest {
                latency: slo.key.latency,
                limit_ms: slo.limit_ms,
                rank: slo.key.statistic.to_string(),
                lengths,
            }));
        }
        for goodput in &targets.goodputs {
            let members = SortedLengths::of(requests, &uncached, Some(goodput.index));
            deciding.extend(DecidingRequest::of_goodput(goodput, &members));
        }

        let has_own_times =
            workload.max_concurrency.is_none() && requests.iter().all(|request| !request.follow_up);
        let last_arrival = requests.iter().map(|request| request.arrival).max();
        let prompt_tokens: u64 = requests
            .iter()
            .map(|request| u64::from(request.prompt_len))
            .sum();
        Self {
            deciding,
            reusable_share: 1.0 - total(&uncached) as f64 / prompt_tokens.max(1) as f64,
            last_sent: last_arrival.filter(|_| has_own_times),
            longest_request_tokens: longest_request(workload),
        }
    }

    /// The best case of `fleet`. There is no hope if a request is over its `context_limit`.
    pub fn best_case(&self, fleet: &Fleet, context_limit: u32) -> BestCase {
        if context_limit < self.longest_request_tokens {
            let reason = format!(
                "the context limit of {} tokens is under the load's longest request, of {} tokens",
                count(context_limit.into()),
                count(self.longest_request_tokens.into())
            );
            return BestCase {
                share_of_limit: f64::INFINITY,
                reason,
            };
        }
        let token_ms = decode_token_ms(fleet);
        let cases = self
            .deciding
            .iter()
            .map(|request| self.alone(request, fleet, token_ms));
        cases
            .max_by(|a, b| a.share_of_limit.total_cmp(&b.share_of_limit))
            .unwrap_or_default()
    }

    /// The fewest replicas that could compute the prompts in time, at their best rate.
    pub fn min_replicas(&self, fleet: &Fleet) -> u32 {
        let Some(last_sent) = self.last_sent else {
            return 1;
        };
        let ranks = fleet.deployment.platform().data_parallel_size;
        let batches_at_once = fleet.facts().pipeline_stages * ranks;
        let token_ms = SLACK * prefill_token_ms(fleet) / f64::from(batches_at_once);
        let mut replicas: f64 = 1.0;
        for request in &self.deciding {
            if matches!(request.latency, Latency::Ttft | Latency::E2el) {
                let work_ms = request.lengths.prefill_tokens as f64 * token_ms;
                replicas = replicas.max(work_ms / (last_sent.as_millis() + request.limit_ms));
            }
        }
        replicas.ceil() as u32
    }

    /// How `request` fares on a replica of its own, where an output token takes `token_ms`.
    fn alone(&self, request: &DecidingRequest, fleet: &Fleet, token_ms: f64) -> BestCase {
        let DecidingLengths {
            prompt_tokens,
            output_tokens,
            ..
        } = request.lengths;
        let rank = &request.rank;
        let prompt_ms = prompt_ms(fleet.prefill.as_deref().unwrap_or(fleet), prompt_tokens);
        let output_ms = token_ms * f64::from(output_tokens - 1);
        let (time_ms, what) = match request.latency {
            Latency::Tpot | Latency::Itl => {
                let time_ms = if output_tokens > 1 { token_ms } else { 0.0 };
                (time_ms, "one token of one request".to_owned())
            }
            Latency::E2el if output_ms > prompt_ms => (
                output_ms,
                format!("the {rank} output ({} tokens)", count(output_tokens.into())),
            ),
            Latency::Ttft | Latency::E2el => {
                let which = if self.reusable_share > 0.01 {
                    " that no cache could have"
                } else {
                    ""
                };
                let tokens = count(prompt_tokens.into());
                (
                    prompt_ms,
                    format!("the {rank} prompt ({tokens} tokens{which})"),
                )
            }
        };
        let reason = format!(
            "{what} alone takes {} at this parallelism, against a {} target of {}",
            millis(time_ms),
            request.latency.name().to_uppercase(),
            millis(request.limit_ms)
        );
        BestCase {
            share_of_limit: time_ms / request.limit_ms,
            reason,
        }
    }
}

impl DecidingRequest {
    /// One for each limit of a class whose requests have these lengths.
    fn of_goodput(goodput: &Goodput, members: &SortedLengths) -> Vec<Self> {
        let allowed_misses = ((1.0 - goodput.share) * members.prompts.len() as f64 + 1e-6) as usize;
        let Some(lengths) = members.deciding(allowed_misses + 1) else {
            return Vec::new();
        };
        let class = &goodput.class;
        let percentile = Statistic::Percentile((goodput.share * 1e6).round() / 1e4);
        let mut deciding = Vec::new();
        for (latency, limit) in [
            (Latency::Ttft, class.ttft_target),
            (Latency::Tpot, class.tpot_target),
        ] {
            if let Some(limit) = limit {
                let rank = format!("{} {percentile}", class.name);
                deciding.push(Self {
                    latency,
                    limit_ms: limit.as_millis(),
                    rank,
                    lengths,
                });
            }
        }
        deciding
    }
}

impl SortedLengths {
    /// Those of all `requests`, or of one class.
    fn of(requests: &[Request], uncached: &[u32], class: Option<u16>) -> Self {
        let mut prompts = Vec::new();
        let mut outputs = Vec::new();
        for (request, &prompt) in requests.iter().zip(uncached) {
            if class.is_none_or(|class| class == request.class) {
                prompts.push(prompt);
                outputs.push(request.output_len.min(request.max_tokens));
            }
        }
        prompts.sort_unstable();
        outputs.sort_unstable();
        Self { prompts, outputs }
    }

    /// The lengths that decide a target which so many `misses` break.
    fn deciding(&self, misses: usize) -> Option<DecidingLengths> {
        let index = self.prompts.len().checked_sub(misses)?;
        Some(DecidingLengths {
            prompt_tokens: *self.prompts.get(index)?,
            output_tokens: self.outputs[index].max(1),
            prefill_tokens: total(&self.prompts[..=index]),
        })
    }

    /// Those that decide a target on the mean, which no one request has to meet.
    fn mean(&self) -> Option<DecidingLengths> {
        let requests = self.prompts.len() as u64;
        Some(DecidingLengths {
            prompt_tokens: total(&self.prompts).checked_div(requests)? as u32,
            output_tokens: ((total(&self.outputs) / requests) as u32).max(1),
            prefill_tokens: 0,
        })
    }
}

fn total(tokens: &[u32]) -> u64 {
    tokens.iter().copied().map(u64::from).sum()
}

fn device_ms(fleet: &Fleet, shape: BatchShape) -> f64 {
    fleet.step_model().price(&[shape]).device.as_millis()
}

/// The time of an output token in a batch of one, with no context and every draft accepted.
fn decode_token_ms(fleet: &Fleet) -> f64 {
    let one_decode = BatchShape {
        tokens: 1,
        decodes: 1,
        sampled: 1,
        kv_tokens: 1,
        windowed_kv_tokens: 1,
        longest_kv: 1,
        ..BatchShape::default()
    };
    device_ms(fleet, one_decode) / f64::from(1 + fleet.facts().drafts())
}

/// The time of a prompt token in the most efficient batch.
fn prefill_token_ms(fleet: &Fleet) -> f64 {
    let mut best_ms = f64::INFINITY;
    for tokens in BATCH_TOKENS {
        for prompt_tokens in PROMPT_TOKENS {
            let prompt = Chunk {
                tokens: prompt_tokens,
                prefix: 0,
            };
            let chunks = vec![prompt; (tokens / prompt_tokens) as usize];
            let batch = BatchShape {
                tokens,
                chunks,
                ..BatchShape::default()
            };
            best_ms = best_ms.min(device_ms(fleet, batch) / f64::from(tokens));
        }
    }
    best_ms
}

/// The time of a prompt in the best chunks that the budget allows, with every pipeline stage busy.
fn prompt_ms(fleet: &Fleet, tokens: u32) -> f64 {
    let budget = match fleet.contract().token_budget {
        Some(_) => fleet.facts().max_num_batched_tokens,
        None => u32::MAX,
    };
    let largest = budget.max(MIN_CHUNK_TOKENS);
    let in_largest_ms = chunked_ms(fleet, tokens, largest);
    let in_efficient_ms = chunked_ms(fleet, tokens, largest.min(EFFICIENT_CHUNK_TOKENS));
    in_largest_ms.min(in_efficient_ms) / f64::from(fleet.facts().pipeline_stages)
}

fn chunked_ms(fleet: &Fleet, prompt_tokens: u32, chunk_tokens: u32) -> f64 {
    let mut time_ms = 0.0;
    for prefix in (0..prompt_tokens).step_by(chunk_tokens as usize) {
        let tokens = chunk_tokens.min(prompt_tokens - prefix);
        let chunks = vec![Chunk { tokens, prefix }];
        time_ms += device_ms(
            fleet,
            BatchShape {
                tokens,
                chunks,
                ..BatchShape::default()
            },
        );
    }
    time_ms
}

/// The tokens of each prompt that no earlier request had. A follow-up is taken to have none, since
/// the order in which those are sent depends on the fleet.
fn uncached_tokens(workload: &Workload) -> Vec<u32> {
    // For each segment of text, the longest prefix ending in it that a request has had.
    let mut seen_tokens: Vec<u32> = Vec::new();
    let mut uncached = Vec::with_capacity(workload.requests.len());
    for request in &workload.requests {
        let mut cached = 0;
        for prefix in workload.corpus.ancestors(request.transcript()) {
            let segment = prefix.segment().number() as usize;
            if seen_tokens.len() <= segment {
                seen_tokens.resize(segment + 1, 0);
            }
            cached = prefix.tokens().min(seen_tokens[segment]);
            seen_tokens[segment] = prefix.tokens().max(seen_tokens[segment]);
            if cached > 0 {
                break;
            }
        }
        uncached.push(if request.follow_up {
            0
        } else {
            request.prompt_len.saturating_sub(cached)
        });
    }
    uncached
}
