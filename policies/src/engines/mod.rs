//! Models of real serving engines, one folder each.
//!
//! In a folder, `options.rs` is the engine's option table and `releases.rs` its release table.
//! `mod.rs` reads the options into a blueprint, and the other files are the scheduler.

mod common;
pub(crate) mod esurge;
pub(crate) mod padded;
pub mod sglang;
#[cfg(test)]
mod tests;
pub mod trtllm;
pub mod vllm;

use crate::setup::{EngineTables, PolicySpec, SharedFlag};

/// The engines that people run as servers. Cases and measurements come in their spellings.
pub const SERVERS: [EngineTables; 3] = [vllm::TABLES, trtllm::TABLES, sglang::TABLES];

const ALL: [EngineTables; 5] = [
    vllm::TABLES,
    trtllm::TABLES,
    sglang::TABLES,
    esurge::TABLES,
    padded::TABLES,
];

/// Whether `policy` has an option of its own that `flag` would lose to.
///
/// Every engine's keys count, since any policy may run on an engine and take its options.
pub fn overrides(policy: &PolicySpec, flag: SharedFlag) -> bool {
    ALL.iter()
        .filter_map(|engine| engine.option_set_by(flag))
        .any(|row| policy.option(row.key).is_some())
}
