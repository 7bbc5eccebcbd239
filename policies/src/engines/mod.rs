//! Models of real serving engines, one folder each.

pub(crate) mod esurge;
pub(crate) mod padded;
pub(crate) mod sglang;
pub(crate) mod trtllm;
pub(crate) mod vllm;
