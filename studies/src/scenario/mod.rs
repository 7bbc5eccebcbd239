//! Everything that decides the result of a run.

pub mod file;
mod keys;
mod price;

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::{Args, Command, FromArgMatches};
use dryserve_cost::DeploymentOptions;
use dryserve_policies::routers::RouterKind;
use dryserve_policies::{EngineOptions, PolicySpec};
use dryserve_reports::Slo;
use dryserve_sim::MAX_REPLICAS;
use dryserve_workloads::WorkloadOptions;
pub use keys::from_keys;
pub use price::Price;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::verdict::Attainment;
use crate::{Error, FleetOptions};

/// A model, a fleet, policies and a workload. Each field is a flag, and a key of a scenario file.
#[derive(Debug, Clone, Default, PartialEq, Args, Serialize)]
pub struct Scenario {
    /// A scheduling policy with its options, such as `vllm:max_num_seqs=256`; may repeat.
    /// `dryserve policies` lists them [default: vllm; for compare also trtllm and sglang]
    #[arg(long, value_name = "NAME[:KEY=VALUE,...]")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub policy: Vec<PolicySpec>,
    /// The seed of every random choice [default: 0]
    #[arg(long, value_name = "N")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seed: Option<u64>,
    /// A target on a latency of the summary, such as `p99_ttft_ms=1000`; may repeat
    #[arg(long, value_name = "KEY=LIMIT")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub slo: Vec<Slo>,
    /// The share of a class's requests that must meet the class's own targets (goodput), for all
    /// classes or for one; may repeat. With 0, goodput is only measured [default: 0.99]
    #[arg(long, value_name = "[CLASS=]SHARE")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub attainment: Vec<Attainment>,
    /// The targets must hold in every window of this length [default: 3600, an hour]
    #[arg(long, value_name = "SECONDS")]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slo_window: Option<f64>,
    /// What a GPU costs, such as `h100=2.5`; may repeat
    #[arg(long, value_name = "GPU=USD_PER_HOUR")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub price: Vec<Price>,
    /// Replicas in the fleet [default: 1]
    #[arg(long, value_name = "N", help_heading = "Fleet", value_parser = clap::value_parser!(u32).range(1..=i64::from(MAX_REPLICAS)))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<u32>,
    /// How requests are spread over replicas [default: round-robin]
    #[arg(
        long,
        value_name = "ROUTER",
        help_heading = "Fleet",
        ignore_case = true
    )]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub router: Option<RouterKind>,
    /// A prefill pool, a host-memory tier, losses and autoscaling.
    #[command(flatten)]
    #[serde(flatten)]
    pub fleet: FleetOptions,
    /// The model, the GPU and the parallelism of one replica.
    #[command(flatten)]
    #[serde(flatten)]
    pub deployment: DeploymentOptions,
    /// The limits that all policies share.
    #[command(flatten)]
    #[serde(flatten)]
    pub engine: EngineOptions,
    /// What clients send.
    #[command(flatten)]
    #[serde(flatten)]
    pub workload: WorkloadOptions,
}

impl Scenario {
    /// Reads flags as the command line does. Of a flag that does not repeat, the last counts.
    pub fn from_args(args: impl IntoIterator<Item: Into<OsString>>) -> Result<Self, Error> {
        let matches = Self::command()
            .try_get_matches_from(args.into_iter().map(|arg| file::respell(arg.into())));
        matches
            .and_then(|matches| Self::from_arg_matches(&matches))
            .map_err(|error| Error::Input(file::message(&error)))
    }

    /// Reads a scenario file.
    pub fn from_file(path: &Path) -> Result<Self, Error> {
        Self::from_args(file::read(path, &Self::command(), |_| true)?)
    }

