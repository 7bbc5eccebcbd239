//! Turning a [`Fleet`] into a simulation.

use dryserve_cost::StepModel;
use dryserve_policies::Resources;
use dryserve_sim::{
    Autoscaler, BatchShape, Clock, CostModel, Engine, FrontEnd, Nanos, Observer, PrefillPool,
    Router, RunError, RunResult, Simulation, StepTime, Workload,
};

use super::Fleet;

/// How much longer than predicted steps take: 0.1 is 10%. A mixed step is split by its tokens.
#[derive(Debug, Clone, Copy, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Slowdown {
    /// For prompts.
    pub prefill: f64,
    /// For decoding.
    pub decode: f64,
}

impl Slowdown {
    fn of(self, ranks: &[BatchShape]) -> f64 {
        let sum = |count: fn(&BatchShape) -> u32| f64::from(ranks.iter().map(count).sum::<u32>());
        let context = sum(BatchShape::context_tokens) / sum(|rank| rank.tokens).max(1.0);
        self.decode + (self.prefill - self.decode) * context
    }
}

/// A step model whose steps first wait for their KV from host memory, or are slowed.
struct Adjusted<'a> {
    model: &'a StepModel,
    nanos_per_token: f64,
    slowdown: Slowdown,
}

impl CostModel for Adjusted<'_> {
    fn price(&self, ranks: &[BatchShape]) -> StepTime {
        let (time, tokens) = (
            self.model.price(ranks),
            ranks
                .iter()
                .map(|rank| rank.copied_tokens)
                .max()
                .unwrap_or(0),
        );
        let device = time.device + Nanos::from_nanos(self.nanos_per_token * f64::from(tokens));
        let slowdown = self.slowdown.of(ranks);
        let slowed = |time: Nanos| time + Nanos::from_nanos(time.0 as f64 * slowdown);
        StepTime {
            host: slowed(time.host),
            device: slowed(device),
        }
    }

    fn sliding_window(&self) -> Option<u32> {
        self.model.sliding_window()
    }

    fn front_end(&self, prompt_len: u32) -> FrontEnd {
        self.model.front_end(prompt_len)
    }
}

impl Fleet {
    /// Serves `workload`, and fast-forwards as far as the observers allow.
    pub(super) fn simulate_once(
        &self,
        workload: &Workload,
        seed: u64,
        observers: &mut [&mut dyn Observer],
    ) -> Result<RunResult, RunError> {
        let (options, adjusted) = (&self.options, self.adjusted());
        let prefill = self.prefill.as_deref().map(|pool| (pool, pool.adjusted()));
        let engines = (0..self.replicas).map(|_| self.engine(&adjusted)).collect();
        let mut simulation = Simulation::new(workload, engines).seed(seed);
        if let Some(length) = self.itl_window {
            simulation = simulation.itl_window(length);
        }
        if options.max_replicas.unwrap_or(self.replicas) > 1 {
            simulation = simulation.router(self.new_router(seed));
        }
        if let (Some((pool, adjusted)), Some(gb_per_s)) = (&prefill, options.kv_link_gb_per_s) {
            simulation = simulation.prefill_pool(PrefillPool {
                engines: (0..pool.replicas).map(|_| pool.engine(adjusted)).collect(),
                router: pool.new_router(!seed),
                link_nanos_per_token: pool.deployment.kv_bytes_per_token() as f64 / gb_per_s,
            });
        }
        if let (Some(max_replicas), Some(target_requests)) =
            (options.max_replicas, options.target_requests)
        {
            let [startup_delay, scale_down_delay] =
                [options.startup_delay, options.scale_down_delay]
                    .map(|delay| Nanos::from_secs(delay.unwrap_or(0.0)));
            let new_engine = Box::new(|| self.engine(&adjusted));
            simulation = simulation.autoscaler(Autoscaler {
                max_replicas,
                target_requests,
                startup_delay,
                scale_down_delay,
                new_engine,
            });
        }
        let simulation = options
            .lose_replica_at
            .iter()
            .fold(simulation, |simulation, &time| {
                simulation.lose_replica_at(Nanos::from_secs(time))
            });
        observers
            .iter_mut()
            .fold(simulation, |simulation, observer| {
                simulation.observer(*observer)
            })
            .run()
    }

    pub(super) fn resources(&self) -> Resources {
        Resources {
            pages: self.pages,
            ranks: self.deployment.platform().data_parallel_size,
            cost: self.cost.clone(),
        }
    }

    /// The tokens of one rank's tier in host memory.
    pub(super) fn host_tokens(&self) -> Option<u32> {
        Some(
            (self.options.kv_offloading_size? * f64::from(1 << 30)
                / self.deployment.kv_bytes_per_token() as f64) as u32,
        )
    }

    fn engine<'a>(&'a self, adjusted: &'a Option<Adjusted<'a>>) -> Engine<'a> {
        let mut scheduler = self.configured.blueprint.build(&self.resources());
        self.host_tokens()
            .into_iter()
            .for_each(|tokens| _ = scheduler.add_host_tier(tokens));
        let cost = adjusted
            .as_ref()
            .map_or(&*self.cost as &dyn CostModel, |adjusted| adjusted);
        Engine {
            scheduler,
            facts: self.facts(),
            contract: self.contract(),
            clock: Clock::Priced(cost),
        }
    }

    fn adjusted(&self) -> Option<Adjusted<'_>> {
        // Each of a rank's GPUs copies its own part.
        let gpus = self.deployment.gpus() / self.resources().ranks;
        let bytes = self.deployment.kv_bytes_per_token() as f64 / f64::from(gpus);
        let nanos_per_token = self
            .options
            .kv_offloading_gb_per_s
            .map_or(0.0, |rate| bytes / rate);
        let adjusted = Adjusted {
            model: &self.cost,
            nanos_per_token,
            slowdown: self.slowdown,
        };
        (nanos_per_token > 0.0 || self.slowdown != Slowdown::default()).then_some(adjusted)
    }

    fn new_router(&self, seed: u64) -> Box<dyn Router> {
        let cached_tokens = self.kv_tokens().max(self.host_tokens().unwrap_or(0).into());
        self.router
            .build(seed, cached_tokens * u64::from(self.resources().ranks))
    }
}
