//! The kinds of fleet that a plan may choose from.

use std::ops::RangeInclusive;

use dryserve_cost::{DeploymentOptions, Profile};
use dryserve_policies::routers::RouterKind;
use dryserve_sim::KvRule;

use super::bounds::Floor;
use super::kind::{Kind, Size};
use super::launch::context_limit;
use super::{Lab, Options};
use crate::compare::in_parallel;
use crate::jobs::is_refusal;
use crate::sweep::vary;
use crate::{Error, Fleet, FleetOptions, Scenario, Slowdown};

const DEFAULT_MAX_GPUS: u32 = 1024;
const ENGINES: [&str; 3] = ["vllm", "trtllm", "sglang"];
/// The token budgets that are tried beside an engine's own.
const BUDGETS: [u32; 3] = [8192, 2048, 512];
/// The sequence limit that is tried beside an engine's own, which gives up TTFT for TPOT.
const FEW_SEQS: u32 = 64;
/// Routers that follow prefixes are tried if a perfect cache would have this share of the prompts.
const REUSABLE: f64 = 0.02;
/// Two pools count as this many knobs.
const TWO_POOL_KNOBS: u8 = 3;
/// The most combinations of GPU, policy and `--vary`.
const MAX_POINTS: usize = 2000;

/// Every kind of fleet that the flags leave open, the plainest first.
pub(super) fn kinds(lab: &Lab<'_>, options: &Options) -> Result<Vec<Kind>, Error> {
    let given = &lab.question.scenario;
    let mut axes = options.vary.clone();
    let default = if options.max_rate {
        &ENGINES[..1]
    } else {
        &ENGINES
    };
    let policy = vary::policies(given, &mut axes, default)?;
    policy
        .iter()
        .try_for_each(|policy| lab.registry.find(&policy.name).map(drop))?;
    let names_policies = !given.policy.is_empty() || axes.len() < options.vary.len();
    if !axes.iter().any(|axis| axis.key == "gpu") {
        axes.insert(
            0,
            vary::Vary {
                key: "gpu".to_owned(),
                values: gpus(given, options),
            },
        );
    } else if !options.gpus.is_empty() {
        return Err(Error::Input(
            "list GPU types with --gpu or with --vary, not both".to_owned(),
        ));
    }
    let points = vary::grid(
        &Scenario {
            policy,
            ..given.clone()
        },
        &axes,
    )?;
    if points.len() > MAX_POINTS {
        return Err(Error::Input(format!(
            "GPUs, policies and --vary make over {MAX_POINTS} combinations; give fewer"
        )));
    }
    if points
        .iter()
        .any(|point| point.scenario.question() != given.question())
    {
        return Err(Error::Input(
            "a plan is for one load and one set of targets; use `sweep` to vary those".to_owned(),
        ));
    }
    let mut layouts = Vec::new();
    for point in points {
        layouts.extend(parallelisms(&point.scenario, options)?);
    }
    let space = Space { lab, options };
    let found = in_parallel(layouts.iter().collect(), |(scenario, knobs)| {
        space.kinds_of(scenario, *knobs)
    })?;
    // A policy that the user names must work somewhere, and so must some policy.
    let works = |name: Option<&str>| {
        let mut all = layouts.iter().zip(&found);
        all.any(|((scenario, _), kinds)| {
            kinds.is_ok() && name.is_none_or(|name| scenario.policy[0].name == name)
        })
    };
    let is_fatal =
        |index: usize| !works(names_policies.then_some(&layouts[index].0.policy[0].name));
    let fatal = (0..found.len()).find(|&index| found[index].is_err() && is_fatal(index));
    let mut kinds = Vec::new();
    for (index, result) in found.into_iter().enumerate() {
        match result {
            Err(error) if fatal == Some(index) => return Err(error),
            result => kinds.extend(result.unwrap_or_default()),
        }
    }
    kinds.retain(|kind| !kind.replicas.is_empty());
    if kinds.is_empty() {
        return Err(Error::Input(
            "every fleet that these flags allow is over --max-gpus; raise it".to_owned(),
        ));
    }
    kinds.sort_by_key(|kind| kind.knobs);
    Ok(kinds)
}

fn gpus(scenario: &Scenario, options: &Options) -> Vec<String> {
    let priced = scenario
        .price
        .iter()
        .map(|price| price.gpu.clone())
        .collect();
    let choices = [
        options.gpus.clone(),
        scenario.deployment.gpu.iter().cloned().collect(),
        priced,
    ];
    let mut gpus = choices
        .into_iter()
        .find(|gpus| !gpus.is_empty())
        .unwrap_or(vec!["h100".to_owned()]);
    let mut seen = std::collections::BTreeSet::new();
    gpus.retain(|gpu| {
        seen.insert(Profile::find(gpu).map_or(gpu.clone(), |profile| {
            format!("{} {:?}", profile.gpu.name, profile.path)
        }))
    });
    gpus
}

