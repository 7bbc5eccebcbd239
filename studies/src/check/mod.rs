//! Property tests of a policy, and audits of recorded steps.
//!
//! One call tests a policy in a `#[test]`:
//!
//! ```
//! let sjf = *dryserve_studies::Registry::default().find("sjf")?;
//! dryserve_studies::check::assert_policy(sjf);
//! # Ok::<(), dryserve_studies::Error>(())
//! ```

mod audit;
mod cause;
mod drops;
mod esurge;
mod fast_forwarding;
mod options;
mod player;
mod property_test;
mod report;
mod shrink;
mod starvation;
mod stream;
mod stream_line;
mod violation;

pub use audit::Audit;
use dryserve_policies::{PolicyDef, PolicySpec, Registry};
pub use dryserve_sim::check::{Checker, Contract, Coverage, Evidence, Promise};
pub use dryserve_workloads::strategies;
pub use options::CheckOptions;
pub use property_test::PropertyTest;
pub use report::{CheckReport, EventCount};
pub use starvation::Starvation;
pub use violation::Violation;

/// Tries `policy` on 2,000 seeded cases.
///
/// # Panics
///
/// If it breaks an invariant, with the smallest case found and its last steps.
#[track_caller]
pub fn assert_policy(policy: PolicyDef) {
    let test = PropertyTest {
        cases: 2000,
        ..PropertyTest::new(PolicySpec::new(policy.name))
    };
    match test.run(&Registry::default().with(policy)) {
        Ok(report) => assert!(report.violation.is_none(), "{report}"),
        Err(error) => panic!("{error}"),
    }
}
