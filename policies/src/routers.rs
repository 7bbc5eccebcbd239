//! Ways to choose a replica for each request.

use dryserve_sim::random::{self, Rng};
use dryserve_sim::{ReplicaLoad, RoundRobin, Routed, Router, SegmentId};
use rand::Rng as _;
use rustc_hash::FxHashMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The built-in routers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum RouterKind {
    /// Each replica in turn
    #[default]
    RoundRobin,
    /// The replica with the fewest open requests
    LeastLoaded,
    /// The less loaded of two random replicas
    #[serde(alias = "power-of-two-choices", alias = "p2c")]
    PowerOfTwo,
    /// A conversation stays on the replica that was least loaded at its start
    #[serde(alias = "session")]
    SessionAffinity,
    /// The replica that should have most of the prompt cached, unless it is much busier
    #[serde(alias = "prefix-cache-aware", alias = "prefix-aware")]
    CacheAware,
}

impl RouterKind {
    /// A router for replicas whose KV caches each hold `kv_tokens`.
    pub fn build(self, seed: u64, kv_tokens: u64) -> Box<dyn Router> {
        match self {
            Self::RoundRobin => Box::new(RoundRobin::default()),
            Self::LeastLoaded => Box::new(LeastLoaded::default()),
            Self::PowerOfTwo => Box::new(PowerOfTwo(random::stream(seed, "routing"))),
            Self::SessionAffinity => Box::new(SessionAffinity::default()),
            Self::CacheAware => Box::new(CacheAware {
                kv_tokens,
                ..CacheAware::default()
            }),
        }
    }
}

/// Finds the cheapest replica. Ties go round, so that an idle fleet is used evenly.
#[derive(Debug, Default)]
struct LeastLoaded {
    last_choice: usize,
}

impl LeastLoaded {
    fn cheapest(&mut self, replicas: &[ReplicaLoad], cost: impl Fn(&ReplicaLoad) -> u64) -> usize {
        let first = (self.last_choice + 1).min(replicas.len());
        let in_turn = (first..replicas.len()).chain(0..first);
        let cheapest = in_turn.min_by_key(|&index| cost(&replicas[index]));
        self.last_choice = cheapest.unwrap_or(0);
        self.last_choice
    }
}

impl Router for LeastLoaded {
    fn route(&mut self, _: &Routed<'_>, replicas: &[ReplicaLoad]) -> usize {
        self.cheapest(replicas, |load| load.requests.into())
    }
}

struct PowerOfTwo(Rng);

/// Two different indexes, unless there is only one replica.
fn two_of(replicas: usize, rng: &mut Rng) -> [usize; 2] {
    let count = replicas as u32;
    let first = rng.random_range(0..count);
    let distance = rng.random_range(1..count.max(2));
    let second = (first + distance) % count;
    [first as usize, second as usize]
}

impl Router for PowerOfTwo {
    fn route(&mut self, _: &Routed<'_>, replicas: &[ReplicaLoad]) -> usize {
        let [first, second] = two_of(replicas.len(), &mut self.0);
        std::cmp::min_by_key(first, second, |&index| replicas[index].requests)
    }

    fn candidates(&self, replicas: usize) -> Option<[usize; 2]> {
        // A copy of the generator draws what `route` is about to.
        Some(two_of(replicas, &mut self.0.clone()))
    }
}

#[derive(Default)]
struct SessionAffinity {
    /// The number of each session's replica.
    homes: FxHashMap<u32, u32>,
    otherwise: LeastLoaded,
}

impl SessionAffinity {
    /// The index of a session's replica, if it has one and that is still serving.
    fn home_of(&self, session: u32, replicas: &[ReplicaLoad]) -> Option<usize> {
        let home = self.homes.get(&session)?;
        let found = replicas.binary_search_by_key(home, |load| load.replica);
        found.ok()
    }
}

impl Router for SessionAffinity {
    fn route(&mut self, request: &Routed<'_>, replicas: &[ReplicaLoad]) -> usize {
        if let Some(index) = self.home_of(request.session, replicas) {
            return index;
        }
        let index = self.otherwise.route(request, replicas);
        if request.session > 0 {
            self.homes.insert(request.session, replicas[index].replica);
        }
        index
    }
}

