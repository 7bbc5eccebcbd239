//! Property tests of a policy, and audits of recorded steps.
//!
//! One call tests a policy in a `#[test]`:
//!
//! ```
//! let sjf = *dryserve::Registry::default().find("sjf")?;
//! dryserve::check::assert_policy(sjf);
//! # Ok::<(), dryserve::Error>(())
//! ```

mod audit;
mod cause;
mod drops;
mod esurge;
mod fast_forwarding;
mod options;
mod report;
mod search;
mod shrink;
mod starvation;
mod stream;

pub use audit::Audit;
use dryserve_policies::{PolicyDef, PolicySpec, Registry};
pub use dryserve_sim::check::{Checker, Contract, Coverage, Evidence, Promise};
pub use dryserve_workloads::strategies;
pub use options::Options;
pub use report::{Report, Violation};
pub use search::Search;
pub use starvation::Starvation;

/// Tries `policy` on 2,000 seeded cases.
///
/// # Panics
///
/// If it breaks an invariant, with the smallest case found and its last steps.
#[track_caller]
pub fn assert_policy(policy: PolicyDef) {
    let search = Search {
        cases: 2000,
        ..Search::new(PolicySpec::new(policy.name))
    };
    match search.run(&Registry::default().with(policy)) {
        Ok(report) => assert!(report.violation.is_none(), "{report}"),
        Err(error) => panic!("{error}"),
    }
}