/// The ways to spread the model over one replica's GPUs, each with its count of knobs.
fn parallelisms(scenario: &Scenario, options: &Options) -> Result<Vec<(Scenario, u8)>, Error> {
    let given = &scenario.deployment;
    let with = |deployment, knobs| {
        (
            Scenario {
                deployment,
                ..scenario.clone()
            },
            knobs,
        )
    };
    let tensor = |size| DeploymentOptions {
        tensor_parallel_size: Some(size),
        ..given.clone()
    };
    if given.tensor_parallel_size.is_some() || options.max_rate {
        return Ok(vec![with(
            tensor(given.tensor_parallel_size.unwrap_or(1)),
            0,
        )]);
    }
    let mut layouts: Vec<_> = [1, 2, 4, 8].map(|size| with(tensor(size), 0)).into();
    if given
        .pipeline_parallel_size
        .or(given.data_parallel_size)
        .is_some()
    {
        return Ok(layouts);
    }
    let whole = tensor(1).resolve()?;
    let node_bytes = 8 * whole.platform().gpu_memory_bytes;
    // Stages are for a model that leaves one node little room.
    let nodes = [2, 4, 8]
        .into_iter()
        .filter(|&nodes| whole.weight_bytes() > node_bytes * u64::from(nodes) / 4);
    layouts.extend(nodes.map(|nodes| {
        with(
            DeploymentOptions {
                pipeline_parallel_size: Some(nodes),
                ..tensor(8)
            },
            0,
        )
    }));
    if whole.model().is_moe() {
        let experts = |deployment| {
            with(
                DeploymentOptions {
                    enable_expert_parallel: true,
                    ..deployment
                },
                1,
            )
        };
        layouts.extend(
            [4, 8]
                .into_iter()
                .filter(|_| !given.enable_expert_parallel)
                .map(|size| experts(tensor(size))),
        );
        layouts.extend([4, 8, 16].map(|ranks| {
            experts(DeploymentOptions {
                data_parallel_size: Some(ranks),
                ..tensor(1)
            })
        }));
    }
    Ok(layouts)
}

struct Space<'a> {
    lab: &'a Lab<'a>,
    options: &'a Options,
}

/// Kinds, or why their settings do not go together.
type Found = Result<Vec<Kind>, Error>;