/// A prefix that the router has sent to a replica.
#[derive(Debug, Clone, Copy)]
struct SentPrefix {
    replica: u32,
    tokens: u32,
    /// The uncached tokens that the replica had been sent before it.
    sent_before: u64,
}

impl SentPrefix {
    fn seems_cached(&self, sent_tokens: &[u64], kv_tokens: u64) -> bool {
        sent_tokens[self.replica as usize] - self.sent_before <= kv_tokens
    }
}

/// Like real routers of this kind, it cannot see the replicas' caches. It assumes that a prefix is
/// still cached until it has sent that replica more tokens than its KV cache holds.
#[derive(Default)]
struct CacheAware {
    kv_tokens: u64,
    /// By the segment that each prefix ends in.
    prefixes: FxHashMap<SegmentId, Vec<SentPrefix>>,
    /// The size at which `prefixes` is next rid of those that seem evicted.
    sweep_at: usize,
    /// By replica: the uncached tokens that were sent there.
    sent_tokens: Vec<u64>,
    /// By replica: the tokens of the current request that it seems to have cached.
    hits: Vec<u32>,
    total_requests: u64,
    total_sent_tokens: u64,
    picker: LeastLoaded,
}

impl CacheAware {
    /// An open request counts as this share of a mean uncached prompt: most are only decoding.
    const LOAD_WEIGHT: f64 = 0.25;

    fn estimate_hits(&mut self, request: &Routed<'_>) {
        self.hits.clear();
        self.hits.resize(self.sent_tokens.len(), 0);
        for part in request.corpus.ancestors(request.prompt) {
            let Some(prefixes) = self.prefixes.get(&part.segment()) else {
                continue;
            };
            for prefix in prefixes {
                if prefix.seems_cached(&self.sent_tokens, self.kv_tokens) {
                    let hit = prefix.tokens.min(part.tokens());
                    let longest = &mut self.hits[prefix.replica as usize];
                    *longest = hit.max(*longest);
                }
            }
        }
    }

    /// The uncached tokens that one more open request on a replica is worth.
    fn tokens_per_open_request(&self) -> u64 {
        let weighted_tokens = Self::LOAD_WEIGHT * self.total_sent_tokens as f64;
        1 + (weighted_tokens / self.total_requests.max(1) as f64) as u64
    }

    fn remember(&mut self, request: &Routed<'_>, replica: u32) {
        let index = replica as usize;
        for part in request.corpus.ancestors(request.prompt) {
            let prefixes = self.prefixes.entry(part.segment()).or_default();
            prefixes.retain(|old| old.replica != replica || old.tokens > part.tokens());
            prefixes.push(SentPrefix {
                replica,
                tokens: part.tokens(),
                sent_before: self.sent_tokens[index],
            });
        }
        let uncached = u64::from(request.prompt.tokens() - self.hits[index]);
        self.sent_tokens[index] += uncached;
        self.total_sent_tokens += uncached;
        self.total_requests += 1;
        if self.prefixes.len() > self.sweep_at {
            self.forget_evicted();
        }
    }

    fn forget_evicted(&mut self) {
        self.prefixes.retain(|_, prefixes| {
            prefixes.retain(|prefix| prefix.seems_cached(&self.sent_tokens, self.kv_tokens));
            !prefixes.is_empty()
        });
        self.sweep_at = 2 * self.prefixes.len() + 1024;
    }
}

impl Router for CacheAware {
    fn route(&mut self, request: &Routed<'_>, replicas: &[ReplicaLoad]) -> usize {
        let newest = replicas.last().map_or(0, |load| load.replica as usize);
        if newest >= self.sent_tokens.len() {
            self.sent_tokens.resize(newest + 1, 0);
        }
        self.estimate_hits(request);
        let per_open_request = self.tokens_per_open_request();
        let cost = |load: &ReplicaLoad| {
            let uncached = request.prompt.tokens() - self.hits[load.replica as usize];
            u64::from(uncached) + per_open_request * u64::from(load.requests)
        };
        let index = self.picker.cheapest(replicas, cost);
        self.remember(request, replicas[index].replica);
        index
    }
}
