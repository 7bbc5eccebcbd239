//! The sizes at which a deployment calls its kernels, for whoever times them.

use super::Deployment;
use crate::Heads;
use crate::shard::Linear;

/// The sizes of one GPU's part of a model.
#[derive(Debug, Clone, PartialEq)]
pub struct Shapes {
    /// The outputs and inputs of each matrix of a layer, but for the routed experts'.
    pub linears: Vec<(u32, u32)>,
    /// The same for the output head.
    pub head: (u32, u32),
    /// The attention heads.
    pub heads: Heads,
    /// The width of a dense MLP.
    pub intermediate: u32,
    /// The routed experts of a layer, and the width of each.
    pub experts: Option<(u32, u32)>,
}

impl Deployment {
    /// The sizes of one GPU's part of the model.
    pub fn shapes(&self) -> Shapes {
        let shard = &self.shard;
        let sizes = |linear: Linear| (linear.outputs as u32, linear.inputs as u32);
        Shapes {
            linears: shard.linears().into_iter().map(sizes).collect(),
            head: sizes(shard.head()),
            heads: shard.heads(),
            intermediate: shard.split(shard.model.intermediate) as u32,
            experts: shard
                .experts()
                .map(|local| (local.count as u32, local.width as u32)),
        }
    }
}
