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
    /// A router for replicas whose pools each hold `pool_tokens`.
    pub fn build(self, seed: u64, pool_tokens: u64) -> Box<dyn Router> {
        match self {
            Self::RoundRobin => Box::new(RoundRobin::default()),
            Self::LeastLoaded => Box::new(LeastLoaded::default()),
            Self::PowerOfTwo => Box::new(PowerOfTwo(random::stream(seed, "routing"))),
            Self::SessionAffinity => Box::new(SessionAffinity::default()),
            Self::CacheAware => Box::new(CacheAware {
                pool_tokens,
                ..CacheAware::default()
            }),
        }
    }
}

/// Finds the cheapest replica. Ties go round, so that an idle fleet is used evenly.
#[derive(Debug, Default)]
struct LeastLoaded {
    last: usize,
}

impl LeastLoaded {
    fn cheapest(&mut self, replicas: &[ReplicaLoad], cost: impl Fn(&ReplicaLoad) -> u64) -> usize {
        let first = (self.last + 1).min(replicas.len());
        self.last = (first..replicas.len())
            .chain(0..first)
            .min_by_key(|&index| cost(&replicas[index]))
            .unwrap_or(0);
        self.last
    }
}

impl Router for LeastLoaded {
    fn route(&mut self, _: &Routed<'_>, replicas: &[ReplicaLoad]) -> usize {
        self.cheapest(replicas, |load| load.requests.into())
    }
}

struct PowerOfTwo(Rng);

fn two_of(replicas: usize, rng: &mut Rng) -> [usize; 2] {
    let count = replicas as u32;
    let first = rng.random_range(0..count);
    [first, (first + rng.random_range(1..count.max(2))) % count].map(|index| index as usize)
}

impl Router for PowerOfTwo {
    fn route(&mut self, _: &Routed<'_>, replicas: &[ReplicaLoad]) -> usize {
        let [first, second] = two_of(replicas.len(), &mut self.0);
        std::cmp::min_by_key(first, second, |&index| replicas[index].requests)
    }

    fn candidates(&self, replicas: usize) -> Option<[usize; 2]> {
        Some(two_of(replicas, &mut self.0.clone()))
    }
}

#[derive(Default)]
struct SessionAffinity {
    homes: FxHashMap<u32, u32>,
    otherwise: LeastLoaded,
}

impl Router for SessionAffinity {
    fn route(&mut self, request: &Routed<'_>, replicas: &[ReplicaLoad]) -> usize {
        let home = self.homes.get(&request.session).and_then(|home| {
            replicas
                .binary_search_by_key(home, |load| load.replica)
                .ok()
        });
        let index = home.unwrap_or_else(|| self.otherwise.route(request, replicas));
        if request.session > 0 {
            self.homes.insert(request.session, replicas[index].replica);
        }
        index
    }
}

/// A segment that the router has sent to a replica.
#[derive(Debug, Clone, Copy)]
struct Sighting {
    replica: u32,
    /// How far into the text it went.
    tokens: u32,
    /// The replica's `written` just before.
    written: u64,
}

/// Like real routers of this kind, it sees no cache. It remembers what it sent where, and takes
/// text as evicted once a pool's worth of other text has followed it.
#[derive(Default)]
struct CacheAware {
    pool_tokens: u64,
    sightings: FxHashMap<SegmentId, Vec<Sighting>>,
    /// The size at which `sightings` is next rid of evicted text.
    sweep_at: usize,
    /// By replica: the uncached tokens sent there, and the hit of the request in hand.
    written: Vec<u64>,
    hits: Vec<u32>,
    requests: u64,
    total_written: u64,
    picker: LeastLoaded,
}

impl CacheAware {
    /// An open request counts as this share of a mean uncached prompt: most are only decoding.
    const LOAD_WEIGHT: f64 = 0.25;

    fn remember(&mut self, request: &Routed<'_>, replica: u32) {
        let written = self.written[replica as usize];
        for part in request.corpus.ancestors(request.prompt) {
            let sightings = self.sightings.entry(part.segment()).or_default();
            sightings
                .retain(|sighting| sighting.replica != replica || sighting.tokens > part.tokens());
            sightings.push(Sighting {
                replica,
                tokens: part.tokens(),
                written,
            });
        }
        let uncached = u64::from(request.prompt.tokens() - self.hits[replica as usize]);
        self.written[replica as usize] += uncached;
        (self.requests, self.total_written) = (self.requests + 1, self.total_written + uncached);
        if self.sightings.len() > self.sweep_at {
            self.sightings.retain(|_, sightings| {
                sightings.retain(|sighting| {
                    self.written[sighting.replica as usize] - sighting.written <= self.pool_tokens
                });
                !sightings.is_empty()
            });
            self.sweep_at = 2 * self.sightings.len() + 1024;
        }
    }
}

impl Router for CacheAware {
    fn route(&mut self, request: &Routed<'_>, replicas: &[ReplicaLoad]) -> usize {
        let count = replicas
            .last()
            .map_or(0, |load| load.replica as usize + 1)
            .max(self.written.len());
        self.written.resize(count, 0);
        self.hits.clear();
        self.hits.resize(count, 0);
        for part in request.corpus.ancestors(request.prompt) {
            for sighting in self.sightings.get(&part.segment()).into_iter().flatten() {
                let replica = sighting.replica as usize;
                if self.written[replica] - sighting.written <= self.pool_tokens {
                    self.hits[replica] = self.hits[replica].max(sighting.tokens.min(part.tokens()));
                }
            }
        }
        let per_request = 1
            + (Self::LOAD_WEIGHT * self.total_written as f64 / self.requests.max(1) as f64) as u64;
        let uncached = |load: &ReplicaLoad| {
            u64::from(request.prompt.tokens() - self.hits[load.replica as usize])
        };
        let index = self.picker.cheapest(replicas, |load| {
            uncached(load) + per_request * u64::from(load.requests)
        });
        self.remember(request, replicas[index].replica);
        index
    }
}
