//! The flags for fleets that are more than equal replicas.

use dryserve_policies::PolicySpec;
use dryserve_settings::heading;
use dryserve_sim::MAX_REPLICAS;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::error::require;

/// A prefill pool, a host-memory tier, losses and autoscaling. All are off unless asked for.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(transform = heading("Fleet"))]
pub struct FleetOptions {
    /// Compute prompts on a separate pool of this many replicas; --replicas then only decode
    #[schemars(extend("value_name" = "N"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefill_replicas: Option<u32>,
    /// The prefill pool's GPU [default: --gpu]
    #[schemars(extend("value_name" = "GPU"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefill_gpu: Option<String>,
    /// The prefill pool's tensor parallelism [default: --tensor-parallel-size]
    #[schemars(extend("value_name" = "N"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefill_tensor_parallel_size: Option<u32>,
    /// The prefill pool's attention data parallelism [default: --data-parallel-size]
    #[schemars(extend("value_name" = "N"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefill_data_parallel_size: Option<u32>,
    /// The prefill pool's policy [default: --policy]
    #[schemars(extend("value_name" = "NAME[:KEY=VALUE,...]"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefill_policy: Option<PolicySpec>,
    /// The link between the pools, which all KV transfers share [default: 50, one 400 Gb/s port]
    #[schemars(extend("value_name" = "GB_PER_S"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kv_link_gb_per_s: Option<f64>,
    /// Keep KV in this much host memory for each rank, as a second prefix cache
    #[schemars(extend("value_name" = "GIB"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kv_offloading_size: Option<f64>,
    /// How fast each GPU copies KV from host memory [default: 25, about PCIe 4.0 x16]
    #[schemars(extend("value_name" = "GB_PER_S"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kv_offloading_gb_per_s: Option<f64>,
    /// Lose a replica at this time; its requests start again on the others. May repeat
    #[schemars(extend("value_name" = "SECONDS"))]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub lose_replica_at: Vec<f64>,
    /// Autoscale between --replicas and this many
    #[schemars(extend("value_name" = "N"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_replicas: Option<u32>,
    /// The open requests that the autoscaler wants on each replica [default: 64]
    #[schemars(extend("value_name" = "N"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target_requests: Option<f64>,
    /// From ordering a replica to its first request [default: 120]
    #[schemars(extend("value_name" = "SECONDS"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub startup_delay: Option<f64>,
    /// How long load must stay low before the fleet shrinks [default: 300]
    #[schemars(extend("value_name" = "SECONDS"))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scale_down_delay: Option<f64>,
}

impl FleetOptions {
    /// These options with the defaults of whatever is turned on, for a fleet of `replicas`.
    pub(super) fn resolve(&self, replicas: u32) -> Result<Self, Error> {
        let mut options = self.clone();
        let (pools, tier, scales) = (
            self.prefill_replicas.is_some(),
            self.kv_offloading_size.is_some(),
            self.max_replicas.is_some(),
        );
        let of_prefill = self.prefill_gpu.is_some()
            || self.prefill_policy.is_some()
            || self
                .prefill_tensor_parallel_size
                .or(self.prefill_data_parallel_size)
                .is_some();
        require(
            pools || !of_prefill,
            "the --prefill- flags need --prefill-replicas",
        )?;
        let numbers = [
            (
                "--kv-link-gb-per-s",
                &mut options.kv_link_gb_per_s,
                50.0,
                1e-3,
                pools,
                "--prefill-replicas",
            ),
            (
                "--kv-offloading-gb-per-s",
                &mut options.kv_offloading_gb_per_s,
                25.0,
                1e-3,
                tier,
                "--kv-offloading-size",
            ),
            (
                "--target-requests",
                &mut options.target_requests,
                64.0,
                1e-3,
                scales,
                "--max-replicas",
            ),
            (
                "--startup-delay",
                &mut options.startup_delay,
                120.0,
                0.0,
                scales,
                "--max-replicas",
            ),
            (
                "--scale-down-delay",
                &mut options.scale_down_delay,
                300.0,
                0.0,
                scales,
                "--max-replicas",
            ),
        ];
        for (flag, value, default, least, applies, needs) in numbers {
            require(applies || value.is_none(), &format!("{flag} needs {needs}"))?;
            *value = value.or(applies.then_some(default));
            require(
                value.is_none_or(|value| (least..=1e7).contains(&value)),
                &format!("{flag} must be from {least} to 10000000"),
            )?;
        }
        require(
            self.kv_offloading_size
                .is_none_or(|gib| gib > 0.0 && gib <= 1e7),
            "--kv-offloading-size must be above 0 and at most 10000000 GiB",
        )?;
        let most = self.max_replicas.unwrap_or(replicas);
        require(
            (replicas..=MAX_REPLICAS).contains(&most),
            &format!("--max-replicas must be from --replicas ({replicas}) to {MAX_REPLICAS}"),
        )?;
        let room = MAX_REPLICAS - most;
        require(
            self.prefill_replicas
                .is_none_or(|count| (1..=room).contains(&count)),
            &format!(
                "--prefill-replicas must be at least 1, and both pools at most {MAX_REPLICAS}"
            ),
        )?;
        require(
            self.lose_replica_at
                .iter()
                .all(|time| (0.0..=1e9).contains(time)),
            "--lose-replica-at must be a time in seconds from the start",
        )?;
        require(
            self.lose_replica_at.len() < replicas as usize,
            "--lose-replica-at must leave a replica; raise --replicas",
        )?;
        Ok(options)
    }
}
