//! Whether a run meets its targets. Every command takes its verdict and its warnings from here.
//!
//! A run passes if each target holds over the whole run and in every window of it, the fleet keeps
//! up with the rate, and no request is too long for it.

mod check;
mod judgement;
mod served;
mod sustained;
mod targets;
mod windows;

pub use check::{Check, CheckSubject};
pub(crate) use check::{all_met, faults, keep_worst, tightest};
pub use judgement::{Judgement, SloVerdict};
pub(crate) use served::{is_cut_short, is_too_long, longest_request};
pub(crate) use sustained::{LongRun, LongRunTrial, TAIL_REQUESTS};
pub(crate) use targets::DEFAULT_ATTAINMENT;
pub use targets::{Goodput, Targets};
