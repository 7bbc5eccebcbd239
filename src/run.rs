//! One workload on one fleet.

use dryserve_policies::Traffic;
use dryserve_reports::text::{count, fixed, millis};
use dryserve_reports::{Latency, RunView, Slo, Summary, Timeline, Verdict};

use dryserve_sim::{Nanos, Observer, RunResult, Workload};
use serde_json::{Map, Value, json};

use crate::memory::MemoryWatch;
use crate::{Error, Fleet, Scenario};

/// A scenario's requests, which every policy meets alike, and the targets that they should meet.
#[derive(Debug, Clone)]
pub struct Load {
    /// The requests.
    pub workload: Workload,
    /// What an operator would know of them.
    pub traffic: Traffic,
    /// The targets.
    pub slos: Vec<Slo>,
    /// The seed that made them.
    pub seed: u64,
    /// Whether another seed gives other requests.
    pub is_random: bool,
    /// If it replays traces with arrivals that no seed changes, how many windows each can give.
    pub trace_windows: Option<u32>,
    /// The `max_tokens` that was assumed for a trace that gives none.
    pub assumed_max_tokens: Option<u32>,
    /// The resolved settings that made them.
    pub settings: Vec<(String, String)>,
    /// What a reader should know about them.
    pub notes: Vec<String>,
}

impl Load {
    /// Reads or generates the scenario's requests.
    pub fn new(scenario: &Scenario) -> Result<Self, Error> {
        let seed = scenario.seed.unwrap_or(0);
        let mut built = scenario.workload.build(seed)?;
        built.settings.push(("seed".to_owned(), seed.to_string()));
        // A policy that aims at targets aims at the loosest, which every request should meet.
        let target = |latency| {
            scenario
                .slo
                .iter()
                .filter(|slo| slo.key.latency == latency)
                .map(|slo| Nanos::from_millis(slo.limit_ms))
                .max()
        };
        let traffic = Traffic {
            ttft_target: target(Latency::Ttft),
            tpot_target: target(Latency::Tpot),
            ..Traffic::of(&built.workload)
        };
        Ok(Self {
            workload: built.workload,
            traffic,
            slos: scenario.slo.clone(),
            seed,
            is_random: built.is_random,
            assumed_max_tokens: built.assumed_max_tokens,
            trace_windows: built.trace_windows.filter(|_| built.replays_trace),
            settings: built.settings,
            notes: built.notes,
        })
    }
}

/// What a fleet whose size changed used, against a fixed fleet of its largest size.
#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize)]
pub struct Usage {
    /// GPU-hours, start-up included.
    pub gpu_hours: f64,
    /// The most replicas at once, beside any prefill pool.
    pub peak_replicas: u32,
    /// The GPU-hours of keeping that many throughout.
    pub fixed_fleet_gpu_hours: f64,
    /// The mean number of replicas.
    pub mean_replicas: f64,
}

impl Usage {
    fn new(fleet: &Fleet, result: &RunResult) -> Option<Self> {
        let sizes = result.fleet_sizes();
        let hours =
            sizes.last().map(|(end, _)| end.as_secs() / 3600.0).filter(|&hours| hours > 0.0)?;
        let (peak_replicas, mean_replicas) =
            (sizes.iter().map(|&(_, size)| size).max()?, result.replica_hours() / hours);
        let prefill_gpus = f64::from(fleet.prefill.as_ref().map_or(0, |pool| pool.gpus()));
        let gpu_hours =
            |replicas: f64| hours * (replicas * f64::from(fleet.deployment.gpus()) + prefill_gpus);
        Some(Self {
            gpu_hours: gpu_hours(mean_replicas),
            peak_replicas,
            fixed_fleet_gpu_hours: gpu_hours(peak_replicas.into()),
            mean_replicas,
        })
    }
}

