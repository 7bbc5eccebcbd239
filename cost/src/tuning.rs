//! The few parameters that kernel timings cannot give, which are fitted to whole serving runs.

use serde::{Deserialize, Serialize};

/// Whose property a parameter is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// Each engine has its own value.
    Engine,
    /// It belongs to GPUs or models, so all engines are fitted to one value.
    Shared,
}

/// One parameter of a [`Tuning`].
#[derive(Debug, Clone, Copy)]
pub struct Parameter {
    /// Its key in a profile.
    pub name: &'static str,
    /// A value that is plausible before any run is seen. Fits are drawn towards it.
    pub prior: f64,
    /// How far from `prior` it may plausibly be, as the standard deviation of its logarithm.
    pub spread: f64,
    /// Whether engines are fitted apart.
    pub scope: Scope,
    /// Gives access to its value in a [`Tuning`].
    pub field: fn(&mut Tuning) -> &mut f64,
}

/// Declares [`Tuning`] and its [`Parameter`]s from rows of `name: prior, spread, scope;`.
macro_rules! tuning {
    ($($(#[doc = $doc:literal])+ $name:ident: $prior:literal, $spread:literal, $scope:ident;)+) => {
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
                scope: Scope::$scope,
                field: |tuning| &mut tuning.$name,
            },)+];
        }
    };
}

tuning! {
    /// Host time of every step.
    host_step_us: 700.0, 0.2, Engine;
    /// Host time for each request in a step.
    host_request_us: 15.0, 0.5, Engine;
    /// Host time for each block of offloaded KV that the scheduler looks at in search of room.
    offload_scan_ns: 50.0, 0.5, Engine;
    /// Host time to launch a dense layer's kernels one by one from plain PyTorch.
    eager_layer_us: 500.0, 0.5, Engine;
    /// Device time of a small kernel such as a norm, apart from its memory traffic.
    small_kernel_us: 2.0, 0.4, Engine;
    /// The share of a kernel's least time alone that it still takes inside a model.
    floor_share: 0.9, 0.2, Engine;
    /// What an engine's own kernels lose against the best, over what its release a year later does.
    yearly_loss: 2.0, 0.3, Engine;
    /// The API server's time for each prompt token.
    intake_token_us: 2.0, 0.7, Engine;
    /// The delay between the engine and the client, both ways together.
    delivery_us: 5000.0, 0.7, Engine;
    /// Memory-bound kernels inside a model, over their time alone.
    memory_scale: 1.0, 0.03, Shared;
    /// The further factor on GPUs whose memory hangs on two dies, such as the B200.
    blackwell_memory_scale: 1.0, 0.1, Shared;
    /// Compute-bound kernels under sustained load, over their time in a short burst.
    compute_scale: 1.08, 0.1, Shared;
    /// With kernels that split every sequence alike, how far a decode batch's time lies from that
    /// at its mean length towards that at its longest.
    decode_skew: 0.2, 0.5, Shared;
    /// How uneven the routing of random tokens is: among 128 experts, the standard deviation of the
    /// log of popularity.
    routing_skew: 1.2, 0.5, Shared;
}

impl Tuning {
    /// The name and value of each parameter.
    pub fn values(mut self) -> impl Iterator<Item = (&'static str, f64)> {
        Self::PARAMETERS
            .iter()
            .map(move |parameter| (parameter.name, *(parameter.field)(&mut self)))
    }
}