    /// The flags that give this scenario, each followed by its value.
    pub fn to_args(&self) -> Vec<String> {
        let flags = self
            .table()
            .into_iter()
            .flat_map(|(key, value)| file::flags(&key, &value));
        flags
            .flat_map(|(flag, value)| match value {
                Some(value) if value == "false" || value.starts_with('-') => {
                    vec![format!("{flag}={value}")]
                }
                value => [flag].into_iter().chain(value).collect(),
            })
            .collect()
    }

    /// This scenario with one setting replaced. `key` is a flag's name.
    pub fn with(&self, key: &str, value: &str) -> Result<Self, Error> {
        let (command, mut table) = (Self::command(), self.table());
        let arg = file::find(&command, key)?;
        let value = if arg.get_action().takes_values() {
            value.into()
        } else {
            serde_json::from_str(value).unwrap_or(value.into())
        };
        table.insert(arg.get_id().to_string(), value);
        Self::from_args(
            table
                .iter()
                .flat_map(|(key, value)| file::flags(key, value))
                .map(file::joined),
        )
    }

    /// This scenario with the defaults that name things spelled out.
    pub fn resolved(&self) -> Self {
        let mut scenario = self.clone();
        scenario
            .deployment
            .model
            .get_or_insert("llama-3.1-8b".to_owned());
        scenario.deployment.gpu.get_or_insert("h100".to_owned());
        scenario.deployment.tensor_parallel_size.get_or_insert(1);
        scenario.seed.get_or_insert(0);
        scenario.replicas.get_or_insert(1);
        scenario.router.get_or_insert_default();
        scenario
    }

    /// A scenario file that gives the same results from any folder.
    pub fn to_toml(&self) -> String {
        file::write(self.table())
    }

    /// The files that it reads.
    pub fn inputs(&self) -> Vec<PathBuf> {
        let named = [
            &self.deployment.model,
            &self.deployment.gpu,
            &self.fleet.prefill_gpu,
        ]
        .into_iter()
        .flatten()
        .map(Path::new);
        named
            .chain(self.workload.inputs())
            .map(Path::to_owned)
            .collect()
    }

    /// Its load and its targets, without the fleet that should serve them.
    pub(crate) fn question(&self) -> Self {
        let Self {
            seed,
            slo,
            attainment,
            slo_window,
            workload,
            ..
        } = self.clone();
        Self {
            seed,
            slo,
            attainment,
            slo_window,
            workload,
            ..Self::default()
        }
    }

    /// The prefill pool, if there is one, as a fleet of its own.
    pub(crate) fn prefill_pool(&self) -> Option<Self> {
        let (fleet, own) = (&self.fleet, &self.deployment);
        let deployment = DeploymentOptions {
            gpu: fleet.prefill_gpu.clone().or(own.gpu.clone()),
            tensor_parallel_size: fleet
                .prefill_tensor_parallel_size
                .or(own.tensor_parallel_size),
            data_parallel_size: fleet.prefill_data_parallel_size.or(own.data_parallel_size),
            ..own.clone()
        };
        let FleetOptions {
            kv_offloading_size,
            kv_offloading_gb_per_s,
            ..
        } = *fleet;
        let tier = FleetOptions {
            kv_offloading_size,
            kv_offloading_gb_per_s,
            ..FleetOptions::default()
        };
        Some(Self {
            replicas: Some(fleet.prefill_replicas?),
            fleet: tier,
            deployment,
            ..self.clone()
        })
    }

    fn command() -> Command {
        Self::augment_args(
            Command::new("dryserve")
                .no_binary_name(true)
                .args_override_self(true)
                .disable_help_flag(true),
        )
    }

    /// The settings that are set.
    fn table(&self) -> Map<String, Value> {
        let trace = self
            .workload
            .trace
            .as_ref()
            .map(|path| path.to_string_lossy().into_owned().into());
        let unicode = Self {
            workload: WorkloadOptions {
                trace,
                ..self.workload.clone()
            },
            ..self.clone()
        };
        match serde_json::to_value(unicode) {
            Ok(Value::Object(table)) => table,
            _ => unreachable!("a scenario is a table of strings and numbers"),
        }
    }
}