/// The outcome of a run.
#[derive(Debug, Clone)]
pub struct Run {
    /// The policy, as it was named.
    pub label: String,
    /// Its figures.
    pub summary: Summary,
    /// How it did against each target.
    pub verdicts: Vec<Verdict>,
    /// What it used, if its fleet could change size.
    pub usage: Option<Usage>,
    /// What its fleet costs an hour on average, if prices are given.
    pub usd_per_hour: Option<f64>,
    /// The name and the resolved value of each setting.
    pub settings: Vec<(String, String)>,
    /// What a reader should know.
    pub notes: Vec<String>,
    /// Each request's record.
    pub result: RunResult,
    /// How it went over time. It is empty unless the caller watched with one and put it here.
    pub timeline: Timeline,
}

impl Run {
    /// Serves `load` on `fleet`, watched by `observers`.
    pub fn new(
        fleet: &Fleet,
        load: &Load,
        observers: &mut [&mut dyn Observer],
    ) -> Result<Self, Error> {
        let mut memory = MemoryWatch::new(&load.workload)?;
        let mut all: Vec<_> =
            observers.iter_mut().map(|observer| &mut **observer as &mut dyn Observer).collect();
        all.extend(memory.as_mut().map(|watch| watch as &mut dyn Observer));
        let result = fleet.simulate(&load.workload, load.seed, &mut all);
        memory.map_or(Ok(()), MemoryWatch::conclude)?;
        let result = result.map_err(|violation| Error::Violation {
            policy: fleet.policy.to_string(),
            violation,
        })?;
        let usage = fleet.changes_size().then(|| Usage::new(fleet, &result)).flatten();
        let mut run = Self {
            usage,
            label: fleet.policy.to_string(),
            summary: Summary::new(&load.workload, &result),
            verdicts: load.slos.iter().map(|slo| slo.evaluate(&result)).collect(),
            usd_per_hour: fleet.usd_per_hour_with(
                usage.map_or(fleet.replicas.into(), |usage| usage.mean_replicas),
            ),
            settings: [fleet.settings(), load.settings.clone()].concat(),
            notes: [load.notes.clone(), fleet.notes(), fleet.run_notes(load, &result)].concat(),
            result,
            timeline: Timeline::default(),
        };
        run.notes.extend(run.findings(&load.workload, fleet));
        Ok(run)
    }

    /// Like [`new`](Self::new), with every batch held to the invariants.
    pub fn checked(
        fleet: &Fleet,
        load: &Load,
        observers: &mut [&mut dyn Observer],
    ) -> Result<Self, Error> {
        let mut checker = fleet.checker(&load.workload.corpus);
        let mut all: Vec<&mut dyn Observer> = vec![&mut checker];
        all.extend(observers.iter_mut().map(|observer| &mut **observer as &mut dyn Observer));
        let run = Self::new(fleet, load, &mut all);
        let outcome = if let Err(Error::Violation { violation, .. }) = &run {
            Err(violation.clone())
        } else {
            Ok(())
        };
        let outcome = checker.conclude(outcome);
        outcome.and_then(|()| fleet.try_fast_forwarding(&load.workload, load.seed)).map_err(
            |violation| Error::Violation { policy: fleet.policy.to_string(), violation },
        )?;
        let mut run = run?;
        run.notes.push("Every batch was checked, and none breaks an invariant.".to_owned());
        Ok(run)
    }

    /// Whether it meets every target.
    pub fn meets_targets(&self) -> bool {
        self.verdicts.iter().all(|verdict| verdict.met)
    }

    /// What a million output tokens cost at its throughput.
    pub fn usd_per_million_output_tokens(&self) -> Option<f64> {
        let tokens_per_hour = self.summary.output_throughput.filter(|&rate| rate > 0.0)? * 3600.0;
        Some(self.usd_per_hour? / tokens_per_hour * 1e6)
    }

