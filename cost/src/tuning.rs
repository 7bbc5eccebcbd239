//! The few parameters that kernel timings cannot give, which are fitted to whole serving runs.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use dryserve_sim::Runtime;
use serde::{Deserialize, Serialize};

/// One parameter of a [`Tuning`].
#[derive(Debug, Clone, Copy)]
pub struct Parameter {
    /// Its key in a profile.
    pub name: &'static str,
    /// A value that is plausible before any run is seen. Fits are drawn towards it.
    pub prior: f64,
    /// How far from `prior` it may plausibly be, as the standard deviation of its logarithm.
    pub spread: f64,
    /// Its place in a tuning.
    pub field: fn(&mut Tuning) -> &mut f64,
}

macro_rules! tuning {
    ($($(#[doc = $doc:literal])+ $name:ident: $prior:literal, $spread:literal;)+) => {
        /// What one engine adds to its kernels' times.
        #[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct Tuning {
            $($(#[doc = $doc])+ pub $name: f64,)+
        }

        /// The priors.
        impl Default for Tuning {
            fn default() -> Self {
                Self { $($name: $prior,)+ }
            }
        }

        impl Tuning {
            /// Every parameter.
            pub const PARAMETERS: &[Parameter] = &[$(Parameter {
                name: stringify!($name),
                prior: $prior,
                spread: $spread,
                field: |tuning| &mut tuning.$name,
            },)+];
        }
    };
}

tuning! {
    /// Host time of every step.
    host_step_us: 1000.0, 0.6;
    /// Host time for each request in a step.
    host_request_us: 8.0, 0.7;
    /// Host time to launch one layer's kernels without a graph.
    eager_layer_us: 350.0, 0.5;
    /// Device time of a small kernel such as a norm, apart from its memory traffic.
    small_kernel_us: 2.0, 0.4;
    /// Memory-bound kernels inside a model, over their time alone.
    memory_scale: 1.0, 0.06;
    /// Compute-bound kernels under sustained load, over their time in a short burst.
    compute_scale: 1.08, 0.1;
    /// Collectives inside a model, over their time alone.
    collective_scale: 1.0, 0.25;
    /// How uneven routing is: the standard deviation of the logarithm of an expert's popularity.
    routing_skew: 0.8, 0.5;
    /// The API server's time for each request.
    intake_us: 1000.0, 0.7;
    /// The API server's time for each prompt token.
    intake_token_us: 2.0, 0.7;
    /// The delay between the engine and the client, both ways together.
    delivery_us: 5000.0, 0.7;
}

impl Tuning {
    /// The values fitted to the published runs of `runtime`.
    pub fn built_in(runtime: Runtime) -> Self {
        static FITTED: LazyLock<BTreeMap<Runtime, Tuning>> = LazyLock::new(|| {
            toml::from_str(include_str!("../data/engines.toml")).expect("a test reads this file")
        });
        FITTED.get(&runtime).copied().unwrap_or_default()
    }

    /// The name and value of each parameter.
    pub fn values(mut self) -> impl Iterator<Item = (&'static str, f64)> {
        Self::PARAMETERS
            .iter()
            .map(move |parameter| (parameter.name, *(parameter.field)(&mut self)))
    }
}
