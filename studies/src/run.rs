//! One workload on one fleet.

use dryserve_reports::text::{count, fixed};
use dryserve_reports::{RunView, Summary, Timeline};
use dryserve_sim::{Observer, RunResult};
use serde_json::{Map, Value, json};

use crate::memory::MemoryWatch;
use crate::verdict::{Judgement, SloVerdict};
use crate::{Error, Fleet, Load};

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
        let hours = sizes
            .last()
            .map(|(end, _)| end.as_secs() / 3600.0)
            .filter(|&hours| hours > 0.0)?;
        let (peak_replicas, mean_replicas) = (
            sizes.iter().map(|&(_, size)| size).max()?,
            result.replica_hours() / hours,
        );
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
    /// Whether it meets its targets, and what makes its figures easy to misread.
    pub judgement: Judgement,
    /// How it did against each `--slo`.
    pub verdicts: Vec<SloVerdict>,
    /// What it used, if its fleet could change size.
    pub usage: Option<Usage>,
    /// What its fleet costs an hour on average, if prices are given.
    pub usd_per_hour: Option<f64>,
    /// The name and the resolved value of each setting.
    pub settings: Vec<(String, String)>,
    /// What else a reader should know.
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
        let mut all: Vec<_> = observers
            .iter_mut()
            .map(|observer| &mut **observer as &mut dyn Observer)
            .collect();
        all.extend(memory.as_mut().map(|watch| watch as &mut dyn Observer));
        let result = fleet.simulate(&load.workload, load.seed, &mut all);
        memory.map_or(Ok(()), MemoryWatch::conclude)?;
        let violated = |violation| Error::Violation {
            policy: fleet.policy.to_string(),
            violation,
        };
        let mut result = result.map_err(violated)?;

        let summary = Summary::new(&load.workload, &result);
        let mut judgement = Judgement::new(&load.targets, fleet, &load.workload, &result, &summary);
        // A longer run could not undo a miss.
        let may_pass = judgement.meets_targets() && !result.stopped_early;
        if let Some(sustained) = load.sustained.as_ref().filter(|_| may_pass) {
            let stopped = sustained.judge(fleet, load, observers, &mut judgement);
            result.stopped_early = stopped.map_err(violated)?;
        }
        let mut notes = [
            load.notes.clone(),
            fleet.notes(),
            fleet.run_notes(load, &result),
        ]
        .concat();
        judgement.conclude(&load.targets, &mut notes);

        let usage = fleet
            .changes_size()
            .then(|| Usage::new(fleet, &result))
            .flatten();
        let mut run = Self {
            usage,
            label: fleet.policy.to_string(),
            summary,
            verdicts: judgement.slo_verdicts(&load.targets),
            judgement,
            usd_per_hour: fleet.usd_per_hour_with(
                usage.map_or(fleet.replicas.into(), |usage| usage.mean_replicas),
            ),
            settings: [fleet.settings(), load.settings.clone()].concat(),
            notes,
            result,
            timeline: Timeline::default(),
        };
        run.notes.extend(run.findings(fleet));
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
        all.extend(
            observers
                .iter_mut()
                .map(|observer| &mut **observer as &mut dyn Observer),
        );
        let run = Self::new(fleet, load, &mut all);
        // A run that another observer stopped has open requests, which break no invariant.
        if run.as_ref().is_ok_and(|run| run.result.stopped_early) && !checker.wants_to_stop() {
            return run;
        }
        let outcome = if let Err(Error::Violation { violation, .. }) = &run {
            Err(violation.clone())
        } else {
            Ok(())
        };
        let outcome = checker.conclude(outcome);
        outcome
            .and_then(|()| fleet.try_fast_forwarding(&load.workload, load.seed))
            .map_err(|violation| Error::Violation {
                policy: fleet.policy.to_string(),
                violation,
            })?;
        let mut run = run?;
        run.notes
            .push("Every batch was checked, and none breaks an invariant.".to_owned());
        Ok(run)
    }

    /// Whether it meets every target.
    pub fn meets_targets(&self) -> bool {
        self.judgement.meets_targets()
    }

    /// What a million output tokens cost at its throughput.
    pub fn usd_per_million_output_tokens(&self) -> Option<f64> {
        let tokens_per_hour = self.summary.output_throughput.filter(|&rate| rate > 0.0)? * 3600.0;
        Some(self.usd_per_hour? / tokens_per_hour * 1e6)
    }

    /// The run as reports see it.
    pub fn view(&self) -> RunView<'_> {
        let Self {
            label,
            summary,
            settings,
            notes,
            result,
            timeline,
            ..
        } = self;
        let warnings = &self.judgement.warnings;
        RunView {
            label,
            settings,
            warnings,
            notes,
            summary,
            result,
            timeline,
        }
    }

    /// Its summary with its policy, costs, verdicts, settings and notes, as `--json` prints it.
    pub fn to_json(&self) -> Map<String, Value> {
        let mut object = Map::from_iter([("policy".to_owned(), json!(self.label))]);
        for part in [json!(self.summary), json!(self.usage)] {
            object.extend(part.as_object().cloned().unwrap_or_default());
        }
        let counts = self
            .fleet_counts()
            .into_iter()
            .filter(|&(_, count, _)| count > 0);
        object.extend(counts.map(|(key, count, _)| (key.to_owned(), json!(count))));
        if self.usd_per_hour.is_some() {
            object.insert("usd_per_hour".to_owned(), json!(self.usd_per_hour));
            object.insert(
                "usd_per_million_output_tokens".to_owned(),
                json!(self.usd_per_million_output_tokens()),
            );
        }
        if self.judgement.has_targets() {
            object.insert("meets_targets".to_owned(), json!(self.meets_targets()));
            object.insert("checks".to_owned(), json!(self.judgement.checks));
        }
        if !self.verdicts.is_empty() {
            object.insert("slo".to_owned(), json!(self.verdicts));
        }
        object.insert(
            "settings".to_owned(),
            self.settings
                .iter()
                .map(|(key, value)| (key.clone(), json!(value)))
                .collect(),
        );
        let warnings = &self.judgement.warnings;
        object.insert("warnings".to_owned(), json!(warnings));
        // A program that shows only the notes must not lose the warnings.
        object.insert(
            "notes".to_owned(),
            json!([&warnings[..], &self.notes].concat()),
        );
        object
    }

    /// What only some fleets do: each count's key, its value, and the rest of a sentence about it.
    fn fleet_counts(&self) -> [(&'static str, u64, &'static str); 3] {
        let totals = &self.result.totals;
        [
            (
                "retried",
                totals.retries,
                "requests started again after their replica was lost.",
            ),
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

    /// Sentences on the fleet and its cost.
    fn findings(&self, fleet: &Fleet) -> Vec<String> {
        let mut findings = Vec::new();
        for time in fleet
            .losses()
            .iter()
            .filter(|&&time| time > self.summary.duration)
        {
            findings.push(format!(
                "The run ended before the loss of a replica at {time} s."
            ));
        }
        for (_, times, what) in self.fleet_counts() {
            if times > 0 {
                findings.push(format!("{} {what}", count(times)));
            }
        }
        if let Some(usage) = self.usage {
            findings.push(format!(
                "It used {} GPU-hours, against {} for a fixed fleet of its largest size, {} replicas.",
                fixed(usage.gpu_hours, 2),
                fixed(usage.fixed_fleet_gpu_hours, 2),
                usage.peak_replicas
            ));
        }
        if let Some((hour, million)) = self.usd_per_hour.zip(self.usd_per_million_output_tokens()) {
            findings.push(format!(
                "It costs ${} an hour, or ${} for a million output tokens.",
                fixed(hour, 2),
                fixed(million, 3)
            ));
        }
        findings
    }
}
