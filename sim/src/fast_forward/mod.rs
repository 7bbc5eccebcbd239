//! Fast-forwarding: saving the work of decode steps that decide nothing. Results stay the same to
//! the byte.
//!
//! Most policies need nothing from this module. There are two mechanisms:
//!
//! - **Repeated steps.** While a policy would repeat its last batch, each step is only priced, and
//!   the scheduler catches up once at the end. [`Policy::repeats`](crate::Policy::repeats) and
//!   [`Policy::skip`](crate::Policy::skip) are all that it takes.
//! - **Grouped decodes.** Requests that only decode move on as a group, without a visit to each,
//!   while other requests come and go. Their [`Sequence`](crate::Sequence)s and page tables lag
//!   behind, so a policy must ask for this with [`OptIn`], and then use [`FastForwardStep`].
//!
//! A scheduler, a coordinator and a KV cache take part by returning their side of this interface
//! from their `fast_forward` method. If one of them does not, every step runs in full.

pub(crate) mod group;
mod interface;
mod member;
mod step;

pub use crate::output::GroupedDecodes;
pub use interface::{
    CatchUp, FastForwardCache, FastForwardCoordinator, FastForwardScheduler, OptIn,
};
pub use step::FastForwardStep;
