//! A deployment, an engine and a load, ready to be simulated again and again.

use dryserve_cost::{Deployment, Tuning};
use dryserve_policies::{PolicySpec, Registry, Traffic};
use dryserve_sim::{
    Arrival, Detail, EngineFacts, Nanos, Observer, Outcome, Record, Runtime, Workload,
};

use super::fit::Subject;
use super::{Figures, Metric};
use dryserve_studies::{Error, Fleet, Scenario};

/// What an abridged run keeps: so many requests, or so many for each client of a closed loop.
const ABRIDGED_REQUESTS: usize = 600;
const ABRIDGED_ROUNDS: usize = 4;

/// One run's requests.
#[derive(Debug, Clone)]
pub(super) struct Load {
    pub workload: Workload,
    /// How many of the first requests are sent but not measured.
    pub warm_up: usize,
}

/// Where the client stands.
#[derive(Debug, Clone, Copy)]
pub(super) struct Client {
    /// Whether requests pass through an API server.
    pub over_http: bool,
    /// Whether latency counts from when the scheduler took a request in.
    pub times_from_queue: bool,
}

/// A run that can be predicted.
#[derive(Clone)]
pub struct Case {
    fleet: Fleet,
    scenario: Scenario,
    registry: Registry,
    traffic: Traffic,
    loads: Vec<Load>,
    client: Client,
}

/// When each request reached the scheduler.
struct Queued(Vec<Nanos>);

impl Observer for Queued {
    fn detail(&self) -> Detail {
        Detail::Requests
    }

    fn on_arrival(&mut self, arrival: &Arrival<'_>) {
        self.0[arrival.id as usize] = arrival.at;
    }
}

impl Case {
    pub(super) fn new(
        deployment: Deployment,
        policy: &PolicySpec,
        scenario: Scenario,
        registry: &Registry,
        loads: Vec<Load>,
        client: Client,
    ) -> Result<Self, Error> {
        let traffic = loads.iter().map(|load| Traffic::of(&load.workload));
        let traffic = traffic.reduce(|a, b| Traffic {
            longest_prompt: a.longest_prompt.max(b.longest_prompt),
            longest_context: a.longest_context.max(b.longest_context),
            ..a
        });
        let traffic = traffic.unwrap_or_default();
        let fleet = Fleet::on(deployment, &scenario, policy, registry, traffic)?;
        Ok(Self {
            fleet,
            scenario,
            registry: registry.clone(),
            traffic,
            loads,
            client,
        })
    }

    /// Its model and GPUs.
    pub fn deployment(&self) -> &Deployment {
        &self.fleet.deployment
    }

    /// The facts of its engine.
    pub fn facts(&self) -> &EngineFacts {
        self.fleet.facts()
    }

    /// The end-to-end parameters that a run would use.
    pub fn tuning(&self) -> Tuning {
        self.deployment().tuning(self.facts().runtime)
    }

    /// Simulates it with these end-to-end parameters.
    pub fn predict(&self, mut tuning: Tuning) -> Result<Figures, Error> {
        if !self.client.over_http {
            (tuning.intake_token_us, tuning.delivery_us) = (0.0, 0.0);
        }
        let (deployment, policy) = (self.deployment().with_tuning(tuning), &self.fleet.policy);
        let fleet = Fleet::on(
            deployment,
            &self.scenario,
            policy,
            &self.registry,
            self.traffic,
        )?;
        let run = |load: &Load| {
            let mut queued = Queued(vec![Nanos::ZERO; load.workload.requests.len()]);
            let result = fleet.simulate(&load.workload, 0, &mut [&mut queued]);
            let mut records = result
                .map_err(|violation| Error::Violation {
                    policy: policy.to_string(),
                    violation,
                })?
                .records;
            if self.client.times_from_queue {
                records
                    .iter_mut()
                    .zip(queued.0)
                    .for_each(|(record, at)| record.sent = record.sent.max(at));
            }
            figures(&records[load.warm_up..])
        };
        Ok(Figures::mean(
            &self.loads.iter().map(run).collect::<Result<Vec<_>, _>>()?,
        ))
    }
}

impl Subject for Case {
    fn runtime(&self) -> Runtime {
        self.facts().runtime
    }

    fn predict(&self, tuning: Tuning) -> Result<Figures, Error> {
        Case::predict(self, tuning)
    }

    fn abridged(&self) -> Box<dyn Subject> {
        let abridge = |Load { workload, warm_up }: &Load| {
            let kept = workload
                .max_concurrency
                .map_or(ABRIDGED_REQUESTS, |clients| {
                    ABRIDGED_ROUNDS * clients as usize
                });
            let requests = workload.requests[*warm_up..]
                .iter()
                .take(kept)
                .copied()
                .collect();
            Load {
                workload: Workload {
                    requests,
                    ..workload.clone()
                },
                warm_up: 0,
            }
        };
        Box::new(Self {
            loads: self.loads.iter().take(1).map(abridge).collect(),
            ..self.clone()
        })
    }
}

/// Latencies are those of completed requests, and the run lasts until the last request ends.
fn figures(records: &[Record]) -> Result<Figures, Error> {
    let completed = || {
        records
            .iter()
            .filter(|record| record.outcome.is_completed())
    };
    if completed().next().is_none() {
        return Err(Error::Input(
            match records.first().map(|record| record.outcome) {
                Some(Outcome::Rejected(reason)) => format!("no request completes: {reason}"),
                _ => "no request completes".to_owned(),
            },
        ));
    }
    let mean = |value: fn(&Record) -> Option<f64>| {
        let (sum, count) = completed()
            .filter_map(value)
            .fold((0.0, 0.0), |(sum, n), v| (sum + v, n + 1.0));
        (count > 0.0).then_some(sum / count)
    };
    let start = records
        .iter()
        .map(|record| record.sent)
        .min()
        .unwrap_or_default();
    let end = records
        .iter()
        .map(|record| record.end)
        .max()
        .unwrap_or_default();
    let tokens: f64 = completed()
        .map(|record| f64::from(record.output_tokens))
        .sum();
    Ok(Figures::from_fn(|metric| match metric {
        Metric::Tpot => mean(Record::tpot_ms),
        Metric::Ttft => mean(|record| record.ttft().map(Nanos::as_millis)),
        Metric::E2e => mean(|record| Some(record.e2el().as_millis())),
        Metric::Throughput => Some(tokens / (end - start).as_secs()),
    }))
}