impl Space<'_> {
    /// The kinds with one GPU, parallelism and policy. The outer error ends the plan.
    fn kinds_of(&self, scenario: &Scenario, knobs: u8) -> Result<Found, Error> {
        let Options {
            pools, max_rate, ..
        } = *self.options;
        let FleetOptions {
            prefill_replicas,
            kv_offloading_size,
            kv_offloading_gb_per_s,
            ..
        } = scenario.fleet;
        let lose_replica_at = scenario.fleet.lose_replica_at.clone();
        let one_pool = FleetOptions {
            kv_offloading_size,
            kv_offloading_gb_per_s,
            lose_replica_at,
            ..FleetOptions::default()
        };
        if scenario.fleet.max_replicas.is_some() {
            return Err(Error::Input(
                "a plan is for a fleet of fixed size; try --max-replicas with `run`".to_owned(),
            ));
        }
        if pools == Some(1) && scenario.fleet != one_pool {
            return Err(Error::Input(
                "--pools 1 leaves no prefill pool for the other flags to describe".to_owned(),
            ));
        }
        if !max_rate
            && prefill_replicas.is_none()
            && (pools == Some(2) || scenario.fleet != one_pool)
        {
            return self.two_pools(scenario, knobs);
        }
        let (plain, fleet) = match self.kind(scenario, knobs)? {
            Ok(found) if max_rate => return Ok(Ok(vec![found.0])),
            Ok(found) => found,
            Err(error) => return Ok(Err(error)),
        };
        let mut tuned = vec![plain];
        for (scenario, extra) in self.settings(scenario, fleet.as_ref()) {
            tuned.extend(
                self.kind(&scenario, knobs + extra)?
                    .ok()
                    .map(|(kind, _)| kind),
            );
        }
        let routed: Vec<_> = tuned.iter().flat_map(|kind| self.routers(kind)).collect();
        let may_split = pools.is_none() && prefill_replicas.or(scenario.replicas).is_none();
        if may_split && fleet.is_some_and(|fleet| fleet.facts().kv_rule != KvRule::NoCache) {
            tuned.extend(
                self.two_pools(scenario, knobs + TWO_POOL_KNOBS)?
                    .unwrap_or_default(),
            );
        }
        Ok(Ok([tuned, routed].concat()))
    }

    /// A kind for each size of prefill pool, whose replicas are as wide as the others or half that.
    fn two_pools(&self, scenario: &Scenario, knobs: u8) -> Result<Found, Error> {
        let (mut split, mut kinds) = (scenario.clone(), Vec::new());
        split.fleet.prefill_replicas = Some(1);
        split
            .router
            .get_or_insert(if self.lab.demand.reusable > REUSABLE {
                RouterKind::CacheAware
            } else {
                RouterKind::LeastLoaded
            });
        let mut bases = match self.kind(&split, knobs)? {
            Ok((kind, _)) => vec![kind],
            Err(error) => return Ok(Err(error)),
        };
        let pinned = self
            .lab
            .question
            .scenario
            .deployment
            .tensor_parallel_size
            .or(split.fleet.prefill_tensor_parallel_size);
        if let (None, Some(tensor @ 2..)) = (pinned, split.deployment.tensor_parallel_size) {
            split.fleet.prefill_tensor_parallel_size = Some(tensor / 2);
            let narrow = self
                .kind(&split, knobs + 1)?
                .ok()
                .filter(|(_, fleet)| fleet.is_some());
            bases.extend(narrow.map(|(kind, _)| kind));
        }
        // 1, 2, 3, 4, 6, 8, 12 and so on.
        let sizes = std::iter::successors(Some(1u32), |&size| {
            Some(size + (1 << size.ilog2().saturating_sub(1)))
        });
        for size in sizes.take_while(|&size| size < self.max_gpus()) {
            for mut kind in bases.iter().cloned() {
                kind.scenario.fleet.prefill_replicas = Some(size);
                kinds.push(Kind {
                    replicas: self.replicas(&kind),
                    ..kind
                });
            }
        }
        Ok(Ok(kinds))
    }

    fn max_gpus(&self) -> u32 {
        self.options.max_gpus.unwrap_or(DEFAULT_MAX_GPUS)
    }

    /// The numbers of replicas that `kind` may have.
    fn replicas(&self, kind: &Kind) -> RangeInclusive<u32> {
        let most = self.max_gpus().saturating_sub(kind.size(0).gpus) / kind.each.gpus;
        let fewest = kind.scenario.fleet.lose_replica_at.len() as u32 + 1;
        match kind
            .scenario
            .replicas
            .or(self.options.max_rate.then_some(1))
        {
            Some(pinned) if self.options.max_gpus.is_none() => pinned..=pinned,
            Some(pinned) => pinned..=pinned.min(most),
            None => {
                fewest
                    ..=most.min(fewest + self.lab.question.load.workload.requests.len() as u32 - 1)
            }
        }
    }

    /// The kind that `scenario` describes, and its fleet if that fits.
    fn kind(
        &self,
        scenario: &Scenario,
        knobs: u8,
    ) -> Result<Result<(Kind, Option<Fleet>), Error>, Error> {
        let Lab {
            registry,
            question,
            demand,
            ..
        } = self.lab;
        let (policy, deployment) = match scenario.deployment.resolve().map_err(Error::from) {
            Err(error) if is_refusal(&error) => return Ok(Err(error)),
            deployment => (&scenario.policy[0], deployment?),
        };
        let mut kind = Kind {
            scenario: scenario.clone(),
            gpu: deployment.profile().gpu.name.to_string(),
            knobs,
            each: Size::new(deployment.gpus(), None),
            each_prefill: Size::default(),
            fewest_prefill: 0,
            replicas: 1..=1,
            fewest: 1,
            guess: 1,
            floor: Floor::default(),
            misfit: None,
            context_limit: None,
            slowdown: Slowdown::default(),
            rate_factor: 1.0,
        };
        kind.replicas = self.replicas(&kind);
        let smallest = kind.with_replicas(*kind.replicas.start());
        let fleet = match Fleet::on(
            deployment,
            &smallest,
            policy,
            registry,
            question.load.traffic,
        ) {
            Err(Error::Cost(dryserve_cost::Error::DoesNotFit(reason))) => {
                return Ok(Ok((
                    Kind {
                        misfit: Some(reason),
                        ..kind
                    },
                    None,
                )));
            }
            Err(error) if is_refusal(&error) => return Ok(Err(error)),
            fleet => fleet?,
        };
        if let Some(flag) = fleet.unused_flags().first() {
            return Ok(Err(Error::Input(format!(
                "{flag} does not apply to `{policy}` with these settings; leave it out"
            ))));
        }
        let one_of =
            |pool: &Fleet| Size::new(1, pool.usd_per_gpu_hour).times(pool.deployment.gpus());
        let prefill_limit = fleet.prefill.as_deref().map_or(u32::MAX, context_limit);
        let limit = context_limit(&fleet).min(prefill_limit);
        kind.context_limit = (limit < fleet.deployment.model().max_model_len).then_some(limit);
        kind.each = one_of(&fleet);
        kind.floor = demand.floor(&fleet, limit);
        kind.slowdown = self.error_margin(&fleet);
        match &fleet.prefill {
            Some(pool) => {
                (kind.each_prefill, kind.fewest_prefill) =
                    (one_of(pool), demand.fewest_replicas(pool))
            }
            None => kind.fewest = demand.fewest_replicas(&fleet),
        }
        (kind.guess, kind.replicas) = (kind.fewest, self.replicas(&kind));
        Ok(Ok((kind, Some(fleet))))
    }

    /// How much a fleet's steps are slowed: prompts by the cost model's error in TTFT, and decoding
    /// by that in TPOT.
    fn error_margin(&self, fleet: &Fleet) -> Slowdown {
        if let Some(share) = self.options.model_error {
            return Slowdown {
                prefill: share,
                decode: share,
            };
        }
        let error_of = |pool: &Fleet| pool.deployment.model_error(pool.facts());
        let prefill_pool = fleet.prefill.as_deref().unwrap_or(fleet);
        Slowdown {
            prefill: error_of(prefill_pool).ttft,
            decode: error_of(fleet).tpot,
        }
    }

    /// `scenario` with other token budgets and sequence limits, each with its count of knobs.
    fn settings(&self, scenario: &Scenario, fleet: Option<&Fleet>) -> Vec<(Scenario, u8)> {
        let (engine, policy) = (&scenario.engine, &scenario.policy[0]);
        let is_open = |keys: &[&str]| keys.iter().all(|key| policy.option(key).is_none());
        let own = fleet.map(|fleet| {
            (
                fleet.facts().max_num_batched_tokens,
                fleet.facts().max_num_seqs,
            )
        });
        let mut budgets = vec![engine.max_num_batched_tokens];
        if budgets[0].is_none()
            && engine.enable_chunked_prefill != Some(false)
            && is_open(&[
                "max_num_batched_tokens",
                "max_num_tokens",
                "chunked_prefill_size",
                "enable_chunked_prefill",
            ])
        {
            let is_new = |&budget: &u32| {
                own.is_none_or(|own| own.0 != budget) && engine.max_num_seqs <= Some(budget)
            };
            budgets.extend(BUDGETS.into_iter().filter(is_new).map(Some));
        }
        let mut limits = vec![engine.max_num_seqs];
        if limits[0].is_none()
            && self.lab.question.load.targets.limit_decoding()
            && own.is_none_or(|own| own.1 > FEW_SEQS)
            && is_open(&[
                "max_num_seqs",
                "max_batch_size",
                "max_running_requests",
                "slots",
            ])
        {
            limits.push(Some(FEW_SEQS));
        }
        let mut settings = Vec::new();
        for (b, &budget) in budgets.iter().enumerate() {
            for (l, &limit) in limits.iter().enumerate().filter(|(l, _)| b + l > 0) {
                let mut tuned = scenario.clone();
                (
                    tuned.engine.max_num_batched_tokens,
                    tuned.engine.max_num_seqs,
                ) = (budget, limit);
                settings.push((tuned, u8::from(b > 0) + u8::from(l > 0)));
            }
        }
        settings
    }

    /// `kind` behind each other router that could help. One replica needs none.
    fn routers(&self, kind: &Kind) -> Vec<Kind> {
        let is_reusable = self.lab.demand.reusable > REUSABLE;
        let has_sessions = self
            .lab
            .question
            .load
            .workload
            .requests
            .iter()
            .any(|request| request.session > 0);
        let routers = [
            (RouterKind::LeastLoaded, true),
            (RouterKind::CacheAware, is_reusable),
            (RouterKind::SessionAffinity, is_reusable && has_sessions),
        ];
        let routers = routers
            .into_iter()
            .filter(|(_, helps)| *helps && kind.scenario.router.is_none());
        let routed = routers.map(|(router, _)| Kind {
            scenario: Scenario {
                router: Some(router),
                ..kind.scenario.clone()
            },
            knobs: kind.knobs + 1,
            replicas: (*kind.replicas.start()).max(2)..=*kind.replicas.end(),
            ..kind.clone()
        });
        routed.collect()
    }
}
