//! The one release of `hibachi` that is modelled.

use dryserve_sim::Version;

use crate::setup::ReleaseTable;

pub(crate) const RELEASES: ReleaseTable<'_, ()> = ReleaseTable {
    default: Version(0, 1, 9),
    oldest: Version(0, 1, 9),
    oldest_behavior: (),
    later: &[],
};