    /// The run as reports see it.
    pub fn view(&self) -> RunView<'_> {
        let Self { label, summary, settings, notes, result, timeline, .. } = self;
        RunView { label, settings, notes, summary, result, timeline }
    }

    /// Its summary with its policy, costs, verdicts, settings and notes, as `--json` prints it.
    pub fn to_json(&self) -> Map<String, Value> {
        let mut object = Map::from_iter([("policy".to_owned(), json!(self.label))]);
        for part in [json!(self.summary), json!(self.usage)] {
            object.extend(part.as_object().cloned().unwrap_or_default());
        }
        let counts = self.fleet_counts().into_iter().filter(|&(_, count, _)| count > 0);
        object.extend(counts.map(|(key, count, _)| (key.to_owned(), json!(count))));
        if self.usd_per_hour.is_some() {
            object.insert("usd_per_hour".to_owned(), json!(self.usd_per_hour));
            object.insert(
                "usd_per_million_output_tokens".to_owned(),
                json!(self.usd_per_million_output_tokens()),
            );
        }
        if !self.verdicts.is_empty() {
            object.insert("slo".to_owned(), json!(self.verdicts));
        }
        object.insert(
            "settings".to_owned(),
            self.settings.iter().map(|(key, value)| (key.clone(), json!(value))).collect(),
        );
        object.insert("notes".to_owned(), json!(self.notes));
        object
    }

    /// What only some fleets do: each count's key, its value, and the rest of a sentence about it.
    fn fleet_counts(&self) -> [(&'static str, u64, &'static str); 3] {
        let totals = &self.result.totals;
        [
            ("retried", totals.retries, "requests started again after their replica was lost."),
            (
                "host_hit_tokens",
                totals.host_tokens,
                "tokens of KV were copied back from host memory.",
            ),
            (
                "transferred_tokens",
                totals.transferred_tokens,
                "tokens of KV were sent between the pools.",
            ),
        ]
    }

    /// Sentences on cut answers, the fleet, targets and cost.
    fn findings(&self, workload: &Workload, fleet: &Fleet) -> Vec<String> {
        let requests = workload.requests.iter().zip(&self.result.records);
        let cut = requests.filter(|(request, record)| {
            record.outcome.is_completed()
                && record.output_tokens < request.output_len.min(request.max_tokens)
        });
        let limit = count(fleet.facts().max_model_len.into());
        let cut = Some(cut.count() as u64).filter(|&cut| cut > 0).map(|cut| {
            format!("{} answers were cut short by the context limit of {limit} tokens.", count(cut))
        });
        let verdicts = self.verdicts.iter().map(|verdict| {
            let value = verdict.value_ms.map_or("too few requests have one".to_owned(), millis);
            format!(
                "The target {} is {} ({value}).",
                verdict.slo,
                if verdict.met { "met" } else { "MISSED" }
            )
        });
        let cost = self.usd_per_hour.zip(self.usd_per_million_output_tokens());
        let cost = cost.map(|(hour, million)| {
            format!(
                "It costs ${} an hour, or ${} for a million output tokens.",
                fixed(hour, 2),
                fixed(million, 3)
            )
        });
        let counts = self
            .fleet_counts()
            .into_iter()
            .filter(|&(_, times, _)| times > 0)
            .map(|(_, times, what)| format!("{} {what}", count(times)));
        let usage = self.usage.map(|usage| {
            let [used, most] = [usage.gpu_hours, usage.fixed_fleet_gpu_hours].map(|hours| fixed(hours, 2));
            format!("It used {used} GPU-hours, against {most} for a fixed fleet of its largest size, {} replicas.", usage.peak_replicas)
        });
        let too_late = fleet.losses().iter().filter(|&&time| time > self.summary.duration);
        let too_late =
            too_late.map(|time| format!("The run ended before the loss of a replica at {time} s."));
        cut.into_iter()
            .chain(too_late)
            .chain(counts)
            .chain(usage)
            .chain(verdicts)
            .chain(cost)
            .collect()
    }
}
