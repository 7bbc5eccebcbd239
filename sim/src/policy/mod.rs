//! Scheduling policies over dryserve's own allocator.
//!
//! The simulator owns progress and pages. A policy keeps its own queues, and builds each batch
//! through the operations of [`Step`].

mod coordinator;
mod driver;
mod interface;
mod rank;
mod roster;
mod step;

pub use coordinator::{Coordinator, FewestRequests, Proposal, RankLoad, Routing};
pub use driver::PolicyScheduler;
pub use interface::{Policy, remove_slot};
pub use step::{Hit, Step};
