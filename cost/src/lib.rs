//! Model shapes, GPU profiles and step times for dryserve.
//!
//! [`DeploymentOptions`] resolve to a [`Deployment`]: a [`Model`] sharded over GPUs that a
//! [`Profile`] describes. Given an engine's facts, a deployment sizes the KV pool and builds the
//! [`StepModel`] that prices batches. The [`fit`] module turns kernel timings into profiles.
//!
//! ```
//! use dryserve_cost::DeploymentOptions;
//!
//! let options = DeploymentOptions { model: Some("llama-3.1-8b".into()), ..Default::default() };
//! assert_eq!(options.resolve()?.kv_bytes_per_token(), 131_072);
//! # Ok::<(), dryserve_cost::Error>(())
//! ```

mod deployment;
mod error;
pub mod fit;
mod fitted;
mod memory;
mod model;
mod options;
mod precision;
mod profile;
mod shard;
mod step;
mod tuning;

pub use deployment::{Deployment, accuracy::ModelError, shapes::Shapes};
pub use error::Error;
pub use fitted::{Fitted, Validated};
pub use model::{
    Attention, Experts, Latent, Matrix, Model, QkNorm, WeightFormat, WeightGroup, Window,
};
pub use options::{DeploymentOptions, PromptContent};
pub use precision::Precision;
pub use profile::{Call, DataSheet, Heads, Kernel, MoeBackend, Profile, Surface};
pub use shard::NODE_GPUS;
pub use step::{Breakdown, StepModel};
pub use tuning::{Parameter, Scope, Tuning};
