//! How one replica is spread over its GPUs.

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Parallelism {
    pub tensor: u32,
    pub pipeline: u32,
    pub data: u32,
    /// Whether each GPU holds whole experts, and not a slice of every expert.
    pub expert: bool,
}

impl Parallelism {
    pub const ONE_GPU: Self = Self {
        tensor: 1,
        pipeline: 1,
        data: 1,
        expert: false,
    };

    /// The GPUs of the replica. It saturates, so that absurd sizes can be refused.
    pub fn gpus(self) -> u32 {
        self.tensor
            .saturating_mul(self.pipeline)
            .saturating_mul(self.data)
    }

    /// One GPU's slice of `width` under tensor parallelism.
    pub fn split(self, width: u32) -> f64 {
        width.div_ceil(self.tensor).into()
    }
}
