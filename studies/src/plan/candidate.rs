//! A fleet, and how it did.

use dryserve_reports::text::{count, fixed};
use serde::Serialize;
use serde_json::{Map, Value};

use super::describe::describe_fleet;
use super::layout::SizedFleet;
use super::question::Question;
use crate::Scenario;
use crate::jobs::Figures;
use crate::verdict::{Check, CheckSubject, all_met, tightest};

/// A fleet that was simulated to the end.
#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Candidate {
    /// The name of its GPU type.
    pub gpu: String,
    /// The GPUs that share each layer.
    pub tensor_parallel_size: u32,
    /// Its replicas, or with disaggregation those that decode.
    pub replicas: u32,
    /// The replicas of its prefill pool, if it has one.
    pub prefill_replicas: Option<u32>,
    /// All its GPUs.
    pub gpus: u32,
    /// Its policy with any options, as `--policy` takes it.
    pub policy: String,
    /// Its replicas and settings, in words.
    pub layout: String,
    /// What it costs, if there are prices.
    pub usd_per_hour: Option<f64>,
    /// What a million output tokens cost at this load.
    pub usd_per_million_output_tokens: Option<f64>,
    /// With `--max-rate`, the highest rate that it sustains, at which its other figures are taken.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_request_rate: Option<f64>,
    /// Whether its own run meets the targets, with no margin.
    pub meets_targets: bool,
    /// If that run does, and the fleet fails a margin, the reason.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shortfall: Option<String>,
    /// How that run did against each target.
    pub checks: Vec<Check>,
    /// The requests of that run.
    #[serde(skip)]
    pub requests: u64,
    /// What makes its figures easy to misread.
    #[serde(skip)]
    pub warnings: Vec<String>,
    /// What `dryserve run --json` prints for it.
    pub summary: Map<String, Value>,
    /// The arguments of that run.
    pub run_args: Vec<String>,
    /// The same as a scenario.
    #[serde(skip)]
    pub scenario: Scenario,
}

impl Candidate {
    /// `fleet`, which gave `run`.
    pub(super) fn new(question: &Question, fleet: SizedFleet<'_>, run: &Figures) -> Self {
        let scenario = fleet.scenario();
        let size = fleet.size();
        let usd_per_hour = (!scenario.price.is_empty()).then(|| size.cost as f64 / 1e6);
        let usd_per_million_output_tokens = match (usd_per_hour, run.summary.output_throughput) {
            (Some(usd), Some(tokens_per_s)) if tokens_per_s > 0.0 => {
                Some(usd / (tokens_per_s * 3600.0) * 1e6)
            }
            _ => None,
        };
        Self {
            gpu: fleet.layout.gpu.clone(),
            tensor_parallel_size: scenario.deployment.tensor_parallel_size.unwrap_or(1),
            replicas: fleet.replicas,
            prefill_replicas: scenario.fleet.prefill_replicas,
            gpus: size.gpus,
            policy: scenario.policy[0].to_string(),
            layout: describe_fleet(&question.scenario, &scenario, fleet.layout.context_limit),
            usd_per_hour,
            usd_per_million_output_tokens,
            max_request_rate: None,
            meets_targets: all_met(&run.judgement.checks),
            shortfall: None,
            requests: run.summary.requests(),
            checks: run.judgement.checks.clone(),
            warnings: run.judgement.warnings.clone(),
            summary: run.json.to_map(),
            run_args: scenario.to_args(),
            scenario,
        }
    }

    /// Its GPUs, such as `6 × h100`.
    pub fn hardware(&self) -> String {
        match &self.scenario.fleet.prefill_gpu {
            Some(other) if *other != self.gpu => {
                format!(
                    "{} GPUs ({} and {other})",
                    count(self.gpus.into()),
                    self.gpu
                )
            }
            _ => format!("{} × {}", count(self.gpus.into()), self.gpu),
        }
    }

    /// Its GPUs, its layout and any price.
    pub fn describe(&self) -> String {
        let price = self
            .usd_per_hour
            .map(|usd| format!(" at {} an hour", dollars(usd)));
        format!(
            "{} ({}){}",
            self.hardware(),
            self.layout,
            price.unwrap_or_default()
        )
    }

    /// Its tightest target, and how it did.
    pub(super) fn tightest(&self) -> String {
        tightest(&self.checks)
            .map(Check::clause)
            .unwrap_or_default()
    }

    /// The most that it uses of any target's allowance.
    pub(super) fn share_of_limit(&self) -> f64 {
        self.checks
            .iter()
            .map(|check| check.share_of_limit)
            .fold(0.0, f64::max)
    }

    pub(super) fn is_overloaded(&self) -> bool {
        self.checks
            .iter()
            .any(|check| check.subject == CheckSubject::Queue && !check.met)
    }

    /// The number in its summary that is called `key`.
    pub fn number(&self, key: &str) -> Option<f64> {
        self.summary.get(key)?.as_f64()
    }
}

pub(super) fn dollars(usd: f64) -> String {
    format!("${}", fixed(usd, if usd < 0.1 { 4 } else { 2 }))
}
