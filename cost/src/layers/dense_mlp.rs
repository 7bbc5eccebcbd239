//! A gated MLP that every token passes through.

use std::sync::Arc;

use super::layer::{FoundLayers, Layer, LayerShard};
use crate::checkpoint::{CheckpointModule, ModelConfig};
use crate::kernels::{KernelPricer, KernelTimes};
use crate::parallelism::Parallelism;
use crate::weights::{Linear, WeightMatrix};

const DOWN: WeightMatrix = WeightMatrix::projection("mlp_down", 22);
const GATE_UP: WeightMatrix = WeightMatrix::projection("mlp_gate_up", 23);

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct DenseMlp {
    /// The config's `intermediate_size`.
    pub width: u32,
}

pub(super) fn read(config: &ModelConfig, indices: &[u32]) -> Result<Option<FoundLayers>, String> {
    let width = config.dense_mlp_width()?;
    Ok(Some(FoundLayers {
        layer: Arc::new(DenseMlp { width }),
        indices: indices.to_vec(),
    }))
}

impl DenseMlp {
    /// One GPU's values of a token around the activation, which reads two vectors and writes one.
    pub fn activation_values(self, parallelism: Parallelism) -> f64 {
        3.0 * parallelism.split(self.width)
    }
}

impl Layer for DenseMlp {
    fn modules(&self, config: &ModelConfig) -> Vec<CheckpointModule> {
        let mlp = config.family.mlp_module;
        vec![
            CheckpointModule::new(GATE_UP, mlp, &["gate_proj", "up_proj"]).fused_as("gate_up_proj"),
            CheckpointModule::new(DOWN, mlp, &["down_proj"]),
        ]
    }

    fn linears(&self, shard: &LayerShard) -> Vec<Linear> {
        let width = shard.parallelism.split(self.width);
        [
            shard.linears_of(GATE_UP, 2.0 * width, shard.hidden),
            shard.linears_of(DOWN, shard.hidden, width),
        ]
        .concat()
    }

    fn token_times(&self, shard: &LayerShard, pricer: &KernelPricer, tokens: f64) -> KernelTimes {
        KernelTimes {
            elementwise_us: pricer
                .elementwise_us(tokens, self.activation_values(shard.parallelism)),
            ..KernelTimes::default()
        }
    }
}
