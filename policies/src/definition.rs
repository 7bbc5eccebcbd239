//! What it takes to register a policy.

use crate::blueprint::Blueprint;
use crate::setup::{Setup, SetupError};

/// A policy that can be named on the command line.
#[derive(Debug, Clone, Copy)]
pub struct PolicyDef {
    /// What `--policy` calls it.
    pub name: &'static str,
    /// What it is, in a line.
    pub summary: &'static str,
    /// Reads its options.
    pub configure: fn(&mut Setup<'_>) -> Result<Blueprint, SetupError>,
    /// Options that `dryserve check` should vary, each with the values to try beside its default.
    /// The limits that all policies share are varied anyway.
    pub trials: &'static [(&'static str, &'static [&'static str])],
}
