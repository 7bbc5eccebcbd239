//! The parts of a step's time.

use dryserve_sim::Nanos;
use serde::Serialize;

/// Where the time of a step goes. The parts add up to its host and device times.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Breakdown {
    /// Projections, dense MLPs, shared experts and the output head.
    pub gemm: Nanos,
    /// The attention kernels, without their projections.
    pub attention: Nanos,
    /// The routed experts of MoE layers.
    pub experts: Nanos,
    /// Traffic between GPUs.
    pub collectives: Nanos,
    /// Norms, activations, sampling and other small kernels.
    pub elementwise: Nanos,
    /// What tokens that belong to no request add.
    pub padding: Nanos,
    /// The passes of a speculative drafter.
    pub drafting: Nanos,
    /// The device's wait for kernels that the host launches one by one.
    pub launch: Nanos,
    /// Scheduling, preparing inputs and handling outputs. Overlap may hide it.
    pub host: Nanos,
}

impl Breakdown {
    /// Each part with its name.
    pub fn parts(&self) -> [(&'static str, Nanos); 9] {
        [
            ("gemm", self.gemm),
            ("attention", self.attention),
            ("experts", self.experts),
            ("collectives", self.collectives),
            ("elementwise", self.elementwise),
            ("padding", self.padding),
            ("drafting", self.drafting),
            ("launch", self.launch),
            ("host", self.host),
        ]
    }
}
