//! One workload on one fleet.

use dryserve_policies::Traffic;
use dryserve_reports::text::{count, fixed, millis};
use dryserve_reports::{Latency, RunView, Slo, Summary, Timeline, Verdict};
use dryserve_sim::check::{Checker, Evidence};
use dryserve_sim::{Nanos, Observer, RunResult, Workload};
use serde_json::{Map, Value, json};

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
            settings: built.settings,
            notes: built.notes,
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
    /// What its fleet costs an hour, if prices are given.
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
        let result = fleet.simulate(&load.workload, load.seed, observers);
        let result = result.map_err(|violation| Error::Violation {
            policy: fleet.policy.to_string(),
            violation,
        })?;
        let mut run = Self {
            label: fleet.policy.to_string(),
            summary: Summary::new(&load.workload, &result),
            verdicts: load.slos.iter().map(|slo| slo.evaluate(&result)).collect(),
            usd_per_hour: fleet.usd_per_gpu_hour.map(|price| price * f64::from(fleet.gpus())),
            settings: [fleet.settings(), load.settings.clone()].concat(),
            notes: [load.notes.clone(), fleet.notes()].concat(),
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
        let mut checker =
            Checker::new(fleet.contract().clone(), &load.workload.corpus, Evidence::ALL);
        let mut all: Vec<&mut dyn Observer> = vec![&mut checker];
        all.extend(observers.iter_mut().map(|observer| &mut **observer as &mut dyn Observer));
        let run = Self::new(fleet, load, &mut all);
        let outcome = if let Err(Error::Violation { violation, .. }) = &run {
            Err(violation.clone())
        } else {
            Ok(())
        };
        checker.conclude(outcome).map_err(|violation| Error::Violation {
            policy: fleet.policy.to_string(),
            violation,
        })?;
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
        if let Value::Object(summary) = json!(self.summary) {
            object.extend(summary);
        }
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

    /// Sentences on cut answers, targets and cost.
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
        cut.into_iter().chain(verdicts).chain(cost).collect()
    }
}
